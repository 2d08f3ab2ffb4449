"""DiLoCo and LocalSGD: replicas train apart for a window of steps, and each sync is a commit.

The replicas share only the outer weights, which are those of the last sync. At a sync they average
how far each one's own weights have moved from them. torchft's classes for this drop a window's data
when a sync fails, against promise 3, so only their arithmetic is kept here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.stateful import Stateful

from titan_elastic.compat.dtensor import local
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.plans import Commit
from titan_elastic.replica.algorithms.base import PassResult, step_stats
from titan_elastic.replica.comm import reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import Batch, LocalStepEngine, Note
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import OptionalTensors, shaped_like

# The outer optimizer that TorchTitan fixes for DiLoCo: SGD with Nesterov momentum.
_OUTER_LR = 0.7
_OUTER_MOMENTUM = 0.9


class _Synced(NamedTuple):
    """This rank's shards of one tensor that is synced."""

    own: torch.Tensor
    outer: torch.Tensor
    # None if the tensor is simply averaged.
    momentum: torch.Tensor | None


@dataclass(frozen=True)
class _WindowStart:
    """Where the step count and the schedule stood before a window that has not committed."""

    step: int
    schedule_state: Any


class _OuterState:
    """The outer weights and the outer optimizer's momenta, which all replicas share."""

    def __init__(self, engine: LocalStepEngine, with_momentum: bool) -> None:
        # The averaged buffers come last, because they have no momentum.
        self._tensors = [*engine.parameters, *engine.averaged_buffers.values()]
        self._names = [*engine.parameter_names, *engine.averaged_buffers]
        self.weights = [weight.clone() for weight in self.own_weights()]
        self.momenta = [torch.zeros_like(local(p)) for p in engine.parameters if with_momentum]
        # False until the job's first weights, or a checkpoint's outer ones, have been copied in.
        self.is_set = False

    def own_weights(self) -> list[torch.Tensor]:
        """Returns the model's live shards, in the order of `weights`."""
        return [local(tensor) for tensor in self._tensors]

    def start_from_model(self) -> None:
        torch._foreach_copy_(self.weights, self.own_weights())
        for momentum in self.momenta:
            momentum.zero_()
        self.is_set = True

    def state_dict(self) -> dict[str, Any]:
        """Returns views for a checkpoint, named and sharded as the parameters are."""
        return {
            f"{kind}.{name}": shaped_like(parameter, tensor)
            for kind, tensors in (("weights", self.weights), ("momenta", self.momenta))
            for name, parameter, tensor in zip(self._names, self._tensors, tensors, strict=False)
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            local(tensor).copy_(local(state_dict[key]))
        self.is_set = True


class SemiSynchronous:
    """The `Algorithm` whose commit is a window of local steps and the sync that ends it."""

    merges_passes = False
    sums_in_place = False

    def __init__(
        self, engine: LocalStepEngine, options: ReplicaOptions, streams: SlotStreams
    ) -> None:
        assert options.semi_sync
        self._engine = engine
        self._options = options.semi_sync
        self._settings = options.settings
        self._microbatches = options.settings.batches.microbatches
        self._outer = outer = _OuterState(engine, with_momentum=self._options.is_diloco)
        self._window_start: _WindowStart | None = None
        self.extra_checkpoint_state: Mapping[str, Stateful] = {"outer": outer}
        self.ledger = Ledger()
        self.shared_state = TrainingState(
            [*outer.weights, *outer.momenta], optimizers=[], names=engine.parameter_names
        )
        self.state = replace(
            engine.state,
            weights=[*engine.state.weights, *self.shared_state.weights],
            objects={**engine.state.objects, "data": streams, "window": self},
            refresh=self._refresh,
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns what a heal must carry besides tensors. A donor may be in mid-window."""
        return {"window_start": self._window_start, "outer_is_set": self._outer.is_set}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._window_start = state_dict["window_start"]
        self._outer.is_set = state_dict["outer_is_set"]

    def compute(
        self, step: int, batches: Sequence[Batch], before_microbatch: Callable[[int], None]
    ) -> PassResult:
        """Takes a window's local steps, and returns the outer weights minus this replica's own."""
        self.rewind()
        self._window_start = _WindowStart(step, self._engine.schedule_state())
        before_microbatch(0)  # The window is one work unit, and has one seed.
        size = self._microbatches
        steps = len(batches) // size
        steps_before_change = max(1, steps - self._options.sync_delay)
        changes: OptionalTensors = []
        for done in range(steps):
            self._engine.local_step(step + done + 1, batches[done * size : (done + 1) * size])
            if done + 1 == steps_before_change:
                changes = [(each.outer - each.own).contiguous() for each in self._fragment(step)]
        return PassResult(changes, self._engine.end_local_steps(batches))

    def exchange(
        self,
        cross_replica: CrossReplicaGroup,
        plan: Commit,
        own: reduce.TensorsByUnits,
        confirm: reduce.Confirm,
    ) -> OptionalTensors:
        templates = [each.outer for each in self._fragment(plan.previous_step)]
        if not templates:  # A pipeline stage may have no part of the fragment that is synced.
            return []
        if self._options.quantize:
            return reduce.sum_in_float8(cross_replica, templates, own)
        # It sums a copy, so that a failed exchange does not cost a whole window.
        copies: reduce.TensorsByUnits = {
            units: [change.clone() for change in changes if change is not None]
            for units, changes in own.items()
        }
        return reduce.sum_in_any_order(reduce.Sum(cross_replica, templates, copies)).finish(confirm)

    def apply(self, plan: Commit, sums: OptionalTensors, notes: Sequence[Note] = ()) -> None:
        replicas = len(plan.slots)
        fragment = self._fragment(plan.previous_step)
        for (own, outer, momentum), total in zip(fragment, sums, strict=True):
            assert total is not None
            mean = total.div_(replicas).to(outer)
            if momentum is None:
                own.copy_(outer.sub_(mean))
                continue
            momentum.mul_(_OUTER_MOMENTUM).add_(mean)
            outer.add_(mean.add_(momentum, alpha=_OUTER_MOMENTUM), alpha=-_OUTER_LR)
            own.copy_(outer.lerp(own, self._options.update_alpha))
        self._engine.state.refresh()
        # A replica that was healed late has not run this window.
        was_run_here, self._window_start = self._window_start is not None, None
        self._engine.commit_local_steps(step_stats(plan), was_run_here)

    def rewind(self) -> bool:
        """Sets the weights back to the outer ones. The inner optimizer keeps what is finite."""
        self._engine.clean_up()
        start, self._window_start = self._window_start, None
        if start is None:
            return False
        self._engine.rewind_schedule(start.step, start.schedule_state)
        torch._foreach_copy_(self._outer.own_weights(), self._outer.weights)
        for moment in self.state.optimizer_tensors():
            if moment.element_size() > 1:  # The codes of a quantised one have no such kernel.
                moment.nan_to_num_(0, 0, 0)
        self._engine.state.refresh()
        return True

    def _fragment(self, step: int) -> list[_Synced]:
        """Returns what is synced at the end of the window that starts from `step`."""
        fragments = self._options.fragments
        turn = step // self._settings.steps_per_commit % len(fragments)
        own, outer = self._outer.own_weights(), self._outer.weights
        buffers = range(len(self._engine.parameters), len(own))
        momenta = dict(enumerate(self._outer.momenta))
        return [
            _Synced(own[index], outer[index], momenta.get(index))
            for index in (*fragments[turn], *buffers)
        ]

    def _refresh(self) -> None:
        if not self._outer.is_set:
            self._outer.start_from_model()
        self._engine.state.refresh()

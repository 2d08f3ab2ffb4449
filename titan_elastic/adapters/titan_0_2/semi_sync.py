"""DiLoCo and LocalSGD: replicas train apart for a window of steps, and a sync is the commit.

torchft's own classes drop a window's data when a sync fails, against promise 3, so only their
arithmetic is kept.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torchtitan.components.ft.diloco import fragment_llm

from titan_elastic.adapters.titan_0_2.engine import Model
from titan_elastic.adapters.titan_0_2.layout import Layout, fragment_count
from titan_elastic.adapters.titan_0_2.metrics import GlobalMetrics
from titan_elastic.config import ConfigError
from titan_elastic.protocol.messages import Plan
from titan_elastic.replica.comm import reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.engine import SlotResult
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import local, shaped_like

# The outer optimizer that TorchTitan fixes for DiLoCo: SGD with Nesterov momentum.
_OUTER_LR = 0.7
_OUTER_MOMENTUM = 0.9


class _Outer:
    """The state that all replicas share. The weights themselves are each replica's own."""

    def __init__(self, model: Model, with_momentum: bool) -> None:
        # MoE's expert biases come last. They have no momentum, and are averaged at every sync.
        self._parameters = [*model.trained, *model.expert_biases.values()]
        self._names = [*model.trained_names, *model.expert_biases]
        self.weights = [weight.clone() for weight in self.own_weights()]
        self.momenta = [torch.zeros_like(local(p)) for p in model.trained if with_momentum]
        self.is_set = False

    def own_weights(self) -> list[torch.Tensor]:
        return [local(parameter) for parameter in self._parameters]

    def start_from_model(self) -> None:
        torch._foreach_copy_(self.weights, self.own_weights())
        for momentum in self.momenta:
            momentum.zero_()
        self.is_set = True

    def state_dict(self) -> dict[str, Any]:
        """For checkpoints: named and sharded like the parameters, and sharing our memory."""
        return {
            f"{kind}.{name}": shaped_like(parameter, tensor)
            for kind, tensors in (("weights", self.weights), ("momenta", self.momenta))
            for name, parameter, tensor in zip(self._names, self._parameters, tensors, strict=False)
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            local(tensor).copy_(local(state_dict[key]))
        self.is_set = True


def _fragments(model: Model) -> list[list[int]]:
    """Indices into `model.trained`, by fragment."""
    trainer = model.trainer
    section = trainer.job_config.fault_tolerance
    fragments: list[list[int]] = [[] for _ in range(fragment_count(section))]
    if len(fragments) == 1 and not section.module_fqns_per_model_fragment:
        return [list(range(len(model.trained)))]
    split = getattr(trainer.train_spec, "fragment_fn", None) or fragment_llm
    left = {id(parameter): index for index, parameter in enumerate(model.trained)}
    for part in trainer.model_parts:
        modules = split(part, section, getattr(trainer.model_args, "n_layers", 0))
        for fragment, module in zip(fragments, modules, strict=True):
            fragment += [left.pop(id(p)) for p in module.parameters() if id(p) in left]
    if left:
        raise ConfigError(
            f"fault_tolerance.module_fqns_per_model_fragment leaves out "
            f"{model.trained_names[min(left.values())]}, which would never be synced"
        )
    return fragments


class SemiSynchronous:
    merges_slots = sums_in_place = False

    def __init__(
        self, model: Model, layout: Layout, metrics: GlobalMetrics, objects: Mapping[str, Any]
    ) -> None:
        self._model = model
        self._trainer = trainer = model.trainer
        self._layout = layout
        self._metrics = metrics
        self._section = trainer.job_config.fault_tolerance
        self._diloco = self._section.semi_sync_method == "diloco"
        self._outer = outer = _Outer(model, with_momentum=self._diloco)
        self._fragments = _fragments(model) if self._diloco else [list(range(len(model.trained)))]
        # Where the step count and the schedule stood before a window that has not committed.
        self._before_window: dict[str, Any] | None = None
        self.checkpointed = {"outer": outer}
        self.shared_state = TrainingState([*outer.weights, *outer.momenta], optimizers=[])
        self.state = TrainingState(
            weights=[*model.parameters, *model.buffers.values(), *self.shared_state.weights],
            optimizers=list(trainer.optimizers),
            objects={**objects, "window": self},
            refresh=self._refresh,
            spare=model.spare_moments,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"before_window": self._before_window, "outer_is_set": self._outer.is_set}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before_window = state_dict["before_window"]
        self._outer.is_set = state_dict["outer_is_set"]

    def batch_count(self, step: int) -> int:
        rules = self._layout.rules
        return min(rules.stride, rules.steps - step) * self._layout.accumulation

    def compute(self, step: int, batches: Sequence[Any], reseed: Callable[[], None]) -> SlotResult:
        model, trainer, size = self._model, self._trainer, self._layout.accumulation
        self.rewind()
        self._before_window = {
            "step": step,
            "schedule": copy.deepcopy(trainer.lr_schedulers.state_dict()),
            "rates": [group["lr"] for group in self._groups()],
        }
        reseed()
        steps = len(batches) // size
        taken_after = max(1, steps - self._section.fragment_sync_delay * self._diloco)
        changes: reduce.Tensors = []
        for done in range(steps):
            trainer.step = step + done + 1
            with self._metrics.held_back():
                model.step(batches[done * size : (done + 1) * size], model.forward_backward)
            if done + 1 == taken_after:
                changes = [
                    (outer - weight).contiguous() for weight, outer, _ in self._fragment(step)
                ]
        trainer.optimizers.zero_grad()
        return model.result(batches, changes)

    def exchange(self, peers: CrossReplicaGroup, plan: Plan, own: reduce.Shares) -> reduce.Tensors:
        assert plan.mark
        templates = [outer for _, outer, _ in self._fragment(plan.mark.step)]
        if self._diloco and self._section.should_quantize and templates:
            return reduce.sum_in_float8(peers, templates, own)
        # A copy, so that a failed exchange does not cost a whole window.
        copies: reduce.Shares = {
            slots: [change.clone() for change in changes if change is not None]
            for slots, changes in own.items()
        }
        return reduce.sum_shares(peers, templates, copies)

    def apply(self, plan: Plan, sums: reduce.Tensors) -> None:
        assert plan.mark and plan.outcome
        if self._before_window is None:  # Healed too late to have run this window.
            for _ in range(plan.mark.step, plan.outcome.step):
                self._trainer.lr_schedulers.step()
        self._before_window = None
        self._trainer.step = plan.outcome.step
        fragment = self._fragment(plan.mark.step)
        for (weight, outer, momentum), total in zip(fragment, sums, strict=True):
            assert total is not None
            mean = total.div_(len(plan.counted)).to(outer)
            if momentum is None:
                weight.copy_(outer.sub_(mean))
                continue
            momentum.mul_(_OUTER_MOMENTUM).add_(mean)
            outer.add_(mean.add_(momentum, alpha=_OUTER_MOMENTUM), alpha=-_OUTER_LR)
            weight.copy_(outer.lerp(weight, self._section.fragment_update_alpha))
        self._model.refresh()
        self._metrics.count(plan)
        self._metrics.log_window(plan)

    def rewind(self) -> bool:
        """Weights go back to the outer ones. The inner optimizer keeps what is finite."""
        self._model.reshard()
        before, self._before_window = self._before_window, None
        if before is None:
            return False
        self._trainer.step = before["step"]
        self._trainer.lr_schedulers.load_state_dict(before["schedule"])
        for group, rate in zip(self._groups(), before["rates"], strict=True):
            group["lr"] = rate
        torch._foreach_copy_(self._outer.own_weights(), self._outer.weights)
        for moment in TrainingState([], list(self._trainer.optimizers)).tensors():
            moment.nan_to_num_(0, 0, 0)
        self._model.refresh()
        return True

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def _fragment(self, step: int) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]]:
        """The weight, outer weight and momentum of what is synced in the window after `step`."""
        turn = step // self._layout.rules.stride % len(self._fragments)
        outer, weights = self._outer, self._outer.own_weights()
        indices = [*self._fragments[turn], *range(len(self._model.trained), len(weights))]
        momenta = dict(enumerate(outer.momenta))
        return [(weights[index], outer.weights[index], momenta.get(index)) for index in indices]

    def _refresh(self) -> None:
        if not self._outer.is_set:
            self._outer.start_from_model()
        self._model.refresh()

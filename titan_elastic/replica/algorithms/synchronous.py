"""Ordinary data-parallel training: the replicas add up their gradients at every step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch.distributed.checkpoint.stateful import Stateful

from titan_elastic.compat.dtensor import gradient_template, local
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.plans import Commit
from titan_elastic.replica.algorithms.base import PassResult, step_stats
from titan_elastic.replica.comm import reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import BackwardResult, Batch, Engine, Note, PassTotals
from titan_elastic.replica.generators import OwnGenerators
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.tensors import OptionalTensors


class Synchronous:
    """The `Algorithm` whose commit is one optimizer step.

    A step's loss is the mean over its valid tokens, but their number is known only once all units
    are done. Each unit therefore divides by the tokens of a full batch, and `apply` corrects the
    sum. If 900 of 1,000 tokens are valid, it multiplies by 1,000 / 900. With a full batch there is
    no correction, and the arithmetic is that of plain data-parallel training. An engine that does
    not divide at all keeps its plain sum.

    A pass's tensors are the gradients, those of the parameters that were frozen at the start, the
    counters, and the table of the user's own generators if there are any. Most steps need only the
    first and the third, so the rest has a sum of its own. A joiner, which does not yet know what is
    unfrozen, learns that from the first sum.
    """

    sums_in_place = True

    def __init__(
        self,
        engine: Engine,
        options: ReplicaOptions,
        streams: SlotStreams,
        generators: OwnGenerators,
    ) -> None:
        self.ledger = Ledger()
        extras: Mapping[str, Stateful] = {"titan_elastic": self.ledger}
        objects = {**engine.state.objects, "data": streams, "generators": generators, **extras}
        self.state = self.shared_state = replace(engine.state, objects=objects)
        self.extra_checkpoint_state = extras
        self.merges_passes = not options.settings.fixed_order
        self._engine = engine
        self._options = options
        self._generators = generators
        self._gradients = len(engine.parameters) + len(engine.frozen_parameters)

    def compute(
        self, step: int, batches: Sequence[Batch], before_microbatch: Callable[[int], None]
    ) -> PassResult:
        if not batches:
            counts = [torch.zeros_like(local(counter)) for counter in self._engine.counters]
            result = BackwardResult([None] * self._gradients, counts, PassTotals(0, 0, 0.0, 0.0))
        else:
            normaliser = self._full_batch_tokens(step + 1)
            result = self._engine.forward_backward(step + 1, batches, normaliser, before_microbatch)
        tables = [self._generators.table(step + 1)] if self._generators.kept else []
        counts = [*result.counts, *tables]
        return PassResult([*result.gradients, *counts], result.totals, len(counts))

    def exchange(
        self,
        cross_replica: CrossReplicaGroup,
        plan: Commit,
        own: reduce.TensorsByUnits,
        confirm: reduce.Confirm,
    ) -> OptionalTensors:
        engine = self._engine
        every = [*engine.parameters, *engine.frozen_parameters, *engine.counters]
        usual = [*range(len(engine.parameters)), *range(self._gradients, len(every))]
        every += [self._generators.empty_table()] if self._generators.kept else []
        sums: OptionalTensors = [None] * len(every)

        def add_up(
            indices: Sequence[int],
            method: Callable[..., OptionalTensors],
            confirm: reduce.Confirm | None,
        ) -> None:
            templates = [gradient_template(every[index]) for index in indices]
            chosen = {units: [each[index] for index in indices] for units, each in own.items()}
            totals = method(cross_replica, plan, templates, chosen, confirm)
            for index, total in zip(indices, totals, strict=True):
                sums[index] = total

        add_up(usual, _hand_round if plan.is_summed else self._add_up, confirm)
        rest = [len(every) - 1] if self._generators.kept else []
        if engine.frozen_parameters and (unfrozen := sums[usual[-1]]) is not None:
            rest += (unfrozen.nonzero().view(-1) + len(engine.parameters)).tolist()
        if rest:
            add_up(rest, self._add_up, confirm=None)
        return sums

    def _add_up(
        self,
        cross_replica: CrossReplicaGroup,
        plan: Commit,
        templates: Sequence[torch.Tensor],
        own: reduce.TensorsByUnits,
        confirm: reduce.Confirm | None,
    ) -> OptionalTensors:
        if len(cross_replica.replicas) == len(own) == 1:  # It needs no buffers and no time.
            [tensors] = own.values()
            pairs = zip(tensors, templates, strict=True)
            if all(each is None or each.device == like.device for each, like in pairs):
                return tensors
        total = reduce.Sum(cross_replica, templates, own)
        if self.merges_passes:
            return reduce.sum_in_any_order(total).finish(confirm)
        units = {
            replica: [each.units for each in contributions]
            for replica, contributions in plan.contributions.items()
        }
        units_per_slot = self._options.settings.units_per_slot
        return reduce.sum_in_unit_order(total, units, units_per_slot).finish(confirm)

    def apply(self, plan: Commit, sums: OptionalTensors, notes: Sequence[Note] = ()) -> None:
        stats = replace(step_stats(plan), notes=notes)
        if self._options.skips_spikes:
            stats = replace(stats, is_left_out=lambda norm: bool(self.ledger.spike(plan, norm)))
        gradients = sums[: self._gradients]
        counts = [count for count in sums[len(gradients) :] if count is not None]
        if self._generators.kept:
            self._generators.commit(counts.pop())
        if self._options.normalises_gradients:
            correction = self._full_batch_tokens(stats.step) / stats.valid_tokens
        else:  # A sum needs one only for slots that `shrink` has left out.
            correction = self._options.settings.group_size / len(plan.slots)
        if correction != 1 and (present := [each for each in gradients if each is not None]):
            torch._foreach_mul_(present, correction)
        self._engine.optimizer_step(gradients, counts, stats)

    def rewind(self) -> bool:
        self._engine.clean_up()
        return False

    def _full_batch_tokens(self, step: int) -> float:
        return float(self._options.microbatch_tokens * self._options.settings.batches.size(step))


def _hand_round(
    cross_replica: CrossReplicaGroup,
    plan: Commit,
    templates: Sequence[torch.Tensor],
    own: reduce.TensorsByUnits,
    confirm: reduce.Confirm,
) -> OptionalTensors:
    """Returns the sums of an overlapped exchange, and gives them to members that came after it."""
    newest = dict(list(own.items())[-1:])
    if len(plan.contributions) == len(plan.quorum.members):
        [sums] = newest.values()
        return sums
    if cross_replica.replica != min(plan.contributions):
        for tensors in newest.values():
            torch._foreach_zero_([tensor for tensor in tensors if tensor is not None])
    return reduce.sum_in_any_order(reduce.Sum(cross_replica, templates, newest)).finish(confirm)

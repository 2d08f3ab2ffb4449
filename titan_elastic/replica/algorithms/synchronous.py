"""Ordinary data-parallel training: the replicas add up their gradients at every step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch.distributed.checkpoint.stateful import Stateful

from titan_elastic.compat.dtensor import local
from titan_elastic.protocol.plans import Commit
from titan_elastic.replica.algorithms.base import SlotResult, step_stats
from titan_elastic.replica.comm import reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.engine import Batch, Engine
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.streams import SlotStreams
from titan_elastic.replica.tensors import OptionalTensors


class Synchronous:
    """The `Algorithm` whose commit is one optimizer step.

    A step's loss is the mean over its valid tokens, but their number is known only once all slots
    are done. Each slot therefore divides by the tokens of a full batch, and `apply` corrects the
    sum. If 900 of 1,000 tokens are valid, it multiplies by 1,000 / 900. With a full batch there is
    no correction, and the arithmetic is that of plain data-parallel training. An engine that does
    not divide at all keeps its plain sum.
    """

    sums_in_place = True

    def __init__(self, engine: Engine, options: ReplicaOptions, streams: SlotStreams) -> None:
        self.state = replace(engine.state, objects={**engine.state.objects, "data": streams})
        self.shared_state = self.state
        self.extra_checkpoint_state: Mapping[str, Stateful] = {}
        self.merges_slots = not options.deterministic
        self._engine = engine
        self._options = options
        self._full_batch_tokens = float(options.global_batch_tokens)

    def batch_count(self, step: int) -> int:
        return self._options.microbatches

    def compute(
        self, step: int, batches: Sequence[Batch], reseed: Callable[[], None]
    ) -> SlotResult:
        reseed()
        result = self._engine.forward_backward(step + 1, batches, self._full_batch_tokens)
        return SlotResult([*result.gradients, *result.counts], result.totals)

    def exchange(
        self, cross_replica: CrossReplicaGroup, plan: Commit, own: reduce.TensorsBySlots
    ) -> OptionalTensors:
        templates = [local(each) for each in (*self._engine.parameters, *self._engine.counters)]
        if self.merges_slots:
            return reduce.sum_in_any_order(cross_replica, templates, own)
        return reduce.sum_in_slot_order(cross_replica, plan.contributions, templates, own)

    def apply(self, plan: Commit, sums: OptionalTensors) -> None:
        stats = step_stats(plan)
        gradients = sums[: len(self._engine.parameters)]
        counts = [count for count in sums[len(gradients) :] if count is not None]
        if self._options.normalises_gradients:
            correction = self._full_batch_tokens / stats.valid_tokens
        else:  # A sum needs one only for slots that `shrink` has left out.
            slots = sum(len(contribution.slots) for contribution in plan.in_slot_order)
            correction = self._options.settings.group_size / slots
        if correction != 1:
            torch._foreach_mul_([each for each in gradients if each is not None], correction)
        self._engine.optimizer_step(gradients, counts, stats)

    def rewind(self) -> bool:
        self._engine.clean_up()
        return False

"""Ordinary training: replicas add up their gradients at every step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from titan_elastic.adapters.titan_0_2.engine import Model
from titan_elastic.adapters.titan_0_2.layout import Layout
from titan_elastic.adapters.titan_0_2.metrics import GlobalMetrics
from titan_elastic.compat.dtensor import OnShards
from titan_elastic.protocol.messages import Plan
from titan_elastic.replica.comm import reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.engine import SlotResult
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import local, shaped_like, take_gradient


class Synchronous:
    sums_in_place = True

    def __init__(
        self,
        model: Model,
        layout: Layout,
        metrics: GlobalMetrics,
        objects: Mapping[str, Any],
        any_batch: Any,
    ) -> None:
        trainer = model.trainer
        training = trainer.job_config.training
        self.state = self.shared_state = TrainingState(
            weights=[*model.parameters, *model.buffers.values()],
            optimizers=list(trainer.optimizers),
            objects=objects,
            refresh=model.refresh,
            spare=model.spare_moments,
        )
        self.merges_slots = not trainer.job_config.debug.deterministic
        self.checkpointed: dict[str, Any] = {}
        self._model = model
        self._metrics = metrics
        self._accumulation = layout.accumulation
        self._any_batch = any_batch
        # The step's true token count is known only at the end, so slots divide by that of a full
        # batch and the sum is corrected. With a full batch, that is what plain TorchTitan does.
        rows = layout.rules.group_size * layout.data_ranks * training.local_batch_size
        self._full_batch = float(rows * layout.accumulation * training.seq_len)

    def batch_count(self, step: int) -> int:
        return self._accumulation

    def compute(self, step: int, batches: Sequence[Any], reseed: Callable[[], None]) -> SlotResult:
        model = self._model
        reseed()
        model.trainer.step = step + 1
        try:
            model.backward_only(batches, self._full_batch)
        finally:
            model.trainer.step = step
        gradients = [take_gradient(parameter) for parameter in model.trained]
        return model.result(batches, [*gradients, *(local(t).clone() for t in model.tallies)])

    def exchange(self, peers: CrossReplicaGroup, plan: Plan, own: reduce.Shares) -> reduce.Tensors:
        templates = [local(tensor) for tensor in (*self._model.trained, *self._model.tallies)]
        if self.merges_slots:
            return reduce.sum_shares(peers, templates, own)
        return reduce.sum_in_slot_order(peers, plan, templates, own)

    def apply(self, plan: Plan, sums: reduce.Tensors) -> None:
        """Runs TorchTitan's whole `train_step`, with the sums in place of a backward pass."""
        model = self._model
        gradients, counts = sums[: len(model.trained)], sums[len(model.trained) :]
        if plan.valid_tokens != self._full_batch:
            present = [gradient for gradient in gradients if gradient is not None]
            torch._foreach_mul_(present, self._full_batch / plan.valid_tokens)
        for tally, count in zip(model.tallies, counts, strict=True):
            assert count is not None
            local(tally).copy_(count)

        def hand_over(**_: Any) -> torch.Tensor:
            for parameter, gradient in zip(model.trained, gradients, strict=True):
                if gradient is not None and parameter.grad is None:
                    parameter.grad = shaped_like(parameter, gradient)
            return torch.zeros((), device=model.trainer.device)

        self._metrics.count(plan)
        with OnShards():
            model.step([self._any_batch], hand_over)
        model.trainer.optimizers.zero_grad()
        gradients.clear()  # The closure outlives this call, and the next step needs the memory.

    def rewind(self) -> bool:
        self._model.reshard()
        self._model.trainer.optimizers.zero_grad()
        return False

"""The engine for TorchTitan 0.4."""

from collections.abc import Sequence
from typing import Any

import torch
from torchtitan.components.checkpointer import EMA
from torchtitan.models.common.aux_loss import AuxLoss

from titan_elastic.adapters.titan.engine import TitanEngine, TrainerParts
from titan_elastic.adapters.titan.other_state import added_states
from titan_elastic.adapters.titan.own_code.snapshot import Scope
from titan_elastic.adapters.titan_0_4.data import SlotLoaders
from titan_elastic.adapters.titan_0_4.train_step import TrainStep, token_counts, valid_tokens
from titan_elastic.replica.engine import Batch, StepStats
from titan_elastic.replica.tensors import OptionalTensors

# An auxiliary loss adds its value to this buffer, for the log.
_AUXILIARY_LOSS = "instance_acc"


class TrainerEngine(TitanEngine):
    """Implements `Engine` on a trainer that TorchTitan's constructor has built."""

    # An optimizer hook moves an MoE layer's expert biases by one of the first two.
    counter_names = ("tokens_per_expert_E", "required_bias_histogram_EB", _AUXILIARY_LOSS)

    def __init__(
        self, trainer: Any, train_step: TrainStep, loaders: SlotLoaders, scope: Scope | None
    ) -> None:
        engine, dims = trainer.engine, trainer.engine.parallelism_context
        parts = TrainerParts(
            device=engine.device,
            dims=dims,
            model_parts=engine.model_parts,
            optimizers=engine.optim.optimizers,
            schedulers=engine.optim.lr_schedulers,
            metrics_processor=trainer.metrics_processor,
            trainer=trainer,
            train_state=engine,
            validator=getattr(trainer, "validator", None),
            pipeline_schedule=engine.pp_schedule if dims.pp_enabled else None,
            has_loss=engine.pp_has_last_stage,
            added_states=added_states(getattr(engine, "checkpointer", None), also_titans=[EMA]),
        )
        super().__init__(parts, train_step, loaders, loaders.dp_world_size * dims.cp, scope)
        self._tokens = trainer.config.training.num_tokens_per_microbatch_per_dp_rank
        self._tokens_of_all = self._tokens * loaders.dp_world_size * trainer.num_pp_microbatches
        self._ema = engine.optim.ema
        self._last_step: int | None = None
        train_step.step_counts = lambda: self.step_counts
        if self._ema:
            others = self.state.averages
            self.state.averages = lambda: [*self._moving_averages(), *others()]

    def optimizer_step(
        self, gradients: OptionalTensors, counts: Sequence[torch.Tensor], stats: StepStats
    ) -> None:
        # TorchTitan divides by the steps since its last log, which a heal or a load makes wrong.
        if stats.previous_step != self._last_step:
            self.parts.metrics_processor.step_last_log = stats.previous_step
        self._last_step = stats.step
        full_batch_tokens = self._tokens_of_all * self._train_step.schedule.size(stats.step)
        for name, count in zip(self._counters_by_name, counts, strict=False):
            if name.endswith(_AUXILIARY_LOSS):  # It was divided as the gradients were.
                count.mul_(full_batch_tokens / stats.valid_tokens)
        for optimizer in self.parts.optimizers:
            # DistMuon makes its momentum only in its first step, and a load may have brought none.
            if not optimizer.state and hasattr(optimizer, "_first_step_validated"):
                optimizer._first_step_validated = False
        super().optimizer_step(gradients, counts, stats)

    def count_divisors(self, batches: Sequence[Batch]) -> Sequence[int]:
        microbatches = [microbatch for batch in batches for microbatch in batch]
        # That register is filled before a pipeline is cut, so all stages agree.
        if not AuxLoss._group_counts and microbatches[0].loss_token_counts.numel() == 1:
            return ()
        return token_counts(microbatches)

    @property
    def step(self) -> int:
        return int(self.parts.train_state.num_completed_steps)

    def set_step(self, completed: int, is_under_way: bool = False) -> None:
        self.parts.train_state.num_completed_steps = completed

    def restart_timers_after_a_log(self) -> None:
        """Call it before the work on a step begins."""
        if self.parts.metrics_processor.step_last_log == self.parts.train_state.num_completed_steps:
            self.parts.metrics_processor.reset()

    def _count_tokens(self, batch: Batch) -> tuple[int, int]:
        return self._tokens * len(batch), valid_tokens(batch)

    def _moving_averages(self) -> list[torch.Tensor]:
        """Looks them up each time, since a load may replace them."""
        return [
            average
            for optimizer in self._ema.optimizers
            for tensor in optimizer.param_groups[0]["params"]
            for _, average in sorted(optimizer.state[tensor]["ema_params"].items())
        ]

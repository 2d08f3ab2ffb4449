"""The `Engine` that is a TorchTitan trainer. `replica/engine.py` says what each method must do."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.loss import IGNORE_INDEX

from titan_elastic.adapters.titan_0_2.data import SlotLoaders, rank_along
from titan_elastic.adapters.titan_0_2.patches.pipeline import after_shape_inference
from titan_elastic.adapters.titan_0_2.step_metrics import StepMetrics
from titan_elastic.adapters.titan_0_2.train_step import TrainStep
from titan_elastic.compat.dtensor import OnShards, local
from titan_elastic.compat.fsdp import force_reshard
from titan_elastic.config import ConfigError
from titan_elastic.replica.engine import (
    BackwardResult,
    Batch,
    OptimizerFigures,
    PassTotals,
    StepStats,
)
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import OptionalTensors, checksum, shaped_like, take_gradient

# An MoE layer counts its tokens in the first buffer. An optimizer hook moves the second by that.
_EXPERT_COUNTER, _EXPERT_BIAS = "tokens_per_expert", "expert_bias"


def _plain_name(name: str) -> str:
    """Returns a tensor's name without the model part's number and the names of wrappers."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".")[1:] if part not in wrappers)


class TitanEngine:
    """Implements `LocalStepEngine` on a trainer that TorchTitan's constructor has built."""

    def __init__(self, trainer: Any, train_step: TrainStep, loaders: SlotLoaders) -> None:
        self._trainer = trainer
        self._train_step = train_step
        self._loaders = loaders
        self._metrics = StepMetrics(trainer, loaders.dp_world_size)
        self._validator = getattr(trainer, "validator", None)
        self.device = trainer.device
        self.any_batch: Batch = None
        self.open_loader, self.iterate = loaders.open, loaders.iterate

        model = torch.nn.ModuleList(trainer.model_parts)
        self._fsdp_modules = [each for each in model.modules() if isinstance(each, FSDPModule)]
        # The frozen ones too.
        self.all_parameters = list(model.parameters())
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.parameters: Sequence[torch.Tensor] = list(trained.values())
        self.parameter_names: Sequence[str] = [_plain_name(name) for name in trained]
        buffers = dict(model.named_buffers())
        self.counters: Sequence[torch.Tensor] = [
            buffers.pop(name) for name in list(buffers) if name.endswith(_EXPERT_COUNTER)
        ]
        self._buffers = buffers
        self.averaged_buffers = {
            _plain_name(name): each for name, each in buffers.items() if name.endswith(_EXPERT_BIAS)
        }
        if trainer.parallel_dims.pp_enabled and self.counters:
            after_shape_inference(trainer.pp_schedule, self._clear_counters)

        objects: dict[str, Stateful] = {"trainer": trainer, "schedule": trainer.lr_schedulers}
        if isinstance(loader := getattr(self._validator, "validation_dataloader", None), Stateful):
            objects["validation"] = loader
        self.state = TrainingState(
            weights=[*self.all_parameters, *buffers.values()],
            optimizers=list(trainer.optimizers),
            objects=objects,
            refresh=self._refresh_float8_scales,
        )

    def seed_key(self, slot: int) -> tuple[int, ...]:
        # Tensor-parallel ranks have the same key, because they work on the same activations.
        trainer = self._trainer
        return self._loaders.dp_rank(slot), rank_along(trainer, "pp"), rank_along(trainer, "cp")

    def connect_lazy_groups(self) -> None:
        """Has NCCL make the communicators that TorchTitan first uses after a step.

        They are for the logged loss and for a barrier. The other replicas would wait for them.
        """
        loss_mesh = self._trainer.parallel_dims.get_optional_mesh("loss")
        for group in [None, *([loss_mesh.get_group()] if loss_mesh else [])]:
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def count_loading_time(self, seconds: float) -> None:
        self._trainer.metrics_processor.data_loading_times.append(seconds)

    def warm_up(self, batch: Batch) -> None:
        """Also raises ConfigError for a model that changes a buffer in its forward pass."""
        before = {name: checksum([local(buffer)]) for name, buffer in self._buffers.items()}
        _, labels = batch
        self._train_step.backward_only([batch], normaliser=labels.numel())
        self._train_step.take_loss_sums()
        self._trainer.optimizers.zero_grad()
        self._clear_counters()
        for name, buffer in self._buffers.items():
            if checksum([local(buffer)]) != before[name]:
                raise ConfigError(
                    f"the model changes its buffer {_plain_name(name)} in the forward pass, "
                    "so replicas would drift apart. This is not supported"
                )

    def warm_up_optimizer(self) -> None:
        # A first step is slow, because DTensor plans each operation and the moments are allocated.
        for parameter in self.parameters:
            parameter.grad = shaped_like(parameter, torch.zeros_like(local(parameter)))
        with OnShards():
            for optimizer in self._trainer.optimizers:  # The container's hooks must not fire.
                optimizer.step()
                self.state.reusable_moments.update(optimizer.state)
                optimizer.state.clear()
        self._trainer.optimizers.zero_grad()

    def forward_backward(
        self,
        step: int,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None],
    ) -> BackwardResult:
        self._clear_counters()
        self._trainer.step = step  # A user's model or `train_step` may read it.
        try:
            self._train_step.backward_only(batches, normaliser, before_microbatch)
        finally:
            self._trainer.step = step - 1
        return BackwardResult(
            gradients=[take_gradient(parameter) for parameter in self.parameters],
            counts=[local(counter).clone() for counter in self.counters],
            totals=self._take_totals(batches),
        )

    def optimizer_step(
        self, gradients: OptionalTensors, counts: Sequence[torch.Tensor], stats: StepStats
    ) -> None:
        for counter, count in zip(self.counters, counts, strict=True):
            local(counter).copy_(count)

        def set_gradients() -> None:
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                if gradient is not None and parameter.grad is None:
                    parameter.grad = shaped_like(parameter, gradient)

        self._metrics.begin_commit(stats)
        with OnShards():
            self._train_step.optimizer_only(self.any_batch, set_gradients)
        self._trainer.optimizers.zero_grad()

    def optimizer_figures(self) -> OptimizerFigures:
        return self._train_step.figures

    def reshard(self) -> None:
        """Frees the whole weights that a validation or an exception has left gathered."""
        for module in self._fsdp_modules:
            force_reshard(module)

    def clean_up(self) -> None:
        self.reshard()
        self._trainer.optimizers.zero_grad()

    def validates_after(self, step: int) -> bool:
        return bool(self._validator and self._validator.should_validate(step))

    def local_step(self, step: int, batches: Sequence[Batch]) -> None:
        self._trainer.step = step
        with self._metrics.held_back():
            self._train_step.whole(batches)

    def end_local_steps(self, batches: Sequence[Batch]) -> PassTotals:
        self._trainer.optimizers.zero_grad()
        return self._take_totals(batches)

    def schedule_state(self) -> Any:
        rates = [group["lr"] for group in self._parameter_groups()]
        return copy.deepcopy(self._trainer.lr_schedulers.state_dict()), rates

    def rewind_schedule(self, step: int, schedule_state: Any) -> None:
        schedule, rates = schedule_state
        self._trainer.step = step
        self._trainer.lr_schedulers.load_state_dict(schedule)
        for group, rate in zip(self._parameter_groups(), rates, strict=True):
            group["lr"] = rate

    def commit_local_steps(self, stats: StepStats, were_taken_here: bool) -> None:
        if not were_taken_here:
            for _ in range(stats.previous_step, stats.step):
                self._trainer.lr_schedulers.step()
        self._trainer.step = stats.step
        self._metrics.begin_commit(stats)
        self._metrics.log_local_steps()

    def _take_totals(self, batches: Sequence[Batch]) -> PassTotals:
        """Returns the figures of the microbatches since the last call, which had these batches."""
        dims = self._trainer.parallel_dims
        loss_sums = self._train_step.take_loss_sums()
        has_loss = not dims.pp_enabled or self._trainer.pp_has_last_stage
        # In float64, which rounds nothing, so that the loss does not depend on the deal.
        loss_sum = sum(torch.stack(loss_sums).tolist()) if has_loss else 0.0
        tokens = sum(labels.numel() for _, labels in batches)
        self._trainer.metrics_processor.ntokens_since_last_log += tokens
        valid_tokens = sum(int((labels != IGNORE_INDEX).sum()) for _, labels in batches)
        # Ranks that have the same rows, or the same loss, each count their part of it.
        return PassTotals(
            tokens=tokens / dims.non_data_parallel_size,
            valid_tokens=valid_tokens / dims.non_data_parallel_size,
            loss_sum=loss_sum / dims.tp,
            mean_loss=loss_sum / max(valid_tokens, 1),
        )

    def _clear_counters(self) -> None:
        for counter in self.counters:
            counter.zero_()

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def _refresh_float8_scales(self) -> None:
        """Recomputes the scales that torchao otherwise recomputes after each optimizer step."""
        config = self._trainer.job_config
        float8 = config.quantize.linear.float8
        if config.model.converters and float8.precompute_float8_dynamic_scale_for_fsdp:
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            for part in self._trainer.model_parts:
                precompute_float8_dynamic_scale_for_fsdp(part)

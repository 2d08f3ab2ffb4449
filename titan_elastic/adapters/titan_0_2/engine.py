"""This rank's part of the model, and the two halves of TorchTitan's `train_step`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.distributed import utils as dist_utils

from titan_elastic.compat.dtensor import OnShards
from titan_elastic.config import ConfigError
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.comm.reduce import Tensors
from titan_elastic.replica.engine import SlotResult
from titan_elastic.replica.grad_norm import clip_gradients
from titan_elastic.replica.tensors import checksum, local, shaped_like

ForwardBackward = Callable[..., torch.Tensor]

# MoE layers count in one buffer, by which an optimizer hook moves another.
_TALLY, _BIAS = "tokens_per_expert", "expert_bias"


class _BackwardDone(BaseException):
    """Leaves `train_step` before it clips, steps or logs, past a user's `except Exception`."""


def _plain_name(name: str) -> str:
    """Without the model part's number, or the wrappers of compilation and recomputation."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".")[1:] if part not in wrappers)


class Model:
    def __init__(
        self,
        trainer: Any,
        train_step: Callable[[Iterator[Any]], None],
        forward_backward: ForwardBackward,
        siblings: IntraReplicaGroup,
    ) -> None:
        """Takes the methods of the trainer class that we extend."""
        self.trainer = trainer
        self._siblings = siblings
        self._train_step = train_step
        self._forward_backward = forward_backward
        # What the trainer's `forward_backward_step` does during a call of `train_step`.
        self.microbatch: ForwardBackward = forward_backward
        modules = torch.nn.ModuleList(trainer.model_parts)
        self.parameters = list(modules.parameters())
        trained = [(name, p) for name, p in modules.named_parameters() if p.requires_grad]
        self.trained = [parameter for _, parameter in trained]
        self.trained_names = [_plain_name(name) for name, _ in trained]
        buffers = dict(modules.named_buffers())
        self.tallies = [buffers.pop(name) for name in list(buffers) if name.endswith(_TALLY)]
        self.buffers = buffers
        self.expert_biases = {_plain_name(n): b for n, b in buffers.items() if n.endswith(_BIAS)}
        self._sharded = [module for module in modules.modules() if isinstance(module, FSDPModule)]
        self._losses: list[torch.Tensor] = []
        self.spare_moments: dict[torch.Tensor, dict[str, Any]] = {}
        if trainer.parallel_dims.pp_enabled and self.tallies:
            schedule = trainer.pp_schedule
            for stage in getattr(schedule, "_stages", None) or [schedule._stage]:
                self._forget_shape_inference(stage)

    def _forget_shape_inference(self, stage: Any) -> None:
        """A pipeline finds its shapes by a real forward pass: at first, and after validation."""
        clean_up = getattr(stage, "_post_metadata_inference_cleanup", lambda: None)

        def clean_up_tallies_too() -> None:
            clean_up()
            self._clear_tallies()

        stage._post_metadata_inference_cleanup = clean_up_tallies_too

    def _clear_tallies(self) -> None:
        for tally in self.tallies:
            tally.zero_()

    def step(self, batches: Sequence[Any], microbatch: ForwardBackward) -> None:
        self.microbatch = microbatch
        clip = dist_utils.clip_grad_norm_
        if clip.__module__ == dist_utils.__name__:  # A user's own replacement stays.
            dist_utils.clip_grad_norm_ = partial(self._clip, clip)
        try:
            # Copies, because `train_step` moves the inputs to the device in place.
            self._train_step((dict(inputs), labels) for inputs, labels in cycle(batches))
        finally:
            dist_utils.clip_grad_norm_ = clip

    def _clip(
        self,
        titans_clip: Callable[..., torch.Tensor],
        parameters: torch.Tensor | Iterable[torch.Tensor],
        max_norm: float,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Stands in for TorchTitan's `clip_grad_norm_`, whose result depends on the topology."""
        dims = self.trainer.parallel_dims
        is_usual = (
            not args
            and kwargs.keys() <= {"foreach", "pp_mesh", "ep_enabled"}
            and (kwargs.get("pp_mesh") is not None) == dims.pp_enabled
        )
        if not is_usual:  # A user's own `train_step` asks for another norm, or that of one stage.
            return titans_clip(parameters, max_norm, *args, **kwargs)
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        norm = clip_gradients(listed, max_norm, self._siblings, dims.world_size // dims.pp)
        return norm.to(self.trainer.device)

    def forward_backward(self, **arguments: Any) -> torch.Tensor:
        loss = self._forward_backward(**arguments)
        self._losses.append(local(loss).sum() * arguments["global_valid_tokens"])
        return loss

    def backward_only(self, batches: Sequence[Any], divisor: float) -> None:
        """Leaves on the parameters the gradient of the batches' summed loss over `divisor`."""

        def microbatch(**arguments: Any) -> torch.Tensor:
            loss = self.forward_backward(**{**arguments, "global_valid_tokens": divisor})
            if len(self._losses) == len(batches):
                raise _BackwardDone
            return loss

        self._clear_tallies()
        with contextlib.suppress(_BackwardDone):
            self.step(batches, microbatch)

    def result(self, batches: Sequence[Any], tensors: Tensors) -> SlotResult:
        """Sums up the losses since the last call."""
        dims = self.trainer.parallel_dims
        losses, self._losses = self._losses, []
        has_loss = not dims.pp_enabled or self.trainer.pp_has_last_stage
        loss_sum = float(torch.stack(losses).sum()) if has_loss else 0.0
        tokens = sum(labels.numel() for _, labels in batches)
        self.trainer.metrics_processor.ntokens_since_last_log += tokens
        valid_tokens = sum(int((labels != IGNORE_INDEX).sum()) for _, labels in batches)
        return SlotResult(
            tensors=tensors,
            tokens=tokens / dims.non_data_parallel_size,
            valid_tokens=valid_tokens / dims.non_data_parallel_size,
            loss_sum=loss_sum / dims.tp,
            mean_loss=loss_sum / max(valid_tokens, 1),
        )

    def connect_lazy_groups(self) -> None:
        """Has NCCL make the communicators that TorchTitan first uses after a step.

        They are for the logged loss and for a barrier. The other replicas would wait for them.
        """
        loss_mesh = self.trainer.parallel_dims.get_optional_mesh("loss")
        for group in [None, *([loss_mesh.get_group()] if loss_mesh else [])]:
            dist.all_reduce(torch.zeros(1, device=self.trainer.device), group=group)

    def warm_up(self, batch: Any) -> None:
        """Compiles and connects all that is lazy, before anybody has to wait for it."""
        before = {name: checksum([local(buffer)]) for name, buffer in self.buffers.items()}
        self.backward_only([batch], divisor=batch[1].numel())
        self._losses.clear()
        self.trainer.optimizers.zero_grad()
        self._clear_tallies()
        for name, buffer in self.buffers.items():
            if checksum([local(buffer)]) != before[name]:
                raise ConfigError(
                    f"the model changes its buffer {_plain_name(name)} in the forward pass, "
                    "so replicas would drift apart. This is not supported"
                )

    def rehearse_optimizer_step(self) -> None:
        """Spoils the weights. A first step is slow, for DTensor's plans and for new memory."""
        for parameter in self.trained:
            parameter.grad = shaped_like(parameter, torch.zeros_like(local(parameter)))
        with OnShards():
            for optimizer in self.trainer.optimizers:  # The container's hooks must not fire.
                optimizer.step()
                self.spare_moments.update(optimizer.state)
                optimizer.state.clear()
        self.trainer.optimizers.zero_grad()

    def reshard(self) -> None:
        """Frees the weights that validation, or an exception in a slot, has left gathered."""
        for module in self._sharded:
            # FSDP keeps some gathered for as long as it thinks that a forward pass is under way.
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                group._training_state = TrainingState.IDLE
            module.reshard()

    def refresh(self) -> None:
        """Call after the weights were replaced other than by an optimizer step."""
        config = self.trainer.job_config
        float8 = config.quantize.linear.float8
        if config.model.converters and float8.precompute_float8_dynamic_scale_for_fsdp:
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            for part in self.trainer.model_parts:
                precompute_float8_dynamic_scale_for_fsdp(part)

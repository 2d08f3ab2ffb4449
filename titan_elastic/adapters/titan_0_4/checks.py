"""Refuses or turns off the parts of TorchTitan 0.4 that replicas cannot run."""

from typing import Any

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import Configurable
from torchtitan.models.common.moe.moe import BatchWiseLoadBalanceLoss
from torchtitan.tools import filesystem

from titan_elastic.config import ConfigError


def check_fits_replicas(config: Any, trainer_class: type) -> None:
    ema, section = config.optim.ema, config.fault_tolerance
    if trainer_class.__module__.startswith("torchtitan.experiments."):
        raise ConfigError(
            f"the experimental {trainer_class.__name__} is not supported. Use TorchTitan's Trainer"
        )
    if config.comm.backend != "default":
        raise ConfigError(
            f"comm.backend {config.comm.backend!r} does not train. "
            "Set fault_tolerance.enable = false"
        )
    if section.semi_sync_method:
        raise ConfigError("fault_tolerance.semi_sync_method needs TorchTitan 0.2.2")
    if config.sdc_replayer:
        raise ConfigError(
            "sdc_replayer is not supported. Set fault_tolerance.audit_interval in its place, "
            "which also names the faulty device"
        )
    if config.dist_moe_runtime:
        raise ConfigError("dist_moe_runtime is not supported: a heal does not cover its buffers")
    if ema and ema.offload_to_cpu:
        raise ConfigError(
            "optim.ema.offload_to_cpu is not supported: a heal could copy an average that its "
            "stream is still writing. Turn it off"
        )
    if not getattr(config.dataloader, "repeat", True):
        raise ConfigError(
            "dataloader.repeat must be True, as with any data parallelism in TorchTitan 0.4"
        )
    _check_model(config.model)
    if config.checkpointer:
        _check_checkpointer(config.checkpointer, config.dump_folder)


def turn_off_speed_options(config: Any) -> list[str]:
    """Turns off what needs a whole step in one call, and changes no result. Returns warnings."""
    training, warnings = config.training, []
    if not training.disable_cuda_graphs:
        warnings.append(
            "CUDA graphs are turned off, because a replica's microbatches differ from step to "
            "step. Set training.disable_cuda_graphs = True to say so"
        )
    training.disable_cuda_graphs = True
    training.cuda_graph_per_microbatch_group = config.optim.enable_cuda_graph = False
    if config.parallelism.fsdp_defer_gradient_reduction:
        warnings.append(
            "parallelism.fsdp_defer_gradient_reduction has no effect: each microbatch is reduced"
        )
    return warnings


def _check_model(model: Any) -> None:
    """Refuses parts whose state depends on which microbatches a replica has computed."""
    for name, part, _, _ in model.traverse(Configurable.Config, recurse=True):
        if isinstance(part, BatchWiseLoadBalanceLoss.Config):
            raise ConfigError(
                f"model.{name}: BatchWiseLoadBalanceLoss is not supported, since it would count "
                "only one replica's tokens. Use MicrobatchWiseLoadBalanceLoss"
            )
        # By its name, because importing that model needs torchvision.
        if type(part).__qualname__.startswith("QKClipFlexInnerAttention."):
            raise ConfigError(
                f"model.{name}: QK clipping is not supported, since each replica would scale "
                "the weights by its own logits"
            )


def _check_checkpointer(section: Any, dump_folder: str) -> None:
    if not isinstance(section, CheckpointManager.Config):
        raise ConfigError(
            f"checkpointer: {type(section).__qualname__} is not supported. "
            "Use CheckpointManager.Config"
        )
    for path in dump_folder, section.folder, section.initial_load_path:
        if path and filesystem.is_remote(path):
            raise ConfigError(f"{path} is not supported. Checkpoints need a mounted file system")

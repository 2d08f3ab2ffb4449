"""Workarounds that let TorchTitan, which assumes CUDA, train on a CPU."""

import contextlib
import os
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torchtitan.config import JobConfig
from torchtitan.train import Trainer

from titan_elastic.compat.dtensor import local
from titan_elastic.devices.detect import gpu_count

_original_histc = torch.histc


def _do_nothing(*args: Any) -> None:
    return None


# Stands in for the part of `torch.cuda` that TorchTitan calls.
_CPU_MODULE = SimpleNamespace(
    current_device=lambda: 0,
    empty_cache=_do_nothing,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(
        total_memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    ),
    memory_stats=lambda device: {
        "active_bytes.all.peak": 0,
        "reserved_bytes.all.peak": 0,
        "num_alloc_retries": 0,
        "num_ooms": 0,
    },
    reset_peak_memory_stats=_do_nothing,
    set_device=_do_nothing,
    synchronize=_do_nothing,
)


def _histc_of_integers(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Extends `histc`, whose CPU kernel takes only floats, to the integers of MoE routers."""
    if input.is_floating_point():
        return _original_histc(input, *args, **kwargs)
    return _original_histc(input.double(), *args, **kwargs).to(input.dtype)


class _CpuProfile(torch.profiler.profile):
    """Drops the None that TorchTitan lists in place of the GPU's profiler activity."""

    def __init__(self, *, activities: Any = None, **kwargs: Any) -> None:
        super().__init__(
            activities=activities and [a for a in activities if a is not None], **kwargs
        )


class _DrawWholeTensors(TorchDispatchMode):
    """Makes each rank draw a whole random tensor, and keep its own shard of it.

    On a CPU mesh, every shard would otherwise get the same values, and rows would be duplicates.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else None
        is_draw = torch.Tag.nondeterministic_seeded in func.tags and func._schema.is_mutable
        if not (is_draw and isinstance(target, DTensor) and not target.is_meta):
            return func(*args, **(kwargs or {}))
        whole = func(torch.empty(target.shape, dtype=target.dtype), *args[1:], **(kwargs or {}))
        shard = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        local(target).copy_(local(shard))
        return target


class _OnCpu(Trainer):
    """Goes in front of a trainer class, and applies the workarounds to the whole process."""

    # Whether a heal or a checkpoint will replace the first weights.
    weights_will_be_replaced = False

    def __init__(self, job_config: JobConfig) -> None:
        # TorchTitan picks its device at import, and several of its modules copy the choice.
        for name, module in list(sys.modules.items()):
            if name.startswith("torchtitan."):
                for attribute, value in ("device_type", "cpu"), ("device_module", _CPU_MODULE):
                    if attribute in vars(module):
                        setattr(module, attribute, value)
        torch.histc = _histc_of_integers
        torch.profiler.profile = _CpuProfile  # type: ignore[misc]
        with contextlib.nullcontext() if self.weights_will_be_replaced else _DrawWholeTensors():
            super().__init__(job_config)
        for part in self.model_parts:
            for module in part.modules():
                if isinstance(module, FSDPModule):
                    # gloo has no pre-multiplied sum.
                    module.set_force_sum_reduction_for_comms(True)


def for_this_machine(trainer_class: type[Trainer]) -> type[Trainer]:
    """Returns the class itself if there is a GPU, and otherwise a subclass that runs on a CPU."""
    if gpu_count():
        return trainer_class
    return type(trainer_class.__name__, (_OnCpu, trainer_class), {})

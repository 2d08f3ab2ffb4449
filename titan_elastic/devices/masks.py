"""Checks the variables that hide GPUs, such as CUDA_VISIBLE_DEVICES, and mends them on ROCm.

Such a variable is called a mask. This module needs no torch.

On ROCm, ROCR_VISIBLE_DEVICES masks first. HIP_VISIBLE_DEVICES, or else CUDA_VISIBLE_DEVICES, then
counts among what is left. So a list that a scheduler puts in two of them is applied twice: "2,3" in
both leaves two GPUs, and then asks for the third and fourth of those.
"""

import os
import re
import shutil
from typing import Literal

from titan_elastic.config import ConfigError

Vendor = Literal["amd", "nvidia"]

MASKS = _ROCR, _HIP, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_OTHER_SIGNS_OF_NVIDIA = "/proc/driver/nvidia/version", "/dev/nvidia0", "/dev/dxg"


def vendor() -> Vendor | None:
    """Tells whose GPUs this host has, without touching their runtime."""
    # NVIDIA first: the graphics of an AMD processor also make /dev/kfd.
    if os.path.exists("/dev/nvidiactl"):
        return "nvidia"
    # That file is made at the driver's first use, and some containers and WSL never have it.
    if shutil.which("nvidia-smi") and any(map(os.path.exists, _OTHER_SIGNS_OF_NVIDIA)):
        return "nvidia"
    return "amd" if os.path.exists("/dev/kfd") else None


def settle_masks(environment: dict[str, str], vendor: Vendor | None) -> dict[str, str]:
    """Returns a copy in which torch and the GPU runtime both see the intended devices.

    Raises `ConfigError` if the masks contradict each other or name a GPU twice.
    """
    if vendor == "nvidia" and _CUDA in environment:
        _parse(_CUDA, environment[_CUDA])  # The only mask that CUDA reads, so it needs no mending.
    if vendor != "amd":
        return dict(environment)
    masks = {name: _parse(name, environment[name]) for name in MASKS if name in environment}
    others = {name: value for name, value in environment.items() if name not in MASKS}
    return others | {name: ",".join(mask) for name, mask in _settle_rocm(masks).items()}


def _parse(name: str, value: str) -> list[str]:
    """Returns a mask's devices. As in the runtimes, it ends at an entry that is none, like -1."""
    devices = []
    for entry in map(str.strip, value.split(",")):
        if re.fullmatch(r"[0-9]+", entry):
            entry = entry.lstrip("0") or "0"
        elif not entry.startswith(("GPU-", "MIG-")):
            break
        if entry in devices:
            raise ConfigError(f"{name}={value} names GPU {entry} twice, which hides every GPU")
        devices.append(entry)
    return devices


def _settle_rocm(masks: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns masks that select the intended GPUs, and only one mask wherever that can be done.

    One is better because, beside ROCR's mask, torch counts GPUs without reading CUDA's.
    """
    outer = masks.get(_ROCR)
    # A copy of the outer list is the scheduler saying the same thing again.
    inner = {name: mask for name, mask in masks.items() if mask != outer}
    # An empty value would not do: torch counts one GPU in an empty ROCR_VISIBLE_DEVICES.
    no_gpu = {_HIP: ["-1"]}
    if outer == []:
        return no_gpu
    if not inner:
        return {_ROCR: outer} if outer else {}

    choices = {name: _choose(outer, mask) if outer else mask for name, mask in inner.items()}
    for name, choice in choices.items():
        if choice is None:
            raise ConfigError(
                f"{_show(masks, name)} names a GPU that {_show(masks, _ROCR)} hides; "
                f"unset {name}, or count from 0 among the GPUs that are left"
            )
    chosen, *rest = choices.values()
    if rest and rest != [chosen]:
        raise ConfigError(
            f"{_show(masks, _HIP)} and {_show(masks, _CUDA)} contradict each other: "
            "on ROCm they are two names for one mask, so unset one"
        )
    if not chosen:
        return no_gpu
    if outer and not set(chosen) <= set(outer):
        return {_ROCR: outer, _HIP: next(iter(inner.values()))}
    # Only ROCR's mask is documented to take UUIDs.
    return {_ROCR if outer or not all(map(str.isdigit, chosen)) else _HIP: chosen}


def _choose(outer: list[str], inner: list[str]) -> list[str] | None:
    """Returns the devices of `outer` that `inner` picks, or None if it asks for others."""
    by_position = {str(position): device for position, device in enumerate(outer)}
    if all(entry in by_position for entry in inner if entry.isdigit()):
        chosen = [by_position.get(entry, entry) for entry in inner]
        # Only the runtime can tell whether a UUID is that of a GPU which `outer` has by index.
        unknown = set(chosen) - set(outer)
        fits = len(unknown) <= sum(device.isdigit() and device not in chosen for device in outer)
        return chosen if fits and len(set(chosen)) == len(chosen) else None
    # These cannot be positions, so their author counted among all the host's GPUs.
    return inner if set(inner) <= set(outer) else None


def _show(masks: dict[str, list[str]], name: str) -> str:
    return f"{name}={','.join(masks[name])}"

"""What this machine computes on, and which backend can join replicas on it."""

import os

import torch

# The first NCCL and RCCL version whose communicators torchft can abort.
_ABORTABLE_NCCL = (2, 25)
_GPU_DEVICE_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def may_have_gpu() -> bool:
    """Answers without touching a GPU runtime, which would make a later fork unsafe."""
    built_for_gpu = torch.version.cuda or torch.version.hip
    return bool(built_for_gpu) and any(map(os.path.exists, _GPU_DEVICE_NODES))


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def pick_backend(asked: str) -> tuple[str, str | None]:
    """Returns "nccl" or "gloo", and a warning if that is not what the user would expect."""
    if asked == "gloo":
        return "gloo", None
    if not gpu_count():
        warning = f'fault_tolerance.process_group is "{asked}" but there is no GPU; using gloo'
        return "gloo", None if asked == "auto" else warning
    version = torch.cuda.nccl.version()
    if version < _ABORTABLE_NCCL:
        name = f"{'RCCL' if torch.version.hip else 'NCCL'} {'.'.join(map(str, version))}"
        return "gloo", f"{name} cannot abort a collective safely; using gloo between replicas"
    return "nccl", None


def float8_dtype(device: torch.device) -> torch.dtype:
    """MI300 and MI325 (gfx94x) have an FP8 type of their own."""
    if device.type == "cuda" and torch.version.hip:
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        if architecture.startswith("gfx94"):
            return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn

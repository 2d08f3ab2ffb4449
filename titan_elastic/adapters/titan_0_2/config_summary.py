"""Lists what all replicas of a job must have in common, so that a joiner can be checked."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from titan_elastic.adapters.titan_0_2.layout import Layout
from titan_elastic.protocol.digest import digest
from titan_elastic.version import __version__

# The sections and keys that must be equal in all replicas.
_COMPARED_KEYS = (
    "model",
    "training",
    "optimizer",
    "lr_scheduler",
    "parallelism",
    "quantize",
    "debug.seed",
    "debug.deterministic",
    "debug.moe_force_load_balance",
    "checkpoint.enable",
    "checkpoint.load_only",
    "checkpoint.interval",
    "checkpoint.enable_first_step_checkpoint",
    "validation.enable",
    "fault_tolerance.min_replica_size",
    "fault_tolerance.batch_policy",
    "fault_tolerance.audit_interval",
    "fault_tolerance.max_skipped_batches",
    "fault_tolerance.semi_sync_method",
    "fault_tolerance.sync_steps",
    "fault_tolerance.num_fragments",
    "fault_tolerance.module_fqns_per_model_fragment",
    "fault_tolerance.fragment_sync_delay",
    "fault_tolerance.fragment_update_alpha",
    "fault_tolerance.should_quantize",
)
# The keys in those sections that change no result. Paths may differ by host, so the data itself
# is compared instead.
_IGNORED_KEYS = {
    "model.hf_assets_path",
    "model.tokenizer_path",
    "model.print_after_conversion",
    "training.dataset_path",
    "training.gc_freq",
    "training.gc_debug",
    "training.dataloader.pin_memory",
    "training.dataloader.prefetch_factor",
    "training.dataloader.persistent_workers",
}


def versions() -> dict[str, str]:
    """Returns the version of each package that must be the same on all hosts."""
    libraries = {name: version(name) for name in ("torch", "torchtitan")}
    return libraries | {"titan-elastic": __version__}


def summarize_config(
    config: Any, layout: Layout, parameters: Sequence[torch.Tensor], first_batch: Any
) -> dict[str, str]:
    """Returns each setting as text, by the name that an error should give it.

    `first_batch` is that of slot 0. It is None under a controller, which gives all replicas the
    same files, and tells them how many they are.
    """
    summary = {f"the version of {name}": number for name, number in versions().items()}
    for key in _COMPARED_KEYS:
        value = config
        for name in key.split("."):
            value = getattr(value, name)
        summary.update(_flattened(key, value))
    if first_batch is not None:
        summary["fault_tolerance.replicas"] = str(layout.replicas)
    shapes = [(tuple(p.shape), p.dtype, p.requires_grad) for p in parameters]
    return summary | {
        "fault_tolerance.group_size": str(layout.settings.group_size),
        "fault_tolerance.ranks_per_replica": str(layout.ranks),
        "fault_tolerance.process_group": layout.backend,
        "fault_tolerance.checksum_interval": str(layout.checksum_interval),
        "the device's FP8 type": layout.settings.float8,
        "the digest of the parameters' shapes": digest(shapes),
        "the digest of the first batch": _batch_digest(first_batch),
    }


def _flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields the full name and the text of a key, or of every key in a section."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _flattened(f"{key}.{field.name}", getattr(value, field.name))
    # An object that is shown with its address would differ in every process.
    elif key not in _IGNORED_KEYS and " at 0x" not in repr(value):
        yield key, repr(value)


def _batch_digest(batch: Any) -> str:
    """Returns a digest of the batch's integer tensors, such as its tokens.

    Floats are left out, because each process may augment its images differently.
    """
    hashed = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int32, torch.int64):
            hashed.update(leaf.cpu().numpy().tobytes())
    return hashed.hexdigest()

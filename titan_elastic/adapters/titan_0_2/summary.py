"""Lists those of TorchTitan 0.2.2's settings that all replicas of a job must have in common."""

import dataclasses
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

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


def compared_settings(config: Any) -> Iterator[tuple[str, str]]:
    for key in _COMPARED_KEYS:
        yield from _flattened(key, attrgetter(key)(config))


def _flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields the full name and the text of a key, or of every key in a section."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _flattened(f"{key}.{field.name}", getattr(value, field.name))
    # An object that is shown with its address would differ in every process.
    elif key not in _IGNORED_KEYS and " at 0x" not in repr(value):
        yield key, repr(value)

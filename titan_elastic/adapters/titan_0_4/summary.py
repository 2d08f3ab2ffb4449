"""Lists those of TorchTitan 0.4's settings that all replicas of a job must have in common."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

from titan_elastic.protocol.digest import digest

_COMPARED_SECTIONS = "training", "optim", "parallelism", "loss"
_COMPARED_KEYS = {
    "debug": ("seed", "deterministic"),
    "checkpointer": ("load_only", "interval", "enable_first_step_checkpoint"),
    "validator": ("freq",),
    "dataloader": ("seed", "shuffle", "max_num_documents"),
}


def compared_settings(config: Any, has_same_paths: bool) -> Iterator[tuple[str, str]]:
    """The model has thousands of keys, so they are compared as one digest."""
    for name in _COMPARED_SECTIONS:
        yield from flattened(name, getattr(config, name))
    for name, keys in _COMPARED_KEYS.items():
        for key in keys:
            yield f"{name}.{key}", repr(getattr(getattr(config, name), key, None))
    for name in ("model", "dataloader") if has_same_paths else ("model",):
        yield f"the digest of {name}", digest(list(flattened(name, getattr(config, name))))


def flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields the full name and the text of each value below a key.

    Of a function or any other object it gives only the type, since its text differs by process.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield key, type(value).__qualname__
        for field in dataclasses.fields(value):
            yield from flattened(f"{key}.{field.name}", getattr(value, field.name))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from flattened(f"{key}.{_text(name)}", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from flattened(f"{key}.{index}", item)
    else:
        yield key, _text(value)


def _text(value: Any) -> str:
    is_plain = value is None or isinstance(value, str | int | float | enum.Enum)
    return repr(value) if is_plain else type(value).__qualname__

"""Checks a job's keys and values against the types of the config's fields.

TorchTitan checks no types in a TOML, so a wrong one would fail much later and name no key.
"""

import dataclasses
import math
import re
import typing
from typing import Any, Literal

import typeguard
from torchtitan.config import TORCH_DTYPE_MAP

from titan_elastic.adapters.titan.spelling import known_spelling, suggestion
from titan_elastic.config import ConfigError

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
# The keys of [training] for which TorchTitan lists fewer choices than it can train with.
DTYPE_KEYS = ("dtype", "mixed_precision_param", "mixed_precision_reduce")


def field_types(config_class: type) -> dict[str, Any]:
    """Returns the annotation of each field of a dataclass, by the field's name."""
    hints = typing.get_type_hints(config_class)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class)}


def check_table(config_class: type, table: dict[str, Any], prefix: str = "") -> None:
    """Raises ConfigError for an unknown key or a wrong type, in a TOML table or below it.

    A value whose meaning is clear is corrected in place. `prefix` is the table's name and a dot.
    """
    types = field_types(config_class)
    for key, value in table.items():
        if key not in types:
            raise ConfigError(f"{prefix}{key} is not a known key. {suggestion(key, types)}")
        annotation = types[key]
        if _is_section(annotation):
            if not isinstance(value, dict):
                raise ConfigError(f"{prefix}{key} must be a section: write [{prefix}{key}]")
            check_table(annotation, value, f"{prefix}{key}.")
        elif _is_toml_type(annotation):
            table[key] = _checked_value(f"{prefix}{key}", annotation, value)


def respell_flags(config_class: type, flags: list[str]) -> list[str]:
    """Returns the flags with each choice in the letter case that tyro wants.

    For example, `--fault_tolerance.process_group GLOO` gets the value `gloo`.
    """
    respelt: list[str] = []
    choices: list[Any] = []  # Those of the latest key.
    for flag in flags:
        if not (match := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", flag)):
            respelt.append(known_spelling(flag, choices))
            continue
        key, value = match.groups()
        annotation: Any = config_class
        for name in key.replace("-", "_").split("."):
            annotation = field_types(annotation).get(name) if _is_section(annotation) else None
        choices = choices_of(annotation)
        respelt.append(flag if value is None else f"--{key}={known_spelling(value, choices)}")
    return respelt


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation)


def choices_of(annotation: Any) -> list[Any]:
    """Returns the values of every `Literal` in an annotation."""
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices_of(part)]


def _is_toml_type(annotation: Any) -> bool:
    """Returns whether TOML has that type. A custom config may use others, which tyro converts."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal or annotation in (*_TYPE_NAMES, type(None)):
        return True
    return bool(parts) and origin is not tuple and all(map(_is_toml_type, parts))


def _checked_value(key: str, annotation: Any, value: Any) -> Any:
    """Returns the value in its field's type and spelling, or raises ConfigError."""
    if key in [f"training.{name}" for name in DTYPE_KEYS]:
        dtype = known_spelling(value, TORCH_DTYPE_MAP)
        if dtype in list(TORCH_DTYPE_MAP):  # A list, because the value may be unhashable.
            return dtype
    choices = choices_of(annotation)
    value = _converted(key, annotation, known_spelling(value, choices))
    try:
        if isinstance(value, bool) and annotation in (int, float):
            raise typeguard.TypeCheckError("a bool is not a number")
        every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
        return typeguard.check_type(value, annotation, collection_check_strategy=every_item)
    except typeguard.TypeCheckError:
        expected = _TYPE_NAMES.get(annotation, f"of type {annotation}")
        if choices:
            expected = f"one of {', '.join(map(repr, choices))}"
        raise ConfigError(f"{key} is {value!r}, but must be {expected}") from None


def _converted(key: str, annotation: Any, value: Any) -> Any:
    """Converts a value of the wrong type if plain TorchTitan would train with it."""
    if annotation in (int, int | None) and isinstance(value, float) and math.isfinite(value):
        # TOML reads `steps = 1e4` as a float, and TorchTitan rounds the warm-up down.
        return int(value) if value.is_integer() or key == "lr_scheduler.warmup_steps" else value
    if annotation is bool and type(value) is int and value in (0, 1):
        return bool(value)
    if key == "activation_checkpoint.selective_ac_option" and type(value) is int:
        return str(value)
    if annotation == list[str] and type(value) is str and not key.startswith("fault_tolerance."):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value

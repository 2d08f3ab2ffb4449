"""Refuses a config with an unknown key, a value of the wrong type, or a number out of range.

TorchTitan checks no types in a TOML, so a wrong one would fail much later and name no key.
"""

import dataclasses
import difflib
import math
import re
import typing
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, Literal

import typeguard
from torchtitan.config import TORCH_DTYPE_MAP

from titan_elastic.config import ConfigError

_MINIMUMS = {
    "fault_tolerance.group_size": 0,
    "fault_tolerance.ranks_per_replica": 0,
    "fault_tolerance.min_replica_size": 1,
    "fault_tolerance.process_group_timeout_ms": 1,
    "fault_tolerance.replica_id": 0,
    "fault_tolerance.hang_timeout_seconds": 0,
    "fault_tolerance.checksum_interval": 0,
    "fault_tolerance.final_save_timeout_seconds": 0,
    "fault_tolerance.sync_steps": 1,
    "fault_tolerance.num_fragments": 1,
    "fault_tolerance.fragment_sync_delay": 0,
    "fault_tolerance.hosts_per_replica": 1,
    "fault_tolerance.spare_hosts": 0,
    "fault_tolerance.host_timeout_seconds": 1,
    "fault_tolerance.controller_timeout_seconds": 1,
    "fault_tolerance.prometheus_port": 0,
    "fault_tolerance.replicas": 0,
    "fault_tolerance.read_ahead_steps": 0,
    "fault_tolerance.audit_interval": 0,
    "fault_tolerance.max_skipped_batches": 0,
    "fault_tolerance.max_unsaved_minutes": 0,
    "fault_tolerance.snapshot_budget_percent": 0,
    "training.steps": 1,
    "metrics.log_freq": 1,
    "parallelism.data_parallel_replicate_degree": 1,
    "parallelism.context_parallel_degree": 1,
    "parallelism.tensor_parallel_degree": 1,
    "parallelism.pipeline_parallel_degree": 1,
    "parallelism.expert_parallel_degree": 1,
}
# With fewer, there would be no time to hand a data stream from one replica to another.
_FEWEST_STEPS_AHEAD = 8
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
# The keys of [training] for which TorchTitan lists fewer choices than it can train with.
DTYPE_KEYS = ("dtype", "mixed_precision_param", "mixed_precision_reduce")


def check_config(config: Any) -> None:
    """Raises ConfigError for a value that is wrong whatever the other values are."""
    check_minimums(config, _MINIMUMS)
    if config.fault_tolerance.prometheus_port > 65535:
        raise ConfigError("fault_tolerance.prometheus_port must be at most 65535")
    if config.fault_tolerance.snapshot_budget_percent > 100:
        raise ConfigError("fault_tolerance.snapshot_budget_percent must be at most 100")
    if 0 < config.fault_tolerance.read_ahead_steps < _FEWEST_STEPS_AHEAD:
        raise ConfigError(
            f"fault_tolerance.read_ahead_steps must be 0, or at least {_FEWEST_STEPS_AHEAD}"
        )


def check_minimums(config: Any, minimums: Mapping[str, int]) -> None:
    for key, minimum in minimums.items():
        value = attrgetter(key)(config)
        if not value >= minimum:  # Unlike `<`, this refuses NaN.
            raise ConfigError(f"{key} is {value}, but must be at least {minimum}")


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
        elif f"{prefix}{key}" == "fault_tolerance.batch_ramp":
            table[key] = _checked_pairs(f"{prefix}{key}", value)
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


def _checked_pairs(key: str, value: Any) -> list[tuple[int, int]]:
    """TOML has lists where the field has tuples, which its flag needs."""
    if isinstance(value, list | tuple) and all(isinstance(each, list | tuple) for each in value):
        pairs = [[_converted(key, int, number) for number in each] for each in value]
        if all(list(map(type, each)) == [int, int] for each in pairs):
            return [(step, size) for step, size in pairs]
    raise ConfigError(
        f"{key} is {value!r}, but must be pairs of whole numbers, as in [[1000, 256], [5000, 512]]"
    )


def _converted(key: str, annotation: Any, value: Any) -> Any:
    """Converts a value of the wrong type if plain TorchTitan would train with it."""
    if annotation in (int, int | None) and isinstance(value, float) and math.isfinite(value):
        # TOML reads `steps = 1e4` as a float, and TorchTitan rounds the warm-up down.
        return int(value) if value.is_integer() or key == "lr_scheduler.warmup_steps" else value
    if annotation is bool and type(value) is int and value in (0, 1):
        return bool(value)
    if key == "activation_checkpoint.selective_ac_option" and type(value) is int:
        return str(value)
    if key == "fault_tolerance.interface" and type(value) is list:
        return ",".join(map(str, value))
    if key == "fault_tolerance.skip_batches" and type(value) is list:
        return [str(each) if type(each) is int else each for each in value]
    takes_commas = key == "fault_tolerance.skip_batches" or not key.startswith("fault_tolerance.")
    if annotation == list[str] and type(value) is str and takes_commas:
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def known_spelling(value: Any, known: Iterable[Any]) -> Any:
    """Returns the known value that `value` is in another letter case, or else `value` itself."""
    known = list(known)
    if isinstance(value, str) and value not in known:
        return next((each for each in known if str(each).lower() == value.strip().lower()), value)
    return value


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the known word closest to `word`, or else lists them all."""
    known = sorted(known)
    by_lower_case = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]}?"
    return f"Choose from: {', '.join(known)}"

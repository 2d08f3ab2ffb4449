"""Reads a job through TorchTitan's parser, with our section in it and errors that name the fix."""

import dataclasses
import difflib
import importlib
import math
import re
import tomllib
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import typeguard
import tyro
from torchtitan.config import TORCH_DTYPE_MAP, ConfigManager, JobConfig

from titan_elastic.config import ConfigError, FaultTolerance
from titan_elastic.job.source import JobSource

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
# TorchTitan lists fewer choices for these than it trains with.
_DTYPE_KEYS = ("dtype", "mixed_precision_param", "mixed_precision_reduce")


@dataclass
class ElasticJobConfig(JobConfig):
    """A TorchTitan job with fault tolerance."""

    fault_tolerance: FaultTolerance = field(default_factory=FaultTolerance)


class _Manager(ConfigManager):
    def __init__(self, job: JobSource) -> None:
        super().__init__(ElasticJobConfig)
        self._job = job
        try:
            self.values = tomllib.loads(job.text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigError(f"not valid TOML: {error}") from None

    def _maybe_load_toml(self, args: list[str]) -> dict[str, Any]:
        # The text as it was at launch: a replacement must not see later edits to the file.
        return self.values

    def _maybe_add_custom_config(self, args: list[str], values: dict[str, Any]) -> type:
        try:
            merged = super()._maybe_add_custom_config(args, values)
        except (ModuleNotFoundError, AttributeError) as error:
            raise ConfigError(
                f"job.custom_config_module: {error}. It must name an importable module "
                "that has a JobConfig class"
            ) from None
        merged = _with_our_section(merged)
        _check_table(merged, values, "")
        args[:] = _tidy_flags(merged, args)
        return merged


def parse(job: JobSource) -> Any:
    config = _Manager(job).parse_args(["--job.config_file", job.path, *job.flags])
    if module := config.experimental.custom_import:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"experimental.custom_import: {error}. Install it, or put it on PYTHONPATH"
            ) from None
    return config


def warm_parser() -> None:
    """tyro keeps the source that it reads for each field's help, so forks need not read it."""
    tyro.cli(JobConfig, args=[])


def unlisted_choices(config: Any) -> list[str]:
    """Returns a warning for each value that TorchTitan does not offer, but lets through."""
    types = _field_types(type(config.training))
    return [
        f"training.{key} is {value!r}. TorchTitan offers only "
        f"{' or '.join(map(repr, _choices(types[key])))}, but it is used as given"
        for key in _DTYPE_KEYS
        if _choices(types[key])
        and (value := getattr(config.training, key)) not in _choices(types[key])
    ]


def suggestion(word: str, known: Iterable[str]) -> str:
    known = sorted(known)
    by_lower_case = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]}?"
    return f"Choose from: {', '.join(known)}"


def spelt_as(value: Any, known: Iterable[Any]) -> Any:
    """The known spelling of a value that may be in another letter case."""
    known = list(known)
    if isinstance(value, str) and value not in known:
        return next((k for k in known if str(k).lower() == value.strip().lower()), value)
    return value


def _field_types(config_class: type) -> dict[str, Any]:
    hints = typing.get_type_hints(config_class)
    return {f.name: hints[f.name] for f in dataclasses.fields(config_class)}


def _with_our_section(merged: type) -> type:
    """A custom module may add keys to the section, but stock defaults must not replace ours."""
    section = _field_types(merged)["fault_tolerance"]
    if section is FaultTolerance:
        return merged
    ours = _field_types(FaultTolerance)
    extra = [(f.name, f.type, f) for f in dataclasses.fields(section) if f.name not in ours]
    section = dataclasses.make_dataclass("FaultTolerance", extra, bases=(FaultTolerance,))
    replaced = [("fault_tolerance", section, field(default_factory=section))]
    return dataclasses.make_dataclass("JobConfig", replaced, bases=(merged,))


def _choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _is_plain(annotation: Any) -> bool:
    """Whether TOML can spell the type. A custom config may have others, which tyro converts."""
    if typing.get_origin(annotation) is Literal or annotation in (*_TYPE_NAMES, type(None)):
        return True
    parts = typing.get_args(annotation)
    return bool(parts) and typing.get_origin(annotation) is not tuple and all(map(_is_plain, parts))


def _check_table(config_class: type, table: dict[str, Any], prefix: str) -> None:
    types = _field_types(config_class)
    for key, value in table.items():
        if key not in types:
            raise ConfigError(f"{prefix}{key} is not a known key. {suggestion(key, types)}")
        annotation = types[key]
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            if not isinstance(value, dict):
                raise ConfigError(f"{prefix}{key} must be a section: write [{prefix}{key}]")
            _check_table(annotation, value, f"{prefix}{key}.")
        elif _is_plain(annotation):
            table[key] = _checked_value(f"{prefix}{key}", annotation, value)


def _as_meant(key: str, annotation: Any, value: Any) -> Any:
    """Converts a value of another type whose meaning is plain. TorchTitan checks no types."""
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


def _checked_value(key: str, annotation: Any, value: Any) -> Any:
    if key in [f"training.{name}" for name in _DTYPE_KEYS]:
        dtype = spelt_as(value, TORCH_DTYPE_MAP)
        if dtype in list(TORCH_DTYPE_MAP):
            return dtype
    choices = _choices(annotation)
    value = _as_meant(key, annotation, spelt_as(value, choices))
    try:
        if isinstance(value, bool) and annotation in (int, float):
            raise typeguard.TypeCheckError("a bool is no number")
        every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
        return typeguard.check_type(value, annotation, collection_check_strategy=every_item)
    except typeguard.TypeCheckError:
        expected = (
            f"one of {', '.join(map(repr, choices))}"
            if choices
            else _TYPE_NAMES.get(annotation, f"of type {annotation}")
        )
        raise ConfigError(f"{key} is {value!r}, but must be {expected}") from None


def _tidy_flags(config_class: type, flags: list[str]) -> list[str]:
    """Respells the values of choices, which tyro takes in one letter case only."""
    tidy: list[str] = []
    choices: list[Any] = []
    for flag in flags:
        if not (match := re.fullmatch(r"--([\w.-]+)(=(.*))?", flag)):
            tidy.append(spelt_as(flag, choices))
            continue
        annotation: Any = config_class
        for key in match[1].replace("-", "_").split("."):
            is_section = isinstance(annotation, type) and dataclasses.is_dataclass(annotation)
            annotation = _field_types(annotation).get(key) if is_section else None
        choices = _choices(annotation)
        tidy.append(f"--{match[1]}={spelt_as(match[3], choices)}" if match[2] else flag)
    return tidy

"""A job for TorchTitan 0.2.2: a TOML and its flags. `titan/job.py` describes the members."""

import copy
import dataclasses
import re
import tomllib
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.metrics import WandBLogger
from torchtitan.components.tokenizer import build_hf_tokenizer
from torchtitan.config import Checkpoint, JobConfig
from torchtitan.experiments import _supported_experiments
from torchtitan.models import _supported_models
from torchtitan.protocols import train_spec
from torchtitan.protocols.train_spec import get_train_spec
from torchtitan.tools.logging import init_logger
from torchtitan.train import Trainer

from titan_elastic.adapters import MetricsLogger
from titan_elastic.adapters.titan.checkpoints.options import NEWEST
from titan_elastic.adapters.titan.config_checks import (
    DTYPE_KEYS,
    check_minimums,
    choices_of,
    field_types,
    known_spelling,
    suggestion,
)
from titan_elastic.adapters.titan.export.conversion import Conversion
from titan_elastic.adapters.titan.job import (
    TitanJob,
    check_is_trainer,
    own_step_methods,
    replaced_methods,
)
from titan_elastic.adapters.titan_0_2.config import parse
from titan_elastic.adapters.titan_0_2.cpu import for_this_machine
from titan_elastic.adapters.titan_0_2.trainer import ElasticTrainer
from titan_elastic.config import ConfigError
from titan_elastic.job import places
from titan_elastic.job.spec import JobSource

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
# The keys in those sections that change no result.
_IGNORED_KEYS = {
    "model.print_after_conversion",
    "training.gc_freq",
    "training.gc_debug",
    "training.dataloader.pin_memory",
    "training.dataloader.prefetch_factor",
    "training.dataloader.persistent_workers",
}
# Paths may differ by host, so the data itself is compared instead.
_PATHS = "model.hf_assets_path", "model.tokenizer_path", "training.dataset_path"
# What decides what is trained, besides the sections that a user's config adds.
_TRAINED_KEYS = (
    "model",
    "training",
    "optimizer",
    "lr_scheduler",
    "quantize",
    "debug.seed",
    "debug.moe_force_load_balance",
    "experimental.custom_import",
    "job.custom_config_module",
)
_SAME_JOB_KEYS = "training.steps", "training.enable_cpu_offload", "optimizer.implementation"


def load(source: JobSource, trainer_class: Any = Trainer) -> "TomlJob":
    check_is_trainer(trainer_class, Trainer)
    job = TomlJob(parse(source), trainer_class)
    is_in_toml = "enable" in tomllib.loads(source.text).get("fault_tolerance", {})
    flags = [flag.replace("-", "_") for flag in source.flags]
    job.asks_for_replicas = is_in_toml or "__fault_tolerance.enable" in flags
    return job


class TomlJob(TitanJob):
    smaller_units_advice = "lower training.local_batch_size, and keep training.global_batch_size"

    def __init__(self, config: Any, trainer_class: Any = Trainer) -> None:
        self.config, self.trainer_class = config, trainer_class
        self.fault_tolerance = config.fault_tolerance
        self.title, self.dump_folder = config.job.description, config.job.dump_folder
        self.hf_assets_path = config.model.hf_assets_path
        self.has_checkpoints = config.checkpoint.enable
        unused = Checkpoint(enable=True, keep_latest_k=0)
        self.checkpoint = config.checkpoint if self.has_checkpoints else unused
        self.trained_settings = dict(_trained_settings(config))
        self.creates_seed_checkpoint = config.checkpoint.create_seed_checkpoint
        self.microbatch_tokens = config.training.local_batch_size * config.training.seq_len
        self.uses_float8 = any("float8" in name for name in config.model.converters)
        replaced = partial(replaced_methods, trainer_class, Trainer)
        steps = replaced("train_step", "forward_backward_step")
        inner = replaced("batch_generator", "post_dataloading_process")
        self.own_step = own_step_methods(self.fault_tolerance, steps, inner)
        self.has_own_batch_generator = "batch_generator" in inner
        self.has_own_loop_code = any(steps + inner + replaced("train", "should_continue_training"))

    @property
    def model_name(self) -> str:
        return f"{self.config.model.name} {self.config.model.flavor}"

    def check(self) -> list[str]:
        """It corrects the letter case of the model's and the optimizer's names."""
        config = self.config
        check_minimums(config, {"training.local_batch_size": 1, "training.seq_len": 1})
        if config.checkpoint.enable:
            check_minimums(config, {"checkpoint.interval": 1})
        _check_names(config)
        is_plain = self.creates_seed_checkpoint or not self.fault_tolerance.enable
        if is_plain and self.has_checkpoints and places.is_url(self.checkpoint.folder):
            raise ConfigError("checkpoint.folder: plain TorchTitan 0.2.2 cannot write to a URL")
        return _unlisted_dtype_warnings(config) + _check_disabled_checkpoints(config.checkpoint)

    def fit_to_replicas(self) -> list[str]:
        config = self.config
        if config.optimizer.early_step_in_backward:
            raise ConfigError(
                "optimizer.early_step_in_backward changes weights before replicas agree on a step. "
                "Turn it off"
            )
        if config.comm.mode != "default":
            raise ConfigError(
                f"comm.mode {config.comm.mode!r} does not train. Set fault_tolerance.enable = false"
            )
        if config.checkpoint.enable and config.checkpoint.keep_latest_k == 1:
            raise ConfigError("checkpoint.keep_latest_k is 1, but TorchTitan needs 0, 2 or more")
        return []

    def accumulation(self, data_ranks: int) -> int:
        rows = self.config.training.global_batch_size
        return (
            1 if rows < 0 else self.microbatches_in(rows, data_ranks, "training.global_batch_size")
        )

    def microbatches_in(self, size: int, data_ranks: int, name: str) -> int:
        rows: int = self.config.training.local_batch_size
        if size % (data_ranks * rows) or size <= 0:
            raise ConfigError(
                f"{name} is {size}, but must be a multiple of {data_ranks * rows}: {data_ranks} "
                f"data ranks over all replicas times a local_batch_size of {rows}"
            )
        return size // (data_ranks * rows)

    def uses_fsdp(self, data_ranks: int) -> bool:
        degrees = self.config.parallelism
        shards = data_ranks // degrees.data_parallel_replicate_degree
        return bool(shards * degrees.context_parallel_degree > 1)

    def describe_microbatches(self, count: int) -> str:
        rows = self.config.training.local_batch_size
        return f"{rows} rows = {count * rows} rows, {count * self.microbatch_tokens:,} tokens"

    def build_model(self) -> torch.nn.Module:
        return get_train_spec(self.config.model.name).model_cls(self._model_arguments())

    def _model_arguments(self) -> Any:
        spec = get_train_spec(self.config.model.name)
        arguments = copy.deepcopy(spec.model_args[self.config.model.flavor])
        arguments.update_from_config(self.config)
        return arguments

    def conversion(self) -> Conversion:
        from titan_elastic.adapters.titan_0_2.conversion import conversion_of  # It imports Qwen3.

        with torch.device("meta"):
            model = self.build_model()
        return conversion_of(model, self._model_arguments(), self.config)

    def needs_tokenizer_files(self) -> bool:
        return get_train_spec(self.config.model.name).build_tokenizer_fn is build_hf_tokenizer

    def has_state_dict_adapter(self) -> bool:
        return get_train_spec(self.config.model.name).state_dict_adapter is not None

    def compared_settings(self, has_same_paths: bool) -> Iterator[tuple[str, str]]:
        return _settings(self.config, _COMPARED_KEYS, but=_PATHS)

    def all_settings(self) -> Iterator[tuple[str, str]]:
        return _settings(self.config, [each.name for each in dataclasses.fields(self.config)], ())

    def what_is_trained(self) -> str:
        config, model = self.config, self.config.model
        trained = model.name, model.flavor, config.training, config.optimizer, config.lr_scheduler
        return re.sub(r" at 0x\w+", "", repr(trained))  # An object's address differs by process.

    def start_logging(self) -> None:
        init_logger()

    def open_wandb(self, folder: Path) -> MetricsLogger:
        return WandBLogger(str(folder), self.config)

    def trainer_bases(self) -> tuple[type, ...]:
        return ElasticTrainer, for_this_machine(self.trainer_class)

    def train_plainly(self) -> None:
        trainer = for_this_machine(self.trainer_class)(self.config)
        if self.creates_seed_checkpoint:
            trainer.checkpointer.save(curr_step=0, last_step=True)
        elif self.config.comm.mode != "local_tensor":
            trainer.train()
        trainer.close()


def _check_disabled_checkpoints(section: Any) -> list[str]:
    if section.enable:
        return []
    if section.load_step != NEWEST:
        raise ConfigError("checkpoint.load_step needs checkpoint.enable = true")
    keys = [key for key in ("initial_load_path", "initial_load_in_hf") if getattr(section, key)]
    return [f"checkpoint.{key} has no effect without checkpoint.enable" for key in keys]


def _unlisted_dtype_warnings(config: Any) -> list[str]:
    """Returns a warning for each dtype that TorchTitan does not offer, but lets through."""
    types = field_types(type(config.training))
    warnings = []
    for key in DTYPE_KEYS:
        choices, value = choices_of(types[key]), getattr(config.training, key)
        if choices and value not in choices:
            warnings.append(
                f"training.{key} is {value!r}. TorchTitan offers only "
                f"{' or '.join(map(repr, choices))}, but it is used as given"
            )
    return warnings


def _check_names(config: Any) -> None:
    model = config.model
    names = {*train_spec._extra_train_specs, *_supported_models, *_supported_experiments}
    model.name = _require_known("model.name", model.name, names)
    flavors = get_train_spec(model.name).model_args
    model.flavor = _require_known("model.flavor", model.flavor, flavors)
    config.optimizer.name = known_spelling(config.optimizer.name, ["Adam", "AdamW"])


def _require_known(key: str, value: str, known: Any) -> str:
    """Returns the known spelling of the value of `key`, or raises ConfigError."""
    value = known_spelling(value, known)
    if value not in known:
        raise ConfigError(f"{key} {value!r} is not known. {suggestion(value, known)}")
    return value


def _trained_settings(config: Any) -> Iterator[tuple[str, str]]:
    titans = {field.name for field in dataclasses.fields(JobConfig)}
    added = [field.name for field in dataclasses.fields(config) if field.name not in titans]
    settings = dict(_settings(config, [*_TRAINED_KEYS, *added], but=_SAME_JOB_KEYS))
    yield from settings.items()
    # A key that only one of two launches has is not compared, so the names are a setting too.
    usual = dict(_settings(JobConfig(), _TRAINED_KEYS, but=()))
    yield "the keys that the config adds", repr(sorted(settings.keys() - usual.keys()))


def _settings(config: Any, keys: Sequence[str], but: Sequence[str]) -> Iterator[tuple[str, str]]:
    for key in keys:
        yield from (each for each in _flattened(key, attrgetter(key)(config)) if each[0] not in but)


def _flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields the full name and the text of a key, or of every key in a section."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _flattened(f"{key}.{field.name}", getattr(value, field.name))
    elif isinstance(value, set | frozenset):  # Its order differs by process.
        yield key, repr(sorted(map(repr, value)))
    # An object that is shown with its address would differ in every process.
    elif key not in _IGNORED_KEYS and " at 0x" not in repr(value):
        yield key, repr(value)

"""A job for TorchTitan 0.4: a recipe and its flags. `titan/job.py` describes the members."""

import dataclasses
import enum
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.loss import ChunkedLossWrapper
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.config import Configurable
from torchtitan.models.common.attention.attention import FlexInnerAttention
from torchtitan.models.common.moe.moe import BatchWiseLoadBalanceLoss
from torchtitan.observability.logging import init_logger
from torchtitan.observability.metrics import WandBLogger
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

from titan_elastic.adapters import MetricsLogger
from titan_elastic.adapters.titan.export.conversion import Conversion
from titan_elastic.adapters.titan.job import (
    TitanJob,
    check_is_trainer,
    own_step_methods,
    replaced_methods,
)
from titan_elastic.adapters.titan_0_4.cpu import for_this_machine
from titan_elastic.adapters.titan_0_4.recipe import load_recipe
from titan_elastic.adapters.titan_0_4.train_step import INNER_METHODS
from titan_elastic.adapters.titan_0_4.trainer import ElasticTrainer, start_structured_log
from titan_elastic.config import ConfigError
from titan_elastic.job.spec import JobSource
from titan_elastic.protocol.digest import digest

# What 0.4 calls the keys that our messages name. The first match wins.
_KEY_NAMES = {
    "checkpoint.enable = true": "a checkpointer",
    "checkpoint.enable": "a checkpointer",
    "checkpoint.": "checkpointer.",
    "job.dump_folder": "dump_folder",
    "model.hf_assets_path": "hf_assets_path",
    "[parallelism]": "parallelism",
}
_KEY = re.compile(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, _KEY_NAMES))})(?<!\.(?![a-z]))")
_COMPARED_SECTIONS = "training", "optim", "parallelism", "loss"
_COMPARED_KEYS = {
    "debug": ("seed", "deterministic"),
    "checkpointer": ("load_only", "interval", "enable_first_step_checkpoint"),
    "validator": ("freq",),
    "dataloader": ("seed", "shuffle", "max_num_documents"),
}
_MOST_KEYS = 200
_TRAINED_SECTIONS = "model", "optim", "loss", "dataloader", "tokenizer", "hf_assets_path"
# The keys below those that change only speed or memory, or that follow from the parallelism.
_SPEED_KEY = re.compile(r"\.(\w*cuda_graph|\w*prefetch|\w*sharding_config|gc_|enable_cpu_offload)")


def load(source: JobSource, trainer_class: Any = Trainer) -> "RecipeJob":
    """The recipe's config names its trainer class, unless `launch` was given another."""
    check_is_trainer(trainer_class, Trainer)
    config, asks_for_replicas = load_recipe(source.flags)
    job = RecipeJob(config, config._owner if trainer_class is Trainer else trainer_class)
    job.asks_for_replicas = asks_for_replicas
    flags = " ".join(source.flags)
    job.title = match[1] if (match := re.search(r"--config[ =](\S+)", flags)) else ""
    return job


class RecipeJob(TitanJob):
    smaller_units_advice = (
        "lower training.num_tokens_per_microbatch_per_dp_rank, and set "
        "training.num_tokens_per_train_step to the present batch"
    )

    def __init__(self, config: Any, trainer_class: Any) -> None:
        self.config, self.trainer_class = config, trainer_class
        self.fault_tolerance = config.fault_tolerance
        self.dump_folder, self.hf_assets_path = config.dump_folder, config.hf_assets_path
        self.has_checkpoints = config.checkpointer is not None
        # With its default for this key, TorchTitan logs a warning.
        unused = CheckpointManager.Config(initial_load_model_only=False, keep_latest_k=0)
        self.checkpoint = config.checkpointer or unused
        self.trained_settings = dict(_trained_settings(config))
        self.creates_seed_checkpoint = config.create_seed_checkpoint
        degrees, tokens = config.parallelism, config.training.num_tokens_per_microbatch_per_dp_rank
        has_pipeline = degrees.pipeline_parallel_degree > 1
        self.microbatch_tokens = tokens * (degrees.num_pp_microbatches if has_pipeline else 1)
        self.uses_float8 = False  # Its formats with block scales are the same on all devices.
        replaced = partial(replaced_methods, trainer_class, Trainer)
        in_engine = partial(replaced_methods, trainer_class.engine_cls, TrainingEngine)
        steps = replaced("train_step") + in_engine("forward_backward")
        inner = replaced("microbatch_generator") + in_engine(*INNER_METHODS)
        self.own_step = own_step_methods(self.fault_tolerance, steps, inner)
        self.has_own_batch_generator = "microbatch_generator" in inner
        around = replaced("train", "should_continue_training") + in_engine("optim_step")
        self.has_own_loop_code = any(steps + inner + around)
        is_tied = getattr(config.model, "enable_weight_tying", False)
        if is_tied and isinstance(config.loss, ChunkedLossWrapper.Config):
            self.adds_twice = "tied weights and ChunkedLossWrapper"

    @property
    def model_name(self) -> str:
        return type(self.config.model).__qualname__.removesuffix(".Config")

    def check(self) -> list[str]:
        if self.creates_seed_checkpoint and not self.has_checkpoints:
            raise ConfigError("create_seed_checkpoint needs a checkpointer")
        return []

    def fit_to_replicas(self) -> list[str]:
        config, trainer_class = self.config, self.trainer_class
        ema, section = config.optim.ema, config.fault_tolerance
        if trainer_class.__module__.startswith("torchtitan.experiments."):
            raise ConfigError(
                f"the experimental {trainer_class.__name__} is not supported. "
                "Use TorchTitan's Trainer"
            )
        if config.comm.backend != "default":
            raise ConfigError(
                f"comm.backend {config.comm.backend!r} does not train. "
                "Set fault_tolerance.enable = false"
            )
        if section.semi_sync_method:
            raise ConfigError("fault_tolerance.semi_sync_method needs TorchTitan 0.2.2")
        if config.sdc_replayer:
            raise ConfigError(
                "sdc_replayer is not supported. Set fault_tolerance.audit_interval in its place, "
                "which also names the faulty device"
            )
        if config.dist_moe_runtime:
            raise ConfigError(
                "dist_moe_runtime is not supported: a heal does not cover its buffers"
            )
        if ema and ema.offload_to_cpu:
            raise ConfigError(
                "optim.ema.offload_to_cpu is not supported: a heal could copy an average that its "
                "stream is still writing. Turn it off"
            )
        if not getattr(config.dataloader, "repeat", True):
            raise ConfigError(
                "dataloader.repeat must be True, as with any data parallelism in TorchTitan 0.4"
            )
        _check_model(config.model)
        if config.checkpointer:
            _check_checkpointer(config.checkpointer)
        return _turn_off_speed_options(config)

    def accumulation(self, data_ranks: int) -> int:
        tokens, key = self.config.training.num_tokens_per_train_step, "num_tokens_per_train_step"
        return self.microbatches_in(tokens, data_ranks, f"training.{key}") if tokens > 0 else 1

    def microbatches_in(self, size: int, data_ranks: int, name: str) -> int:
        count, remainder = divmod(size, data_ranks * self.microbatch_tokens)
        if remainder or size <= 0:
            raise ConfigError(
                f"{name} is {size}, but must be a multiple of "
                f"{data_ranks * self.microbatch_tokens}: {data_ranks} data ranks over all replicas "
                f"times {self.microbatch_tokens} tokens"
            )
        return count

    def uses_fsdp(self, data_ranks: int) -> bool:
        return True

    def describe_microbatches(self, count: int) -> str:
        return f"{self.microbatch_tokens:,} tokens = {count * self.microbatch_tokens:,} tokens"

    def build_model(self) -> torch.nn.Module:
        return self.config.model.build()

    def needs_tokenizer_files(self) -> bool:
        return isinstance(self.config.tokenizer, HuggingFaceTokenizer.Config)

    def has_state_dict_adapter(self) -> bool:
        return self.config.model._owner.state_dict_adapter_cls is not None

    def conversion(self) -> Conversion:
        from titan_elastic.adapters.titan_0_4.conversion import conversion_of  # It imports Qwen3.

        with torch.device("meta"):
            return conversion_of(self.build_model(), self.config.model)

    def compared_settings(self, has_same_paths: bool) -> Iterator[tuple[str, str]]:
        """The model has thousands of keys, so they are compared as one digest."""
        config = self.config
        for name in _COMPARED_SECTIONS:
            yield from _flattened(name, getattr(config, name))
        for name, keys in _COMPARED_KEYS.items():
            for key in keys:
                yield f"{name}.{key}", repr(getattr(getattr(config, name), key, None))
        for name in ("model", "dataloader") if has_same_paths else ("model",):
            yield f"the digest of {name}", digest(list(_flattened(name, getattr(config, name))))

    def all_settings(self) -> Iterator[tuple[str, str]]:
        """A section with too many keys for that, such as the model, is one long text."""
        for name in (field.name for field in dataclasses.fields(self.config)):
            section = getattr(self.config, name)
            if name == "fault_tolerance":
                yield from ((f"{name}.{key}", repr(value)) for key, value in vars(section).items())
            else:
                keys = list(_flattened(name, section, _full_text))
                yield from keys if len(keys) <= _MOST_KEYS else [(name, repr(keys))]

    def what_is_trained(self) -> str:
        sections = "model", "training", "optim"
        return repr([list(_flattened(name, getattr(self.config, name))) for name in sections])

    def gpu_only_settings(self) -> list[str]:
        has_flex = any(self.config.model.traverse(FlexInnerAttention.Config))
        return ["the backward pass of flex attention"] if has_flex else []

    def ema_copies(self) -> int:
        ema = self.config.optim.ema
        return len(ema.decays) + len(ema.half_life_fractions) if ema else 0

    def retention_exemption(self) -> Callable[[int], bool] | None:
        return self.checkpoint.purge_exempt and self.checkpoint.purge_exempt.build()

    def with_own_key_names(self, message: str) -> str:
        return _KEY.sub(lambda match: _KEY_NAMES[match[0]], message)

    def start_logging(self) -> None:
        init_logger()

    def open_wandb(self, folder: Path) -> MetricsLogger:
        return WandBLogger(str(folder), self.config.to_dict())

    def trainer_bases(self) -> tuple[type, ...]:
        return ElasticTrainer, for_this_machine(self.trainer_class)

    def train_plainly(self) -> None:
        start_structured_log(self, "training")
        trainer = for_this_machine(self.trainer_class)(self.config)
        if self.creates_seed_checkpoint:
            trainer.engine.save_checkpoint(last_step=True)
        else:
            trainer.train()
        trainer.close()


def _turn_off_speed_options(config: Any) -> list[str]:
    """Turns off what needs a whole step in one call, and changes no result. Returns warnings."""
    training, warnings = config.training, []
    if not training.disable_cuda_graphs:
        warnings.append(
            "CUDA graphs are turned off, because a replica's microbatches differ from step to "
            "step. Set training.disable_cuda_graphs = True to say so"
        )
    training.disable_cuda_graphs = True
    training.cuda_graph_per_microbatch_group = config.optim.enable_cuda_graph = False
    if config.parallelism.fsdp_defer_gradient_reduction:
        warnings.append(
            "parallelism.fsdp_defer_gradient_reduction has no effect: each microbatch is reduced"
        )
    return warnings


def _check_model(model: Any) -> None:
    """Refuses parts whose state depends on which microbatches a replica has computed."""
    for name, part, _, _ in model.traverse(Configurable.Config, recurse=True):
        if isinstance(part, BatchWiseLoadBalanceLoss.Config):
            raise ConfigError(
                f"model.{name}: BatchWiseLoadBalanceLoss is not supported, since it would count "
                "only one replica's tokens. Use MicrobatchWiseLoadBalanceLoss"
            )
        # By its name, because importing that model needs torchvision.
        if type(part).__qualname__.startswith("QKClipFlexInnerAttention."):
            raise ConfigError(
                f"model.{name}: QK clipping is not supported, since each replica would scale "
                "the weights by its own logits"
            )


def _check_checkpointer(section: Any) -> None:
    if not isinstance(section, CheckpointManager.Config):
        raise ConfigError(
            f"checkpointer: {type(section).__qualname__} is not supported. "
            "Use CheckpointManager.Config"
        )


def _trained_settings(config: Any) -> Iterator[tuple[str, str]]:
    """Yields the keys of `training` one by one, and a digest of each other section."""
    titans = {field.name for field in dataclasses.fields(Trainer.Config)} | {"fault_tolerance"}
    added = [field.name for field in dataclasses.fields(config) if field.name not in titans]
    # A section that only one of two launches has is not compared, so the names are a setting too.
    yield "the keys that the config adds", repr(sorted(added))
    for name in *_TRAINED_SECTIONS, *added:
        settings = _flattened(name, getattr(config, name), _full_text)
        yield name, digest([each for each in settings if not _SPEED_KEY.search(each[0])])
    for key, text in _flattened("training", config.training):
        if key != "training.steps" and not _SPEED_KEY.search(key):
            yield key, text
    yield "debug.seed", repr(config.debug.seed)


def _text(value: Any) -> str:
    is_plain = value is None or isinstance(value, str | int | float | enum.Enum)
    return repr(value) if is_plain else type(value).__qualname__


def _full_text(value: Any) -> str:
    """Also tells paths and functions apart, which may be all that names a job's data."""
    if isinstance(value, partial):
        return repr(
            [_full_text(value.func), *_flattened("", [value.args, value.keywords], _full_text)]
        )
    if isinstance(value, os.PathLike | torch.dtype):
        return str(value)
    return getattr(value, "__qualname__", None) or _text(value)


def _flattened(
    key: str, value: Any, text: Callable[[Any], str] = _text
) -> Iterator[tuple[str, str]]:
    """Yields the full name and the text of each value below a key.

    By default it gives only the type of a function or any other object, since its text differs by
    process.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield key, type(value).__qualname__
        for field in dataclasses.fields(value):
            yield from _flattened(f"{key}.{field.name}", getattr(value, field.name), text)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flattened(f"{key}.{_text(name)}", item, text)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _flattened(f"{key}.{index}", item, text)
    else:
        yield key, text(value)

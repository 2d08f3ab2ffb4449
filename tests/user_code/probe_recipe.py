"""The probe for TorchTitan 0.4, as recipes. `probe {JSON}` names one with those settings.

The settings have the keys of 0.2.2, so that a test runs on both versions. With `model.name`, the
recipe is one of TorchTitan's own, such as "llama3:llama3_debugmodel", with two layers, short rows
and float32. A CPU takes minutes for it otherwise.
"""

import hashlib
import json
import os
import pkgutil
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import gates
import torch
from probe_config import Probe
from probe_parts import hook_layers, job, misbehave, numbered_texts, record_step
from torchtitan import trainer as titans_trainer
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.optim.ema import EMA
from torchtitan.components.validator import Validator
from torchtitan.config.override import derive
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import LoRATransform, apply_transforms
from torchtitan.models.common.rope import ComplexRoPE
from torchtitan.models.llama3 import flavors
from torchtitan.trainer import Trainer

import titan_elastic
from titan_elastic.adapters.titan_0_4.demo import demo

LENGTH = 32
_SECTIONS = {"checkpoint": "checkpointer", "validation": "validator"}
_MODELS = {"probe_moe": "deepseek_v3:deepseek_v3_debugmodel"}


class NumberedRows:
    def build(self):
        return [{"text": text} for text in numbered_texts(LENGTH)]


class MaskSpaces(TextProcessor):
    """Gives each batch its own count of valid tokens."""

    @dataclass(kw_only=True, slots=True)
    class Config(TextProcessor.Config):
        pass

    def __call__(self, sample, rng):
        row = super().__call__(sample, rng)
        labels = row.labels.copy()
        labels[labels == ord(" ")] = -100
        return replace(row, labels=labels)


class ProbeTrainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        probe: Probe

    def __init__(self, config):
        job.config = SimpleNamespace(
            job=config, **{k: getattr(config, k) for k in ("probe", "training", "fault_tolerance")}
        )
        if config.probe.late_replacement:
            gates.wait_until_missed(job.config)
        super().__init__(config)
        parts, optim = self.engine.model_parts, self.engine.optim
        job.schedulers = optim.lr_schedulers
        averages = optim.ema.optimizers if optim.ema else []
        optim.optimizers.register_step_post_hook(
            lambda *_: record_step(parts, optim.optimizers, averages)
        )
        if not self.engine.parallelism_context.pp_enabled:
            hook_layers(parts[0])
            parts[0].register_forward_hook(self._after_forward)

    def train(self):
        if self.config.fault_tolerance.enable and "TORCHELASTIC_RUN_ID" not in os.environ:
            own = gates.Gates(job.config, absent=set(map(int, self.config.probe.stuck_always)))
            # The loop's last call before `train_step`.
            titans_trainer.sl.set_step = lambda step, **_: own.wait_before(step)
        super().train()

    def _after_forward(self, model, inputs, output):
        """Also records each batch's digest, for the tests that compare the rows of two runs."""
        step, folder = self.engine.num_completed_steps + 1, Path(self.config.dump_folder, "batches")
        if model.training:
            folder.mkdir(exist_ok=True, parents=True)
            tokens = inputs[0] if isinstance(inputs[0], torch.Tensor) else inputs[0][0]
            (folder / f"{step}-{hashlib.sha256(tokens.cpu().numpy()).hexdigest()}").touch()
        if self.config.probe.poisoned_row < 0:
            return misbehave(model, None, output)
        return misbehave(model, inputs[0].view(-1, LENGTH), output)


def tiny(parallelism):
    """The demo, with a smaller model and numbered rows."""
    config = derive(demo(), Trainer.Config, parallelism=parallelism)
    model, dim = (
        flavors.build_model_config("debugmodel", seq_len=LENGTH, parallelism=parallelism),
        32,
    )
    config.model = replace(
        model,
        dim=dim,
        vocab_size=256,
        tok_embeddings=replace(model.tok_embeddings, num_embeddings=256, embedding_dim=dim),
        norm=replace(model.norm, normalized_shape=dim),
        lm_head=replace(model.lm_head, in_features=dim, out_features=256),
        layers=flavors._build_llama3_layers(
            n_layers=2,
            dim=dim,
            n_heads=2,
            hidden_dim=96,
            rope=ComplexRoPE.Config(dim=16, max_context_length=LENGTH),
            attn_backend="varlen",
            enable_sp=parallelism.enable_sequence_parallel,
        ),
    )
    config.loss.global_vocab_size = 256
    config.training.max_context_length = LENGTH
    config.optim.lr_scheduler.warmup_steps, config.metrics.log_freq = 15, 1
    config.dataloader.shuffle = False
    return with_numbered_rows(config)


def with_numbered_rows(config):
    rows = SingleDatasetConfig(source=NumberedRows(), processor=MaskSpaces.Config())
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=rows)
    config.tokenizer = demo().tokenizer
    return config


def with_yarn(config):
    for rope in (layer.attention.rope for layer in config.model.layers):
        rope.scaling, rope.rope_factor, rope.original_seq_len = "yarn", 4.0, LENGTH // 4


def probe(settings):
    prefix = "parallelism."
    degrees = {k.removeprefix(prefix): settings.pop(k) for k in list(settings) if prefix in k}
    if name := settings.pop("model.name", None):
        titans = f"torchtitan_recipes.tests.models.{_MODELS.get(name, name)}"
        config = pkgutil.resolve_name(titans)(LENGTH, parallelism=ParallelismConfig(**degrees))
        config = config if settings.pop("probe.own_data", False) else with_numbered_rows(config)
        del config.model.layers[2:]
    else:
        config = tiny(ParallelismConfig(**degrees))
    if targets := settings.pop("recipe.lora", None):
        config = apply_transforms(config, [LoRATransform(target_modules=targets)])
    config = derive(config, ProbeTrainer.Config, probe=Probe())
    config.dump_folder = settings.pop("job.dump_folder")
    training = config.training
    training.mixed_precision_param = "float32"
    training.steps, training.disable_cuda_graphs = 30, True
    training.num_tokens_per_microbatch_per_dp_rank = 2 * LENGTH
    if rows := settings.pop("training.global_batch_size", 0):
        training.num_tokens_per_train_step = rows * LENGTH
    if settings.pop("checkpoint.enable", False):
        config.checkpointer = CheckpointManager.Config()
    if settings.pop("validation.enable", False):
        config.validator = Validator.Config(dataloader=config.dataloader)
        for unused in "validation.dataset", "validation.seq_len":
            settings.pop(unused, None)
    if rate := settings.pop("recipe.lr", None):
        config.optim.optimizer.optimizers[0].lr = rate
    if decays := settings.pop("optim.ema", None):
        config.optim.ema = EMA.Config(decays=decays)
    keys, edit = settings.pop("recipe.keys", {}), settings.pop("recipe.edit", None)
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        owner = attrgetter(_SECTIONS.get(section, section))(config)
        is_list = isinstance(getattr(owner, name), list) and not isinstance(value, list)
        setattr(owner, name, [str(value)] if is_list else value)
    if edit:
        config = pkgutil.resolve_name(edit)(config) or config
    return titan_elastic.fault_tolerant(config, **keys)


def __getattr__(name):
    if not name.startswith("probe "):
        raise AttributeError(name)
    return partial(probe, json.loads(name.removeprefix("probe ")))

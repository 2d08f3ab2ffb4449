"""A user's own TrainSpec: a tiny Llama that records what it trains on and what it becomes.

It knows nothing of titan-elastic's inner workings, so it audits plain TorchTitan just the same.
Rows are numbered, and the flavor "ledger" has a parameter whose gradient counts the rows in it.
"""

import itertools
import os
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import gates
import torch
from datasets import Dataset
from probe_parts import (
    DEAD_WEIGHT,
    DIGITS,
    hook_layers,
    job,
    misbehave,
    numbered_texts,
    record_step,
    row_numbers,
)
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS, build_text_dataloader
from torchtitan.models import llama3, llama4
from torchtitan.models.moe import MoEArgs
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from titan_elastic.adapters.titan.demo import ByteTokenizer


def numbered_rows(path):
    if path != "numbered":
        raise FileNotFoundError(f"no data at {path}")
    data = Dataset.from_dict({"text": numbered_texts(job.config.training.seq_len)})
    return data.to_iterable_dataset(num_shards=4) if job.config.probe.streaming else data


def checked_text(sample):
    if int(sample["text"][:DIGITS]) == job.config.probe.failing_row:
        raise ValueError("this row cannot be read")
    if int(sample["text"][:DIGITS]) == job.config.probe.stuck_row:
        marker = Path(job.config.job.dump_folder, "stuck-reader")
        if not marker.exists():
            marker.touch()
            threading.Event().wait()
    return sample["text"]


def mask_spaces(samples):
    """Gives each batch its own count of valid tokens."""
    inputs, labels = torch.utils.data.default_collate(samples)
    return inputs, labels.masked_fill(labels == ord(" "), -100)


class CountingLoader(BaseDataLoader):
    """A loader whose state has nothing in common with TorchTitan's."""

    def __init__(self, dp_rank, shape):
        self.dp_rank, self.shape, self.served = dp_rank, shape, 0

    def __iter__(self):
        while True:
            self.served += 1
            dice = torch.Generator().manual_seed(self.served * 100 + self.dp_rank)
            tokens = torch.randint(256, self.shape, generator=dice)
            yield {"input": tokens}, tokens.roll(1)

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state_dict):
        self.served = state_dict["served"]


def build_tokenizer(config):
    job.config = config
    if config.probe.late_replacement:
        gates.wait_until_missed(config)
    if config.debug.seed is None:
        torch.manual_seed(os.getpid() if torch.distributed.get_world_size() == 1 else 0)
    return ByteTokenizer()


def build_loader(dp_world_size, dp_rank, tokenizer, job_config):
    time.sleep(job_config.probe.first_batch_seconds)
    if job_config.probe.own_loader:
        training = job_config.training
        return CountingLoader(dp_rank, (training.local_batch_size, training.seq_len))
    infinite = not job_config.probe.finite
    loader = build_text_dataloader(dp_world_size, dp_rank, tokenizer, job_config, infinite)
    loader.collate_fn = mask_spaces
    if marker := job_config.probe.seek_waits_for:
        load = loader.load_state_dict

        def seek(state_dict):
            while os.path.exists(marker):
                time.sleep(0.05)
            load(state_dict)

        def collate(samples):
            """Tells the test how many batches have been read."""
            Path(f"{marker}.{dp_rank}.{next(batch_numbers)}").touch()
            return mask_spaces(samples)

        batch_numbers = itertools.count(1)
        loader.load_state_dict, loader.collate_fn = seek, collate
    return loader


class CountRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, ledger, rows):
        ctx.counts = torch.bincount(rows, minlength=len(ledger)).to(ledger)
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, ctx.counts * 1e-6, None


@dataclass
class Args(llama3.TransformerModelArgs):
    ledger: bool = False


class Llama(llama3.Transformer):
    def __init__(self, args):
        super().__init__(args)
        probe = job.config.probe
        self.ledger = torch.nn.Parameter(torch.zeros(probe.rows)) if args.ledger else None
        self.ballast = torch.nn.Parameter(torch.zeros(1 << 16)) if probe.ballast else None
        self.unused = torch.nn.Parameter(torch.zeros(4)) if probe.unused_parameter else None
        if probe.ballast:
            self.register_buffer("dead_weight", torch.zeros(DEAD_WEIGHT))
        hook_layers(self)
        if probe.tie_and_freeze:
            self.layers["0"].attention_norm.weight.requires_grad_(False)
        if probe.batch_norm:
            self.register_buffer("running_mean", torch.zeros(()))

    def init_weights(self, buffer_device=None):
        if job.config.probe.tie_and_freeze:
            self.output.weight = self.tok_embeddings.weight
        super().init_weights(buffer_device=buffer_device)
        if self.ledger is not None:
            self.ledger.zero_()
        if self.unused is not None:
            self.unused.zero_()
        if self.ballast is not None:
            self.ballast.zero_()
            self.dead_weight.zero_()
        if job.config.probe.batch_norm:
            self.running_mean.zero_()

    def forward(self, tokens, *args, **kwargs):
        logits = misbehave(self, tokens, super().forward(tokens, *args, **kwargs))
        if job.config.probe.batch_norm:
            self.running_mean.add_(logits.detach().mean())
        if self.ballast is not None:
            logits = logits + self.ballast.view(256, -1).mean(1)
        if self.ledger is None:
            return logits
        return CountRows.apply(logits, self.ledger, row_numbers(tokens))


def audited(build_optimizers):
    def build(parts, *args):
        optimizers = build_optimizers(parts, *args)
        optimizers.register_step_post_hook(lambda *_: record_step(parts, optimizers))
        return optimizers

    return build


def train_with_gates(trainer, train=Trainer.train):
    """Stands in for TorchTitan's `train`. Only jobs that have a controller get gates."""
    config = trainer.job_config
    if (
        config is job.config
        and config.fault_tolerance.enable
        and "TORCHELASTIC_RUN_ID" not in os.environ
    ):
        own = gates.Gates(config, absent=set(map(int, config.probe.stuck_always)))
        collect = trainer.gc_handler.run

        def wait_and_collect(step):
            own.wait_before(step)
            collect(step)

        trainer.gc_handler.run = wait_and_collect  # The loop's last call before `train_step`.
    train(trainer)


def register(name, spec, **changes):
    def build_schedulers(*args):
        job.schedulers = spec.build_lr_schedulers_fn(*args)
        return job.schedulers

    audited_spec = replace(
        spec,
        build_tokenizer_fn=build_tokenizer,
        build_dataloader_fn=build_loader,
        build_optimizers_fn=audited(spec.build_optimizers_fn),
        build_lr_schedulers_fn=build_schedulers,
        **changes,
    )
    register_train_spec(name, audited_spec)


Trainer.train = train_with_gates
SIZE = {"dim": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 256, "multiple_of": 32}
DATASETS["numbered"] = DatasetConfig("numbered", numbered_rows, checked_text)
register(
    "probe",
    llama3.get_train_spec(),
    model_cls=Llama,
    model_args={"tiny": Args(**SIZE), "ledger": Args(**SIZE, ledger=True)},
)
register(
    "probe_moe",
    llama4.get_train_spec(),
    model_args={"tiny": llama4.TransformerModelArgs(**SIZE, moe_args=MoEArgs(num_experts=4))},
)

"""A user's own TrainSpec: a tiny Llama that records what it trains on and what it becomes.

It knows nothing of titan-elastic's inner workings, so it audits plain TorchTitan just the same.
Rows are numbered, and the flavor "ledger" has a parameter whose gradient counts the rows in it.
"""

import hashlib
import itertools
import json
import os
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import gates
import torch
from datasets import Dataset
from torch.distributed.tensor import DTensor
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS, build_text_dataloader
from torchtitan.models import llama3, llama4
from torchtitan.models.moe import MoEArgs
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from titan_elastic.adapters.titan_0_2.demo import ByteTokenizer, paragraphs

DIGITS = 5
DEAD_WEIGHT = 1 << 24
job = SimpleNamespace(config=None, schedulers=None)


def row_numbers(tokens):
    return ((tokens[:, :DIGITS] - ord("0")) * 10 ** torch.arange(DIGITS).flip(0).to(tokens)).sum(1)


def numbered_rows(path):
    if path != "numbered":
        raise FileNotFoundError(f"no data at {path}")
    text = " ".join(" ".join(paragraphs()[:400]).split()).encode("ascii", "ignore").decode()
    width, probe = job.config.training.seq_len - DIGITS, job.config.probe
    rows = [f"{n:0{DIGITS}}{text[n * 7 % 9000 :][:width]}" for n in range(probe.rows)]
    data = Dataset.from_dict({"text": rows})
    return data.to_iterable_dataset(num_shards=4) if probe.streaming else data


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


def stick_if_told_to():
    probe, replica = job.config.probe, str(job.config.fault_tolerance.replica_id)
    marker = Path(job.config.job.dump_folder, f"stuck-{replica}")
    if replica in probe.stuck_always or (replica in probe.stuck_once and not marker.exists()):
        marker.touch()
        threading.Event().wait()


def raise_if_told_to():
    probe, marker = job.config.probe, Path(job.config.job.dump_folder, "raised")
    is_due = job.schedulers.schedulers[0].last_epoch + 1 == probe.raises_at_step
    if is_due and job.config.fault_tolerance.replica_id == 1 and not marker.exists():
        marker.touch()
        raise ValueError(probe.exception_text)


def add_an_error(module, inputs, output):
    probe, step = job.config.probe, job.schedulers.schedulers[0].last_epoch + 1
    marker = Path(job.config.job.dump_folder, "faulty")
    if step >= probe.wrong_from_step:
        marker.touch()  # It stays faulty when the job goes back.
    is_faulty = marker.exists() and torch.distributed.get_rank() == probe.wrong_rank
    return output + 0.001 if is_faulty else output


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
        if probe.dropout:
            for layer in self.layers.values():
                layer.feed_forward.register_forward_hook(
                    lambda module, _, out: torch.dropout(out, probe.dropout, module.training)
                )
        if probe.wrong_from_step and job.config.fault_tolerance.replica_id == 1:
            self.layers["0"].feed_forward.register_forward_hook(add_an_error)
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
        logits, probe = super().forward(tokens, *args, **kwargs), job.config.probe
        stick_if_told_to()
        raise_if_told_to()
        time.sleep(float(os.environ.get("PROBE_SLOW_HOST", 0)))
        time.sleep(0.1 * (str(job.config.fault_tolerance.replica_id) in probe.slow_replicas))
        if not self.training:
            time.sleep(probe.validation_seconds)
        if probe.batch_norm:
            self.running_mean.add_(logits.detach().mean())
        if probe.poisoned_row >= 0 and probe.poisoned_row in row_numbers(tokens):
            logits = logits * torch.inf
        if self.ballast is not None:
            logits = logits + self.ballast.view(256, -1).mean(1)
        if self.ledger is None:
            return logits
        return CountRows.apply(logits, self.ledger, row_numbers(tokens))


def state_digest(parts, optimizers):
    digest = hashlib.sha256()
    moments = [o.state[p] for o in optimizers for p in o.param_groups[0]["params"]]
    tensors = [t for part in parts for t in (*part.parameters(), *part.buffers())]
    tensors = [tensor for tensor in tensors if tensor.numel() != DEAD_WEIGHT]
    for tensor in tensors + [value for state in moments for _, value in sorted(state.items())]:
        tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        plain = getattr(tensor, "_tensor", tensor).detach().cpu()
        digest.update(plain.reshape(-1).view(torch.uint8).numpy())
    digest.update(repr([o.param_groups[0]["lr"] for o in optimizers]).encode())
    return digest.hexdigest()


def audited(build_optimizers):
    def build(parts, *args):
        optimizers = build_optimizers(parts, *args)
        folder = Path(job.config.job.dump_folder)

        def record(*_):
            entry = {
                "step": job.schedulers.schedulers[0].last_epoch + 1,
                "replica": job.config.fault_tolerance.replica_id,
                "rank": torch.distributed.get_rank(),
                "pid": os.getpid(),
                "digest": state_digest(parts, optimizers),
            }
            if (ledger := getattr(parts[0], "ledger", None)) is not None:
                counts = ledger.grad
                counts = counts.full_tensor() if isinstance(counts, DTensor) else counts
                counts = (counts / counts[counts > 0].min()).round().long().cpu()
                entry["rows"] = torch.arange(len(counts)).repeat_interleave(counts).tolist()
            (folder / "audit").mkdir(parents=True, exist_ok=True)
            with open(folder / "audit" / f"{os.getpid()}.jsonl", "a") as file:
                print(json.dumps(entry), file=file)
            time.sleep(job.config.probe.step_seconds)

        optimizers.register_step_post_hook(record)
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

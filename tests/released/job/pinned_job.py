"""The model and data of the pinned checkpoints. Changing either invalidates those checkpoints.

It uses no name of ours, so every release can run it. Each trainer appends a record of every
optimizer step to `trace/PID.jsonl` in the dump folder.

These environment variables steer a run, and none of them changes its result:

- `PINNED_STEP_SECONDS` makes every forward pass longer by so much.
- `PINNED_FAILING_SAVE` names a step whose checkpoint fails as on a full disk.
- `PINNED_PAUSE_STEP` names a step in which trainers wait until the dump folder has a file `go`.
- `PINNED_BROKEN_HOST` makes this module fail to import.
"""

import errno
import hashlib
import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from torch.distributed.checkpoint.filesystem import FileSystem
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec

if os.environ.get("PINNED_BROKEN_HOST"):
    raise RuntimeError("this host cannot read the job")

DOCUMENTS = 96
LLAMA = llama3.get_train_spec()
TORCH_CREATE_STREAM = FileSystem.create_stream
run = SimpleNamespace(config=None, schedulers=None)


def documents(path):
    """Document N is token N, several times. Uneven lengths leave tokens in the loader's buffer."""
    return Dataset.from_dict({"text": [f"{n} " * (5 + n % 7) for n in range(DOCUMENTS)]})


class NumberTokenizer(BaseTokenizer):
    def encode(self, text, **_):
        return [int(word) for word in text.split()]

    def decode(self, tokens, **_):
        return " ".join(map(str, tokens))

    def get_vocab_size(self):
        return DOCUMENTS


def completed_steps():
    return run.schedulers.schedulers[0].last_epoch


class CountTokens(torch.autograd.Function):
    """Gives `ledger` a gradient that counts each token, so that it shows a step's whole batch."""

    @staticmethod
    def forward(ctx, logits, ledger, tokens):
        ctx.counts = torch.bincount(tokens.flatten(), minlength=DOCUMENTS).to(ledger)
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, ctx.counts * 1e-6, None


class Llama(llama3.Transformer):
    def __init__(self, args):
        super().__init__(args)
        self.ledger = torch.nn.Parameter(torch.zeros(DOCUMENTS))

    def init_weights(self, buffer_device=None):
        super().init_weights(buffer_device=buffer_device)
        self.ledger.zero_()

    def forward(self, tokens, *args, **kwargs):
        time.sleep(float(os.environ.get("PINNED_STEP_SECONDS", 0)))
        return CountTokens.apply(super().forward(tokens, *args, **kwargs), self.ledger, tokens)


def create_stream(self, path, mode):
    if mode == "wb" and os.environ.get("PINNED_FAILING_SAVE") == str(completed_steps()):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return TORCH_CREATE_STREAM(self, path, mode)


def state_digest(model, optimizer):
    """Returns a hash of the bits of the weights and the optimizer's state."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        moments = [value for _, value in sorted(optimizer.state.get(parameter, {}).items())]
        for tensor in parameter, *moments:
            digest.update(tensor.detach().numpy().tobytes())
    return digest.hexdigest()[:16]


def build_optimizers(parts, *args):
    optimizers = LLAMA.build_optimizers_fn(parts, *args)
    [model], [optimizer] = parts, optimizers
    folder, record = Path(run.config.job.dump_folder), {}

    def before_step(*_):
        batch_tokens = run.config.fault_tolerance.group_size * run.config.training.seq_len
        counts = (model.ledger.grad / model.ledger.grad.sum() * batch_tokens).round().long()
        record.update(
            step=completed_steps() + 1,
            state_before=state_digest(model, optimizer),
            tokens=" ".join(map(str, torch.arange(DOCUMENTS).repeat_interleave(counts).tolist())),
            lr=optimizer.param_groups[0]["lr"],
            code=sys.modules["titan_elastic"].__file__,
        )

    def after_step(*_):
        record["weight_norms"] = [round(p.detach().norm().item(), 6) for p in model.parameters()]
        (folder / "trace").mkdir(exist_ok=True)
        with open(folder / "trace" / f"{os.getpid()}.jsonl", "a") as file:
            print(json.dumps(record), file=file)
        if os.environ.get("PINNED_PAUSE_STEP") == str(record["step"]):
            (folder / "paused").touch()
            while not (folder / "go").exists():
                time.sleep(0.02)

    optimizers.register_step_pre_hook(before_step)
    optimizers.register_step_post_hook(after_step)
    return optimizers


def build_tokenizer(config):
    run.config = config
    return NumberTokenizer()


def build_schedulers(*args):
    run.schedulers = LLAMA.build_lr_schedulers_fn(*args)
    return run.schedulers


SIZE = {"dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": DOCUMENTS, "multiple_of": 16}
FileSystem.create_stream = create_stream
DATASETS["pinned"] = DatasetConfig("pinned", documents, lambda sample: sample["text"])
register_train_spec(
    "pinned",
    replace(
        LLAMA,
        model_cls=Llama,
        model_args={"tiny": llama3.TransformerModelArgs(**SIZE)},
        build_tokenizer_fn=build_tokenizer,
        build_optimizers_fn=build_optimizers,
        build_lr_schedulers_fn=build_schedulers,
    ),
)

"""The model and the data that every system trains, and the probe that watches them from outside.

It is an `experimental.custom_import`. Whatever system calls the optimizer, each rank adds a line
to `commits` in the working folder: the time, its process and its place, and Adam's step count.
"""

import fcntl
import os
import time
from dataclasses import replace
from pathlib import Path

import torch
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

import titan_elastic.demo  # noqa: F401
from titan_elastic.compat.dtensor import local
from titan_elastic.replica.tensors import Digest

if NOTE_MEMORY := "NOTE_MEMORY" in os.environ:
    from benchmarks.memory_probe import take_peaks

DEMO = get_train_spec("demo_llama")
FLAVORS = {
    "debug": llama3.llama3_args["debugmodel"],
    "100M": llama3.TransformerModelArgs(dim=1024, n_layers=8, n_heads=16, vocab_size=256),
    "1B": llama3.TransformerModelArgs(dim=2048, n_layers=16, n_heads=16, vocab_size=32768),
    "tiny": llama3.TransformerModelArgs(dim=16, n_layers=1, n_heads=2, vocab_size=256),
}
place = {}


def note(file, *fields):
    with open(file, "a") as lines:
        lines.write(" ".join(map(str, (time.time(), os.getpid(), *fields))) + "\n")


def wait_at(gate):
    """Waits for as long as the benchmark holds a lock on that file."""
    if Path(gate).exists():
        with open(gate) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)


class Llama(llama3.Transformer):
    """With ACCELERATOR_SECONDS it leaves the cores idle for that long, as a GPU's work would."""

    def __init__(self, args):
        super().__init__(args)
        if torch.distributed.is_initialized():  # The check at launch builds one too, only to count.
            time.sleep(float(os.environ.get("BUILD_SECONDS", 0)))
        # State that costs no compute. One row is trained, so that Adam keeps moments for it all.
        rows = int(os.environ.get("BALLAST_MB", 0))
        self.ballast = torch.nn.Parameter(torch.empty(rows, 1 << 18)) if rows else None

    def init_weights(self, buffer_device=None):
        super().init_weights(buffer_device=buffer_device)
        if self.ballast is not None:
            self.ballast.zero_()

    def forward(self, *args, **kwargs):
        is_slow = os.environ.get("HALF_SPEED_REPLICA") == str(place["replica"])
        time.sleep(float(os.environ.get("ACCELERATOR_SECONDS", 0)) * (2 if is_slow else 1))
        logits = super().forward(*args, **kwargs)
        return logits if self.ballast is None else logits + self.ballast[0, 0]


def build_tokenizer(config):
    wait_at("gate_of_start")
    place["replica"] = replica = config.fault_tolerance.replica_id
    note("ranks", place["replica"], torch.distributed.get_rank())
    tokenizer = DEMO.build_tokenizer_fn(config)
    encode = tokenizer.encode

    def note_and_encode(text, **kwargs):
        note("reads", replica, len(text))
        return encode(text, **kwargs)

    if "NOTE_READS" in os.environ:
        tokenizer.encode = note_and_encode
    return tokenizer


def build_loader(**arguments):
    """With SEEK_SECONDS, it takes that long to open a stream anywhere but at its start."""
    loader = DEMO.build_dataloader_fn(**arguments)
    load = loader.load_state_dict

    def seek(state_dict):
        time.sleep(float(os.environ.get("SEEK_SECONDS", 0)))
        load(state_dict)

    loader.load_state_dict = seek
    return loader


def build_optimizers(*args):
    optimizers = DEMO.build_optimizers_fn(*args)
    [adam] = optimizers
    step_all = type(optimizers).step

    def step_and_note(self, *args, **kwargs):
        # torchft's container calls itself, and leaves Adam alone if the step does not commit.
        result = step_all(self, *args, **kwargs)
        count = int(next(iter(adam.state.values()))["step"]) if adam.state else 0
        if torch.is_grad_enabled() and count > place.get("count", 0):
            place["count"] = count
            if NOTE_MEMORY:
                note("memory", count, *take_peaks())
            if "NOTE_WEIGHTS" in os.environ:
                weights = Digest(local(each) for each in adam.param_groups[0]["params"])
                note("weights", torch.distributed.get_rank(), count, weights.value())
            note("commits", place["replica"], torch.distributed.get_rank(), count)
            wait_at(f"gate{count}")
        return result

    type(optimizers).step = step_and_note
    return optimizers


register_train_spec(
    "benchmark",
    replace(
        DEMO,
        model_cls=Llama,
        model_args=FLAVORS,
        build_tokenizer_fn=build_tokenizer,
        build_dataloader_fn=build_loader,
        build_optimizers_fn=build_optimizers,
    ),
)

"""What the probe does in every TorchTitan: it misbehaves as told, and records each step."""

import hashlib
import json
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed.tensor import DTensor

from titan_elastic.adapters.titan.demo import paragraphs

DIGITS = 5
GARBAGE = bytes(range(1, 9))
DEAD_WEIGHT = 1 << 24
job = SimpleNamespace(config=None, schedulers=None)


def row_numbers(tokens):
    return ((tokens[:, :DIGITS] - ord("0")) * 10 ** torch.arange(DIGITS).flip(0).to(tokens)).sum(1)


def numbered_texts(length):
    text = " ".join(" ".join(paragraphs()[:400]).split()).encode("ascii", "ignore").decode()
    width, probe = length - DIGITS, job.config.probe
    rows = [text[n * 7 % 9000 :][:width] for n in range(probe.rows)]
    for start, stop in (map(int, each.split("-")) for each in probe.garbled_rows):
        rows[start:stop] = [(GARBAGE.decode() * width)[:width]] * (stop - start)
    return [f"{n:0{DIGITS}}{row}" for n, row in enumerate(rows)]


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


def record_rows(model, inputs):
    """A forward pre-hook that notes the rows of each step, for the differential suite."""
    if model.training and torch.is_grad_enabled():
        tokens = inputs[0] if isinstance(inputs[0], torch.Tensor) else inputs[0][0]
        rows = tokens.reshape(-1, tokens.shape[-1]).tolist()
        entry = {"step": job.schedulers.schedulers[0].last_epoch + 1, "rows": rows}
        folder = Path(job.config.job.dump_folder, "rows")
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"{os.getpid()}.jsonl", "a") as file:
            print(json.dumps(entry), file=file)


def record_validation(model, inputs):
    if not model.training:
        tokens = inputs[0] if isinstance(inputs[0], torch.Tensor) else inputs[0][0]
        (folder := Path(job.config.job.dump_folder, "validated")).mkdir(exist_ok=True)
        name = hashlib.sha256(tokens.numpy()).hexdigest()
        torch.save(
            torch.tensor(tokens.tolist()),
            folder / f"{job.schedulers.schedulers[0].last_epoch}-{name}",
        )


def hook_layers(model):
    probe = job.config.probe
    if probe.records_validation:
        model.register_forward_pre_hook(record_validation)
    if "PROBE_RECORDS_ROWS" in os.environ:
        model.register_forward_pre_hook(record_rows)
    if probe.dropout:
        for layer in model.layers.values():
            layer.feed_forward.register_forward_hook(
                lambda module, _, out: torch.dropout(out, probe.dropout, module.training)
            )
    if probe.wrong_from_step and job.config.fault_tolerance.replica_id == 1:
        model.layers["0"].feed_forward.register_forward_hook(add_an_error)


def slow_down():
    """Also sleeps about as long as the last microbatch took, so that it shows on a busy machine."""
    time.sleep(0.1 + min(1, time.monotonic() - getattr(job, "woke_at", 0)))
    job.woke_at = time.monotonic()


def misbehave(model, tokens, logits):
    """Call it after a forward pass. It returns the logits to go on with."""
    probe = job.config.probe
    stick_if_told_to()
    raise_if_told_to()
    time.sleep(float(os.environ.get("PROBE_SLOW_HOST", 0)))
    if str(job.config.fault_tolerance.replica_id) in probe.slow_replicas:
        slow_down()
    if not model.training:
        time.sleep(probe.validation_seconds)
    if probe.poisoned_row >= 0 and probe.poisoned_row in row_numbers(tokens):
        logits = logits * torch.inf
    return logits


def state_digest(parts, optimizers, averages=()):
    digest = hashlib.sha256()
    moments = [o.state.get(p, {}) for o in optimizers for p in o.param_groups[0]["params"]]
    moments += [state["ema_params"] for each in averages for state in each.state.values()]
    tensors = [t for part in parts for t in (*part.parameters(), *part.buffers())]
    tensors = [tensor for tensor in tensors if tensor.numel() != DEAD_WEIGHT]
    for tensor in tensors + [value for state in moments for _, value in sorted(state.items())]:
        tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if torch.is_tensor(tensor):
            plain = getattr(tensor, "_tensor", getattr(tensor, "codes", tensor)).detach().cpu()
            digest.update(plain.reshape(-1).view(torch.uint8).numpy())
    digest.update(repr([o.param_groups[0]["lr"] for o in optimizers]).encode())
    return digest.hexdigest()


def record_step(parts, optimizers, averages=()):
    """`averages` has the optimizers in which TorchTitan 0.4 keeps its EMA."""
    folder = Path(job.config.job.dump_folder)
    entry = {
        "step": job.schedulers.schedulers[0].last_epoch + 1,
        "replica": job.config.fault_tolerance.replica_id,
        "rank": torch.distributed.get_rank(),
        "pid": os.getpid(),
        "digest": state_digest(parts, optimizers, averages),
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

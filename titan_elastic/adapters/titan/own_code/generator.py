"""Lets a user's own batch generator see the trainer, and change it, as in plain TorchTitan.

It runs before the step's passes, and only on the replica that reads the slot. So what it changes is
undone at once, and travels with the batch. It takes effect when `train_step` draws that batch.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from titan_elastic.adapters.titan.own_code import pickling
from titan_elastic.adapters.titan.own_code.snapshot import Scope, TrainerSnapshot
from titan_elastic.replica.engine import Batch

_MOST_BYTES = 1 << 20


class BatchWithChanges(list[Any]):
    # All that the generator has changed in this step, up to this batch.
    changes = b""


def is_from_generator(iterator: Any, trainer_class: type, name: str) -> bool:
    """Returns False if the trainer's method of that name cannot have made the iterator."""

    def has_made_it(method: Any) -> bool:
        return getattr(iterator, "gi_code", False) is getattr(method, "__code__", None)

    method = inspect.unwrap(getattr(trainer_class, name), stop=has_made_it)
    return has_made_it(method) or not inspect.isgeneratorfunction(method)


def make_changes(batch: Batch, snapshot: TrainerSnapshot, device: torch.device) -> None:
    """Makes the changes that a batch carries, if any. The snapshot is from before the step."""
    if isinstance(batch, BatchWithChanges):
        snapshot.apply(pickling.loads(batch.changes, snapshot, device))


def carrying_changes(
    batches: Iterator[Batch],
    scope: Scope,
    device: torch.device,
    in_this_step: Callable[[], int],
    as_in_step: Callable[[list[Batch]], AbstractContextManager[None]],
) -> Iterator[Batch]:
    """`as_in_step` makes the trainer's counts those of a step that has drawn the given batches."""
    drawn: list[Batch] = []
    count = 0
    while True:
        if len(drawn) == count:
            drawn, count = [], in_this_step()
        before = TrainerSnapshot(scope)
        make_changes(drawn[-1] if drawn else None, before, device)
        with as_in_step(drawn):
            if (batch := next(batches, None)) is None:
                return before.restore()
        try:
            if changes := before.changes():
                payload = pickling.dumps(changes, before, _MOST_BYTES)
                batch = BatchWithChanges(batch)
                batch.changes = payload
                before.restore()
        except pickling.NotPicklable:  # Such as an open file, which only this reader has use for.
            pass
        drawn.append(batch)
        yield batch

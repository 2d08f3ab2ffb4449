"""Stands in for the data and the model, with no tensors: a state is all that went into it."""

import itertools
import math
import pickle
from dataclasses import dataclass, replace

from titan_elastic.replica.algorithms.base import SlotResult
from titan_elastic.replica.engine import SlotTotals

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class History:
    """A training state. Two are the same object exactly if real tensors would be equal."""

    # The state that the last step started from, or None for initial weights.
    parent: "History | None"
    step: int
    # For each slot, how many of its rows have been trained on.
    positions: tuple[int, ...]
    checksum: int

    @classmethod
    def after(cls, parent, step, positions):
        return cls(parent, step, positions, next(_serials))

    def includes(self, earlier):
        """Returns whether this state is `earlier`, or was trained on from it."""
        history = self
        while history and history is not earlier:
            history = history.parent
        return history is earlier


@dataclass(frozen=True)
class Gradient:
    slot: int
    row: int
    # The weights that it was computed from. It is None once a sum has overwritten the gradient.
    weights: History | None


class Loader:
    """Yields (slot, row) for each row of a slot's stream."""

    def __init__(self, slot, rows):
        self.slot, self.rows, self.row = slot, rows, 0

    def __iter__(self):
        while self.row < self.rows:
            self.row += 1
            yield self.slot, self.row - 1

    def state_dict(self):
        return self.row

    def load_state_dict(self, row):
        self.row = row


class Model:
    """Stands in for an `Algorithm`, for its `TrainingState`, and for that state's one tensor."""

    sums_in_place = True
    nbytes = 1

    def __init__(self, process, merges_slots):
        self.process, self.merges_slots = process, merges_slots
        self.state = self.shared_state = self
        # A heal brings the weights before the optimizer's moments. None stands for garbage.
        self.weights = self.moments = History.after(None, 0, (0,) * process.job.size)
        self.reusable_moments, self.gradients = {}, {}

    @property
    def history(self):
        """Returns the state that the model holds, or None if it is half overwritten."""
        return self.weights if self.weights is self.moments else None

    def snapshot(self):
        return self.history, tuple(self.process.streams.cursors)

    def load(self, history, cursors):
        self.weights = self.moments = history
        self.process.streams.load_state_dict({"cursors": cursors})

    def flip_a_bit(self):
        """Changes the weights, and with them the gradients that were computed from them."""
        self.weights = self.moments = replace(self.weights, checksum=next(_serials))
        for slot, gradient in self.gradients.items():
            self.gradients[slot] = replace(gradient, weights=self.weights)

    def cursor_rows(self):
        return tuple(pickle.loads(each) if each else 0 for each in self.process.streams.cursors)

    def tensors(self):
        return [self]

    def refresh(self):
        pass

    def overwrite_in_part(self, donors_step):
        """Leaves garbage, except that a mix of initial weights is as good as any others."""
        if self.history and self.history.step == donors_step == 0:
            self.weights = self.moments = replace(self.history, checksum=next(_serials))
        else:
            self.weights = self.moments = None

    def back_up(self, on_progress):
        snapshot = self.snapshot()
        return lambda: self.load(*snapshot)

    def batch_count(self, step):
        return 1

    def compute(self, step, batches, reseed):
        self.process.raise_if_due("compute")
        [(slot, row)] = batches
        self.gradients[slot] = Gradient(slot, row, self.weights)
        loss = 1.0 if self.process.job.is_finite(slot) else math.nan
        return SlotResult([], SlotTotals(1, 1, loss, loss))

    def exchange(self, group, plan, own):
        sent = [self.gradients[slot] for slots in own for slot in slots]
        for gradient in sent:
            self.gradients[gradient.slot] = replace(gradient, weights=None)
        return group.transfer("sums", group.replicas, sent)

    def apply(self, plan, sums):
        self.weights = None
        self.process.raise_if_due("apply")
        self.weights = self.moments = self.process.job.commit(self.process, plan, sums)

    def rewind(self):
        return False

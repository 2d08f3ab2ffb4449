"""Stands in for the model, with no tensors: a state is all that went into it."""

import itertools
import math
import pickle
from dataclasses import dataclass, replace

from titan_elastic.protocol.ledger import Ledger
from titan_elastic.replica.algorithms.base import PassResult
from titan_elastic.replica.engine import PassTotals
from titan_elastic.replica.tensors import Pending

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class History:
    """A training state. Two are the same object exactly if real tensors would be equal."""

    # The state that the last step started from, or None for initial weights.
    parent: "History | None"
    step: int
    # For each slot, how many steps have trained on its stream.
    positions: tuple[int, ...]
    checksum: int
    # Whether a wrong gradient has gone into it, and the rows that were left out on the way.
    is_spoiled: bool = False
    skipped: frozenset = frozenset()
    # For each slot, the row after the last that was trained on.
    next_rows: tuple[int, ...] = ()

    @classmethod
    def after(cls, parent, step, positions, gradients=()):
        is_spoiled = bool(parent and parent.is_spoiled) or any(each.is_wrong for each in gradients)
        skipped = frozenset((each.slot, each.row) for each in gradients if each.is_left_out)
        skipped |= parent.skipped if parent else frozenset()
        rows = list(parent.next_rows if parent else positions)
        for each in gradients:
            rows[each.slot] = max(rows[each.slot], each.row + 1)
        return cls(parent, step, positions, next(_serials), is_spoiled, skipped, tuple(rows))

    def includes(self, earlier):
        """Returns whether this state is `earlier`, or was trained on from it."""
        history = self
        while history and history is not earlier:
            history = history.parent
        return history is earlier


@dataclass(frozen=True)
class Gradient:
    # The unit whose seed it was computed with, and the batch that it was computed from.
    unit: int
    slot: int
    row: int
    # The weights that it was computed from. It is None once a sum has overwritten the gradient.
    weights: History | None
    is_wrong: bool = False
    is_left_out: bool = False


class Digest:
    """Stands in for that of tensors. The model has only one, its weights."""

    def __init__(self, models):
        self._value = sum(
            getattr(each.weights, "checksum", -1) + each.clamp + each.has_a_late_flip
            for each in models
        )

    def pending(self):
        return Pending([], lambda: self._value)


class Model:
    """Stands in for an `Algorithm`, for its `TrainingState`, and for that state's one tensor."""

    sums_in_place = True
    nbytes = 1
    # Whether a bit has flipped since the gradients were computed.
    has_a_late_flip = False
    donated_digest = None

    def __init__(self, process):
        self.process, self._settings = process, process.job.settings
        self.merges_passes = not self._settings.fixed_order
        self.state = self.shared_state = self
        # A heal brings the weights before the optimizer's moments. None stands for garbage.
        self.weights = self.moments = History.after(None, 0, (0,) * self._settings.group_size)
        self.reusable_moments, self.ledger = {}, Ledger()
        # What the job's own code has added to the weights' checksum since the optimizer step.
        self.clamp = 0
        # The gradient of each unit, and all gradients in the last sum that was overlapped.
        self.gradients, self.early_sum = {}, []

    @property
    def history(self):
        """Returns the state that the model holds, or None if it is half overwritten."""
        return self.weights if self.weights is self.moments else None

    def snapshot(self):
        streams = self.process.streams
        ledger = self.ledger.state_dict()["ledger"]
        return self.history, tuple(streams.cursors), tuple(streams.positions), ledger

    def load(self, history, cursors, positions, ledger=None):
        self.weights = self.moments = history
        self.clamp = 0
        self.ledger.load_state_dict({"ledger": ledger} if ledger else Ledger().state_dict())
        self.process.streams.load_state_dict({"cursors": cursors, "positions": positions})

    def flip_a_bit(self):
        """Changes the weights, and with them the gradients that were computed from them."""
        self.weights = self.moments = replace(self.weights, checksum=next(_serials))
        for rank in self.process.all_ranks:
            rank.member.passes += 1  # The flip came before them.
        for unit, gradient in self.gradients.items():
            self.gradients[unit] = replace(gradient, weights=self.weights)

    def next_rows(self):
        cursors = self.process.streams.cursors
        return tuple(pickle.loads(each.now.state) if each.key else 0 for each in cursors)

    def tensors(self):
        return [self]

    weight_tensors = tensors

    def other_tensors(self):
        return []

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

    def compute(self, step, batches, before_microbatch):
        process, loss = self.process, 1.0
        process.raise_if_due("compute", step, batches)
        self.clamp = 10**9 * (step >= process.job.clamps_from)
        for index, (slot, row) in enumerate(batches):
            before_microbatch(index)
            unit, error = process.seeded_unit, process.job.error_of(process)
            # An audit's gradient does not take the place of one that is finished.
            if all(unit not in each.units for each in process.member.contributions):
                self.gradients[unit] = Gradient(unit, slot, row, self.weights, bool(error))
            process.now += process.unit_seconds
            loss += error if process.job.is_finite(unit, (slot, row)) else math.nan
        loss *= 1 + process.job.noise * process.job.dice.uniform(-1, 1)
        self.last_loss = loss  # It stands for the gradient too.
        return PassResult([], PassTotals(1, 1, loss, loss))

    def leave_out(self, step, unit, batches):
        [(slot, row)] = batches
        self.gradients[unit] = Gradient(unit, slot, row, self.weights, is_left_out=True)

    def overwrite(self, units):
        """Returns the gradients of these units, and leaves in their place what a sum would."""
        gradients = [self.gradients[unit] for unit in units]
        for gradient in gradients:
            self.gradients[gradient.unit] = replace(gradient, weights=None)
        return gradients

    def exchange(self, group, plan, own, confirm):
        if plan.is_summed and len(plan.contributions) == len(plan.quorum.members):
            return [self.early_sum]
        if len(group.replicas) > 1:
            group.transfer("first bucket", group.replicas)
        group.transfers_ended += 1
        if plan.is_summed:
            sent = self.early_sum if self.process.replica == min(plan.contributions) else []
        else:
            sent = self.overwrite(unit for units in own for unit in units)
        sums = group.transfer("sums", group.replicas, sent)
        confirm(0)
        return sums

    def apply(self, plan, sums, notes):
        self.weights, self.clamp = None, 0
        self.process.raise_if_due("apply", plan.outcome)
        self.weights = self.moments = self.process.job.commit(self.process, plan, sums)
        replica, from_step = self.process.job.diverging
        diverges = replica == self.process.replica and plan.outcome.step >= from_step
        if diverges or self.has_a_late_flip:
            self.has_a_late_flip = False
            self.flip_a_bit()
            self.process.job.unnoticed_states.add(self.history)

    def rewind(self):
        return False


class EmptyShard(Model):
    """The second rank's part of the model. It adds nothing to any figure or checksum."""

    last_loss = 0.0

    def tensors(self):
        return []

    weight_tensors = tensors

    def compute(self, step, batches, before_microbatch):
        self.process.raise_if_due("compute", step, batches)
        for index in range(len(batches)):
            before_microbatch(index)
        return PassResult([], PassTotals(0, 0, 0.0, 0.0))

    def overwrite(self, units):
        return []

    def apply(self, plan, sums, notes):
        self.process.raise_if_due("apply", plan.outcome)

"""What the training state remembers of its steps: whose work is unchecked, and what is usual.

A pass that is far from the usual is audited before it counts. So a committed step that is still far
from it has a spike that comes from the data, and not from a device.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from titan_elastic.protocol.messages import PassSize, Roster, SharedSettings, Spike
from titan_elastic.protocol.plans import Commit

# The usual is taken from this many of the job's last steps.
_STEPS_KEPT = 32
_FEWEST_STEPS = 4
# A spike is this many times the usual, which is the third highest of the steps that are kept.
# With fewer than `_FEWEST_STEPS`, it is the highest.
_LOSS_FACTOR = 1.5
_NORM_FACTOR = 3.0
# A gradient that is this many times smaller than any is audited too.
_VANISHING_FACTOR = 100.0
_HIGHEST = 1e30
# Spikes do not count towards the usual. But what lasts for more steps than this is the new usual,
# or a job whose data has changed would never take another update.
MOST_SPIKES_IN_A_ROW = 8


@dataclass
class Ledger:
    """The part of the training state that says what went into it unchecked, and what was left out.

    It is healed and checkpointed with the weights.
    """

    # By replica, the step before the first one with work of it that no audit vouches for. An entry
    # outlives an incarnation, since the next one usually has the same devices.
    unaudited: dict[int, int] = field(default_factory=dict)
    # How many work units have been left out as bad batches.
    skipped_batches: int = 0
    # The replicas whose work counts only after an audit: they have failed one, or have had a spike
    # that nobody could check.
    suspects: set[int] = field(default_factory=set)
    # How far apart the results of sound replicas have been. It is None before the first audit.
    noise: float | None = None
    # The largest pass of each of the last steps.
    recent: list[PassSize] = field(default_factory=list)
    # The norms of their whole gradients, as far as they are known.
    norms: list[float] = field(default_factory=list)
    spikes_in_a_row: int = 0

    @property
    def trusted_step(self) -> int | None:
        """The last step that has only audited work, or None if all steps do."""
        return min(self.unaudited.values(), default=None)

    def spike_height(self, units: int, loss: float, norm: float) -> float | None:
        """Returns a figure that is above 1 for a spike, or None with nothing to compare it with.

        A spike is audited before it commits, so a false alarm costs only the time of an audit.
        """
        if not (recent := self.recent):
            return None
        usual = PassSize(*map(_usual, zip(*recent, strict=True)))
        # The norm grows with the number of units if their gradients agree, and else with its root.
        usual_norm = max(units * usual.norm_by_units, math.sqrt(units) * usual.norm_by_root)
        pairs = (abs(loss), _LOSS_FACTOR * usual.loss), (norm, _NORM_FACTOR * usual_norm)
        heights = [value / limit if limit else 2.0 * (value > 0) for value, limit in pairs]
        has_vanished = _VANISHING_FACTOR * norm < min(each.norm_by_units for each in recent)
        return min(max(*heights, 2.0 * has_vanished), _HIGHEST)

    def spike(self, plan: Commit, norm: float | None) -> Spike | None:
        """Returns the spike of a step whose whole gradient has that norm. Call it before `add`."""
        is_new_usual = self.spikes_in_a_row >= MOST_SPIKES_IN_A_ROW
        return None if is_new_usual else self._out_of_line(plan, norm)

    def add(
        self, plan: Commit, norm: float | None, settings: SharedSettings, roster: Roster
    ) -> None:
        self.skipped_batches += len(plan.skipped)
        if not self._out_of_line(plan, norm):
            self._add_to_the_usual(plan, norm)
        elif self.spikes_in_a_row < MOST_SPIKES_IN_A_ROW:
            self.spikes_in_a_row += 1
        else:
            self.recent, self.norms = [], []
            self._add_to_the_usual(plan, norm)
        sizes = [settings.batches.size(plan.outcome.step + ahead) for ahead in (0, 1)]
        if (times := max(sizes) / min(sizes)) > 1:  # The norms may change by as much, either way.
            self.norms = [times * each for each in self.norms]
            self.recent = [PassSize(loss, times * a, times * b) for loss, a, b in self.recent]
        self.noise = plan.audit.noise
        # Work that will never be audited would keep an old checkpoint for ever.
        expected = {*range(roster.wanted), *plan.quorum.holders}
        if len(expected) == 1:
            expected = set()
        expected.difference_update(plan.audit.passed)
        unaudited = dict.fromkeys(plan.contributions, plan.previous_step) | self.unaudited
        if not settings.audit_interval:
            unaudited = {}
        self.unaudited = {replica: at for replica, at in unaudited.items() if replica in expected}
        self.suspects = expected & {*self.suspects, *plan.audit.unchecked}

    def _out_of_line(self, plan: Commit, norm: float | None) -> Spike | None:
        """It goes by no pass's norm, since passes depend on the deal, and no result may."""
        if len(self.recent) < _FEWEST_STEPS:
            return None
        loss = max(each.size.loss for each in plan.in_unit_order)
        usual_loss = _usual(each.loss for each in self.recent)
        usual_norm = _usual(self.norms) if len(self.norms) >= _FEWEST_STEPS else None
        is_norm_high = norm and usual_norm and norm > _NORM_FACTOR * usual_norm
        if loss > _LOSS_FACTOR * usual_loss or is_norm_high:
            return Spike(loss, usual_loss, norm, usual_norm)
        return None

    def _add_to_the_usual(self, plan: Commit, norm: float | None) -> None:
        self.spikes_in_a_row = 0
        if any(size := largest_size(each.size for each in plan.in_unit_order)):
            self.recent = [*self.recent, size][-_STEPS_KEPT:]
        if norm and math.isfinite(norm):
            self.norms = [*self.norms, norm][-_STEPS_KEPT:]

    def state_dict(self) -> dict[str, Any]:
        """Returns one text, because a checkpoint's keys must not depend on what it holds."""
        fields = {
            "unaudited": list(self.unaudited.items()),
            "skipped": self.skipped_batches,
            "suspects": sorted(self.suspects),
            "noise": self.noise,
            "recent": self.recent,
            "norms": self.norms,
            "spikes_in_a_row": self.spikes_in_a_row,
        }
        return {"ledger": json.dumps(fields)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checkpoints of format 2 may have only the first two fields."""
        fields = json.loads(state_dict["ledger"])
        self.unaudited, self.skipped_batches = dict(fields["unaudited"]), fields["skipped"]
        self.suspects, self.noise = set(fields.get("suspects", ())), fields.get("noise")
        self.recent = [PassSize(*each) for each in fields.get("recent", ())]
        self.norms, self.spikes_in_a_row = fields.get("norms", []), fields.get("spikes_in_a_row", 0)


def pass_size(units: int, loss: float, norm: float) -> PassSize:
    return PassSize(abs(loss), norm / units, norm / math.sqrt(units))


def largest_size(sizes: Iterable[PassSize]) -> PassSize:
    """Returns the greatest value of each figure."""
    return PassSize(*map(max, zip(PassSize(), *sizes, strict=True)))


def _usual(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[-3 if len(ordered) >= _FEWEST_STEPS else -1]

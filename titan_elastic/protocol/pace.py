"""Measures how fast a replica computes, and decides when the deal should take that into account."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

# A replica counts as slow from the first ratio to its peers' time, until it is below the second.
SLOW_FROM = 1.15
_SLOW_UNTIL = 1.07
# A smaller difference is noise, and not worth moving a unit for.
_MIN_SECONDS_SLOWER = 0.05
# A slow replica's figure follows its times only once they differ from it by this factor.
_TIMES_CHANGED = 1.1
_PASSES_TIMED = 7
# A slow replica keeps a unit for this many passes. The controller may move it on their evidence.
_PASSES_BEFORE_IDLING = 20
# A replica that is too slow to get any work is tried again after this many of its own steps.
_STEPS_BEFORE_ANOTHER_TRY = 200


class Pace:
    """One replica's recent times. `slowness` changes only after most of them have changed."""

    def __init__(self) -> None:
        # The figure that the deal goes by, and the one that was measured.
        self.slowness = self._ratio = 1.0
        self._slow_passes = 0
        self._unit_seconds: deque[float] = deque(maxlen=_PASSES_TIMED)
        self._idle_steps = 0

    @property
    def unit_seconds(self) -> float:
        """The usual time of a work unit, or zero until enough have been timed."""
        is_known = len(self._unit_seconds) == _PASSES_TIMED
        return round(median_low(self._unit_seconds), 4) if is_known else 0.0

    def add_pass(self, seconds: float, units: int) -> None:
        self._unit_seconds.append(seconds / units)
        self._idle_steps = 0
        self._slow_passes += self._ratio > 1

    def end_step(self, unit_seconds_of_all: Sequence[float], units: int) -> None:
        """Compares this replica with the times of all holders, who share `units` in a step."""
        self._idle_steps += 1
        if self._idle_steps > _STEPS_BEFORE_ANOTHER_TRY * self._ratio:
            self._unit_seconds.clear()
        self._update_ratio([seconds for seconds in unit_seconds_of_all if seconds])
        self.slowness = self._ratio
        if self._slow_passes < _PASSES_BEFORE_IDLING:
            # Up to this figure, it finishes one unit no later than the others finish their share.
            self.slowness = min(self._ratio, max(1.0, units // len(unit_seconds_of_all)))

    def _update_ratio(self, known: Sequence[float]) -> None:
        if not ((own := self.unit_seconds) and known):
            self._ratio = 1.0
            return
        usual = median_low(known)
        ratio = own / usual
        if ratio < _SLOW_UNTIL:
            self._ratio, self._slow_passes = 1.0, 0
        elif self._ratio == 1:
            if ratio >= SLOW_FROM and own - usual >= _MIN_SECONDS_SLOWER:
                self._ratio = round(ratio, 2)
        elif not 1 / _TIMES_CHANGED < ratio / self._ratio < _TIMES_CHANGED:
            self._ratio = round(ratio, 2)

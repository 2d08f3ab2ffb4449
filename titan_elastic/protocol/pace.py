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
# A replica that is too slow to get any work is tried again after this many of its own steps.
_STEPS_BEFORE_ANOTHER_TRY = 200


class Pace:
    """One replica's recent times. `slowness` changes only after most of them have changed."""

    def __init__(self) -> None:
        self.slowness = 1.0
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

    def end_step(self, unit_seconds_of_all: Sequence[float]) -> None:
        """Compares this replica with the times that all holders have reported."""
        self._idle_steps += 1
        if self._idle_steps > _STEPS_BEFORE_ANOTHER_TRY * self.slowness:
            self._unit_seconds.clear()
        own, known = self.unit_seconds, [seconds for seconds in unit_seconds_of_all if seconds]
        if not (own and known):
            self.slowness = 1.0
            return
        usual = median_low(known)
        ratio = own / usual
        if ratio < _SLOW_UNTIL:
            self.slowness = 1.0
        elif self.slowness == 1:
            if ratio >= SLOW_FROM and own - usual >= _MIN_SECONDS_SLOWER:
                self.slowness = round(ratio, 2)
        elif not 1 / _TIMES_CHANGED < ratio / self.slowness < _TIMES_CHANGED:
            self.slowness = round(ratio, 2)

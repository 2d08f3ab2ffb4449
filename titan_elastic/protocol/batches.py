"""Says which microbatches of a data stream each step takes, from the config alone."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

Pairs = tuple[tuple[int, int], ...]


class Portion(NamedTuple):
    """What one step reads from one stream."""

    microbatches: int
    # The index of one of those, with how many are passed over before it.
    gaps: Pairs = ()

    @property
    def with_gaps(self) -> int:
        return self.microbatches + sum(length for _, length in self.gaps)


@dataclass(frozen=True)
class BatchSchedule:
    """The sizes of the steps, and the gaps in their data. Steps count from 1."""

    # The microbatches in a slot, until the ramp begins.
    microbatches: int = 1
    # In rising order, a step and the microbatches from that step on.
    ramp: Pairs = ()
    # The first and the last step of each range whose batches are passed over. A range is numbered
    # as in the run that has only those before it, which is the run that its user was looking at.
    skipped: Pairs = ()

    @cached_property
    def largest(self) -> int:
        return max(self._sizes)

    @property
    def stages(self) -> list[tuple[int, int]]:
        """The ramp, from step 1 on."""
        return list(zip(self._firsts, self._sizes, strict=True))

    def size(self, step: int) -> int:
        """Returns the microbatches in a slot of that step."""
        return self._sizes[self._stage(step)]

    def total(self, steps: int) -> int:
        """Returns the microbatches in a slot of the first `steps` steps."""
        at = self._stage(steps)
        return self._totals[at] + (steps + 1 - self._firsts[at]) * self._sizes[at]

    def portion(self, step: int) -> Portion:
        if not self.skipped:
            return Portion(self.size(step))
        start, stop = self.total(step - 1), self.total(step)
        own = self._gaps[bisect_left(self._gaps, (start,)) : bisect_left(self._gaps, (stop,))]
        return Portion(stop - start, tuple((at - start, length) for at, length in own))

    def gaps_up_to(self, step: int) -> Pairs:
        """Returns the gaps in the steps up to that one, each counted from the stream's start."""
        return self._gaps[: bisect_left(self._gaps, (self.total(step),))]

    def _stage(self, step: int) -> int:
        return max(0, bisect_right(self._firsts, step) - 1)

    @cached_property
    def _firsts(self) -> list[int]:
        return sorted({1, *dict(self.ramp)})

    @cached_property
    def _sizes(self) -> list[int]:
        return list(({1: self.microbatches} | dict(self.ramp)).values())

    @cached_property
    def _totals(self) -> list[int]:
        stages = zip(pairwise(self._firsts), self._sizes, strict=False)
        return list(accumulate(((stop - start) * n for (start, stop), n in stages), initial=0))

    @cached_property
    def _gaps(self) -> Pairs:
        gaps: list[tuple[int, int]] = []
        for first, last in self.skipped:
            start, stop = self.total(first - 1), self.total(last)
            joined = sum(length for at, length in gaps if start <= at <= stop)
            gaps = [
                *(each for each in gaps if each[0] < start),
                (start, stop - start + joined),
                *((at - stop + start, length) for at, length in gaps if at > stop),
            ]
        return tuple(gaps)

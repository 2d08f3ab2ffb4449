"""Decides when and how a failed replica is started again, and when the job gives up."""

import math
from collections import Counter, defaultdict, deque
from statistics import median
from typing import NamedTuple

from titan_elastic.policy.hangs import SILENCE, Phase

_FIRST_DELAY = 0.5
_MAX_DELAY = 30.0
# Tries for each replica. A signal or a freeze is usually the machine's fault, so it gets more.
_TRIES_AFTER_EXCEPTION = 2
_TRIES_AFTER_SIGNAL = 8
# After this many hangs in one phase the job gives up. Each had twice the time of the one before.
_MAX_HANGS_IN_ONE_PHASE = 3
_MAX_LIMIT_FACTOR = 8


class _PastHang(NamedTuple):
    replica: int
    stuck_in: str
    # The furthest step that the job had reached.
    after_step: int


class RestartPolicy:
    """Counts the failures since the job last made progress."""

    def __init__(self, replicas: int) -> None:
        # How many replicas the job has now.
        self.replicas = replicas
        self._furthest_step = 0
        self._failures_in_a_row: Counter[int] = Counter()
        # For each signature of a failure, the replica that had it each time.
        self._failed_since_progress: dict[str, list[int]] = defaultdict(list)
        # The hangs that their replica has not got past yet.
        self._hangs: list[_PastHang] = []

    def committed(self, replica: int, step: int) -> None:
        """Notes that a replica has committed a step."""
        self._failures_in_a_row[replica] = 0
        # Steps redone after a checkpoint are no progress: the same error may wait at their end.
        if step > self._furthest_step:
            self._furthest_step = step
            self._failed_since_progress.clear()
        self._hangs = [
            hang
            for hang in self._hangs
            if hang.replica != replica
            or step <= hang.after_step
            or hang.stuck_in == Phase.CHECKPOINT
        ]

    def saved(self) -> None:
        """Notes that a checkpoint is published. Only that shows that saving works again."""
        self._hangs = [hang for hang in self._hangs if hang.stuck_in != Phase.CHECKPOINT]

    def limit_factor(self, stuck_in: str) -> float:
        """Returns the factor on the hang limits of a phase or `SILENCE`.

        Each kill doubles it, because the kill may have cut real work short.
        """
        kills = sum(hang.stuck_in == stuck_in for hang in self._hangs)
        return float(min(2**kills, _MAX_LIMIT_FACTOR))

    def hung(self, replica: int, stuck_in: str) -> float | None:
        """Counts a hang. Returns the seconds until a restart, or None if the job should give up."""
        self._hangs.append(_PastHang(replica, stuck_in, self._furthest_step))
        stuck = [
            hang.replica
            for hang in self._hangs
            if hang.stuck_in == stuck_in
            and (hang.after_step == self._furthest_step or stuck_in == Phase.CHECKPOINT)
        ]
        # If it is always the same one of several replicas, its host may be at fault.
        is_the_jobs_fault = stuck_in != SILENCE and len(set(stuck)) >= min(2, self.replicas)
        if is_the_jobs_fault and len(stuck) >= _MAX_HANGS_IN_ONE_PHASE:
            return None
        return self.failed(replica, stuck_in, is_exception=False)

    def failed(self, replica: int, signature: str, is_exception: bool) -> float | None:
        """Counts a failure. Returns the seconds until a restart, or None if the job should give up.

        `signature` is text that is equal whenever the same failure comes back.
        """
        failed = self._failed_since_progress[signature]
        failed.append(replica)
        is_everywhere = len(failed) > 1 and len(set(failed)) >= self.replicas
        tries = _TRIES_AFTER_EXCEPTION if is_exception else _TRIES_AFTER_SIGNAL
        if (is_exception and is_everywhere) or len(failed) > tries * self.replicas:
            return None
        earlier = self._failures_in_a_row[replica]
        self._failures_in_a_row[replica] += 1
        return min(_MAX_DELAY, _FIRST_DELAY * 2 ** min(earlier - 1, 16)) if earlier else 0.0


class WarmUpPolicy:
    """Learns from the first replicas whether later ones should warm up before they join.

    A process's first slot is "cold": it also compiles and connects whatever is lazy. Without a
    warm-up, all replicas wait for that extra time. With one, the replica is out for a whole cold
    slot longer, and the job is slower meanwhile.
    """

    def __init__(self, replicas: int, units: int, shrink: bool) -> None:
        """`units` is the number of work units in a step."""
        # How many replicas the job has now.
        self.replicas = replicas
        self._units = units
        self._shrink = shrink
        self._cold_seconds = 0.0
        self._recent_seconds: deque[float] = deque(maxlen=16)

    def add_cold_slot(self, seconds: float) -> None:
        """Takes the time of a warm-up. Only the job's first one counts."""
        self._cold_seconds = self._cold_seconds or seconds

    def add_slot(self, seconds: float) -> None:
        """Takes the time of a slot in training."""
        self._recent_seconds.append(seconds)

    @property
    def assumed_cold_seconds(self) -> float:
        """The time of a cold slot if a new replica should skip its warm-up, and otherwise zero."""
        if not self._recent_seconds:
            return 0.0
        cost_of_skipping = self._cold_seconds - median(self._recent_seconds)
        cost_of_warming_up = self._cold_seconds * self._lost_while_out()
        return self._cold_seconds if cost_of_skipping < cost_of_warming_up else 0.0

    def _lost_while_out(self) -> float:
        """Returns the fraction of the job's speed that is lost while one replica is out."""
        if self._shrink or self.replicas == 1:
            return 1 / self.replicas
        # A step lasts as long as the replica with the most units takes.
        usual, without = (math.ceil(self._units / n) for n in (self.replicas, self.replicas - 1))
        return 1 - usual / without

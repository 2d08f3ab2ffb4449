"""When and how a failed replica is started again, and when the job gives up."""

from collections import Counter, defaultdict, deque
from statistics import median

from titan_elastic.policy.hangs import SILENCE, Phase

_FIRST_DELAY = 0.5
_MAX_DELAY = 30.0
# A signal or a freeze is usually the machine's fault, so it gets more tries than an exception.
_TRIES_PER_REPLICA = {True: 2, False: 8}
# Replicas that stick in one place this often in all will always do so. Each had twice the time.
_TRIES_IN_ONE_PLACE = 3
_MOST_PATIENCE = 8


class RestartPolicy:
    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._furthest_step = 0
        self._failures_in_a_row: Counter[int] = Counter()
        self._failed_since_progress: dict[str, list[int]] = defaultdict(list)
        # Hangs that the replica has not got past yet: who, where, and after which step.
        self._hangs: list[tuple[int, str, int]] = []

    def committed(self, replica: int, step: int) -> None:
        self._failures_in_a_row[replica] = 0
        # Steps redone after a checkpoint are no progress: the same error may wait at their end.
        if step > self._furthest_step:
            self._furthest_step = step
            self._failed_since_progress.clear()
        self._hangs = [
            (who, place, after)
            for who, place, after in self._hangs
            if who != replica or step <= after or place == Phase.CHECKPOINT
        ]

    def saved(self) -> None:
        """Call when a checkpoint is published. Steps do not show that saving works again."""
        self._hangs = [hang for hang in self._hangs if hang[1] != Phase.CHECKPOINT]

    def patience(self, place: str) -> float:
        """Returns the factor on a place's limits. A kill there may have cut honest work short."""
        kills = sum(where == place for _, where, _ in self._hangs)
        return float(min(2**kills, _MOST_PATIENCE))

    def hung(self, replica: int, place: str) -> float | None:
        """Returns the seconds to wait before a restart, or None if restarting is of no use."""
        self._hangs.append((replica, place, self._furthest_step))
        stuck = [
            who
            for who, where, after in self._hangs
            if where == place and (after == self._furthest_step or place == Phase.CHECKPOINT)
        ]
        # If it is always the same one of several, its host may be at fault.
        is_the_jobs = place != SILENCE and len(set(stuck)) >= min(2, self._group_size)
        if is_the_jobs and len(stuck) >= _TRIES_IN_ONE_PLACE:
            return None
        return self.failed(replica, place, is_exception=False)

    def failed(self, replica: int, signature: str, is_exception: bool) -> float | None:
        """Returns the seconds to wait before a restart, or None if restarting is of no use."""
        failed = self._failed_since_progress[signature]
        failed.append(replica)
        everywhere = len(failed) > 1 and len(set(failed)) == self._group_size
        tries = _TRIES_PER_REPLICA[is_exception] * self._group_size
        if (is_exception and everywhere) or len(failed) > tries:
            return None
        earlier = self._failures_in_a_row[replica]
        self._failures_in_a_row[replica] += 1
        return min(_MAX_DELAY, _FIRST_DELAY * 2 ** min(earlier - 1, 16)) if earlier else 0.0


class WarmUps:
    """Learns from the first replicas whether later ones should warm up before they join.

    Without one, all wait for what is lazy in the first slot. With one, the replica is out for a
    whole cold slot longer, and the job is slower meanwhile.
    """

    def __init__(self, group_size: int, shrink: bool) -> None:
        self._lost_while_out = 1 / group_size if shrink else 1 / 2
        self._cold = 0.0
        self._usual: deque[float] = deque(maxlen=16)

    def cold_slot(self, seconds: float) -> None:
        self._cold = self._cold or seconds

    def slot(self, seconds: float) -> None:
        self._usual.append(seconds)

    @property
    def needless_at(self) -> float:
        """The time of a cold slot if a warm-up is needless, and otherwise zero."""
        if self._usual and self._cold - median(self._usual) < self._cold * self._lost_while_out:
            return self._cold
        return 0.0

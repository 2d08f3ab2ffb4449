"""When and how a failed replica is started again, and when the job gives up."""

from collections import Counter, defaultdict, deque
from statistics import median

_FIRST_DELAY = 0.5
_MAX_DELAY = 30.0
# A signal or a hang is usually the machine's fault, so it gets more tries than an exception.
_TRIES_PER_REPLICA = {True: 2, False: 8}


class RestartPolicy:
    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._furthest_step = 0
        self._failures_in_a_row: Counter[int] = Counter()
        self._failed_since_progress: dict[str, list[int]] = defaultdict(list)

    def committed(self, replica: int, step: int) -> None:
        self._failures_in_a_row[replica] = 0
        # Steps redone after a checkpoint are no progress: the same error may wait at their end.
        if step > self._furthest_step:
            self._furthest_step = step
            self._failed_since_progress.clear()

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

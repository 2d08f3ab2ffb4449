"""When a host is more trouble than it is worth: it keeps failing, or it holds the others up."""

import statistics
from collections import defaultdict, deque

_STRIKES = 3
_STRIKE_MEMORY_SECONDS = 1800.0
_STEPS_TIMED = 20
_TIMES_SLOWER = 1.5
_SECONDS_SLOWER = 0.05


class Strikes:
    def __init__(self) -> None:
        self._faults: dict[str, deque[tuple[float, int]]] = defaultdict(
            lambda: deque(maxlen=_STRIKES)
        )

    def add(self, host: str, now: float, step: int) -> str | None:
        """Returns a reason to quarantine the host, if there now is one."""
        faults = self._faults[host]
        faults.append((now, step))
        first_time, first_step = faults[0]
        # While the job gets nowhere, the fault is more likely the job's than the host's.
        if (
            len(faults) == _STRIKES
            and now - first_time < _STRIKE_MEMORY_SECONDS
            and step > first_step
        ):
            return f"{_STRIKES} faults within {now - first_time:.0f} s"
        return None


class Stragglers:
    def __init__(self) -> None:
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_STEPS_TIMED))
        self._usual: dict[int, float] = {}

    def forget(self, replica: int) -> None:
        self._seconds.pop(replica, None)
        self._usual.pop(replica, None)

    def add(self, replica: int, seconds: float) -> float | None:
        """Takes the time of one slot. Returns how many times slower than its peers the replica
        is, if even its quicker slots are clearly slow."""
        timed = self._seconds[replica]
        timed.append(seconds)
        if len(timed) < _STEPS_TIMED:
            return None
        quick, self._usual[replica], _ = statistics.quantiles(timed, n=4)
        timed.clear()
        if not (others := [usual for other, usual in self._usual.items() if other != replica]):
            return None
        peers = max(statistics.median(others), 1e-6)
        if quick > max(_TIMES_SLOWER * peers, peers + _SECONDS_SLOWER):
            return self._usual[replica] / peers
        return None

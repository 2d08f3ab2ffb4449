"""Decides when a host should be replaced: it keeps failing, or it holds the others up."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

# A host is unfit after this many failures within this many seconds.
_MAX_FAILURES = 3
_FAILURE_WINDOW_SECONDS = 1800.0
# A replica's speed is judged once in this many slots.
_SLOTS_TIMED = 20
# It is slow if it exceeds its peers' time both by this factor and by this many seconds.
_TIMES_SLOWER = 1.15
_SECONDS_SLOWER = 0.05
# Below this factor a replica only gets less work, which costs less than giving up its hosts.
_TIMES_SLOWER_TO_MOVE = 1.5
_FEWEST_SECONDS_TO_LEAVE = 15.0
# What a save is taken to need if none has been timed.
_UNKNOWN_SAVE_SECONDS = 60.0


class HostFailures:
    """Counts the recent failures of each host."""

    def __init__(self) -> None:
        # The time and the job's step at each of a host's last failures.
        self._failures: dict[str, deque[tuple[float, int]]] = defaultdict(
            lambda: deque(maxlen=_MAX_FAILURES)
        )

    def add(self, host: str, now: float, step: int) -> str | None:
        """Counts a failure, and returns a reason to quarantine the host if there now is one."""
        failures = self._failures[host]
        failures.append((now, step))
        first_time, first_step = failures[0]
        # While the job gets nowhere, the fault is more likely the job's than the host's.
        if (
            len(failures) == _MAX_FAILURES
            and now - first_time < _FAILURE_WINDOW_SECONDS
            and step > first_step
        ):
            return f"{_MAX_FAILURES} faults within {now - first_time:.0f} s"
        return None


class Slowness(NamedTuple):
    """How a slow replica compares with its peers."""

    # How many times as long it takes for a slot.
    times: float
    # Whether it should move to spare hosts.
    is_worth_moving: bool


class Stragglers:
    """Finds replicas that are persistently slower than their peers."""

    def __init__(self) -> None:
        self._slot_seconds: dict[int, list[float]] = defaultdict(list)
        self._medians: dict[int, float] = {}

    def forget(self, replica: int) -> None:
        """Drops a replica's times. Call it when the replica exits, since it may start elsewhere."""
        self._slot_seconds.pop(replica, None)
        self._medians.pop(replica, None)

    def add(self, replica: int, seconds: float) -> Slowness | None:
        """Takes the time of one slot, and returns how much slower than its peers the replica is.

        It returns None unless even the replica's quicker slots are clearly slow.
        """
        times = self._slot_seconds[replica]
        times.append(seconds)
        if len(times) < _SLOTS_TIMED:
            return None
        lower_quartile, self._medians[replica], _ = statistics.quantiles(times, n=4)
        times.clear()
        others = [median for other, median in self._medians.items() if other != replica]
        if not others:
            return None
        peers = max(statistics.median(others), 1e-6)
        if lower_quartile > max(_TIMES_SLOWER * peers, peers + _SECONDS_SLOWER):
            return Slowness(
                self._medians[replica] / peers, lower_quartile > _TIMES_SLOWER_TO_MOVE * peers
            )
        return None


def seconds_to_leave(step_seconds: float, save_seconds: float | None) -> float:
    """Returns how long before a scheduler's deadline a replica must be asked to leave.

    It ends its step, and saves. Either may take twice as long as usual.
    """
    save_seconds = _UNKNOWN_SAVE_SECONDS if save_seconds is None else save_seconds
    return _FEWEST_SECONDS_TO_LEAVE + 2 * (step_seconds + save_seconds)

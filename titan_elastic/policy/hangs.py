"""Tells a hung replica from a slow one, and from one that waits for others.

"Hangs" in docs/guarantees.md sums the limits up. Here, T is the hang timeout, and P is the longest
that any replica has taken for the phase.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

HEARTBEAT_INTERVAL = 0.25
# A rank is silent once it has missed this many seconds of heartbeats.
_SILENT_SECONDS = 4 * HEARTBEAT_INTERVAL
# Unless the user sets it, T is this many times the longest recent phase, and at least the minimum.
_TIMES_RECENT = 5
_MIN_TIMEOUT = 10.0
# The seconds allowed for work that shows signs of life and has nothing to be compared with.
OPEN_ENDED_TIMEOUT = 3600.0
# Limits as multiples of T. For a phase's first run, and for open-ended work with no sign of life:
_TIMES_TIMEOUT = 6
# For the latter, if there is no P and the user has not set T:
_TIMES_TIMEOUT_IF_UNKNOWN = 30
# For open-ended work that shows signs of life:
_TIMES_TIMEOUT_IF_WORKING = 60
# Limits as multiples of P, with no sign of life and with some.
_TIMES_PAST = 2
_TIMES_PAST_IF_WORKING = 10
# The factor on the limits of a replica that has the only copy of its step.
_TIMES_FOR_LAST_HOLDER = 10
# Stands in for the phase of a hang that has stopped the whole process, heartbeats included.
SILENCE = "silence"
# How long a killed process may take to exit: with no use of the CPU, and in all.
_IDLE_DEATH_SECONDS = 30
_DEATH_SECONDS = 120


class Phase(StrEnum):
    """What a rank is doing. The values complete the sentence "stuck in ..."."""

    WAITING = "waiting for others"
    LOAD = "loading data"
    COMPUTE = "forward and backward"
    EXCHANGE = "exchanging gradients"
    APPLY = "the optimizer step"
    HEAL = "a heal"
    START = "start-up"
    WARM_UP = "the warm-up"
    SEEK = "a stream's first batch"
    COMPILE = "compilation"
    RESTORE = "loading a checkpoint"
    CHECKPOINT = "saving a checkpoint"
    SNAPSHOT = "taking a snapshot"
    VALIDATE = "validation"
    BETWEEN_STEPS = "the code between steps"


# These have a usual length, and hang after T.
STEP_PHASES = {Phase.LOAD, Phase.COMPUTE, Phase.EXCHANGE, Phase.APPLY, Phase.HEAL}
# These have none, and are judged by signs of life.
OPEN_ENDED_PHASES = set(Phase) - STEP_PHASES - {Phase.WAITING}
# An exception in these leaves the state sound and reaches all ranks, so that they can save it.
READING_PHASES = {Phase.LOAD, Phase.SEEK}
# These do the same work each time. A seek gets deeper, and a compiler's cache may be cold.
_REPEATABLE = {Phase.START, Phase.WARM_UP, Phase.CHECKPOINT, Phase.VALIDATE}
# Phases that are not timed themselves, and the phase whose P each one uses.
_MEASURED_AS = {Phase.WARM_UP: Phase.START, Phase.COMPILE: Phase.START}


@dataclass(frozen=True)
class Heartbeat:
    """What a rank says of itself. Its agent fills in the last two fields."""

    # What it is doing.
    phase: Phase = Phase.START
    # How often it has entered a phase. While this grows, the rank makes progress.
    phase_changes: int = 0
    # The longest that one of `STEP_PHASES` has lately taken.
    longest_recent_seconds: float = 0.0
    # Whether this is the phase's first run, in which whatever is lazy gets set up.
    is_cold: bool = False
    # The step of the checkpoint that it is writing, or zero.
    saving_step: int = 0
    # How long ago the rank sent this heartbeat.
    silent_seconds: float = 0.0
    # Whether the process shows signs of life: CPU time, reads or writes.
    is_working: bool = False


@dataclass(frozen=True)
class Hang:
    """The finding that a replica hangs."""

    # The rank that is to blame.
    rank: int
    # Its phase, or `SILENCE`.
    stuck_in: str
    # Text for the user, which completes the sentence "the replica is ...".
    cause: str
    # How long ago the hang began.
    seconds: float


@dataclass(frozen=True)
class Activity:
    """What a replica as a whole is doing, whether or not it is over a limit."""

    # Its phase, or `SILENCE`.
    phase: str
    # Whether it has made no progress and shown no sign of life, for longer than is usual.
    stands_still: bool


@dataclass
class PhaseDurations:
    """The longest that any replica has taken for each phase, in seconds."""

    by_phase: dict[Phase, float] = field(default_factory=dict)

    def add(self, phase: Phase, seconds: float) -> None:
        self.by_phase[phase] = max(seconds, self.by_phase.get(phase, 0.0))

    def longest(self, phase: Phase) -> float | None:
        """Returns P for a phase, or None if no replica has completed it yet."""
        return self.by_phase.get(_MEASURED_AS.get(phase, phase))


def wait_for_laggards(timeout: float, start_up_seconds: float) -> float:
    """Returns how long the first replica that is ready waits for the others at a launch."""
    return max(timeout or _MIN_TIMEOUT, start_up_seconds)


def is_unkillable(seconds: float, idle_seconds: float) -> bool:
    """Returns whether to give up on a process that was sent SIGKILL that long ago.

    Freeing much pinned memory takes long, and uses the CPU. But so does a driver that spins.
    """
    return idle_seconds >= _IDLE_DEATH_SECONDS or seconds >= _DEATH_SECONDS


class HangDetector:
    """Judges all ranks of one replica, on whatever hosts. Time passes only through `tick`."""

    def __init__(
        self, timeout: float, durations: PhaseDurations, limit_factor: Callable[[str], float]
    ) -> None:
        """A `timeout` of zero adapts. `limit_factor` scales the limits of a phase or `SILENCE`."""
        self._given_timeout = timeout
        self._durations = durations
        self._limit_factor = limit_factor
        self._heartbeats: Mapping[int, Heartbeat] = {}
        # The seconds since any rank entered a phase.
        self._standstill = 0.0
        # For each rank, the seconds since it entered a phase or showed a sign of life.
        self._idle: dict[int, float] = {}
        # The seconds for which rank 0 has been writing the same checkpoint.
        self._saving_seconds = 0.0

    def tick(self, seconds: float, heartbeats: Mapping[int, Heartbeat]) -> None:
        """Lets `seconds` pass, and takes the latest heartbeat of each rank that is still there."""
        before, self._heartbeats = self._heartbeats, heartbeats
        moved = {
            rank
            for rank, heartbeat in heartbeats.items()
            if rank not in before or heartbeat.phase_changes != before[rank].phase_changes
        }
        self._standstill = 0.0 if moved else self._standstill + seconds
        self._idle = {
            rank: 0.0 if rank in moved or heartbeat.is_working else self._idle[rank] + seconds
            for rank, heartbeat in heartbeats.items()
        }
        old, new = (each[0].saving_step if 0 in each else 0 for each in (before, heartbeats))
        self._saving_seconds = self._saving_seconds + seconds if old == new != 0 else 0.0

    @property
    def is_sound(self) -> bool:
        """Whether nothing suggests that this replica is on its way to a hang."""
        if not self._heartbeats or self._silence(self._quietest_rank) > _SILENT_SECONDS:
            return False
        return not self._busy_ranks or min(self._idle.values()) < self._timeout / 2

    @property
    def activity(self) -> Activity | None:
        """It is None before the first heartbeat. It does not depend on a T that the user sets."""
        if not self._heartbeats:
            return None
        if self._silence(self._quietest_rank) > _MIN_TIMEOUT / 2:
            return Activity(SILENCE, stands_still=True)
        busy = self._busy_ranks
        if phases := [busy[rank] for rank in sorted(busy) if busy[rank] in OPEN_ENDED_PHASES]:
            return Activity(phases[0], min(self._idle.values()) > _MIN_TIMEOUT)
        if busy:
            return Activity(busy[min(busy)], self._standstill > self._timeout_from(0) / 2)
        if self._saving_seconds:  # It waits for its own background save.
            return Activity(Phase.CHECKPOINT, stands_still=False)
        return Activity(Phase.WAITING, self._standstill > _MIN_TIMEOUT / 2)

    def verdict(self, at_stake: float | None = None) -> Hang | None:
        """Returns the hang, if the replica is over a limit.

        `at_stake` is the seconds of training that only this replica holds, if there are any.
        """
        if not self._heartbeats:
            return None

        def is_over(seconds: float, limit: float, stuck_in: str) -> bool:
            limit *= self._limit_factor(stuck_in)
            if at_stake is not None:  # Promise 7. A wait is cheaper than doing that work again.
                longer = max(_TIMES_FOR_LAST_HOLDER * limit, at_stake)
                limit = max(limit, min(longer, OPEN_ENDED_TIMEOUT))
            return seconds > limit

        busy, timeout = self._busy_ranks, self._timeout
        open_ended = {rank: phase for rank, phase in busy.items() if phase in OPEN_ENDED_PHASES}
        silence = self._silence(self._quietest_rank)
        cause = f"silent for {silence:.0f} s: frozen, or holding the GIL"
        silent = Hang(self._quietest_rank, SILENCE, cause, silence)
        if is_over(silence, timeout * (_TIMES_TIMEOUT if open_ended else 1), SILENCE):
            return silent
        if not busy:
            return self._stuck_save(at_stake)

        # Ranks in a step may be in a collective, waiting for one that compiles or seeks.
        rank = max(open_ended, key=lambda r: (self._idle[r], -r)) if open_ended else min(busy)
        phase, idle = busy[rank], min(self._idle.values())
        cause = f"stuck in {phase} for {self._standstill:.0f} s"
        if not open_ended:
            is_stuck = is_over(self._standstill, timeout, phase)
        elif is_stuck := is_over(idle, max(map(self._idle_limit, open_ended.values())), phase):
            cause += ", with no sign of life"
        else:
            limit = max(map(self._working_limit, open_ended.values()))
            limit = limit if at_stake is None else max(limit, OPEN_ENDED_TIMEOUT)
            is_stuck = is_over(self._standstill, limit, phase)
        if not is_stuck:
            return self._stuck_save(at_stake)
        if silence > _SILENT_SECONDS:  # The other ranks are stuck because of the silent one.
            return silent
        return Hang(rank, phase, cause, self._standstill)

    def _stuck_save(self, at_stake: float | None) -> Hang | None:
        """Judges a background save by its length alone, since training hides its signs of life."""
        phase = Phase.CHECKPOINT
        limit = self._working_limit(phase) * self._limit_factor(phase)
        if at_stake is not None or self._saving_seconds <= limit:
            return None
        cause = f"stuck in {phase} for {self._saving_seconds:.0f} s, in the background"
        return Hang(0, phase, cause, 0.0)

    def _idle_limit(self, phase: Phase) -> float:
        """Returns how long an open-ended phase may go with no sign of life."""
        past = self._durations.longest(phase)
        is_unknown = past is None and not self._given_timeout
        times = _TIMES_TIMEOUT_IF_UNKNOWN if is_unknown else _TIMES_TIMEOUT
        return max(times * self._timeout, _TIMES_PAST * (past or 0.0))

    def _working_limit(self, phase: Phase) -> float:
        """Returns how long an open-ended phase may take with signs of life.

        There must be a limit, since a rank that spins in a wait for NCCL shows them for ever.
        """
        past = self._durations.longest(phase)
        least = 0.0 if past is not None and phase in _REPEATABLE else OPEN_ENDED_TIMEOUT
        by_past = _TIMES_PAST_IF_WORKING * (past or 0.0)
        return max(least, _TIMES_TIMEOUT_IF_WORKING * self._timeout, by_past)

    @property
    def _timeout(self) -> float:
        """T, or a multiple of it while a rank runs a phase for the first time."""
        return self._timeout_from(self._given_timeout)

    def _timeout_from(self, given: float) -> float:
        heartbeats = self._heartbeats.values()
        recent = max(heartbeat.longest_recent_seconds for heartbeat in heartbeats)
        timeout = given or max(_MIN_TIMEOUT, _TIMES_RECENT * recent)
        if any(heartbeat.is_cold for heartbeat in heartbeats):
            return _TIMES_TIMEOUT * timeout
        return timeout

    @property
    def _busy_ranks(self) -> dict[int, Phase]:
        """The phase of each rank that is not waiting for others."""
        phases = {rank: heartbeat.phase for rank, heartbeat in self._heartbeats.items()}
        return {rank: phase for rank, phase in phases.items() if phase is not Phase.WAITING}

    @property
    def _quietest_rank(self) -> int:
        return max(self._heartbeats, key=self._silence)

    def _silence(self, rank: int) -> float:
        """Returns the seconds for which a rank has had neither a heartbeat nor a sign of life.

        Real work may hold the GIL for long, as the import of a large library does.
        """
        return min(self._heartbeats[rank].silent_seconds, self._idle[rank])

"""Tells a hung replica from a slow one, and from one that waits for others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

PULSE_INTERVAL = 0.25
_MIN_TIMEOUT = 10.0
_TIMES_USUAL = 5
# For work that shows signs of life, and that there is nothing to compare with.
PATIENT_TIMEOUT = 3600.0
# In hang timeouts: for a first time or with no sign of life; for the latter if neither the job
# nor the user has said how long things take; and for work that is far slower than it was.
_LENIENCE, _LENIENCE_IF_UNKNOWN, _LENIENCE_IF_WORKING = 6, 30, 60
# In lengths of the same phase in the past: with no sign of life, and with some.
_TIMES_PAST, _TIMES_PAST_IF_WORKING = 2, 10
_TIMES_FOR_LAST_HOLDER = 10
# The place of a hang that has stopped the whole process, whatever it was doing.
SILENCE = "silence"


class Phase(StrEnum):
    WAITING = "waiting for others"
    LOAD = "loading data"
    COMPUTE = "forward and backward"
    EXCHANGE = "exchanging gradients"
    APPLY = "the optimizer step"
    HEAL = "a heal"
    START = "start-up"
    WARM_UP = "the warm-up"
    SEEK = "a stream's first batch"
    STANDBY = "reading a standby stream"
    COMPILE = "compilation"
    RESTORE = "loading a checkpoint"
    CHECKPOINT = "saving a checkpoint"
    VALIDATE = "validation"
    BETWEEN_STEPS = "the code between steps"


TIMED_PHASES = {Phase.LOAD, Phase.COMPUTE, Phase.EXCHANGE, Phase.APPLY, Phase.HEAL}
PATIENT_PHASES = set(Phase) - TIMED_PHASES - {Phase.WAITING}
# An exception in these leaves the state sound and reaches all ranks, so that they can save it.
READING_PHASES = {Phase.LOAD, Phase.SEEK}
# These do the same work each time. A seek gets deeper, and a compiler's cache may be cold.
_REPEATABLE = {Phase.START, Phase.WARM_UP, Phase.CHECKPOINT, Phase.VALIDATE}
_MEASURED_AS = {Phase.WARM_UP: Phase.START, Phase.COMPILE: Phase.START, Phase.STANDBY: Phase.SEEK}


@dataclass(frozen=True)
class Heartbeat:
    """What a rank says of itself, and what its agent adds."""

    phase: Phase = Phase.START
    # Counts changes of phase.
    serial: int = 0
    # The longest that a timed phase has lately taken, in seconds.
    usual: float = 0.0
    # The first time in this phase, when whatever is lazy gets set up.
    cold: bool = False
    # The step of the checkpoint that it is writing, or zero.
    saving: int = 0
    # From the agent: the age of this pulse in seconds, and whether there are signs of life.
    silence: float = 0.0
    working: bool = False


@dataclass(frozen=True)
class Hang:
    rank: int
    # A phase, or `SILENCE`.
    place: str
    cause: str
    seconds: float


@dataclass
class Past:
    """The longest that any replica has taken for a phase, in seconds."""

    longest: dict[Phase, float] = field(default_factory=dict)

    def add(self, phase: Phase, seconds: float) -> None:
        self.longest[phase] = max(seconds, self.longest.get(phase, 0.0))

    def of(self, phase: Phase) -> float | None:
        return self.longest.get(_MEASURED_AS.get(phase, phase))


def wait_for_laggards(timeout: float, start_up: float) -> float:
    """Returns how long the first replica that is ready waits for the others at a launch."""
    return max(timeout or _MIN_TIMEOUT, start_up)


class HangDetector:
    """Watches all ranks of one replica, on whatever hosts. Time passes only through `tick`."""

    def __init__(self, timeout: float, past: Past, patience: Callable[[str], float]) -> None:
        """A `timeout` of zero adapts. `patience` gives a factor on the limits of a place."""
        self._given = timeout
        self._past = past
        self._patience = patience
        self._pulses: Mapping[int, Heartbeat] = {}
        # Seconds since any rank changed its phase; since each did or showed life; and of a save.
        self._standstill = 0.0
        self._idle: dict[int, float] = {}
        self._saving = 0.0

    def tick(self, seconds: float, pulses: Mapping[int, Heartbeat]) -> None:
        """Takes the latest pulse of each rank that is still there."""
        before, self._pulses = self._pulses, pulses
        moved = {r for r, p in pulses.items() if r not in before or p.serial != before[r].serial}
        self._standstill = 0.0 if moved else self._standstill + seconds
        self._idle = {
            rank: 0.0 if rank in moved or pulse.working else self._idle[rank] + seconds
            for rank, pulse in pulses.items()
        }
        saving = [each[0].saving if 0 in each else 0 for each in (before, pulses)]
        self._saving = self._saving + seconds if saving[0] == saving[1] != 0 else 0.0

    @property
    def is_sound(self) -> bool:
        """Whether nothing suggests that this replica is on its way to a hang."""
        if not self._pulses or self._silence(self._quietest) > 4 * PULSE_INTERVAL:
            return False
        return not self._busy or min(self._idle.values()) < self._timeout / 2

    def verdict(self, at_stake: float | None = None) -> Hang | None:
        """`at_stake` is the seconds of training that only this replica holds, if there are any."""
        if not self._pulses:
            return None

        def is_over(seconds: float, limit: float, place: str) -> bool:
            limit *= self._patience(place)
            if at_stake is not None:  # Promise 7. A wait is cheaper than doing that work again.
                longer = max(_TIMES_FOR_LAST_HOLDER * limit, at_stake)
                limit = max(limit, min(longer, PATIENT_TIMEOUT))
            return seconds > limit

        busy, timeout = self._busy, self._timeout
        patient = {rank: phase for rank, phase in busy.items() if phase in PATIENT_PHASES}
        quietest, silence = self._quietest, self._silence(self._quietest)
        cause = f"silent for {silence:.0f} s: frozen, or holding the GIL"
        silent = Hang(quietest, SILENCE, cause, silence)
        if is_over(silence, timeout * (_LENIENCE if patient else 1), SILENCE):
            return silent
        if not busy:
            return self._stuck_save(at_stake)

        # Ranks in a step may be in a collective, waiting for one that compiles or seeks.
        rank = max(patient, key=lambda r: (self._idle[r], -r)) if patient else min(busy)
        phase, idle = busy[rank], min(self._idle.values())
        cause = f"stuck in {phase} for {self._standstill:.0f} s"
        if not patient:
            is_stuck = is_over(self._standstill, timeout, phase)
        elif is_stuck := is_over(idle, max(map(self._idle_limit, patient.values())), phase):
            cause += ", with no sign of life"
        else:
            limit = max(map(self._working_limit, patient.values()))
            limit = limit if at_stake is None else max(limit, PATIENT_TIMEOUT)
            is_stuck = is_over(self._standstill, limit, phase)
        if not is_stuck:
            return self._stuck_save(at_stake)
        # The siblings of a silent rank are stuck because of it.
        if silence > 4 * PULSE_INTERVAL:
            return silent
        return Hang(rank, phase, cause, self._standstill)

    def _stuck_save(self, at_stake: float | None) -> Hang | None:
        """Training hides the signs of life of a save behind it, so only its length counts."""
        place = Phase.CHECKPOINT
        limit = self._working_limit(place) * self._patience(place)
        if at_stake is not None or self._saving <= limit:
            return None
        return Hang(0, place, f"stuck in {place} for {self._saving:.0f} s, in the background", 0.0)

    def _idle_limit(self, phase: Phase) -> float:
        past = self._past.of(phase)
        lenience = _LENIENCE_IF_UNKNOWN if past is None and not self._given else _LENIENCE
        return max(lenience * self._timeout, _TIMES_PAST * (past or 0.0))

    def _working_limit(self, phase: Phase) -> float:
        """A rank that spins, as in a wait for NCCL, shows signs of life for ever."""
        past = self._past.of(phase)
        least = 0.0 if past is not None and phase in _REPEATABLE else PATIENT_TIMEOUT
        by_past = _TIMES_PAST_IF_WORKING * (past or 0.0)
        return max(least, _LENIENCE_IF_WORKING * self._timeout, by_past)

    @property
    def _timeout(self) -> float:
        usual = max(pulse.usual for pulse in self._pulses.values())
        timeout = self._given or max(_MIN_TIMEOUT, _TIMES_USUAL * usual)
        return timeout * (_LENIENCE if any(p.cold for p in self._pulses.values()) else 1)

    @property
    def _busy(self) -> dict[int, Phase]:
        return {r: p.phase for r, p in self._pulses.items() if p.phase is not Phase.WAITING}

    @property
    def _quietest(self) -> int:
        return max(self._pulses, key=self._silence)

    def _silence(self, rank: int) -> float:
        """Honest work may hold the GIL for long, as the import of a large library does."""
        return min(self._pulses[rank].silence, self._idle[rank])

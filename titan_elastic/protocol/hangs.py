"""Tells a hung replica from a slow one, and from one that waits for others."""

from dataclasses import dataclass
from enum import StrEnum

_MIN_TIMEOUT = 10.0
_TIMES_USUAL = 5
# For work that has no usual length. A rank that falls silent in it is found sooner.
PATIENT_TIMEOUT = 3600.0
_LENIENCE = 6
PULSE_INTERVAL = 0.25


class Phase(StrEnum):
    WAITING = "waiting for others"
    LOAD = "loading data"
    COMPUTE = "forward and backward"
    EXCHANGE = "exchanging gradients"
    APPLY = "the optimizer step"
    HEAL = "a heal"
    START = "start-up"
    SEEK = "a stream's first batch"
    COMPILE = "compilation"
    CHECKPOINT = "a checkpoint"
    BETWEEN_STEPS = "validation or profiling"


TIMED_PHASES = {Phase.LOAD, Phase.COMPUTE, Phase.EXCHANGE, Phase.APPLY, Phase.HEAL}
PATIENT_PHASES = set(Phase) - TIMED_PHASES - {Phase.WAITING}


@dataclass(frozen=True)
class Pulse:
    phase: Phase = Phase.START
    # Counts changes of phase.
    serial: int = 0
    # The longest that a timed phase has lately taken, in seconds.
    usual: float = 0.0
    # The first time in this phase, when whatever is lazy gets set up.
    cold: bool = False


@dataclass(frozen=True)
class Hang:
    rank: int
    cause: str
    seconds: float


class HangDetector:
    """Watches the ranks of one replica. Time passes only through `tick`."""

    def __init__(self, ranks: list[int], timeout: float | None) -> None:
        self._timeout = timeout
        self._pulses = dict.fromkeys(ranks, Pulse())
        self._silence = dict.fromkeys(ranks, 0.0)
        self._standstill = 0.0

    def pulse(self, rank: int, pulse: Pulse) -> None:
        if rank not in self._pulses:
            return
        if pulse.serial != self._pulses[rank].serial:
            self._standstill = 0.0
        self._pulses[rank] = pulse
        self._silence[rank] = 0.0

    def forget(self, rank: int) -> None:
        """For a rank that has exited."""
        del self._pulses[rank], self._silence[rank]

    def tick(self, seconds: float) -> Hang | None:
        if not self._pulses:
            return None
        self._standstill += seconds
        for rank in self._silence:
            self._silence[rank] += seconds
        usual = max(pulse.usual for pulse in self._pulses.values())
        timeout = self._timeout or max(_MIN_TIMEOUT, _TIMES_USUAL * usual)
        if any(pulse.cold for pulse in self._pulses.values()):
            timeout *= _LENIENCE
        busy = {r: p.phase for r, p in self._pulses.items() if p.phase is not Phase.WAITING}
        patient = not PATIENT_PHASES.isdisjoint(busy.values())

        quietest = max(self._silence, key=self._silence.__getitem__)
        silence = self._silence[quietest]
        stuck = bool(busy) and self._standstill > (
            max(timeout, PATIENT_TIMEOUT) if patient else timeout
        )
        # The siblings of a silent rank are stuck because of it.
        if silence > timeout * (_LENIENCE if patient else 1) or (
            stuck and silence > 4 * PULSE_INTERVAL
        ):
            return Hang(
                quietest, f"silent for {silence:.0f} s: frozen, or holding the GIL", silence
            )
        if stuck:
            rank = min(busy)
            return Hang(
                rank, f"stuck in {busy[rank]} for {self._standstill:.0f} s", self._standstill
            )
        return None

"""Tells the agent what this rank is doing, so that it can tell a hang from a wait."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from titan_elastic.ipc.channel import Channel
from titan_elastic.policy.hangs import (
    PATIENT_PHASES,
    PULSE_INTERVAL,
    READING_PHASES,
    TIMED_PHASES,
    Phase,
)

_PHASES_REMEMBERED = 256
# The controller learns from us how long these take. It times start-up and saves itself.
_REPORTED_PHASES = {Phase.SEEK, Phase.RESTORE, Phase.VALIDATE}
# These run whatever happens, so they are no sign of life.
_TIRELESS_THREADS = ("pulse", "heartbeat")


@contextmanager
def starting_up(link: Channel) -> Iterator[None]:
    """Sends heartbeats while a new process imports its task, which can take minutes."""
    done = threading.Event()

    def keep_pulsing() -> None:
        while not done.wait(PULSE_INTERVAL):
            link.send("pulse", phase=Phase.START)

    threading.Thread(target=keep_pulsing, name="pulse", daemon=True).start()
    try:
        yield
    finally:
        done.set()


class HeartbeatSender:
    def __init__(self, link: Channel | None) -> None:
        # Returns the step of the checkpoint that this rank is writing, or zero.
        self.saving: Callable[[], int] = lambda: 0
        # How long a slot may take, until one has been timed.
        self.first_guess = 0.0
        self._cold = {Phase.COMPUTE, Phase.APPLY}
        self._phase = Phase.START
        self._is_compiling = False
        self._longest: dict[Phase, float] = {}
        self._serial = 0
        self._since = time.monotonic()
        self._durations = deque([0.0], maxlen=_PHASES_REMEMBERED)
        self._link = link
        self._pulsing = threading.Lock()
        if link:
            threading.Thread(target=self._keep_pulsing, name="pulse", daemon=True).start()

    def switch(self, phase: Phase) -> None:
        now = time.monotonic()
        # Short ones are left out, or the many pieces of one heal would push out a long step.
        if self._phase in TIMED_PHASES and now - self._since > PULSE_INTERVAL:
            self._durations.append(now - self._since)
        patience_changes = (self._phase in PATIENT_PHASES) != (phase in PATIENT_PHASES)
        self._phase, self._since = phase, now
        self._serial += 1
        # A rank that falls silent is judged by its last pulse, which must not be out of date.
        if patience_changes:
            self._pulse()

    def break_off_read(self, *_: object) -> None:
        """Raises if this rank is reading its data. It is a signal handler."""
        if self._phase in READING_PHASES:
            seconds = time.monotonic() - self._since
            raise RuntimeError(f"stuck in {self._phase} for {seconds:.0f} s")

    def set_compiling(self, is_compiling: bool) -> None:
        """Compilation may break into any phase, and does not count towards its usual length."""
        self._is_compiling, self._since = is_compiling, time.monotonic()
        self._serial += 1
        self._pulse()

    @contextmanager
    def __call__(self, phase: Phase) -> Iterator[None]:
        outer, started = self._phase, time.monotonic()
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)
            # Only now, because a phase may wait for other ranks in its middle.
            self._cold.discard(phase)
            if phase is Phase.COMPUTE:
                self.first_guess = 0.0
        if self._link and phase in _REPORTED_PHASES:
            seconds = time.monotonic() - started
            if seconds > self._longest.get(phase, 0.0):
                self._longest[phase] = seconds
                self._link.send("took", phase=phase, seconds=seconds)

    def _pulse(self) -> None:
        if self._link is None:
            return
        with self._pulsing:
            phase = Phase.COMPILE if self._is_compiling else self._phase
            usual = max(self.first_guess, *self._durations.copy())
            threads = threading.enumerate() if phase in PATIENT_PHASES else []
            self._link.send(
                "pulse",
                phase=phase,
                serial=self._serial,
                usual=usual,
                cold=phase in self._cold,
                saving=self.saving(),
                threads=[t.native_id for t in threads if t.name not in _TIRELESS_THREADS],
            )

    def _keep_pulsing(self) -> None:
        while True:
            self._pulse()
            time.sleep(PULSE_INTERVAL)

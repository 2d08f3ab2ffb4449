"""Tells the agent what this rank is doing, so that it can tell a hang from a wait."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from titan_elastic.link import Link
from titan_elastic.protocol.hangs import PULSE_INTERVAL, TIMED_PHASES, Phase

_PHASES_REMEMBERED = 256


class Activity:
    def __init__(self, link: Link | None) -> None:
        self.compiling = False
        self._phase = Phase.START
        self._serial = 0
        self._since = time.monotonic()
        self._durations = deque([0.0], maxlen=_PHASES_REMEMBERED)
        if link:
            threading.Thread(target=self._pulse, args=(link,), name="pulse", daemon=True).start()

    def switch(self, phase: Phase) -> None:
        now = time.monotonic()
        if self._phase in TIMED_PHASES:
            self.expect(now - self._since)
        self._phase, self._since = phase, now
        self._serial += 1

    def expect(self, seconds: float) -> None:
        # Short ones are left out, or the many pieces of one heal would push out a long step.
        if seconds > PULSE_INTERVAL:
            self._durations.append(seconds)

    @contextmanager
    def __call__(self, phase: Phase) -> Iterator[None]:
        outer = self._phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    def _pulse(self, link: Link) -> None:
        while True:
            if compiling := self.compiling:
                self._serial += 1
                self._since = time.monotonic()
            phase = Phase.COMPILE if compiling else self._phase
            link.send("pulse", phase=phase, serial=self._serial, usual=max(self._durations.copy()))
            time.sleep(PULSE_INTERVAL)

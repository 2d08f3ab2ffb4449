"""Tells the agent which phase this rank is in, so that a hang can be told from a wait."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.child_messages import PhaseTimed, RankHeartbeat
from titan_elastic.policy.hangs import (
    HEARTBEAT_INTERVAL,
    OPEN_ENDED_PHASES,
    READING_PHASES,
    STEP_PHASES,
    Heartbeat,
    Phase,
)

# A long phase counts towards the hang timeout for this many steps.
_STEPS_KEPT = 100
# The controller learns from the ranks how long these take. It times start-up and saves itself.
_REPORTED_PHASES = {Phase.SEEK, Phase.RESTORE, Phase.VALIDATE}
_THREAD_NAME = "agent heartbeat"


@contextmanager
def starting_up(channel: Channel) -> Iterator[None]:
    """Sends heartbeats while a new process imports its task, which can take minutes."""
    done = threading.Event()

    def keep_sending() -> None:
        while not done.wait(HEARTBEAT_INTERVAL):
            channel.send(RankHeartbeat(Heartbeat(Phase.START)))

    threading.Thread(target=keep_sending, name=_THREAD_NAME, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class HeartbeatSender:
    """Keeps track of this rank's phase, and reports it from a thread of its own.

    Mark a phase with `with heartbeat(Phase.COMPUTE):`. With no channel, as under torchrun, nothing
    is sent.
    """

    def __init__(self, channel: Channel | None) -> None:
        # Returns the step of the checkpoint that this rank is writing, or zero.
        self.saving: Callable[[], int] = lambda: 0
        # How many seconds a slot is assumed to take, until one has been timed.
        self.first_guess = 0.0
        # The phases that set up what is lazy when they first run, and have not run yet.
        self._cold_phases = {Phase.COMPUTE, Phase.APPLY}
        self._phase = Phase.START
        self._phase_changes = 0
        self._phase_started_at = time.monotonic()
        self._is_compiling = False
        self._longest_reported: dict[Phase, float] = {}
        # The longest phase of each recent step. The last is the step under way.
        self._recent_durations = deque([0.0], maxlen=_STEPS_KEPT)
        self._channel = channel
        self._sending = threading.Lock()
        if channel:
            threading.Thread(target=self._keep_sending, name=_THREAD_NAME, daemon=True).start()

    @contextmanager
    def __call__(self, phase: Phase) -> Iterator[None]:
        """Is in `phase` for the length of a block, and then back in the phase before it."""
        outer, started = self._phase, time.monotonic()
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)
            # Not in `switch`, because a phase may wait for other ranks in its middle.
            self._cold_phases.discard(phase)
            if phase is Phase.COMPUTE:
                self.first_guess = 0.0
            elif phase is Phase.APPLY:
                self._recent_durations.append(0.0)
        if self._channel and phase in _REPORTED_PHASES:
            seconds = time.monotonic() - started
            if seconds > self._longest_reported.get(phase, 0.0):
                self._longest_reported[phase] = seconds
                self._channel.send(PhaseTimed(phase, seconds))

    def switch(self, phase: Phase) -> None:
        """Enters a phase. Entering the current one again counts as progress."""
        now = time.monotonic()
        seconds = now - self._phase_started_at
        if self._phase in STEP_PHASES:
            self._recent_durations[-1] = max(seconds, self._recent_durations[-1])
        limit_changes = (self._phase in OPEN_ENDED_PHASES) != (phase in OPEN_ENDED_PHASES)
        self._phase, self._phase_started_at = phase, now
        self._phase_changes += 1
        # A rank that falls silent is judged by its last heartbeat, which must not be out of date.
        if limit_changes:
            self._send()

    def note_progress(self) -> None:
        """Shows that the phase is getting on. Unlike `switch`, it still times the phase whole."""
        self._phase_changes += 1

    def expect_longer(self, times: float) -> None:
        """Raises the hang timeout ahead of a step that has so many times the work."""
        self._recent_durations[-1] = times * max(self._recent_durations)

    def break_off_read(self, *_: object) -> None:
        """Raises RuntimeError if this rank is reading its data. It is a signal handler."""
        if self._phase in READING_PHASES:
            seconds = time.monotonic() - self._phase_started_at
            raise RuntimeError(f"stuck in {self._phase} for {seconds:.0f} s")

    def set_compiling(self, is_compiling: bool) -> None:
        """Marks the start or end of a compilation, which does not count as part of its phase."""
        self._is_compiling, self._phase_started_at = is_compiling, time.monotonic()
        self._phase_changes += 1
        self._send()

    def _send(self) -> None:
        if self._channel is None:
            return
        with self._sending:
            phase = Phase.COMPILE if self._is_compiling else self._phase
            heartbeat = Heartbeat(
                phase=phase,
                phase_changes=self._phase_changes,
                longest_recent_seconds=max(self.first_guess, *self._recent_durations.copy()),
                is_cold=phase in self._cold_phases,
                saving_step=self.saving(),
            )
            threads = _working_threads() if phase in OPEN_ENDED_PHASES else ()
            self._channel.send(RankHeartbeat(heartbeat, threads))

    def _keep_sending(self) -> None:
        while True:
            self._send()
            time.sleep(HEARTBEAT_INTERVAL)


def _working_threads() -> tuple[int, ...]:
    """Returns the kernel's ids of the Python threads whose CPU time is a sign of life.

    Those that send heartbeats, to the agent or to the lighthouse, run whatever happens.
    """
    return tuple(
        thread.native_id
        for thread in threading.enumerate()
        if thread.native_id and "heartbeat" not in thread.name
    )

"""Writes the event log, and writes it again from memory if it is deleted or cut short."""

import contextlib
import json
import os
import time
from pathlib import Path

from msgspec.structs import replace

from titan_elastic.job import run_folder
from titan_elastic.job.event_file import FILE_NAME, RawEvent, overflow_of, to_raw
from titan_elastic.job.events import Event
from titan_elastic.job.log_reserve import Overflow, Reserve
from titan_elastic.job.run_folder import Warn
from titan_elastic.report.skim import LATEST_STEPS, skim, thinned

# Events that are remembered in full. Of older steps, only those that `status` needs are kept.
_REMEMBERED = 10_000
_RESERVE_INTERVAL = 1.0


class EventLog:
    """Nothing here raises. What the log cannot take waits in memory and in the reserve."""

    def __init__(self, run_dir: Path, warn: Warn) -> None:
        self._path, self._warn = run_dir / FILE_NAME, warn
        self._reserve = Reserve(run_dir, warn)
        # From the first launch on.
        self.events: list[RawEvent] = []
        self._unwritten: list[RawEvent] = []
        with contextlib.suppress(OSError, ValueError):
            self._unwritten = overflow_of(run_dir).events
            self.events += skim(run_dir)
        self._thin_at = len(self.events) + 2 * _REMEMBERED
        self._descriptor: int | None = None
        # The length that the file should have at least, and whether it may end in half a line.
        self._bytes, self._line_is_open = 0, False
        self._error, self._next_reserve = "", 0.0
        self._is_closed = False
        self.mend()

    def write(self, new: Event, age: float = 0.0) -> RawEvent:
        """Logs what happened `age` seconds ago, and returns the event."""
        event = to_raw(replace(new, time=round(time.time() - age, 4)))
        self.events.append(event)
        self._unwritten.append(event)
        if len(self.events) > self._thin_at:
            self.events = thinned(self.events, _REMEMBERED)
            self._unwritten = thinned(self._unwritten, _REMEMBERED)
            self._thin_at = len(self.events) + _REMEMBERED
        if not self._is_closed:
            self._flush()
        return event

    def mend(self) -> None:
        """Sees that the log is there and up to date, if it can be. To be called often."""
        if self._is_closed:
            return
        if self._descriptor is not None and not self._is_intact(self._descriptor):
            self._warn(f"{self._path} was deleted or changed, so it is written again from memory")
            with contextlib.suppress(OSError):
                if self._path.stat().st_size:
                    run_folder.set_aside(self._path, self._warn)
            self._let_go()
            self._unwritten, self._next_reserve = list(self.events), 0.0
        self._flush()
        self._reserve.make()
        if self._error and time.monotonic() >= self._next_reserve:
            self._next_reserve = time.monotonic() + _RESERVE_INTERVAL
            events = thinned(self._unwritten, LATEST_STEPS)
            self._reserve.hold(Overflow(events, self._error, self._length()))

    def close(self) -> None:
        self._next_reserve = 0.0
        self.mend()
        self.abandon()

    def abandon(self) -> None:
        """Writes no more, not even what is waiting."""
        self._is_closed = True
        self._let_go()

    def _let_go(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _length(self) -> int:
        with contextlib.suppress(OSError):
            return self._path.stat().st_size
        return 0

    def _is_intact(self, descriptor: int) -> bool:
        return run_folder.is_at(descriptor, self._path) and self._length() >= self._bytes

    def _flush(self) -> None:
        done = 0
        try:
            if self._descriptor is None:
                self._descriptor = run_folder.open_to_write(self._path, self._warn)
                self._bytes, self._line_is_open = 0, False
            for event in self._unwritten:
                self._append(self._descriptor, event)
                done += 1
        except OSError as error:
            if not self._error:
                self._warn(f"cannot write {self._path}: {error.strerror}. Events wait in memory")
            self._error = error.strerror or str(error)
            if done:  # The log has grown, so readers now pass over what the reserve holds.
                self._next_reserve = 0.0
        else:
            if self._error or done > 1:
                self._reserve.hold(Overflow())
            self._error = ""
        del self._unwritten[:done]

    def _append(self, descriptor: int, event: RawEvent) -> None:
        # What a power cut or another program has left may not end its line.
        if (length := os.fstat(descriptor).st_size) > self._bytes:
            self._bytes, self._line_is_open = length, True
        rest = b"\n" * self._line_is_open + json.dumps(event).encode() + b"\n"
        while len(rest) > 1:  # Without its newline it is still whole.
            written = os.write(descriptor, rest)
            self._bytes, rest = self._bytes + written, rest[written:]
            self._line_is_open = bool(rest)

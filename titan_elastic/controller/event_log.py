"""Writes the event log, and writes it again from memory if it is deleted or cut short."""

import contextlib
import json
import os
import time
from pathlib import Path

from titan_elastic.job import run_folder
from titan_elastic.job.event_file import FILE_NAME, as_logged, known_events, overflow_of, to_raw
from titan_elastic.job.events import Event
from titan_elastic.job.log_reserve import Overflow, Reserve
from titan_elastic.job.run_folder import Warn
from titan_elastic.report.skim import LATEST_STEPS, skim, thinned

# The latest events are remembered in full. Of older steps, only those that `status` needs are.
_REMEMBERED = 10_000
# Seconds between two writes to the reserve while the log cannot be written.
_RESERVE_INTERVAL = 1.0


class EventLog:
    """Appends events to `events.jsonl`, in the controller that holds the run folder's lock.

    Its methods do not raise. Events that the disk refuses wait in memory and in the reserve.
    """

    def __init__(self, run_dir: Path, warn: Warn) -> None:
        self._path, self._warn = run_dir / FILE_NAME, warn
        self._reserve = Reserve(run_dir, warn)
        self.events: list[Event] = []
        """The events of this launch and all earlier ones, without most of the older steps."""
        self._unwritten: list[Event] = []
        with contextlib.suppress(OSError, ValueError):
            self._unwritten += known_events(overflow_of(run_dir).events)
            self.events += skim(run_dir)
        self._thin_at = len(self.events) + 2 * _REMEMBERED
        self._descriptor: int | None = None
        # A file that is shorter than this has been truncated by someone else.
        self._expected_bytes = 0
        self._may_end_in_mid_line = False
        # Why the last write failed. It is empty if it worked.
        self._error = ""
        self._reserve_due_at = 0.0
        self._is_closed = False
        self.mend()

    def write(self, event: Event, age: float = 0.0) -> Event:
        """Logs what happened `age` seconds ago, and returns the event as the log holds it."""
        event = as_logged(event, time.time() - age)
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
        """Brings the file up to date, or else the reserve. Call it several times a second."""
        if self._is_closed:
            return
        if self._descriptor is not None and not self._is_intact(self._descriptor):
            self._start_over(self._descriptor)
        self._flush()
        self._reserve.allocate()
        if self._error and time.monotonic() >= self._reserve_due_at:
            self._reserve_due_at = time.monotonic() + _RESERVE_INTERVAL
            events = [to_raw(event) for event in thinned(self._unwritten, LATEST_STEPS)]
            self._reserve.store(Overflow(events, self._error, self._file_bytes()))

    def close(self) -> None:
        """Writes the events that are waiting, to the file or the reserve, and then no more."""
        self._reserve_due_at = 0.0
        self.mend()
        self.abandon()

    def abandon(self) -> None:
        """Writes no more, not even the events that are waiting."""
        self._is_closed = True
        self._close_file()

    def _start_over(self, descriptor: int) -> None:
        """Sets aside what is left of the file, and marks all remembered events as unwritten."""
        self._warn(f"{self._path} was deleted or changed, so it is written again from memory")
        with contextlib.suppress(OSError):
            if self._path.stat().st_size:
                run_folder.set_aside(self._path, self._warn)
            elif not run_folder.is_at(descriptor, self._path):
                self._path.unlink()  # A job that slipped into the folder may be about to write.
        self._close_file()
        self._unwritten, self._reserve_due_at = list(self.events), 0.0

    def _close_file(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _file_bytes(self) -> int:
        with contextlib.suppress(OSError):
            return self._path.stat().st_size
        return 0

    def _is_intact(self, descriptor: int) -> bool:
        is_in_place = run_folder.is_at(descriptor, self._path)
        return is_in_place and self._file_bytes() >= self._expected_bytes

    def _flush(self) -> None:
        written = 0
        try:
            if self._descriptor is None:
                self._descriptor = run_folder.open_to_write(self._path, self._warn)
                self._expected_bytes, self._may_end_in_mid_line = 0, False
            for event in self._unwritten:
                self._append(self._descriptor, event)
                written += 1
        except OSError as error:
            if not self._error:
                self._warn(f"cannot write {self._path}: {error.strerror}. Events wait in memory")
            self._error = error.strerror or str(error)
            if written:  # The log has grown, so readers now pass over what the reserve holds.
                self._reserve_due_at = 0.0
        else:
            if self._error or written > 1:  # The log has caught up, so the reserve is out of date.
                self._reserve.store(Overflow())
            self._error = ""
        del self._unwritten[:written]

    def _append(self, descriptor: int, event: Event) -> None:
        # Bytes that we did not write, as from a launch that lost power, may not end their line.
        if (length := os.fstat(descriptor).st_size) > self._expected_bytes:
            self._expected_bytes, self._may_end_in_mid_line = length, True
        rest = json.dumps(to_raw(event)).encode() + b"\n"
        if self._may_end_in_mid_line:
            rest = b"\n" + rest
        while len(rest) > 1:  # An event that lacks only its newline is whole, and is not repeated.
            count = os.write(descriptor, rest)
            self._expected_bytes += count
            rest = rest[count:]
            self._may_end_in_mid_line = bool(rest)

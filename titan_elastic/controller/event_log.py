"""Writes the event log, through a full disk and through the file's deletion."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from titan_elastic.job import event_file, run_folder
from titan_elastic.job.events import Event
from titan_elastic.job.log_reserve import Overflow, RawEvent, Reserve
from titan_elastic.job.run_folder import Warn

# Whenever this many more bytes wait for the disk, those that waited before them are skimmed.
_WAITING_BYTES = 8 << 20
# Seconds between two writes to the reserve while the log cannot be written.
_RESERVE_INTERVAL = 1.0
# The launch's latest event of each of these types tells a reader or a successor how it stands.
_STANDING = {
    *("job_started", "adopted", "layout", "resized", "waiting", "stopping", "job_ended"),
    *("restored", "step", "rewind", "checkpoint", "checkpoint_failed"),
}
# These do so for the host or the replica in that field.
_STANDING_FOR = {"host_joined": "host", "quarantined": "host", "replica_started": "replica"}


class EventLog:
    """Appends events to `events.jsonl`, in the controller that has the run folder.

    Its methods do not raise. Events that the disk refuses wait in memory and in the reserve.
    """

    def __init__(self, run_dir: Path, warn: Warn) -> None:
        self._path, self._warn = run_dir / event_file.FILE_NAME, warn
        self._reserve = Reserve(run_dir, warn)
        self.events: list[Event] = []
        """What the log held when it was opened, skimmed."""
        # The lines that the file has yet to take.
        self._waiting = bytearray()
        self._skim_at = 2 * _WAITING_BYTES
        # The events that a new file begins with, from old to new, by their type and subject.
        self._standing: dict[tuple[str, object], RawEvent] = {}
        with contextlib.suppress(OSError, ValueError):
            self._waiting += _lines(event_file.overflow_of(run_dir).events)
            self.events += event_file.read_events(run_dir, skimmed=True)
        for event in self.events:
            self._note_standing(event_file.to_raw(event))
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
        event = event_file.as_logged(event, time.time() - age)
        if not self._is_closed:
            self._waiting += _lines([event_file.to_raw(event)])
            self._flush()
        if len(self._waiting) > self._skim_at:
            end = self._waiting.index(b"\n", -_WAITING_BYTES) + 1
            self._waiting[:end] = _lines(event_file.skim(bytes(self._waiting[:end])))
            self._skim_at = len(self._waiting) + _WAITING_BYTES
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
            events = list(event_file.skim(bytes(self._waiting)))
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
        """Sets aside what is left of the file, so that the next write begins a new one."""
        self._warn(f"{self._path} was deleted or changed, so the log begins again from here")
        with contextlib.suppress(OSError):
            if self._path.stat().st_size:
                run_folder.set_aside(self._path, self._warn)
            elif not run_folder.is_at(descriptor, self._path):
                self._path.unlink()  # A job that slipped into the folder may be about to write.
        self._close_file()
        self._waiting[:0] = _lines(self._standing.values())
        self._standing, self._reserve_due_at = {}, 0.0

    def _note_standing(self, event: RawEvent) -> None:
        if event["type"] == "job_started":
            self._standing.clear()
        if event["type"] in ("host_lost", "host_released"):
            self._standing.pop(("host_joined", event["host"]), None)
        if (field := _STANDING_FOR.get(event["type"])) or event["type"] in _STANDING:
            key = event["type"], field and event[field]
            self._standing.pop(key, None)
            self._standing[key] = event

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
            while line := bytes(self._waiting[: self._waiting.find(b"\n") + 1]):
                self._append(self._descriptor, line)
                del self._waiting[: len(line)]
                self._note_standing(json.loads(line))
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

    def _append(self, descriptor: int, line: bytes) -> None:
        # Bytes that we did not write, as from a launch that lost power, may not end their line.
        if (length := os.fstat(descriptor).st_size) > self._expected_bytes:
            self._expected_bytes, self._may_end_in_mid_line = length, True
        rest = b"\n" + line if self._may_end_in_mid_line else line
        while len(rest) > 1:  # An event that lacks only its newline is whole, and is not repeated.
            count = os.write(descriptor, rest)
            self._expected_bytes += count
            rest = rest[count:]
            self._may_end_in_mid_line = bool(rest)


def _lines(events: Iterable[RawEvent]) -> bytes:
    return b"".join(json.dumps(event).encode() + b"\n" for event in events)

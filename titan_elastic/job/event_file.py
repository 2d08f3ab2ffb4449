"""The format of the event log, `events.jsonl` in the run folder: one JSON object a line.

An event goes to and from the text by way of a dict, the raw event. That lets the standard library's
`json` handle lone surrogates, which a path or a traceback may hold and msgspec's JSON refuses.
"""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from titan_elastic.job import run_folder
from titan_elastic.job.events import EVENT_TYPES, Event
from titan_elastic.job.log_reserve import Overflow, RawEvent, read_overflow

VERSION = 1
FILE_NAME = "events.jsonl"
# The year 5000. No date can be shown for a time far beyond.
_LATEST_TIME = 1e11


def as_logged(event: Event, time: float) -> Event:
    """Returns the event as the log holds it: with its time, and None for NaN and infinity."""
    event = msgspec.structs.replace(event, time=round(time, 4))
    not_finite = [
        name
        for name, value in msgspec.structs.asdict(event).items()
        if isinstance(value, float) and not math.isfinite(value)
    ]
    return msgspec.structs.replace(event, **dict.fromkeys(not_finite))


def to_raw(event: Event) -> RawEvent:
    """Returns the JSON object for an event from `as_logged` or from a log."""
    return {"v": VERSION, "time": event.time, **msgspec.to_builtins(event)}


def from_raw(raw: RawEvent) -> Event | None:
    """Returns the event, or None if its type is unknown or a field is missing or malformed.

    Unknown fields are left out.
    """
    try:
        return msgspec.convert(raw, EVENT_TYPES[raw["type"]])
    except (KeyError, ValueError):
        return None


def known_events(raw_events: Iterable[RawEvent]) -> Iterator[Event]:
    """Yields the events that `from_raw` can read, and passes over the others."""
    return filter(None, map(from_raw, raw_events))


def parse_line(line: bytes) -> Event | None:
    """Returns the event on a line of the log, or None if there is none that `from_raw` can read.

    Raises ValueError if the line is of a later format version.
    """
    raw = _parse_raw(line)
    return from_raw(raw) if raw else None


def read_events(run_dir: Path) -> Iterator[Event]:
    """Yields every event of a run that this release knows, including those in the reserve.

    Raises OSError if the log cannot be opened, and ValueError if it is of a later format version.
    """
    return known_events(read_raw_events(run_dir))


def read_raw_events(run_dir: Path) -> Iterator[RawEvent]:
    """Is like `read_events`, but yields plain dicts, whatever their types and fields."""
    with run_folder.open_to_read(run_dir / FILE_NAME) as lines:
        yield from filter(None, map(_parse_raw, lines))
        yield from read_overflow(run_dir, lines.tell()).events


def overflow_of(run_dir: Path) -> Overflow:
    """Returns the events that follow the log as it is now, because it could not take them."""
    path = run_dir / FILE_NAME
    return read_overflow(run_dir, path.stat().st_size if path.is_file() else 0)


def _parse_raw(line: bytes) -> RawEvent | None:
    """Returns the line's JSON object, or None if it is blank, was cut off or is no event."""
    try:
        raw: RawEvent = _decode_json(line)
        if (version := raw["v"]) <= VERSION:
            is_event = isinstance(raw["type"], str) and 0 <= raw["time"] < _LATEST_TIME
            return raw if is_event else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    raise ValueError(f"the event log has format version {version}; upgrade titan-elastic")


def _decode_json(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)  # It is several times faster.
    except ValueError:
        return json.loads(line)

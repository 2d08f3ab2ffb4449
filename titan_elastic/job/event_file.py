"""The format of the event log, `events.jsonl` in the run folder: one JSON object a line.

The standard library handles the JSON text, and msgspec only converts between dicts and events.
msgspec's own JSON refuses lone surrogates, which a path or a traceback may hold.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from titan_elastic.job import run_folder
from titan_elastic.job.events import Event
from titan_elastic.job.log_reserve import Overflow, read_overflow

VERSION = 1
FILE_NAME = "events.jsonl"
# The year 5000. No date can be shown for a time far beyond.
_LATEST_TIME = 1e11

RawEvent = dict[str, Any]
"""An event as the JSON object that the log holds."""


def to_raw(event: Event) -> RawEvent:
    """Returns the JSON object for an event. JSON has no NaN or infinity, so they become null."""
    fields = msgspec.to_builtins(event)
    raw = {"v": VERSION, "time": fields.pop("time"), **fields}
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in raw.items()
    }


def parse_event(line: bytes) -> RawEvent | None:
    """Returns the line's event, or None if it is blank, was cut off or is something else."""
    try:
        event: RawEvent = json.loads(line)
        version = event["v"] + 0
        if version <= VERSION:
            is_event = isinstance(event["type"], str) and 0 <= event["time"] < _LATEST_TIME
            return event if is_event else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    raise ValueError(f"the event log has format version {version}; upgrade titan-elastic")


def overflow_of(run_dir: Path) -> Overflow:
    """Returns the events that follow the log as it is now, because it could not take them."""
    path = run_dir / FILE_NAME
    return read_overflow(run_dir, path.stat().st_size if path.is_file() else 0)


def read_raw_events(run_dir: Path) -> Iterator[RawEvent]:
    """Yields every event of a run as a plain dict, whatever its type and fields."""
    with run_folder.open_to_read(run_dir / FILE_NAME) as lines:
        yield from filter(None, map(parse_event, lines))
        yield from read_overflow(run_dir, lines.tell()).events

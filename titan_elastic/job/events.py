"""Private. The event log, `events.jsonl` in the dump folder. docs/events.md has the format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from titan_elastic.job import run_folder
from titan_elastic.job.log_reserve import Overflow, read_overflow

VERSION = 1
FILE_NAME = "events.jsonl"
# The year 5000. No date can be shown for a time far beyond.
_LATEST_TIME = 1e11

Event = dict[str, Any]


def parse_event(line: bytes) -> Event | None:
    """Returns the line's event, or None if it is blank, was cut off or is something else."""
    try:
        event: Event = json.loads(line)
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


def read_events(run_dir: Path) -> Iterator[Event]:
    with run_folder.open_to_read(run_dir / FILE_NAME) as lines:
        yield from filter(None, map(parse_event, lines))
        yield from read_overflow(run_dir, lines.tell()).events

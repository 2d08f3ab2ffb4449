"""Private. The event log, `events.jsonl` in the dump folder. docs/events.md has the format."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

VERSION = 1
FILE_NAME = "events.jsonl"

Event = dict[str, Any]


class EventLog:
    def __init__(self, run_dir: Path) -> None:
        self._file = (run_dir / FILE_NAME).open("ab", buffering=0)
        # A power cut or a full disk may have left half a line.
        self._line_is_open = self._file.tell() > 0

    def write(self, type: str, **fields: Any) -> Event:
        """Returns the event. One that the disk has no room for is lost, and training goes on."""
        event = {"v": VERSION, "time": round(time.time(), 4), "type": type, **fields}
        # JSON has no word for NaN or infinity.
        strict = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in event.items()
        }
        line = b"\n" * self._line_is_open + json.dumps(strict).encode() + b"\n"
        try:
            self._line_is_open = self._file.write(line) != len(line)
        except OSError:
            self._line_is_open = True
        return strict


def parse_event(line: bytes) -> Event | None:
    """None for a line that is blank or was cut off."""
    try:
        event: Event = json.loads(line)
    except ValueError:
        return None
    if event["v"] > VERSION:
        raise ValueError(f"the event log has format version {event['v']}; upgrade titan-elastic")
    return event


def read_events(run_dir: Path) -> Iterator[Event]:
    with (run_dir / FILE_NAME).open("rb") as lines:
        yield from filter(None, map(parse_event, lines))

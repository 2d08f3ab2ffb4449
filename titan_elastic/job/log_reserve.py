"""Private. Room that is taken in advance, for the events that the log has no room for.

The file is only ever overwritten in place, which a full disk allows.
"""

import contextlib
import json
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from titan_elastic.job import run_folder
from titan_elastic.job.run_folder import Warn

_FILE_NAME = ".events.reserve"
_BYTES = 1 << 16
_READS = 3
_TEXT = 500


@dataclass
class Overflow:
    events: list[dict[str, Any]] = field(default_factory=list)
    # Why the log did not take them.
    error: str = ""
    # Once the log is longer than this, it has taken them after all.
    log_bytes: int = 0


class Reserve:
    def __init__(self, run_dir: Path, warn: Warn) -> None:
        self._path, self._warn = run_dir / _FILE_NAME, warn

    def make(self) -> None:
        """Takes the room, if that has not been done and the disk has it."""
        with contextlib.suppress(OSError):
            if not self._path.is_file() or self._path.stat().st_size < _BYTES:
                with open(run_folder.open_to_write(self._path, self._warn), "ab") as file:
                    file.write(os.urandom(max(0, _BYTES - file.tell())))  # Zeros may be compressed.

    def hold(self, overflow: Overflow) -> None:
        """Replaces what it holds. If that is too much, texts are cut, and then the middle."""

        def pack(events: list[dict[str, Any]]) -> bytes:
            # Compressed for the checksum too, since a reader may see half of a write.
            return zlib.compress(json.dumps(vars(overflow) | {"events": events}).encode())

        if len(packed := pack(events := overflow.events)) > _BYTES:
            events = [
                {key: value[:_TEXT] if type(value) is str else value for key, value in each.items()}
                for each in events
            ]
            while len(packed := pack(events)) > _BYTES and len(events) >= 4:
                events = events[: len(events) // 4] + events[len(events) // 2 :]
        with (
            contextlib.suppress(OSError),
            open(run_folder.open_to_write(self._path, self._warn, flags=0), "wb") as file,
        ):
            file.write(packed)


def read_overflow(run_dir: Path, log_bytes: int) -> Overflow:
    """Returns the events that follow a log of this length. Mostly there are none."""
    for _ in range(_READS):
        with (
            contextlib.suppress(OSError, zlib.error, ValueError, TypeError),
            run_folder.open_to_read(run_dir / _FILE_NAME) as file,
        ):
            overflow = Overflow(**json.loads(zlib.decompress(file.read(2 * _BYTES))))
            return overflow if log_bytes <= overflow.log_bytes else Overflow()
    return Overflow()

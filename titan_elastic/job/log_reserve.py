"""The reserve: a small file that holds the latest events while the log cannot be written.

Its disk space is taken in advance and it is only ever overwritten in place, which a full disk
allows. So `status` and `stop` can still see how the job stands.
"""

import contextlib
import json
import os
import zlib
from pathlib import Path
from typing import Any

import msgspec

from titan_elastic.job import run_folder
from titan_elastic.job.run_folder import Warn

_FILE_NAME = ".events.reserve"
_BYTES = 1 << 16
# A reader may see half of a write. The checksum then fails, and it reads again.
_READ_ATTEMPTS = 3
_SHORTENED_TEXT_CHARACTERS = 500

RawEvent = dict[str, Any]
"""An event as the JSON object that the log holds."""


class Overflow(msgspec.Struct, frozen=True):
    """What the reserve holds. The field names are its format on disk."""

    events: list[RawEvent] = msgspec.field(default_factory=list)
    """The events that the log did not take, from old to new."""
    error: str = ""
    """Why the log did not take them. It is empty while the log works."""
    log_bytes: int = 0
    """The log's length at the time. Once the log is longer, it has taken the events after all."""


class Reserve:
    """Writes the reserve, in the controller. Its methods do not raise."""

    def __init__(self, run_dir: Path, warn: Warn) -> None:
        self._path, self._warn = run_dir / _FILE_NAME, warn

    def allocate(self) -> None:
        """Takes the disk space, if that has not been done and the disk has it."""
        with contextlib.suppress(OSError):
            if not self._path.is_file() or self._path.stat().st_size < _BYTES:
                with open(run_folder.open_to_write(self._path, self._warn), "ab") as file:
                    file.write(os.urandom(max(0, _BYTES - file.tell())))  # Zeros may be compressed.

    def store(self, overflow: Overflow) -> None:
        """Replaces the reserve's content.

        If the events do not fit, their texts are shortened, and then middle events are left out.
        """

        def pack(events: list[RawEvent]) -> bytes:
            # zlib also adds the checksum by which a reader recognises half of a write.
            fields = msgspec.structs.asdict(overflow) | {"events": events}
            return zlib.compress(json.dumps(fields).encode())

        packed = pack(overflow.events)
        if len(packed) > _BYTES:
            events = [_shorten_texts(event) for event in overflow.events]
            while len(packed := pack(events)) > _BYTES and len(events) >= 4:
                events = events[: len(events) // 4] + events[len(events) // 2 :]
        with (
            contextlib.suppress(OSError),
            open(run_folder.open_to_write(self._path, self._warn, flags=0), "wb") as file,
        ):
            file.write(packed)


def read_overflow(run_dir: Path, log_bytes: int) -> Overflow:
    """Returns the events that follow a log of this length. Usually there are none."""
    for _ in range(_READ_ATTEMPTS):
        with (
            contextlib.suppress(OSError, zlib.error, ValueError),
            run_folder.open_to_read(run_dir / _FILE_NAME) as file,
        ):
            overflow = msgspec.convert(json.loads(zlib.decompress(file.read(2 * _BYTES))), Overflow)
            return overflow if log_bytes <= overflow.log_bytes else Overflow()
    return Overflow()


def _shorten_texts(event: RawEvent) -> RawEvent:
    return {
        key: value[:_SHORTENED_TEXT_CHARACTERS] if isinstance(value, str) else value
        for key, value in event.items()
    }

"""Keeps a cluster job's `TermRecord` in the run folder, as the name of one empty file.

A rename replaces the record. Only the first of two that start from the same name works, also on
NFS, and it needs no room on a full disk.
"""

import contextlib
import os
import re
from pathlib import Path

from titan_elastic.protocol.messages import TermRecord

_NAME = re.compile(r"([0-9]+)-([0-9]+)-([\w-]*)")


class TermRecordFile:
    """The record of one launch. Its methods raise OSError if the folder cannot be used."""

    def __init__(self, folder: Path, launch_id: str) -> None:
        self._folder = folder / f"term-{launch_id}"

    def read(self) -> TermRecord | None:
        """Returns the record, or None if there is none."""
        try:
            matches = filter(None, map(_NAME.fullmatch, os.listdir(self._folder)))
        except FileNotFoundError:
            return None
        return max((TermRecord(int(m[1]), int(m[2]), m[3]) for m in matches), default=None)

    def create(self, record: TermRecord) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path(record).touch()

    def replace(self, old: TermRecord, new: TermRecord) -> TermRecord:
        """Replaces the record if it still is `old`, and returns the one that is there then."""
        with contextlib.suppress(FileNotFoundError):
            self._path(old).rename(self._path(new))
        # A listing can miss a file that is being renamed, so it takes two to show that it is gone.
        record = self.read() or self.read()
        if record is None or record < old:  # Somebody has deleted it, or put an older copy back.
            self.create(new)
            return self.read() or new
        return record

    def _path(self, record: TermRecord) -> Path:
        return self._folder / f"{record.term}-{record.epoch}-{record.group_name}"

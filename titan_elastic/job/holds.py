"""Keeps checkpoints from being deleted while something reads them.

A hold is an empty file in the run folder, whose name has the step and when the hold lapses. Its
owner renews it, so one that is killed leaves no checkpoint held for long.
"""

import contextlib
import re
import threading
import time
import uuid
from pathlib import Path
from typing import Self

from titan_elastic.job import run_folder

_FOLDER = "holds"
_NAME = re.compile(r"([0-9]+)-([0-9]+)-(\w+)")
# Far more than the hosts' clocks should differ by.
_SECONDS = 600
_RENEWAL_INTERVAL = 60
# The owner of the hold that a writer leaves, until the controller has heard of the checkpoint.
_WRITER = "writer"


def held_steps(run_dir: Path) -> set[int]:
    """Raises OSError."""
    steps = set()
    for match in filter(None, map(_NAME.fullmatch, run_folder.names_in(run_dir / _FOLDER))):
        if int(match[2]) > time.time():
            steps.add(int(match[1]))
        else:
            (run_dir / _FOLDER / match[0]).unlink(missing_ok=True)
    return steps


def hold_for_the_controller(run_dir: Path, step: int) -> None:
    _write(run_dir, step, _WRITER)


def _write(run_dir: Path, step: int, owner: str) -> str:
    """Returns the file's name. A run folder that cannot be written must not stop its reader."""
    name = f"{step}-{int(time.time()) + _SECONDS}-{owner}"
    with contextlib.suppress(OSError):
        (run_dir / _FOLDER).mkdir(exist_ok=True)
        (run_dir / _FOLDER / name).touch()
    return name


class Hold:
    """Holds a step until `release`. Nothing here raises, and only the `with` statement blocks."""

    def __init__(self, run_dir: Path, step: int, relieves_writer: bool = False) -> None:
        self._run_dir, self._step, self._relieves_writer = run_dir, step, relieves_writer
        self._is_held, self._is_released = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="hold", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        self._is_held.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        self._thread.join()

    def release(self) -> None:
        self._is_released.set()

    def _keep(self) -> None:
        """A new file comes before the last goes, since a listing may miss a renamed one."""
        owner = uuid.uuid4().hex[:8]
        while not self._is_released.is_set():
            name = _write(self._run_dir, self._step, owner)
            self._is_held.set()
            self._remove({owner}, but=name)
            self._is_released.wait(_RENEWAL_INTERVAL)
        self._is_held.set()
        self._remove({owner, _WRITER} if self._relieves_writer else {owner})

    def _remove(self, owners: set[str], but: str = "") -> None:
        folder = self._run_dir / _FOLDER
        with contextlib.suppress(OSError):
            for match in filter(None, map(_NAME.fullmatch, run_folder.names_in(folder))):
                if int(match[1]) == self._step and match[3] in owners and match[0] != but:
                    (folder / match[0]).unlink(missing_ok=True)

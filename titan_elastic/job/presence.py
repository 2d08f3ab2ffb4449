"""Shows that a controller is alive, through an empty file that it keeps renaming.

A mount may cache a file's time and content, share no locks, or keep those of a dead host. But it
must list the names that other hosts have made, and a rename needs no room on the disk.
"""

import contextlib
import os
import re
import time
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import NamedTuple

from titan_elastic.compat.linux import process_state
from titan_elastic.job import run_folder
from titan_elastic.job.run_folder import Warn
from titan_elastic.protocol.digest import digest

_NAME = re.compile(r"alive-([0-9]+)-([0-9]+)-(\w+)-([0-9]+)-([0-9]+)-([0-9]+)")
_LOOK_INTERVAL = 0.1
# A sign whose time is this recent counts without watching it. On a cluster that includes the
# seconds in which one controller follows another.
_RECENT_SECONDS, _RECENT_ON_A_CLUSTER = 10.0, 20.0
# An older one is watched for this long, since the hosts' clocks may differ.
_WATCH_SECONDS = 2.5
# A cache that expires shows one renewal, and not several.
_SEEING_SECONDS, _RENEWALS_TO_SEE = 15.0, 3


class Sign(NamedTuple):
    """What such a file's name says."""

    # On a cluster the controller's epoch, and otherwise zero.
    epoch: int
    # When the controller began, in Unix microseconds.
    began: int
    # With these three, a process on the same machine can ask the kernel about the controller.
    machine: str
    pid: int
    start_ticks: int
    # The last renewal, in Unix microseconds.
    renewed: int

    @property
    def name(self) -> str:
        return "-".join(map(str, ("alive", *self)))

    @property
    def owner(self) -> tuple[int, int, str, int, int]:
        """What stays the same from one renewal to the next."""
        return self[:-1]

    @property
    def is_recent(self) -> bool:
        limit = _RECENT_ON_A_CLUSTER if self.epoch else _RECENT_SECONDS
        return abs(time.time() - self.renewed / 1e6) < limit

    def is_running(self) -> bool | None:
        """Returns whether its process is there, even if frozen, or None on another machine."""
        if self.machine != _machine():
            return None
        if not (state := process_state(self.pid)):
            return None if _exists(self.pid) else False  # /proc may hide other users' processes.
        return state.started_at == self.start_ticks and not state.has_exited


class Liveness(Enum):
    ALIVE = auto()
    # Its process is there, but does not run.
    SILENT = auto()
    GONE = auto()


class Presence:
    """This process's sign."""

    def __init__(self, folder: Path, warn: Warn, epoch: int = 0) -> None:
        self._folder, self._warn = folder, warn
        state = process_state(os.getpid())
        assert state
        self.sign = Sign(
            epoch, time.time_ns() // 1000, _machine(), os.getpid(), state.started_at, 0
        )

    def renew(self) -> None:
        """Makes the file if it is not there. Raises OSError."""
        new = self.sign._replace(renewed=max(time.time_ns() // 1000, self.sign.renewed + 1))
        try:
            (self._folder / self.sign.name).rename(self._folder / new.name)
        except OSError:
            run_folder.make_folder(self._folder, self._warn)
            (self._folder / new.name).touch()
            self.close()
        self.sign = new

    def close(self) -> None:
        remove(self._folder, [self.sign])


def folder_of(run_dir: Path) -> Path:
    return run_dir / ".controller"


def read(folder: Path) -> list[Sign]:
    """Returns the signs in order. Raises OSError if the folder is there and cannot be listed."""
    # A listing can miss a file that is being renamed, so it takes two to show that there is none.
    return _list(folder) or _list(folder)


def remove(folder: Path, signs: list[Sign]) -> None:
    for sign in signs:
        with contextlib.suppress(OSError):
            (folder / sign.name).unlink()


def is_renewed(folder: Path, seconds: float, times: int = 1) -> bool:
    """Returns whether a new name shows up that often within that time. Raises OSError."""
    deadline, seen = time.monotonic() + seconds, set(read(folder))
    while times and time.monotonic() < deadline:
        time.sleep(_LOOK_INTERVAL)
        if new := set(read(folder)) - seen:
            seen, times = seen | new, times - 1
    return not times


def is_any_alive(folder: Path, signs: list[Sign], seconds: float) -> bool:
    """Asks the kernel, or else watches for that long. Raises OSError."""
    found = [sign.is_running() for sign in signs]
    # A job on a cluster outlives its controller's process.
    is_in_doubt = None in found or any(sign.epoch and sign.is_recent for sign in signs)
    return any(found) or (is_in_doubt and is_renewed(folder, seconds))


def is_seen_at_once(folder: Path) -> bool:
    """Returns whether this host sees the renewals of a sign that another makes several a second."""
    with contextlib.suppress(OSError):
        return is_renewed(folder, _SEEING_SECONDS, _RENEWALS_TO_SEE)
    return False


def liveness(run_dir: Path) -> Liveness:
    """Returns how the folder's controller stands. It relies on clocks, so it is for display."""
    folder = folder_of(run_dir)
    with contextlib.suppress(OSError):
        found = {sign: sign.is_running() for sign in read(folder)}
        if any(
            sign.is_recent and (sign.epoch or runs is not False) for sign, runs in found.items()
        ):
            return Liveness.ALIVE
        if None in found.values() and is_renewed(folder, _WATCH_SECONDS):
            return Liveness.ALIVE
        if any(found.values()):
            return Liveness.SILENT
    return Liveness.GONE


def _list(folder: Path) -> list[Sign]:
    # `Presence` sets aside what is in the folder's place.
    is_obstacle = os.path.lexists(folder) and not folder.is_dir()
    names = [] if is_obstacle else run_folder.names_in(folder)
    matches = filter(None, map(_NAME.fullmatch, names))
    return sorted(Sign(int(m[1]), int(m[2]), m[3], *map(int, m.groups()[3:])) for m in matches)


@cache
def _machine() -> str:
    """Returns a name for the processes whose ids and start times mean the same as this one's."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest(boot, os.readlink("/proc/self/ns/pid"))


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True

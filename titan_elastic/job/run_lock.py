"""Keeps a second job out of the run folder of a job on one machine. A cluster's has its epochs."""

import contextlib
import time
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.job import presence, run_folder
from titan_elastic.job.presence import Liveness, Presence, Sign
from titan_elastic.job.run_folder import Warn

_RENEWAL_INTERVAL = 1.0
# A controller on another machine gets this long to show that it is alive.
_WATCH_SECONDS = 8.0


class Lock:
    """A `Presence` before which no other has begun. It ends with `close` or the process."""

    def __init__(self, run_dir: Path, warn: Warn) -> None:
        """Raises OSError."""
        self._folder = presence.folder_of(run_dir)
        # The first sign that was seen of each other controller.
        self._others: dict[object, Sign] = {}
        self._presence = Presence(self._folder, warn)
        self._presence.renew()
        self._renewed_at = time.monotonic()

    def keep(self) -> bool:
        """Renews the sign. Returns False if an older job or one on a cluster has the folder.

        Call it often. A newer job that has started while the sign was deleted, or while this
        controller was frozen on another machine, learns from its own next call that it must go.
        """
        own = self._presence.sign
        with contextlib.suppress(OSError):  # The next call tries again.
            signs = presence.read(self._folder)
            if any(self._lives(each) for each in signs if each.epoch or each.owner < own.owner):
                return False
            if own not in signs or time.monotonic() > self._renewed_at + _RENEWAL_INTERVAL:
                self._presence.renew()
                self._renewed_at = time.monotonic()
        return True

    def close(self) -> None:
        self._presence.close()

    def _lives(self, sign: Sign) -> bool:
        """A sign may also be a copy, as from a backup."""
        if (is_running := sign.is_running()) is not None:
            return is_running
        return self._others.setdefault(sign.owner, sign) != sign or sign.is_recent


def claim(run_dir: Path, warn: Warn) -> Lock:
    """Takes the lock for a controller, making the run folder if need be.

    Raises `ConfigError` if a job is running there or the folder cannot be used.
    """
    try:
        run_folder.check(run_dir)
        clear(run_dir, presence.read(presence.folder_of(run_dir)))
        lock = Lock(run_dir, warn)
    except OSError as error:
        raise ConfigError(cannot_write(run_dir, error)) from None
    if not lock.keep():
        lock.close()
        raise ConfigError(in_use(run_dir))
    return lock


def clear(run_dir: Path, signs: list[Sign]) -> None:
    """Removes those signs, or raises ConfigError if one is of a job that lives."""
    folder = presence.folder_of(run_dir)
    if presence.is_any_alive(folder, signs, _WATCH_SECONDS):
        raise ConfigError(in_use(run_dir))
    presence.remove(folder, signs)


def in_use(run_dir: Path) -> str:
    """Returns the error message for a run folder in which another job is running."""
    return f"job.dump_folder: a job is running in {run_dir}. Stop it, or pick another folder"


def cannot_write(run_dir: Path, error: OSError) -> str:
    return f"job.dump_folder: cannot write to {run_dir}: {error.strerror}"


def is_held(run_dir: Path) -> bool:
    """Returns whether any kind of job seems to have a controller in the folder."""
    return presence.liveness(run_dir) is not Liveness.GONE

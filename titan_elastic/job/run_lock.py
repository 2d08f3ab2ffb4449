"""Private. The locks that a job holds on its dump folder for as long as it lives."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.job import run_folder
from titan_elastic.job.run_folder import Warn

_FILE_NAME = ".controller.lock"
_TRIES = 5


class Lock:
    """A `flock` that outlives its file. It lasts until it is closed or this process dies."""

    def __init__(self, path: Path, warn: Warn) -> None:
        self._path, self._warn = path, warn
        self._descriptor: int | None = None
        self._since = time.time()

    def take(self) -> bool:
        """Returns False if another process holds it."""
        descriptor = run_folder.open_to_write(self._path, self._warn)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        except OSError as error:
            self._warn(f"cannot lock {self._path}: {error.strerror}. Launch no second job there")
        self.close()
        self._descriptor = descriptor
        with contextlib.suppress(OSError):  # As the file's time, which a full disk has room for.
            os.utime(descriptor, (self._since, self._since))
        return True

    def keep(self) -> bool:
        """Makes the lock again if its file has gone. Returns False if an older job has it now.

        A newer job that has slipped in loses it, and learns that from its own next call.
        """
        if self._descriptor is not None and run_folder.is_at(self._descriptor, self._path):
            return True
        with contextlib.suppress(OSError):  # The next call tries again.
            run_folder.make_folder(self._path.parent, self._warn)
            if not self.take() and _is_locked(self._path):
                if self._path.stat().st_mtime < self._since:
                    return False
                self._path.unlink()
                self.take()
        return True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def claim(run_dir: Path, warn: Warn) -> Lock:
    lock = Lock(run_dir / _FILE_NAME, warn)
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        for _ in range(_TRIES):
            if lock.take():
                return lock
            time.sleep(0.05)  # `is_held` takes it for an instant.
    except OSError as error:
        raise ConfigError(f"job.dump_folder: cannot write to {run_dir}: {error.strerror}") from None
    raise ConfigError(in_use(run_dir))


def in_use(run_dir: Path) -> str:
    return f"job.dump_folder: a job is running in {run_dir}. Stop it, or pick another folder"


def is_held(run_dir: Path) -> bool:
    return _is_locked(run_dir / _FILE_NAME)


def _is_locked(path: Path) -> bool:
    try:
        with run_folder.open_to_read(path) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

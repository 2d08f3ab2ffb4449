"""Private. The lock that a controller holds on its dump folder for as long as it lives."""

import fcntl
import time
from pathlib import Path
from typing import IO

from titan_elastic.config import ConfigError

_FILE_NAME = ".controller.lock"
_TRIES = 5


def claim(run_dir: Path) -> IO[str]:
    """The lock lasts until the file is closed or this process dies."""
    try:
        (run_dir / "logs").mkdir(parents=True, exist_ok=True)
        lock = (run_dir / _FILE_NAME).open("a")
    except OSError as error:
        raise ConfigError(f"job.dump_folder: cannot write to {run_dir}: {error.strerror}") from None
    for _ in range(_TRIES):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            time.sleep(0.05)  # `is_held` takes it for an instant.
    lock.close()
    raise ConfigError(
        f"job.dump_folder: a job is running in {run_dir}. Stop it, or pick another folder"
    )


def is_held(run_dir: Path) -> bool:
    try:
        with (run_dir / _FILE_NAME).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

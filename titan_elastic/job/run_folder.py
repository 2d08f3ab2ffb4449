"""Opens files in the run folder, even if something else, such as a FIFO, has taken their names."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from titan_elastic.compat.linux import refresh_attributes
from titan_elastic.config import ConfigError

SKIPPED_FOLDER = "skipped"
SPIKES_FOLDER = "spikes"
DATA_FILES_FOLDER = "data_files"
Warn = Callable[[str], None]
"""A function that shows the user a warning."""


def check(run_dir: Path) -> None:
    """Makes the run folder, and raises ConfigError if it cannot do all that a job relies on.

    Raises OSError if it cannot be written at all.
    """
    run_dir.mkdir(parents=True, exist_ok=True)
    scratch = run_dir / f".check-{uuid.uuid4().hex}"
    first, second, ability = scratch / "first", scratch / "second", ""
    try:
        first.mkdir(parents=True)
        (first / "old").touch(exist_ok=False)
        ability = "append to a file"
        for _ in range(2):
            with (first / "old").open("ab") as file:
                file.write(b"\n")
        ability = "rename a file"
        (first / "old").rename(first / "new")
        ability = "rename a folder"
        first.rename(second)
        ability = "list a new name at once"
        if names_in(second) != ["new"]:
            raise OSError(0, "the listing is out of date")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # A job can run on a full disk.
            return
        if not ability or is_passing(error):
            raise
        raise ConfigError(
            f"job.dump_folder: the file system of {run_dir} cannot {ability}: {error.strerror}. "
            "Pick a folder on another"
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def unseen(run_dir: Path) -> str:
    """Returns why a host that does not see the controller's files cannot be used."""
    return (
        f"it does not see new names in {run_dir} within seconds. job.dump_folder must be shared at "
        "that path, and the mount must not cache listings"
    )


def is_passing(error: OSError) -> bool:
    """Returns whether a network file system gives this error for an outage."""
    return error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN)


def names_in(folder: Path) -> list[str]:
    """Returns none if there is no such folder. Raises OSError.

    Look here for a file that another host is to make. A mount remembers a name that it has missed.
    """
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def set_aside(path: Path, warn: Warn) -> None:
    """Renames what is in the way. It may be somebody's work, so it is never deleted."""
    aside = path.with_name(f"{path.name}.aside-{uuid.uuid4().hex[:6]}")
    path.rename(aside)
    warn(f"{path} was in the way, and is now {aside.name}")


def make_folder(path: Path, warn: Warn, mode: int = 0o777) -> None:
    """Makes a folder if there is none, setting aside what is in the way. Raises OSError."""
    if path.is_dir():
        return
    try:
        # If it is a link whose target has been deleted, this makes the target again.
        Path(os.path.realpath(path)).mkdir(mode, parents=True, exist_ok=True)
    except OSError:
        if not os.path.lexists(path):
            raise
        set_aside(path, warn)
        path.mkdir(mode, exist_ok=True)


def open_to_write(path: Path, warn: Warn, flags: int = os.O_APPEND) -> int:
    """Returns the descriptor of a regular file, which is made if need be. Raises OSError.

    Anything else of that name is set aside.
    """
    if os.path.lexists(path) and not path.is_file():
        set_aside(path, warn)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | flags, 0o666)


def open_to_read(path: Path) -> BinaryIO:
    """Opens a regular file, or raises OSError. A plain `open` of a FIFO would block for ever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "Not a regular file", str(path))
    refresh_attributes(descriptor)
    return open(descriptor, "rb")


def is_at(descriptor: int, path: Path) -> bool:
    """Returns whether `path` still names this open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def is_full(folder: Path) -> bool:
    """Returns whether the folder's disk is known to have no space left for this user."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    return bool(disk.f_blocks and not disk.f_bavail)


def rows_name(step: int, slot: int, unit: int, rank: int | str) -> str:
    """Returns the name of the file that keeps one rank's part of a unit."""
    return f"step{step}_slot{slot}_unit{unit}_rank{rank}.pt"


def spike_folder(step: int, lineage: str) -> str:
    """Returns where in the run folder a spike's rows are. After a rollback a step has others."""
    return f"{SPIKES_FOLDER}/step{step}-{lineage[:8]}"

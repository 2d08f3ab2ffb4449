"""The few file operations on checkpoints that differ between a disk and an object store."""

import contextlib
import errno
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from titan_elastic.config import ConfigError
from titan_elastic.job.object_store.path import StorePath

Place = Path | StorePath
"""A checkpoint folder, a checkpoint, or a file of one."""

_LOCAL = "file://"


def is_url(text: str | None) -> bool:
    return "://" in (text or "")


def in_store(text: str | None) -> bool:
    return is_url(text) and not str(text).startswith(_LOCAL)


def at(text: str, base: str = "") -> Place:
    """Returns the checkpoint folder that a URL names, or a path that may be relative to `base`."""
    if not in_store(text):
        return Path(base, text.removeprefix(_LOCAL))
    try:
        url = urlsplit(text)
    except ValueError as error:
        raise ConfigError(f"a checkpoint's URL cannot be read: {error}") from None
    if url.password or url.query:  # The URL goes into logs and events.
        raise ConfigError(
            f"a checkpoint's {url.scheme}:// URL cannot have a password or a query. Give those to "
            "fsspec in the environment"
        )
    if "::" in text or not url.netloc:
        raise ConfigError(f"{text} must be one protocol with a bucket, as in s3://bucket/folder")
    return StorePath(url.scheme + text[len(url.scheme) :].rstrip("/"))


def checkpoint_at(text: str) -> Place:
    """Returns the one checkpoint that a path or a URL names."""
    place = at(text)
    if isinstance(place, Path):
        return place
    folder, _, name = place.root.rpartition("/")
    if not is_url(folder):
        raise ConfigError(f"{text} is a whole bucket. Name a step-N in it")
    return StorePath(folder, name)


def absolute(place: Place) -> str:
    return os.path.abspath(place) if isinstance(place, Path) else str(place)


def files_of(checkpoint: Place) -> str:
    """Returns the path or the URL under which any program finds the checkpoint's files."""
    if isinstance(checkpoint, Path):
        return os.path.abspath(checkpoint)
    return f"{checkpoint.root}/{checkpoint.location}"


def is_taken(place: Place) -> bool:
    """Returns whether anything has that name, even a broken link."""
    return os.path.lexists(place) if isinstance(place, Path) else place.exists()


def rename(checkpoint: Place, target: Place) -> None:
    if isinstance(checkpoint, Path) != isinstance(target, Path):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), str(checkpoint))
    checkpoint.rename(cast(Any, target))


def inside(folder: Place) -> list[Place]:
    return list(folder.iterdir())


def remove(workspace: Place) -> None:
    """Deletes what it can of a workspace."""
    if isinstance(workspace, Path):
        shutil.rmtree(workspace, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            workspace.remove()


def write(file: Place, data: bytes) -> None:
    """Makes or replaces a file of a checkpoint at once, and so that it survives a power cut."""
    if isinstance(file, StorePath):
        file.write_bytes(data)
        return
    draft = file.with_name(f".{file.name}-{uuid.uuid4().hex}")
    draft.write_bytes(data)
    flush(draft)
    draft.replace(file)
    flush(file.parent)


def flush(place: Place) -> None:
    """Makes a file's contents, or the names in a folder, survive a power cut."""
    if isinstance(place, Path):
        descriptor = os.open(place, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

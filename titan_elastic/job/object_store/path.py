"""The part of `pathlib.Path` that checkpoints need, for an fsspec URL."""

import contextlib
import errno
import io
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from titan_elastic.job.object_store.client import Client, client_for
from titan_elastic.job.object_store.names import Names, files_in, publish_metadata

_LISTINGS_AT_ONCE = 16


class Stat(NamedTuple):
    st_size: int
    # Tells this file from an earlier one of the same name.
    st_ino: str
    st_mtime_ns: int = 0


@dataclass(frozen=True)
class StorePath:
    """A checkpoint folder, a name in it, or a file of a checkpoint.

    A checkpoint's files are listed once for each object of this class, and it stays with those
    files if they are renamed. Everything about names is looked up anew each time.
    """

    # The URL of the checkpoint folder.
    root: str
    # The path below that. It is empty for the folder itself.
    below: str = ""
    # Where the files of this name are, if that is known already.
    known_location: str | None = field(default=None, compare=False)
    # For a file, its checkpoint.
    holder: "StorePath | None" = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.root}/{self.below}".rstrip("/")

    def __truediv__(self, name: str) -> "StorePath":
        if not self.below:
            return StorePath(self.root, name)
        return StorePath(self.root, f"{self.below}/{name}", holder=self)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "StorePath":
        """The folder itself has no parent to speak of."""
        return StorePath(self.root, self.below.rpartition("/")[0])

    def with_name(self, name: str) -> "StorePath":
        return self.parent / name

    @property
    def client(self) -> Client:
        return client_for(self.root)

    @cached_property
    def location(self) -> str:
        """The key of a file, or the prefix of a checkpoint's files."""
        if self.holder:
            return f"{self.holder.location}/{self.name}"
        location = self.known_location
        if location is None:
            # An initial checkpoint may be all that the job may see.
            with contextlib.suppress(PermissionError):
                location = Names(self.client).locations.get(self.below)
        return (
            location if location and location != self.below else files_in(self.client, self.below)
        )

    @property
    def is_marked(self) -> bool:
        """Whether it got its name through a marker."""
        return "/" in (self.known_location or "")

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return self.client.listing(self.location).files

    def exists(self) -> bool:
        if self.holder:
            return self.name in self.holder._sizes
        named = Names(self.client).at_or_below(self.below).items()
        return any(not StorePath(self.root, *each)._is_left_over() for each in named)

    def is_file(self) -> bool:
        return self.holder is not None and self.exists()

    def is_dir(self) -> bool:
        return not (self.holder or (self.below and not self._sizes))

    def stat(self) -> Stat:
        if not (self.holder and self.exists()):
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return Stat(self.holder._sizes[self.name], self.location)

    def iterdir(self) -> Iterator["StorePath"]:
        inside = f"{self.below}/".lstrip("/")
        named = Names(self.client).locations if self.is_marked or not self.below else {}
        paths = (each.removeprefix(inside) for each in named if each.startswith(inside))
        names = {path.partition("/")[0] for path in paths}
        found = [StorePath(self.root, inside + name, named.get(inside + name)) for name in names]
        with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as threads:
            are_left_over = list(threads.map(StorePath._is_left_over, found))
        yield from (each for each, is_so in zip(found, are_left_over, strict=True) if not is_so)
        if self.below:
            yield from (self / name for name in self._sizes)

    def _is_left_over(self) -> bool:
        """Some stores go on listing a prefix whose last object has been deleted."""
        return self.known_location == self.below and not self._sizes

    def glob(self, pattern: str) -> Iterator["StorePath"]:
        return (each for each in self.iterdir() if fnmatchcase(each.name, pattern))

    def read_bytes(self) -> bytes:
        return self.client.get(self.location)

    def write_bytes(self, data: bytes) -> None:
        self.client.put(self.location, data)

    def open(self, mode: str) -> io.BufferedReader:
        assert mode == "rb"
        return self.client.open_to_read(self.location, self.stat().st_size)

    def touch(self) -> None:
        """Makes a hidden name that has no files."""
        Names(self.client).begin(self.below, self.known_location or f"step-0/{uuid.uuid4().hex}")

    def rename(self, target: "StorePath") -> None:
        assert target.root == self.root
        Names(self.client).rename(self.below, self.known_location, target.below)

    def publish_metadata(self) -> None:
        """Makes up for it if plain TorchTitan was not pointed at a published checkpoint."""
        if self.location != self.below:
            publish_metadata(self.client, self.location)

    def remove(self) -> None:
        """Deletes a hidden name with all that is in it."""
        Names(self.client).remove(self.below, self.known_location)

"""Gives names to the checkpoints in an object store, which cannot rename anything.

A checkpoint's files are written once, to a location `step-N/ID/` that no other save uses. What it
is called stands in the key of a marker, an empty object:

    step-20/a1_3/__0_0.distcp
    .names/step-20.a1_3.7.abandoned-20      the location, a serial number and the name

Of one location's markers, the highest number counts. So to write a marker is an atomic rename, and
one listing shows all names. `step-N/.metadata` points plain TorchTitan at the files, for as long as
they are called `step-N`. A `step-N` that plain TorchTitan has written has no marker.
"""

import contextlib
import errno
import re
import uuid
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import quote, unquote

from titan_elastic.job.object_store.client import Client

METADATA = ".metadata"
# In a checkpoint, the text for `step-N/.metadata`.
OUTER_METADATA = ".outer_metadata"
_MARKERS = ".names"
_MARKER = re.compile(r"(step-[0-9]+)\.(\w+)\.([0-9]+)\.(.+)")
# The number of a marker that no rename can follow, since the files are being deleted.
_LAST = 10**18


class _Marker(NamedTuple):
    number: int
    location: str
    name: str

    @property
    def key(self) -> str:
        location = self.location.replace("/", ".")
        return f"{_MARKERS}/{location}.{self.number}.{quote(self.name, safe='')}"


def _prefix(location: str) -> str:
    return location.partition("/")[0]


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def publish_metadata(client: Client, location: str) -> None:
    client.copy(f"{location}/{OUTER_METADATA}", f"{_prefix(location)}/{METADATA}")


def files_in(client: Client, prefix: str) -> str:
    """Returns where the files of an unmarked prefix are. It may be a copy of a marked one."""
    files, inner = client.listing(prefix)
    if files.keys() == {METADATA}:
        with client.open_to_read(f"{prefix}/{METADATA}", files[METADATA]) as file:
            metadata = file.read()
        for name in sorted(inner):
            if f"{name}/__".encode() in metadata:
                return f"{prefix}/{name}"
    return prefix


class Names:
    """The names as they were when this was made. Make another after each change.

    A name has a slash if its checkpoint is inside another, or inside a workspace.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._markers: dict[str, list[_Marker]] = defaultdict(list)
        for match in filter(None, map(_MARKER.fullmatch, client.listing(_MARKERS).files)):
            marker = _Marker(int(match[3]), f"{match[1]}/{match[2]}", unquote(match[4]))
            self._markers[marker.location].append(marker)
        prefixes = client.listing("").prefixes - {_MARKERS}
        latest = sorted(map(max, self._markers.values()), reverse=True)
        self._number = 1 + max((each.number for each in latest if each.number < _LAST), default=0)
        # Their prefix was deleted by hand, or by plain TorchTitan.
        self._stale = {
            each.location
            for each in latest
            if not (_prefix(each.location) in prefixes or _is_hidden(each.name))
        }
        self.locations: dict[str, str] = {}
        """By name. One without a slash has no marker."""
        for _, location, name in latest:
            if location in self._stale:
                continue
            if name in self.locations:  # Two replicas have taken it at once.
                kind = name.replace("step", "fenced") if name == _prefix(location) else name
                name = f"{kind}-{location.partition('/')[2]}"
            self.locations[name] = location
        ours = set(map(_prefix, self._markers))
        for prefix in prefixes - self.locations.keys():
            if prefix not in ours or self._has_loose_files(prefix):
                self.locations[prefix] = prefix

    def at_or_below(self, name: str) -> dict[str, str]:
        return {
            each: location
            for each, location in self.locations.items()
            if each == name or each.startswith(f"{name}/")
        }

    def begin(self, name: str, location: str) -> None:
        """Names a location before its files are written, so that a clean-up can find them."""
        for stale in self._stale:  # These files could make such a name count again.
            self._drop_markers(stale)
        self._client.put(_Marker(self._number, location, name).key)

    def rename(self, name: str, location: str | None, new_name: str) -> None:
        """Raises FileNotFoundError unless `name` still stands for `location`, if that is given."""
        found = self.locations.get(name)
        if found is None or location not in (None, found):
            raise FileNotFoundError(
                errno.ENOENT, "No such checkpoint", f"{self._client.url}/{name}"
            )
        for each, at in sorted(self.at_or_below(name).items()):
            self._move(at, each, new_name + each.removeprefix(name))

    def remove(self, name: str, location: str | None) -> None:
        """Deletes all at or below a hidden name, and `location` if that has lost its name."""
        doomed = {at: each for each, at in self.at_or_below(name).items() if at != each}
        if location and location not in self.locations.values():
            doomed[location] = name
        for at, each in doomed.items():
            self._markers[at].append(marker := _Marker(_LAST, at, each))
            self._client.put(marker.key)
            self._client.abort_uploads(at)
            self._client.remove_below(at)
            self._drop_markers(at)

    def _move(self, location: str, name: str, new_name: str) -> None:
        client, prefix = self._client, _prefix(location)
        if location == prefix:
            self._take_over(prefix, new_name)
            return
        if name == prefix and not self._has_loose_files(prefix):
            client.remove(f"{prefix}/{METADATA}")
        client.put(_Marker(self._number, location, new_name).key)
        with contextlib.suppress(OSError):  # The rename has been done.
            if new_name == prefix:
                publish_metadata(client, location)
        with contextlib.suppress(OSError):
            self._drop_markers(location)

    def _take_over(self, prefix: str, new_name: str) -> None:
        """Moves files that have no marker to a location, unless they are about to be deleted."""
        client, step = self._client, re.search(r"[0-9]+", prefix)
        source = files_in(client, prefix)
        keys = [
            key
            for key in client.keys_below(source)
            if f"{prefix}/{key.partition('/')[0]}" not in self._markers
        ]
        if not _is_hidden(new_name):
            location = f"step-{step[0] if step else 0}/{uuid.uuid4().hex[:12]}"
            for key in keys:
                client.copy(f"{source}/{key}", f"{location}/{key}")
            client.put(_Marker(self._number, location, new_name).key)
        client.remove(f"{prefix}/{METADATA}")
        # Those that say that a checkpoint is complete go first.
        for key in sorted(keys, key=lambda key: not key.endswith((METADATA, ".json"))):
            client.remove(f"{source}/{key}")

    def _has_loose_files(self, prefix: str) -> bool:
        return bool(self._client.listing(prefix).files.keys() - {METADATA})

    def _drop_markers(self, location: str) -> None:
        """From old to new, so that no earlier name comes back."""
        for marker in sorted(set(self._markers[location])):
            self._client.remove(marker.key)

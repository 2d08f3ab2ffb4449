"""Lists a checkpoint folder without torch, for trainers, the controller and `status`."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from titan_elastic.config import ConfigError
from titan_elastic.job import places
from titan_elastic.job.object_store.path import StorePath
from titan_elastic.job.places import Place

VERSION = 3
MANIFEST = "titan_elastic.json"
METADATA = ".metadata"
# In the run folder, for a job whose config asks for no checkpoints. It is not TorchTitan's folder,
# which may hold those of an earlier job.
SAFETY_FOLDER = "safety_checkpoint"
# A checkpoint that has one of these files was written to its end.
_SIGNS_OF_COMPLETION = MANIFEST, METADATA, "model.safetensors.index.json"
# The kinds of checkpoint, which begin their folders' names. docs/checkpoints.md explains them.
# Only the first kind may contain "step-N", which TorchTitan looks for anywhere in a name.
PUBLISHED, FENCED, FULL = "step", "fenced", "full"
DAMAGED, ABANDONED, EXPORT, ORIGIN = "damaged", "abandoned", "export", "origin"
PREVIOUS = "previous"
# No listing has this kind, so nothing loads or removes it.
DISPUTED = "disputed"
_IN_USE = PUBLISHED, FENCED, FULL
_KINDS = *_IN_USE, DAMAGED, ABANDONED, EXPORT, ORIGIN, PREVIOUS
_NAME = re.compile(rf"({'|'.join(_KINDS)})-(0|[1-9][0-9]*)(-[\w.]+)?")
# Why a checkpoint was written, which decides how long it is kept: because the framework's config
# asks for it, because the operator did, at an ending, or only so that little work is ever unsaved.
BY_CONFIG, ON_REQUEST, AT_ENDING, FOR_SAFETY = "config", "request", "ending", "safety"


class Damaged(Exception):
    """A checkpoint's files are not as they were written."""


class CheckpointManifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The file that titan-elastic adds to a checkpoint. The field names are its format on disk.

    The defaults describe a checkpoint from plain TorchTitan, which has no manifest. Format 2 lacks
    the last five fields, and format 1 the last eight.
    """

    step: int
    """The step whose state the checkpoint holds."""
    run: str | None = None
    """The id of the launch that wrote it."""
    positions: list[int] = msgspec.field(default_factory=list)
    """For each slot, the number of steps that have read from its data stream."""
    weights_only: bool = False
    """Whether it holds the model alone, so that training cannot go on from it."""
    finished_steps: int | None = None
    """The `training.steps` of the job that it finished, even if the data ran out first. None if
    it finished no job."""
    request: str | None = None
    """A digest of the first-load options that its history began with, or None if there were
    none. Before format 3 it covers the settings beside them too."""
    sizes: dict[str, int] = msgspec.field(default_factory=dict)
    """The length in bytes of each file, by its name."""
    digests: dict[str, str] = msgspec.field(default_factory=dict)
    """The digest of each file, by its name."""
    cause: str = BY_CONFIG
    """Why it was written."""
    command: dict[str, str] = msgspec.field(default_factory=dict)
    """A digest of each setting that decides what the job trains, by its name."""
    code: dict[str, str] = msgspec.field(default_factory=dict)
    """A digest of each of the user's modules, by its name."""
    batch_ramp: list[tuple[int, int]] = msgspec.field(default_factory=list)
    """The value of that key."""
    skip_batches: list[tuple[int, int]] = msgspec.field(default_factory=list)
    """The first and the last step of each range of that key."""

    def as_json(self) -> str:
        fields = {"version": VERSION, **msgspec.to_builtins(self)}
        return json.dumps(fields | {"digest": _digest(fields)})


def _digest(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


@dataclass(frozen=True)
class Entry:
    """Something in the folder that is named like a checkpoint."""

    path: Place
    kind: str
    """The first part of its name, such as `PUBLISHED`."""
    step: int
    """The step in its name."""

    def is_in_use(self) -> bool:
        """Returns whether it was written to its end, and has not been set aside."""
        is_marked = isinstance(self.path, StorePath) and self.path.is_marked  # It saves a request.
        return self.kind in _IN_USE and (is_marked or _is_complete(self.path))


def _is_complete(checkpoint: Place) -> bool:
    return any((checkpoint / name).is_file() for name in _SIGNS_OF_COMPLETION)


def entries(folder: Place) -> list[Entry]:
    """Lists a folder from old to new. Of those with one step, the published one comes last."""
    try:
        paths = sorted(places.inside(folder), key=lambda path: path.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = [
        Entry(path, match[1], int(match[2]))
        for path in paths
        if (match := _NAME.fullmatch(path.name)) and not (match[1] == PUBLISHED and match[3])
    ]
    return sorted(found, key=lambda entry: (entry.step, entry.kind == PUBLISHED))


def read_manifest(checkpoint: Place) -> CheckpointManifest | None:
    """Returns a checkpoint's manifest, or None if it has none.

    Raises `Damaged` if the manifest is malformed, and `ConfigError` if it is of a later format.
    """
    try:
        fields = json.loads((checkpoint / MANIFEST).read_bytes())
        digest = fields.pop("digest", None)
        if fields["version"] > VERSION:
            raise ConfigError(f"{checkpoint} is from a later titan-elastic. Upgrade to read it")
        if (digest or fields["version"] > 2) and digest != _digest(fields):
            raise Damaged(f"{MANIFEST} does not match its own digest")
        del fields["version"]
        manifest = msgspec.convert(fields, CheckpointManifest)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError, IsADirectoryError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    if manifest.sizes.keys() != manifest.digests.keys():
        raise Damaged(f"{MANIFEST} cannot be read")
    return manifest


def check_size(file: Place, size: int) -> None:
    """Raises `Damaged` unless the file has that many bytes."""
    if not file.is_file():
        raise Damaged(f"{file.name} is missing")
    if (found := file.stat().st_size) != size:
        raise Damaged(f"{file.name} has {found} bytes, not {size}")


def check_sizes(checkpoint: Place, manifest: CheckpointManifest) -> None:
    for name, size in manifest.sizes.items():
        check_size(checkpoint / name, size)


def checked_manifest(checkpoint: Place) -> CheckpointManifest | None:
    """Is like `read_manifest`, but also raises `Damaged` for a file of the wrong size."""
    manifest = read_manifest(checkpoint)
    if manifest:
        check_sizes(checkpoint, manifest)
    elif not _is_complete(checkpoint):
        raise Damaged("its files are missing")
    return manifest


def newest_step(folder: Place) -> int | None:
    """Returns the step that a relaunch would go on from, as far as names and sizes tell."""
    with contextlib.suppress(OSError, ValueError, ConfigError):
        for entry in reversed(entries(folder)):
            with contextlib.suppress(OSError, Damaged, ConfigError):
                if entry.is_in_use():
                    checked_manifest(entry.path)
                    return entry.step
    return None

"""Private. Lists a checkpoint folder without torch, for trainers, the controller and `status`."""

import contextlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from typeguard import TypeCheckError, check_type

from titan_elastic.config import ConfigError

VERSION = 2
NOTE = "titan_elastic.json"
METADATA = ".metadata"
_MARKS = NOTE, METADATA, "model.safetensors.index.json"
# Only the first kind may contain "step-N", which TorchTitan looks for anywhere in a name.
PUBLISHED, FENCED, FULL = "step", "fenced", "full"
DAMAGED, ABANDONED, EXPORT, ORIGIN = "damaged", "abandoned", "export", "origin"
_IN_USE = PUBLISHED, FENCED, FULL
_KINDS = *_IN_USE, DAMAGED, ABANDONED, EXPORT, ORIGIN
_NAME = re.compile(rf"({'|'.join(_KINDS)})-(0|[1-9][0-9]*)(-[\w.]+)?")


class Damaged(Exception):
    """A checkpoint is not what was written."""


@dataclass(frozen=True)
class CheckpointManifest:
    """What we add to a checkpoint. The defaults describe one from plain TorchTitan."""

    step: int
    run: str | None = None
    positions: list[int] = field(default_factory=list)
    weights_only: bool = False
    # The `training.steps` of the job that this checkpoint finished, even if data ran out first.
    finished_steps: int | None = None
    # Names the first-load options that its history began with, and the settings beside them.
    request: str | None = None
    # By file name.
    sizes: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})


@dataclass(frozen=True)
class Entry:
    """Something in the folder that is named like a checkpoint."""

    path: Path
    kind: str
    step: int

    def is_in_use(self) -> bool:
        """Returns whether it was written to its end, and has not been set aside."""
        return self.kind in _IN_USE and any((self.path / name).is_file() for name in _MARKS)


def entries(folder: Path) -> list[Entry]:
    """Lists a folder from old to new. Of those with one step, the published one comes last."""
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = [
        Entry(folder / match[0], match[1], int(match[2]))
        for match in map(_NAME.fullmatch, names)
        if match and not (match[1] == PUBLISHED and match[3])
    ]
    return sorted(found, key=lambda entry: (entry.step, entry.kind == PUBLISHED))


def read_manifest(checkpoint: Path) -> CheckpointManifest | None:
    """Returns None if it has no note. Raises `Damaged` if the note makes no sense."""
    try:
        fields = json.loads((checkpoint / NOTE).read_bytes())
        if (version := fields.pop("version")) <= VERSION:
            note = CheckpointManifest(**fields)
            for name, expected in CheckpointManifest.__annotations__.items():
                check_type(getattr(note, name), expected)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError, TypeCheckError, IsADirectoryError):
        raise Damaged(f"{NOTE} cannot be read") from None
    if version > VERSION:
        raise ConfigError(f"{checkpoint} is from a later titan-elastic. Upgrade to read it")
    if note.sizes.keys() != note.digests.keys():
        raise Damaged(f"{NOTE} cannot be read")
    return note


def check_size(file: Path, size: int) -> None:
    """Raises `Damaged` unless the file has that many bytes."""
    if not file.is_file():
        raise Damaged(f"{file.name} is missing")
    if (found := file.stat().st_size) != size:
        raise Damaged(f"{file.name} has {found} bytes, not {size}")


def newest_step(folder: Path) -> int | None:
    """Returns the step that a relaunch would go on from, as far as names and sizes tell."""
    with contextlib.suppress(OSError, ValueError):
        for entry in reversed(entries(folder)):
            with contextlib.suppress(OSError, Damaged, ConfigError):
                if entry.is_in_use():
                    note = read_manifest(entry.path)
                    for name, size in note.sizes.items() if note else ():
                        check_size(entry.path / name, size)
                    return entry.step
    return None

"""Says which controller is in charge of a job on a cluster, with one file for each epoch.

A controller takes the next epoch by creating its file, which only one can do. The highest number
counts. While it runs it renews its `Presence`, and a host starts a successor if that stands still.
The record of the newest term, which only one side of a partition can replace, lies beside them.
"""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from titan_elastic.job import presence
from titan_elastic.job.presence import Sign
from titan_elastic.job.run_folder import names_in, open_to_read
from titan_elastic.protocol.messages import TermRecord

# The seconds between two renewals, and between two looks of whoever watches for them.
INTERVAL = 0.25
_SHORTEST_TIMEOUT = 2.0
_NAME = re.compile(r"([0-9]+)-([0-9]+)-([\w-]*)")


class Epoch(msgspec.Struct, frozen=True, kw_only=True):
    """The content of an epoch's file. Other releases read it, so a new field needs a default."""

    number: int
    launch_id: str
    # The controller's release of titan-elastic.
    version: str
    # A digest of the command and the TOML that the job was launched with.
    command_digest: str
    # The name of the controller's host.
    host: str
    # The address of this epoch's lighthouse, as HOST:PORT.
    lighthouse: str
    # Whether a host of the job has started this controller. It gives way to one of the user's.
    is_interim: bool = False


@dataclass(frozen=True)
class Sighting:
    """The newest epoch, as one look has found it. Two differ if it was renewed in between."""

    number: int = 0
    # It is None if there is no file, or while that is being written.
    epoch: Epoch | None = None
    signs: tuple[Sign, ...] = ()
    # Whether its launch is over.
    has_ended: bool = True


def succession_seconds(host_timeout: float) -> float:
    """Returns for how long an epoch must go unrenewed before a host takes the next."""
    return max(host_timeout, _SHORTEST_TIMEOUT)


def minority_interval(host_timeout: float) -> float:
    """Returns the time between two renewals by a controller that cannot reach most of its hosts.

    Hosts beyond a partition take the next then, but a new launch still sees a live epoch.
    """
    return succession_seconds(host_timeout) + 2


def longest_succession_seconds(host_timeout: float) -> float:
    """Returns the time after which a host would have taken the next epoch, if any were alive."""
    return 1.5 * succession_seconds(host_timeout) + 2


def numbered(folder: Path, kind: str) -> list[int]:
    """Returns the numbers of the files named KIND-NUMBER, from low to high. Raises OSError."""
    matches = (re.fullmatch(rf"{kind}-([0-9]+)", name) for name in names_in(folder))
    return sorted(int(match[1]) for match in matches if match)


def remove_older(folder: Path, kind: str, number: int) -> None:
    with contextlib.suppress(OSError):
        for older in numbered(folder, kind):
            if older < number:
                (folder / f"{kind}-{older}").unlink(missing_ok=True)


def look(folder: Path) -> Sighting:
    """Returns the newest epoch. Raises OSError if the folder cannot be read."""
    while numbers := numbered(folder, "epoch"):
        path = _path(folder, numbers[-1])
        with contextlib.suppress(FileNotFoundError), open_to_read(path) as file:
            epoch = None
            with contextlib.suppress(ValueError, RecursionError):
                epoch = msgspec.convert(json.load(file), Epoch)
            signs = tuple(each for each in presence.read(folder) if each.epoch == numbers[-1])
            return Sighting(numbers[-1], epoch, signs, numbers[-1] in numbered(folder, "ended"))
        if numbered(folder, "epoch") == numbers:  # Otherwise a successor has just removed it.
            return Sighting(numbers[-1])
    return Sighting()


def take(folder: Path, epoch: Epoch) -> bool:
    """Begins an epoch, and returns False if another has been quicker. Raises OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    path = _path(folder, epoch.number)
    try:
        with path.open("x") as file:
            json.dump(msgspec.to_builtins(epoch), file)
    except FileExistsError:
        return False
    except OSError:
        path.unlink(missing_ok=True)  # Or half a file would end the controller before.
        raise
    remove_older(folder, "epoch", epoch.number)
    remove_older(folder, "ended", epoch.number + 1)
    return numbered(folder, "epoch")[-1:] == [epoch.number]


def end(folder: Path, number: int) -> None:
    """Shows that the launch is over, so that nobody takes it up."""
    with contextlib.suppress(OSError):
        (folder / f"ended-{number}").touch()
        presence.remove(
            folder, [each for each in presence.read(folder) if 0 < each.epoch <= number]
        )


def _path(folder: Path, number: int) -> Path:
    return folder / f"epoch-{number}"


class TermRecordFile:
    """The record of one launch. Its methods raise OSError if the folder cannot be used."""

    def __init__(self, folder: Path, launch_id: str) -> None:
        self._folder = folder / f"term-{launch_id}"

    def read(self) -> TermRecord | None:
        """Returns the record, or None if there is none."""
        matches = filter(None, map(_NAME.fullmatch, names_in(self._folder)))
        return max((TermRecord(int(m[1]), int(m[2]), m[3]) for m in matches), default=None)

    def create(self, record: TermRecord) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path(record).touch()

    def replace(self, old: TermRecord, new: TermRecord) -> TermRecord:
        """Replaces the record if it still is `old`, and returns the one that is there then."""
        with contextlib.suppress(FileNotFoundError):
            self._path(old).rename(self._path(new))
        # A listing can miss a file that is being renamed, so it takes two to show that it is gone.
        record = self.read() or self.read()
        if record is None or record < old:  # Somebody has deleted it, or put an older copy back.
            self.create(new)
            return self.read() or new
        return record

    def _path(self, record: TermRecord) -> Path:
        return self._folder / f"{record.term}-{record.epoch}-{record.group_name}"

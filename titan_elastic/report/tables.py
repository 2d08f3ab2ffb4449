"""Gathers the rows of the report's tables of checkpoints, warnings and launches."""

import contextlib
from dataclasses import dataclass
from itertools import pairwise

from titan_elastic.config import ConfigError
from titan_elastic.devices.host_memory import format_bytes
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job import places
from titan_elastic.job.events import JobStarted
from titan_elastic.report.event_text import describe
from titan_elastic.report.history import JobHistory
from titan_elastic.report.launch_history import LATEST_WARNINGS, LaunchHistory

# The latest so many are listed.
_MOST_CHECKPOINTS, _MOST_LAUNCHES = 100, 200
_MOST_CHANGES = 40
_WARNING_CHARACTERS = 1000
_SAVED_BECAUSE = {
    index.BY_CONFIG: "by the config",
    index.ON_REQUEST: "on request",
    index.AT_ENDING: "at an ending",
    index.FOR_SAFETY: "for safety",
}


@dataclass
class CheckpointRow:
    name: str
    step: int
    # What can be done with it, or why nothing can.
    state: str
    is_sound: bool = False
    # In an object store, where its files are.
    files: str = ""
    size: str = ""
    cause: str = ""
    saved_at: float | None = None


@dataclass
class Checkpoints:
    folder: str
    # From new to old.
    rows: list[CheckpointRow]
    # The number of older ones.
    unlisted: int = 0
    # Why the folder cannot be listed, or nothing.
    problem: str = ""


@dataclass
class WarningRow:
    text: str
    first_at: float
    last_at: float
    count: int = 0


@dataclass
class LaunchRow:
    number: int
    launch: LaunchHistory
    outcome: str
    # Each setting that differs from the launch before, with both texts. None if that is not known.
    changes: list[tuple[str, str, str]] | None
    unlisted: int = 0


def checkpoints(history: JobHistory) -> Checkpoints | None:
    """Returns what is in the checkpoint folder now, or None if the job has no such folder."""
    if not (folder := history.current.started.checkpoint_dir):
        return None
    try:
        place = places.at(folder)
        if not place.parent.is_dir():
            return Checkpoints(folder, [], problem="this host does not see it")
        found = index.entries(place)[::-1]
        rows = [_checkpoint_row(entry) for entry in found[:_MOST_CHECKPOINTS]]
    except (OSError, ConfigError) as error:
        return Checkpoints(folder, [], problem=str(error))
    saved_at = {step: at for launch in history.launches for step, at in launch.saved_at.items()}
    for row in rows:
        row.saved_at = saved_at.get(row.step) if row.is_sound else None
    return Checkpoints(folder, rows, len(found) - len(rows))


def _checkpoint_row(entry: index.Entry) -> CheckpointRow:
    row = CheckpointRow(entry.path.name, entry.step, "set aside")
    if places.in_store(files := places.files_of(entry.path)):
        row.files = files
    if not entry.is_in_use():
        row.state = "not written to its end" if entry.kind == index.PUBLISHED else row.state
        with contextlib.suppress(index.Damaged):
            manifest = index.read_manifest(entry.path)
            row.size = format_bytes(sum(manifest.sizes.values())) if manifest else ""
        return row
    try:
        manifest = index.checked_manifest(entry.path)
    except index.Damaged as damage:
        row.state = f"damaged: {damage}"
        return row
    row.is_sound, row.state = True, "written by TorchTitan"
    if manifest:
        row.state = "weights only" if manifest.weights_only else "whole training state"
        row.size = format_bytes(sum(manifest.sizes.values()))
        row.cause = _SAVED_BECAUSE.get(manifest.cause, "")
    return row


def warnings(history: JobHistory) -> list[WarningRow]:
    """Returns each text once, the latest first."""
    rows: dict[str, WarningRow] = {}
    for event in (event for launch in history.launches for event in launch.warnings):
        text = (describe(event) or "").removeprefix("WARNING ")[:_WARNING_CHARACTERS]
        rows[text] = row = rows.pop(text, None) or WarningRow(text, event.time, event.time)
        row.last_at, row.count = event.time, row.count + 1
    return list(rows.values())[::-1][:LATEST_WARNINGS]


def launches(history: JobHistory) -> list[LaunchRow]:
    """Returns the launches from new to old."""
    rows = []
    pairs = list(enumerate(pairwise([history.launches[0], *history.launches]), 1))
    for number, (before, launch) in pairs[-_MOST_LAUNCHES:]:
        outcome = launch.ended.outcome if launch.ended else "broke off"
        if launch is history.current and history.is_live and not launch.ended:
            outcome = "running"
        row = LaunchRow(number, launch, outcome, _changes(before.started, launch.started))
        if row.changes:
            row.unlisted = len(row.changes[_MOST_CHANGES:])
            del row.changes[_MOST_CHANGES:]
        rows.append(row)
    return rows[::-1]


def _changes(before: JobStarted, after: JobStarted) -> list[tuple[str, str, str]] | None:
    if not (before.settings and after.settings):
        return None
    old, new = before.settings, after.settings
    return [
        (key, old.get(key, "not set"), new.get(key, "not set"))
        for key in old | new
        if old.get(key) != new.get(key)
    ]

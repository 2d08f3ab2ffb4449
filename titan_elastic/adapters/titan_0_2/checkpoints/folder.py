"""TorchTitan's checkpoint folder, changed only by renames so that nothing is ever half there."""

import contextlib
import itertools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan.components.checkpoint import DATALOADER, LR_SCHEDULER, OPTIMIZER, TRAIN_STATE

from titan_elastic.adapters.titan_0_2.checkpoints.files import saved_keys
from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job.checkpoint_index import CheckpointManifest, Damaged, Entry
from titan_elastic.protocol.history import digest

_PARTIAL = ".partial"
_ALL_BUT_WEIGHTS = {DATALOADER, LR_SCHEDULER, OPTIMIZER, TRAIN_STATE}


@dataclass(frozen=True)
class Choice:
    """The checkpoint that the job goes on from, and how."""

    entry: Entry
    note: CheckpointManifest
    # What not to load from it.
    excluded: list[str]
    finishes_job: bool
    # The checkpoints that are no part of the history once it is loaded.
    left_behind: list[Entry]

    @property
    def step(self) -> int:
        """The step that the job is at after loading it."""
        return 0 if TRAIN_STATE in self.excluded else self.entry.step


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _request(config: Any, streams: int) -> str | None:
    """Names the first-load options and what they train, so that the same command is known again."""
    settings, model = config.checkpoint, config.model
    if settings.load_step == -1 and not settings.exclude_from_loading:
        return None
    trained = model.name, model.flavor, config.training, config.optimizer, config.lr_scheduler
    text = re.sub(r" at 0x\w+", "", repr(trained))  # An address differs by process.
    return digest(
        settings.load_step, sorted(settings.exclude_from_loading), config.debug.seed, streams, text
    )


def _own_note(entry: Entry) -> CheckpointManifest | None:
    """Returns the note that titan-elastic wrote there, if it has one that can be read."""
    try:
        return index.read_manifest(entry.path)
    except Damaged:
        return None


def _note(entry: Entry) -> CheckpointManifest:
    """Returns what is known of a checkpoint. If it is damaged, that shows when it is verified."""
    if note := _own_note(entry):
        return note
    weights_only = False
    if entry.step and not (entry.path / index.MANIFEST).exists():
        with contextlib.suppress(Damaged):
            weights_only = not (entry.path / index.METADATA).exists() or not any(
                key.startswith(f"{OPTIMIZER}.") for key in saved_keys(entry.path)
            )
    return CheckpointManifest(entry.step, weights_only=weights_only)


class CheckpointFolder:
    def __init__(self, config: Any, run: str | None, streams: int = 0) -> None:
        """`streams` is the number of the job's data streams. Only choosing needs it."""
        self.path = Path(config.job.dump_folder, config.checkpoint.folder)
        self.request = _request(config, streams)
        # Damaged checkpoints that could not be renamed.
        self.shunned: set[Path] = set()
        self._settings = config.checkpoint
        self._steps = config.training.steps
        self._run = run
        self._streams = streams

    def of_step(self, step: int) -> Path:
        return self.path / f"{index.PUBLISHED}-{step}"

    def choose(self) -> Choice | None:
        """Returns None if the job has yet to save. Raises ConfigError if it cannot go on."""
        if not self._settings.enable:
            return None
        listed = index.entries(self.path)
        in_use = [e for e in listed if e.is_in_use() and e.path not in self.shunned]
        candidates = self._candidates(listed, in_use)
        for entry in reversed(candidates):
            choice = self._choice(entry, listed, in_use)
            wants_weights_only = set(choice.excluded) >= _ALL_BUT_WEIGHTS
            if choice.finishes_job or wants_weights_only or not choice.note.weights_only:
                return choice
        if candidates:
            raise ConfigError(
                f"{candidates[-1].path} holds weights only, so training cannot go on from it. "
                "Give it as checkpoint.initial_load_path, with a new job.dump_folder"
            )
        if names := [e.path.name for e in listed if e.path.is_dir() and any(e.path.iterdir())]:
            raise ConfigError(
                f"every checkpoint in {self.path} is damaged or set aside: {', '.join(names)}. "
                "Put a sound one there as step-N, or start over with a new job.dump_folder"
            )
        return None

    def check_streams(self, choice: Choice) -> None:
        """Cursors fit only the number of data streams that they were saved with (promise 3)."""
        if choice.finishes_job or not choice.entry.step or DATALOADER in choice.excluded:
            return
        keys = saved_keys(choice.entry.path)
        saved = sum(key.startswith(f"{DATALOADER}.dp_rank_") for key in keys)
        if saved != self._streams:
            raise ConfigError(
                f"{choice.entry.path} has cursors for {saved} data streams, but group_size "
                f"times the data ranks of a replica is {self._streams}. Keep that product as it "
                'was, or start the data over with checkpoint.exclude_from_loading = ["dataloader"]'
            )

    def is_ours(self, note: CheckpointManifest | None) -> bool:
        """Returns whether this launch or the same command wrote it, after its first load."""
        return note is not None and (
            (self._run is not None and note.run == self._run)
            or (self.request is not None and note.request == self.request)
        )

    def go_on_from(self, choice: Choice) -> list[str]:
        """Makes a loaded checkpoint the newest for good. Returns what the user should know."""
        news = []
        if self._settings.load_only:
            return []
        # From old to new, so that a crash in between leaves the old history's end in force.
        for entry in choice.left_behind:
            with contextlib.suppress(FileNotFoundError):
                is_export = _note(entry).weights_only
                news.append(self._keep_as(entry, index.EXPORT if is_export else index.ABANDONED))
        entry = choice.entry
        if choice.step < entry.step:
            if entry.kind != index.ORIGIN:
                news.append(self._keep_as(entry, index.ORIGIN))
        elif entry.kind != index.PUBLISHED:
            with contextlib.suppress(OSError):  # It is found under its own name too.
                if not self.of_step(entry.step).exists():
                    entry.path.rename(self.of_step(entry.step))
        return news

    def set_aside(self, entry: Entry, kind: str) -> Path:
        """Renames a checkpoint to a free name of that kind, which it returns."""
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (self.path / f"{kind}-{entry.step}{suffix}" for suffix in suffixes)
        target = next(path for path in paths if not os.path.lexists(path))
        entry.path.rename(target)
        _sync(self.path)
        return target

    def workspace(self, step: int, token: str) -> Path:
        return self.path / f"{_PARTIAL}-{step}-{token}"

    def written_in(self, workspace: Path, step: int) -> Path:
        return workspace / self.of_step(step).name

    def publish(
        self, workspace: Path, note: CheckpointManifest, fenced_as: str | None
    ) -> list[str]:
        """Puts a written checkpoint in its place. Returns what the user should know."""
        written, target = self.written_in(workspace, note.step), self.of_step(note.step)
        (written / index.MANIFEST).write_text(note.as_json())
        _sync(written / index.MANIFEST)
        _sync(written)
        news = []
        if fenced_as:
            target = self.path / f"{index.FENCED}-{note.step}-{fenced_as}"
            news.append(f"step {note.step} is saved as {target}, since no quorum confirmed it")
            if target.exists():
                target.rename(workspace / "replaced")
        elif os.path.lexists(target):
            news += self._make_way(Entry(target, index.PUBLISHED, note.step), note, workspace)
        written.rename(target)
        _sync(self.path)
        self.shunned.discard(target)
        return news

    def tidy(self, step: int, token: str) -> None:
        """Removes what is past retention or superseded at `step`, and what was left unfinished."""
        in_use = [e for e in index.entries(self.path) if e.step <= step and e.is_in_use()]
        published = [entry for entry in in_use if entry.kind == index.PUBLISHED]
        newest_full = next((e.step for e in published[::-1] if not _note(e).weights_only), -1)
        old = [e for e in in_use if e.kind != index.PUBLISHED and e.step <= newest_full]
        if keep := self._settings.keep_latest_k:
            old += published[:-keep]
        for number, entry in enumerate(old):
            note = _own_note(entry)
            if not (entry.path in self.shunned or (note and note.weights_only)):
                with contextlib.suppress(OSError):  # An evicted writer may be tidying too.
                    entry.path.rename(self.workspace(entry.step, f"{token}-old{number}"))
        for name in os.listdir(self.path):
            if (match := re.match(rf"\{_PARTIAL}-([0-9]+)-", name)) and int(match[1]) <= step:
                shutil.rmtree(self.path / name, ignore_errors=True)

    def _candidates(self, listed: list[Entry], in_use: list[Entry]) -> list[Entry]:
        """Returns the checkpoints that the first-load options allow, the best one last."""
        readable = (
            e for e in in_use[::-1] if _own_note(e) or not (e.path / index.MANIFEST).exists()
        )
        if (newest := next(readable, None)) and self.is_ours(_own_note(newest)):
            return in_use
        candidates, wanted = in_use, self._settings.load_step
        if TRAIN_STATE in self._settings.exclude_from_loading:
            origins = [e for e in listed if e.kind == index.ORIGIN and e.path not in self.shunned]
            candidates = sorted([*origins, *in_use], key=lambda e: (e.step > 0, e in in_use))
        if wanted == -1:
            return candidates
        if not (candidates := [entry for entry in candidates if entry.step == wanted]):
            names = ", ".join(entry.path.name for entry in listed)
            raise ConfigError(
                f"checkpoint.load_step: there is no checkpoint at {self.of_step(wanted)}"
                + (f". That folder has {names}" if names else "")
            )
        return candidates

    def _choice(self, entry: Entry, listed: list[Entry], in_use: list[Entry]) -> Choice:
        note = _note(entry)
        is_first_load = entry.kind == index.ORIGIN or not self.is_ours(note)
        excluded = list(self._settings.exclude_from_loading) if is_first_load else []
        if TRAIN_STATE in excluded:  # The steps count from zero again.
            others = [e for e in listed if e.step and (e in in_use or e.kind == index.ORIGIN)]
            return Choice(entry, note, excluded, False, [e for e in others if e != entry])
        finishes = entry.step >= self._steps or note.finished_steps == self._steps
        owes_export = self._settings.last_save_model_only and not self._settings.load_only
        if owes_export and entry.step == self._steps and note.positions:
            finishes = note.finished_steps is not None
        later = [] if finishes else in_use[in_use.index(entry) + 1 :]
        return Choice(entry, note, excluded, finishes, later)

    def _keep_as(self, entry: Entry, kind: str) -> str:
        why = {
            index.ABANDONED: "is no part of the history that goes on",
            index.DAMAGED: "is no sound checkpoint",
            index.EXPORT: "is an earlier final export",
            index.ORIGIN: "is where the steps count from zero again",
        }
        return f"{entry.path} {why[kind]}, and is kept as {self.set_aside(entry, kind).name}"

    def _make_way(self, entry: Entry, note: CheckpointManifest, workspace: Path) -> list[str]:
        """Frees a step's name. Only a checkpoint that the new one can stand in for is removed."""
        if entry.path in self.shunned or not entry.is_in_use():
            return [self._keep_as(entry, index.DAMAGED)]
        if _note(entry).weights_only:
            return [self._keep_as(entry, index.EXPORT)]
        if not _own_note(entry):
            return [self._keep_as(entry, index.ABANDONED)]
        if note.weights_only:
            self.set_aside(entry, index.FULL)
        else:
            entry.path.rename(workspace / "replaced")
        return []

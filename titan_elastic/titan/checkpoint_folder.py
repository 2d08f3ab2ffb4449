"""TorchTitan's checkpoint folder, changed only by renames so that nothing is ever half there."""

import json
import os
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import FileSystemReader

from titan_elastic.config import ConfigError

VERSION = 1
_NOTE = "titan_elastic.json"
# Must not contain "step-N", which TorchTitan looks for anywhere in a name.
_PARTIAL = ".partial"


@dataclass(frozen=True)
class Note:
    """What we add to a checkpoint. The defaults describe one from plain TorchTitan."""

    step: int
    run: str | None = None
    positions: list[int] = field(default_factory=list)
    weights_only: bool = False
    # The `training.steps` of the job that this checkpoint finished, even if data ran out first.
    finished_steps: int | None = None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class CheckpointFolder:
    def __init__(self, config: Any, run: str | None) -> None:
        self.path = Path(config.job.dump_folder, config.checkpoint.folder)
        self._settings = config.checkpoint
        self._steps = config.training.steps
        self._run = run

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def is_ours(self, note: Note) -> bool:
        """Written by this launch, so the user's choices of what to load do not apply to it."""
        return note.run is not None and note.run == self._run

    def finishes_job(self, note: Note) -> bool:
        if not self.is_ours(note) and "train_state" in self._settings.exclude_from_loading:
            return False
        return note.step >= self._steps or note.finished_steps == self._steps

    def choose(self) -> Note | None:
        """The checkpoint that the job would go on from."""
        notes = self._complete() if self._settings.enable else []
        if not any(map(self.is_ours, notes)) and notes and self._settings.load_step != -1:
            notes = [note for note in notes if note.step == self._settings.load_step]
            if not notes:
                path = self.of_step(self._settings.load_step)
                raise ConfigError(f"checkpoint.load_step: there is no checkpoint at {path}")
        elif self._settings.load_step != -1:
            notes = list(filter(self.is_ours, notes))
        usable = [note for note in notes if not note.weights_only or self.finishes_job(note)]
        if notes and not usable:
            raise ConfigError(
                f"{self.of_step(notes[-1].step)} holds weights only, so training cannot go on "
                "from it. Give it as checkpoint.initial_load_path, with a new job.dump_folder"
            )
        return usable[-1] if usable else None

    def keys(self, note: Note) -> set[str]:
        return set(FileSystemReader(self.of_step(note.step)).read_metadata().state_dict_metadata)

    def check_streams(self, streams: int) -> None:
        """Cursors fit only the number of data streams that they were saved with (promise 3)."""
        note = self.choose()
        if not note or not note.step or self.finishes_job(note):
            return
        saved = sum(key.startswith("dataloader.dp_rank_") for key in self.keys(note))
        if saved != streams and "dataloader" not in self._settings.exclude_from_loading:
            raise ConfigError(
                f"{self.of_step(note.step)} has cursors for {saved} data streams, but group_size "
                f"times the data ranks of a replica is {streams}. Keep that product as it was, or "
                'start the data over with checkpoint.exclude_from_loading = ["dataloader"]'
            )

    def workspace(self, step: int, token: str) -> Path:
        return self.path / f"{_PARTIAL}-{step}-{token}"

    def publish(self, workspace: Path, note: Note) -> None:
        written, target = workspace / self.of_step(note.step).name, self.of_step(note.step)
        (written / _NOTE).write_text(json.dumps({"version": VERSION, **asdict(note)}))
        _sync(written / _NOTE)
        _sync(written)
        if target.exists():
            target.rename(workspace / "replaced")
        written.rename(target)
        _sync(self.path)

    def tidy(self, step: int, token: str) -> None:
        """Removes what is past retention at `step`, and what earlier writers left unfinished."""
        if keep := self._settings.keep_latest_k:
            for note in [note for note in self._complete() if note.step <= step][:-keep]:
                self.of_step(note.step).rename(self.workspace(note.step, f"{token}-old"))
        for leftover in self.path.glob(f"{_PARTIAL}-*"):
            if int(leftover.name.split("-")[1]) <= step:
                shutil.rmtree(leftover, ignore_errors=True)

    def _complete(self) -> list[Note]:
        notes = []
        for folder in self.path.glob("step-*"):
            if not (match := re.fullmatch(r"step-(\d+)", folder.name)):
                continue
            try:
                fields = json.loads((folder / _NOTE).read_text())
            except FileNotFoundError:
                marks = ".metadata", "model.safetensors.index.json"
                if any((folder / name).is_file() for name in marks):
                    notes.append(Note(int(match[1])))
                continue
            if fields.pop("version") > VERSION:
                raise ConfigError(f"{folder} is from a later titan-elastic. Upgrade to read it")
            notes.append(Note(**fields))
        return sorted(notes, key=lambda note: note.step)

"""Changes the checkpoint folder by renames, so that no checkpoint is ever half there."""

import contextlib
import dataclasses
import itertools
import pickle
import re
import uuid
from pathlib import Path

import msgspec

from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job import places
from titan_elastic.job.checkpoint_index import CheckpointManifest, Entry
from titan_elastic.job.object_store.client import Outage
from titan_elastic.job.object_store.names import OUTER_METADATA
from titan_elastic.job.object_store.path import StorePath
from titan_elastic.job.places import Place
from titan_elastic.protocol.messages import Rollback
from titan_elastic.replica.checkpoints.choice import (
    Choice,
    Turnover,
    changed_settings,
    choose,
    due_turnover,
    in_use_in,
    is_foreign,
    manifest_or_guess,
    readable_manifest,
    resumable_previous,
    why_another_job,
)
from titan_elastic.replica.checkpoints.integrity import read_metadata
from titan_elastic.replica.checkpoints.options import CheckpointOptions

# Begins the name of a workspace: a folder whose contents are being written or deleted.
WORKSPACE_PREFIX = ".partial"
# Begins the name of an empty file that tells of a rollback, for a replica that is cut off.
_SPOILED_PREFIX = ".spoiled"
# Why a checkpoint is set aside, by the kind that it becomes.
_REASONS = {
    index.ABANDONED: "belongs to training that was abandoned",
    index.DAMAGED: "is no sound checkpoint",
    index.EXPORT: "is an earlier final export",
    index.ORIGIN: "is where the steps count from zero again",
    index.PREVIOUS: "is of another job",
}


class CheckpointFolder:
    """A job's checkpoint folder, as one replica sees it. Only rank 0 may change it."""

    def __init__(self, options: CheckpointOptions) -> None:
        self.options = options
        self.path = options.path
        # Checkpoints that failed their verification, and could not be renamed.
        self.known_damaged: set[Place] = set()
        self._can_make_room = True
        self._past_rollbacks: set[str] | None = None

    def published_path(self, step: int) -> Place:
        """Returns the path of `step-N`."""
        return self.path / f"{index.PUBLISHED}-{step}"

    def workspace(self, step: int, owner: str) -> Place:
        """Returns the path of a workspace. `owner` keeps two replicas out of each other's."""
        return self.path / f"{WORKSPACE_PREFIX}-{step}-{owner}"

    def unpublished_path(self, workspace: Place, step: int, owner: str) -> Place:
        """Returns where in its workspace a checkpoint is written. No `owner` may be used twice."""
        name = self.published_path(step).name
        if isinstance(workspace, StorePath):
            location = name + "/" + re.sub(r"\W", "_", owner)
            return StorePath(workspace.root, f"{workspace.below}/{name}", location)
        return workspace / name

    def choose(self) -> Choice | None:
        """Returns the checkpoint to resume from, as `choice.choose` does."""
        return choose(self.options, self.known_damaged)

    def make_newest(self, choice: Choice) -> list[str]:
        """Renames checkpoints so that the one just loaded is the newest, also for later launches.

        Returns warnings for the user.
        """
        if self._is_only_read(choice.entry):
            return []
        if choice.entry.path.parent != self.path:
            return self._adopt(choice.entry)
        warnings = []
        if changed := changed_settings(choice.manifest, self.options):
            warnings.append(
                f"training goes on from {choice.entry.path}, whose job differs in "
                f"{', '.join(changed)}. To start anew instead, use another job.dump_folder"
            )
        # From old to new, so that a crash in between leaves the old history's end in force.
        for entry in choice.left_behind:
            with contextlib.suppress(FileNotFoundError):
                kind = index.EXPORT if manifest_or_guess(entry).weights_only else index.ABANDONED
                warnings.append(self._set_aside_and_explain(entry, kind))
        entry = choice.entry
        if choice.step < entry.step:  # The steps count from zero again.
            if entry.kind != index.ORIGIN:
                warnings.append(self._set_aside_and_explain(entry, index.ORIGIN))
        elif entry.kind != index.PUBLISHED:
            with contextlib.suppress(OSError):  # It is found under its present name too.
                if not self.published_path(entry.step).exists():
                    places.rename(entry.path, self.published_path(entry.step))
        return warnings

    def in_use(self) -> list[Entry]:
        """Returns the checkpoints that may be loaded, from old to new. Raises OSError."""
        return in_use_in(self.options, self.known_damaged)

    def oldest_step(self) -> int | None:
        """Returns the earliest step that the job could go back to. Raises OSError."""
        steps, fallback = [entry.step for entry in self.in_use()], self.options.fallback
        if fallback and (fallback.load_only or not steps):
            with contextlib.suppress(ConfigError):
                steps += [choice.step] if (choice := choose(fallback, self.known_damaged)) else []
        return min(steps, default=None)

    def cause_of(self, step: int, is_ending: bool, requested_step: int) -> str:
        """Returns why `step` is being saved. A save that was due earlier may have been delayed."""
        options, newest = self.options, 0
        with contextlib.suppress(OSError):
            newest = max((each.step for each in self.in_use() if each.step < step), default=0)
        due = step - step % options.interval if options.interval else 0
        if max(due, int(options.saves_first_step)) > newest:
            return index.BY_CONFIG
        if newest < requested_step <= step:
            return index.ON_REQUEST
        return index.AT_ENDING if is_ending else index.FOR_SAFETY

    def record_cause(self, step: int, cause: str) -> None:
        """Lets a safety checkpoint count as the one that a stop or a request would have written."""
        entry = Entry(self.published_path(step), index.PUBLISHED, step)
        with contextlib.suppress(OSError, ConfigError):
            manifest = readable_manifest(entry)
            if manifest and manifest.cause == index.FOR_SAFETY != cause:
                text = msgspec.structs.replace(manifest, cause=cause).as_json()
                places.write(entry.path / index.MANIFEST, text.encode())

    def has_full_checkpoint(self, step: int) -> bool:
        """Returns whether `step` is saved in full, as far as names and sizes tell."""
        with contextlib.suppress(OSError, ConfigError, index.Damaged):
            for entry in self.in_use():
                manifest = readable_manifest(entry) if entry.step == step else None
                if manifest and not manifest.weights_only:
                    index.check_sizes(entry.path, manifest)
                    return True
        return False

    def needs_room(self) -> bool:
        """Returns whether `make_room` must come before training. Raises as `choose` does."""
        return self._can_make_room and bool(due_turnover(self.options, self.known_damaged))

    def make_room(self) -> list[str]:
        """Leaves only this job's safety checkpoints in use. Returns warnings for the user."""
        warnings: list[str] = []
        while self._can_make_room and (turnover := due_turnover(self.options, self.known_damaged)):
            try:
                dropped = self._drop_previous(turnover)
                for history in turnover.others:
                    warnings.append(self._pack(history, turnover.options))
                if dropped:
                    warnings[-1] += f". That takes the place of {', '.join(dropped)}"
                if turnover.returning:
                    _unpack(turnover.returning)
            except Outage:
                raise
            except OSError as error:
                self._can_make_room = False  # A previous-N can be loaded under that name too.
                others = (entry.path for history in turnover.others for entry in history)
                self.known_damaged.update(path for path in others if path.exists())
                warnings.append(
                    f"the checkpoints in {turnover.options.path} cannot be renamed, so any of "
                    f"another job are passed over: {error}"
                )
        return warnings

    def _drop_previous(self, turnover: Turnover) -> list[str]:
        """Deletes earlier previous-N, or each launch would add one. Returns their names.

        The furthest of the finished jobs stays, and the furthest of the unfinished ones.
        """
        if not (turnover.others and turnover.options.is_safety_only):
            return []
        listed = index.entries(turnover.options.path)
        previous = [e for e in listed if e.kind == index.PREVIOUS and e != turnover.resumed]
        kept = sorted(previous + [each[-1] for each in turnover.others], key=lambda e: e.step)
        furthest = {manifest_or_guess(each).finished_steps is None: each for each in kept}
        dropped = [each.path for each in previous if each not in furthest.values()]
        for path in dropped:
            # A crash must leave no half of it under a usable name.
            workspace = path.with_name(self.workspace(0, uuid.uuid4().hex).name)
            places.rename(path, workspace)
            places.remove(workspace)
        return [path.name for path in dropped]

    def _pack(self, history: list[Entry], options: CheckpointOptions) -> str:
        """Makes one previous-N of a history, whose audits may yet need all. Returns a warning."""
        *older, newest = history
        reason = why_another_job(newest, options) or "has trained less than an earlier one"
        kept = self._set_aside(newest, index.PREVIOUS)
        for entry in older:
            places.rename(entry.path, kept / entry.path.name)
        outcome = f"It is kept as {kept.name}, and is not resumed"
        return f"{newest.path} is of a job that {reason}. {outcome}"

    def ignore_past_rollbacks(self) -> None:
        """Call with a new state. Its term proves nothing, since terms repeat after a total loss."""
        self._past_rollbacks = None
        with contextlib.suppress(OSError):
            self._past_rollbacks = self._rollback_files()

    def is_spoiled(self, term: int, step: int) -> bool:
        """Returns whether a rollback since `ignore_past_rollbacks` has given up that state."""
        names = self._rollback_files()
        if self._past_rollbacks is None:  # The folder could not be read then.
            self._past_rollbacks = names
        found = (map(int, name.split("-")[1:3]) for name in names - self._past_rollbacks)
        return any(term <= last_term and step > sound_step for last_term, sound_step in found)

    def _rollback_files(self) -> set[str]:
        return {each.name for each in self.path.glob(f"{_SPOILED_PREFIX}-[0-9]*-[0-9]*-*")}

    def abandon(self, rollback: Rollback) -> list[str]:
        """Sets the checkpoints after the rollback's step aside. Returns warnings for the user."""
        name = f"{_SPOILED_PREFIX}-{rollback.term}-{rollback.step}-{uuid.uuid4().hex[:8]}"
        try:
            (self.path / name).touch()
        except Outage:
            raise
        except OSError:  # The renames matter more, and need no space.
            pass
        warnings = []
        # A previous-N would otherwise be chosen, once it is further than what is left.
        for entry in reversed(resumable_previous(self.options, set()) + self.in_use()):
            if entry.step > rollback.step:
                with contextlib.suppress(FileNotFoundError):  # Another replica was quicker.
                    kept = self._set_aside(entry, index.ABANDONED)
                    warnings.append(f"{entry.path} may be spoiled, and is kept as {kept.name}")
        return warnings

    def set_aside_damaged(self, entry: Entry, damage: str) -> list[str]:
        """Keeps a damaged checkpoint from being chosen again. Returns warnings for the user."""
        if not entry.path.exists():  # Another replica has moved it.
            return []
        outcome = "It is passed over"
        self.known_damaged.add(entry.path)
        if not self._is_only_read(entry):
            try:
                outcome = f"It is kept as {self._set_aside(entry, index.DAMAGED).name}"
                self.known_damaged.discard(entry.path)
            except OSError as error:
                outcome += f", and cannot be renamed: {error.strerror or error}"
        return [f"{entry.path} is damaged: {damage}. {outcome}"]

    def publish(
        self, written: Place, manifest: CheckpointManifest, fenced_by: str | None
    ) -> tuple[str, list[str]]:
        """Adds the manifest to a written checkpoint, and gives it its final name.

        That is `step-N`, or `fenced-N-ID` if `fenced_by` is an incarnation id. Returns where its
        files are, and warnings for the user.
        """
        step = manifest.step
        workspace, target = written.parent, self.published_path(step)
        _add_manifest(written, manifest)
        warnings = []
        if fenced_by:
            target = self.path / f"{index.FENCED}-{step}-{fenced_by}"
            if manifest.weights_only:  # It must not replace its own full checkpoint.
                target = target.with_name(f"{target.name}.export")
            warnings.append(f"step {step} is saved as {target}, since no quorum confirmed it")
            if target.exists():
                places.rename(target, workspace / "replaced")
        elif not manifest.weights_only and self._own_export(manifest):
            target = self.path / f"{index.FULL}-{step}"
        elif self.has_early_export(manifest):
            places.rename(target, workspace / "replaced")
        elif places.is_taken(target):
            warnings += self._free_name(Entry(target, index.PUBLISHED, step), manifest, workspace)
        places.rename(written, target)
        places.flush(self.path)
        self.known_damaged.discard(target)
        return places.files_of(written if isinstance(written, StorePath) else target), warnings

    def keep_disputed(self, written: Place, manifest: CheckpointManifest, replica: int) -> Place:
        """Like `publish`, but under a name that is never loaded. Returns the path."""
        _add_manifest(written, manifest)
        return _rename(written, self.path / f"{index.DISPUTED}-{manifest.step}-replica{replica}")

    def has_early_export(self, new: CheckpointManifest) -> bool:
        """Returns whether that step's export was written although its full checkpoint failed."""
        export = self._own_export(new)
        return export is not None and export.finished_steps is None

    def _own_export(self, new: CheckpointManifest) -> CheckpointManifest | None:
        """Returns the manifest of that step's export, if the same launch has published one."""
        entry = Entry(self.published_path(new.step), index.PUBLISHED, new.step)
        old = readable_manifest(entry) if entry in self.in_use() else None
        is_own = old and old.weights_only and (old.run, old.command) == (new.run, new.command)
        return old if is_own else None

    def _is_only_read(self, entry: Entry) -> bool:
        fallback = self.options.fallback
        return bool(fallback and fallback.load_only and entry.path.parent == fallback.path)

    def _adopt(self, loaded: Entry) -> list[str]:
        """Moves the safety checkpoints here, now that the job has checkpoints of its own."""
        assert self.options.fallback
        history = in_use_in(self.options.fallback, self.known_damaged)
        # On another disk they cannot be moved, and serve until the job has saved.
        with contextlib.suppress(OSError):
            if isinstance(self.path, Path):
                self.path.mkdir(parents=True, exist_ok=True)
            for entry in reversed(history if loaded in history else [loaded]):
                places.rename(entry.path, self.published_path(entry.step))
        return [f"training goes on from {loaded.path}, saved while checkpoints were off"]

    def _free_name(self, old: Entry, new: CheckpointManifest, workspace: Place) -> list[str]:
        """Moves away what has the name that a new checkpoint needs. Returns warnings for the user.

        It is deleted, with the workspace, only if the new checkpoint can stand in for it.
        """
        if old.path in self.known_damaged or not old.is_in_use():
            return [self._set_aside_and_explain(old, index.DAMAGED)]
        if is_foreign(old, self.options):
            return [self._set_aside_and_explain(old, index.PREVIOUS)]
        if manifest_or_guess(old).weights_only:
            return [self._set_aside_and_explain(old, index.EXPORT)]
        if not readable_manifest(old):
            return [self._set_aside_and_explain(old, index.ABANDONED)]
        if new.weights_only:
            self._set_aside(old, index.FULL)
        else:
            places.rename(old.path, workspace / "replaced")
        return []

    def _set_aside_and_explain(self, entry: Entry, kind: str) -> str:
        """Sets a checkpoint aside, and returns a warning that says why and under which name."""
        new_path = self._set_aside(entry, kind)
        return f"{entry.path} {_REASONS[kind]}, and is kept as {new_path.name}"

    def _set_aside(self, entry: Entry, kind: str) -> Place:
        """Renames a checkpoint to the first free of KIND-N, KIND-N-2 and so on. Returns that."""
        return _rename(entry.path, entry.path.with_name(f"{kind}-{entry.step}"))


def _unpack(previous: Entry) -> None:
    """Puts a previous-N back in use, with the older checkpoints inside it."""
    for entry in index.entries(previous.path):
        places.rename(entry.path, previous.path.with_name(entry.path.name))
    places.rename(previous.path, previous.path.with_name(f"{index.PUBLISHED}-{previous.step}"))


def _rename(checkpoint: Place, name: Place) -> Place:
    """Renames a checkpoint to the first free of NAME, NAME-2 and so on. Returns that."""
    numbered = (name.with_name(f"{name.name}-{number}") for number in itertools.count(2))
    target = next(each for each in itertools.chain([name], numbered) if not places.is_taken(each))
    places.rename(checkpoint, target)
    places.flush(target.parent)
    return target


def _add_manifest(checkpoint: Place, manifest: CheckpointManifest) -> None:
    if isinstance(checkpoint, StorePath):
        metadata = read_metadata(checkpoint)
        for key, item in metadata.storage_data.items():
            path = f"{checkpoint.location.partition('/')[2]}/{item.relative_path}"
            metadata.storage_data[key] = dataclasses.replace(item, relative_path=path)
        places.write(checkpoint / OUTER_METADATA, pickle.dumps(metadata))
    places.write(checkpoint / index.MANIFEST, manifest.as_json().encode())

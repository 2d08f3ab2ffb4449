"""Saves and loads through TorchTitan's own checkpoint manager, when the quorum says so."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from torchtitan.components.checkpoint import DATALOADER, CheckpointManager

from titan_elastic.adapters.titan_0_2.checkpoints.cursors import SlotCursors
from titan_elastic.adapters.titan_0_2.checkpoints.errors import Failure
from titan_elastic.adapters.titan_0_2.checkpoints.folder import CheckpointFolder
from titan_elastic.adapters.titan_0_2.checkpoints.loader import Loader
from titan_elastic.adapters.titan_0_2.checkpoints.writer import Ranks, Tidier, Write
from titan_elastic.config import ConfigError
from titan_elastic.ipc.trainer_messages import CheckpointFailed, TrainingFailed
from titan_elastic.job.checkpoint_index import PUBLISHED, CheckpointManifest, Damaged, check_size
from titan_elastic.protocol.messages import Ending
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.storage import LoadedCheckpoint


class TitanStorage:
    """Implements `Storage`. `replica/storage.py` says what the methods and attributes mean."""

    def __init__(
        self,
        config: Any,
        manager: CheckpointManager,
        context: RankContext,
        state: TrainingState,
        cursors: SlotCursors,
        extra: Mapping[str, Any],
    ) -> None:
        identity, agent = context.identity, context.agent
        self.saving_step = self.saved_step = self.failures = 0
        self.error, self.is_disk_error = "", False
        # Called when a checkpoint is written but not yet in its place.
        self.before_publishing: Callable[[int], None] = lambda step: None
        self._config = config
        self._manager = manager
        self._identity, self._agent = identity, agent
        self._intra_replica = context.intra_replica
        self._extra = extra
        self._folder = folder = CheckpointFolder(config, identity.launch_id, cursors.dp_world_size)
        self._ranks = ranks = Ranks(is_used=config.checkpoint.enable)
        self._tidier = Tidier(folder, identity.incarnation_id)
        self._loader = Loader(
            config, manager, folder, ranks, agent, state, cursors, manager.states[DATALOADER], extra
        )
        self._idle = threading.Event()
        self._idle.set()
        manager.states[DATALOADER] = cursors
        # The quorum decides when to save, and the folder what to keep.
        manager.interval, manager.keep_latest_k = 1, 0

    def wait_for_staging(self) -> None:
        try:
            self._manager.maybe_wait_for_staging()
        except Exception:  # The save fails with it, and records why.
            self._idle.wait()

    def loadable_step(self) -> int | None:
        return self._loader.loadable_step()

    def load(self, step: int) -> LoadedCheckpoint | None:
        self._idle.wait()
        try:
            loaded = self._loader.load(step)
        except ConfigError as refusal:
            if self._ranks.rank == 0:  # Another life of this replica would fare no better.
                self._agent.send(TrainingFailed(str(refusal)))
            raise
        if loaded:
            self.saved_step = loaded.step
        return loaded

    def save(
        self, step: int, positions: tuple[int, ...], ending: Ending | None, fenced: bool
    ) -> None:
        self._idle.wait()
        finishing = ending is Ending.FINISH
        note = CheckpointManifest(
            step=step,
            run=self._identity.launch_id,
            positions=list(positions),
            weights_only=finishing and self._config.checkpoint.last_save_model_only,
            finished_steps=self._config.training.steps if finishing else None,
            request=self._folder.request,
        )
        if self._is_needless(note, fenced):
            self.saved_step, self.error = step, ""
            return
        self.saving_step = step
        write = self._start(note, fenced, ending)
        if write.is_in_background and not ending:
            self._idle.clear()
            threading.Thread(target=self._conclude, args=(write,), daemon=True).start()
        else:
            self._conclude(write)

    def close(self) -> None:
        self._idle.wait()
        self._tidier.wait()

    def _is_needless(self, note: CheckpointManifest, fenced: bool) -> bool:
        return bool(
            self._intra_replica.broadcast(self._ranks.rank == 0 and self._is_on_disk(note, fenced))
        )

    def _is_on_disk(self, note: CheckpointManifest, fenced: bool) -> bool:
        """Above all, a replica that missed the end must not overwrite the result."""
        if note.step == 0:
            return True
        try:
            if not ((choice := self._folder.choose()) and choice.note.positions):
                return False
            for name, size in choice.note.sizes.items():
                check_size(choice.entry.path / name, size)
        except (OSError, ConfigError, Damaged):
            return False
        is_published = choice.entry.kind == PUBLISHED
        if choice.finishes_job and choice.note.finished_steps:
            return is_published or fenced
        if note.finished_steps:
            return False
        return choice.step >= note.step if fenced else is_published and choice.step == note.step

    def _start(self, note: CheckpointManifest, fenced: bool, ending: Ending | None) -> Write:
        self._tidier.wait(to_write=note.step)
        self._manager.states.update(self._extra)
        parts = self._manager, self._folder, self._ranks, self._identity, self._agent
        write = Write(*parts, note, fenced, bool(ending), self.before_publishing)
        write.start()
        return write

    def _conclude(self, write: Write) -> None:
        note = write.note
        try:
            failure = write.conclude()
            if failure and note.weights_only and not failure.is_the_disks:
                failure = self._save_in_full(write, failure)
            if failure:
                self._record(note, failure)
            else:
                self.saved_step, self.error = note.step, ""
                if self._ranks.rank == 0 and not write.fenced:
                    self._tidier.start(note.step)
        finally:
            self.saving_step = 0
            self._idle.set()

    def _save_in_full(self, export: Write, failure: Failure) -> Failure:
        """Keeps the work if the final export cannot be made. Returns the failure to report."""
        note = msgspec.structs.replace(export.note, weights_only=False, finished_steps=None)
        is_needed = not self._is_needless(note, export.fenced)
        if is_needed and (second := self._start(note, export.fenced, Ending.FINISH).conclude()):
            return second
        text = f"a full checkpoint stands in for the final export, which failed: {failure.text}"
        return replace(failure, text=text)

    def _record(self, note: CheckpointManifest, failure: Failure) -> None:
        self.error, self.is_disk_error = failure.text, failure.is_the_disks
        self.failures += 1
        if self._ranks.rank == 0:
            final = note.finished_steps is not None
            with contextlib.suppress(OSError):  # The agent may be gone.
                self._agent.send(CheckpointFailed(note.step, self.error, final))

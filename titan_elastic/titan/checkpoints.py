"""Saves and loads through TorchTitan's own checkpoint manager, when the quorum says so."""

import contextlib
import copy
import pickle
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.components.checkpoint import DATALOADER, TRAIN_STATE, CheckpointManager

from titan_elastic.protocol.messages import Action
from titan_elastic.replica.contracts import Restored
from titan_elastic.replica.seat import Seat
from titan_elastic.replica.siblings import Siblings
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.streams import SlotStreams
from titan_elastic.titan.checkpoint_folder import CheckpointFolder, Note

_AT_THE_START = pickle.dumps({})


@dataclass
class SlotCursors:
    """All slots' cursors, as plain TorchTitan would save them with that many data ranks."""

    streams: SlotStreams
    # This rank's `dp_rank` in each slot, and the number of them over all slots.
    dp_ranks: list[int]
    dp_world_size: int
    # Whether the loader's state has TorchTitan's usual form. Another is saved whole.
    usual_form: bool

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"world_size": self.dp_world_size}
        for dp_rank, cursor in zip(self.dp_ranks, self.streams.cursors, strict=True):
            key = f"dp_rank_{dp_rank}"
            unwrap = cursor and self.usual_form
            state[key] = pickle.loads(cursor or b"")[key] if unwrap else cursor or _AT_THE_START
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, dp_rank in enumerate(self.dp_ranks):
            key = f"dp_rank_{dp_rank}"
            cursor = None if state[key] == _AT_THE_START else state[key]
            if cursor and self.usual_form:
                cursor = pickle.dumps({key: cursor, "world_size": self.dp_world_size})
            self.streams.cursors[slot] = cursor


class Checkpoints:
    def __init__(
        self,
        config: Any,
        manager: CheckpointManager,
        seat: Seat,
        siblings: Siblings,
        state: TrainingState,
        cursors: SlotCursors,
        extra: Mapping[str, Any],
    ) -> None:
        self.saving = self.saved = self.failures = 0
        self.error, self.error_is_the_disks = "", False
        # Called when a checkpoint is written but not yet in its place.
        self.before_publishing: Callable[[int], None] = lambda step: None
        self._config = config
        self._manager = manager
        self._seat = seat
        self._siblings = siblings
        self._state = state
        self._untrained = copy.deepcopy(state.describe())
        self._cursors = cursors
        self._extra = extra
        self._folder = CheckpointFolder(config, seat.run)
        self._idle = threading.Event()
        self._idle.set()
        self._tidying: threading.Thread | None = None
        manager.states[DATALOADER] = cursors
        # The quorum decides when to save, and the folder what to keep.
        manager.interval, manager.keep_latest_k = 1, 0

    def wait_for_staging(self) -> None:
        self._manager.maybe_wait_for_staging()

    def newest(self) -> int | None:
        settings = self._config.checkpoint
        if note := self._folder.choose():
            restarts = TRAIN_STATE in settings.exclude_from_loading
            return 0 if restarts and not self._folder.is_ours(note) else note.step
        has_initial = settings.initial_load_path or settings.initial_load_in_hf
        return 0 if settings.enable and has_initial else None

    def load(self, step: int) -> Restored | None:
        self._idle.wait()
        manager, folder = self._manager, self._folder
        slots = len(self._cursors.dp_ranks)
        note = folder.choose()
        if note and folder.finishes_job(note):
            return Restored(note.step, (0,) * slots, finished=True)
        # A seed checkpoint has weights only, and this replica may have trained before.
        self._state.prepare(copy.deepcopy(self._untrained))
        keys = folder.keys(note) if note and note.step else set()
        for name, item in self._extra.items():
            manager.states.pop(name, None)
            if any(key.startswith(f"{name}.") for key in keys):
                manager.states[name] = item
        excluded = self._config.checkpoint.exclude_from_loading
        manager.exclude_from_loading = [] if note and folder.is_ours(note) else excluded
        # TorchTitan turns to `initial_load_path` only if its folder does not exist.
        manager.folder = str(folder.path if note else folder.path / "none")
        manager.load(note.step if note else -1)
        self.saved = step = manager.states[TRAIN_STATE].step
        positions = note.positions if note and len(note.positions) == slots else [0] * slots
        return Restored(step, tuple(positions), finished=False)

    def save(
        self, step: int, positions: tuple[int, ...], ending: Action | None, fenced: bool
    ) -> None:
        self._idle.wait()
        finishing = ending is Action.FINISH
        if self._siblings.share(self._is_needless(step, finishing)):
            self.saved, self.error = step, ""
            return
        note = Note(
            step=step,
            run=self._seat.run,
            positions=list(positions),
            weights_only=finishing and self._config.checkpoint.last_save_model_only,
            finished_steps=self._config.training.steps if finishing else None,
        )
        manager, started = self._manager, time.monotonic()
        manager.states.update(self._extra)
        manager.folder = str(self._folder.workspace(step, self._seat.token))
        manager.save_future = None
        self.saving = step
        self._idle.clear()
        written: Future[Any] = Future()
        try:
            manager.save(step, last_step=finishing)
            written.set_result(None)
        except (OSError, CheckpointException) as error:
            written.set_exception(error)
        (manager.save_future or written).add_done_callback(
            lambda future: self._conclude(note, future.exception(), started)
        )
        if ending:
            self._idle.wait()

    def close(self) -> None:
        self._idle.wait()
        if self._tidying:
            self._tidying.join()

    def _is_needless(self, step: int, finishing: bool) -> bool:
        """Above all, a replica that missed the end must not overwrite the result."""
        if self._siblings.rank:
            return False
        note = self._folder.choose()
        if note and self._folder.finishes_job(note) and note.finished_steps:
            return True
        return step == 0 or (not finishing and note is not None and note.step == step)

    def _conclude(self, note: Note, error: BaseException | None, started: float) -> None:
        try:
            if self._siblings.rank == 0:
                self._publish(note, error, started)
        finally:
            self.saving = 0
            self._idle.set()

    def _publish(self, note: Note, error: BaseException | None, started: float) -> None:
        workspace = self._folder.workspace(note.step, self._seat.token)
        if isinstance(error, CheckpointException):
            error = next(iter(error.failures.values()))[0]
        if error is None:
            try:
                self.before_publishing(note.step)
                self._folder.publish(workspace, note)
            except OSError as failure:
                error = failure
        if error is not None:
            shutil.rmtree(workspace, ignore_errors=True)
            while error.__context__ and not isinstance(error, OSError):
                error = error.__context__
            self.error, self.error_is_the_disks = str(error), isinstance(error, OSError)
            self.failures += 1
            final = note.finished_steps is not None
            self._seat.tell("checkpoint_failed", step=note.step, cause=str(error), final=final)
            return
        self.saved, self.error = note.step, ""
        self._seat.tell("checkpoint", step=note.step, seconds=time.monotonic() - started)
        if self._tidying:
            self._tidying.join()
        self._tidying = threading.Thread(target=self._tidy, args=(note.step,), daemon=True)
        self._tidying.start()

    def _tidy(self, step: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # An evicted writer may be tidying too.
            self._folder.tidy(step, self._seat.token)

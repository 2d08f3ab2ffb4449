"""Loads the checkpoint that rank 0 chooses, once the ranks have found it sound."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.components.checkpoint import (
    LR_SCHEDULER,
    OPTIMIZER,
    TRAIN_STATE,
    CheckpointManager,
)

from titan_elastic.adapters.titan_0_2.checkpoints.cursors import SlotCursors
from titan_elastic.adapters.titan_0_2.checkpoints.errors import in_words, root_cause
from titan_elastic.adapters.titan_0_2.checkpoints.files import saved_keys, verify
from titan_elastic.adapters.titan_0_2.checkpoints.folder import CheckpointFolder, Choice
from titan_elastic.adapters.titan_0_2.checkpoints.optimizer import (
    ConfiguredSettings,
    forget_unsaved_moments,
)
from titan_elastic.adapters.titan_0_2.checkpoints.writer import Ranks
from titan_elastic.config import ConfigError
from titan_elastic.job.checkpoint_index import DAMAGED, MANIFEST, METADATA, Damaged, Entry
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.storage import LoadedCheckpoint


def initial_path(config: Any) -> Path | None:
    """Returns where a job with no checkpoint of its own takes its first weights from."""
    settings = config.checkpoint
    if not (settings.enable and (settings.initial_load_path or settings.initial_load_in_hf)):
        return None
    return Path(settings.initial_load_path or config.model.hf_assets_path)


def _confirm_damage(checkpoint: Path, damage: str) -> None:
    """Raises OSError if this rank finds all files sound. Then the fault is another host's."""
    try:
        verify(checkpoint, rank=0, ranks=1)
    except (Damaged, FileNotFoundError):
        return
    raise OSError(
        f"{checkpoint} is sound, but for another rank {damage}. Every host needs that folder"
    )


@dataclass
class Loader:
    config: Any
    manager: CheckpointManager
    folder: CheckpointFolder
    ranks: Ranks
    agent: AgentLink
    state: TrainingState
    cursors: SlotCursors
    data_loader: Any
    # What a checkpoint may hold besides TorchTitan's states.
    extra: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._untrained = copy.deepcopy(self.state.describe())
        self._configured = ConfiguredSettings(self.manager.states[LR_SCHEDULER])

    def loadable_step(self) -> int | None:
        """Returns 0 if the folder is in no state to go on from, so that only a load refuses."""
        try:
            return self._step_of(self.folder.choose())
        except (OSError, ConfigError):
            return 0

    def load(self, step: int) -> LoadedCheckpoint | None:
        """Call on all ranks, which return or raise alike."""
        if step != self._on_rank_0(self.loadable_step):
            return None
        choice = self._on_rank_0(self.folder.choose)
        if step != self._step_of(choice):
            return None
        if choice is None:
            return self._load_initial()
        entry, slots = choice.entry, len(self.cursors.dp_ranks)
        try:
            self._together(lambda: verify(entry.path, self.ranks.rank, self.ranks.size))
            self._on_rank_0(lambda: self.folder.check_streams(choice))
        except (Damaged, FileNotFoundError) as error:
            damage = str(error)
            self._on_rank_0(lambda: _confirm_damage(entry.path, damage))
            self._on_rank_0(lambda: self._set_aside(entry, damage))
            return None
        if not choice.finishes_job:
            loaded = self._read(entry.path, choice.excluded, weights_only=not entry.step)
            if loaded != step:
                raise ConfigError(f"{entry.path} holds step {loaded}. Rename it to step-{loaded}")
        self._on_rank_0(lambda: self._go_on_from(choice))
        positions = choice.note.positions
        if choice.finishes_job or len(positions) != slots:
            positions = [0] * slots
        return LoadedCheckpoint(step, tuple(positions), is_final=choice.finishes_job)

    def _step_of(self, choice: Choice | None) -> int | None:
        if choice:
            return choice.step
        return 0 if initial_path(self.config) else None

    def _load_initial(self) -> LoadedCheckpoint:
        settings, path = self.config.checkpoint, initial_path(self.config)
        assert path
        if self._on_rank_0(lambda: (path / MANIFEST).exists() or (path / METADATA).exists()):
            try:
                self._together(lambda: verify(path, self.ranks.rank, self.ranks.size))
            except Damaged as damage:
                reason = f"checkpoint.initial_load_path: {path} is damaged: {damage}"
                raise ConfigError(reason) from None
        excluded, weights_only = settings.exclude_from_loading, settings.initial_load_model_only
        step = self._read(path, excluded, weights_only, is_initial=True)
        return LoadedCheckpoint(step, (0,) * len(self.cursors.dp_ranks), is_final=False)

    def _read(
        self, path: Path, excluded: list[str], weights_only: bool, is_initial: bool = False
    ) -> int:
        """Replaces the state, and returns the step that all ranks are then at."""
        manager, settings = self.manager, self.config.checkpoint
        keys = frozenset() if weights_only else self._on_rank_0(lambda: saved_keys(path))
        # A seed checkpoint has weights only, and this replica may have trained before.
        self.state.prepare(copy.deepcopy(self._untrained))
        for name, item in self.extra.items():
            manager.states.pop(name, None)
            if any(key.startswith(f"{name}.") for key in keys):
                manager.states[name] = item
        if not (weights_only or OPTIMIZER in excluded):
            forget_unsaved_moments(manager.states[OPTIMIZER], keys)
        manager.exclude_from_loading = excluded
        # TorchTitan loads from a path of any name only if its folder does not exist.
        manager.folder = str(path / "no-such-folder")
        manager.initial_load_path, manager.initial_load_model_only = str(path), weights_only
        manager.initial_load_in_hf = is_initial and settings.initial_load_in_hf
        manager.initial_load_in_hf_quantized = is_initial and settings.initial_load_in_hf_quantized
        try:
            manager.load()
        except CheckpointException as error:
            cause = root_cause(error)
            is_lasting = isinstance(cause, ImportError | ValueError) or "Missing key" in str(cause)
            kind = ConfigError if is_lasting else RuntimeError
            raise kind(f"cannot load {path}: {in_words(cause)}") from error
        self._together(lambda: self.cursors.check_workers(self.data_loader))
        self._warn(self._configured.apply())
        steps = self.ranks.gather(manager.states[TRAIN_STATE].step)
        if len(set(steps)) > 1:
            raise RuntimeError(f"the ranks are at different steps after loading {path}: {steps}")
        return int(steps[0])

    def _set_aside(self, entry: Entry, damage: str) -> None:
        if not entry.path.exists():  # Another replica has moved it.
            return
        fate = "It is passed over"
        self.folder.shunned.add(entry.path)
        if not self.config.checkpoint.load_only:
            try:
                fate = f"It is kept as {self.folder.set_aside(entry, DAMAGED).name}"
                self.folder.shunned.discard(entry.path)
            except OSError as error:
                fate += f", and cannot be renamed: {error.strerror}"
        self._warn([f"{entry.path} is damaged: {damage}. {fate}"])

    def _go_on_from(self, choice: Choice) -> None:
        try:
            self._warn(self.folder.go_on_from(choice))
        except OSError as error:
            reason = f"cannot set aside the checkpoints after step {choice.step}: {error}"
            raise ConfigError(reason) from error

    def _warn(self, news: list[str]) -> None:
        for text in news if self.ranks.rank == 0 else ():
            self.agent.warn(text)

    def _on_rank_0(self, action: Callable[[], Any]) -> Any:
        return self._together(lambda: None if self.ranks.rank else action())[0]

    def _together(self, action: Callable[[], Any]) -> list[Any]:
        """Returns what `action` gave on each rank. If it raises on one, all raise."""
        result = error = None
        try:
            result = action()
        except (OSError, ConfigError, Damaged) as raised:
            error = raised
        results, errors = zip(*self.ranks.gather((result, error)), strict=True)
        if error := next(filter(None, errors), None):
            raise error
        return list(results)

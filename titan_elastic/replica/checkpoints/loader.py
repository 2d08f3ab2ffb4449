"""Loads the checkpoint that rank 0 chooses, once the ranks have verified its files."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed.checkpoint.api import CheckpointException

from titan_elastic.config import ConfigError
from titan_elastic.ipc.trainer_messages import Waiting
from titan_elastic.job.checkpoint_index import MANIFEST, METADATA, SAFETY_FOLDER, Damaged
from titan_elastic.job.code.digests import changed_modules
from titan_elastic.job.object_store.client import Outage
from titan_elastic.job.places import Place
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.checkpoints.choice import (
    Choice,
    changed_settings,
    check_fits,
    check_initial_cursors,
)
from titan_elastic.replica.checkpoints.errors import describe_error, root_cause
from titan_elastic.replica.checkpoints.folder import CheckpointFolder
from titan_elastic.replica.checkpoints.group import CheckpointGroup
from titan_elastic.replica.checkpoints.integrity import saved_keys, verify
from titan_elastic.replica.storage import LoadedCheckpoint, Serializer

_OUTAGE_INTERVAL = 1.0


@dataclass(eq=False)
class CheckpointLoader:
    """The loading half of `FolderStorage`. Only rank 0 lists the folder or renames in it."""

    agent: AgentLink
    group: CheckpointGroup
    folder: CheckpointFolder
    serializer: Serializer
    # The number of slots in the job.
    slots: int

    def loadable_step(self) -> int | None:
        """Returns the step that a load would give, or None if there is nothing to load.

        It never raises. For a folder that cannot be used it returns 0, and `load(0)` then raises.
        It also does if there is only another job's safety checkpoint, which `load` sets aside. So
        only a replica that the quorum has told to start the history ever does that.
        """
        try:
            step = self._step_of(self.folder.choose())
            return 0 if step is None and self.folder.needs_room() else step
        except (OSError, ConfigError):
            return 0

    def load(self, step: int) -> LoadedCheckpoint | None:
        """Loads the chosen checkpoint. Call it on all ranks, which return or raise alike.

        Returns None, with the state untouched, if that is damaged, is no longer of `step`, or is
        in a store that is out. Raises `ConfigError` for what the user must mend.
        """
        group = self.group
        try:
            if step != group.run_on_rank_0(self.loadable_step):
                return None
            group.run_on_rank_0(lambda: self._warn(self.folder.make_room()))
            choice: Choice | None = group.run_on_rank_0(self.folder.choose)
            if step != self._step_of(choice) or (choice and not self._verify_or_set_aside(choice)):
                return None
            if choice is None:
                self._verify_initial()
        except Outage as outage:
            self.pause_for(outage)
            return None
        if choice is None:
            return self._load_initial()
        if not choice.finishes_job:
            path, is_seed = choice.entry.path, choice.entry.step == 0
            changed = changed_settings(choice.manifest, self.folder.options)
            try:
                loaded = self._read(path, choice.excluded, weights_only=is_seed, changed=changed)
            except ConfigError as refusal:
                if path.parent.name != SAFETY_FOLDER:
                    raise
                raise ConfigError(f"{refusal}. To start anew, move {path.parent} away") from refusal
            if loaded != step:
                raise ConfigError(f"{path} holds step {loaded}. Rename it to step-{loaded}")
            if modules := changed_modules(self.folder.options.code, choice.manifest.code):
                self._warn([f"the code has changed since {path.name} was saved, in {modules}"])
        group.run_on_rank_0(lambda: self._make_newest(choice))
        positions = choice.manifest.positions
        if choice.finishes_job or len(positions) != self.slots:
            positions = [0] * self.slots
        return LoadedCheckpoint(step, tuple(positions), is_final=choice.finishes_job)

    def pause_for(self, outage: Outage) -> None:
        """Call it before another try, where the job cannot go on without its store."""
        if self.group.rank == 0:
            self.agent.send(Waiting(f"the checkpoints are needed, and {outage}"))
        time.sleep(_OUTAGE_INTERVAL)

    def _step_of(self, choice: Choice | None) -> int | None:
        if choice:
            return choice.step
        return 0 if self.folder.options.initial_path else None

    def _verify_or_set_aside(self, choice: Choice) -> bool:
        """Returns whether the checkpoint is intact. If it is not, it is set aside."""
        group, entry = self.group, choice.entry
        try:
            self._verify(entry.path)
            group.run_on_rank_0(lambda: check_fits(choice, self.folder.options))
        except (Damaged, FileNotFoundError) as error:
            damage = str(error)
            group.run_on_rank_0(lambda: _confirm_damage(entry.path, damage))
            group.run_on_rank_0(lambda: self._warn(self.folder.set_aside_damaged(entry, damage)))
            return False
        return True

    def _verify(self, checkpoint: Place) -> None:
        self.group.run_on_all(lambda: verify(checkpoint, self.group.rank, self.group.size))

    def _verify_initial(self) -> None:
        options = self.folder.options
        path = options.initial_path
        assert path
        # Weights that were downloaded from Hugging Face have neither file.
        if self.group.run_on_rank_0(
            lambda: (path / MANIFEST).exists() or (path / METADATA).exists()
        ):
            try:
                self._verify(path)
                self.group.run_on_rank_0(lambda: check_initial_cursors(options))
            except Damaged as damage:
                reason = f"checkpoint.initial_load_path: {path} is damaged: {damage}"
                raise ConfigError(reason) from None

    def _load_initial(self) -> LoadedCheckpoint:
        """Loads `initial_path`, for a job whose own folder has no checkpoint."""
        options = self.folder.options
        path = options.initial_path
        assert path
        step = self._read(path, options.excluded, options.initial_weights_only, is_initial=True)
        return LoadedCheckpoint(step, (0,) * self.slots, is_final=False)

    def _read(
        self,
        path: Place,
        excluded: Sequence[str],
        weights_only: bool,
        is_initial: bool = False,
        changed: Sequence[str] = (),
    ) -> int:
        """Replaces the training state, and returns the step that all ranks are then at."""
        group = self.group
        keys = frozenset() if weights_only else group.run_on_rank_0(lambda: saved_keys(path))
        try:
            step = self.serializer.read(path, keys, excluded, weights_only, is_initial, changed)
        except CheckpointException as error:
            cause = root_cause(error)
            reason = f"cannot load {path}: {describe_error(cause)}"
            # These would happen again in a replacement, so the job is refused.
            if isinstance(cause, ImportError | ValueError) or "Missing key" in str(cause):
                raise ConfigError(reason) from error
            raise RuntimeError(reason) from error
        self._warn(group.run_on_all(self.serializer.reconcile_with_config)[0])
        steps = group.gather(step)
        if len(set(steps)) > 1:
            raise RuntimeError(f"the ranks are at different steps after loading {path}: {steps}")
        return int(step)

    def _make_newest(self, choice: Choice) -> None:
        try:
            self._warn(self.folder.make_newest(choice))
        except Outage:  # The replica is replaced, and the next one waits.
            raise
        except OSError as error:
            reason = f"cannot set aside the checkpoints after step {choice.step}: {error}"
            raise ConfigError(reason) from error

    def _warn(self, warnings: list[str]) -> None:
        if self.group.rank == 0:
            for warning in warnings:
                self.agent.warn(warning)


def _confirm_damage(checkpoint: Place, damage: str) -> None:
    """Verifies all files on this rank, and raises OSError if they are intact.

    The fault then lies with the host of the rank that found damage, and not with the checkpoint.
    """
    try:
        verify(checkpoint, rank=0, ranks=1)
    except (Damaged, FileNotFoundError):
        return
    raise OSError(
        f"{checkpoint} is sound, but for another rank {damage}. Every host needs that folder"
    )

"""Writes and reads the training state through TorchTitan's own checkpoint manager."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful
from torch.utils._pytree import tree_leaves

from titan_elastic.adapters.titan.checkpoints.optimizer import ConfiguredSettings, Loaded
from titan_elastic.adapters.titan.checkpoints.supplement import Supplements
from titan_elastic.adapters.titan.other_state import SCHEDULE, TRAINER, has_titans_load
from titan_elastic.compat.dtensor import is_partial
from titan_elastic.config import ConfigError
from titan_elastic.job import places
from titan_elastic.job.places import Place
from titan_elastic.replica.checkpoints.options import (
    DATALOADER,
    LR_SCHEDULER,
    OPTIMIZER,
    TRAIN_STATE,
)
from titan_elastic.replica.data.cursor import Cursor
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.optimizers import with_inner
from titan_elastic.replica.state import TrainingState


@dataclass(eq=False)
class TitanCursors:
    """Takes the data loader's place in the checkpoint manager. A subclass is the `Stateful`.

    The rest of data rank N's cursor is saved beside its loader's state, under the key `trail_N`.
    Plain TorchTitan ignores it.
    """

    streams: SlotStreams
    # For each slot, the number that this rank has among the data ranks of the whole job.
    dp_ranks: Sequence[int]
    # During a load, the keys of the checkpoint.
    saved_keys: Set[str] | None = field(default=None, init=False)

    @contextmanager
    def loading(self, keys: Set[str]) -> Iterator[None]:
        """Has `state_dict` ask only for what a checkpoint with these keys holds."""
        self.saved_keys = keys
        try:
            yield
        finally:
            self.saved_keys = None

    def loader_states(self) -> list[bytes | None]:
        return [cursor.now.state for cursor in self.streams.cursors]

    def trails(self) -> dict[str, Any]:
        return {
            f"trail_{dp_rank}": cursor.trail
            for dp_rank, cursor in zip(self.dp_ranks, self.streams.saved_cursors(), strict=True)
            if self.saved_keys is None or f"{DATALOADER}.trail_{dp_rank}" in self.saved_keys
        }

    def load_cursor(self, slot: int, loader_state: bytes | None, saved: Mapping[str, Any]) -> None:
        trail = saved.get(f"trail_{self.dp_ranks[slot]}")
        self.streams.cursors[slot] = Cursor.saved(loader_state, trail)


class TitanSerializer(ABC):
    """Implements `Serializer`. `replica/storage.py` says what each method does."""

    def __init__(
        self,
        section: Any,
        manager: Any,
        state: TrainingState,
        cursors: Any,
        extra_states: Mapping[str, Any],
    ) -> None:
        """`extra_states` is what a checkpoint holds besides TorchTitan's own states, by name."""
        self._section = section
        self._manager = manager
        self._state = state
        self._cursors = cursors
        self._extra_states = extra_states
        self._untrained = state.describe().copy()
        self._supplements = Supplements(state)
        self._optimizers = manager.states[OPTIMIZER]
        self._configured = ConfiguredSettings(manager.states[LR_SCHEDULER])
        self._loaded = Loaded()
        # The manager saves the cursors of all slots in place of this replica's own loader.
        self._own_loader, manager.states[DATALOADER] = manager.states[DATALOADER], cursors
        # The quorum decides when to save, and `FolderStorage` what to keep.
        manager.interval, manager.keep_latest_k, manager.load_only = 1, 0, False

    def rehearse(self) -> None:
        with self._adding_no_moments():
            self._optimizer_entry()
            for name, state in self._manager.states.items():
                if isinstance(state, Stateful) and name != OPTIMIZER:
                    state.state_dict()

    def write(self, checkpoint: Place, step: int, is_export: bool) -> None:
        manager = self._manager
        manager.states.update(self._extra_states)
        manager.folder, manager.save_future = str(checkpoint.parent), None
        manager._create_checkpoint_id = lambda *_: places.files_of(checkpoint)
        if is_export:
            manager.save(step, last_step=True)
            return
        with self._adding_no_moments():
            entry = self._optimizer_entry()
        manager.states[OPTIMIZER] = entry.get(OPTIMIZER, {})
        try:
            manager.save(step, last_step=False)
        finally:
            manager.states[OPTIMIZER] = self._optimizers
        # Not sooner: a rank whose disk is full would leave the others in TorchTitan's collectives.
        titans = {**entry, TRAIN_STATE: manager.states[TRAIN_STATE].state_dict()}
        self._supplements.write(checkpoint, titans, self._configured.groups)
        if not self.is_writing_in_background():
            self._supplements.upload()

    def is_writing_in_background(self) -> bool:
        return self._manager.save_future is not None

    def wait_for_staging(self) -> None:
        self._manager.maybe_wait_for_staging()

    def wait_for_write(self) -> None:
        try:
            self._manager.save_future.result()
            self._supplements.upload()
        finally:
            self._supplements.staged = None
            self._forget_staging()  # Or a failed staging would raise in the next step.

    def read(
        self,
        checkpoint: Place,
        keys: Set[str],
        excluded: Sequence[str],
        weights_only: bool,
        is_initial: bool,
        changed: Sequence[str],
    ) -> int:
        manager, section = self._manager, self._section
        header, needed_for = None, ""
        if not (weights_only or OPTIMIZER in excluded):
            header, needed_for = self._supplements.find(checkpoint)
        if needed_for:
            raise ConfigError(
                f"{checkpoint} has {needed_for}. It loads only into the same model and optimizer, "
                "on replicas of the same shape and kind of device. Otherwise start the optimizer "
                'over with checkpoint.exclude_from_loading = ["optimizer"]'
            )
        left_out = list(excluded)
        if header:
            left_out += [LR_SCHEDULER, TRAIN_STATE]
            # A load of the user's own may restore more than can be seen from here.
            if has_titans_load(self._optimizers) or not header["has_titans_optimizer"]:
                left_out.append(OPTIMIZER)
        # A seed checkpoint has weights only, and this replica may have trained before.
        self._state.prepare(self._untrained.copy())
        # torch refuses a load that asks for anything which the checkpoint lacks.
        for name, extra in self._extra_states.items():
            manager.states.pop(name, None)
            if any(key.startswith(f"{name}.") for key in keys):
                manager.states[name] = extra
        manager.exclude_from_loading = list(dict.fromkeys(left_out))
        # TorchTitan loads from a path of any name only if its own folder does not exist.
        manager.folder = f"{os.devnull}/no-such-folder"
        manager.initial_load_path = places.files_of(checkpoint)
        manager.initial_load_model_only = weights_only
        manager.initial_load_in_hf = is_initial and section.initial_load_in_hf
        manager.initial_load_in_hf_quantized = is_initial and section.initial_load_in_hf_quantized
        has_moments = not (weights_only or OPTIMIZER in left_out)
        with self._loading(keys, has_moments), self._cursors.loading(keys):
            self._load()
        if header:
            objects = {TRAIN_STATE: TRAINER, LR_SCHEDULER: SCHEDULE}
            self._supplements.read(checkpoint, [objects.get(name, "") for name in excluded])
        has_last_rates = any(key.startswith(f"{LR_SCHEDULER}._last_lr") for key in keys)
        self._loaded = Loaded(
            changed,
            has_rates=bool(header or has_last_rates)
            and not {OPTIMIZER, LR_SCHEDULER} & {*excluded},
            configured=header and header["notes"],
        )
        return int(manager.states[TRAIN_STATE].state_dict()["step"])

    def reconcile_with_config(self) -> list[str]:
        return self._configured.reapply(self._loaded)

    def _optimizer_entry(self) -> dict[str, Any]:
        """Returns the optimizers' state under its key, unless torch cannot save it."""
        try:
            state = self._optimizers.state_dict()
        except (NotImplementedError, KeyError):  # It has lists, or keys that are no parameters.
            return {}
        return {} if any(map(is_partial, tree_leaves(state))) else {OPTIMIZER: state}

    @contextmanager
    def _adding_no_moments(self) -> Iterator[None]:
        """Surrounds a call of the optimizers' `state_dict`, which makes up moments that they lack.

        The replica that saves would then differ from the others. torch takes a step for that unless
        the optimizer has an entry for some parameter. TorchTitan 0.4 takes one anyway, so the
        optimizers' hooks are off meanwhile, and what they count is put back.
        """
        unused = [
            (optimizer, parameter)
            for optimizer in self._state.optimizers
            if optimizer is not self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if not optimizer.state.get(parameter)
        ]
        for optimizer, parameter in unused:
            if len(with_inner([optimizer])) > 1:  # A step would change the moments of the inner.
                optimizer.state[parameter] = {"is_wrapped": 1}
            elif not optimizer.state:
                optimizer.state[parameter] = {}
        hooks: list[tuple[Any, Any]] = [
            (registry, registry.copy())
            for each in self._state.optimizers
            if hasattr(each, "_optimizer_step_pre_hooks")  # A wrapper may skip torch's constructor.
            for registry in (each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks)
        ]
        for registry, _ in hooks:
            registry.clear()
        try:
            with self._state.optimizer_states.keeping_settings() if unused else nullcontext():
                yield
        finally:
            for registry, registered in hooks:
                registry.update(registered)
            for optimizer, parameter in unused:
                optimizer.state.pop(parameter, None)

    def _load(self) -> None:
        self._manager.load()

    @abstractmethod
    def _forget_staging(self) -> None: ...

    @abstractmethod
    def _loading(self, keys: Set[str], has_moments: bool) -> AbstractContextManager[None]:
        """Surrounds the load of a checkpoint with these keys, with or without the optimizer."""

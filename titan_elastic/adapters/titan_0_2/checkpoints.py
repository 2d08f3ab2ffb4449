"""What is particular to TorchTitan 0.2.2's checkpoints: the loaders' state, and its manager."""

import pickle
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.components.checkpoint import CheckpointManager

from titan_elastic.adapters.titan.checkpoints.serializer import TitanCursors, TitanSerializer
from titan_elastic.config import ConfigError
from titan_elastic.job import places
from titan_elastic.replica.checkpoints.options import OPTIMIZER

# What a checkpoint holds for a stream that has not been read yet.
_AT_THE_START = pickle.dumps({})


@dataclass
class SlotCursors(TitanCursors):
    """Saves all slots' cursors as plain TorchTitan would save the loaders of that many data ranks.

    For example, with 2 slots of 2 data ranks, a replica's second data rank saves the keys
    `dp_rank_1` and `dp_rank_3`.
    """

    # The number of data ranks over all slots.
    dp_world_size: int
    # Whether the loader's state has TorchTitan's usual form, {"dp_rank_N": ..., "world_size": ...}.
    # If not, the whole pickled state is saved under "dp_rank_N".
    has_usual_form: bool

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"world_size": self.dp_world_size, **self.trails()}
        for dp_rank, cursor in zip(self.dp_ranks, self.loader_states(), strict=True):
            key = f"dp_rank_{dp_rank}"
            if not cursor:
                state[key] = _AT_THE_START
            elif self.has_usual_form:
                state[key] = pickle.loads(cursor)[key]
            else:
                state[key] = cursor
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, dp_rank in enumerate(self.dp_ranks):
            key = f"dp_rank_{dp_rank}"
            cursor = None if state[key] == _AT_THE_START else state[key]
            if cursor and self.has_usual_form:
                cursor = pickle.dumps({key: cursor, "world_size": self.dp_world_size})
            self.load_cursor(slot, cursor, state)

    def check_loader_workers(self, loader: Any) -> None:
        """Raises `ConfigError` if the cursors are for another number of loader workers."""
        if not (self.has_usual_form and isinstance(loader, StatefulDataLoader)):
            return
        for dp_rank, cursor in zip(self.dp_ranks, self.loader_states(), strict=True):
            state = pickle.loads(pickle.loads(cursor)[f"dp_rank_{dp_rank}"]) if cursor else {}
            saved = len(state.get("_snapshot", {}).get("_worker_snapshots", ()))
            if state and saved != loader.num_workers:
                raise ConfigError(
                    f"training.dataloader.num_workers is {loader.num_workers}, but the checkpoint "
                    f"has cursors for {saved}. Set it to {saved}, or start the data over with "
                    'checkpoint.exclude_from_loading = ["dataloader"]'
                )


def enabled(disabled_manager: Any, section: Any) -> CheckpointManager:
    """Returns a manager for the safety checkpoints of a job whose own manager is turned off."""
    nothing: Any = None
    manager = CheckpointManager(nothing, [], nothing, nothing, {}, section, sd_adapter=None)
    manager.states = disabled_manager.states
    return manager


class ManagerSerializer(TitanSerializer):
    def reconcile_with_config(self) -> list[str]:
        self._cursors.check_loader_workers(self._own_loader)
        return super().reconcile_with_config()

    @torch.no_grad()
    def _load(self) -> None:
        manager = self._manager
        if places.is_url(manager.initial_load_path):  # `load` would look for it on the disk.
            states = manager._states_to_load(manager.initial_load_model_only)
            manager.dcp_load(states, manager.initial_load_path, from_hf=False, from_quantized=False)
        else:
            manager.load()

    def _forget_staging(self) -> None:
        self._manager.staging = False

    @contextmanager
    def _loading(self, keys: Set[str], has_moments: bool) -> Iterator[None]:
        if has_moments:
            _forget_unsaved_moments(self._manager.states[OPTIMIZER], keys)
        yield


def _forget_unsaved_moments(optimizers: Any, keys: Set[str]) -> None:
    """Drops the optimizer state that a checkpoint with these keys lacks.

    A parameter that never had a gradient has none saved, and torch would fail on the missing keys.
    """
    unsaved = {
        id(value)
        for key, value in optimizers.state_dict().items()
        if f"{OPTIMIZER}.{key}" not in keys
    }
    for optimizer in optimizers:
        for parameter, state in list(optimizer.state.items()):
            if all(id(value) in unsaved for value in state.values()):
                del optimizer.state[parameter]
        if not optimizer.state:  # Or torch would make up all moments again.
            optimizer.state[optimizer.param_groups[0]["params"][0]] = {}

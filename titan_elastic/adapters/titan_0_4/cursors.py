"""Converts between the slots' cursors and the loader state in a checkpoint of TorchTitan 0.4."""

import contextlib
import pickle
from collections.abc import Iterator, Set
from typing import Any

from torchtitan.components.data import GrainDataLoader

from titan_elastic.adapters.titan_0_4.data import SlotLoaders
from titan_elastic.replica.checkpoints.options import DATALOADER
from titan_elastic.replica.data.streams import SlotStreams


class SlotCursors:
    """Takes the data loader's place in the checkpoint manager.

    It saves the cursor of data rank N twice. `cursor_N` is the pickled state, which we load.
    `dp_rank_N` is Grain's nested state, which plain TorchTitan loads. Only a loader can say which
    keys that has, so one is built for each slot when a checkpoint has nothing else.
    """

    def __init__(self, streams: SlotStreams, loaders: SlotLoaders, own_loader: Any) -> None:
        self._streams, self._loaders = streams, loaders
        self._is_grain = type(own_loader).state_dict is GrainDataLoader.state_dict
        self._dp_ranks = [loaders.dp_rank(slot) for slot in range(len(streams.cursors))]
        # During a load, the keys of the checkpoint.
        self._saved_keys: Set[str] | None = None
        # By slot, the keys of its loader's state, for a load from plain TorchTitan's checkpoint.
        self._state_keys: dict[int, list[str]] = {}

    @contextlib.contextmanager
    def loading(self, keys: Set[str]) -> Iterator[None]:
        """Has `state_dict` ask only for what a checkpoint with these keys holds."""
        self._saved_keys = keys
        try:
            yield
        finally:
            self._saved_keys = None

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for slot, dp_rank in enumerate(self._dp_ranks):
            key, cursor = f"cursor_{dp_rank}", self._streams.cursors[slot]
            if self._saved_keys is None:
                state[key] = cursor or b""
                state |= pickle.loads(cursor) if cursor and self._is_grain else {}
            elif f"{DATALOADER}.{key}" in self._saved_keys:
                state[key] = b""
            else:
                with contextlib.closing(self._loaders.build(slot)) as loader:
                    state |= (unread := loader.state_dict())
                self._state_keys[slot] = list(unread)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, dp_rank in enumerate(self._dp_ranks):
            if (cursor := state.get(f"cursor_{dp_rank}")) is None:
                cursor = pickle.dumps({key: state[key] for key in self._state_keys[slot]})
            self._streams.cursors[slot] = cursor or None

"""What is particular to TorchTitan 0.4's checkpoints: the loaders' state, and its manager."""

import pickle
from collections.abc import Iterator, Set
from contextlib import closing, contextmanager
from typing import Any

from torchtitan.components.checkpointer import MODEL
from torchtitan.components.data import GrainDataLoader

from titan_elastic.adapters.titan.checkpoints.serializer import TitanCursors, TitanSerializer
from titan_elastic.adapters.titan_0_4.data import SlotLoaders
from titan_elastic.job.places import Place
from titan_elastic.replica.checkpoints.options import DATALOADER
from titan_elastic.replica.data.streams import SlotStreams


class SlotCursors(TitanCursors):
    """Saves the cursor of data rank N twice.

    `cursor_N` is the pickled state, which we load. `dp_rank_N` is Grain's nested state, which plain
    TorchTitan loads. Only a loader can say which keys that has, so one is built for each slot when
    a checkpoint has nothing else.
    """

    def __init__(self, streams: SlotStreams, loaders: SlotLoaders, own_loader: Any) -> None:
        super().__init__(streams, [loaders.dp_rank(slot) for slot in range(len(streams.cursors))])
        self._loaders = loaders
        self._is_grain = type(own_loader).state_dict is GrainDataLoader.state_dict
        # By slot, the keys of its loader's state, for a load from plain TorchTitan's checkpoint.
        self._state_keys: dict[int, list[str]] = {}

    def state_dict(self) -> dict[str, Any]:
        state, saved_keys = self.trails(), self.saved_keys
        for slot, dp_rank in enumerate(self.dp_ranks):
            key, cursor = f"cursor_{dp_rank}", self.loader_states()[slot]
            if saved_keys is None:
                state[key] = cursor or b""
                state |= pickle.loads(cursor) if cursor and self._is_grain else {}
            elif f"{DATALOADER}.{key}" in saved_keys:
                state[key] = b""
            else:
                with closing(self._loaders.build(slot)) as loader:
                    state |= (unread := loader.state_dict())
                self._state_keys[slot] = list(unread)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, dp_rank in enumerate(self.dp_ranks):
            if (cursor := state.get(f"cursor_{dp_rank}")) is None:
                cursor = pickle.dumps({key: state[key] for key in self._state_keys[slot]})
            self.load_cursor(slot, cursor or None, state)


class ManagerSerializer(TitanSerializer):
    """The manager gives moments to each parameter that has none, as one that never had a gradient.

    They are dropped again after a load, or a resumed job would differ from one that ran.
    """

    def write(self, checkpoint: Place, step: int, is_export: bool) -> None:
        try:
            super().write(checkpoint, step, is_export)
        finally:
            if self._section.async_mode == "disabled":  # It may hold copies, which hooks have made.
                self._manager.states[MODEL].cached_state_dict = {}

    def wait_for_write(self) -> None:
        try:
            super().wait_for_write()
        finally:
            self._manager.save_future = None  # Or its failure would be raised again at the end.

    def _forget_staging(self) -> None:
        self._manager.staging_future = None

    @contextmanager
    def _loading(self, keys: Set[str], has_moments: bool) -> Iterator[None]:
        yield
        for optimizer in self._state.optimizers:
            for parameter, state in list(optimizer.state.items()):
                if "step" in state and not state["step"]:
                    del optimizer.state[parameter]

"""The data streams' cursors, as a checkpoint holds them."""

import pickle
from dataclasses import dataclass
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader

from titan_elastic.config import ConfigError
from titan_elastic.replica.streams import SlotStreams

_AT_THE_START = pickle.dumps({})


@dataclass
class SlotCursors:
    """All slots' cursors, as plain TorchTitan would save them with that many data ranks."""

    streams: SlotStreams
    # This rank's `dp_rank` in each slot, and the number of them over all slots.
    dp_ranks: list[int]
    dp_world_size: int
    # Whether the loader's state has TorchTitan's usual form. Another is saved whole.
    has_usual_form: bool

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"world_size": self.dp_world_size}
        for dp_rank, cursor in zip(self.dp_ranks, self.streams.cursors, strict=True):
            key = f"dp_rank_{dp_rank}"
            unwrap = cursor and self.has_usual_form
            state[key] = pickle.loads(cursor or b"")[key] if unwrap else cursor or _AT_THE_START
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, dp_rank in enumerate(self.dp_ranks):
            key = f"dp_rank_{dp_rank}"
            cursor = None if state[key] == _AT_THE_START else state[key]
            if cursor and self.has_usual_form:
                cursor = pickle.dumps({key: cursor, "world_size": self.dp_world_size})
            self.streams.cursors[slot] = cursor

    def check_workers(self, loader: Any) -> None:
        """Raises ConfigError if the cursors are from another number of workers than `loader`'s."""
        if not (self.has_usual_form and isinstance(loader, StatefulDataLoader)):
            return
        for dp_rank, cursor in zip(self.dp_ranks, self.streams.cursors, strict=True):
            state = pickle.loads(pickle.loads(cursor)[f"dp_rank_{dp_rank}"]) if cursor else {}
            saved = len(state.get("_snapshot", {}).get("_worker_snapshots", ()))
            if state and saved != loader.num_workers:
                raise ConfigError(
                    f"training.dataloader.num_workers is {loader.num_workers}, but the checkpoint "
                    f"has cursors for {saved}. Set it to {saved}, or start the data over with "
                    'checkpoint.exclude_from_loading = ["dataloader"]'
                )

"""Opens a user's data loader at a cursor, and reads one step's batches at a time.

A cursor is a place in a stream: a loader's pickled `state_dict`, or None at the start. A position
is the number of steps that the stream has served up to there.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from titan_elastic.config import ConfigError


@dataclass(frozen=True)
class DataSource:
    """The engine's way to its data."""

    # Returns a loader at the start of a slot's stream.
    open_loader: Callable[[int], Any]
    # Returns a loader's batches from its present place on.
    iterate: Callable[[Any], Iterator[Any]]
    # Seeds the host's random generators for a slot and a position.
    reseed: Callable[[int, int], None] = lambda slot, position: None


def fingerprint(cursor: bytes | None) -> bytes:
    return hashlib.blake2b(cursor or b"", digest_size=16).digest()


class OpenLoader:
    """A loader of one slot, and the cursor at which it stands."""

    def __init__(self, source: DataSource, slot: int, loader: Any, cursor: bytes | None) -> None:
        """Has `loader` seek the cursor. Without one, it must be a new loader."""
        self.loader, self.cursor = loader, cursor
        self._source, self._slot = source, slot
        if cursor:
            loader.load_state_dict(pickle.loads(cursor))
        source.reseed(slot, -1)  # An iterator draws its workers' seeds when it is made.
        self._batches = source.iterate(loader)

    def read(self, position: int, count: int) -> tuple[list[Any], bytes]:
        """Returns the next `count` batches, or fewer if the data runs out, and the next cursor."""
        before = self.cursor or pickle.dumps(self.loader.state_dict())
        self._source.reseed(self._slot, position)
        batches = list(islice(self._batches, count))
        self.cursor = after = pickle.dumps(self.loader.state_dict())
        if batches and after == before:
            raise ConfigError(
                f"the state_dict of {type(self.loader).__name__} does not change as it is read, "
                "so no replica could take its stream over. It must record the position"
            )
        return batches, after

"""The slots' data streams. Cursors are replicated state, so any replica can take a slot over."""

import logging
import pickle
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from titan_elastic.config import ConfigError
from titan_elastic.protocol.hangs import Phase
from titan_elastic.replica.activity import Activity

_logger = logging.getLogger(__name__)


@dataclass
class _Stream:
    loader: Any
    batches: Iterator[Any]
    # The batches last read, which stay until they commit (promise 2), and the cursors around them.
    before: bytes | None
    after: bytes | None
    held: list[Any] | None = None


class SlotStreams:
    """A cursor is a loader's pickled `state_dict`, or None at the start of its stream."""

    def __init__(
        self,
        group_size: int,
        open_loader: Callable[[int], Any],
        iterate: Callable[[Any], Iterator[Any]],
        activity: Activity,
    ) -> None:
        self.cursors: list[bytes | None] = [None] * group_size
        self._open_loader = open_loader
        self._iterate = iterate
        self._activity = activity
        self._streams: dict[int, _Stream] = {}
        self._standby: int | None = None

    def read(
        self, slot: int, count: int, reseed: Callable[[], None], phase: Phase = Phase.LOAD
    ) -> list[Any]:
        """The batches at the slot's cursor. Fewer than `count` if the data runs out."""
        cursor = self.cursors[slot]
        stream = self._streams.get(slot)
        if stream and stream.held and stream.before == cursor and len(stream.held) == count:
            return stream.held
        in_place = stream is not None and stream.after == cursor
        with self._activity(phase if in_place else Phase.SEEK):
            if stream is None or not in_place:
                stream = self._streams[slot] = self._seek(slot, cursor, stream)
            before = cursor or pickle.dumps(stream.loader.state_dict())
            reseed()
            stream.held = list(islice(stream.batches, count))
            stream.before, stream.after = cursor, pickle.dumps(stream.loader.state_dict())
        if stream.held and stream.after == before:
            raise ConfigError(
                f"the state_dict of {type(stream.loader).__name__} does not change as it is read, "
                "so no replica could take its stream over. It must record the position"
            )
        return stream.held

    def follow(self, slot: int, count: int, reseed: Callable[[], None], may_seek: bool) -> None:
        """Reads along with the slot's owner, so that a takeover finds the stream in place.

        It seeks once at most: a loader whose cursors differ between processes would do so always.
        """
        stream = self._streams.get(slot)
        may_seek, self._standby = may_seek and self._standby is None, slot
        if may_seek or (stream and self.cursors[slot] in (stream.before, stream.after)):
            try:
                # With no deadline, or one slow read would have both replicas killed as hung.
                self.read(slot, count, reseed, Phase.SEEK)
                return
            except Exception:  # It is for the slot's owner to fail on its data.
                _logger.exception("Giving up the standby stream of slot %d", slot)
        self._streams.pop(slot, None)

    def cursor_after(self, slot: int) -> bytes:
        cursor = self._streams[slot].after
        assert cursor is not None
        return cursor

    def advance(self, cursors: dict[int, bytes], keep: Collection[int]) -> None:
        """Moves past a committed step, and closes the streams not in `keep` but for one standby."""
        for slot, cursor in cursors.items():
            self.cursors[slot] = cursor
        idle = [slot for slot in self._streams if slot not in keep]
        for slot in sorted(idle, key=lambda slot: slot == self._standby)[:-1]:
            del self._streams[slot]

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": self.cursors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.cursors = list(state_dict["cursors"])

    def _seek(self, slot: int, cursor: bytes | None, old: _Stream | None) -> _Stream:
        loader = old.loader if old and cursor else self._open_loader(slot)
        if cursor:
            loader.load_state_dict(pickle.loads(cursor))
        return _Stream(loader, self._iterate(loader), before=cursor, after=cursor)

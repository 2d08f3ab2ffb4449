"""The slots' data streams. Cursors are replicated state, so any replica can take a slot over."""

import logging
import pickle
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from titan_elastic.config import ConfigError
from titan_elastic.policy.hangs import Phase
from titan_elastic.replica.deadline import Overdue, deadline
from titan_elastic.replica.heartbeat import HeartbeatSender

# A standby may take this many times as long as this replica's own reads, and at least so long.
_TIMES_OWN_READ = 2
_LEAST_STANDBY_SECONDS = 5.0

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
        activity: HeartbeatSender,
    ) -> None:
        self.cursors: list[bytes | None] = [None] * group_size
        # How long it took to build this replica's first loader, which is handed to us.
        self.opening_seconds = 0.0
        self._open_loader = open_loader
        self._iterate = iterate
        self._activity = activity
        self._streams: dict[int, _Stream] = {}
        self._standby: int | None = None
        # In seconds, of the streams that this replica has trained on.
        self._longest_read = self._longest_seek = 0.0

    def read(self, slot: int, count: int, reseed: Callable[[], None]) -> list[Any]:
        """The batches at the slot's cursor. Fewer than `count` if the data runs out."""
        if held := self._held(slot, count):
            return held
        in_place, started = self._is_in_place(slot), time.monotonic()
        with self._activity(Phase.LOAD if in_place else Phase.SEEK):
            batches = self._read(slot, count, reseed)
        seconds = time.monotonic() - started
        self._longest_seek = max(self._longest_seek, seconds)
        # A first batch tells how long it takes to open a file, as a later read may have to.
        if in_place or self.cursors[slot] is None:
            self._longest_read = max(self._longest_read, seconds)
        return batches

    def follow(self, slot: int, count: int, reseed: Callable[[], None], may_seek: bool) -> None:
        """Reads along with the slot's owner, so that a takeover finds the stream in place.

        It seeks once at most: a loader whose cursors differ between processes would do so always.
        A stream that is much slower than this replica's own is given up, as all wait for it.
        """
        may_seek, self._standby = may_seek and self._standby is None, slot
        if self._held(slot, count):
            return
        in_place = self._is_in_place(slot)
        if may_seek or in_place:
            own = self._longest_read if in_place else self.opening_seconds + self._longest_seek
            limit = max(_LEAST_STANDBY_SECONDS, _TIMES_OWN_READ * own)
            with self._activity(Phase.STANDBY):
                try:
                    with deadline(limit):
                        self._read(slot, count, reseed)
                except (Exception, Overdue):  # It is for the slot's owner to fail on its data.
                    _logger.exception("Giving up the standby stream of slot %d", slot)
                    # In this phase, since closing a loader waits for its stuck workers.
                    self._streams.pop(slot, None)
        else:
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

    def _held(self, slot: int, count: int) -> list[Any] | None:
        stream = self._streams.get(slot)
        if stream and stream.before == self.cursors[slot] and len(stream.held or ()) == count:
            return stream.held
        return None

    def _is_in_place(self, slot: int) -> bool:
        return slot in self._streams and self._streams[slot].after == self.cursors[slot]

    def _read(self, slot: int, count: int, reseed: Callable[[], None]) -> list[Any]:
        cursor = self.cursors[slot]
        if not self._is_in_place(slot):
            self._streams[slot] = self._seek(slot, cursor, self._streams.get(slot))
        stream = self._streams[slot]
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

    def _seek(self, slot: int, cursor: bytes | None, old: _Stream | None) -> _Stream:
        loader = old.loader if old and cursor else self._open_loader(slot)
        if cursor:
            loader.load_state_dict(pickle.loads(cursor))
        return _Stream(loader, self._iterate(loader), before=cursor, after=cursor)

"""Reads the slots' data streams, and keeps track of where each one stands.

A cursor is the position in a stream: a loader's pickled `state_dict`, or None at the start. Every
replica knows the cursors of all slots, so any replica can take a slot over. It keeps loaders open
only for the slots that it reads.
"""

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

# A read of the standby stream may take this many times as long as this replica's own longest read,
# and always this many seconds.
_STANDBY_TIMEOUT_FACTOR = 2
_MIN_STANDBY_TIMEOUT = 5.0

_logger = logging.getLogger(__name__)


@dataclass
class _Stream:
    """An open loader."""

    loader: Any
    batches: Iterator[Any]
    # The cursors before and after the last read, and its batches. They are kept so that a slot can
    # be computed again without a seek (promise 2).
    cursor_before: bytes | None
    cursor_after: bytes | None
    last_batches: list[Any] | None = None


class SlotStreams:
    """The cursors of all slots, and this rank's open loaders."""

    def __init__(
        self,
        group_size: int,
        open_loader: Callable[[int], Any],
        iterate: Callable[[Any], Iterator[Any]],
        heartbeat: HeartbeatSender,
        opening_seconds: float = 0.0,
    ) -> None:
        """`opening_seconds` is how long the first loader took, if it was built beforehand."""
        # By slot, where its stream stands after the last commit.
        self.cursors: list[bytes | None] = [None] * group_size
        self._opening_seconds = opening_seconds
        self._open_loader = open_loader
        self._iterate = iterate
        self._heartbeat = heartbeat
        self._streams: dict[int, _Stream] = {}
        self._standby_slot: int | None = None
        # The longest times, in seconds, among the streams that this replica has trained on.
        self._longest_read = self._longest_seek = 0.0

    def read(self, slot: int, count: int, reseed: Callable[[], None]) -> list[Any]:
        """Returns `count` batches from the slot's cursor on, or fewer if the data runs out.

        The cursor does not move until `advance`, so a second call returns the same batches.
        """
        if last_batches := self._batches_in_hand(slot, count):
            return last_batches
        in_place, started = self._is_in_place(slot), time.monotonic()
        with self._heartbeat(Phase.LOAD if in_place else Phase.SEEK):
            batches = self._read(slot, count, reseed)
        seconds = time.monotonic() - started
        self._longest_seek = max(self._longest_seek, seconds)
        # A first batch tells how long it takes to open a file, as a later read may have to.
        if in_place or self.cursors[slot] is None:
            self._longest_read = max(self._longest_read, seconds)
        return batches

    def follow(self, slot: int, count: int, reseed: Callable[[], None], may_seek: bool) -> None:
        """Reads along with the slot's owner, so that a takeover finds the stream in place.

        It seeks once at most, because a loader whose cursors differ between processes would seek at
        every step. A stream that is much slower than this replica's own is closed, because all
        replicas wait for this call.
        """
        may_seek, self._standby_slot = may_seek and self._standby_slot is None, slot
        if self._batches_in_hand(slot, count):
            return
        in_place = self._is_in_place(slot)
        if may_seek or in_place:
            own = self._longest_read if in_place else self._opening_seconds + self._longest_seek
            limit = max(_MIN_STANDBY_TIMEOUT, _STANDBY_TIMEOUT_FACTOR * own)
            with self._heartbeat(Phase.STANDBY):
                try:
                    with deadline(limit):
                        self._read(slot, count, reseed)
                except (Exception, Overdue):  # Bad data is for the slot's owner to report.
                    _logger.exception("Giving up the standby stream of slot %d", slot)
                    # Still in this phase, because closing a loader waits for its stuck workers.
                    self._streams.pop(slot, None)
        else:
            self._streams.pop(slot, None)

    def cursor_after(self, slot: int) -> bytes:
        """Returns the cursor that the slot will have if its last read commits."""
        cursor = self._streams[slot].cursor_after
        assert cursor is not None
        return cursor

    def advance(self, cursors: dict[int, bytes], keep: Collection[int]) -> None:
        """Moves the cursors past a committed step.

        Of the streams that are not in `keep`, it leaves one open, by choice the standby stream.
        """
        for slot, cursor in cursors.items():
            self.cursors[slot] = cursor
        idle = [slot for slot in self._streams if slot not in keep]
        for slot in sorted(idle, key=lambda slot: slot == self._standby_slot)[:-1]:
            del self._streams[slot]

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": self.cursors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.cursors = list(state_dict["cursors"])

    def _batches_in_hand(self, slot: int, count: int) -> list[Any] | None:
        """Returns the batches of the last read, if they are the ones at the slot's cursor."""
        stream = self._streams.get(slot)
        if (
            stream
            and stream.cursor_before == self.cursors[slot]
            and len(stream.last_batches or ()) == count
        ):
            return stream.last_batches
        return None

    def _is_in_place(self, slot: int) -> bool:
        """Returns whether an open loader stands at the slot's cursor, so that no seek is needed."""
        return slot in self._streams and self._streams[slot].cursor_after == self.cursors[slot]

    def _read(self, slot: int, count: int, reseed: Callable[[], None]) -> list[Any]:
        cursor = self.cursors[slot]
        if not self._is_in_place(slot):
            self._streams[slot] = self._seek(slot, cursor, self._streams.get(slot))
        stream = self._streams[slot]
        cursor_before = cursor or pickle.dumps(stream.loader.state_dict())
        reseed()
        stream.last_batches = list(islice(stream.batches, count))
        stream.cursor_before, stream.cursor_after = cursor, pickle.dumps(stream.loader.state_dict())
        if stream.last_batches and stream.cursor_after == cursor_before:
            raise ConfigError(
                f"the state_dict of {type(stream.loader).__name__} does not change as it is read, "
                "so no replica could take its stream over. It must record the position"
            )
        return stream.last_batches

    def _seek(self, slot: int, cursor: bytes | None, old: _Stream | None) -> _Stream:
        loader = old.loader if old and cursor else self._open_loader(slot)
        if cursor:
            loader.load_state_dict(pickle.loads(cursor))
        return _Stream(loader, self._iterate(loader), cursor_before=cursor, cursor_after=cursor)

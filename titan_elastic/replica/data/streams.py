"""Keeps track of where every slot's data stream stands, and of the streams that this rank has."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msgspec.structs import astuple, replace

from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.messages import ReaderState, StreamStatus
from titan_elastic.protocol.plans import Shipment, Supply
from titan_elastic.replica.data import steering
from titan_elastic.replica.data.cursor import Cursor
from titan_elastic.replica.data.source import DataSource
from titan_elastic.replica.data.stream import ReadAhead, Stream
from titan_elastic.replica.heartbeat import HeartbeatSender

# The most that one rank reads ahead, over all its streams. As a backup it holds as much again.
READ_AHEAD_BYTES = 128 << 20
_FIGURES_OF_A_STREAM = 4


class SlotStreams:
    """Every replica knows the cursors of all slots, so that any replica can take a slot over.

    All ranks of a replica have streams for the same slots, since only plans and `statuses` change
    that set. So call every method on all ranks.
    """

    def __init__(
        self,
        group_size: int,
        source: DataSource,
        schedule: BatchSchedule,
        heartbeat: HeartbeatSender,
        read_ahead: ReadAhead | None = None,
        has_audits: bool = False,
    ) -> None:
        self._schedule, self._has_audits = schedule, has_audits
        # The step in hand, as far as it is known. A position is not a step: a slot may have been
        # left out, or the data may have started over.
        self._step = 1
        # By slot, its cursor after the last commit, and how many commits have trained on it.
        self.cursors = [Cursor()] * group_size
        self.positions = [0] * group_size
        self._source, self._heartbeat, self._read_ahead = source, heartbeat, read_ahead
        self._streams: dict[int, Stream] = {}
        self._moves: dict[int, bytes] = {}
        # How often the trainer had steered at the last read, and the slots that were read again.
        self._changes_at_read = 0
        self._read_again: set[int] = set()
        # Its first batches are kept for the first step, unless the trainer steers before that.
        self._warmed_up_on: Stream | None = None
        self.can_be_outdated = source.is_steered_after_reads
        self._server = read_ahead and read_ahead.server
        if source.steering and None in source.steering.setup.values():
            self._read_ahead = None  # A reader could not be given that.

    def read_first(self, slot: int, steps: int) -> list[Any]:
        """Returns the batches with which a stream begins, and leaves its reader paused."""
        stream = self._stream(slot)
        stream.read_on(steps_left=1, size=0)
        batches = self.read(slot, 1, steps)
        stream.pause()
        self._warmed_up_on = stream
        if not stream.reads_ahead:  # No other slot's loader would work in a reader either.
            self._read_ahead = None
        return batches or []

    def read(self, slot: int, step: int, steps: int = 1) -> list[Any] | None:
        """Returns the slot's batches for `steps` steps from `step`, or fewer if the data runs out.

        Returns None if another replica reads the stream and has not shipped them. The cursor does
        not move until `advance`, so a second call returns the same batches.
        """
        self._serve(step)
        self._heed_steering()
        if (stream := self._warmed_up_on) and (watched := self._source.steering):
            watched.look()
            if watched.wanted:
                stream.forget_read()
        self._warmed_up_on = None
        if (found := self._stream(slot).read(steps)) is None:
            return None
        batches, self._moves[slot] = found
        self._changes_at_read = self._source.steering.changes if self._source.steering else 0
        return batches

    def on_trial(self) -> AbstractContextManager[None]:
        """Surrounds a pass. Whatever that steers is undone, and counts for this step's reads."""
        watched = self._source.steering
        return watched.on_trial() if watched and self.can_be_outdated else nullcontext()

    def is_outdated(self, slot: int) -> bool:
        """Returns whether the trainer has steered its loader since the slot's last read.

        Call it where plain TorchTitan would have read the batches. A trainer may steer in its
        `train_step`, which is called only after the read.
        """
        if not (watched := self._source.steering):
            return False
        watched.look()
        return watched.changes != self._changes_at_read and slot not in self._read_again

    def read_again(self, slot: int) -> None:
        """Drops the slot's outdated batches. That is done at most once in a step."""
        self._read_again.add(slot)
        self._stream(slot).forget_read()

    def cursor_after(self, slot: int) -> bytes:
        """Returns the move that the slot's cursor will make if its last read commits."""
        return self._moves[slot]

    def advance(self, moves: Mapping[int, bytes]) -> None:
        """Moves these slots past a committed step."""
        for slot, move in moves.items():
            self.cursors[slot] = cursor = self.cursors[slot].after(move)
            self.positions[slot] += 1
            if stream := self._streams.get(slot):
                stream.move_to(self.positions[slot], cursor)
        self._serve(self._step + 1)
        self._moves.clear()
        self._read_again.clear()
        if self._source.steering:
            self._source.steering.end_step()

    def follow(self, supply: Supply, replica: int, step: int, last_step: int) -> None:
        """Starts, pauses and stops this replica's readers as a plan for `step` says, at once."""
        self._serve(step)
        own = [slot for slot, reader in supply.readers.items() if reader == replica]
        for slot, stream in self._streams.items():
            if supply.paused.get(slot) == replica:
                stream.pause()
            elif supply.readers.get(slot) != replica:
                stream.stop_reading()
        for slot in own:
            self._stream(slot).read_on(last_step + 1 - step, READ_AHEAD_BYTES // len(own))

    def expect(self, shipments: Iterable[Shipment], replica: int) -> None:
        """Call before a transfer of shipments, which may fail on only some of the ranks."""
        for shipment in shipments:
            if shipment.receiver == replica:
                self._stream(shipment.slot)

    def pack(self, shipment: Shipment) -> bytes:
        steps = self._stream(shipment.slot).steps_between(shipment.start, shipment.stop)
        return pickle.dumps(steps)

    def unpack(self, shipment: Shipment, payload: bytes) -> None:
        self._streams[shipment.slot].receive(pickle.loads(payload))

    def own_figures(self) -> list[int]:
        """Returns this rank's status of each stream, as numbers for `statuses`."""
        self._heed_steering()
        statuses = (self._streams[slot].status() for slot in sorted(self._streams))
        return [figure for each in statuses for figure in astuple(each)[1:]]

    def statuses(self, figures_by_rank: Sequence[Sequence[float]]) -> tuple[StreamStatus, ...]:
        """Returns what the whole replica has, given each of `own_figures` from every rank."""
        statuses = []
        for index, slot in enumerate(sorted(self._streams)):
            start = index * _FIGURES_OF_A_STREAM
            own = figures_by_rank[start : start + _FIGURES_OF_A_STREAM]
            steps, readers, may_move, is_last = own
            if not (any(steps) or any(readers)):
                self._streams.pop(slot).stop_reading()
                continue
            reader = ReaderState(int(min(readers)))
            status = StreamStatus(slot, int(min(steps)), reader, all(may_move), any(is_last))
            statuses.append(status)
        return tuple(statuses)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.stop_reading()
        if self._server:
            self._server.close()

    def saved_cursors(self) -> list[Cursor]:
        """Returns the cursors with the trainer's steering since their last read."""
        steered = self._source.steering.to_save() if self._source.steering else {}
        return [replace(cursor, steered=steered) for cursor in self.cursors]

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": self.saved_cursors(), "positions": self.positions}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also pauses the readers, since others may have taken their streams over meanwhile."""
        self.cursors, self.positions = list(state_dict["cursors"]), list(state_dict["positions"])
        if self._source.steering and any(each.key for each in self.cursors):
            self._source.steering.restore(self.cursors[0].steered)
        for slot, stream in self._streams.items():
            stream.pause()
            stream.move_to(self.positions[slot], self.cursors[slot])

    def _serve(self, step: int) -> None:
        self._step = step
        for stream in self._streams.values():
            stream.serve(step)

    def _heed_steering(self) -> None:
        """Stops reading ahead once the trainer steers its loader, which a reader cannot see."""
        if not (self._read_ahead and (watched := self._source.steering)):
            return
        watched.look()
        turned = (name for each in self.cursors for turn in each.turns for name in turn.values)
        if name := next(iter(watched.wanted), None) or next(turned, None):
            self._source.warn(
                f"the trainer changes {steering.describe(name)}, which its data loader can see. So "
                "nothing is read ahead, and a takeover will wait for a seek"
            )
            self._read_ahead = None
            for stream in self._streams.values():
                stream.stop_reading_ahead()

    def _stream(self, slot: int) -> Stream:
        if slot not in self._streams:
            source, schedule = self._source, self._schedule
            self._streams[slot] = stream = Stream(
                slot, source, schedule, self._read_ahead, self._heartbeat, self._has_audits
            )
            stream.move_to(self.positions[slot], self.cursors[slot])
            stream.serve(self._step)
        return self._streams[slot]

"""Decides who reads each data stream, and which batches are shipped to whom.

Each stream has one reader, which reads many steps ahead. A second replica, the backup, gets copies
of those batches. If the reader is lost, the backup opens the stream where its copies end, and
training goes on from the copies while it seeks. So no batch is read twice, and nobody waits.

A stream goes back to its slot's home in the same way. The old reader only pauses meanwhile, and
resumes if the copies run out before the home has finished its seek.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from titan_elastic.protocol.messages import (
    ReaderState,
    Report,
    Roster,
    SharedSettings,
    StreamStatus,
)
from titan_elastic.protocol.plans import Deal, Shipment, Supply

# A paused reader resumes once only this many steps are left.
LAST_STEPS = 3
# A shipment costs two collectives, so a backup gets one only when it lacks this part of the steps.
_BEARABLE_LAG = 1 / 8


class Streams:
    """What the holders of a round have of the data streams."""

    def __init__(
        self,
        settings: SharedSettings,
        roster: Roster,
        holders: Sequence[Report],
        committing: Collection[int] = (),
    ) -> None:
        """`committing` has the slots whose first step the plan uses up, if it is a commit."""
        self._settings = settings
        self._roster = roster
        self._committing = set(committing)
        self._holders = [holder.replica for holder in holders]
        self._staying = [holder.replica for holder in holders if not holder.is_leaving]
        self._is_staying = set(self._staying).__contains__
        # By slot and then by replica.
        self._statuses: dict[int, dict[int, StreamStatus]] = defaultdict(dict)
        for holder in holders:
            for status in holder.streams:
                self._statuses[status.slot][holder.replica] = status
        # By slot, the holder with the most batches. In a tie, it is the one that read them.
        self._most = {
            slot: max(statuses, key=lambda each: (statuses[each].steps, statuses[each].reader))
            for slot, statuses in self._statuses.items()
        }
        # As in `Supply`.
        self.readers: dict[int, int] = {}
        self._paused: dict[int, int] = {}
        self._choose_readers()

    def can_ship(self, slot: int) -> bool:
        """Returns whether a holder has the slot's next batches, so that anybody can compute it."""
        return self._steps(slot, self._fullest(slot)) > self._next_step(slot)

    def may_wait_for_a_seek(self, slot: int) -> bool:
        """Returns whether nobody has the slot's next batches, or a reader that has reached them."""
        status = self._statuses[slot].get(self.readers[slot])
        return not (self.can_ship(slot) or (status and status.reader is ReaderState.READING))

    def supply(self, units: Deal) -> Supply:
        """Returns the readers, and the shipments that they, their backups and the deal need."""
        shipments: dict[tuple[int, int], Shipment] = {}

        def ship(slot: int, receiver: int, stop: int | None) -> None:
            if (sender := self._fullest(slot)) == receiver:
                return
            start = max(self._next_step(slot), self._steps(slot, receiver))
            if self.can_ship(slot) and (stop is None or start < stop):
                shipments.setdefault(
                    (slot, receiver), Shipment(slot, sender, receiver, start, stop)
                )

        for slot, reader in self.readers.items():
            backup, most = self._backup(slot), self._steps(slot, self._fullest(slot))
            if self._steps(slot, reader) < most or not self._has_reader(slot, reader):
                ship(slot, reader, stop=None)  # It opens the stream where those batches end.
            if backup != reader and most - self._steps(slot, backup) >= _BEARABLE_LAG * most:
                ship(slot, backup, stop=None)
        for replica, own in units.items():
            for slot in sorted(set(map(self._settings.slot_of, own))):
                ship(slot, replica, stop=self._next_step(slot) + 1)
        return Supply(self.readers, self._paused, tuple(shipments.values()))

    def _choose_readers(self) -> None:
        if self._settings.own_slot_only:
            self.readers = {replica: replica for replica in self._holders}
            return
        slots = range(self._settings.group_size)
        for slot in slots:
            self._keep_or_move_reader(slot)
        streams_read = Counter(self.readers.values())
        for slot in slots:
            if slot not in self.readers:
                self.readers[slot] = reader = self._new_reader(slot, streams_read)
                streams_read[reader] += 1

    def _keep_or_move_reader(self, slot: int) -> None:
        """Chooses the slot's reader, unless no replica that stays has the stream open."""
        statuses, home = self._statuses[slot], self._roster.home_of(slot)
        staying = list(filter(self._is_staying, statuses))
        active = [each for each in staying if statuses[each].reader > ReaderState.PAUSED]
        paused = [each for each in staying if statuses[each].reader is ReaderState.PAUSED]
        if not active:
            if paused:
                self.readers[slot] = paused[0]
            return
        reader = max(active, key=lambda each: (statuses[each].steps, each == home))
        status = statuses[reader]
        if paused and status.reader is ReaderState.SEEKING:
            if status.steps > LAST_STEPS:
                self._paused[slot] = paused[0]
            else:
                reader = paused[0]
        elif reader != home and status.may_move and self._is_staying(home):
            self._paused[slot], reader = reader, home
        self.readers[slot] = reader

    def _new_reader(self, slot: int, streams_read: Mapping[int, int]) -> int:
        """Returns the home, or else the replica with the most batches, or else the least busy."""
        if self._is_staying(home := self._roster.home_of(slot)):
            return home
        if with_batches := [
            replica
            for replica, status in self._statuses[slot].items()
            if status.steps and self._is_staying(replica)
        ]:
            return max(with_batches, key=lambda replica: self._steps(slot, replica))
        return min(self._staying, key=streams_read.__getitem__)

    def _backup(self, slot: int) -> int:
        """Returns the slot's home, or else the next replica after the reader, if there is one."""
        reader, home = self.readers[slot], self._roster.home_of(slot)
        if reader != home and self._is_staying(home):
            return home
        return self._staying[bisect_right(self._staying, reader) % len(self._staying)]

    def _fullest(self, slot: int) -> int:
        return self._most[slot] if slot in self._most else self.readers[slot]

    def _next_step(self, slot: int) -> int:
        """Returns the first of the slot's steps that is still to be computed after the plan."""
        return int(slot in self._committing)

    def _steps(self, slot: int, replica: int) -> int:
        status = self._statuses[slot].get(replica)
        return status.steps if status else 0

    def _has_reader(self, slot: int, replica: int) -> bool:
        status = self._statuses[slot].get(replica)
        return status is not None and status.reader is not ReaderState.NONE

"""Opens a user's data loader at a cursor, and reads one step's batches at a time.

Many loaders cannot be reopened exactly, and their `state_dict` does not say so. So a loader is
opened some batches before the cursor, and must give those batches again. If it does not, a new one
reads the stream from its origin. If that gives other batches too, the job must stop (promise 3).
"""

import contextlib
import pickle
import threading
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NoReturn

import msgspec
import xxhash

from titan_elastic.protocol.batches import Portion
from titan_elastic.replica.data.batch_digest import batch_digest
from titan_elastic.replica.data.cursor import (
    CHECKED_BATCHES,
    Cursor,
    DataError,
    Mark,
    Move,
    Turn,
)
from titan_elastic.replica.data.source import BuiltLoader, DataSource
from titan_elastic.replica.data.steering import Values

_START_OVER = 'start the data over with checkpoint.exclude_from_loading = ["dataloader"]'
_END: Any = object()


class _Rows:
    """An iterator of a loader's own batches, from a mark on. It counts and digests them."""

    def __init__(
        self,
        source: DataSource,
        built: BuiltLoader,
        start: Mark,
        turns: tuple[Turn, ...],
        is_live: bool = False,
    ) -> None:
        self.built, self.batches, self.digest = built, start.batches, start.digest
        # The digests of the last batches, and the turns that the trainer has added.
        self.recent: deque[bytes] = deque(maxlen=CHECKED_BATCHES)
        self.new_turns: list[Turn] = []
        # Set once it has caught up with the cursor, and so follows the trainer's steering.
        self.is_live = is_live
        self._steering, self._turns = source.steering, deque(turns)
        self._values: Values = {}
        self._is_trainers = source.steering is not None and source.steering.watches(built.loader)
        self._threads: set[threading.Thread] | None = set(threading.enumerate())
        built.is_new = False
        with self._in_use():
            if start.state:
                built.loader.load_state_dict(pickle.loads(start.state))
            self._iterator = iter(built.loader)
        if start.state and built.generators:
            built.generators.set(start.generators)
        # Asking for it may change a loader, so each new one is asked alike.
        self.first_state = start.state or self.state()

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> Any:
        with self._in_use():
            batch = next(self._iterator, _END)
        if self._threads is not None:
            if self._steering and self._is_trainers and set(threading.enumerate()) - self._threads:
                self._steering.forget_attributes()
            self._threads = None
        if batch is _END:
            raise StopIteration
        self.recent.append(batch_digest(batch))
        self.batches += 1
        self.digest = xxhash.xxh3_128_digest(self.digest + self.recent[-1])
        return batch

    def state(self) -> bytes:
        with self._in_use(is_for_a_batch=False):
            return pickle.dumps(self.built.loader.state_dict())

    @contextlib.contextmanager
    def _in_use(self, is_for_a_batch: bool = True) -> Iterator[None]:
        if not (steering := self._steering):
            with self.built.in_use():
                yield
            return
        steering.look()
        new: Values = {}
        while is_for_a_batch and self._turns and self._turns[0].batches <= self.batches:
            new |= self._turns.popleft().values
        self._values |= new
        if self.is_live and is_for_a_batch:
            turn = steering.turns_from(self._values)
            self.new_turns += [Turn(self.batches, turn)] if turn else []
            self._values |= turn
            new |= turn
        with steering.reading(self.built.loader, self._values, new), self.built.in_use():
            yield


class OpenLoader:
    """A loader of one slot, and the cursor at which it stands."""

    def __init__(self, source: DataSource, slot: int, cursor: Cursor) -> None:
        """Seeks the cursor. Raises DataError if the stream is not what it was."""
        self.cursor, self._source, self._slot = cursor, source, slot
        # The batches that the trainer's generator held at the cursor, and has yet to get again.
        self._held: deque[Any] = deque(maxlen=cursor.held)
        # Set if the stream begins here, or can no longer be compared with what came before.
        self._new_origin: Mark | None = None
        self._rows = rows = self._seek()
        if rows.built.generators and not self._new_origin:
            rows.built.generators.set(cursor.now.generators)
        rows.is_live = True
        # How many more batches the trainer's generator has taken than it has passed on.
        self._surplus = len(self._held)
        source.reseed(slot, -1)
        self._batches = source.iterate(chain(list(self._held), rows))
        self._held.clear()

    def read(self, position: int, portion: Portion) -> tuple[list[Any], bytes]:
        """Returns the portion's batches, or fewer at the data's end, and the cursor's move."""
        rows, cursor, built = self._rows, self.cursor, self._rows.built
        first, before = rows.batches, cursor.now.state or rows.first_state
        self._source.reseed(self._slot, position)
        batches: list[Any] = []
        passed_over = 0
        for index, length in portion.gaps:
            batches += islice(self._batches, index - len(batches))
            passed_over += sum(1 for _ in islice(self._batches, length))
        batches += islice(self._batches, portion.microbatches - len(batches))
        if not (rows.batches or cursor.now.state) and portion.microbatches:
            raise DataError(
                f"the data set has no batch for slot {self._slot}. It needs enough rows or files "
                "to give some to each data rank of each replica"
            )
        if built.files:
            built.files.check_open_files()
        if (state := rows.state()) == before and rows.batches > first:
            raise DataError(
                f"the state_dict of {type(built.loader).__name__} does not change as it is read, "
                "so no replica could take its stream over. It must record the position"
            )
        self._surplus += rows.batches - first - passed_over - len(batches)
        known = (self._new_origin or cursor.now).generators
        states = built.generators.get() if built.generators else {}
        drawn = {name: each for name, each in states.items() if each != known.get(name)}
        move = Move(
            Mark(rows.batches, rows.digest, state, drawn),
            turns=tuple(rows.new_turns),
            held=self._held_after(batches),
            origin=self._new_origin,
            identity=None if built.identity == cursor.identity else built.identity,
        )
        encoded = msgspec.msgpack.encode(move)
        self.cursor, self._new_origin = cursor.after(encoded), None
        rows.new_turns.clear()
        return batches, encoded

    def _held_after(self, batches: list[Any]) -> int:
        """Returns by how many batches a generator of the trainer's has read ahead."""
        if self._surplus <= 0 or not batches:
            return 0
        recent, last = list(reversed(self._rows.recent)), batch_digest(batches[-1])
        return recent.index(last) if last in recent else 0

    def _seek(self) -> _Rows:
        cursor, origin = self.cursor, self.cursor.origin
        if origin is None:
            return self._begin_at(self._loader_for(cursor.now))
        built = self._loader_for(cursor.anchor)
        if built.identity.shape != cursor.identity.shape:
            if built.identity != msgspec.structs.replace(cursor.identity, shape=self._source.shape):
                self._refuse(built, "and its batches have another shape")
            return self._begin_at(built)
        if cursor.anchor.batches == origin.batches:
            return self._replay_all(built)
        if built.identity != cursor.identity and not cursor.forgotten:
            self._check_beginning()
        try:
            rows = _Rows(self._source, built, cursor.anchor, cursor.turns)
            if self._replay(rows, cursor.now.batches, cursor.now.digest):
                self._warn_of_other_files(built)
                return rows
        except DataError:
            raise
        except Exception:
            if not cursor.forgotten:  # The state may not fit because the data is another.
                self._check_beginning()
            raise
        if built is not self._source.own(self._slot):
            _close(built.loader)
        if cursor.forgotten:
            self._refuse(built, f"in its last {cursor.now.batches - cursor.anchor.batches} batches")
        return self._replay_all(self._build(), is_second_try=True)

    def _loader_for(self, start: Mark) -> BuiltLoader:
        own, origin = self._source.own(self._slot), self.cursor.origin
        is_alike = own and (origin is None or own.first_states == origin.generators)
        return own if own and is_alike and (own.is_new or start.state) else self._build()

    def _build(self) -> BuiltLoader:
        origin = self.cursor.origin
        return self._source.build(self._slot, origin.generators if origin else None)

    def _begin_at(self, built: BuiltLoader) -> _Rows:
        """Takes the cursor's state on trust, since there is nothing to compare with."""
        now = self.cursor.now
        self._new_origin = Mark(now.batches, now.digest, now.state, built.first_states)
        return _Rows(self._source, built, self._new_origin, self.cursor.turns, is_live=True)

    def _from_origin(self, built: BuiltLoader) -> _Rows:
        assert self.cursor.origin
        return _Rows(self._source, built, self.cursor.origin, self.cursor.turns)

    def _check_beginning(self) -> None:
        built, batches = self._build(), min(self.cursor.milestones)
        if not self._replay(self._from_origin(built), batches, self.cursor.milestones[batches]):
            self._refuse(built, "from its first batches on")
        _close(built.loader)

    def _replay_all(self, built: BuiltLoader, is_second_try: bool = False) -> _Rows:
        cursor, rows = self.cursor, self._from_origin(built)
        milestones = sorted((cursor.milestones | {cursor.now.batches: cursor.now.digest}).items())
        for index, (batches, digest) in enumerate(milestones):
            if not self._replay(rows, batches, digest):
                self._refuse(built, f"in its first {batches} batches")
            if is_second_try and not index:
                self._source.warn(
                    f"the state_dict of {type(built.loader).__name__} does not bring its batches "
                    "back, so a stream is reopened by reading it from its start. That is exact, "
                    "but takes longer as the job goes on"
                )
        self._warn_of_other_files(built)
        return rows

    def _replay(self, rows: _Rows, batches: int, digest: bytes) -> bool:
        """Reads on until there have been that many batches, and returns whether they are right."""
        self._held.extend(islice(rows, batches - rows.batches))
        return (rows.batches, rows.digest) == (batches, digest)

    def _warn_of_other_files(self, built: BuiltLoader) -> None:
        if built.identity.files != self.cursor.identity.files:
            self._source.warn(
                "the data's files are not those of the last launch. They give the same first and "
                "last batches, so the job goes on in them where it was"
            )

    def _refuse(self, built: BuiltLoader, where: str) -> NoReturn:
        was, now = self.cursor.identity, built.identity
        if was.name != now.name:
            cause = f"The data was {was.name}, and is {now.name}"
        elif was.files != now.files:
            cause = "Files have been changed, added or removed"
        else:
            cause = (
                "The data or the code that processes it has changed, or its order depends on "
                "threads, the time or the system's entropy"
            )
        raise DataError(
            f"the data of slot {self._slot} is not what was trained on, {where}. {cause}. Put that "
            f"right, or {_START_OVER}"
        )


def _close(loader: Any) -> None:
    """Ends the threads of a loader that is given up."""
    with contextlib.suppress(Exception):
        loader.close()

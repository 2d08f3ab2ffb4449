"""What one rank has of one slot's data stream: batches of the next steps, and perhaps a reader.

A step's batches name the cursor that they follow, and count only if an unbroken chain of steps
leads to them from the committed cursor. So whatever was read or shipped, and whichever state a heal
or a checkpoint then brings, a step gets the batches that its cursor stands for (promise 3).
"""

import contextlib
import logging
import math
import pickle
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.batches import BatchSchedule, Portion
from titan_elastic.protocol.messages import ReaderState, StreamStatus
from titan_elastic.protocol.supply import LAST_STEPS
from titan_elastic.replica.data.cursor import Cursor, DataError
from titan_elastic.replica.data.loading import OpenLoader
from titan_elastic.replica.data.reader import Failure, Reader, StepBatches, Window
from titan_elastic.replica.data.reader_server import ReaderServer
from titan_elastic.replica.data.source import DataSource
from titan_elastic.replica.heartbeat import HeartbeatSender

# The seconds after which a trainer that waits has the reader write its stacks to the log.
_LONG_WAIT = 5.0
_WAIT_INTERVAL = 0.5
# With this many steps in hand, a seek can begin a step later, when the takeover's stall is over.
_AMPLE_STEPS = 32
# Something else may kill one reader. If this many die at the same place, the data is to blame.
_MOST_CRASHES = 2

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadAhead:
    """How streams are read ahead."""

    # The most steps to hold of one stream.
    steps: int
    server: ReaderServer


class Stream:
    """With no `read_ahead`, it reads in the trainer's process when a batch is needed."""

    def __init__(
        self,
        slot: int,
        source: DataSource,
        schedule: BatchSchedule,
        read_ahead: ReadAhead | None,
        heartbeat: HeartbeatSender,
        ships_own_reads: bool = False,
    ) -> None:
        """With `ships_own_reads`, another replica can audit such a read without a seek."""
        self._ships_own_reads = ships_own_reads
        # Whether the batches can be pickled, once that has been tried.
        self._can_pack: bool | None = None
        self._slot, self._source, self._heartbeat = slot, source, heartbeat
        self._schedule, self._read_ahead = schedule, read_ahead
        # The batches at position p are for step p + this.
        self._lag = 1
        # Where the stream stands after the last commit.
        self._position = 0
        self._cursor = Cursor()
        # By position, the steps that were read or received.
        self._steps: dict[int, StepBatches] = {}
        # What `_chain` has last returned, until the steps or the cursor change.
        self._known_chain: list[StepBatches] | None = None
        # Whether the plan has this replica read the stream. If not, a reader is paused.
        self._is_reading = False
        self._reader: Reader | None = None
        self._window = Window(0, steps=1, size=0)
        # After a reader that failed at once, the next waits until fewer steps than this are left.
        self._retry_below = math.inf
        # The place at which the last readers have failed, and how.
        self._failed_at: tuple[int, bytes] | None = None
        self._failures: list[Failure] = []
        # The position after which a reader is to start.
        self._deferred_at: int | None = None
        # Set once the slot's home has taken too long to seek, so that it does not try again.
        self._must_stay = False
        # The loader in the trainer's process, and its last read with the cursor before that. The
        # read is kept so that a slot can be computed again without a seek (promise 2).
        self._loader: OpenLoader | None = None
        self._last_read: tuple[Cursor, list[Any], bytes, Portion] | None = None

    @property
    def reads_ahead(self) -> bool:
        return self._read_ahead is not None

    def move_to(self, position: int, cursor: Cursor) -> None:
        """Takes the committed cursor, and drops the steps that do not follow from it."""
        self._position, self._cursor, self._known_chain = position, cursor, None
        self._steps = {step.position: step for step in self._chain()}

    def serve(self, step: int) -> None:
        """Takes the step that the batches at the committed cursor are for."""
        if self._lag != (lag := step - self._position):
            self._lag, self._known_chain = lag, None

    def status(self) -> StreamStatus:
        """Returns this rank's part of the report."""
        if self._is_reading:
            self._collect()
        chain = self._chain()
        if self._reader and self._reader.place != self._place_after(chain):
            self._close_reader()
        if not self._is_reading:
            is_open = self._reader or self._is_loader_in_place()
            state = ReaderState.PAUSED if is_open else ReaderState.NONE
            return StreamStatus(self._slot, len(chain), state)
        if not self._read_ahead:  # No other replica can compute a later step unless it reads too.
            steps = len(chain) or int(self._can_ship_last_read())
            return StreamStatus(self._slot, steps, ReaderState.READING, may_move=True)
        is_awaited = self._deferred_at is not None or self._hopeless(chain)
        if not self._reader.has_delivered if self._reader else is_awaited:
            return StreamStatus(self._slot, len(chain), ReaderState.SEEKING)
        # Near the job's end the window is smaller than this, and nothing moves any more.
        full = self._window._replace(steps=self._read_ahead.steps)
        is_full = len(chain) > LAST_STEPS and len(chain) + 1 >= full.capacity(chain[-1].size)
        may_move = is_full and not self._must_stay
        is_last = len(chain) == 2 and chain[-1].is_last
        return StreamStatus(self._slot, len(chain), ReaderState.READING, may_move, is_last)

    def read_on(self, steps_left: int, size: int) -> None:
        """Makes this replica the reader, which may hold up to `size` bytes. It does not wait."""
        was_paused, self._is_reading = not self._is_reading, True
        if self._read_ahead:
            if was_paused and self._reader and self._position and self._window.steps > 1:
                self._must_stay = len(self._chain()) <= LAST_STEPS
            self._window = Window(self._position, min(self._read_ahead.steps, steps_left), size)
            self._run_reader()

    def pause(self) -> None:
        self._is_reading = False

    def stop_reading(self) -> None:
        """Closes the reader, and keeps the batches."""
        self._is_reading = self._must_stay = False
        self._loader = self._last_read = self._deferred_at = None
        self._close_reader()

    def stop_reading_ahead(self) -> None:
        """Drops what was read ahead, and from now on reads each step when it is needed."""
        self._read_ahead = None
        self._close_reader()
        self._steps, self._known_chain = {}, None

    def forget_read(self) -> None:
        """Has the next `read` read anew."""
        self._steps, self._known_chain, self._last_read = {}, None, None

    def read(self, steps: int) -> tuple[list[Any], bytes] | None:
        """Returns the batches of that many steps at the committed cursor, and the cursor's move.

        There are fewer if the data runs out. Returns None if they have not been shipped here, and
        another replica is the reader.
        """
        if not (self._chain() or self._is_reading):
            return None
        if chain := self._chain() or self._wait_for_reader():
            return pickle.loads(chain[0].pickled_batches), chain[0].move
        if self._read_ahead and (cause := self._hopeless([])):
            raise DataError(cause)
        # The reader cannot read them. Either this raises the cause, or the cause was the fork.
        portion = self._portion(self._position)
        batches = self._read_here(portion._replace(microbatches=steps * portion.microbatches))
        if self._read_ahead:
            self._source.warn(
                f"the data of slot {self._slot} cannot be read in a process of its own, so a "
                "takeover will wait for a seek. The rank's log has the cause"
            )
            self._read_ahead = None
        return batches

    def steps_between(self, start: int, stop: int | None) -> list[StepBatches]:
        """Returns steps for a shipment. They are counted from the committed cursor."""
        if not self._chain() and self._can_ship_last_read():
            return [self._packed_last_read()][start:stop]
        return self._chain()[start:stop]

    def receive(self, steps: Iterable[StepBatches]) -> None:
        self._steps.update((step.position, step) for step in steps)
        self._known_chain = None

    def _chain(self) -> list[StepBatches]:
        """Returns the steps that follow from the committed cursor."""
        if self._known_chain is not None:
            return self._known_chain
        self._known_chain = chain = []
        position, before = self._position, self._cursor.key
        is_even = not (self._schedule.ramp or self._schedule.skipped)
        while (step := self._steps.get(position)) and step.before == before:
            if not is_even and step.portion != self._portion(position):  # It was for another step.
                break
            chain.append(step)
            position, before = position + 1, step.after
        return chain

    def _portion(self, position: int) -> Portion:
        return self._schedule.portion(position + self._lag)

    def _place_after(self, chain: list[StepBatches]) -> tuple[int, bytes]:
        return self._position + len(chain), chain[-1].after if chain else self._cursor.key

    def _run_reader(self) -> None:
        """Has a reader go on where the chain ends, unless there is no more to read."""
        assert self._read_ahead
        chain = self._chain()
        if self._reader and self._reader.place != self._place_after(chain):
            self._close_reader()
        is_complete = len(chain) >= self._window.steps < self._read_ahead.steps or (
            chain and chain[-1].is_last
        )
        is_wanted = not (self._reader or is_complete or self._hopeless(chain))
        deferred_at, self._deferred_at = self._deferred_at, None
        if is_wanted and len(chain) >= _AMPLE_STEPS and deferred_at in (None, self._position):
            self._deferred_at = self._position if len(chain) < self._retry_below else None
        elif is_wanted and len(chain) < self._retry_below:
            position, cursor = self._position + len(chain), self._cursor
            for step in chain:
                cursor = cursor.after(step.move)
            server, source = self._read_ahead.server, self._source
            self._reader = Reader(
                server, source, self._slot, position, cursor, self._schedule, self._lag
            )
        if self._reader:
            self._reader.allow(self._window)

    def _collect(self, timeout: float = 0.0) -> None:
        """Takes in what the reader has sent, waiting up to `timeout` for the first step."""
        if (reader := self._reader) is None:
            return
        while step := reader.take(timeout):
            self.receive([step])
            timeout = 0.0
        if reader.has_delivered:
            self._retry_below = math.inf
        if reader.has_ended:
            self._close_reader()
            if reader.place != self._failed_at:
                self._failed_at, self._failures = reader.place, []
            self._failures.append(reader.failure)
            if reader.failure.crash and self._cursor.key:  # It would take the trainer along.
                self._retry_below = math.inf
            elif (
                not reader.has_delivered
            ):  # The data's server may be back before the steps run out.
                self._retry_below = len(self._chain()) // 2

    def _hopeless(self, chain: list[StepBatches]) -> str:
        """Returns why the step after the chain cannot be read anywhere, if that is known."""
        if self._failed_at != self._place_after(chain):
            return ""
        last = self._failures[-1]
        # At the stream's start the cause may be the fork, so the trainer tries it.
        if last.crash and len(self._failures) >= _MOST_CRASHES and self._cursor.key:
            return (
                f"the reader of slot {self._slot} {last.crash} again and again, after "
                f"{self._cursor.now.batches} batches. A record of the next step may crash whoever "
                "reads it. The rank's log has the stack"
            )
        return last.refusal

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _wait_for_reader(self) -> list[StepBatches]:
        """Returns the chain once it has a step, or nothing if no reader can deliver one."""
        started = time.monotonic()
        has_logged = False
        while self._read_ahead and not self._chain():
            self._run_reader()
            if (reader := self._reader) is None:
                break
            # One phase for the whole wait, or the hang detector would see progress.
            is_near = reader.has_delivered and not self._portion(self._position).gaps
            with self._heartbeat(Phase.LOAD if is_near else Phase.SEEK):
                # It may deliver batches for another step, and is then replaced.
                while self._reader and reader.place == self._place_after([]):
                    reader.allow(self._window)
                    self._collect(_WAIT_INTERVAL)
                    if self._reader and not has_logged and time.monotonic() > started + _LONG_WAIT:
                        _logger.info(
                            "Waiting for slot %d's reader, whose stacks follow", self._slot
                        )
                        reader.log_stacks()
                        has_logged = True
        return self._chain()

    def _is_loader_in_place(self) -> bool:
        """Returns whether the trainer's own loader can serve the committed cursor with no seek."""
        return self._has_last_read() or bool(
            self._loader and self._loader.cursor.key == self._cursor.key
        )

    def _has_last_read(self) -> bool:
        return self._last_read is not None and self._last_read[0].key == self._cursor.key

    def _has_read(self, portion: Portion) -> bool:
        return bool(self._last_read and self._has_last_read() and self._last_read[3] == portion)

    def _can_ship_last_read(self) -> bool:
        if not (self._ships_own_reads and self._has_read(self._portion(self._position))):
            return False
        if self._can_pack is None:
            self._can_pack = False
            with contextlib.suppress(Exception):  # A user's batch may hold anything.
                self._can_pack = bool(self._packed_last_read())
        return self._can_pack

    def _packed_last_read(self) -> StepBatches:
        assert self._last_read
        return StepBatches.of(self._position, *self._last_read)

    def _read_here(self, portion: Portion) -> tuple[list[Any], bytes]:
        cursor, opened = self._cursor, self._loader
        if self._last_read and self._has_read(portion):
            return self._last_read[1:3]
        self._loader = None  # If the read raises, nobody knows where the loader stands.
        is_in_place = opened is not None and opened.cursor.key == cursor.key
        with self._heartbeat(Phase.LOAD if is_in_place and not portion.gaps else Phase.SEEK):
            if not (opened and is_in_place):
                opened = OpenLoader(self._source, self._slot, cursor)
            batches, move = opened.read(self._position, portion)
        self._loader, self._last_read = opened, (cursor, batches, move, portion)
        return batches, move

"""Reads one data stream ahead, in a process of its own.

A thread would not do. It would share the trainer's random generators (promise 4) and its GIL, could
not be stopped in the middle of a seek, and would take the trainer along if a record crashed it.
"""

import contextlib
import faulthandler
import io
import os
import pickle
import queue
import signal
import socket
import struct
import threading
import traceback
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import psutil
import torch

from titan_elastic.protocol.batches import BatchSchedule, Portion
from titan_elastic.replica.data.cursor import Cursor, DataError
from titan_elastic.replica.data.loading import OpenLoader
from titan_elastic.replica.data.reader_server import ReaderServer
from titan_elastic.replica.data.source import DataSource

# However large the batches are, there is room for the step in hand and the one after it.
_FEWEST_STEPS = 2
_WINDOW = struct.Struct("3q")


@dataclass(frozen=True)
class StepBatches:
    """The batches of one slot for one step, in a form that can be shipped."""

    position: int
    # The keys of the cursors before and after them, and the move from one to the other.
    before: bytes
    after: bytes
    move: bytes
    pickled_batches: bytes
    portion: Portion
    # Whether the data ran out in this step.
    is_last: bool

    @classmethod
    def of(
        cls, position: int, before: Cursor, batches: list[Any], move: bytes, portion: Portion
    ) -> Self:
        _CompactPickler(pickled := io.BytesIO()).dump(batches)
        after, is_last = before.key_after(move), len(batches) < portion.microbatches
        return cls(position, before.key, after, move, pickled.getvalue(), portion, is_last)

    @property
    def size(self) -> int:
        return len(self.move) + len(self.pickled_batches)


class Window(NamedTuple):
    """How far a reader may read."""

    # The stream's committed position.
    position: int
    # The most steps and bytes that may be held from there on.
    steps: int
    size: int

    def capacity(self, step_size: int) -> int:
        """Returns how many steps of that many bytes each fit in."""
        return min(self.steps, max(_FEWEST_STEPS, self.size // max(step_size, 1)))


class Failure(NamedTuple):
    """Why a reader has ended. With neither field, it raised an exception or ran out of data."""

    # The text of a `DataError`.
    refusal: str = ""
    # How it died, if it could not say.
    crash: str = ""


class _CompactPickler(pickle.Pickler):
    """Copies a tensor that is a view, which would otherwise bring its whole storage along."""

    def reducer_override(self, value: Any) -> Any:
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided
        if is_dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def start_reader_server(source: DataSource) -> ReaderServer:
    """Call it as early as the source can build a loader."""
    return ReaderServer(partial(_serve, source))


class Reader:
    """The trainer's end of a reader."""

    def __init__(
        self,
        server: ReaderServer,
        source: DataSource,
        slot: int,
        position: int,
        cursor: Cursor,
        schedule: BatchSchedule,
        lag: int,
    ) -> None:
        """The batches at position p are for step p + `lag`."""
        # The position and the cursor's key at which the next step from `take` begins.
        self.place = position, cursor.key
        # Whether `take` has returned a step, and whether it has found the process gone.
        self.has_delivered = self.has_ended = False
        self.failure = Failure()
        self._warn = source.warn
        self._arrived: queue.SimpleQueue[StepBatches | Failure | str] = queue.SimpleQueue()
        self._process: psutil.Process | None = None
        self._window: Window | None = None
        self._is_closed = False
        self._socket = server.fork_reader()
        setup = source.steering.setup if source.steering else {}
        request = pickle.dumps((setup, slot, position, cursor, schedule, lag))
        threading.Thread(target=self._receive, args=[request], name="reader", daemon=True).start()

    def allow(self, window: Window) -> None:
        """Lets it read on. A reader that is not listening misses this, so repeat it."""
        self._window = window
        if self._process:  # It has read its request.
            with contextlib.suppress(OSError):
                self._socket.send(_WINDOW.pack(*window), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def take(self, timeout: float = 0.0) -> StepBatches | None:
        """Returns the next step, or None if it does not come in time or the reader has ended."""
        while not self.has_ended:
            try:
                arrived = self._arrived.get(timeout > 0, timeout)
            except queue.Empty:
                break
            if isinstance(arrived, StepBatches):
                self.place, self.has_delivered = (arrived.position + 1, arrived.after), True
                return arrived
            if isinstance(arrived, str):
                self._warn(arrived)
            else:
                self.has_ended, self.failure = True, arrived
        return None

    def log_stacks(self) -> None:
        self._signal(signal.SIGUSR1)

    def close(self) -> None:
        self._is_closed = True
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(number)

    def _receive(self, request: bytes) -> None:
        failure = Failure(crash="vanished")
        with (
            self._socket.makefile("rb") as incoming,
            contextlib.suppress(Exception),  # A message that is cut off can raise anything.
        ):
            self._socket.sendall(request, socket.MSG_NOSIGNAL)
            message = pickle.load(incoming)
            if isinstance(message, _Started):
                with contextlib.suppress(psutil.Error):
                    self._process = psutil.Process(message.pid)
                if self._is_closed:
                    self.close()
                elif self._window:
                    self.allow(self._window)
                message = pickle.load(incoming)
            while isinstance(message, StepBatches | str):
                self._arrived.put(message)
                message = pickle.load(incoming)
            failure = message if isinstance(message, Failure) else _failure_of(message)
        self._arrived.put(failure)
        with contextlib.suppress(OSError):  # The descriptor is closed once nobody can use it.
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


class _Started(NamedTuple):
    pid: int


def _failure_of(exit_code: int) -> Failure:
    if exit_code < 0:
        return Failure(crash=f"was killed by {signal.Signals(-exit_code).name}")
    return Failure(crash=f"exited with code {exit_code}")


def _serve(source: DataSource, trainer: socket.socket) -> None:
    """Is a reader's main function."""

    def send(message: Any) -> None:
        trainer.sendall(pickle.dumps(message))

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    faulthandler.enable(file=2)
    with trainer.makefile("rb") as incoming:
        setup, slot, start, cursor, schedule, lag = pickle.load(incoming)
    send(_Started(os.getpid()))
    source.become_reader(setup, warn=send)
    failure = Failure()
    try:
        opened = OpenLoader(source, slot, cursor)
        window, size = Window(start, steps=1, size=0), 0
        for position in count(start):
            while position >= window.position + window.capacity(size):
                if not (record := trainer.recv(_WINDOW.size, socket.MSG_WAITALL)):
                    return
                window = Window(*_WINDOW.unpack(record))
            before, portion = opened.cursor, schedule.portion(position + lag)
            batches, move = opened.read(position, portion)
            send(step := StepBatches.of(position, before, batches, move, portion))
            if step.is_last:
                break
            size = step.size
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, DataError):  # One from a loader's worker has its traceback in front.
            failure = Failure(refusal=str(error).strip().rpartition("\n")[2])
    send(failure)

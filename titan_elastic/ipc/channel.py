"""A child process's end of the socket to its agent, which carries one message in each line."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

from titan_elastic.ipc.child_messages import FromChild, Timestamped, ToChild
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.ipc.trainer_messages import Warned

_Expected = TypeVar("_Expected")


class Channel:
    """Any thread may send. Only one at a time may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: FromChild) -> None:
        """Sends a message, or drops it if the agent is gone: training does not depend on it."""
        line = encode(Timestamped(time.monotonic(), message))
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.sendall(line)

    def warn(self, text: str) -> None:
        """Shows the user a warning."""
        self.send(Warned(text))

    def __iter__(self) -> Iterator[ToChild]:
        """Yields messages until the agent is gone or has closed the channel."""
        return self._read(ToChild)

    def receive(self, expected: type[_Expected]) -> _Expected:
        """Returns the next message, which must be of the class `expected`.

        Raises ValueError if it is not, and SystemExit(0) if no message will come.
        """
        for message in self._read(expected):
            return message
        raise SystemExit(0)

    def _read(self, expected: Any) -> Iterator[Any]:
        with contextlib.suppress(ConnectionError):
            for line in self._lines:
                yield decode(line, expected)

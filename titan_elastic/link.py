"""Private. A child process's end of the JSON Lines socket to its agent."""

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    # Metrics may be NumPy or torch scalars.
    return json.dumps(message, default=float).encode() + b"\n"


def log_to(path: str) -> None:
    """Appends this process's output, that of C libraries too, to a file."""
    sys.stdout.flush()
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, type: str, **fields: Any) -> None:
        # An absent agent costs time only (promise 5).
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.sendall(encode({"type": type, **fields}))

    def __iter__(self) -> Iterator[Message]:
        """Yields messages until the agent is gone."""
        with contextlib.suppress(ConnectionError):
            yield from map(json.loads, self._lines)

    def receive(self) -> Message:
        for message in self:
            return message
        raise SystemExit(0)

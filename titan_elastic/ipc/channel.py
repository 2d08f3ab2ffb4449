"""Private. A child process's end of the JSON Lines socket to its agent."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    # Metrics may be NumPy or torch scalars.
    return json.dumps(message, default=float).encode() + b"\n"


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, type: str, **fields: Any) -> None:
        if type != "pulse":  # By this host's clock. The controller may hear of it much later.
            fields["at"] = time.monotonic()
        # An absent agent costs time only (promise 5).
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.sendall(encode({"type": type, **fields}))

    def warn(self, text: str) -> None:
        self.send("warning", text=text)

    def __iter__(self) -> Iterator[Message]:
        """Yields messages until the agent is gone."""
        with contextlib.suppress(ConnectionError):
            yield from map(json.loads, self._lines)

    def receive(self) -> Message:
        for message in self:
            return message
        raise SystemExit(0)

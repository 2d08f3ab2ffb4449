"""The TLS connection over which a worker lends its host to a controller.

The worker first hands over a new Monarch address, because Monarch cannot attach twice to one. The
connection then stays open as a lease, because Monarch does not report a lost host: when it breaks,
each side knows that the other is gone.
"""

import asyncio
import contextlib
import errno
import socket
import ssl
import time
from typing import Any

from titan_elastic.ipc.codec import Message, decode, encode
from titan_elastic.ipc.worker_messages import Greeting, KeepAlive

_KEEP_ALIVE_INTERVAL = 0.25
CONNECT_TIMEOUT = 3.0


class LeaseTimeout(OSError):
    """The other side has stopped answering, without having closed the connection."""


class Lease:
    """One end of the connection, for use on an event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        # When the last message came, by `time.monotonic`.
        self.heard_at = time.monotonic()

    def send(self, message: Message) -> None:
        """Queues a message, or drops it if the connection is closing."""
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self, expected: Any, timeout: float | None = None) -> Any:
        """Returns the next message other than `KeepAlive`, as the class or union `expected`.

        Raises LeaseTimeout after `timeout` seconds without any message, and another OSError if the
        connection is closed or the message is not what was expected.
        """
        while True:
            line = await self._read_line(timeout)
            try:
                message = decode(line, expected | KeepAlive)
            except ValueError as error:
                raise ConnectionError(f"its message cannot be read: {error}") from None
            if not isinstance(message, KeepAlive):
                return message

    async def keep_alive(self, timeout: float) -> None:
        """Sends `KeepAlive` until it is cancelled. The worker calls this.

        If the controller's kernel acknowledges none for `timeout` seconds, `receive` raises. The
        controller need not answer, so one that is merely busy or suspended keeps its hosts.
        """
        connection = self._writer.get_extra_info("socket")
        with contextlib.suppress(OSError, AttributeError):  # It has closed already.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * timeout))
        while True:
            self.send(KeepAlive())
            await asyncio.sleep(_KEEP_ALIVE_INTERVAL)

    def close(self) -> None:
        self._writer.close()

    async def _read_line(self, timeout: float | None) -> bytes:
        silent_seconds = 0.0
        # Counted in short waits, so that a pause of this process is not held against the other.
        while timeout is None or silent_seconds < timeout:
            timer = asyncio.timeout(_KEEP_ALIVE_INTERVAL)
            try:
                async with timer:
                    line = await self._reader.readline()
            except OSError as error:
                if error.errno in (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH):
                    raise LeaseTimeout("the network no longer reaches the other side") from None
                if not timer.expired():
                    raise
                silent_seconds += _KEEP_ALIVE_INTERVAL
                continue
            if not line.endswith(b"\n"):
                raise ConnectionError("the connection was closed")
            self.heard_at = time.monotonic()
            return line
        raise LeaseTimeout(f"no sign of life for {timeout:g} s")


async def greet(host: str, port: int, context: ssl.SSLContext) -> tuple[Lease, Greeting]:
    """Connects to a worker, and returns its first message too. Raises OSError."""
    async with asyncio.timeout(CONNECT_TIMEOUT):
        # The certificate names an IP address, and the user may have listed a host name.
        found = await asyncio.get_running_loop().getaddrinfo(host, None, family=socket.AF_INET)
        lease = Lease(*await asyncio.open_connection(str(found[0][4][0]), port, ssl=context))
        try:
            return lease, await lease.receive(Greeting)
        except BaseException:
            lease.close()
            raise

"""A worker's door: a TLS connection that hands over a Monarch address and is then a lease.

Monarch cannot attach twice to one address and does not report a lost host, so each session gets
a new address, and this connection tells both sides when the other is gone.
"""

import asyncio
import contextlib
import errno
import json
import socket
from typing import Any

from titan_elastic.ipc.channel import Message, encode

BEAT_INTERVAL = 0.25


class Silence(OSError):
    """The other side has stopped answering, without having closed the connection."""


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, type: str, **fields: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode({"type": type, **fields}))

    async def receive(self, patience: float | None = None) -> Message:
        """The next message other than a beat. Raises OSError once there can be none."""
        silent = 0.0
        # Counted in short waits, so that a pause of this process is not held against the other.
        while patience is None or silent < patience:
            timer = asyncio.timeout(BEAT_INTERVAL)
            try:
                async with timer:
                    line = await self._reader.readline()
            except OSError as error:
                if error.errno in (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH):
                    raise Silence("the network no longer reaches the other side") from None
                if not timer.expired():
                    raise
                silent += BEAT_INTERVAL
                continue
            if not line.endswith(b"\n"):
                raise ConnectionError("the connection was closed")
            silent, message = 0.0, json.loads(line)
            if message["type"] != "beat":
                return dict(message)
        raise Silence(f"no sign of life for {patience:g} s")

    async def beat(self, patience: float) -> None:
        """Beats are acknowledged by the other kernel, so a controller that is merely busy or
        suspended does not lose its hosts."""
        connection = self._writer.get_extra_info("socket")
        with contextlib.suppress(OSError, AttributeError):  # It has closed already.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * patience))
        while True:
            self.send("beat")
            await asyncio.sleep(BEAT_INTERVAL)

    def close(self) -> None:
        self._writer.close()

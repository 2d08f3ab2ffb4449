"""The client's end of the Unix socket of a cluster host's agent, which outlives its clients."""

import asyncio
import socket

from titan_elastic.ipc.agent_messages import Attach, Command, NotificationBatch, Poll
from titan_elastic.ipc.codec import decode, encode


class AgentSocket:
    """Its methods raise OSError once the agent is gone, or has taken another client."""

    def __init__(self, path: str, attach: Attach) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._lines = self._socket.makefile("rb")
        self._socket.sendall(encode(attach))

    def submit(self, command: Command) -> None:
        self._socket.sendall(encode(command))

    async def poll(self) -> NotificationBatch:
        """Returns what has happened. The agent answers within a second."""
        self._socket.sendall(encode(Poll()))
        if not (line := await asyncio.to_thread(self._lines.readline)).endswith(b"\n"):
            raise ConnectionError("it has closed its socket")
        batch: NotificationBatch = decode(line, NotificationBatch)
        return batch

"""The agent's handles on its fork server and on the children that it has forked."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import IO

from titan_elastic.ipc.child_messages import Timestamped, ToChild
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.ipc.fork_messages import (
    MAX_BYTES,
    ChildExited,
    Fork,
    Forked,
    FromForkServer,
    SignalChild,
    ToForkServer,
)
from titan_elastic.ipc.trainer_messages import Warned

_FORK_SERVER = "titan_elastic.agent.fork_server"
_TAIL_BYTES = 200_000


def read_tail(file: IO[bytes], start: int = 0) -> str:
    """Returns the end of a file, but nothing before the offset `start`."""
    start = max(start, os.fstat(file.fileno()).st_size - _TAIL_BYTES)
    return os.pread(file.fileno(), _TAIL_BYTES, start).decode(errors="replace")


class Child:
    """One child process, and the agent's end of its channel.

    It does not use asyncio's streams. With those, a write to a dead child would discard its last
    messages unread.
    """

    def __init__(self, fork_client: "ForkClient", channel: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self.pid = 0
        # Its exit code, or minus the number of the signal that killed it.
        self.exit_code: asyncio.Future[int] = self._loop.create_future()
        # What it prints before it has a log file.
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self._fork_client = fork_client
        self._channel = channel
        channel.setblocking(False)
        # An empty item ends the stream.
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._sending = asyncio.create_task(self._keep_sending())

    def send(self, message: ToChild) -> None:
        """Queues a message. It never waits, even if the child is frozen."""
        self._outbox.put_nowait(encode(message))

    def close_channel(self) -> None:
        """Ends the stream of messages to the child, after those that are queued."""
        self._outbox.put_nowait(b"")

    def signal(self, number: int) -> None:
        """Signals the child's main thread, unless the child has exited."""
        if not self.exit_code.done():
            self._fork_client.send(SignalChild(self.pid, number))

    async def messages(self) -> AsyncIterator[Timestamped]:
        """Yields the child's messages until its end of the channel is closed."""
        rest = b""
        with contextlib.suppress(ConnectionError):
            while data := await self._loop.sock_recv(self._channel, 1 << 16):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    yield self._decode(line)

    def close(self) -> None:
        """Frees the channel and the output file. Call it once the child has exited."""
        self._sending.add_done_callback(lambda _: self._channel.close())
        self._sending.cancel()
        self.output.close()

    def _decode(self, line: bytes) -> Timestamped:
        try:
            return decode(line, Timestamped)
        except ValueError as error:  # Raising would lose its heartbeats, and look like a hang.
            text = f"a message from process {self.pid} cannot be read: {error}"
            return Timestamped(time.monotonic(), Warned(text))

    async def _keep_sending(self) -> None:
        with contextlib.suppress(OSError):
            while data := await self._outbox.get():
                await self._loop.sock_sendall(self._channel, data)
            self._channel.shutdown(socket.SHUT_WR)


class ForkClient:
    """Starts a fork server, and asks it for children. Use it on the agent's event loop."""

    def __init__(self, environment: dict[str, str], directory: str) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", _FORK_SERVER, str(theirs.fileno())],
                env=environment,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the controller alone.
            )
        self.is_alive = True
        # The children that have been asked for, each with a future for the server's answer.
        self._forking: deque[tuple[Child, asyncio.Future[None]]] = deque()
        self._children: dict[int, Child] = {}
        asyncio.get_running_loop().add_reader(self._socket, self._receive)

    async def fork(self, entry_point: str) -> Child:
        """Returns a new child that runs the function MODULE:NAME.

        If the server dies first, the child has already exited, and has the server's output.
        """
        ours, theirs = socket.socketpair()
        child, forked = Child(self, ours), asyncio.get_running_loop().create_future()
        self._forking.append((child, forked))
        with theirs:
            self.send(Fork(entry_point), theirs.fileno(), child.output.fileno())
        if not self.is_alive:
            self._mark_children_dead()
        await forked
        return child

    def send(self, request: ToForkServer, *descriptors: int) -> None:
        with contextlib.suppress(OSError):  # The server's death is handled in `_receive`.
            socket.send_fds(self._socket, [encode(request)], descriptors)

    async def close(self) -> None:
        """Returns when the server and all its children are gone."""
        if self.is_alive:
            self._disconnect()
        if not self._children:
            self._process.kill()  # It may still be importing.
        await asyncio.to_thread(self._process.wait)

    def _disconnect(self) -> None:
        self.is_alive = False
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()

    def _receive(self) -> None:
        packet = b""
        with contextlib.suppress(ConnectionError):
            packet = self._socket.recv(MAX_BYTES)
        if not packet:
            self._disconnect()
            self._process.wait()
            self._mark_children_dead()
            return
        match decode(packet, FromForkServer):
            case Forked(pid):
                child, forked = self._forking.popleft()
                child.pid, self._children[pid] = pid, child
                forked.set_result(None)
            case ChildExited(pid, code):
                self._children.pop(pid).exit_code.set_result(code)

    def _mark_children_dead(self) -> None:
        """Call once the server is dead. The kernel has then killed its children."""
        while self._children:
            self._children.popitem()[1].exit_code.set_result(-signal.SIGKILL)
        while self._forking:
            child, forked = self._forking.popleft()
            child.output.write(read_tail(self._output).encode())
            child.output.flush()
            child.exit_code.set_result(self._process.returncode or 1)
            forked.set_result(None)

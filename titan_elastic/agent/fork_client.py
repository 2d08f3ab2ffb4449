"""The agent's side of the nursery: child processes, each with a link."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from typing import IO

from titan_elastic.ipc.channel import Message, encode

_TAIL_BYTES = 200_000


def read_tail(file: IO[bytes], start: int = 0) -> str:
    start = max(start, os.fstat(file.fileno()).st_size - _TAIL_BYTES)
    return os.pread(file.fileno(), _TAIL_BYTES, start).decode(errors="replace")


class Child:
    """Not on asyncio's streams: there a write to a dead child discards its unread last words."""

    def __init__(self, nursery: "ForkClient", link: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self.pid = 0
        self.code: asyncio.Future[int] = self._loop.create_future()
        # What it prints before it has a log file.
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self._nursery = nursery
        self._link = link
        link.setblocking(False)
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._sending = asyncio.create_task(self._send())

    def tell(self, message: Message) -> None:
        self._outbox.put_nowait(encode(message))

    def hang_up(self) -> None:
        self._outbox.put_nowait(b"")

    def signal(self, number: int) -> None:
        if not self.code.done():
            self._nursery.send({"type": "signal", "pid": self.pid, "signal": number})

    async def messages(self) -> AsyncIterator[Message]:
        rest = b""
        with contextlib.suppress(ConnectionError):
            while data := await self._loop.sock_recv(self._link, 1 << 16):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    yield json.loads(line)

    def close(self) -> None:
        self._sending.add_done_callback(lambda _: self._link.close())
        self._sending.cancel()
        self.output.close()

    async def _send(self) -> None:
        with contextlib.suppress(OSError):
            while data := await self._outbox.get():
                await self._loop.sock_sendall(self._link, data)
            self._link.shutdown(socket.SHUT_WR)


class ForkClient:
    def __init__(self, environment: dict[str, str], directory: str) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-m",
                    "titan_elastic.agent.fork_server",
                    str(theirs.fileno()),
                ],
                env=environment,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the controller alone.
            )
        self.alive = True
        self._forking: deque[tuple[Child, asyncio.Future[None]]] = deque()
        self._children: dict[int, Child] = {}
        asyncio.get_running_loop().add_reader(self._socket, self._receive)

    async def fork(self, task: str) -> Child:
        ours, theirs = socket.socketpair()
        child, forked = Child(self, ours), asyncio.get_running_loop().create_future()
        self._forking.append((child, forked))
        with theirs:
            request = {"type": "fork", "task": task}
            self.send(request, theirs.fileno(), child.output.fileno())
        if not self.alive:
            self._give_up()
        await forked
        return child

    def send(self, request: Message, *descriptors: int) -> None:
        with contextlib.suppress(OSError):  # Its death is handled in `_receive`.
            socket.send_fds(self._socket, [encode(request)], descriptors)

    async def close(self) -> None:
        """Returns when it and all its children are gone."""
        if self.alive:
            self.alive = False
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
        if not self._children:
            self._process.kill()  # It may still be importing.
        await asyncio.to_thread(self._process.wait)

    def _receive(self) -> None:
        text = b""
        with contextlib.suppress(ConnectionError):
            text = self._socket.recv(4096)
        if not text:
            self.alive = False
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._process.wait()
            self._give_up()
            return
        message = json.loads(text)
        if message["type"] == "forked":
            child, forked = self._forking.popleft()
            child.pid = message["pid"]
            self._children[child.pid] = child
            forked.set_result(None)
        else:
            self._children.pop(message["pid"]).code.set_result(message["code"])

    def _give_up(self) -> None:
        """The kernel has killed its children."""
        while self._children:
            self._children.popitem()[1].code.set_result(-9)
        while self._forking:
            child, forked = self._forking.popleft()
            child.output.write(read_tail(self._output).encode())
            child.output.flush()
            child.code.set_result(self._process.returncode or 1)
            forked.set_result(None)

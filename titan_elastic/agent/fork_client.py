"""The agent's handles on its fork server and on the children that it has forked."""

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import IO

from titan_elastic.compat.linux import ProcessState, process_state, signal_main_thread
from titan_elastic.ipc.child_messages import Timestamped, ToChild
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.ipc.fork_messages import (
    MAX_BYTES,
    ChildExited,
    Disown,
    Fork,
    Forked,
    FromForkServer,
    Ping,
    Pong,
    ToForkServer,
)
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.policy.hangs import is_unkillable

_FORK_SERVER = "titan_elastic.agent.fork_server"
_TAIL_BYTES = 200_000
# A server is replaced once it has left a ping unanswered for this many seconds.
_SILENT_SECONDS = 5
# How often a child whose server has died is looked at.
_ORPHAN_INTERVAL = 0.05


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
        # Its exit code, or minus the number of the signal that killed it. It is None if the code
        # was lost with the server, and if the child cannot be killed.
        self.exit_code: asyncio.Future[int | None] = self._loop.create_future()
        self.is_unkillable = False
        # What it prints. A `LogCopier` takes that to its log.
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        fcntl.fcntl(self.output, fcntl.F_SETFL, os.O_APPEND)
        self._fork_client = fork_client
        self._channel = channel
        self._started_at: int | None = None
        self._dying: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        channel.setblocking(False)
        # An empty item ends the stream.
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._sending = asyncio.create_task(self._keep_sending())

    @property
    def can_run(self) -> bool:
        """Whether it has neither exited nor been stopped."""
        state = self._state()
        return bool(state and not (state.has_exited or state.is_stopped))

    def forked(self, pid: int) -> None:
        self.pid = pid
        self._started_at = state.started_at if (state := process_state(pid)) else None

    def exited(self, code: int | None) -> None:
        if not self.exit_code.done():
            self.exit_code.set_result(code)

    def orphaned(self) -> None:
        """Looks for the child's exit from now on, since its server will not report it."""
        self._following = asyncio.create_task(self._follow())

    def send(self, message: ToChild) -> None:
        """Queues a message. It never waits, even if the child is frozen."""
        self._outbox.put_nowait(encode(message))

    def close_channel(self) -> None:
        """Ends the stream of messages to the child, after those that are queued."""
        self._outbox.put_nowait(b"")

    def signal(self, number: int) -> None:
        """Signals the child's main thread, unless the child has exited."""
        if self._state():
            # To the main thread, so that a frozen child dumps its stack before it runs on.
            signal_main_thread(self.pid, number)

    def kill(self) -> None:
        """Kills the child. Its `exit_code` is set in the end even if that does not work."""
        self.signal(signal.SIGKILL)
        self._dying = self._dying or asyncio.create_task(self._await_death())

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

    def _state(self) -> ProcessState | None:
        """Returns None once the child is gone, even if another process has its id."""
        state = None if self.exit_code.done() else process_state(self.pid)
        return state if state and state.started_at == self._started_at else None

    def _kill_group(self) -> None:
        with contextlib.suppress(OSError):  # Loader workers hold the rank's sockets open.
            os.killpg(self.pid, signal.SIGKILL)

    async def _follow(self) -> None:
        while (state := self._state()) and not state.has_exited:
            await asyncio.sleep(_ORPHAN_INTERVAL)
        if not self.exit_code.done():
            self._kill_group()
            # Only until its new parent has waited for it does the kernel know the code.
            self.exited(os.waitstatus_to_exitcode(state.wait_status) if state else None)

    async def _await_death(self) -> None:
        seconds = idle_seconds = cpu_ticks = 0
        while not is_unkillable(seconds, idle_seconds):
            # In short waits, so that a pause of the whole host is not held against the child.
            await asyncio.wait([self.exit_code], timeout=1)
            if not (state := self._state()) or state.has_exited:
                return
            seconds += 1
            idle_seconds = idle_seconds + 1 if state.cpu_ticks == cpu_ticks else 0
            cpu_ticks = state.cpu_ticks
        self.is_unkillable = True
        self._kill_group()
        self._fork_client.send(Disown(self.pid))
        self.exited(None)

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

    def __init__(
        self, environment: dict[str, str], directory: str, on_lost: Callable[[str], None]
    ) -> None:
        """`on_lost` is told what has happened if the server is lost after its imports."""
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
        self._on_lost = on_lost
        # Whether it has finished its imports, and whether it has answered the last ping.
        self._has_answered = False
        self._awaits_pong = False
        # The children that have been asked for, each with a future for the server's answer.
        self._forking: deque[tuple[Child, asyncio.Future[None]]] = deque()
        self._children: dict[int, Child] = {}
        asyncio.get_running_loop().add_reader(self._socket, self._receive)
        self._pinging = asyncio.create_task(self._keep_pinging())

    @property
    def running_children(self) -> list[Child]:
        return [child for child in self._children.values() if not child.exit_code.done()]

    async def fork(self, entry_point: str, archive: str = "") -> Child:
        """Returns a new child that runs the function MODULE:NAME. The server must be alive.

        If the server dies first, the child has no id, and has the server's exit code and output.
        """
        ours, theirs = socket.socketpair()
        child, forked = Child(self, ours), asyncio.get_running_loop().create_future()
        self._forking.append((child, forked))
        with theirs:
            self.send(Fork(entry_point, archive), theirs.fileno(), child.output.fileno())
        await asyncio.shield(forked)
        return child

    def send(self, request: ToForkServer, *descriptors: int) -> None:
        with contextlib.suppress(OSError):  # The server's death is handled in `_receive`.
            socket.send_fds(self._socket, [encode(request)], descriptors)

    async def close(self) -> None:
        """Kills the server and all its children, and returns when they are gone or given up."""
        self._on_lost = lambda what: None
        while children := self.running_children:
            for child in children:
                child.kill()
            await asyncio.wait([child.exit_code for child in children])
        self.end()

    def end(self) -> None:
        """Kills the server, and leaves its children to themselves."""
        if self.is_alive:
            self._end_server()

    def _end_server(self) -> int:
        """Leaves its children to themselves. Returns its exit code."""
        self.is_alive = False
        self._pinging.cancel()
        self._process.kill()
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It is stuck in the kernel.
            self._process.wait(1)
        for child in self.running_children:
            child.orphaned()
        return self._process.returncode or -signal.SIGKILL

    def _lose(self, what: str) -> None:
        code = self._end_server()
        while self._forking:
            child, forked = self._forking.popleft()
            child.output.write(read_tail(self._output).encode())
            child.output.flush()
            child.exited(code)
            forked.set_result(None)
        if self._has_answered:  # Otherwise the next one might fail in the same way, for ever.
            self._on_lost(what)

    async def _keep_pinging(self) -> None:
        silent_seconds = 0
        while silent_seconds < _SILENT_SECONDS:
            if not self._awaits_pong:
                self._awaits_pong = True
                self.send(Ping(os.getpid()))
            await asyncio.sleep(1)
            # Imports may take any time, so until they are done only a stop counts.
            state = process_state(self._process.pid)
            counts = self._has_answered or (state and state.is_stopped)
            silent_seconds = silent_seconds + 1 if self._awaits_pong and counts else 0
        self._lose("stood still")

    def _receive(self) -> None:
        packet = b""
        with contextlib.suppress(ConnectionError):
            packet = self._socket.recv(MAX_BYTES)
        if not packet:
            # It may have closed its socket on the way out, and its own exit code says more.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self._lose("died")
            return
        match decode(packet, FromForkServer):
            case Pong():
                self._has_answered, self._awaits_pong = True, False
            case Forked(pid):
                child, forked = self._forking.popleft()
                child.forked(pid)
                self._children[pid] = child
                forked.set_result(None)
            case ChildExited(pid, code):
                self._children.pop(pid).exited(code)

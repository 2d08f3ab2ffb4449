"""Holds shards of snapshots in the agent's memory, where they outlive the ranks.

A buffer is a file with no name, so the kernel frees it when the agent and the ranks have ended,
however they end. A rank on this host maps it, and one on another host uses a socket.
"""

import contextlib
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from titan_elastic.devices.host_memory import why_no_room
from titan_elastic.ipc.keeper import (
    CHALLENGE_BYTES,
    Answer,
    Drop,
    Get,
    Label,
    Link,
    ListShards,
    Put,
    Refused,
    Request,
    Reserve,
    Seal,
)
from titan_elastic.protocol.messages import StateVersion

_TIMEOUT = 30.0
# One has the last whole snapshot while the other is overwritten.
_BUFFERS_OF_A_RANK = 2


class _Buffer:
    """Its memory is freed once neither the keeper nor a transfer refers to it."""

    def __init__(self) -> None:
        self._file = open(os.memfd_create("snapshot"), "rb")  # noqa: SIM115
        self.descriptor = self._file.fileno()
        os.fchmod(self.descriptor, 0o600)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        # A rank may have overwritten a part of this shard since, which its digest shows.
        self.label: Label | None = None

    def __del__(self) -> None:
        self._file.close()

    @property
    def age(self) -> tuple[int, int]:
        return (self.label.version.term, self.label.version.step) if self.label else (0, 0)


@dataclass
class _Rank:
    buffers: list[_Buffer] = field(default_factory=list)
    # The newest term in which one of them was reserved or written.
    term: int = 0


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN


class Keeper:
    """Serves on threads of its own until `close`."""

    def __init__(self, host: str, secret: str, on_first_use: Callable[[], object]) -> None:
        """`on_first_use` is called on one of those threads. Raises OSError."""
        self._secret, self._on_first_use = secret, on_first_use
        self._ranks: dict[int, _Rank] = {}
        self._lock = threading.Lock()
        self._server = _Server((host, 0), self._serve)  # type: ignore[arg-type]
        self.address = f"{host}:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    @property
    def is_in_use(self) -> bool:
        return bool(self._ranks)

    def clear(self) -> None:
        with self._lock:
            self._ranks = {}

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self.clear()

    def _serve(self, connection: socket.socket, *_: object) -> None:
        connection.settimeout(_TIMEOUT)
        with contextlib.suppress(OSError):
            link = Link(connection, self._secret, os.urandom(CHALLENGE_BYTES))
            try:
                link.send(self._carry_out(link.receive(Request), link))
            except Refused as refusal:
                link.send(Answer(refusal=str(refusal)))

    def _carry_out(self, request: Request, link: Link) -> Answer:
        match request:
            case ListShards():
                with self._lock:
                    buffers = [each for rank in self._ranks.values() for each in rank.buffers]
                return Answer(labels=tuple(filter(None, (each.label for each in buffers))))
            case Reserve():
                return Answer(path=self._reserve(request).path)
            case Seal(path, label):
                self._seal(path, label)
            case Put(room, label):
                buffer = self._reserve(room)
                buffer.label = None
                link.send(Answer())
                link.receive_bytes(buffer.descriptor, label.size)
                self._seal(buffer.path, label)
            case Get(rank, version, sends_bytes):
                buffer, label = self._find(rank, version)
                if not sends_bytes:
                    return Answer(path=buffer.path, labels=(label,))
                link.send(Answer(labels=(label,)))
                link.send_bytes(buffer.descriptor, label.size)
            case Drop(rank, version):
                self._find(rank, version)[0].label = None
        return Answer()

    def _reserve(self, request: Reserve) -> _Buffer:
        with self._lock:
            if request.term < max((each.term for each in self._ranks.values()), default=0):
                raise Refused("a replica of a later term has taken over")
            is_first_use = not self._ranks
            # The other ranks have moved to other hosts.
            ranks, keep = self._ranks.items(), request.keep
            self._ranks = {
                number: each for number, each in ranks if each.term >= request.whole_term
            }
            rank = self._ranks.get(request.rank) or _Rank()
            if len(rank.buffers) < _BUFFERS_OF_A_RANK and all(each.label for each in rank.buffers):
                if reason := why_no_room(request.host_bytes, self._held_bytes()):
                    raise Refused(reason)
                rank.buffers.append(_Buffer())
            self._ranks[request.rank], rank.term = rank, request.term
            if is_first_use:
                self._on_first_use()
            free = (
                each for each in rank.buffers if not (each.label and each.label.version == keep)
            )
            return min(free, key=lambda each: each.age)

    def _seal(self, path: str, label: Label) -> None:
        with self._lock:
            rank = self._ranks.get(label.rank) or _Rank()
            if path not in [each.path for each in rank.buffers]:
                raise Refused("its buffer has been freed")
            rank.term = max(rank.term, label.version.term)
            for buffer in rank.buffers:
                if buffer.path == path:
                    buffer.label = label
                elif buffer.label and buffer.label.version == label.version:
                    buffer.label = None

    def _find(self, rank: int, version: StateVersion) -> tuple[_Buffer, Label]:
        with self._lock:
            for buffer in (self._ranks.get(rank) or _Rank()).buffers:
                if (label := buffer.label) and label.version == version:
                    return buffer, label
        raise Refused("it is gone")

    def _held_bytes(self) -> int:
        buffers = (each for rank in self._ranks.values() for each in rank.buffers)
        return sum(512 * os.fstat(each.descriptor).st_blocks for each in buffers)

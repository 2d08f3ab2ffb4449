"""What a trainer asks of a keeper, which holds shards of snapshots in its host's memory.

A connection carries one request. The keeper begins with a random challenge, which the signatures
of the request and of the answer cover. A shard's bytes follow unsigned, since its label has their
digest.
"""

import contextlib
import mmap
import os
import socket
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from titan_elastic.ipc.codec import Message, decode, encode
from titan_elastic.ipc.signing import sign, verify
from titan_elastic.protocol.messages import StateVersion

CHALLENGE_BYTES = 16
_LENGTH_BYTES = 4
_LONGEST_MESSAGE = 1 << 20
_PIECE_BYTES = 64 << 20


class Refused(OSError):
    """Unlike after other errors, another try would not help."""


class Label(Struct, frozen=True):
    """Describes one rank's shard of a snapshot: its tensors' bytes, and then their description."""

    version: StateVersion
    rank: int
    tensor_bytes: int
    size: int
    # The digest of all its bytes.
    digest: int
    # As in `Report`, when the snapshot was taken.
    unsaved_seconds: float


class ListShards(Message, frozen=True):
    """Answer with the labels of all shards."""


class Reserve(Message, frozen=True):
    """Answer with the path of a buffer, which a rank on the keeper's host may overwrite."""

    rank: int
    # The rank's present term.
    term: int
    # The snapshot that must stay.
    keep: StateVersion | None
    # The term of the newest snapshot that all ranks know to be whole, or zero.
    whole_term: int
    # What snapshots will take of the host's memory in all.
    host_bytes: int


class Seal(Message, frozen=True):
    """A buffer that was reserved now holds this shard."""

    path: str
    label: Label


class Put(Message, frozen=True):
    """Take a shard from another host. Its bytes follow the answer, and a second answer follows."""

    room: Reserve
    label: Label


class Get(Message, frozen=True):
    """Answer with a shard's label and path."""

    rank: int
    version: StateVersion
    # Whether its bytes are to follow.
    sends_bytes: bool


class Drop(Message, frozen=True):
    """Forget a shard that is damaged."""

    rank: int
    version: StateVersion


Request = ListShards | Reserve | Seal | Put | Get | Drop


class Answer(Struct, frozen=True):
    # Why the request is refused, or empty.
    refusal: str = ""
    path: str = ""
    labels: tuple[Label, ...] = ()


class Link:
    """Either end of a connection. Each method raises OSError if it fails."""

    def __init__(self, connection: socket.socket, secret: str, challenge: bytes = b"") -> None:
        """Only the keeper's end is given a `challenge`."""
        self._connection, self._secret = connection, secret
        connection.sendall(challenge)
        self._challenge = challenge or self._read(CHALLENGE_BYTES)
        # A signature covers the message's number too, so none can stand in for another.
        self._count = 0

    def send(self, message: Struct) -> None:
        signed = sign(self._secret, self._next_purpose(), encode(message))
        self._connection.sendall(len(signed).to_bytes(_LENGTH_BYTES) + signed)

    def receive(self, expected: Any) -> Any:
        length = int.from_bytes(self._read(_LENGTH_BYTES))
        signed = self._read(length) if length <= _LONGEST_MESSAGE else b""
        if payload := verify(self._secret, self._next_purpose(), signed):
            return decode(payload, expected)
        raise PermissionError("a message is not signed with this run's secret")

    def answer(self) -> Answer:
        """Returns the keeper's next answer, unless that is a refusal."""
        answer: Answer = self.receive(Answer)
        if answer.refusal:
            raise Refused(answer.refusal)
        return answer

    def send_bytes(self, descriptor: int, size: int) -> None:
        with open(descriptor, "rb", closefd=False) as file:
            self._connection.sendfile(file, 0, size)

    def receive_bytes(self, descriptor: int, size: int) -> None:
        """Fills the start of a file. It never shrinks it, since a trainer may have mapped it."""
        if os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)
        with mmap.mmap(descriptor, size) as mapping, memoryview(mapping) as view:
            self._read_into(view)

    def _next_purpose(self) -> object:
        self._count += 1
        return "keeper", self._challenge, self._count

    def _read(self, size: int) -> bytes:
        self._read_into(memoryview(data := bytearray(size)))
        return bytes(data)

    def _read_into(self, view: memoryview) -> None:
        done = 0
        while done < len(view):
            with view[done : done + _PIECE_BYTES] as piece:
                if not (count := self._connection.recv_into(piece)):
                    raise ConnectionError("the connection was closed")
            done += count


@contextlib.contextmanager
def asking(address: str, secret: str, timeout: float, request: Request) -> Iterator[Link]:
    """Sends a request to the keeper at HOST:PORT. No read or write may stall for `timeout`."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host, int(port)), timeout) as connection:
        link = Link(connection, secret)
        link.send(request)
        yield link

"""Passes small values among the ranks of one replica, so that they all decide alike."""

import json
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from titan_elastic.compat import group_timeouts
from titan_elastic.compat.object_collectives import wrap_pickles
from titan_elastic.ipc.signing import sign, verify
from titan_elastic.policy.hangs import OPEN_ENDED_TIMEOUT, Phase
from titan_elastic.replica.heartbeat import HeartbeatSender

T = TypeVar("T")

# A broadcast begins with a part of at least this size, which holds the length and usually all.
_FIRST_PART_BYTES = 4096
_LENGTH_BYTES = 8
# It is short because a rank that raises alone holds the whole job up for this long.
_ALL_RAISED_TIMEOUT = timedelta(seconds=2)
_PURPOSE = "object"


class IntraReplicaGroup:
    """A gloo group of the replica's ranks. Every method must be called on all of them.

    While one rank waits for another replica, the rest wait for it here and not in the framework's
    own groups. Their timeouts therefore need not outlast any timeout between replicas.
    """

    def __init__(self, heartbeat: HeartbeatSender) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._heartbeat = heartbeat
        timeout = group_timeouts.at_least(OPEN_ENDED_TIMEOUT)
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        # A rank that has raised cannot use the first group, where the others may be waiting.
        self._after_errors = dist.new_group(backend="gloo") if self.size > 1 else None
        # By the type of a value, the size of a first part that would have held the last one well.
        self._first_parts: dict[Any, int] = {}

    def gather(self, *values: float) -> Sequence[Sequence[float]]:
        """Returns, for each value, what every rank passed."""
        if self.size == 1:
            return [[value] for value in values]
        own = torch.tensor(values, dtype=torch.float64)
        rows = torch.empty(self.size, len(values), dtype=torch.float64)
        with self._heartbeat(Phase.WAITING):
            dist.all_gather(list(rows), own, group=self._group)
        return rows.T.tolist()

    def all(self, condition: bool) -> bool:
        """Returns whether the condition holds on every rank."""
        return all(self.gather(condition)[0])

    def all_have_raised(self) -> bool:
        """Call after an exception. Returns whether the other ranks soon get here too."""
        if self.size > 1:
            # Not `monitored_barrier`, which keeps to its timeout on rank 0 only.
            dist.distributed_c10d._set_pg_timeout(_ALL_RAISED_TIMEOUT, self._after_errors)
            try:
                with self._heartbeat(Phase.WAITING):
                    work = dist.all_reduce(torch.zeros(1), group=self._after_errors, async_op=True)
                    work.wait(_ALL_RAISED_TIMEOUT)
            except RuntimeError:
                return False
        return True

    def broadcast(self, value: T, expected: Any = Any) -> T:
        """Returns rank 0's value. It must be JSON, or else `expected` must give its type."""
        if self.size == 1:
            return value
        text = b"" if self.rank else json.dumps(msgspec.to_builtins(value)).encode()
        size = max(self._first_parts.get(expected, 0), _FIRST_PART_BYTES)
        head = self._broadcast_bytes(len(text).to_bytes(_LENGTH_BYTES) + text, size)
        length, received = int.from_bytes(head[:_LENGTH_BYTES]), head[_LENGTH_BYTES:]
        self._first_parts[expected] = length * 5 // 4
        if length > len(received):
            received += self._broadcast_bytes(text[len(received) :], length - len(received))
        return msgspec.convert(json.loads(received[:length]), expected) if self.rank else value

    def _broadcast_bytes(self, data: bytes, size: int) -> bytearray:
        """Returns rank 0's data, cut or padded to the size that all ranks have passed."""
        buffer = bytearray(data[:size].ljust(size))
        with self._heartbeat(Phase.WAITING):
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group=self._group)
        return buffer


def sign_objects(secret: str) -> None:
    """Has torch's object collectives sign what they pickle, and check that before they unpickle it.

    Anybody can connect to gloo or NCCL, and checkpoints, pipelines and a user's code all send
    objects over them. Call it on all ranks, before their first object collective.
    """
    wrap_pickles(partial(sign, secret, _PURPOSE), partial(_open, secret))


def _open(secret: str, signed: bytes) -> bytes:
    if (payload := verify(secret, _PURPOSE, signed)) is None:
        raise RuntimeError("a rank sent an object that is not signed with this run's secret")
    return payload

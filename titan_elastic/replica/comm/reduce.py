"""Adds up the replicas' finished shares.

Gradients are summed in place, since a device has no room for a second copy. After a failure they
are partly summed, and of no use.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from titan_elastic.devices.detect import float8_dtype
from titan_elastic.protocol.messages import Plan
from titan_elastic.replica.comm.buckets import (
    LANES,
    MAX_BUCKET_BYTES,
    Collective,
    FlatLayout,
    buffer_budget,
    run_in_lanes,
)
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, PeersLost
from titan_elastic.replica.comm.signing import SEAL_BYTES
from titan_elastic.replica.tensors import checksum, word_sum

# None stands for a parameter that the batch did not reach.
Tensors = list[torch.Tensor | None]
# By slots, oldest first. All but the newest may have been moved to host memory.
Shares = Mapping[tuple[int, ...], Tensors]

_LENGTH_BYTES = 8
_FLOAT8_BLOCK = 256


class _Sum:
    """A sum that is made bucket by bucket in float32, and replaces this rank's newest share."""

    def __init__(
        self, peers: CrossReplicaGroup, templates: Sequence[torch.Tensor], own: Shares
    ) -> None:
        self._peers = peers
        self._budget = buffer_budget(sum(template.nbytes for template in templates))
        # A last tensor counts, for each of the others, the shares that have it.
        self._layout = FlatLayout([*(template.numel() for template in templates), len(templates)])
        self._shares = {
            slots: [*tensors, torch.tensor([tensor is not None for tensor in tensors])]
            for slots, tensors in own.items()
        }
        newest = next(reversed(list(own.values())), [None] * len(templates))
        self._result = [
            tensor
            if tensor is not None and tensor.device == template.device
            else template.new_empty(template.shape)
            for tensor, template in zip(newest, templates, strict=True)
        ]
        self._result.append(torch.empty(len(templates)))
        self._word_sums: list[torch.Tensor] = []

    def bucket_starts(self, buffers_per_lane: int, multiple: int = 1) -> range:
        """Returns where each bucket begins. Its `step` is the length of a full bucket."""
        size = min(MAX_BUCKET_BYTES, self._budget // (LANES * buffers_per_lane))
        length = min(size // torch.float32.itemsize, self._layout.length)
        return range(0, self._layout.length, length + -length % multiple)

    def read(self, slots: tuple[int, ...] | None, start: int, bucket: torch.Tensor) -> None:
        """Fills the bucket from one of this rank's shares, or with zeros."""
        if slots is None:
            bucket.zero_()
        else:
            self._layout.read(self._shares[slots], start, bucket)

    def write(self, start: int, bucket: torch.Tensor) -> None:
        self._word_sums.append(word_sum(bucket))
        self._layout.write(self._result, start, bucket)

    def finish(self) -> Tensors:
        _confirm(self._peers, torch.stack(self._word_sums).tolist())
        *sums, counts = self._result
        return [each if count else None for each, count in zip(sums, counts.tolist(), strict=True)]


def _confirm(peers: CrossReplicaGroup, digest_of_result: object) -> None:
    """Raises PeersLost unless every replica has finished this exchange, with the same result.

    A kernel that is aborted on one replica can let the others' collectives end with garbage and no
    error. That replica never starts this last collective.
    """
    proof = peers.proof("exchange", digest_of_result)
    total = torch.tensor([proof], device=peers.device)
    _run(peers, _all_reduce(total))
    if int(total) != proof * len(peers.replicas):
        raise PeersLost("the replicas got different results from the exchange")


def sum_shares(peers: CrossReplicaGroup, templates: Sequence[torch.Tensor], own: Shares) -> Tensors:
    """A plain all-reduce: the same bits on every replica, but they depend on who had what."""
    if not templates:  # A pipeline stage may have no part of the fragment that is synced.
        return []
    total = _Sum(peers, templates, own)
    assert len(own) <= 1
    slots = next(iter(own), None)

    def lane(starts: range) -> Iterator[Collective]:
        buffer = torch.empty(every_start.step, device=peers.device)
        for start in starts:
            bucket = buffer[: starts.stop - start]
            total.read(slots, start, bucket)
            if len(peers.replicas) > 1:
                yield _all_reduce(bucket)
            total.write(start, bucket)

    every_start = total.bucket_starts(buffers_per_lane=1)
    run_in_lanes(peers, every_start, lane)
    return total.finish()


def sum_in_slot_order(
    peers: CrossReplicaGroup, plan: Plan, templates: Sequence[torch.Tensor], own: Shares
) -> Tensors:
    """The same bits whoever computed which slot (promise 4).

    Each replica collects one slice of every slot, adds them in slot order and hands the sum round.
    """
    total, size = _Sum(peers, templates, own), len(peers.replicas)
    held = [[share.slots for share in plan.shares.get(r, ())] for r in peers.replicas]
    # A replica sends one share in each turn. `arrivals` lists the shares as they come in.
    turns = [[turn < len(shares) for shares in held] for turn in range(max(map(len, held)))]
    arrivals = [shares[turn] for turn in range(len(turns)) for shares in held if turn < len(shares)]
    first, *others = sorted(range(len(arrivals)), key=arrivals.__getitem__)

    def lane(starts: range) -> Iterator[Collective]:
        outgoing = torch.empty(every_start.step, device=peers.device)
        incoming = torch.empty(len(arrivals) * every_start.step // size, device=peers.device)
        for start in starts:
            width = math.ceil(min(every_start.step, starts.stop - start) / size)
            bucket = outgoing[: size * width]
            slices = incoming[: len(arrivals) * width].view(-1, width)
            for turn, arrived in enumerate(slices.split([sum(senders) for senders in turns])):
                if size == 1:
                    total.read(held[0][turn], start, arrived[0])
                    continue
                if sends := turns[turn][peers.index]:
                    total.read(held[peers.index][turn], start, bucket)
                yield _all_to_all(bucket if sends else bucket[:0], turns[turn], arrived)
            for index in others:
                slices[first] += slices[index]
            if size > 1:
                yield _all_gather(slices[first], bucket.view(size, width))
            total.write(start, bucket if size > 1 else slices[first])

    # A lane has its bucket, the slices, and the copy of the bucket that an all-gather makes.
    every_start = total.bucket_starts(2 + math.ceil(len(arrivals) / size), multiple=size)
    run_in_lanes(peers, every_start, lane)
    return total.finish()


def sum_in_float8(
    peers: CrossReplicaGroup, templates: Sequence[torch.Tensor], own: Shares
) -> Tensors:
    """A quarter of the traffic of `sum_shares`, for values that every share has.

    It works on a copy, and leaves the shares intact.
    """
    size = len(peers.replicas)
    sizes = [template.numel() for template in templates]
    sizes.append(-sum(sizes) % (size * _FLOAT8_BLOCK))
    flat = torch.zeros(sum(sizes), device=peers.device)
    pieces = [p.view(t.shape) for p, t in zip(flat.split(sizes), templates, strict=False)]
    for tensors in own.values():
        torch._foreach_copy_(pieces, [tensor for tensor in tensors if tensor is not None])
    dtype = float8_dtype(templates[0].device)
    length = MAX_BUCKET_BYTES // flat.itemsize
    for bucket in flat.split(length - length % (size * _FLOAT8_BLOCK)):
        packed = _to_float8(bucket, dtype).view(size, -1)
        arrived = packed.clone()
        _run(peers, _all_to_all(packed.view(-1), [True] * size, arrived))
        total = _to_float8(_from_float8(arrived, dtype).view(size, -1).sum(0), dtype)
        packed[peers.index] = total
        _run(peers, _all_gather(total, packed))
        bucket.copy_(_from_float8(packed, dtype))
    _confirm(peers, checksum([flat]))
    return list(pieces)


def _to_float8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes: each block's values, then its float32 scale."""
    blocks = values.view(-1, _FLOAT8_BLOCK)
    largest = torch.finfo(dtype).max
    scales = (blocks.abs().amax(1, keepdim=True) / largest).clamp(min=torch.finfo().tiny)
    small = (blocks / scales).clamp(-largest, largest).to(dtype)
    return torch.cat([small.view(torch.uint8), scales.view(torch.uint8)], 1).view(-1)


def _from_float8(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    small, scales = packed.view(-1, _FLOAT8_BLOCK + 4).split(_FLOAT8_BLOCK, 1)
    return (small.view(dtype).float() * scales.view(torch.float32)).view(-1)


def _run(peers: CrossReplicaGroup, collective: Collective) -> None:
    """A replica that is alone has no group, and its tensors stay as they are."""
    if len(peers.replicas) > 1:
        peers.run(collective)


def _all_reduce(tensor: torch.Tensor) -> Collective:
    return lambda group: group.allreduce([tensor], dist.AllreduceOptions())


def _all_to_all(outgoing: torch.Tensor, senders: list[bool], arrived: torch.Tensor) -> Collective:
    """Sends each replica an equal slice. `arrived` gets a row from each one that sends."""
    arriving = [arrived.shape[1] * sends for sends in senders]
    leaving = [len(outgoing) // len(senders)] * len(senders)
    options = dist.AllToAllOptions()
    return lambda group: group.alltoall_base(arrived.view(-1), outgoing, arriving, leaving, options)


def _all_gather(own: torch.Tensor, rows: torch.Tensor) -> Collective:
    options = dist.distributed_c10d.AllgatherOptions()
    return lambda group: group.allgather([list(rows)], [own], options)


def exchange_cursors(
    peers: CrossReplicaGroup, plan: Plan, cursor_after: Callable[[int], bytes]
) -> dict[int, bytes]:
    """Gives every replica the next cursor of every slot in the step (promise 3)."""
    own = {slot for s in plan.shares.get(peers.replicas[peers.index], ()) for slot in s.slots}
    rooms = {
        slot: _LENGTH_BYTES + SEAL_BYTES + s.cursor_bytes for s in plan.counted for slot in s.slots
    }
    # Each slot's place is filled by one replica and zero elsewhere, so a sum gathers them.
    table = bytearray()
    for slot, room in rooms.items():
        cursor = peers.sign(slot, cursor_after(slot)) if slot in own else b""
        table += (len(cursor).to_bytes(_LENGTH_BYTES) + cursor).ljust(room, b"\0")
    travelling = torch.frombuffer(table, dtype=torch.uint8).to(peers.device)
    _run(peers, _all_reduce(travelling))
    cursors = {}
    for slot, place in zip(rooms, travelling.cpu().split(list(rooms.values())), strict=True):
        entry = place.numpy().tobytes()
        length = int.from_bytes(entry[:_LENGTH_BYTES])
        cursors[slot] = peers.verify(slot, entry[_LENGTH_BYTES:][:length])
    return cursors

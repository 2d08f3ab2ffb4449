"""Adds up the replicas' finished shares. Inputs are left intact, so a failure redoes nothing."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from titan_elastic.devices.detect import float8_dtype
from titan_elastic.protocol.messages import Plan
from titan_elastic.replica.peers import Peers
from titan_elastic.replica.secret import SEAL_BYTES

# None stands for a parameter that the batch did not reach.
Tensors = list[torch.Tensor | None]
Shares = Mapping[tuple[int, ...], Tensors]

# Bounds how long one call may take, so that one timeout suits every size of model.
_BUCKET = 16 << 20
_LENGTH_BYTES = 8
_FLOAT8_BLOCK = 256


class _Layout:
    """Tensors end to end in float32, then for each a count of the shares that have it."""

    def __init__(self, templates: Sequence[torch.Tensor], peers: Peers, multiple: int = 1) -> None:
        self._templates = templates
        self._device = peers.device
        sizes = [*(template.numel() for template in templates), len(templates)]
        self._sizes = [*sizes, -sum(sizes) % multiple]
        self.length = sum(self._sizes)

    def pack(self, tensors: Tensors | None) -> torch.Tensor:
        if tensors is None:
            return torch.zeros(self.length, device=self._device)
        flat = torch.empty(self.length, device=self._device)
        *pieces, present, padding = flat.split(self._sizes)
        for piece, tensor in zip(pieces, tensors, strict=True):
            if tensor is None:
                piece.zero_()
            else:
                piece.view(tensor.shape).copy_(tensor)
        present.copy_(torch.tensor([tensor is not None for tensor in tensors]))
        padding.zero_()
        return flat

    def unpack(self, flat: torch.Tensor) -> Tensors:
        *pieces, present, _ = flat.split(self._sizes)
        return [
            piece.view(template.shape) if count else None
            for piece, template, count in zip(
                pieces, self._templates, present.tolist(), strict=True
            )
        ]


def accumulate(total: Tensors, more: Tensors) -> Tensors:
    return [
        b if a is None else a if b is None else a.add_(b) for a, b in zip(total, more, strict=True)
    ]


def _all_reduce(peers: Peers, tensor: torch.Tensor) -> None:
    if len(peers.replicas) > 1:
        peers.run(lambda group: group.allreduce([tensor], dist.AllreduceOptions()))


def sum_shares(peers: Peers, templates: Sequence[torch.Tensor], own: Shares) -> Tensors:
    """A plain all-reduce: the same bits on every replica, but they depend on who had what."""
    layout = _Layout(templates, peers)
    [tensors] = own.values() or [None]
    flat = layout.pack(tensors)
    for bucket in flat.split(_BUCKET):
        _all_reduce(peers, bucket)
    return layout.unpack(flat)


def sum_in_slot_order(
    peers: Peers, plan: Plan, templates: Sequence[torch.Tensor], own: Shares
) -> Tensors:
    """The same bits whoever computed which slot (promise 4).

    Each replica collects one slice of every slot, adds them in slot order and hands the sum round.
    """
    size = len(peers.replicas)
    layout = _Layout(templates, peers, multiple=size)
    held = [[share.slots for share in plan.shares.get(r, ())] for r in peers.replicas]
    flats = [layout.pack(own[slots]) for slots in held[peers.index]]
    result = flats[0] if flats else layout.pack(None)
    step = _BUCKET - _BUCKET % size
    for start in range(0, layout.length, step):
        bucket = result[start : start + step]
        slices: dict[tuple[int, ...], torch.Tensor] = {}
        for turn in range(max(map(len, held))):
            senders = [turn < len(shares) for shares in held]
            outgoing = flats[turn][start : start + step] if turn < len(flats) else bucket[:0]
            arrived = _all_to_all(peers, outgoing, senders, len(bucket) // size)
            slices.update(zip((h[turn] for h in held if turn < len(h)), arrived, strict=True))
        total, *rest = (slices[slots] for slots in sorted(slices))
        for piece in rest:
            total += piece
        _all_gather(peers, bucket.view(size, -1), total)
    return layout.unpack(result)


def sum_in_float8(peers: Peers, templates: Sequence[torch.Tensor], own: Shares) -> Tensors:
    """A quarter of the traffic of `sum_shares`, for values that every share has."""
    size = len(peers.replicas)
    sizes = [template.numel() for template in templates]
    sizes.append(-sum(sizes) % (size * _FLOAT8_BLOCK))
    flat = torch.zeros(sum(sizes), device=peers.device)
    pieces = [p.view(t.shape) for p, t in zip(flat.split(sizes), templates, strict=False)]
    for tensors in own.values():
        torch._foreach_copy_(pieces, [tensor for tensor in tensors if tensor is not None])
    dtype = float8_dtype(templates[0].device)
    for bucket in flat.split(_BUCKET - _BUCKET % (size * _FLOAT8_BLOCK)):
        packed = _to_float8(bucket, dtype)
        arrived = _all_to_all(peers, packed, [True] * size, len(packed) // size)
        total = _to_float8(_from_float8(arrived, dtype).view(size, -1).sum(0), dtype)
        _all_gather(peers, packed.view(size, -1), total)
        bucket.copy_(_from_float8(packed, dtype))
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


def _all_to_all(
    peers: Peers, outgoing: torch.Tensor, senders: list[bool], width: int
) -> torch.Tensor:
    if len(senders) == 1:
        return outgoing.view(1, width)
    arrived = outgoing.new_empty(sum(senders) * width)
    arriving = [width * sends for sends in senders]
    leaving = [len(outgoing) // len(senders)] * len(senders)
    options = dist.AllToAllOptions()
    peers.run(lambda group: group.alltoall_base(arrived, outgoing, arriving, leaving, options))
    return arrived.view(-1, width)


def _all_gather(peers: Peers, rows: torch.Tensor, own: torch.Tensor) -> None:
    if len(rows) == 1:
        rows[0].copy_(own)
    else:
        options = dist.distributed_c10d.AllgatherOptions()
        peers.run(lambda group: group.allgather([list(rows)], [own], options))


def exchange_cursors(
    peers: Peers, plan: Plan, cursor_after: Callable[[int], bytes]
) -> dict[int, bytes]:
    """Gives every replica the next cursor of every slot in the step (promise 3)."""
    own = {slot for s in plan.shares.get(peers.replicas[peers.index], ()) for slot in s.slots}
    rooms = {
        slot: _LENGTH_BYTES + SEAL_BYTES + s.cursor_bytes for s in plan.counted for slot in s.slots
    }
    # Each slot's place is filled by one replica and zero elsewhere, so a sum gathers them.
    table = bytearray()
    for slot, room in rooms.items():
        cursor = peers.seal(slot, cursor_after(slot)) if slot in own else b""
        table += (len(cursor).to_bytes(_LENGTH_BYTES) + cursor).ljust(room, b"\0")
    travelling = torch.frombuffer(table, dtype=torch.uint8).to(peers.device)
    _all_reduce(peers, travelling)
    cursors = {}
    for slot, place in zip(rooms, travelling.cpu().split(list(rooms.values())), strict=True):
        entry = place.numpy().tobytes()
        length = int.from_bytes(entry[:_LENGTH_BYTES])
        cursors[slot] = peers.unseal(slot, entry[_LENGTH_BYTES:][:length])
    return cursors

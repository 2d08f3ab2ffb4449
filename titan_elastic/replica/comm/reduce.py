"""Adds up the replicas' contributions, so that every replica gets the same sums.

All members of the group call the same function together. `templates` gives the shape, type and
device of each sum, and `own` has this rank's contributions, of which there may be none. Each
function raises PeersLost if the transfer fails.

Gradients are summed in place, because a device has no room for a second copy. After a failure they
are partly summed, and of no use.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from titan_elastic.devices.detect import float8_dtype
from titan_elastic.protocol.messages import Contribution
from titan_elastic.replica.comm.buckets import (
    LANES,
    MAX_BUCKET_BYTES,
    FlatLayout,
    buffer_budget,
    new_buffer,
    run_in_lanes,
)
from titan_elastic.replica.comm.collectives import (
    Collective,
    all_gather,
    all_reduce,
    all_to_all,
    run_unless_alone,
)
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.group_thread import PeersLost
from titan_elastic.replica.tensors import OptionalTensors, checksum, word_sum

# The tensors of each contribution, by its slots, oldest first. All but the newest may have been
# moved to host memory.
TensorsBySlots = Mapping[tuple[int, ...], OptionalTensors]

# FP8 values share one scale in blocks of this many.
_FLOAT8_BLOCK = 256


class _Sum:
    """A sum that is made bucket by bucket in float32, into this rank's newest contribution."""

    def __init__(
        self,
        cross_replica: CrossReplicaGroup,
        templates: Sequence[torch.Tensor],
        own: TensorsBySlots,
    ) -> None:
        self._cross_replica = cross_replica
        gradient_bytes = sum(template.nbytes for template in templates)
        self._budget = buffer_budget(gradient_bytes, cross_replica.device.type)
        # A last tensor counts, for each of the others, the contributions in which it is not None.
        self._layout = FlatLayout([*(template.numel() for template in templates), len(templates)])
        self._own = {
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
        count = math.ceil(self._layout.length * torch.float32.itemsize / size)
        length = math.ceil(self._layout.length / count)
        return range(0, self._layout.length, length + -length % multiple)

    def read(self, slots: tuple[int, ...] | None, start: int, bucket: torch.Tensor) -> None:
        """Fills the bucket from one of this rank's contributions, or with zeros."""
        if slots is None:
            bucket.zero_()
        else:
            self._layout.read(self._own[slots], start, bucket)

    def write(self, start: int, bucket: torch.Tensor) -> None:
        """Stores a bucket whose sum is complete."""
        self._word_sums.append(word_sum(bucket))
        self._layout.write(self._result, start, bucket)

    def finish(self) -> OptionalTensors:
        """Returns the sums, with None for a tensor that no contribution had."""
        _confirm(self._cross_replica, torch.stack(self._word_sums).tolist())
        *sums, counts = self._result
        return [each if count else None for each, count in zip(sums, counts.tolist(), strict=True)]


def _confirm(cross_replica: CrossReplicaGroup, digest_of_result: object) -> None:
    """Raises PeersLost unless every replica has finished this exchange, with the same result.

    A kernel that is aborted on one replica can let the others' collectives end with garbage and no
    error. That replica never starts this last collective.
    """
    proof = cross_replica.proof("exchange", digest_of_result)
    total = torch.tensor([proof], device=cross_replica.device)
    run_unless_alone(cross_replica, all_reduce(total))
    if int(total) != proof * len(cross_replica.replicas):
        raise PeersLost("the replicas got different results from the exchange")


def sum_in_any_order(
    cross_replica: CrossReplicaGroup, templates: Sequence[torch.Tensor], own: TensorsBySlots
) -> OptionalTensors:
    """Sums by a plain all-reduce, whose rounding depends on which replica had which slot."""
    if not templates:  # A pipeline stage may have no part of the fragment that is synced.
        return []
    total = _Sum(cross_replica, templates, own)
    assert len(own) <= 1
    slots = next(iter(own), None)

    def lane(starts: range) -> Iterator[Collective]:
        buffer = new_buffer(all_starts.step, cross_replica.device)
        for start in starts:
            bucket = buffer[: starts.stop - start]
            total.read(slots, start, bucket)
            if len(cross_replica.replicas) > 1:
                yield all_reduce(bucket)
            total.write(start, bucket)

    all_starts = total.bucket_starts(buffers_per_lane=1)
    run_in_lanes(cross_replica, all_starts, lane)
    return total.finish()


def sum_in_slot_order(
    cross_replica: CrossReplicaGroup,
    contributions: Mapping[int, Sequence[Contribution]],
    templates: Sequence[torch.Tensor],
    own: TensorsBySlots,
) -> OptionalTensors:
    """Sums with the same rounding whichever replica had which slot (promise 4).

    Each bucket is cut into one slice for each replica. A replica receives its slice of every slot,
    adds those in slot order, and sends the sum to all. With slots 0, 1 and 2 that is always
    (0 + 1) + 2, even if one replica has computed both 0 and 2.
    """
    total, size = _Sum(cross_replica, templates, own), len(cross_replica.replicas)
    by_replica = [
        [each.slots for each in contributions.get(replica, ())]
        for replica in cross_replica.replicas
    ]
    # A replica sends one contribution in each turn. `turns` says who sends in which, and `arrivals`
    # lists the contributions' slots in the order in which they come in.
    turns = [
        [turn < len(slot_sets) for slot_sets in by_replica]
        for turn in range(max(map(len, by_replica)))
    ]
    arrivals = [
        slot_sets[turn]
        for turn in range(len(turns))
        for slot_sets in by_replica
        if turn < len(slot_sets)
    ]
    first, *others = sorted(range(len(arrivals)), key=arrivals.__getitem__)

    def lane(starts: range) -> Iterator[Collective]:
        outgoing = new_buffer(all_starts.step, cross_replica.device)
        incoming = new_buffer(slice_count * all_starts.step // size, cross_replica.device)
        for start in starts:
            width = math.ceil(min(all_starts.step, starts.stop - start) / size)
            bucket = outgoing[: size * width]
            slices = incoming[: len(arrivals) * width].view(-1, width)
            for turn, arrived in enumerate(slices.split([sum(senders) for senders in turns])):
                if size == 1:
                    total.read(by_replica[0][turn], start, arrived[0])
                    continue
                if sends := turns[turn][cross_replica.index]:
                    total.read(by_replica[cross_replica.index][turn], start, bucket)
                yield all_to_all(bucket if sends else bucket[:0], turns[turn], arrived)
            for index in others:
                slices[first] += slices[index]
            if size == 1:
                total.write(start, slices[first])
                continue
            # Not an all-gather, for which torch would allocate and fill one more bucket.
            copies = incoming[: size * width].view(size, width)
            copies[:first] = copies[first + 1 :] = slices[first]
            yield all_to_all(copies.view(-1), [True] * size, bucket.view(size, width))
            total.write(start, bucket)

    # A lane has its bucket and the slices, of which there is at least one for each replica.
    slice_count = max(len(arrivals), size)
    all_starts = total.bucket_starts(1 + math.ceil(slice_count / size), multiple=size)
    run_in_lanes(cross_replica, all_starts, lane)
    return total.finish()


def sum_in_float8(
    cross_replica: CrossReplicaGroup, templates: Sequence[torch.Tensor], own: TensorsBySlots
) -> OptionalTensors:
    """Sums with a quarter of the traffic, by rounding to FP8 on the way. No tensor may be None.

    It works on a copy, and leaves `own` intact.
    """
    size = len(cross_replica.replicas)
    sizes = [template.numel() for template in templates]
    sizes.append(-sum(sizes) % (size * _FLOAT8_BLOCK))
    flat = torch.zeros(sum(sizes), device=cross_replica.device)
    pieces = [p.view(t.shape) for p, t in zip(flat.split(sizes), templates, strict=False)]
    for tensors in own.values():
        torch._foreach_copy_(pieces, [tensor for tensor in tensors if tensor is not None])
    dtype = float8_dtype(templates[0].device)
    length = MAX_BUCKET_BYTES // flat.itemsize
    for bucket in flat.split(length - length % (size * _FLOAT8_BLOCK)):
        packed = _to_float8(bucket, dtype).view(size, -1)
        arrived = packed.clone()
        run_unless_alone(cross_replica, all_to_all(packed.view(-1), [True] * size, arrived))
        total = _to_float8(_from_float8(arrived, dtype).view(size, -1).sum(0), dtype)
        packed[cross_replica.index] = total
        run_unless_alone(cross_replica, all_gather(total, packed))
        bucket.copy_(_from_float8(packed, dtype))
    _confirm(cross_replica, checksum([flat]))
    return list(pieces)


def _to_float8(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns bytes: each block's FP8 values, followed by its float32 scale."""
    blocks = values.view(-1, _FLOAT8_BLOCK)
    largest = torch.finfo(dtype).max
    scales = (blocks.abs().amax(1, keepdim=True) / largest).clamp(min=torch.finfo().tiny)
    small = (blocks / scales).clamp(-largest, largest).to(dtype)
    return torch.cat([small.view(torch.uint8), scales.view(torch.uint8)], 1).view(-1)


def _from_float8(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    small, scales = packed.view(-1, _FLOAT8_BLOCK + 4).split(_FLOAT8_BLOCK, 1)
    return (small.view(dtype).float() * scales.view(torch.float32)).view(-1)

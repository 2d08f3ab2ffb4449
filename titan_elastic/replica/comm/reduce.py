"""Adds up the replicas' contributions, so that every replica gets the same sums.

All members of the group call the same function together. Each raises PeersLost if the transfer
fails.

Gradients are summed in place, because a device has no room for a second copy. After a failure they
are partly summed, and of no use.

The tensors are treated as one long vector, which is cut into buckets of equal length. A lane is a
set of buffers that carries one bucket at a time.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import torch

from titan_elastic.devices.detect import float8_dtype
from titan_elastic.replica.comm.cross_replica import (
    Collective,
    CrossReplicaGroup,
    PeersLost,
    all_gather,
    all_reduce,
    all_to_all,
)
from titan_elastic.replica.tensors import Digest, OptionalTensors, Pending, fetch, to_device

# While one lane's bucket is on the network, the other lane's is emptied and filled again.
LANES = 2
# By where a bucket is. The cap bounds how long one call may take, so that one timeout suits every
# size of model. A GPU's link needs larger calls to reach its speed.
MAX_BUCKET_BYTES = {"cuda": 256 << 20, "cpu": 64 << 20}
# The least room for buffers, by where they are. More room means fewer collectives, and the host
# has more to spare than a GPU.
_MIN_BUFFER_BYTES = {"cuda": 12 << 20, "cpu": 48 << 20}
# Enough for full buckets in a deterministic run, whose lanes have three buffers in a takeover.
_MOST_BUFFERS = LANES * 3
_GRADIENT_BYTES_PER_BUFFER_BYTE = 10
# The work units of one contribution.
Units = tuple[int, ...]
# The tensors of each contribution, oldest first. All but the newest may be in host memory.
TensorsByUnits = Mapping[Units, OptionalTensors]
# Does what `confirm` does with a sum's digest, in a collective that carries more.
Confirm = Callable[[int], None]

# FP8 values share one scale in blocks of this many.
_FLOAT8_BLOCK = 256
# The last buckets of an overlapped sum come after the backward pass, so they should be small.
FEWEST_OVERLAPPED_BUCKETS = 16
RESULTS_DIFFER = "the replicas got different results from the exchange"


def buffer_budget(gradient_bytes: int, device_type: str = "cuda") -> int:
    """Returns the most that an exchange's buffers take: 2.5% of the training state, with Adam."""
    fraction = gradient_bytes // _GRADIENT_BYTES_PER_BUFFER_BYTE
    most = _MOST_BUFFERS * MAX_BUCKET_BYTES[device_type]
    return min(max(fraction, _MIN_BUFFER_BYTES[device_type]), most)


def new_buffer(length: int, device: torch.device) -> torch.Tensor:
    """Returns uninitialised float32 memory. In a deterministic run `torch.empty` would fill it."""
    storage = torch.UntypedStorage(length * torch.float32.itemsize, device=device)
    return torch.empty(0, dtype=torch.float32, device=device).set_(storage)


def rehearsal(
    gradient_bytes: int, fixed_order: bool, cross_replica: CrossReplicaGroup
) -> Iterator[Collective]:
    """Yields the kinds of collective with which such a gradient is summed, on garbage."""
    device, size = cross_replica.device, len(cross_replica.replicas)
    if fixed_order:
        yield all_to_all(new_buffer(size, device), [True] * size, new_buffer(size, device)[:, None])
    else:
        bucket_bytes = min(buffer_budget(gradient_bytes) // LANES, MAX_BUCKET_BYTES[device.type])
        yield all_reduce(new_buffer(bucket_bytes // torch.float32.itemsize, device))


def _part(tensor: torch.Tensor, within: slice) -> torch.Tensor:
    """Returns a flat view of those elements. A tensor that is in one bucket needs no cut."""
    flat = tensor.view(-1)
    return flat if within.stop - within.start == flat.numel() else flat[within]


class FlatLayout:
    """Addresses tensors of given sizes as if they lay end to end, without copying them there."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._starts = list(accumulate(sizes, initial=0))
        self.length = self._starts[-1]

    def read(
        self, tensor_at: Callable[[int], torch.Tensor | None], start: int, bucket: torch.Tensor
    ) -> None:
        """Fills the bucket from position `start` on, with zeros for None and past the end."""
        targets, sources = [], []
        for index, within, piece in self.pieces(start, bucket):
            if (tensor := tensor_at(index)) is None:
                piece.zero_()
            else:
                targets.append(piece)
                sources.append(_part(tensor, within))
        if targets:
            torch._foreach_copy_(targets, sources, non_blocking=not bucket.is_cpu)
        if start + len(bucket) > self.length:
            bucket[self.length - start :].zero_()

    def add(
        self, tensor_at: Callable[[int], torch.Tensor | None], start: int, bucket: torch.Tensor
    ) -> None:
        """Like `read`, but adds to the bucket."""
        for index, within, piece in self.pieces(start, bucket):
            if (tensor := tensor_at(index)) is not None:
                piece += _part(tensor, within).to(bucket.device, non_blocking=not bucket.is_cpu)

    def write(
        self, tensor_at: Callable[[int], torch.Tensor], start: int, bucket: torch.Tensor
    ) -> None:
        """Copies the bucket into the tensors, from position `start` on."""
        # Not `_foreach_copy_`: on GPUs, torch 2.10's takes all targets to have the first's dtype.
        for index, within, piece in self.pieces(start, bucket):
            _part(tensor_at(index), within).copy_(piece)

    def pieces(self, start: int, bucket: torch.Tensor) -> Iterator[tuple[int, slice, torch.Tensor]]:
        """Returns, for each tensor in the bucket, its index, its part there, and a view of that."""
        if start >= self.length:
            return iter(())
        stop = min(start + len(bucket), self.length)
        parts = {}
        index = bisect_right(self._starts, start) - 1
        while (offset := self._starts[index]) < stop:
            parts[index] = slice(
                max(start - offset, 0), min(stop, self._starts[index + 1]) - offset
            )
            index += 1
        pieces = bucket[: stop - start].split([part.stop - part.start for part in parts.values()])
        return zip(parts, parts.values(), pieces, strict=True)


def run_in_lanes(
    cross_replica: CrossReplicaGroup, starts: range, lane: Callable[[range], Iterator[Collective]]
) -> None:
    """Deals the buckets that begin at `starts` to a few generators, which take turns.

    A generator yields a collective, and is resumed once it can follow that. The turns do not depend
    on timing, so every replica starts the same collectives in the same order.
    """
    lanes = [lane(starts[first::LANES]) for first in range(min(LANES, len(starts)))]
    # All lanes allocate before any starts, since an allocation may wait for the whole device.
    firsts = [(steps, next(steps, None)) for steps in lanes]
    turns = deque((steps, cross_replica.start(first)) for steps, first in firsts if first)
    while turns:
        steps, work = turns.popleft()
        cross_replica.follow(work)
        if collective := next(steps, None):
            turns.append((steps, cross_replica.start(collective)))
    cross_replica.wait_for_all()


@dataclass
class LateTensors:
    """A contribution that is still being computed."""

    # Returns the tensor at an index, once it is final. Past the last, it waits for the pass to end.
    wait_for: Callable[[int], torch.Tensor | None]
    # Whether the sum has begun to replace the tensors.
    is_overwritten: bool = False

    def __getitem__(self, index: int) -> torch.Tensor | None:
        return self.wait_for(index)


class Unconfirmed(NamedTuple):
    """The result of a sum. It counts only once all replicas are known to have the same digest."""

    sums: list[torch.Tensor]
    # For each, whether any contribution had it.
    is_there: Pending[list[bool]]
    digest: Pending[int]


class Sum:
    """A sum that is made bucket by bucket in float32, into this rank's newest contribution."""

    def __init__(
        self,
        cross_replica: CrossReplicaGroup,
        templates: Sequence[torch.Tensor],
        own: Mapping[Units, OptionalTensors | LateTensors],
    ) -> None:
        """`templates` gives the shape, type and device of each sum. `own` may be empty."""
        self.cross_replica = cross_replica
        self.own_units = list(own)
        self._templates, self._own = templates, own
        gradient_bytes = sum(template.nbytes for template in templates)
        self._budget = buffer_budget(gradient_bytes, cross_replica.device.type)
        # A last tensor counts, for each of the others, the contributions in which it is not None.
        self._layout = FlatLayout([*(template.numel() for template in templates), len(templates)])
        self._newest = own[self.own_units[-1]] if own else [None] * len(templates)
        self._results = {len(templates): torch.empty(len(templates), device=cross_replica.device)}
        if not isinstance(self._newest, LateTensors):  # An allocation may wait for the device.
            for index in range(len(templates)):
                self._result(index)
        self._digest = Digest()

    def bucket_starts(self, buffers_per_lane: int, multiple: int = 1) -> range:
        """Returns where each bucket begins. Its `step` is the length of a full bucket."""
        largest = MAX_BUCKET_BYTES[self.cross_replica.device.type]
        size = min(largest, self._budget // (LANES * buffers_per_lane))
        count = math.ceil(self._layout.length * torch.float32.itemsize / size)
        if isinstance(self._newest, LateTensors):
            count = max(count, FEWEST_OVERLAPPED_BUCKETS)
        length = math.ceil(self._layout.length / count)
        return range(0, self._layout.length, length + -length % multiple)

    def read(self, units: Units | None, start: int, bucket: torch.Tensor) -> None:
        """Fills the bucket from one of this rank's contributions, or with zeros."""
        if units is None:
            bucket.zero_()
        else:
            self._layout.read(partial(self._own_tensor, units), start, bucket)

    def read_all(self, start: int, bucket: torch.Tensor) -> None:
        """Fills the bucket with the sum of this rank's contributions."""
        self.read(self.own_units[-1] if self.own_units else None, start, bucket)
        for units in self.own_units[:-1]:
            self._layout.add(partial(self._own_tensor, units), start, bucket)

    def round_to_own_types(self, start: int, values: torch.Tensor) -> None:
        """Rounds a part of the sum as if it were stored in its tensors, such as to bfloat16."""
        for index, _, piece in self._layout.pieces(start, values):
            if index < len(self._templates) and self._templates[index].dtype != piece.dtype:
                piece.copy_(piece.to(self._templates[index].dtype))

    def write(self, start: int, bucket: torch.Tensor) -> None:
        """Stores a bucket whose sum is complete."""
        if isinstance(self._newest, LateTensors):
            self._newest.is_overwritten = True
        self._digest.add(bucket)
        self._layout.write(self._result, start, bucket)

    def finish(self, confirm_digest: Confirm | None = None) -> OptionalTensors:
        """Returns the sums, with None for a tensor that no contribution had."""
        result = self.unconfirmed()
        fetch([result.digest, result.is_there])
        (confirm_digest or partial(confirm, self.cross_replica))(result.digest.value())
        pairs = zip(result.sums, result.is_there.value(), strict=True)
        return [total if is_there else None for total, is_there in pairs]

    def unconfirmed(self) -> Unconfirmed:
        """Returns the result, without a wait for the device or for the peers."""
        count = len(self._templates)
        is_there = Pending([self._results[count]], lambda each: list(map(bool, each.tolist())))
        return Unconfirmed(list(map(self._result, range(count))), is_there, self._digest.pending())

    def _own_tensor(self, units: Units, index: int) -> torch.Tensor | None:
        tensors, count = self._own[units], len(self._templates)
        if index < count:
            return tensors[index]
        if isinstance(tensors, LateTensors):  # What follows waits for the peers, so no hook may.
            tensors.wait_for(count)
        is_there = [tensors[at] is not None for at in range(count)]
        return to_device(torch.tensor(is_there, dtype=torch.float32), self.cross_replica.device)

    def _result(self, index: int) -> torch.Tensor:
        if index not in self._results:
            tensor, template = self._newest[index], self._templates[index]
            if tensor is None or tensor.device != template.device:
                tensor = template.new_empty(template.shape)
            self._results[index] = tensor
        return self._results[index]


def confirm(cross_replica: CrossReplicaGroup, digest_of_result: object) -> None:
    """Raises PeersLost unless every replica has finished this exchange, with the same result.

    A kernel that is aborted on one replica can let the others' collectives end with garbage and no
    error. That replica never starts this last collective.
    """
    proof = cross_replica.proof("exchange", digest_of_result)
    total = torch.tensor([proof], device=cross_replica.device)
    cross_replica.run_unless_alone(all_reduce(total))
    if int(total) != proof * len(cross_replica.replicas):
        raise PeersLost(RESULTS_DIFFER)


def sum_in_any_order(total: Sum, has_several: bool = False) -> Sum:
    """Sums by a plain all-reduce, whose rounding depends on which replica had which units.

    `has_several` says whether any replica brings several contributions.
    """
    cross_replica = total.cross_replica

    def lane(starts: range) -> Iterator[Collective]:
        buffer = new_buffer(all_starts.step, cross_replica.device)
        for start in starts:
            bucket = buffer[: starts.stop - start]
            total.read_all(start, bucket)
            if len(cross_replica.replicas) > 1:
                yield all_reduce(bucket)
            total.write(start, bucket)

    all_starts = total.bucket_starts(buffers_per_lane=1 + has_several)
    run_in_lanes(cross_replica, all_starts, lane)
    return total


def sum_in_unit_order(
    total: Sum, contributions: Mapping[int, Sequence[Units]], units_per_slot: int
) -> Sum:
    """Sums with the same rounding whichever replica had which units (promise 4).

    Each bucket is cut into one slice for each replica. A replica receives its slice of every
    contribution, adds those up, and sends the sum to all. It first adds the units of each slot in
    order, as gradient accumulation does, and then the slots in order. With two slots of units 0, 1,
    2 and 3, 4, 5 that is always ((0 + 1) + 2) + ((3 + 4) + 5).
    """
    cross_replica, size = total.cross_replica, len(total.cross_replica.replicas)
    by_replica = [contributions.get(replica, ()) for replica in cross_replica.replicas]
    # A replica sends one contribution in each turn. `turns` says who sends in which, and `arrivals`
    # lists the contributions' units in the order in which they come in.
    turns = [[turn < len(own) for own in by_replica] for turn in range(max(map(len, by_replica)))]
    arrivals = [own[turn] for turn in range(len(turns)) for own in by_replica if turn < len(own)]
    in_order = sorted(range(len(arrivals)), key=arrivals.__getitem__)
    slots = [
        list(parts) for _, parts in groupby(in_order, lambda at: arrivals[at][0] // units_per_slot)
    ]
    first = in_order[0]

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
            for leading, *borrowed in slots:
                for index in borrowed:
                    slices[leading] += slices[index]
                    total.round_to_own_types(start + cross_replica.index * width, slices[leading])
                if leading != first:
                    slices[first] += slices[leading]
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
    return total


def sum_in_float8(
    cross_replica: CrossReplicaGroup, templates: Sequence[torch.Tensor], own: TensorsByUnits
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
    length = MAX_BUCKET_BYTES["cpu"] // flat.itemsize  # The rounding makes several copies of it.
    for bucket in flat.split(length - length % (size * _FLOAT8_BLOCK)):
        packed = _to_float8(bucket, dtype).view(size, -1)
        arrived = packed.clone()
        cross_replica.run_unless_alone(all_to_all(packed.view(-1), [True] * size, arrived))
        total = _to_float8(_from_float8(arrived, dtype).view(size, -1).sum(0), dtype)
        packed[cross_replica.index] = total
        cross_replica.run_unless_alone(all_gather(total, packed))
        bucket.copy_(_from_float8(packed, dtype))
    confirm(cross_replica, Digest([flat]).value())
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

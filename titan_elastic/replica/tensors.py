"""Moves gradients in and out of sharded parameters, and checks the values of tensors."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch
import xxhash
from torch.distributed.tensor import DTensor

from titan_elastic.compat.dtensor import gradient_template, local
from titan_elastic.protocol.digest import digest_number

# Gradients or sums of them. None stands for a parameter that the batch did not reach.
OptionalTensors = list[torch.Tensor | None]

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_ROW_LENGTH = 2048
# A table of that many rows takes 32 MiB as 64-bit numbers.
_MOST_ROWS = 2048
SKETCH_LENGTH = 16

T = TypeVar("T")


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in host memory. From a GPU, the copy is only queued."""
    if tensor.device.type == "cpu":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a small tensor of the host's on the device. To a GPU, the copy is only queued."""
    if device.type == "cpu":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


class Pending(Generic[T]):
    """A value that is made from small tensors, which a device may have yet to compute."""

    def __init__(self, tensors: Iterable[torch.Tensor], make: Callable[..., T]) -> None:
        self.tensors, self._make = list(tensors), make

    def value(self) -> T:
        fetch([self])
        return self._make(*self.tensors)


def fetch(values: Sequence[Pending[Any]]) -> None:
    """Brings all their tensors to the host, with one wait for the device."""
    held = [tensor for each in values for tensor in each.tensors if not tensor.is_cpu]
    for each in values:
        each.tensors = list(map(to_host, each.tensors))
    if held:
        torch.cuda.current_stream().synchronize()


def shaped_like(parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Wraps this rank's values so that they can be `parameter.grad`. It undoes `local`."""
    values = values.to(gradient_template(parameter))
    if not isinstance(parameter, DTensor):
        return values
    # As FSDP does. `from_local` is slow, and would move an offloaded gradient to the GPU.
    return DTensor(values, parameter._spec, requires_grad=False)


def placed_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Returns the parameter's gradient, sharded as the parameter is."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor):
        assert isinstance(parameter, DTensor)
        # Sequence parallelism leaves partial sums, which a replica with no slot cannot know.
        if gradient.placements != parameter.placements:
            return gradient.redistribute(placements=parameter.placements)
    return gradient


def take_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Returns this rank's contiguous shard of the gradient, and sets `parameter.grad` to None."""
    gradient, parameter.grad = placed_gradient(parameter), None
    return None if gradient is None else local(gradient).contiguous()


def norms(tensors: Sequence[torch.Tensor]) -> Pending[list[float]]:
    """Returns their 2-norms, with bits that do not depend on where the tensors lie in memory.

    CUDA adds in another order if a tensor is not aligned, as FSDP's shards may not be, or if a list
    has tensors that are empty or of several types.
    """
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            alike[tensor.device, tensor.dtype].append(index)
    places, stacks = [], []
    for (device, dtype), indices in alike.items():
        of = partial(torch._foreach_norm, ord=2, dtype=torch.promote_types(dtype, torch.float32))
        unaligned = {at for at in indices if device.type != "cpu" and tensors[at].data_ptr() % 16}
        aligned = [at for at in indices if at not in unaligned]
        values = [*of([tensors[at] for at in aligned])] if aligned else []
        values += [of([tensors[at].clone()])[0] for at in unaligned]  # One copy at a time.
        places += [*aligned, *unaligned]
        stacks.append(torch.stack(values))
    count = len(tensors)

    def in_order(*stacks: torch.Tensor) -> list[float]:
        found = dict(zip(places, (norm for each in stacks for norm in each.tolist()), strict=True))
        return [found.get(index, 0.0) for index in range(count)]

    return Pending(stacks, in_order)


def squared_norm(tensors: Iterable[torch.Tensor]) -> Pending[float]:
    """Returns the sum of the squares of all floating-point values, which may overflow."""
    stacks = norms([each for each in tensors if each.is_floating_point()]).tensors
    return Pending(stacks, lambda *own: sum(x * x for each in own for x in each.tolist()))


def sketch(tensors: Iterable[torch.Tensor | None], seed: int) -> list[float]:
    """Returns a few random projections. Two sketches are about as far apart as their tensors."""
    totals: dict[torch.device, torch.Tensor] = {}
    for index, tensor in enumerate(tensors):
        if tensor is None or not tensor.is_floating_point():
            continue
        generator = torch.Generator().manual_seed(digest_number(seed, index))
        for table in _tables(tensor.detach().reshape(-1)):
            # A value's sign is the product of one for its row and one for its column.
            signs = (
                torch.randint(2, (sum(table.shape), SKETCH_LENGTH), generator=generator) * 2.0 - 1
            )
            rows, columns = signs.to(table.device).split(list(table.shape))
            total = ((table.float() @ columns) * rows).sum(0).double()
            totals[table.device] = totals.get(table.device, 0) + total
    return sum((each.cpu() for each in totals.values()), torch.zeros(SKETCH_LENGTH)).tolist()


class Digest:
    """A 48-bit digest of every bit of some tensors, and of where each bit is.

    Host memory is hashed as it is. A GPU cannot do that, so it first reduces each row of words to a
    sum with random 64-bit factors, which two different rows share with a chance of 2**-32 at most.
    Only digests of tensors on the same kind of device can be compared.
    """

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._hashed = xxhash.xxh3_64()
        self._row_sums: list[torch.Tensor] = []
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: torch.Tensor) -> None:
        """Takes the tensor's present values in. It does not wait for a device."""
        self._hashed.update(tensor.nbytes.to_bytes(8))
        if not tensor.numel():
            return
        flat = tensor.detach().contiguous().view(-1)
        if flat.is_cpu:
            self._hashed.update(flat.view(torch.uint8).numpy().data)
        else:
            self._row_sums += row_sums(flat)

    def pending(self) -> Pending[int]:
        """Returns the digest of what has been added so far."""
        so_far = self._hashed.copy()

        def finish(*row_sums: torch.Tensor) -> int:
            hashed = so_far.copy()
            for each in row_sums:
                hashed.update(each.numpy().data)
            return digest_number(hashed.intdigest())

        return Pending([torch.cat(self._row_sums)] if self._row_sums else [], finish)

    def value(self) -> int:
        return self.pending().value()


def row_sums(flat: torch.Tensor) -> list[torch.Tensor]:
    """Returns what a device contributes to a `Digest`."""
    words = flat.view(_INTEGER_OF_SIZE.get(flat.element_size(), torch.int32))
    factors = _row_factors(flat.device)
    return [(table * factors[: table.shape[1]]).sum(1) for table in _tables(words)]


@cache
def _row_factors(device: torch.device) -> torch.Tensor:
    random_bytes = hashlib.shake_128(b"row factors").digest(8 * _ROW_LENGTH)
    return torch.frombuffer(bytearray(random_bytes), dtype=torch.int64).to(device)


def _tables(flat: torch.Tensor) -> list[torch.Tensor]:
    """Returns views of all values as tables, each small enough for a temporary copy."""
    in_rows = len(flat) - len(flat) % _ROW_LENGTH
    tables = [*flat[:in_rows].view(-1, _ROW_LENGTH).split(_MOST_ROWS), flat[None, in_rows:]]
    return [table for table in tables if table.numel()]

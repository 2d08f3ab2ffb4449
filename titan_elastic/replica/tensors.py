"""Moves gradients in and out of sharded parameters, and checks the values of tensors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor

from titan_elastic.compat.dtensor import local
from titan_elastic.protocol.digest import digest_number

# Gradients or sums of them. None stands for a parameter that the batch did not reach.
OptionalTensors = list[torch.Tensor | None]

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_WORDS_HASHED_WHOLE = 4096


def shaped_like(parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Wraps this rank's values so that they can be `parameter.grad`. It undoes `local`."""
    values = values.to(local(parameter))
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


def _scalars(
    tensors: Iterable[torch.Tensor], reduce: Callable[[torch.Tensor], torch.Tensor]
) -> list[Any]:
    """Reduces each tensor to a number, waiting for the device once rather than once each."""
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            scalar = reduce(tensor)
            groups[scalar.device, scalar.dtype].append(scalar)
    return [number for group in groups.values() for number in torch.stack(group).tolist()]


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Returns whether each tensor has a finite sum, which it has not if any value is NaN."""
    return all(map(math.isfinite, _scalars(tensors, torch.sum)))


def squared_norm(tensors: Iterable[torch.Tensor]) -> float:
    """Returns the sum of the squares of all values in the floating-point tensors."""
    floats = (tensor for tensor in tensors if tensor.is_floating_point())
    return float(sum(norm * norm for norm in _scalars(floats, torch.linalg.vector_norm)))


def word_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the wrapping sum of the tensor's bits, read as integers."""
    word = _INTEGER_OF_SIZE.get(tensor.element_size(), torch.int32)
    return tensor.reshape(-1).view(word).sum(dtype=word)


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Returns a 48-bit digest of each tensor's `word_sum`. Any one flipped bit changes it."""
    return digest_number(_scalars(tensors, word_sum))


def positional_digest(tensors: Iterable[torch.Tensor]) -> int:
    """Returns a 48-bit digest that depends on where each value is, and not on its device.

    Each tensor is read as a table of integers, and the wrapping sum of each row and each column is
    hashed. Changes can cancel only if there are at least four, at the corners of a rectangle. It
    reads the tensors twice and copies none.
    """
    sums = [piece.view(torch.uint8) for tensor in tensors for piece in _table_sums(tensor)]
    on_host = {}
    for device in {piece.device for piece in sums}:  # One wait for each device.
        own = [piece for piece in sums if piece.device == device]
        on_host[device] = iter(torch.cat(own).cpu().split([len(piece) for piece in own]))
    hashed = xxhash.xxh3_64()
    for piece in sums:
        hashed.update(next(on_host[piece.device]).numpy().data)
    return digest_number(hashed.intdigest())


def _table_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the sums of the rows, those of the columns, and the words that fill no row."""
    if not tensor.numel():
        return []
    word = _INTEGER_OF_SIZE.get(tensor.element_size(), torch.int32)
    words = tensor.detach().contiguous().view(-1).view(word)
    if len(words) <= _WORDS_HASHED_WHOLE:
        return [words]
    width = 1 << len(words).bit_length() // 2
    table = words[: len(words) - len(words) % width].view(-1, width)
    sums = [table.sum(1, dtype=word), table.sum(0, dtype=word)]
    return sums if table.numel() == len(words) else [*sums, words[table.numel() :]]

"""Works directly on this rank's shard of a DTensor.

DTensor works out how to shard each operation at its first use in a process. That would be most of
a replacement's start-up, so operations that need no communication go around it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_ELEMENTWISE = {torch._fused_adamw_, torch._fused_adam_}


def local(tensor: Any) -> torch.Tensor:
    """Returns the plain tensor behind a DTensor, an FP8 weight wrapper or both, without a copy."""
    while is_traceable_wrapper_subclass(tensor):
        if isinstance(tensor, AsyncCollectiveTensor):
            tensor = tensor.wait()
        else:
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.detach()


def _shard(tensor: Any) -> Any:
    """Unwraps a DTensor only. Unlike `local`, it keeps any wrapper inside that."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _are_sharded_alike(tensors: tuple[Any, ...]) -> bool:
    """Returns whether an elementwise operation on these can run on their shards instead."""
    if not (sharded := [t for t in tensors if isinstance(t, DTensor)]):
        return True
    first, *others = sharded
    return (
        all(isinstance(t, DTensor) or getattr(t, "ndim", 0) == 0 for t in tensors)
        and not any(placement.is_partial() for placement in first.placements)
        and all(
            (t.placements, t.shape, t.device_mesh)
            == (first.placements, first.shape, first.device_mesh)
            for t in others
        )
    )


class OnShards(TorchFunctionMode):
    """A context in which Adam's fused kernels run directly on this rank's shards."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ELEMENTWISE and not any(
            isinstance(value, DTensor) for value in (*args, *kwargs.values())
        ):
            # Each list has one tensor for each parameter: the weights, a moment and so on.
            lists = [value for value in args if isinstance(value, list) and value]
            if all(map(_are_sharded_alike, zip(*lists, strict=True))):
                args = [list(map(_shard, a)) if isinstance(a, list) else a for a in args]
        return func(*args, **kwargs)


@contextmanager
def rough_weights() -> Iterator[None]:
    """Makes `torch.nn.init`'s normal draws fill each shard with small uniform values instead.

    That is much faster. Use it only for weights that a heal or a checkpoint will replace.
    """

    def on_shard(draw: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def draw_roughly(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if not isinstance(tensor, DTensor):
                return draw(tensor, *args, **kwargs)
            local(tensor).uniform_(-0.02, 0.02)
            return tensor

        return draw_roughly

    draws = {name: getattr(torch.nn.init, name) for name in ("normal_", "trunc_normal_")}
    vars(torch.nn.init).update({name: on_shard(draw) for name, draw in draws.items()})
    try:
        yield
    finally:
        vars(torch.nn.init).update(draws)

"""Keeps DTensor from planning operations that need no plan.

It plans each at its first use in a process, and that would be most of a replacement's start-up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from titan_elastic.replica.tensors import local

_ELEMENTWISE = {torch._fused_adamw_, torch._fused_adam_}


def _shard(tensor: Any) -> Any:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _lines_up(tensors: tuple[Any, ...]) -> bool:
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
    """Runs Adam's elementwise kernels straight on this rank's shards."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ELEMENTWISE and not any(
            isinstance(value, DTensor) for value in (*args, *kwargs.values())
        ):
            lists = [value for value in args if isinstance(value, list) and value]
            if all(map(_lines_up, zip(*lists, strict=True))):
                args = [list(map(_shard, a)) if isinstance(a, list) else a for a in args]
        return func(*args, **kwargs)


@contextmanager
def rough_weights() -> Iterator[None]:
    """For sharded weights that will be replaced: each rank draws its own, untruncated."""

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

"""Clips gradients by a norm that has the same bits on every replica (promise 1).

An all-reduce adds the ranks' parts in an order that follows the hosts' topology. Replicas on
unlike hosts would clip differently, and drift apart.
"""

import math
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from titan_elastic.compat.dtensor import local
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.tensors import norms, placed_gradient


def _shard_count(tensor: torch.Tensor) -> int:
    """Returns into how many different parts the tensor is cut."""
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


@torch.no_grad()
def clip_gradients(
    parameters: Sequence[torch.Tensor],
    max_norm: float,
    intra_replica: IntraReplicaGroup,
    stage_ranks: int,
) -> torch.Tensor:
    """Clips by the whole model's 2-norm, and returns that. Call it on all ranks of the replica.

    `stage_ranks` is the number of ranks in one pipeline stage, which share each of its parameters.
    """
    for parameter in parameters:
        parameter.grad = placed_gradient(parameter)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shards = [local(gradient) for gradient in gradients]
    # Each value counts once, however many ranks hold a copy of it.
    [squares] = intra_replica.gather(
        sum(
            norm * norm * _shard_count(gradient) / stage_ranks
            for norm, gradient in zip(norms(shards).value(), gradients, strict=True)
        )
    )
    total = math.sqrt(sum(squares))
    # A norm that overflows must not clip to zero, and so pass for a step. A NaN fails a local step.
    factor = max_norm / (total + 1e-6) if math.isfinite(total) else math.nan
    if shards and not factor >= 1:
        torch._foreach_mul_(shards, factor)
    return torch.tensor(total)

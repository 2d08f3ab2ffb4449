"""Keeps the gradients of the work units that this rank has finished, until they are exchanged."""

from collections.abc import Sequence

import torch

from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.messages import Contribution
from titan_elastic.replica.comm.buckets import MAX_BUCKET_BYTES, buffer_budget
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.tensors import OptionalTensors


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in host memory, which is pinned if it comes from a GPU."""
    if tensor.device.type == "cpu":
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


class FinishedGradients:
    """Keeps at most one gradient on the device, as plain training does."""

    def __init__(self, heartbeat: HeartbeatSender) -> None:
        # The gradient of each contribution, by its units, oldest first.
        self.tensors: dict[tuple[int, ...], OptionalTensors] = {}
        self._heartbeat = heartbeat

    def keep_only(self, contributions: Sequence[Contribution]) -> None:
        """Frees the gradients of all other contributions."""
        self.tensors = {
            contribution.units: self.tensors[contribution.units] for contribution in contributions
        }

    def move_to_host(self) -> None:
        """Moves every gradient to host memory. Call it before another pass."""
        for tensors in self.tensors.values():
            for index, tensor in enumerate(tensors):
                if tensor is not None:
                    # A phase for each tensor, since pinning all the memory can take many seconds.
                    with self._heartbeat(Phase.EXCHANGE):
                        tensors[index] = to_host(tensor)

    def add(
        self, contribution: Contribution, units: Sequence[int], tensors: OptionalTensors
    ) -> None:
        """Stores the gradient of a contribution's last `units`, plus that of its earlier ones."""
        if earlier := contribution.units[: -len(units)]:
            budget = buffer_budget(sum(tensor.nbytes for tensor in tensors if tensor is not None))
            pairs = zip(tensors, self.tensors.pop(earlier), strict=True)
            tensors = [_added(new, old, min(budget, MAX_BUCKET_BYTES)) for new, old in pairs]
        self.tensors[contribution.units] = tensors


def _added(
    new: torch.Tensor | None, old: torch.Tensor | None, piece_bytes: int
) -> torch.Tensor | None:
    """Adds `old` to `new` in place, bringing it to the device a piece at a time."""
    if new is None or old is None:
        return old if new is None else new
    length = piece_bytes // new.itemsize
    for target, piece in zip(new.view(-1).split(length), old.view(-1).split(length), strict=True):
        target += piece.to(target.device, non_blocking=True)
    return new

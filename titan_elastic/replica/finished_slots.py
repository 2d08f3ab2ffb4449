"""The gradients of the slots that this rank has finished for the step in hand."""

from collections.abc import Sequence

import torch

from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.messages import Contribution
from titan_elastic.replica.comm.buckets import MAX_BUCKET_BYTES, buffer_budget
from titan_elastic.replica.comm.reduce import Tensors
from titan_elastic.replica.heartbeat import HeartbeatSender


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in host memory, which is pinned if it comes from a GPU."""
    if tensor.device.type == "cpu":
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


class FinishedSlots:
    """The device holds one slot's gradient at most, as it does in plain training."""

    def __init__(self, activity: HeartbeatSender) -> None:
        # By slots, oldest first.
        self.tensors: dict[tuple[int, ...], Tensors] = {}
        self._activity = activity

    def keep(self, shares: Sequence[Contribution]) -> None:
        """Frees the gradients of all other shares."""
        self.tensors = {share.slots: self.tensors[share.slots] for share in shares}

    def make_room(self) -> None:
        """Moves every gradient to host memory. Call it before another slot is computed."""
        for tensors in self.tensors.values():
            for index, tensor in enumerate(tensors):
                if tensor is not None:
                    # A phase for each tensor, since pinning all the memory can take many seconds.
                    with self._activity(Phase.EXCHANGE):
                        tensors[index] = to_host(tensor)

    def add(self, share: Contribution, tensors: Tensors) -> None:
        """Stores a slot's gradient. If the share has earlier slots too, theirs is added to it."""
        if earlier_slots := share.slots[:-1]:
            budget = buffer_budget(sum(tensor.nbytes for tensor in tensors if tensor is not None))
            pairs = zip(tensors, self.tensors.pop(earlier_slots), strict=True)
            tensors = [_added(new, old, min(budget, MAX_BUCKET_BYTES)) for new, old in pairs]
        self.tensors[share.slots] = tensors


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

"""What a session needs from the training framework."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
import torch

from titan_elastic.protocol.messages import Action, Plan
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.reduce import Shares, Tensors
from titan_elastic.replica.state import TrainingState


@dataclass
class SlotResult:
    """One rank's part of a slot. The sums add up over ranks to the replica's."""

    tensors: Tensors
    tokens: float
    valid_tokens: float
    loss_sum: float
    mean_loss: float


class Learner(Protocol):
    """A way to turn batches into tensors that replicas add up."""

    # All that a heal carries, and the part of it that is the same on every replica.
    state: TrainingState
    shared_state: TrainingState
    # Whether a replica's slots may be added together before they are exchanged.
    merges_slots: bool
    # Whether `exchange` overwrites the shares, so that they are of no use after it has failed.
    sums_in_place: bool

    def batch_count(self, step: int) -> int: ...

    def compute(self, step: int, batches: Sequence[Any], reseed: Callable[[], None]) -> SlotResult:
        """Works on one slot, from the state after `step`."""

    def exchange(self, peers: CrossReplicaGroup, plan: Plan, own: Shares) -> Tensors: ...

    def apply(self, plan: Plan, sums: Tensors) -> None: ...

    def rewind(self) -> bool:
        """Returns to the last commit, even from an exception.

        Returns True if that voids this replica's finished work.
        """


@dataclass
class Restored:
    step: int
    positions: tuple[int, ...]
    finished: bool


class Storage(Protocol):
    """Checkpoints. `load` and `save` are called on all ranks of one replica."""

    # These hold on rank 0. A save that ends sets all the others before it clears `saving`.
    # The step being written in the background, or zero; and the last one that was published.
    saving: int
    saved: int
    # How many saves have failed, why the last save did, if so, and whether that was an OSError.
    failures: int
    error: str
    error_is_the_disks: bool

    def wait_for_staging(self) -> None:
        """Returns once a background write no longer reads the live state."""

    def newest(self) -> int | None:
        """Returns the step of the checkpoint to go on from, if any. Called on rank 0."""

    def load(self, step: int) -> Restored | None:
        """Returns None, with the state untouched, if that checkpoint is damaged or gone.

        `newest` then gives another.
        """

    def save(
        self, step: int, positions: tuple[int, ...], ending: Action | None, fenced: bool
    ) -> None:
        """Starts a save, and for an ending waits for it. A failure is recorded and not raised.

        `fenced` says that a later state may exist elsewhere. The checkpoint then gets a name of
        its own, and is used only if nothing later is on disk.
        """


def seed_generators(seed: int, device: torch.device) -> None:
    random.seed(seed)
    numpy.random.seed(divmod(seed, 1 << 32))  # It takes 32 bits at a time.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)

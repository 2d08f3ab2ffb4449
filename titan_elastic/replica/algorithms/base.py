"""What a session needs from an algorithm, and what the algorithms have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch.distributed.checkpoint.stateful import Stateful

from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.plans import Commit
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.reduce import Confirm, TensorsByUnits
from titan_elastic.replica.engine import Batch, Note, PassTotals, StepStats
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import OptionalTensors


@dataclass
class PassResult:
    """One rank's part of the work units of one pass."""

    # What the replicas add up: gradients, or changes of the weights.
    tensors: OptionalTensors
    totals: PassTotals
    # How many of the last tensors are counters, whose size says nothing of the gradient's.
    counters: int = 0

    @property
    def gradients(self) -> OptionalTensors:
        return self.tensors[: len(self.tensors) - self.counters]


class Algorithm(Protocol):
    """Turns batches into tensors, adds those up over all work units, and applies the sums.

    Every method is called on all ranks of the replica.
    """

    # All that a heal copies.
    state: TrainingState
    # The part of it that is the same on every replica, and that checksums therefore cover.
    shared_state: TrainingState
    # State of the algorithm's own that a checkpoint must hold, by its key there.
    extra_checkpoint_state: Mapping[str, Stateful]
    # It is part of `state` and of the checkpoints, unless the job is semi-synchronous.
    ledger: Ledger
    # Whether one replica's passes may be added together before they are exchanged.
    merges_passes: bool
    # Whether `exchange` overwrites its input, which is then of no use if the exchange fails.
    sums_in_place: bool

    def compute(
        self, step: int, batches: Sequence[Batch], before_microbatch: Callable[[int], None]
    ) -> PassResult:
        """Computes one pass from the state after `step`. The callback is as in `Engine`.

        There are no batches if all units of the pass are left out.
        """

    def exchange(
        self, cross_replica: CrossReplicaGroup, plan: Commit, own: TensorsByUnits, confirm: Confirm
    ) -> OptionalTensors:
        """Returns the sums over all replicas. All members of the plan call it together.

        It may call `confirm` for one sum. Raises PeersLost if the transfer fails.
        """

    def apply(self, plan: Commit, sums: OptionalTensors, notes: Sequence[Note] = ()) -> None:
        """Moves the state on to the plan's outcome."""

    def rewind(self) -> bool:
        """Returns to the last commit, even after an exception, so that the state can be saved.

        Returns True if that has made this replica's finished units void.
        """


def step_stats(plan: Commit) -> StepStats:
    """Adds up the figures of a commit's contributions, in an order that every replica shares."""
    contributions = plan.in_unit_order
    valid_tokens = max(1, sum(each.valid_tokens for each in contributions))
    return StepStats(
        previous_step=plan.previous_step,
        step=plan.outcome.step,
        loss=sum(each.loss_sum for each in contributions) / valid_tokens,
        max_loss=max(each.max_loss for each in contributions),
        tokens=sum(each.tokens for each in contributions),
        valid_tokens=valid_tokens,
        replicas=len(plan.quorum.holders),
    )

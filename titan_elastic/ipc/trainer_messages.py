"""What a trainer tells the controller about training, and what the controller tells a trainer.

The agent passes both along. Unless its docstring says otherwise, only rank 0 sends a message.
The tags appear in each rank's log, which is the only record of a job under torchrun.
"""

from typing import Any

from titan_elastic.ipc.codec import Message
from titan_elastic.job.faults import ScheduledFault
from titan_elastic.protocol.messages import Roster, Spike


class Ready(Message, frozen=True, tag="ready"):
    """This rank has warmed up, and waits for `Admit`. Every rank sends it."""

    # How long its first slot took, or is assumed to take if it skipped the warm-up.
    cold_slot_seconds: float


class Committed(Message, frozen=True, tag="commit"):
    """This replica has applied a step."""

    # The term in which the quorum agreed on the step.
    term: int
    # The step that the state is at now.
    step: int
    # The step that it was at before. That is more than one back in semi-synchronous training.
    previous_step: int
    # The running hash of all committed steps, this one included.
    lineage: str
    # The mean loss over all slots of the step. It may be NaN or infinite.
    loss: float
    # The number of tokens in all slots of the step.
    tokens: int
    # The replicas that committed it.
    replicas: tuple[int, ...]
    # The slots that it consists of.
    slots: tuple[int, ...]
    # How long a whole slot would take this replica at its pace in this step, or zero if it
    # computed nothing.
    slot_seconds: float
    # How many of the step's work units each of `replicas` has computed.
    units: tuple[int, ...] = ()
    # As in `OptimizerFigures`.
    learning_rate: float | None = None
    grad_norm: float | None = None
    # The replicas that have passed an audit in this step.
    audited: tuple[int, ...] = ()
    # For each unit that was left out: its slot, its index there, and the stream's position.
    skipped: tuple[tuple[int, int, int], ...] = ()
    # As in the event.
    exchange_gb_per_second: float | None = None
    # The step of the newest whole snapshot that this replica knows of, or zero.
    snapshot_step: int = 0
    spike: Spike | None = None
    # Whether its update was left out because of that.
    is_left_out: bool = False


class Validated(Message, frozen=True, tag="validated"):
    """This replica has run a validation. The rank that TorchTitan logs on sends it."""

    # The step of the weights.
    step: int
    # The mean loss. It may be NaN or infinite.
    loss: float


class AuditFailed(Message, frozen=True, tag="audit_failed"):
    """This replica computes wrong results, and is about to exit."""

    # What was found and what follows, as sentences for the user.
    text: str
    # The rank at fault, if that can be told.
    rank: int | None


class WentBack(Message, frozen=True, tag="went_back"):
    """The latest steps may be spoiled, so their state and their checkpoints are given up."""

    # The term in which that was done.
    term: int
    # The step of the newest checkpoint that is left.
    step: int
    # The last term whose states may be spoiled.
    spoiled_term: int = 0


class Healed(Message, frozen=True, tag="healed"):
    """This replica has copied the state from its peers."""

    # The step of that state.
    step: int
    # The replicas that it was copied from.
    donors: tuple[int, ...]
    # How long the copy took.
    seconds: float
    # Whether the donors went on training meanwhile.
    overlapped: bool


class Restored(Message, frozen=True, tag="restored"):
    """This replica has loaded a checkpoint or a snapshot."""

    # Its step, or zero for initial weights.
    step: int
    # Whether that checkpoint had already finished the job.
    finished: bool
    from_snapshot: bool = False


class Corrupt(Message, frozen=True, tag="corrupt"):
    """This replica's checksum differed from its peers', so it has discarded its state."""

    # The step of the discarded state.
    step: int
    # Whether a majority agreed on another checksum. If not, each side is saved and given up.
    majority: bool


class NotFinite(Message, frozen=True, tag="not_finite"):
    """A slot gave this replica a loss or a gradient that is NaN or infinite."""

    # The step that was being computed.
    step: int
    # The slot that gave it.
    slot: int


class TransferFailed(Message, frozen=True, tag="regroup"):
    """An exchange or a heal failed, so the replicas regroup. Any rank that saw it sends this."""

    # The step that was being worked on.
    step: int
    # The error, as text.
    cause: str


class LinkBroken(Message, frozen=True, tag="link_broken"):
    """The sending rank cannot reach peers that reach each other, so its replica will exit."""


class Waiting(Message, frozen=True, tag="waiting"):
    """Training stands still."""

    # What it waits for, as a sentence for the user.
    reason: str


class CheckpointSaved(Message, frozen=True, tag="checkpoint"):
    """This replica has published a checkpoint."""

    # The checkpoint's step.
    step: int
    # How long it took to write. It is zero if a later try has found it published already.
    seconds: float
    # Whether the replica was cut off, and so published it under a name of its own.
    fenced: bool
    # The folder or the URL that has its files.
    path: str = ""


class CheckpointFailed(Message, frozen=True, tag="checkpoint_failed"):
    """This replica could not write a checkpoint."""

    # The checkpoint's step.
    step: int
    # The error, as text.
    cause: str
    # Whether it was the checkpoint that finishes the job.
    final: bool


class FaultInjected(Message, frozen=True, tag="injected"):
    """The sending rank is about to carry out a fault of a drill."""

    # The fault's number in the schedule.
    number: int
    # The step at which it is carried out, which may be later than the scheduled one.
    step: int


class TrainingFailed(Message, frozen=True, tag="failed"):
    """The job cannot go on, and restarting replicas will not help."""

    # Why, as a sentence for the user.
    reason: str


class Ended(Message, frozen=True, tag="ended"):
    """This replica has left the quorum in good order, and is about to exit."""

    # Whether the job's training is complete. If not, the replica or the job was asked to stop.
    finished: bool
    # The step of its state.
    step: int
    # The checksum of its state, or None if it holds none.
    checksum: int | None
    # Why the last step could not be saved. It is empty if it was saved, or need not be.
    save_error: str


class Metrics(Message, frozen=True, tag="metrics"):
    """Values for TensorBoard and W&B, from the rank that TorchTitan logs on."""

    # The step that they belong to.
    step: int
    # The values by name. NumPy and torch scalars arrive as Python numbers.
    values: dict[str, Any]


class Warned(Message, frozen=True, tag="warning"):
    """Something is wrong that does not stop the job. Any process may send it."""

    # A sentence for the user.
    text: str


FromTrainer = (
    Ready
    | Committed
    | Validated
    | AuditFailed
    | WentBack
    | Healed
    | Restored
    | Corrupt
    | NotFinite
    | TransferFailed
    | LinkBroken
    | Waiting
    | CheckpointSaved
    | CheckpointFailed
    | FaultInjected
    | TrainingFailed
    | Ended
    | Metrics
    | Warned
)


class Admit(Message, frozen=True, tag="admit"):
    """The replica may join the quorum: no death notice is posted under its name any more."""

    # Its number, which a spare learns only now.
    replica: int
    # The term of the last commit that the controller has heard of, or zero.
    committed_term: int


class InjectFaults(Message, frozen=True, tag="inject"):
    """The replica is to carry out these faults of a drill, each when it is due."""

    # The faults of all its ranks. Each rank picks its own.
    faults: tuple[ScheduledFault, ...]


class PeerLost(Message, frozen=True, tag="lost"):
    """The controller has given up on a peer, so no transfer should wait for it."""

    # The incarnation that was given up.
    incarnation_id: str


class PeerAdmitted(Message, frozen=True, tag="peer"):
    """A joiner is on its way to the lighthouse, so the next rounds are to be there."""


class Resize(Message, frozen=True, tag="resize"):
    """The job's size has changed."""

    # The new size.
    roster: Roster


class SaveNow(Message, frozen=True, tag="save"):
    """The operator has asked for a checkpoint."""

    # It is to be of this step or a later one.
    step: int


class UseLighthouse(Message, frozen=True, tag="lighthouse"):
    """Meet at this lighthouse from now on. On a cluster, the first comes before `Admit`."""

    # The epoch that the lighthouse belongs to.
    epoch: int
    # Where it listens, as HOST:PORT.
    address: str
    # Whether the host of the one before may be lost, and with it a peer that a transfer waits for.
    follows_a_loss: bool


class UseKeepers(Message, frozen=True, tag="keepers"):
    """Where snapshots are kept. Each keeper is given as HOST:PORT."""

    # That of the rank's own host, and the one for the second copy, which may be empty.
    own: str
    partner: str
    # All that may have a shard.
    in_use: tuple[str, ...]
    # The snapshots of this term and of earlier ones must not be loaded.
    spoiled_term: int


ToTrainer = (
    Admit | InjectFaults | PeerAdmitted | PeerLost | Resize | SaveNow | UseKeepers | UseLighthouse
)

"""What an agent and its child processes send each other.

A child is a trainer, a service, or the check of a job. Its first message is its `Task`. The
messages about training itself are in `trainer_messages`.
"""

from pathlib import Path
from typing import Any, Self

from msgspec import field

from titan_elastic.devices.health import Health
from titan_elastic.ipc.codec import Message
from titan_elastic.ipc.trainer_messages import FromTrainer, ToTrainer
from titan_elastic.job.code.snapshot import CodeUse
from titan_elastic.job.spec import JobSpec, LaunchSpec
from titan_elastic.policy.hangs import Heartbeat, Phase
from titan_elastic.protocol.messages import Roster

# The names of the services' groups. They are in the event log.
LIGHTHOUSE = "lighthouse"
METRICS_WRITER = "metrics writer"

# The tasks.


class CheckJob(Message, frozen=True):
    """Parse the job's config, answer with `JobChecked` or `JobRefused`, and exit."""

    # The job to check.
    launch: LaunchSpec
    # Whether this is a worker's host. The controller's own host trains only if the job is local.
    on_worker: bool = False
    # Whether the description should include the memory that the job needs.
    dry_run: bool = False


class PrepareTrainer(Message, frozen=True):
    """Import what training needs, and then wait for a `RankAssignment`."""

    # The job to train.
    launch: LaunchSpec


class RunLighthouse(Message, frozen=True):
    """Serve the quorum until the agent is gone and no replica is left."""

    # Where to listen, as HOST:PORT.
    address: str
    # The key with which to sign death notices.
    secret: str
    # The folder through which it keeps a second lighthouse of the run folder waiting. It is
    # empty for one that succeeds another of its launch.
    presence_folder: str
    # The path of the process's log.
    log: str
    # On a cluster, the epoch that it belongs to.
    epoch: int = 0
    # The replicas that may be on their way from an earlier lighthouse.
    expected: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, launch: LaunchSpec, run_dir: Path, epoch: int, expected: tuple[int, ...] | None
    ) -> Self:
        """`expected` is None unless the launch has had another lighthouse."""
        folder = str(run_dir / ".lighthouse") if expected is None else ""
        log = str(run_dir / "logs" / "lighthouse.log")
        return cls(launch.lighthouse, launch.secret, folder, log, epoch, expected or ())


class WriteMetrics(Message, frozen=True):
    """Write each `LogMetrics` to TensorBoard and W&B, until the channel is closed."""

    # The job, whose config says where to write.
    launch: LaunchSpec
    # The path of the process's log.
    log: str


Task = CheckJob | PrepareTrainer | RunLighthouse | WriteMetrics

# From the check.


class JobChecked(Message, frozen=True):
    """The job's config is valid."""

    # What the config says.
    job: JobSpec
    # The state of this host's GPUs, or None if it will not train. The agent keeps this, to tell
    # new ECC errors from old ones.
    gpu_health: Health | None
    # What the snapshot of the code must have.
    code_use: CodeUse = field(default_factory=CodeUse)


class JobRefused(Message, frozen=True):
    """The user must fix something before the job can run on this host."""

    # What is wrong, as a sentence for the user.
    reason: str


# To start a trainer.


class RankAssignment(Message, frozen=True, kw_only=True):
    """Tells a prepared trainer which rank of which replica it is."""

    # The replica's number. A spare has an unused one until `Admit`.
    replica: int
    # The rank within the replica.
    rank: int
    # The index of its GPU among those that are visible on its host.
    device: int
    # The address at which other hosts reach its host.
    host: str
    # The path of the rank's log.
    log: str
    # Names this start of the replica. This and the rest are unused without fault tolerance.
    incarnation_id: str = ""
    # The term of the last commit that the controller has heard of, or zero.
    committed_term: int = 0
    # If not zero, skip the warm-up and assume that the first slot takes this long.
    cold_slot_seconds: float = 0.0
    # The size of the job. Later changes arrive as `Resize`.
    roster: Roster = Roster(revision=0, wanted=1, numbers=1)


class StoreAddress(Message, frozen=True):
    """Where the ranks of a replica meet. Rank 0 sends it, and the controller passes it to all."""

    # The address of rank 0's host.
    address: str
    # The port of its TCP store.
    port: int


# To and from the lighthouse.


class PostDeathNotice(Message, frozen=True):
    """Tell each round of the quorum that this replica is dead, so that nobody waits for it."""

    # The replica's number.
    replica: int
    # The term of the last commit that the controller has heard of, or zero.
    committed_term: int
    # The size of the job, so that nobody who hears of this death overlooks a newer replica.
    roster: Roster


class WithdrawDeathNotice(Message, frozen=True):
    """Stop posting this replica's death notice, and answer with `DeathNoticeWithdrawn`."""

    # The replica's number.
    replica: int
    # The incarnation that waits to join under that number.
    incarnation_id: str


class DeathNoticeWithdrawn(Message, frozen=True):
    """No death notice is posted under a replica's name any more, so it can be admitted."""

    # The incarnation that waits to join.
    incarnation_id: str


# To the metrics writer.


class LogMetrics(Message, frozen=True):
    """Add these values to the job's curves."""

    # The step that they belong to.
    step: int
    # The values by name.
    values: dict[str, Any]
    # Whether the curves go on from those of an earlier launch or writer.
    resumed: bool


class RewindMetrics(Message, frozen=True):
    """Hide the values of steps that were undone."""

    # The last step that still counts.
    step: int


# From any child.


class PhaseTimed(Message, frozen=True):
    """A phase has taken this rank longer than ever before. Hang limits adapt to that."""

    # The phase that has ended.
    phase: Phase
    # How long it took.
    seconds: float


class RankHeartbeat(Message, frozen=True):
    """The child is running. It sends this four times a second."""

    # What it is doing.
    heartbeat: Heartbeat
    # The kernel's ids of its Python threads whose CPU time is a sign of life.
    threads: tuple[int, ...] = ()


class TaskDone(Message, frozen=True):
    """The child's task has returned, so its exit is no failure."""


class TaskRaised(Message, frozen=True):
    """The child's task has raised an exception, and the child is about to exit."""

    # The first line of the exception's type and text.
    summary: str
    # The exception's type, and the file and line that raised it.
    origin: str
    # The end of the traceback.
    traceback: str
    # Whether a collective failed, which usually means that another rank failed first.
    is_communicator_error: bool
    # FILE:LINE of the innermost call that is not inside torch.
    location: str = ""


# What the agent passes on to the controller. It handles the rest of `FromChild` itself.
ForController = (
    FromTrainer | JobChecked | JobRefused | StoreAddress | DeathNoticeWithdrawn | PhaseTimed
)
FromChild = ForController | RankHeartbeat | TaskDone | TaskRaised
ToChild = (
    Task
    | ToTrainer
    | RankAssignment
    | StoreAddress
    | PostDeathNotice
    | WithdrawDeathNotice
    | LogMetrics
    | RewindMetrics
)


class Timestamped(Message, frozen=True):
    """The envelope of all that a child sends. The controller may hear of it much later."""

    # When it was sent, by the host's `time.monotonic`.
    at: float
    # What was sent.
    message: FromChild

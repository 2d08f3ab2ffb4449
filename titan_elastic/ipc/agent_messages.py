"""What the controller and an agent send each other, through Monarch.

An agent knows its processes in groups that live and die together: the ranks that one replica has
on its host, or a single other process. A group's `name` is the replica's incarnation id or the
service's name. A command for a group that has exited is ignored.
"""

from enum import StrEnum

from msgspec import Struct, field

from titan_elastic.ipc.child_messages import (
    CheckJob,
    ForController,
    RankAssignment,
    RunLighthouse,
    ToChild,
    WriteMetrics,
)
from titan_elastic.ipc.codec import Message
from titan_elastic.ipc.network import Interface
from titan_elastic.job.code.snapshot import Snapshot
from titan_elastic.job.epochs import Epoch
from titan_elastic.job.spec import ClusterSpec, LaunchSpec
from titan_elastic.policy.hangs import Hang, Heartbeat


class Attach(Message, frozen=True):
    """A controller's first message to an agent."""

    # The user's environment and working directory, which the agent's children get.
    environment: dict[str, str]
    directory: str
    # The interface that they are to use.
    interface: Interface
    # On a cluster, the controller's epoch. An agent heeds none but the newest.
    epoch: Epoch | None = None
    # If it adopts the host: the number of the last notification that the journal accounts for.
    resume_after: int | None = None
    # Whether it is the interim controller that this agent has started, and wants its services.
    is_interim: bool = False
    # The code that the agent's children are to run.
    code: Snapshot = field(default_factory=Snapshot)


class Poll(Message, frozen=True):
    """Asks an agent on its socket for a `NotificationBatch`."""


class JoinLaunch(Message, frozen=True):
    """The host is part of a cluster job from now on, so its agent outlives the controller."""

    # The job, as a controller passes it to a new host.
    launch: LaunchSpec
    cluster: ClusterSpec
    # The host's name in the job, and its worker's `Greeting.instance`.
    name: str
    instance: str


class Handover(Message, frozen=True):
    """What an agent tells the interim controller that it has started."""

    # What the agent was told by earlier controllers. `attach` has the epoch that it has taken.
    attach: Attach
    launch: LaunchSpec
    # The path of the agent's socket.
    agent_socket: str


class UseCode(Message, frozen=True):
    """Run this code in place of that in `Attach`. No group may have been started but checks."""

    code: Snapshot


class StartProcess(Message, frozen=True):
    """Start a service or the check of a job."""

    # The name of the new group.
    name: str
    # What the process is to do.
    task: CheckJob | RunLighthouse | WriteMetrics
    # Whether the controller wants its heartbeats.
    report_heartbeats: bool = False


class PrepareTrainers(Message, frozen=True):
    """Keep warm trainer processes waiting, so that a later `StartRanks` is quick."""

    # The job that they prepare for.
    launch: LaunchSpec
    # How many should be waiting in all.
    count: int


class StartRanks(Message, frozen=True):
    """Start the ranks that one replica has on this host, from warm processes if there are any."""

    # The name of the new group.
    name: str
    # The job to train.
    launch: LaunchSpec
    # One for each process, in the order of their ranks.
    assignments: tuple[RankAssignment, ...]
    # Whether the controller wants their heartbeats.
    report_heartbeats: bool


class StartKeeper(Message, frozen=True):
    """Start this host's keeper of snapshots, and answer with `KeeperChanged`."""

    # The address to listen on.
    host: str
    # The key with which requests are signed.
    secret: str


class ClearKeeper(Message, frozen=True):
    """Have the keeper free all its buffers, and answer with `KeeperChanged`."""


class MoveLogs(Message, frozen=True):
    """Copy what a group prints to other logs from now on."""

    # The group.
    name: str
    # The path for each of its processes, in the order of their ranks.
    logs: tuple[str, ...]


class Forward(Message, frozen=True):
    """Pass a message to each process of a group."""

    # The group.
    name: str
    # The message to pass.
    message: ToChild


class SendSignal(Message, frozen=True):
    """Signal each process of a group. If one dies of it, that is reported as a failure."""

    # The group.
    name: str
    # The signal's number.
    number: int


class Kill(Message, frozen=True):
    """Kill a group, and do not report that as a failure."""

    # The group.
    name: str


class KillHung(Message, frozen=True):
    """Have a group dump its stacks, kill it, and report the hang as its failure."""

    # The group.
    name: str
    # The hang. Its rank must be on this host.
    hang: Hang


class CloseChannel(Message, frozen=True):
    """End the stream of messages to a group, after those that are queued."""

    # The group.
    name: str


class CheckHealth(Message, frozen=True):
    """Check this host's GPUs, and answer with `HealthChecked`."""


class CloseAgent(Message, frozen=True):
    """Kill all groups, ahead of any command that is waiting, and answer with `AgentClosed`."""


Command = (
    StartProcess
    | PrepareTrainers
    | StartRanks
    | StartKeeper
    | ClearKeeper
    | MoveLogs
    | Forward
    | SendSignal
    | Kill
    | KillHung
    | CloseChannel
    | CheckHealth
    | JoinLaunch
    | UseCode
    | CloseAgent
)


class FailureKind(StrEnum):
    """How a process failed. The values are those of a fault's `kind` in the event log."""

    SIGNAL = "signal"
    EXCEPTION = "exception"
    OUT_OF_MEMORY = "out of memory"
    # A collective failed, which usually means that another rank failed first.
    COMMUNICATOR = "communicator"
    HANG = "hang"
    HOST_LOST = "host lost"
    # It has failed an audit.
    WRONG_RESULT = "wrong result"
    # It exited before its task had returned.
    EXIT = "exit"


class ExitCause(Struct, frozen=True, kw_only=True):
    """The failure that ended a group of processes."""

    # The rank that failed first, or zero if the group is no replica.
    rank: int
    # How it failed.
    kind: FailureKind
    # One line for the user.
    summary: str
    # Text that is equal whenever the same failure comes back. For a hang it is `Hang.stuck_in`.
    signature: str
    # A traceback, a stack dump or the last output. It may be empty.
    detail: str = ""
    # Where the exception was raised, as FILE:LINE. It is empty if there was none.
    location: str = ""
    # The rank's exit code, or None if it is not known, as for a hang or a lost host.
    code: int | None = None
    # The seconds from the first sign of trouble to this report. Hosts' clocks differ.
    age: float = 0.0
    # A process of the group that SIGKILL has not ended, and that so still has its device, or zero.
    unkillable_pid: int = 0


class Started(Message, frozen=True):
    """A group's processes are running."""

    # Their process ids, in the order of their ranks.
    pids: tuple[int, ...]


class Heartbeats(Message, frozen=True):
    """What a group's processes are doing. It is sent twice a second."""

    # The latest heartbeat of each rank that has not exited.
    by_rank: dict[int, Heartbeat]


class Killed(Message, frozen=True):
    """A group has been sent SIGKILL. Its peers need not wait for the `Exited` that follows."""


class Exited(Message, frozen=True):
    """All processes of a group are gone, or cannot be killed. This is its last message."""

    # The failure, or None if every process finished its task or died of a `Kill`.
    cause: ExitCause | None


class HealthChecked(Message, frozen=True):
    """The answer to `CheckHealth`."""

    # Why the host is unfit to train on, or None if it is fit.
    problem: str | None


class KeeperChanged(Message, frozen=True):
    """The host's keeper has started or been cleared, or has given out its first buffer since."""

    # Where it listens, as HOST:PORT.
    address: str
    is_in_use: bool


class AgentLost(Message, frozen=True):
    """The agent no longer works. The controller makes this up itself if the agent is silent."""

    # What happened, as text for the user.
    reason: str


class AgentClosed(Message, frozen=True):
    """The agent has killed all its processes, as it was asked to. This is its last message."""


class Resumed(Message, frozen=True):
    """An agent's first message to a controller that adopts it. What that has missed follows."""

    # The groups that run, and those whose `Exited` is among what follows.
    names: tuple[str, ...]
    # Those of them that have been admitted to the quorum, and so may hold a state.
    admitted: tuple[str, ...] = ()


FromAgent = (
    ForController
    | Started
    | Heartbeats
    | Killed
    | Exited
    | HealthChecked
    | KeeperChanged
    | AgentLost
    | AgentClosed
    | Resumed
)


class Notification(Message, frozen=True):
    """The envelope of each message from an agent."""

    # The message.
    message: FromAgent
    # When it happened, by the agent's `time.monotonic`.
    at: float
    # The group that it is about, or None if it is about the host.
    name: str | None = None
    # The rank that sent it, or None if the agent did.
    rank: int | None = None
    # Counts the notifications that must be acted on only once. It is zero for the others.
    number: int = 0


class NotificationBatch(Message, frozen=True):
    """What an agent answers when the controller polls it."""

    # The agent's `time.monotonic` as it answers, with which the controller converts `at`.
    clock: float
    # All that has happened since the last batch, in order. It may be empty.
    notifications: tuple[Notification, ...]

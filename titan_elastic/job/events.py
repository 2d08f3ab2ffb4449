"""The events that the controller logs: one class for each `type` in the event log.

The tags and field names are format 1 of the event log, which users read, so none may change. A
new field needs the default `UNSET`, since older logs lack it. An `UNSET` field is not written.

`scripts/update_docs.py` copies the docstrings into docs/operating.md. A field whose name says all
has none.
"""

import math

from msgspec import UNSET, Struct, UnsetType, field


class Event(Struct, frozen=True, kw_only=True):
    """Something that happened to a job."""

    time: float = math.nan
    """When it happened, in Unix seconds by the controller's clock. The event log fills it in."""


class JobStarted(Event, tag="job_started", frozen=True, kw_only=True):
    """A launch has begun. It is the first event of each launch."""

    pid: int
    ranks: int | None
    """The ranks of one replica. None on a cluster, where `Layout` gives them later."""
    run_dir: str
    group_size: int
    replicas: int | UnsetType = UNSET
    """How many the launch begins with, or `group_size` if absent."""
    steps: int
    """The step at which the job ends."""
    description: list[str]
    name: str | UnsetType | None = UNSET
    """The title under which the job is shown."""
    checkpoint_dir: str | UnsetType | None = UNSET
    """None if the job saves nothing."""
    batch_ramp: list[tuple[int, int]] | UnsetType = UNSET
    """From step 1 on, each step at which the batch changes, with the microbatches in a slot."""
    settings: dict[str, str] | UnsetType = UNSET
    """The text or a digest of each setting, and a digest of each of the user's modules."""


class Adopted(Event, tag="adopted", frozen=True, kw_only=True):
    """Another controller has adopted a running launch. The steps that it has missed follow."""

    epoch: int
    """It goes up by one with each controller in the run folder."""
    host: str
    pid: int
    interim: bool
    """Whether a host of the job has started it, because the controller before it was lost."""
    step: int
    """The last step that had been logged."""


class Layout(Event, tag="layout", frozen=True, kw_only=True):
    """The first host of a cluster has joined, so the size of a replica is known."""

    ranks: int
    description: list[str]


class Resized(Event, tag="resized", frozen=True, kw_only=True):
    """The job counts on other replicas: it was scaled, or a spare host began or ceased to work."""

    wanted: int
    """The number of replicas that the user has asked for."""
    replicas: list[int]
    """The replicas that should be training from now on. One that was dropped from this list may
    still commit a last step."""


class ReplicaStarted(Event, tag="replica_started", frozen=True, kw_only=True):
    """All processes of a replica have been started, for the first time or again."""

    replica: int
    pids: list[int]
    """The process id of each rank."""
    hosts: list[str] = field(default_factory=list)
    """The names of its hosts, in the order of their ranks."""


class ProcessStarted(Event, tag="process_started", frozen=True, kw_only=True):
    """A helper process has been started, for the first time or again."""

    process: str
    """Either "lighthouse" or "metrics writer"."""
    pid: int


class Step(Event, tag="step", frozen=True, kw_only=True):
    """A step has been committed. It replaces earlier events of this step and of later ones."""

    step: int
    term: int
    lineage: str
    """A digest of the history of commits up to and including this one."""
    loss: float | None
    """The loss over the whole batch."""
    tokens: int
    """The tokens trained on since the previous commit, over all slots."""
    replicas: list[int]
    """The replicas that committed it."""
    slots: list[int]
    """The slots whose data went into it."""
    units: list[int] | UnsetType = UNSET
    """How many of its work units each of `replicas` computed."""
    learning_rate: float | UnsetType | None = UNSET
    """That of the first parameter group."""
    grad_norm: float | UnsetType | None = UNSET
    """The norm of the whole gradient before clipping."""
    audited: list[int] | UnsetType = UNSET
    """The replicas that passed an audit in this step."""
    exchange_gb_per_second: float | UnsetType = UNSET
    """One rank's gradient over the time of its sum, unless that overlapped the backward pass."""
    snapshot_step: int | UnsetType = UNSET
    """The step of a snapshot that has become whole since the previous commit."""


class Validation(Event, tag="validation", frozen=True, kw_only=True):
    """The model has been validated."""

    step: int
    loss: float | None


class BatchSkipped(Event, tag="batch_skipped", frozen=True, kw_only=True):
    """A committed step has left a work unit out, because it was not finite on two replicas."""

    step: int
    slot: int
    unit: int
    """Which of the slot's units in that step it was, from 0."""
    position: int
    """How many earlier steps had read from that stream."""
    files: str
    """A pattern for the files that have its batches, one for each rank."""


class Spike(Event, tag="spike", frozen=True, kw_only=True):
    """A committed step has a spike in its loss or its gradient that comes from the data."""

    step: int
    loss: float | None
    """The highest mean loss of one of its work units."""
    usual_loss: float | None
    grad_norm: float | None
    """None if your own code clips the gradient."""
    usual_grad_norm: float | None
    audited: list[int]
    """The replicas that got the same result. It is empty if one was alone, or if no single pass
    was out of line."""
    skipped: bool
    """Whether the update was left out."""
    files: str
    """A pattern for the files that have its batches."""


class Fault(Event, tag="fault", frozen=True, kw_only=True):
    """A process has died, or was killed because it hung."""

    replica: int | None
    """None for the lighthouse and the metrics writer."""
    process: str
    """One of "trainer", "lighthouse" and "metrics writer"."""
    host: str | None = None
    """Where the failure began. None where `replica` is."""
    rank: int
    """The rank that failed first."""
    step: int
    """The job's last committed step before the fault."""
    kind: str
    """One of "signal", "exception", "out of memory", "communicator", "hang", "host lost",
    "wrong result" and "exit"."""
    cause: str
    detect_seconds: float | UnsetType | None = UNSET
    """The seconds from the failure until this event."""
    detail: str
    """A traceback or a stack dump. It may be empty."""
    location: str | UnsetType = UNSET
    """The exception's innermost call outside torch, as FILE:LINE."""
    log: str | UnsetType = UNSET
    """The path of the failed process's log."""


class NotFinite(Event, tag="not_finite", frozen=True, kw_only=True):
    """A slot's loss or gradients were not finite, so it will be computed again."""

    replica: int
    step: int
    slot: int


class Corrupt(Event, tag="corrupt", frozen=True, kw_only=True):
    """A replica's state has failed the checksum vote, so the replica has given it up."""

    replica: int
    step: int
    majority: bool
    """Whether a majority of the replicas agreed on another checksum."""


class Regroup(Event, tag="regroup", frozen=True, kw_only=True):
    """A transfer between replicas has failed on one rank, so they will connect again."""

    replica: int
    """The replica that saw the failure, which need not be the one at fault."""
    step: int
    cause: str


class Healed(Event, tag="healed", frozen=True, kw_only=True):
    """A replica has received the state from its peers. That also happens when a job starts."""

    replica: int
    step: int
    donors: list[int]
    """The replicas that sent it."""
    seconds: float
    overlapped: bool | UnsetType = UNSET
    """Whether the donors computed a step meanwhile."""


class Rejoined(Event, tag="rejoined", frozen=True, kw_only=True):
    """A replica that had failed or was moved has committed a step again."""

    replica: int
    step: int
    """Its first step after its return."""
    seconds: float
    """The seconds since it failed or was moved."""


class Restored(Event, tag="restored", frozen=True, kw_only=True):
    """A replica has loaded a checkpoint or a snapshot."""

    replica: int
    step: int
    finished: bool
    """Whether that checkpoint had finished the job, so that nothing is left to do."""
    from_snapshot: bool | UnsetType = UNSET


class Rewind(Event, tag="rewind", frozen=True, kw_only=True):
    """Committed steps are lost, and the job goes on from an earlier one."""

    from_step: int
    to_step: int


class Checkpoint(Event, tag="checkpoint", frozen=True, kw_only=True):
    """A checkpoint has been written and published."""

    replica: int
    step: int
    seconds: float
    fenced: bool | UnsetType = UNSET
    """Whether the replica was cut off from the job, and so saved under a name of its own."""
    path: str | UnsetType = UNSET
    """The folder or the URL that has its files."""


class CheckpointFailed(Event, tag="checkpoint_failed", frozen=True, kw_only=True):
    """A save has failed. The event is not repeated for the same step and cause."""

    replica: int
    step: int
    cause: str
    final: bool
    """Whether it was the save that finishes the job, as opposed to that of a stop or a failure."""


class Injected(Event, tag="injected", frozen=True, kw_only=True):
    """A fault of a drill is being carried out."""

    number: int
    """The fault's number in the launch's schedule, from 0."""
    kind: str
    """The kind of fault, such as "kill"."""
    step: int
    """The step at which it happens, which may be later than the scheduled one."""
    replica: int
    rank: int
    phase: str
    """The phase, such as "compute"."""
    seconds: float
    """The delay that a fault of kind "slow" causes."""


class HostJoined(Event, tag="host_joined", frozen=True, kw_only=True):
    """A host of the cluster has passed its checks and can be given a replica."""

    host: str


class SpareReady(Event, tag="spare_ready", frozen=True, kw_only=True):
    """Spare hosts have built the model and warmed up, and lack only the state."""

    hosts: list[str]


class HostLost(Event, tag="host_lost", frozen=True, kw_only=True):
    """The controller has lost its connection to a host."""

    host: str
    cause: str


class HostReleased(Event, tag="host_released", frozen=True, kw_only=True):
    """The job has given up a host, on which no replica runs any more."""

    host: str
    reason: str
    """One of "drained", "preempted", "quarantined" and "scaled down"."""


class Quarantined(Event, tag="quarantined", frozen=True, kw_only=True):
    """A host is unfit, and this launch will start no replica on it again."""

    host: str
    reason: str


class Slow(Event, tag="slow", frozen=True, kw_only=True):
    """A replica is clearly slower than its peers. It is logged once until it restarts."""

    replica: int
    times: float
    """How many times as long as its peers it takes for a work unit."""


class Waiting(Event, tag="waiting", frozen=True, kw_only=True):
    """The job cannot commit a step for now. The next `Step` ends the wait."""

    reason: str


class Busy(Event, tag="busy", frozen=True, kw_only=True):
    """A step is overdue because of long work, and nothing is wrong. The next `Step` ends it."""

    reason: str


class Warning(Event, tag="warning", frozen=True, kw_only=True):
    """The user should know of something that does not stop the job."""

    text: str


class Stopping(Event, tag="stopping", frozen=True, kw_only=True):
    """The job has been asked to stop, and will do so after the step under way."""

    signal: str | None
    """The signal's name, such as "SIGTERM". None for `titan-elastic stop` or a
    scheduler's deadline."""


CHECKSUM_VERSION = 2


class JobEnded(Event, tag="job_ended", frozen=True, kw_only=True):
    """The launch is over. It is the last event of a launch, unless that was killed."""

    outcome: str
    """One of "finished", "stopped" and "failed". One that should have saved and did not has
    failed."""
    step: int
    """The last committed step."""
    faults: int
    """The number of `Fault`, `NotFinite` and `Corrupt` events in this launch."""
    restarts: int
    """How often this launch started a replica again."""
    checksum: int | None
    """The checksum of the final state. None unless this launch finished the job."""
    checksum_version: int | UnsetType = UNSET
    """Only checksums of one version can be compared. It is 1 if absent."""
    saved_step: int | UnsetType | None = UNSET
    """The step of the newest checkpoint. None if there is none."""
    reason: str
    """Why the job failed. Otherwise it is empty."""
    detail: str
    """The traceback or stack dump that goes with the reason. It may be empty."""


EVENT_TYPES = {str(each.__struct_config__.tag): each for each in Event.__subclasses__()}
"""Each class above, by its `type` in the log."""

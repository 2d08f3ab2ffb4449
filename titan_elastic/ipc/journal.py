"""The controller's state, which on a cluster is also its journal: the file that a successor adopts.

To have something survive the controller, make it a field here. What is set in a `__post_init__`
is not written. It changes with every step, and a successor learns it from the event log and from
what the agents repeat. Only a controller of the same release reads a journal.
"""

import contextlib
import os
import signal
import time
import uuid
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct, field

from titan_elastic.ipc.agent_messages import ExitCause, FailureKind
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.job import epochs, run_folder
from titan_elastic.job.code.snapshot import Snapshot
from titan_elastic.job.faults import ScheduledFault
from titan_elastic.job.spec import JobSpec
from titan_elastic.policy.sizing import JobSize
from titan_elastic.protocol.messages import Roster

_WRITES_IN_AN_EPOCH = 10**9
_READ_TRIES = 5


class Retirement(Struct, frozen=True):
    """Why a host is to be given up."""

    # The reason in the event log.
    reason: str
    # Whether the launcher should not offer the host again.
    avoid: bool
    # When the scheduler takes the host, in Unix seconds.
    deadline: float | None = None
    # Whether its replica trains on until another host is there. If not, it leaves when it can.
    may_stay: bool = False
    # Whether the deadline is only the worker's guess.
    is_guess: bool = False

    def updated(self, news: "Retirement") -> "Retirement":
        """Returns what holds now that there is a second reason."""
        timed = self if news.deadline is None or (news.is_guess and self.deadline) else news
        may_stay = self.may_stay and news.may_stay
        return Retirement(self.reason, self.avoid, timed.deadline, may_stay, timed.is_guess)


class HostState(Struct):
    """What the controller knows of a host."""

    name: str
    # The address at which its trainers are reached.
    address: str
    # Its worker's `Greeting.instance`, and the fields of that worker's `WorkerAddress`.
    instance: str = ""
    worker: tuple[str, str, int, str] = ("", "", 0, "")
    # A worker that is lost and joins again is a new host, with a new id.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # The number of its agent's last notification that has been acted on.
    handled: int = 0
    retirement: Retirement | None = None
    # As in its last `KeeperChanged`.
    keeper: str = ""
    is_keeper_in_use: bool = False
    # Its place among the hosts of the last replica that it had.
    position: int | None = None


class DeviceRange(Struct, frozen=True):
    """Room for one replica's ranks on one host. A worker's host has exactly one."""

    host_id: str
    # The index of the first of its GPUs, among those that are visible on the host.
    first_device: int = 0


class Stage(StrEnum):
    """How far an incarnation has got. It only moves forward."""

    # It imports, builds its model and warms up.
    STARTING = auto()
    # It is warm, and waits for the lighthouse to withdraw its replica's death notice.
    READY = auto()
    # It may take part in the quorum.
    ADMITTED = auto()
    # It has left or failed, but some of its processes may still run.
    OUT = auto()


class Incarnation(Struct, eq=False, dict=True):
    """One start of a replica: its processes, on one host or several, until they have all exited."""

    replica: int
    id: str
    # Where its ranks run, in their order.
    device_ranges: list[DeviceRange]
    stage: Stage = Stage.STARTING
    # Whether it has been asked to leave.
    is_leaving: bool = False
    # Whether it has left the quorum in good order.
    has_ended: bool = False
    # Whether a drill has injected a fault into it, so that its host is not to blame for a failure.
    has_injected_fault: bool = False
    is_reported_slow: bool = False
    # By the host's id.
    pids: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The hosts whose ranks have exited, in the order that it was heard. None is a clean exit.
    exits: dict[str, ExitCause | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.started_at = time.monotonic()
        self.has_committed = False
        # The step of the state that it holds, or zero; the one before that; and when it got there.
        self.step, self.previous_step, self.stepped_at = 0, 0, 0.0
        # If it has failed an audit, the host of the rank at fault, and the failure to log.
        self.conviction: tuple[str, ExitCause] | None = None

    @property
    def host_ids(self) -> list[str]:
        return [devices.host_id for devices in self.device_ranges]

    def holds(self, step: int, previous_step: int) -> None:
        """Notes which state it has in memory now."""
        self.step, self.previous_step, self.stepped_at = step, previous_step, time.monotonic()

    def root_cause(self) -> tuple[str, ExitCause] | None:
        """Returns the first failure and its host. A communicator error counts only if it is all."""
        if self.conviction:
            return self.conviction
        failures = [(host_id, cause) for host_id, cause in self.exits.items() if cause]
        return min(failures, key=lambda f: f[1].kind is FailureKind.COMMUNICATOR, default=None)


@dataclass
class Outcome:
    """The result of one launch."""

    name: Literal["finished", "stopped", "failed"]
    # The controller's exit code.
    code: int
    # Why it failed, and the traceback or stack dump that goes with that.
    reason: str = ""
    detail: str = ""
    # The checksum of the final state, if this launch finished the job.
    checksum: int | None = None
    # Whether trainers may still be saving, and must be left to end by themselves.
    has_orphans: bool = False

    @property
    def is_out_of_time(self) -> bool:
        return self.name == "stopped" and self.code == 128 + signal.SIGUSR1


@dataclass
class SaveStatus:
    """What the controller has heard of a job's checkpoints."""

    # The last checkpoint that this launch loaded or wrote.
    step: int | None = None
    # The last save that failed, and why. The error is empty once a later one has worked.
    failed_step: int = 0
    error: str = ""
    # The longest that one has taken.
    seconds: float = 0.0


class JobState(Struct, kw_only=True, dict=True):
    """One controller's view of its launch."""

    launch_id: str
    # On a cluster, the controller's epoch.
    epoch: int = 0
    # The job, as the first host that joined has found it.
    job: JobSpec
    size: JobSize
    # The size as the replicas are told it.
    roster: Roster
    # The hosts that have joined, and the incarnations that still have processes, by id.
    hosts: dict[str, HostState] = field(default_factory=dict)
    incarnations: dict[str, Incarnation] = field(default_factory=dict)
    # The incarnations on spare hosts that have no replica's number yet, by id.
    spares: dict[str, Incarnation] = field(default_factory=dict)
    # The replicas whose next start is a restart.
    ever_started: set[int] = field(default_factory=set)
    # When each absent replica failed or was moved, in Unix seconds.
    out_since: dict[int, float] = field(default_factory=dict)
    # The faults of a drill that are yet to come, by number, and the number of the next one added.
    drill: dict[int, ScheduledFault] = field(default_factory=dict)
    next_fault_number: int = 0
    # The number of `Fault`, `NotFinite` and `Corrupt` events, and of restarts.
    faults: int = 0
    restarts: int = 0
    # The names of the hosts that this launch will not use again.
    quarantined: set[str] = field(default_factory=set)
    # The `Greeting.instance` of each worker that was released to be avoided.
    retired_instances: set[str] = field(default_factory=set)
    # The names of the hosts or devices that have failed an audit.
    convicted: set[str] = field(default_factory=set)
    # The launcher's `Launcher.memory` after its last call.
    launcher_memory: dict[str, str] = field(default_factory=dict)
    saves: SaveStatus = field(default_factory=SaveStatus)
    # As in `UseKeepers`.
    spoiled_term: int = 0
    # It is set once the job is ending. No replica is started after that.
    outcome: Outcome | None = None
    # Whether the operator has asked for `stop`, and for `stop --without-checkpoint`.
    is_stopped_by_operator: bool = False
    may_end_unsaved: bool = False
    # Whether the job was launched with `--requeue`.
    requeues: bool = False

    def __post_init__(self) -> None:
        # Whether this state comes from an earlier controller.
        self.is_adopted = False
        # The term of the newest commit.
        self.term = 0
        # The step that the job is at: the newest commit, or the checkpoint loaded since.
        self.step = 0
        # The step of the newest snapshot that may be loaded, or zero.
        self.snapshot_step = 0
        # The replicas in the last commit.
        self.holders: tuple[int, ...] = ()
        # Why the job waits, if a replica has said so since the last commit.
        self.waiting_for: str | None = None

    @classmethod
    def at_launch(cls, job: JobSpec, launch_id: str, epoch: int = 0) -> Self:
        size, roster = JobSize(job.replicas), Roster(0, job.replicas, job.replicas)
        state = cls(launch_id=launch_id, epoch=epoch, job=job, size=size, roster=roster)
        state.set_job(job)
        return state

    @property
    def admitted(self) -> list[Incarnation]:
        """The incarnations that may be in the quorum."""
        return [each for each in self.incarnations.values() if each.stage is Stage.ADMITTED]

    @property
    def staying_holders(self) -> list[Incarnation]:
        """The incarnations that hold the state, and have not been asked to leave."""
        holders = set(self.holders)
        return [
            each
            for each in self.admitted
            if each.replica in holders
            if each.has_committed and each.step and not each.is_leaving
        ]

    def on(self, host_id: str) -> list[Incarnation]:
        """Returns the incarnations that have ranks on a host."""
        return [each for each in self.incarnations.values() if host_id in each.host_ids]

    def set_job(self, job: JobSpec) -> None:
        """Takes the job with its drill, before any replica starts."""
        self.job, self.drill = job, {fault.number: fault for fault in job.faults}
        self.next_fault_number = len(self.drill)

    def adopt(self, epoch: int) -> None:
        """Makes this the state of a later controller."""
        self.epoch, self.is_adopted = epoch, True
        # The restarts that were pending are lost with their timers, so those replicas start anew.
        self.size.placed = {each.replica for each in self.incarnations.values()}
        self.size.retiring &= self.size.placed
        self.saves.failed_step = 0  # A save that still fails is logged by each controller.


def write(folder: Path, state: JobState) -> None:
    """Writes the next journal of its epoch, and removes the earlier ones. Raises OSError.

    Each has a new name, since another host's mount may have cached what was under an old one.
    """
    number = 1 + max(_numbers(folder, state.epoch), default=state.epoch * _WRITES_IN_AN_EPOCH)
    _replace(folder / f"journal-{number}", state)
    epochs.remove_older(folder, "journal", number)


def _numbers(folder: Path, epoch: int) -> list[int]:
    numbers = epochs.numbered(folder, "journal")
    return [each for each in numbers if each // _WRITES_IN_AN_EPOCH == epoch]


def _replace(path: Path, content: Struct, mode: int = 0o666) -> None:
    draft = path.with_suffix(".draft")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(encode(content))
        file.flush()
        os.fsync(file.fileno())  # It is read when this host is lost.
    draft.rename(path)


def keep_code(folder: Path, launch_id: str, code: Snapshot) -> None:
    """Writes the launch's code, for its user alone, unless it is there. Raises OSError."""
    path = folder / f"code-{launch_id}"
    if not path.is_file():
        _replace(path, code, mode=0o600)


def read_code(folder: Path, launch_id: str) -> Snapshot | None:
    """Returns the launch's code, or None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        with run_folder.open_to_read(folder / f"code-{launch_id}") as file:
            code: Snapshot = decode(file.read(), Snapshot)
        return code
    return None


def exists(folder: Path, epoch: int) -> bool:
    """Raises OSError."""
    return bool(_numbers(folder, epoch))


def read(folder: Path, launch_id: str) -> JobState | None:
    """Returns the launch's newest journal, or None if none can be read."""
    for _ in range(_READ_TRIES):  # A try may meet one that is just being removed.
        with contextlib.suppress(OSError, ValueError, IndexError):
            path = folder / f"journal-{epochs.numbered(folder, 'journal')[-1]}"
            with run_folder.open_to_read(path) as file:
                state: JobState = decode(file.read(), JobState)
            return state if state.launch_id == launch_id else None
    return None

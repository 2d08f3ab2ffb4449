"""Follows the events of one launch, to tell how it stands and where its time went."""

from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from titan_elastic.job import events
from titan_elastic.job.event_file import LATEST_STEPS
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.report.goodput import NO_PROGRESS, SHUTTING_DOWN, TRAINING, TimeAccounts
from titan_elastic.report.incidents import Incidents

# A higher replica number in a log is junk.
MOST_REPLICAS = 1 << 16
LATEST_WARNINGS = 500
_WARNINGS = events.Warning, events.Spike, events.BatchSkipped, events.CheckpointFailed


class ReplicaState(StrEnum):
    """What a replica is doing. The values appear in `status --json`."""

    TRAINING = "training"
    DOWN = "down"
    STARTING = "starting"
    HEALING = "healing"
    # The job does not count on this number at present. The status leaves such replicas out.
    RETIRED = "retired"


@dataclass
class ReplicaHistory:
    """One replica over all its incarnations in a launch."""

    states: list[tuple[float, ReplicaState]]
    """Each state with the time at which the replica entered it, from old to new."""
    hosts: list[str] = field(default_factory=list)
    """The hosts of its latest incarnation."""
    restarts: int = 0
    """How often it was started again. A start after it had retired does not count."""
    has_started: bool = False
    """Whether its next start is a restart."""
    has_lost_state: bool = False
    """True from a fault until the replica is healed or has loaded a checkpoint."""
    occupies_hosts: bool = False
    """Whether it still runs on `hosts`. If not, they count as spare hosts."""

    @property
    def state(self) -> ReplicaState:
        return self.states[-1][1]

    def enter(self, state: ReplicaState, time: float) -> None:
        """Changes the state at `time`, or at the time of the last change if that is later."""
        if state is not self.state:
            self.states.append((max(time, self.states[-1][0]), state))


class LaunchHistory:
    """What is known of one launch from the events that have been added, in the log's order."""

    def __init__(self, started: events.JobStarted) -> None:
        self.started = started
        self.ended: events.JobEnded | None = None
        self.adopted: events.Adopted | None = None
        """The last change of its controller, if there has been one."""
        self.total_steps: int | None = started.steps
        """The step at which the job ends. None if the log's beginning is lost."""
        self.ranks = started.ranks
        """The ranks of one replica. None on a cluster until its first host has joined."""
        self.step = 0
        """The step that the launch is at."""
        self.steps_per_commit = 0
        """More than 1 only in semi-synchronous training, and 0 before the first commit."""
        self.recent_steps: deque[events.Step] = deque(maxlen=LATEST_STEPS)
        """The latest commits. It is empty only before the first."""
        self.validations: list[events.Validation] = []
        """Those of the steps that have not been undone, from old to new."""
        self.skipped_batches: set[tuple[int, int, int]] = set()
        """The step, the slot and the unit of each batch that was left out."""
        self.spikes: set[int] = set()
        """The steps that had a spike."""
        self.warnings: deque[events.Event] = deque(maxlen=LATEST_WARNINGS)
        """The latest events that the user was warned of, other than faults."""
        self.restored_step: int | None = None
        """The step of the checkpoint from which the launch began."""
        self.last_event_at = started.time
        self.last_commit_at = started.time
        """The time of the last commit, or of the launch's start before the first."""
        self.has_resumed = False
        """Whether the launch began from a checkpoint."""
        self.is_stopping = False
        self.waiting_reason = ""
        """What the launch is waiting for. It is empty if it is not waiting."""
        self.busy_reason = ""
        """The long work that holds the next step up. It is empty if there is none."""
        self.checkpoint_step: int | None = None
        """The step of the last checkpoint that the launch wrote or loaded."""
        self.saved_at: dict[int, float] = {}
        """When the launch wrote each of its checkpoints, by the step."""
        self.checkpoint_error = ""
        """Why the last save failed. It is empty if that save worked."""
        self.wanted = started.replicas or started.group_size
        """The number of replicas that the user has asked for."""
        self.replicas = [
            ReplicaHistory([(started.time, ReplicaState.DOWN)]) for _ in range(self.wanted)
        ]
        """Every replica that the launch has had, by its number."""
        self.expected = set(range(self.wanted))
        """The replicas that the job counts on now."""
        self.joining: set[int] = set()
        """Those of them that were added during training, and have yet to commit a step."""
        self.hosts: set[str] = set()
        """The cluster hosts that the launch has now."""
        self.quarantined: dict[str, str] = {}
        """The reason for each quarantined host."""
        self.accounts = TimeAccounts()
        self.incidents = Incidents(self.accounts)
        self._batches = BatchSchedule(ramp=tuple(started.batch_ramp or ()))
        # Follows the events' times, but never goes back.
        self._clock = started.time
        self._saved_since_commit = self._waited_since_commit = False
        self._resized_since_commit = False
        self._mentioned_since_commit: set[int] = set()
        self._in_last_commit: set[int] = set()
        self._never_committed = set(self.expected)

    @property
    def spare_hosts(self) -> list[str]:
        """The hosts that are neither in use nor quarantined."""
        used = (replica.hosts for replica in self.replicas if replica.occupies_hosts)
        return sorted(self.hosts.difference(self.quarantined, *used))

    @property
    def next_work(self) -> float:
        """The work of the next commit."""
        return self.work(self.step, self.step + self.steps_per_commit)

    def work(self, from_step: int, to_step: int) -> float:
        """Returns the work between two steps, in steps as large as the first."""
        batches = self._batches
        return (batches.total(to_step) - batches.total(from_step)) / max(1, batches.size(1))

    def add(self, event: events.Event) -> None:
        """Takes the next event. Raises LookupError if it names a replica that the job lacks."""
        number: int | None = getattr(event, "replica", None)
        numbers = event.replicas if isinstance(event, events.Step) else [number or 0]
        if not all(each in range(len(self.replicas)) for each in numbers):
            raise LookupError(f"no such replica: {numbers}")
        time = self._advance_clock(event)
        if number in self.joining or isinstance(event, events.Resized):
            self._resized_since_commit = True
        elif isinstance(event, events.Waiting | events.ReplicaStarted | events.Healed):
            self._waited_since_commit = True
        if number is not None and number in self.expected:
            self._mentioned_since_commit.add(number)
            self._update_replica(number, event, time)
        if isinstance(event, _WARNINGS):
            self.warnings.append(event)
        match event:
            case events.Step():
                self._commit(replace(event, time=time))
            case events.Resized():
                self._resize(event, time)
            case events.Fault():
                self.incidents.on_fault(event)
            case events.Corrupt():
                self.incidents.on_corrupt(event)
            case events.NotFinite():
                self.incidents.on_not_finite(event)
            case events.Regroup():
                self.incidents.on_regroup(event)
            case events.Injected():
                self.incidents.on_injected(event)
            case events.ReplicaStarted():
                self.incidents.on_replica_started(event.replica)
            case events.Restored():
                if not event.from_snapshot:
                    self.checkpoint_step = event.step
                if not self.recent_steps:  # Later on, a `Rewind` sets the step.
                    self.has_resumed |= event.step > 0
                    self.step = self.restored_step = event.step
            case events.Rewind():
                self.accounts.work_undone += self.work(event.to_step, event.from_step)
                self.step = event.to_step
                self.validations = [each for each in self.validations if each.step <= self.step]
                self.recent_steps = deque(list(self.recent_steps)[-1:], LATEST_STEPS)
            case events.Checkpoint():
                self._saved_since_commit, self.saved_at[event.step] = True, event.time
                self.checkpoint_step, self.checkpoint_error = event.step, ""
            case events.CheckpointFailed():
                self._saved_since_commit, self.checkpoint_error = True, event.cause
            case events.HostJoined():
                self.hosts.add(event.host)
            case events.HostLost():
                if event.host in self.spare_hosts:
                    self.incidents.on_spare_lost(event, self.step)
                self.hosts.discard(event.host)
            case events.HostReleased():
                self._release_host(event.host, time)
            case events.Quarantined():
                self.quarantined[event.host] = event.reason
            case events.Validation():
                self.validations.append(event)
            case events.BatchSkipped():
                self.skipped_batches.add((event.step, event.slot, event.unit))
            case events.Spike():
                self.spikes.add(event.step)
            case events.Adopted():
                self.adopted = event
            case events.Layout():
                self.ranks = event.ranks
            case events.Waiting():
                self.waiting_reason = event.reason
            case events.Busy():
                self.busy_reason = event.reason
            case events.Stopping():
                self.is_stopping = True
            case events.JobEnded():
                self.ended = event
        if number is not None and number not in self.expected:  # It may fail on its way out.
            self.incidents.on_replica_retired(number)

    def seconds_by_cause(self, until: float) -> dict[str, float]:
        """Returns the time from the launch's start to `until`, as `TRAINING` and the losses."""
        parts = self.accounts.seconds_by_cause()
        since_commit = until - self.last_commit_at
        has_finished = self.ended and self.ended.outcome == "finished"
        if not has_finished and (accounts := self.incidents.open_accounts):
            parts[accounts[0].cause] += since_commit
        elif not self.recent_steps:
            parts[self.accounts.start_up.cause] += since_commit
        elif self.ended or self.is_stopping:
            parts[SHUTTING_DOWN] += since_commit
        elif self.waiting_reason:
            parts[self.accounts.waiting.cause] += since_commit
        else:  # The step under way is presumed to commit, until it has taken twice its usual time.
            usual = self.next_work * self.accounts.usual_step_seconds
            under_way = min(since_commit, 2 * usual)
            parts[TRAINING] += under_way
            parts[NO_PROGRESS] += since_commit - under_way
        return parts

    def _advance_clock(self, event: events.Event) -> float:
        """Returns the event's time, raised if need be so that no duration comes out negative.

        Times in the log may be out of order, and the controller's clock may be set back.
        """
        self.last_event_at = max(self.last_event_at, event.time)
        time = max(self._clock, event.time)
        # A controller that was paused may log these ahead of steps that it has yet to hear of.
        if not isinstance(
            event,
            events.Warning | events.Stopping | events.Adopted | events.Validation | events.Busy,
        ):
            self._clock = time
        return time

    def _update_replica(self, number: int, event: events.Event, time: float) -> None:
        replica = self.replicas[number]
        match event:
            case events.ReplicaStarted():
                replica.hosts, replica.occupies_hosts = event.hosts, True
                replica.restarts += replica.has_started
                replica.has_started = True
                replica.enter(ReplicaState.STARTING, time)
            case events.Healed():
                replica.has_lost_state = False
                replica.enter(ReplicaState.HEALING, time - event.seconds)
            case events.Restored():
                replica.has_lost_state = False
            case events.Fault():
                replica.has_lost_state = number not in self._never_committed
                replica.occupies_hosts = False
                replica.enter(ReplicaState.DOWN, time - (event.detect_seconds or 0))
            case events.Corrupt():
                replica.enter(ReplicaState.DOWN, time)

    def _resize(self, event: events.Resized, time: float) -> None:
        expected = set(event.replicas)
        if not expected or not all(number in range(MOST_REPLICAS) for number in expected):
            raise LookupError(f"no such replicas: {event.replicas}")
        while len(self.replicas) <= max(expected):
            self.replicas.append(ReplicaHistory([(self.started.time, ReplicaState.RETIRED)]))
        for number in self.expected - expected:
            replica = self.replicas[number]
            replica.has_started = replica.has_lost_state = replica.occupies_hosts = False
            replica.hosts = []
            replica.enter(ReplicaState.RETIRED, time)
            self.incidents.on_replica_retired(number)
        added = expected - self.expected
        for number in added:
            self.replicas[number].enter(ReplicaState.DOWN, time)
        (self.joining if self.recent_steps else self._never_committed).update(added)
        self.joining &= expected
        self._never_committed &= expected
        self._in_last_commit &= expected  # One that retires is not missed.
        self.wanted, self.expected = event.wanted, expected

    def _release_host(self, host: str, time: float) -> None:
        self.hosts.discard(host)
        for replica in self.replicas:
            if replica.occupies_hosts and host in replica.hosts:
                replica.occupies_hosts = False
                replica.enter(ReplicaState.DOWN, time)

    def _commit(self, commit: events.Step) -> None:
        """Charges the time since the last commit to whatever disturbed it."""
        accounts = self.accounts
        is_first, was_starting = not self.recent_steps, bool(self._never_committed)
        left, back = self._update_members(self.expected.intersection(commit.replicas), commit.time)
        size = len((self.expected - self.joining).union(commit.replicas))
        is_resizing, accounts.size = self._resized_since_commit or size != accounts.size, size
        missing = set() if self.is_stopping else left
        charged = self.incidents.on_commit(commit.time, self.last_commit_at, self.step, missing)
        for replica in back:
            self.incidents.on_replica_back(replica, commit.time)
        if is_first or (was_starting and not charged):
            charged = [accounts.start_up]
        elif self._waited_since_commit and not charged:
            charged = [accounts.waiting]
        elif self._saved_since_commit:
            charged = [*charged, accounts.checkpoints]
        elif is_resizing and not charged:
            charged = [accounts.resizing]
        steps, seconds = commit.step - self.step, commit.time - self.last_commit_at
        work = self.work(self.step, commit.step)
        # More steps than one commit has are steps that `skim` left out, and it keeps every stall.
        if not charged and steps <= self.steps_per_commit and accounts.is_stall(seconds, work):
            charged = [accounts.stalls]
        accounts.charge(charged, seconds, work * len(commit.slots) / self.started.group_size)
        if len(self.recent_steps) < 2 and steps > 0:  # A log may have lost those before the first.
            self.steps_per_commit = min(steps, self.steps_per_commit or steps)
        self.step, self.last_commit_at = commit.step, commit.time
        self.waiting_reason = self.busy_reason = ""
        self._saved_since_commit = self._waited_since_commit = self._resized_since_commit = False
        self.recent_steps.append(commit)

    def _update_members(self, present: set[int], time: float) -> tuple[set[int], set[int]]:
        """Takes the replicas of a commit. Returns those that have left, and those that are back."""
        left = self._in_last_commit - present
        for number in left:
            if self.replicas[number].state is ReplicaState.TRAINING:
                self.replicas[number].enter(ReplicaState.DOWN, self.last_commit_at)
        # A replica may also have failed and returned between two commits.
        candidates = (present - self._in_last_commit) | (present & self._mentioned_since_commit)
        # One without the state died after it had done its part of this step.
        back = {number for number in candidates if not self.replicas[number].has_lost_state}
        for number in back:
            self.replicas[number].enter(ReplicaState.TRAINING, time)
        self._in_last_commit, self._mentioned_since_commit = present, set()
        self._never_committed -= present
        self.joining -= present
        return left, back

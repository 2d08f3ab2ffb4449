"""One launch of a job, as its events tell it."""

from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum

from titan_elastic.job.event_file import RawEvent
from titan_elastic.report.goodput import NO_PROGRESS, SHUTTING_DOWN, TRAINING, Accounts
from titan_elastic.report.incidents import Incidents
from titan_elastic.report.skim import LATEST_STEPS


class State(StrEnum):
    TRAINING = "training"
    DOWN = "down"
    STARTING = "starting"
    HEALING = "healing"


@dataclass
class Replica:
    # When it entered each state.
    states: list[tuple[float, State]]
    hosts: list[str] = field(default_factory=list)
    starts: int = 0
    # From a fault until it has the job's state again.
    is_lost: bool = False
    holds_its_hosts: bool = False

    @property
    def state(self) -> State:
        return self.states[-1][1]

    def enter(self, state: State, time: float) -> None:
        if state is not self.state:
            self.states.append((max(time, self.states[-1][0]), state))


class Launch:
    def __init__(self, started: RawEvent) -> None:
        """`started` may be made up by `story_of`, which alone gives it a "from_step"."""
        self.started = started
        self.ranks: int | None = started.get("ranks")
        self.ended: RawEvent | None = None
        self.latest = self.committed_at = self._floor = started["time"]
        self.step: int = started.get("from_step", 0)
        self.resumed = self.stopping = False
        self.waiting = self.checkpoint_error = ""
        self.checkpoint_step: int | None = None
        self.replicas = [Replica([(self.latest, State.DOWN)]) for _ in range(started["group_size"])]
        self.hosts: set[str] = set()
        self.quarantined: dict[str, str] = {}
        self.accounts = Accounts()
        self.incidents = Incidents(self.accounts)
        self.recent: deque[RawEvent] = deque(maxlen=LATEST_STEPS)
        # Steps in one commit. More than one only in semi-synchronous training.
        self.stride = 0
        # What has happened since the last commit.
        self._saved = self._waited = False
        # Who was in the last commit, who has been heard of since, and who has never been in one.
        self._present: set[int] = set()
        self._heard_of: set[int] = set()
        self._awaited = set(range(len(self.replicas)))

    @property
    def spare_hosts(self) -> list[str]:
        used = (replica.hosts for replica in self.replicas if replica.holds_its_hosts)
        return sorted(self.hosts.difference(self.quarantined, *used))

    def add(self, event: RawEvent) -> None:
        numbers = event["replicas"] if event["type"] == "step" else [event.get("replica") or 0]
        if not all(number in range(len(self.replicas)) for number in numbers):
            raise LookupError(f"no such replica: {numbers}")
        # The log's clock may be set back, but no part of the time may be negative.
        time, self.latest = max(self._floor, event["time"]), max(self.latest, event["time"])
        kind, incidents = event["type"], self.incidents
        # After a pause, the controller may log these ahead of the steps that it has yet to hear of.
        if kind not in ("warning", "stopping"):
            self._floor = time
        if kind == "step":
            self._commit(event if event["time"] == time else event | {"time": time})
            return
        replica = None if event.get("replica") is None else self.replicas[event["replica"]]
        if replica:
            self._heard_of.add(event["replica"])
        self._waited |= kind in ("waiting", "replica_started", "healed")
        match kind:
            case "replica_started" if replica:
                replica.hosts, replica.starts = event["hosts"], replica.starts + 1
                replica.enter(State.STARTING, time)
                replica.holds_its_hosts = True
                incidents.restarted(event["replica"])
            case "healed" if replica:
                replica.enter(State.HEALING, time - event["seconds"])
                replica.is_lost = False
            case "fault":
                incidents.fault(event)
                if replica:
                    replica.is_lost = event["replica"] not in self._awaited
                    replica.holds_its_hosts = False
                    replica.enter(State.DOWN, time - (event.get("detect_seconds") or 0))
            case "corrupt" if replica:
                incidents.corrupt(event)
                replica.enter(State.DOWN, time)
            case "not_finite":
                incidents.not_finite(event)
            case "regroup":
                incidents.transfer_failed(event)
            case "injected":
                incidents.drill(event)
            case "restored" if replica:
                replica.is_lost, self.checkpoint_step = False, event["step"]
                self.resumed |= not self.recent and event["step"] > 0
                self.step = self.step if self.recent else event["step"]
            case "rewind":
                self.accounts.steps_undone += event["from_step"] - event["to_step"]
                self.step = event["to_step"]
                self.recent = deque(list(self.recent)[-1:], LATEST_STEPS)
            case "checkpoint":
                self._saved, self.checkpoint_step, self.checkpoint_error = True, event["step"], ""
            case "checkpoint_failed":
                self._saved, self.checkpoint_error = True, event["cause"]
            case "host_joined":
                self.hosts.add(event["host"])
            case "host_lost" | "host_released":
                if kind == "host_lost" and event["host"] in self.spare_hosts:
                    incidents.spare_lost(event, self.step)
                self.hosts.discard(event["host"])
                for each in self.replicas:
                    if kind == "host_released" and event["host"] in each.hosts:
                        self._vacate(each, time)
            case "quarantined":
                self.quarantined[event["host"]] = event["reason"]
            case "layout":
                self.ranks = event["ranks"]
            case "waiting":
                self.waiting = event["reason"]
            case "stopping":
                self.stopping = True
            case "job_ended":
                self.ended = event

    def seconds_by_cause(self, until: float) -> dict[str, float]:
        parts = self.accounts.by_cause()
        rest = until - self.committed_at
        if troubles := self.incidents.open_accounts:
            parts[troubles[0].cause] += rest
        elif not self.recent:
            parts[self.accounts.start_up.cause] += rest
        elif self.ended or self.stopping:
            parts[SHUTTING_DOWN] += rest
        elif self.waiting:
            parts[self.accounts.waiting.cause] += rest
        else:  # The step under way is presumed to commit.
            under_way = min(rest, 2 * self.stride * self.accounts.usual_step)
            parts[TRAINING] += under_way
            parts[NO_PROGRESS] += rest - under_way
        return parts

    def _commit(self, event: RawEvent) -> None:
        time, accounts = event["time"], self.accounts
        is_first, was_starting = not self.recent, bool(self._awaited)
        left, back = self._take_attendance(set(event["replicas"]), time)
        missing = set() if self.stopping else left
        troubles = self.incidents.commit(event, self.committed_at, self.step, missing)
        for replica in back:
            self.incidents.back(replica, time)
        if is_first or (was_starting and not troubles):
            troubles = [accounts.start_up]
        elif self._waited and not troubles:
            troubles = [accounts.waiting]
        elif self._saved:
            troubles = [*troubles, accounts.checkpoints]
        steps, seconds = event["step"] - self.step, time - self.committed_at
        if not troubles and steps <= self.stride and accounts.is_stall(seconds, steps):
            troubles = [accounts.stalls]
        work = steps * len(event["slots"]) / len(self.replicas)
        accounts.charge(troubles, seconds, work)
        self.stride = self.stride or steps
        self.step, self.committed_at, self.waiting = event["step"], time, ""
        self._saved = self._waited = False
        self.recent.append(event)

    def _vacate(self, replica: Replica, time: float) -> None:
        if replica.holds_its_hosts:
            replica.holds_its_hosts = False
            replica.enter(State.DOWN, time)

    def _take_attendance(self, present: set[int], time: float) -> tuple[set[int], set[int]]:
        """Returns who has left, and who trains again."""
        left = self._present - present
        for number in left:
            if self.replicas[number].state is State.TRAINING:
                self.replicas[number].enter(State.DOWN, self.committed_at)
        news = (present - self._present) | (present & self._heard_of)
        # One that is lost died after it had done its part of this step.
        back = {number for number in news if not self.replicas[number].is_lost}
        for number in back:
            self.replicas[number].enter(State.TRAINING, time)
        self._present, self._heard_of = present, set()
        self._awaited -= present
        return left, back

"""Keeps a job's replicas, lighthouse and metrics writer running until the job ends."""

import asyncio
import signal
import uuid
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from titan_elastic.controller.follow import log_path
from titan_elastic.controller.host import Host
from titan_elastic.controller.record import Record
from titan_elastic.link import Message
from titan_elastic.protocol.restarts import RestartPolicy

_LIGHTHOUSE = "lighthouse"
_METRICS = "metrics writer"
_HELPER_TASKS = {
    _LIGHTHOUSE: "titan_elastic.replica.lighthouse:serve",
    _METRICS: "titan_elastic.titan.metrics:write",
}
# How long the other processes get to exit once a replica has finished the job.
_FINISH_GRACE = 60.0


class _Stage(Enum):
    STARTING = auto()
    READY = auto()  # Warm, and waiting for its place to be cleared at the lighthouse.
    ADMITTED = auto()
    OUT = auto()


@dataclass
class _Life:
    replica: int
    stage: _Stage = _Stage.STARTING
    is_new: bool = True
    ended: bool = False


@dataclass
class Outcome:
    name: str
    code: int
    reason: str = ""
    detail: str = ""
    checksum: int | None = None


class Supervisor:
    def __init__(
        self,
        host: Host,
        inbox: asyncio.Queue[Message],
        order: Message,
        job: Message,
        record: Record,
    ) -> None:
        """`order` is what a trainer needs to warm up, and `job` what the check found."""
        self._host = host
        self._inbox = inbox
        self._order = order
        self._job = job
        self._record = record
        self._run = uuid.uuid4().hex[:8]
        self._run_dir = Path(job["run_dir"])
        self._policy = RestartPolicy(job["group_size"])
        self._helper_policy = RestartPolicy(1)
        self._faults = {fault["number"]: fault for fault in job["faults"]}
        self._lives: dict[str, _Life] = {}
        self._starts = 0
        self._vacant: set[int] = set()
        self._helpers: set[str] = set()
        self._lighthouse = ""
        self._resumed = self._already_finished = False
        self._last_failure: Message | None = None
        self._outcome: Outcome | None = None

    @property
    def restarts(self) -> int:
        return max(0, self._starts - int(self._job["group_size"]))

    async def run(self) -> Outcome:
        self._lighthouse = f"{self._host.address}:{await self._host.reserve_port()}"
        self._start_helper(_LIGHTHOUSE)
        for replica in range(self._job["group_size"]):
            self._start(replica)
        if self._job["writes_metrics"]:
            self._start_helper(_METRICS)
        while self._lives or not self._outcome:
            self._handle(await self._inbox.get())
        self._host.do("hang_up", name=_METRICS)
        self._later(_FINISH_GRACE, "give_up")
        while _METRICS in self._helpers:
            self._handle(await self._inbox.get())
        return self._outcome

    def _later(self, seconds: float, type: str, **fields: object) -> None:
        event = {"type": type, "name": None, **fields}
        asyncio.get_running_loop().call_later(seconds, self._inbox.put_nowait, event)

    def _handle(self, event: Message) -> None:
        if event["name"] in self._lives:
            self._from_replica(event["name"], self._lives[event["name"]], event)
        elif event["name"] in self._helpers:
            self._from_helper(event["name"], event)
        elif event["type"] == "restart" and not self._outcome:
            self._start(event["replica"])
        elif event["type"] == "restart_helper":
            self._start_helper(event["helper"])
        elif event["type"] == "signal" and not self._outcome:
            self._record.write("stopping", signal=signal.Signals(event["number"]).name)
            self._end(Outcome("stopped", 128 + event["number"]), signal.SIGTERM)
        elif event["type"] in ("signal", "give_up", "agent_lost"):
            self._outcome = self._outcome or Outcome("failed", 1, event["reason"])
            self._lives.clear()
            self._helpers.clear()

    def _start(self, replica: int) -> None:
        self._starts += 1
        token, ranks = f"{self._run}.{self._starts}", self._job["ranks"]
        self._lives[token] = _Life(replica)
        faults = [
            fault
            for fault in self._faults.values()
            if fault["replica"] == replica and fault["kind"] != "lighthouse_kill"
        ]
        places = [
            {
                "replica": replica,
                "rank": rank,
                "device": replica * ranks + rank,
                "host": self._host.address,
                "log": str(log_path(self._run_dir, replica, rank)),
                "token": token,
                "run": self._run,
                "lighthouse": self._lighthouse,
                "committed_term": self._record.term,
                "faults": faults,
            }
            for rank in range(ranks)
        ]
        timeout = self._job["hang_timeout"]
        self._host.do(
            "start_replica", name=token, order=self._order, places=places, hang_timeout=timeout
        )

    def _start_helper(self, name: str) -> None:
        self._helpers.add(name)
        order = {
            "job": self._order["job"],
            "log": str(self._run_dir / "logs" / f"{name.split()[0]}.log"),
            "address": self._lighthouse,
            "lock": str(self._run_dir / ".lighthouse.lock"),
        }
        is_lighthouse = name == _LIGHTHOUSE
        self._host.do(
            "start_helper",
            name=name,
            task=_HELPER_TASKS[name],
            order=order,
            stays=is_lighthouse,
            hang_timeout=0 if is_lighthouse else None,
        )
        if is_lighthouse:
            for replica in self._vacant:
                self._call_vacant(replica)
            for token, life in self._lives.items():
                if life.stage is _Stage.READY:
                    self._host.tell(_LIGHTHOUSE, "clear", replica=life.replica, token=token)

    def _call_vacant(self, replica: int) -> None:
        self._vacant.add(replica)
        self._host.tell(_LIGHTHOUSE, "vacant", replica=replica, committed_term=self._record.term)

    def _end(self, outcome: Outcome, number: int) -> None:
        self._outcome = outcome
        for token, life in self._lives.items():
            if not life.ended:
                holds_state = life.stage is _Stage.ADMITTED
                self._host.do(
                    "signal", name=token, number=number if holds_state else signal.SIGKILL
                )

    def _fail(self, reason: str, detail: str = "") -> None:
        if not self._outcome or self._outcome.name != "failed":
            self._end(Outcome("failed", 1, reason, detail), signal.SIGKILL)

    def _from_helper(self, name: str, event: Message) -> None:
        match event["type"]:
            case "started":
                self._record.write("process_started", process=name, pid=event["pids"][0])
            case "warning":
                self._record.write("warning", text=event["text"])
            case "cleared":
                life = self._lives.get(event["token"])
                if life and life.stage is _Stage.READY and not self._outcome:
                    life.stage = _Stage.ADMITTED
                    self._host.tell(event["token"], "admit")
            case "exited":
                self._helpers.remove(name)
                if (cause := event["cause"]) and (self._lives or not self._outcome):
                    self._helper_failed(name, cause)

    def _helper_failed(self, name: str, cause: Message) -> None:
        self._record_fault(None, cause, process=name)
        self._resumed |= self._record.step > 0  # A new metrics writer goes on with the same run.
        delay = self._helper_policy.failed(0, name, is_exception=False)
        if delay is not None:
            self._later(min(delay, 1.0), "restart_helper", helper=name)
        elif name == _LIGHTHOUSE:
            self._fail("the lighthouse keeps failing", cause["detail"])

    def _from_replica(self, token: str, life: _Life, event: Message) -> None:
        record, replica = self._record, life.replica
        fields = {key: value for key, value in event.items() if key not in ("type", "name", "rank")}
        match event["type"]:
            case "started":
                record.write("replica_started", replica=replica, pids=event["pids"])
            case "store":
                self._host.tell(token, "store", **fields)
            case "ready" if event["rank"] == 0 and life.stage is _Stage.STARTING:
                life.stage = _Stage.READY
                self._vacant.discard(replica)
                self._host.tell(_LIGHTHOUSE, "clear", replica=replica, token=token)
            case "commit":
                self._committed(life, event)
            case "metrics" if record.is_new(event):
                self._host.tell(_METRICS, "metrics", resumed=self._resumed, **fields)
            case "injected":
                self._injected(event["number"], event["step"])
            case "waiting":
                record.waiting(event["reason"])
            case "restored":
                self._resumed |= event["step"] > 0
                self._already_finished = event["finished"]
                record.write("restored", replica=replica, **fields)
                record.go_back_to(event["step"])
            case "not_finite" | "corrupt":
                record.fault(event["type"], replica, is_out=event["type"] == "corrupt", **fields)
            case "healed" | "regroup" | "checkpoint" | "checkpoint_failed":
                record.write(event["type"], replica=replica, **fields)
                if event.get("final"):
                    self._fail(f"the last checkpoint could not be written: {event['cause']}")
            case "failed":
                last = self._last_failure
                self._fail(event["reason"], last["detail"] if last else "")
            case "ended":
                self._ended(token, life, event)
            case "down":
                self._vacate(token, life, lost=True)
            case "exited":
                self._exited(token, life, event["cause"])

    def _committed(self, life: _Life, commit: Message) -> None:
        self._last_failure = None
        self._record.commit(life.replica, commit)
        self._policy.committed(life.replica, commit["step"])
        self._helper_policy.committed(0, commit["step"])
        for fault in list(self._faults.values()):
            if fault["kind"] == "lighthouse_kill" and fault["step"] <= commit["step"]:
                self._injected(fault["number"], commit["step"])
                self._host.do("signal", name=_LIGHTHOUSE, number=signal.SIGKILL)
        if life.is_new:
            # Only now, so that warming the spares does not slow this replica's own start.
            life.is_new = False
            self._host.do("warm_up", order=self._order, count=self._job["ranks"])

    def _injected(self, number: int, step: int) -> None:
        if fault := self._faults.pop(number, None):
            self._record.write("injected", **{**fault, "step": step})

    def _ended(self, token: str, life: _Life, event: Message) -> None:
        life.ended = True
        self._vacate(token, life, lost=False)
        if event["ending"] == "finish" and (not self._outcome or self._outcome.name == "stopped"):
            checksum = None if self._already_finished else event["checksum"]
            self._end(Outcome("finished", 0, checksum=checksum), signal.SIGTERM)
            self._later(_FINISH_GRACE, "give_up")
        elif self._outcome and self._outcome.name == "finished" and not self._already_finished:
            self._outcome.checksum = self._outcome.checksum or event["checksum"]

    def _vacate(self, token: str, life: _Life, lost: bool) -> None:
        if life.stage is _Stage.OUT:
            return
        life.stage = _Stage.OUT
        self._call_vacant(life.replica)
        for other, peer in self._lives.items():
            if lost and peer.stage is _Stage.ADMITTED:
                self._host.tell(other, "lost", token=token)

    def _exited(self, token: str, life: _Life, cause: Message | None) -> None:
        del self._lives[token]
        self._vacate(token, life, lost=True)
        if self._outcome:
            return
        delay: float | None = 0.0
        if cause:
            self._last_failure = cause
            self._record_fault(life.replica, cause, process="trainer")
            is_exception = cause["kind"] in ("exception", "out of memory", "exit")
            delay = self._policy.failed(life.replica, cause["signature"], is_exception)
            if delay is None:
                self._fail(
                    "the same failure keeps coming back:", cause["detail"] or cause["summary"]
                )
                return
        self._later(delay or 0, "restart", replica=life.replica)

    def _record_fault(self, replica: int | None, cause: Message, process: str) -> None:
        self._record.fault(
            "fault",
            replica,
            is_out=True,
            process=process,
            rank=cause["rank"],
            step=self._record.step,
            kind=cause["kind"],
            cause=cause["summary"],
            detail=cause["detail"][-20_000:],
        )

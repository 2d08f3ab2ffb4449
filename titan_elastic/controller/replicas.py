"""Starts replicas where there is room, and starts them again when they fail."""

import signal
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.incarnation import Incarnation, Stage
from titan_elastic.controller.log_tail import log_path
from titan_elastic.controller.placement import DeviceRange, Placement
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.services import Services
from titan_elastic.ipc.channel import Message
from titan_elastic.job import events
from titan_elastic.job.faults import Fault
from titan_elastic.policy.restarts import RestartPolicy, WarmUps


class Replicas:
    def __init__(
        self,
        order: Message,
        job: Message,
        fleet: Placement,
        helpers: Services,
        record: Recorder,
        later: Callable[[float, Callable[[], None]], None],
    ) -> None:
        """`order` is what a trainer needs to warm up, and `job` what the check found."""
        self.lives: dict[str, Incarnation] = {}
        self.warm_ups = WarmUps(job["group_size"], job["shrink"])
        self.policy = RestartPolicy(job["group_size"])
        self.restarts = 0
        self.ending = False
        # The replicas in the last commit.
        self.holders: list[int] = []
        self._order = order
        self.lay_out(job)
        self._fleet = fleet
        self._helpers = helpers
        self._record = record
        self._later = later
        self._unplaced = list(range(job["group_size"]))
        self._started: set[int] = set()
        # For each life that has failed, the hosts still to be checked, and the delay after that.
        self._unchecked: dict[Incarnation, tuple[set[AgentClient], float]] = {}

    def lay_out(self, job: Message) -> None:
        """On a cluster this comes again, from the first host: the controller may have no GPUs."""
        self.faults = {fault["number"]: fault for fault in job["faults"]}
        self._fault_numbers = count(len(self.faults))
        self._order, self._job = {**self._order, "ranks": job["ranks"]}, job
        self._ranks_per_host = job["ranks"] // job["hosts_per_replica"]

    def on(self, host: AgentClient) -> list[Incarnation]:
        return [life for life in self.lives.values() if host in life.hosts]

    def place(self) -> None:
        while self._unplaced and not self.ending:
            if (berths := self._fleet.take(self._job["hosts_per_replica"])) is None:
                return
            self._start(self._unplaced.pop(0), berths)

    def warm_spares(self, hosts: list[AgentClient]) -> None:
        for host in hosts:
            host.do("warm_up", order=self._order, count=self._ranks_per_host)

    def started(self, life: Incarnation, host: AgentClient, pids: list[int]) -> None:
        life.pids[host] = pids
        if len(life.pids) == len(life.hosts):
            self._record.write(
                events.ReplicaStarted(
                    replica=life.replica,
                    pids=[pid for each in life.hosts for pid in life.pids[each]],
                    hosts=[each.name for each in life.hosts],
                )
            )

    def start_without_laggards(self) -> None:
        """Tells the replicas that are ready that those still starting hold no state."""
        for life in self.lives.values():
            if life.stage is Stage.STARTING:
                self._helpers.call_vacant(life.replica)

    def admit(self, life: Incarnation) -> None:
        life.stage = Stage.ADMITTED
        self._hand_over(life, self.faults.values())
        life.tell("admit")

    def inject(self, fault: Fault) -> None:
        number = next(self._fault_numbers)
        self.faults[number] = asdict(fault) | {"number": number}
        for life in self.lives.values():
            if life.stage is Stage.ADMITTED:
                self._hand_over(life, [self.faults[number]])

    def _hand_over(self, life: Incarnation, faults: Iterable[Message]) -> None:
        own = [f for f in faults if f["replica"] == life.replica and f["kind"] != "lighthouse_kill"]
        if own:
            life.tell("inject", faults=own)

    def ask_to_leave(self, life: Incarnation) -> None:
        """One that is not in the quorum yet has nothing to lose."""
        life.leaving = True
        if life.stage is Stage.ADMITTED:
            life.signal(signal.SIGTERM)
        elif not life.ended:
            life.kill()

    def move_off_retiring_hosts(self) -> None:
        """A replica that may hold the state stays until another does, and is staying."""
        for life in self.lives.values():
            if life.leaving or not any(map(self._fleet.is_retiring, life.hosts)):
                continue
            if life.stage is not Stage.ADMITTED or any(
                other.replica in self.holders and other.has_committed and not other.leaving
                for other in self.lives.values()
                if other is not life and other.stage is Stage.ADMITTED
            ):
                self.ask_to_leave(life)

    def vacate(self, life: Incarnation) -> None:
        if life.stage is Stage.OUT:
            return
        life.stage = Stage.OUT
        self._helpers.call_vacant(life.replica)
        if life.ended:
            return
        life.kill()
        for peer in self.lives.values():
            if peer.stage is Stage.ADMITTED:
                peer.tell("lost", incarnation_id=life.token)

    def host_lost(
        self, host: AgentClient, cause: str, age: float
    ) -> list[tuple[Incarnation, Message | None]]:
        """Returns the lives that were on it, each with what to pass to `exited`."""
        self.health_checked(host)
        return [
            (
                life,
                None
                if life.ended
                else {
                    "rank": life.hosts.index(host) * self._ranks_per_host,
                    "kind": "host lost",
                    "summary": f"host {host.name} was lost: {cause}",
                    "signature": "host lost",
                    "detail": "",
                    "age": age,
                },
            )
            for life in self.on(host)
            if host not in life.causes
        ]

    def exited(self, life: Incarnation, host: AgentClient, cause: Message | None) -> Message | None:
        """Returns the cause if restarting is of no use."""
        life.causes.setdefault(host, cause)
        if cause or len(life.causes) == len(life.hosts):
            self.vacate(life)
        if len(life.causes) < len(life.hosts):
            return None
        del self.lives[life.token]
        blamed = life.root_cause()
        if self.ending and not (blamed and blamed[1]["kind"] == "hang"):
            return None
        delay: float | None = 0.0
        if blamed:
            culprit, cause = blamed
            self._record.process_fault("trainer", life.replica, cause, host=culprit.name)
            is_exception = cause["kind"] in ("exception", "out of memory", "exit")
            if cause["kind"] == "hang":
                delay = self.policy.hung(life.replica, cause["signature"])
            else:
                delay = self.policy.failed(life.replica, cause["signature"], is_exception)
            if self.ending:
                return None
            if delay is None:
                return cause
            if not life.drilled and cause["kind"] != "host lost":
                self._fleet.strike(culprit)
        else:
            self._record.moving(life.replica)
        self._check_then_restart(life, delay or 0.0)
        return None

    def health_checked(self, host: AgentClient) -> None:
        for life in [life for life in self._unchecked if host in life.hosts]:
            hosts, delay = self._unchecked[life]
            hosts.discard(host)
            if not hosts:
                del self._unchecked[life]
                self._later(delay, partial(self._restart, life))

    def _check_then_restart(self, life: Incarnation, delay: float) -> None:
        self._unchecked[life] = set(life.hosts), delay
        for host in life.hosts:
            if host in self._fleet.hosts:
                host.do("check_health")
            else:
                self.health_checked(host)

    def _restart(self, life: Incarnation) -> None:
        for berth in reversed(life.berths):
            self._fleet.give_back(berth)
        self._unplaced.insert(0, life.replica)
        self.place()

    def _start(self, replica: int, berths: list[DeviceRange]) -> None:
        self.restarts += replica in self._started
        self._started.add(replica)
        token = f"{self._order['run']}.{len(self._started) + self.restarts}"
        self.lives[token] = Incarnation(replica, token, berths)
        for index, berth in enumerate(berths):
            first = index * self._ranks_per_host
            places = [
                {
                    "replica": replica,
                    "rank": first + offset,
                    "device": berth.first_device + offset,
                    "host": berth.host.address,
                    "log": str(log_path(Path(self._job["run_dir"]), replica, first + offset)),
                    "token": token,
                    "committed_term": self._record.term,
                    "cold_slot_seconds": self.warm_ups.needless_at,
                }
                for offset in range(self._ranks_per_host)
            ]
            berth.host.do(
                "start_replica",
                name=token,
                order=self._order,
                places=places,
                watched=True,
            )

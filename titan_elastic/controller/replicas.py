"""Starts replicas where there is room, and starts them again when they fail."""

import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from titan_elastic.controller.fleet import Berth, Fleet
from titan_elastic.controller.follow import log_path
from titan_elastic.controller.helpers import Helpers
from titan_elastic.controller.host import Host
from titan_elastic.controller.life import Life, Stage
from titan_elastic.controller.record import Record
from titan_elastic.link import Message
from titan_elastic.protocol.restarts import RestartPolicy, WarmUps


class Replicas:
    def __init__(
        self,
        order: Message,
        job: Message,
        fleet: Fleet,
        helpers: Helpers,
        record: Record,
        later: Callable[[float, Callable[[], None]], None],
    ) -> None:
        """`order` is what a trainer needs to warm up, and `job` what the check found."""
        self.lives: dict[str, Life] = {}
        self.faults = {fault["number"]: fault for fault in job["faults"]}
        self.warm_ups = WarmUps(job["group_size"], job["shrink"])
        self.policy = RestartPolicy(job["group_size"])
        self.restarts = 0
        self.ending = False
        # The replicas in the last commit.
        self.holders: list[int] = []
        self._order, self._job = {**order, "ranks": job["ranks"]}, job
        self._ranks_per_host = job["ranks"] // job["hosts_per_replica"]
        self._fleet = fleet
        self._helpers = helpers
        self._record = record
        self._later = later
        self._unplaced = list(range(job["group_size"]))
        self._started: set[int] = set()
        self._checking: list[tuple[Berth, Callable[[], None]]] = []

    def on(self, host: Host) -> list[Life]:
        return [life for life in self.lives.values() if host in life.hosts]

    def place(self) -> None:
        while self._unplaced and not self.ending:
            if (berths := self._fleet.take(self._job["hosts_per_replica"])) is None:
                return
            self._start(self._unplaced.pop(0), berths)

    def warm_spares(self, hosts: list[Host]) -> None:
        for host in hosts:
            host.do("warm_up", order=self._order, count=self._ranks_per_host)

    def started(self, life: Life, host: Host, pids: list[int]) -> None:
        life.pids[host] = pids
        if len(life.pids) == len(life.hosts):
            self._record.write(
                "replica_started",
                replica=life.replica,
                pids=[pid for each in life.hosts for pid in life.pids[each]],
                hosts=[each.name for each in life.hosts],
            )

    def ask_to_leave(self, life: Life) -> None:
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

    def vacate(self, life: Life) -> None:
        if life.stage is Stage.OUT:
            return
        life.stage = Stage.OUT
        self._helpers.call_vacant(life.replica)
        if life.ended:
            return
        life.kill()
        for peer in self.lives.values():
            if peer.stage is Stage.ADMITTED:
                peer.tell("lost", token=life.token)

    def host_lost(self, host: Host, cause: str) -> list[tuple[Life, Message | None]]:
        """Returns the lives that were on it, each with what to pass to `exited`."""
        self.health_checked(host, every=True)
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
                },
            )
            for life in self.on(host)
            if host not in life.causes
        ]

    def exited(self, life: Life, host: Host, cause: Message | None) -> Message | None:
        """Returns the cause if restarting is of no use."""
        life.causes.setdefault(host, cause)
        if cause or len(life.causes) == len(life.hosts):
            self.vacate(life)
        if len(life.causes) < len(life.hosts):
            return None
        del self.lives[life.token]
        if self.ending:
            return None
        delay: float | None = 0.0
        blamed = life.root_cause()
        if blamed:
            culprit, cause = blamed
            self._record.process_fault("trainer", life.replica, cause, host=culprit.name)
            is_exception = cause["kind"] in ("exception", "out of memory", "exit")
            delay = self.policy.failed(life.replica, cause["signature"], is_exception)
            if delay is None:
                return cause
            if not life.drilled and cause["kind"] != "host lost":
                self._fleet.strike(culprit)
        else:
            self._record.moving(life.replica)
        self._check_then_restart(life, delay or 0.0)
        return None

    def health_checked(self, host: Host, every: bool = False) -> None:
        for entry in [entry for entry in self._checking if entry[0].host is host]:
            self._checking.remove(entry)
            entry[1]()
            if not every:
                return

    def _check_then_restart(self, life: Life, delay: float) -> None:
        unchecked = set(life.berths)

        def restart() -> None:
            for berth in reversed(life.berths):
                self._fleet.give_back(berth)
            self._unplaced.insert(0, life.replica)
            self.place()

        def checked(berth: Berth) -> None:
            unchecked.remove(berth)
            if not unchecked:
                self._later(delay, restart)

        for berth in life.berths:
            if berth.host in self._fleet.hosts:
                self._checking.append((berth, partial(checked, berth)))
                berth.host.do("check_health")
            else:
                checked(berth)

    def _start(self, replica: int, berths: list[Berth]) -> None:
        self.restarts += replica in self._started
        self._started.add(replica)
        token = f"{self._order['run']}.{len(self._started) + self.restarts}"
        self.lives[token] = Life(replica, token, berths)
        faults = [
            fault
            for fault in self.faults.values()
            if fault["replica"] == replica and fault["kind"] != "lighthouse_kill"
        ]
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
                    "faults": faults,
                }
                for offset in range(self._ranks_per_host)
            ]
            berth.host.do(
                "start_replica",
                name=token,
                order=self._order,
                places=places,
                hang_timeout=self._job["hang_timeout"],
            )

"""Which hosts are free, and which may not be used again."""

import time
from dataclasses import dataclass

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.host_connector import HostConnector
from titan_elastic.controller.recorder import Recorder
from titan_elastic.job import events
from titan_elastic.policy.host_health import Strikes


@dataclass(frozen=True)
class DeviceRange:
    """Room for one replica's ranks on one host. Only this machine has more than one."""

    host: AgentClient
    first_device: int = 0


@dataclass(frozen=True)
class _Retirement:
    reason: str
    avoid: bool


class Placement:
    def __init__(self, pool: HostConnector | None, record: Recorder, fewest: int) -> None:
        """With no pool there is only this machine, which is never given up."""
        self.hosts: list[AgentClient] = []
        self.free: list[DeviceRange] = []
        self._pool = pool
        self._record = record
        self._fewest = fewest
        self._strikes = Strikes()
        self._retiring: dict[AgentClient, _Retirement] = {}

    @property
    def spares(self) -> int:
        """Free hosts that no replica is about to need."""
        return len(self.free) - len(self._retiring)

    def add(self, host: AgentClient, berths: int, ranks: int) -> None:
        self.hosts.append(host)
        self.free += [DeviceRange(host, index * ranks) for index in range(berths)]

    def take(self, count: int) -> list[DeviceRange] | None:
        if len(self.free) < count:
            return None
        taken, self.free = self.free[:count], self.free[count:]
        return taken

    def give_back(self, berth: DeviceRange) -> None:
        """To the front, so that a replica restarts in place before a spare is used."""
        if berth.host in self._retiring:
            self._release(berth.host)
        elif berth.host in self.hosts:
            self.free.insert(0, berth)

    def is_retiring(self, host: AgentClient) -> bool:
        return host in self._retiring

    def strike(self, host: AgentClient) -> None:
        reason = self._strikes.add(host.name, time.monotonic(), self._record.step)
        others = [each for each in self.hosts if each is not host and each not in self._retiring]
        if reason and len(others) >= self._fewest:  # A poor host is better than none.
            self.quarantine(host, reason)

    def quarantine(self, host: AgentClient, reason: str) -> None:
        if self._pool and host.name not in self._pool.barred:
            self._pool.barred.add(host.name)
            self._record.write(events.Quarantined(host=host.name, reason=reason))
            self.retire(host, "quarantined", avoid=True)

    def retire(self, host: AgentClient, reason: str, avoid: bool) -> None:
        """Gives the host up as soon as no replica is on it."""
        if host in self.hosts:
            self._retiring.setdefault(host, _Retirement(reason, avoid))
            if any(berth.host is host for berth in self.free):
                self._release(host)

    def lose(self, host: AgentClient, cause: str) -> None:
        if host in self.hosts:
            self._record.write(events.HostLost(host=host.name, cause=cause))
            self._remove(host, avoid=host in self._retiring and self._retiring[host].avoid)
            self.strike(host)

    def _release(self, host: AgentClient) -> None:
        retirement = self._retiring[host]
        self._record.write(events.HostReleased(host=host.name, reason=retirement.reason))
        self._remove(host, retirement.avoid)

    def _remove(self, host: AgentClient, avoid: bool) -> None:
        assert self._pool
        self.hosts.remove(host)
        self._retiring.pop(host, None)
        self.free = [berth for berth in self.free if berth.host is not host]
        self._pool.release(host, avoid)

"""The hosts of an adopted job that the new controller has yet to reach."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.backlog import hand_over
from titan_elastic.controller.inbox import HostLost, Inbox
from titan_elastic.controller.launchers.base import WorkerAddress

# One try may fail only because this controller is busy with hundreds of others.
_FEWEST_TRIES = 3
# After this many seconds, a host is given up even if its replica trains.
_LONGEST_WAIT = 60.0


@dataclass
class _Awaited:
    host: AgentClient
    failed_tries: int = 0
    # When the first of those began, by `time.monotonic`.
    failing_since: float = 0.0


class AwaitedHosts:
    """Such a host may be training, so it is given up later than one whose lease has broken."""

    def __init__(self) -> None:
        self._by_address: dict[WorkerAddress, _Awaited] = {}

    def __iter__(self) -> Iterator[WorkerAddress]:
        return iter(list(self._by_address))

    def __contains__(self, address: WorkerAddress) -> bool:
        return address in self._by_address

    def add(self, address: WorkerAddress, host: AgentClient) -> None:
        self._by_address[address] = _Awaited(host)

    def host_at(self, address: WorkerAddress) -> AgentClient | None:
        return self._by_address[address].host if address in self else None

    def includes(self, host: AgentClient) -> bool:
        return any(each.host is host for each in self._by_address.values())

    def is_failing(self, address: WorkerAddress) -> bool:
        return address in self and self._by_address[address].failed_tries > 0

    def note_failed_try(self, address: WorkerAddress, started: float) -> None:
        if awaited := self._by_address.get(address):
            awaited.failed_tries += 1
            awaited.failing_since = awaited.failing_since or started

    def note_reached(self, address: WorkerAddress) -> bool:
        """Returns False if the host has been given up meanwhile."""
        return self._by_address.pop(address, None) is not None

    def lose(self, address: WorkerAddress, cause: str) -> None:
        if awaited := self._by_address.pop(address, None):
            awaited.host.post(HostLost(cause, age=0.0))
            awaited.host.has_answered.set()

    def lose_overdue(self, timeout: float, training: Collection[AgentClient]) -> None:
        """Gives up those that have failed for so long. The `training` hosts get more time."""
        for address, each in list(self._by_address.items()):
            limit = max(timeout, _LONGEST_WAIT) if each.host in training else timeout
            if each.failed_tries >= _FEWEST_TRIES and time.monotonic() > each.failing_since + limit:
                self.lose(address, "it did not answer the new controller")

    async def hear_backlog(self, inbox: Inbox) -> None:
        """Lets the hosts be heard in that inbox, once each has answered or has failed to."""
        awaited = list(self._by_address.values())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                while not all(a.host.has_answered.is_set() or a.failed_tries for a in awaited):
                    await asyncio.sleep(0.02)
        hand_over([each.host for each in awaited], inbox)

"""The controller's handle on one host's agent, and the calls to Monarch that lead up to one."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import monarch.actor

from titan_elastic.agent.actor import Agent
from titan_elastic.compat.monarch import configure_from_environment, this_host_quietly
from titan_elastic.controller.inbox import Delivery, Inbox, InboxMessage
from titan_elastic.ipc.agent_messages import AgentClosed, AgentLost, Command, NotificationBatch
from titan_elastic.ipc.network import Interface
from titan_elastic.ipc.tls import Identity

_CLOSE_TIMEOUT = 30
_POLL_TIMEOUT = 60
_CLOCK_READINGS = 200


class AgentClient:
    """Starts an agent on a host, sends it commands, and puts its notifications in `inbox`.

    This object also stands for the host itself in the rest of the controller.
    """

    def __init__(
        self,
        mesh: Any,
        name: str,
        interface: Interface,
        environment: dict[str, str],
        on_worker: bool,
    ) -> None:
        """`mesh` is Monarch's host mesh of that one host."""
        self.name = name
        self.address = interface.address
        # A worker's host has an inbox of its own until it has passed the check.
        self.inbox = Inbox()
        self._procs = mesh.spawn_procs(name="agent")
        self._agent = self._procs.spawn(
            "agent", Agent, environment, os.getcwd(), interface.name, on_worker
        )
        self._relaying = asyncio.create_task(self._relay())

    def send(self, command: Command) -> None:
        """Sends a command without waiting. It is dropped if the agent is lost."""
        if not self._relaying.done():
            with suppress(Exception):  # A lost agent is reported by `_relay`.
                self._agent.submit.broadcast(command)

    def post(self, message: InboxMessage) -> None:
        """Puts a message about this host in the inbox."""
        self.inbox.put_nowait(Delivery(message, self))

    async def reserve_port(self) -> int:
        """Returns a port on this host that stays free for the lighthouse, across its restarts."""
        return int(await self._agent.reserve_port.call_one(self.address))

    async def close(self) -> None:
        """Kills what still runs there. A lost agent's children are ended by their fork server."""
        if not (self._relaying.done() or self._relaying.cancelling()):
            with suppress(Exception):
                await asyncio.wait_for(self._agent.close.call_one(), _CLOSE_TIMEOUT)
                await asyncio.wait_for(self._relaying, _CLOSE_TIMEOUT)
                await asyncio.wait_for(self._procs.stop(), _CLOSE_TIMEOUT)

    def abandon(self) -> None:
        """Stops listening, and stops nothing there. On an unreachable host, `close` would hang."""
        self._relaying.cancel()

    async def _poll(self) -> NotificationBatch:
        call = asyncio.ensure_future(self._agent.poll.call_one())
        try:
            # In short waits, so that a pause of this process is not held against the agent.
            for _ in range(_POLL_TIMEOUT):
                if (await asyncio.wait([call], timeout=1))[0]:
                    return call.result()
            raise TimeoutError(f"no answer for {_POLL_TIMEOUT} s")
        finally:
            call.cancel()

    async def _relay(self) -> None:
        # How far this clock seems ahead of the agent's. The least is from the quickest answer.
        offsets: deque[float] = deque(maxlen=_CLOCK_READINGS)
        try:
            while True:
                batch = await self._poll()
                offsets.append(time.monotonic() - batch.clock)
                offset = min(offsets)
                for each in batch.notifications:
                    if isinstance(each.message, AgentClosed):
                        return
                    delivery = Delivery(each.message, self, each.name, each.rank, each.at + offset)
                    self.inbox.put_nowait(delivery)
        except Exception as error:
            self.post(AgentLost(f"the agent was lost: {error!s:.200}"))


def use_tls(own: Identity, interface: Interface) -> None:
    """Has Monarch talk to other hosts over mutual TLS. Call it before anything else in Monarch."""
    configure_from_environment(own.monarch_environment())
    monarch.actor.enable_transport(f"tls://{interface.address}:0")


async def attach(address: str) -> Any:
    """Returns the host mesh of the Monarch host that a worker has started at `address`."""
    mesh = monarch.actor.attach_to_workers(workers=[address], ca="trust_all_connections")
    await mesh.initialized
    return mesh


@asynccontextmanager
async def this_machine(
    interface: Interface, environment: dict[str, str]
) -> AsyncIterator[AgentClient]:
    """Starts an agent on the controller's own host, and kills its processes after the block."""
    # By default a failed actor ends this process. Each host's own calls report it instead.
    monarch.actor.unhandled_fault_hook = lambda failure: None
    mesh = await this_host_quietly()
    host = AgentClient(mesh, "localhost", interface, environment, on_worker=False)
    try:
        yield host
    finally:
        await host.close()

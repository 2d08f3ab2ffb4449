"""The controller's handle on one host's agent."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.config import reload_config_from_env

from titan_elastic.agent.actor import Agent
from titan_elastic.ipc.channel import Message
from titan_elastic.ipc.network import Interface
from titan_elastic.ipc.tls import Identity

_CLOSE_TIMEOUT = 30
_SILENT_SECONDS = 60
_CLOCK_READINGS = 200


class AgentClient:
    """Its agent's events arrive in `inbox`, each with this object under "host".

    Where an event has "at", that is when it happened, by this process's `time.monotonic`.
    """

    def __init__(
        self, mesh: Any, name: str, interface: Interface, environment: dict[str, str], remote: bool
    ) -> None:
        self.name = name
        self.address = interface.address
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._procs = mesh.spawn_procs(name="agent")
        self._agent = self._procs.spawn(
            "agent", Agent, environment, os.getcwd(), interface.name, remote
        )
        self._relaying = asyncio.create_task(self._relay())

    def do(self, command: str, **arguments: Any) -> None:
        if not self._relaying.done():
            with suppress(Exception):  # A lost agent is reported by `_relay`.
                self._agent.command.broadcast(command, arguments)

    def tell(self, name: str, type: str, **fields: Any) -> None:
        self.do("tell", name=name, message={"type": type, **fields})

    def post(self, type: str, **fields: Any) -> None:
        self.inbox.put_nowait({"type": type, "name": None, "host": self, **fields})

    async def reserve_port(self) -> int:
        return int(await self._agent.reserve_port.call_one(self.address))

    async def close(self) -> None:
        """Kills what still runs there. A lost agent's children are wound up by their nursery."""
        if not (self._relaying.done() or self._relaying.cancelling()):
            with suppress(Exception):
                await asyncio.wait_for(self._agent.close.call_one(), _CLOSE_TIMEOUT)
                await asyncio.wait_for(self._relaying, _CLOSE_TIMEOUT)
                await asyncio.wait_for(self._procs.stop(), _CLOSE_TIMEOUT)

    def abandon(self) -> None:
        """Stops nothing there. On a host that cannot be reached, that would hang."""
        self._relaying.cancel()

    async def _next_events(self) -> list[Message]:
        call = asyncio.ensure_future(self._agent.events.call_one())
        try:
            # In short waits, so that a pause of this process is not held against the agent.
            for _ in range(_SILENT_SECONDS):
                if (await asyncio.wait([call], timeout=1))[0]:
                    return list(call.result())
            raise TimeoutError(f"no answer for {_SILENT_SECONDS} s")
        finally:
            call.cancel()

    async def _relay(self) -> None:
        # How far this clock seems ahead of the agent's. The least is from the quickest answer.
        leads: deque[float] = deque(maxlen=_CLOCK_READINGS)
        try:
            while True:
                for event in await self._next_events():
                    if event["type"] == "closed":
                        return
                    if event["type"] == "clock":
                        leads.append(time.monotonic() - event["at"])
                        continue
                    if "at" in event:
                        event["at"] += min(leads)
                    self.inbox.put_nowait({**event, "host": self})
        except Exception as error:
            self.post("agent_lost", reason=f"the agent was lost: {error!s:.200}")


def use_tls(own: Identity, interface: Interface) -> None:
    """Call before anything else in Monarch."""
    os.environ.update(own.monarch_environment())
    reload_config_from_env()
    monarch.actor.enable_transport(f"tls://{interface.address}:0")


async def attach(address: str) -> Any:
    mesh = monarch.actor.attach_to_workers(workers=[address], ca="trust_all_connections")
    await mesh.initialized
    return mesh


async def _local_mesh() -> Any:
    """Monarch announces its own log file on stderr, and has no setting to stop that."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        mesh = monarch.actor.this_host()
        await mesh.initialized
        return mesh
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@asynccontextmanager
async def this_machine(
    interface: Interface, environment: dict[str, str]
) -> AsyncIterator[AgentClient]:
    """No process of it outlives the block."""
    # By default a failed actor ends this process. Each host's own calls report it instead.
    monarch.actor.unhandled_fault_hook = lambda failure: None
    host = AgentClient(await _local_mesh(), "localhost", interface, environment, remote=False)
    try:
        yield host
    finally:
        await host.close()

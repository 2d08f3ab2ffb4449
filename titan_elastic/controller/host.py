"""The controller's handle on one host's agent."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import monarch.actor

from titan_elastic.controller.agent import Agent
from titan_elastic.link import Message

_CLOSE_TIMEOUT = 30


class Host:
    address = "127.0.0.1"

    def __init__(self, agent: Any) -> None:
        self._agent = agent

    def do(self, command: str, **arguments: Any) -> None:
        self._agent.command.broadcast(command, arguments)

    def tell(self, name: str, type: str, **fields: Any) -> None:
        self.do("tell", name=name, message={"type": type, **fields})

    async def reserve_port(self) -> int:
        return int(await self._agent.reserve_port.call_one(self.address))


def _trainer_environment() -> dict[str, str]:
    """The user's own, with every socket on loopback and the lighthouse's log kept short."""
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "RUST_LOG": "warn"}
    return defaults | dict(os.environ)


async def _local_host_mesh() -> Any:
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
async def this_machine(inbox: asyncio.Queue[Message]) -> AsyncIterator[Host]:
    """Starts an agent, whose events arrive in `inbox`. No process of it outlives the block."""
    loop = asyncio.get_running_loop()

    def lost(failure: object) -> None:
        event = {"type": "agent_lost", "name": None, "reason": f"the agent was lost: {failure}"}
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(inbox.put_nowait, event)

    async def relay() -> None:
        try:
            while True:
                for event in await agent.events.call_one():
                    if event["type"] == "closed":
                        return
                    inbox.put_nowait(event)
        except Exception as error:
            lost(error)

    monarch.actor.unhandled_fault_hook = lost
    environment = _trainer_environment()
    procs = (await _local_host_mesh()).spawn_procs(name="agent")
    agent = procs.spawn("agent", Agent, environment, os.getcwd())
    relaying = asyncio.create_task(relay())
    try:
        yield Host(agent)
    finally:
        with suppress(Exception):  # A lost agent's children are wound up by their nursery.
            await asyncio.wait_for(agent.close.call_one(), _CLOSE_TIMEOUT)
            await asyncio.wait_for(relaying, _CLOSE_TIMEOUT)
            await asyncio.wait_for(procs.stop(), _CLOSE_TIMEOUT)

"""The controller's handle on a host, and the one inbox through which it hears of everything.

With one inbox it needs no locks. Most messages come from agents, by way of Monarch. The classes
here are those that the controller posts itself.
"""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import monarch.actor

from titan_elastic.agent.actor import Agent
from titan_elastic.compat.monarch import configure_from_environment, prepare_host, this_host_quietly
from titan_elastic.ipc.agent_messages import (
    AgentClosed,
    AgentLost,
    Attach,
    CloseAgent,
    Command,
    FromAgent,
    NotificationBatch,
    UseCode,
)
from titan_elastic.ipc.codec import Message
from titan_elastic.ipc.journal import HostState, Retirement
from titan_elastic.ipc.network import Interface
from titan_elastic.ipc.tls import Certificate
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.job import running_time
from titan_elastic.job.code.snapshot import Snapshot
from titan_elastic.job.spec import JobSpec

_CLOSE_TIMEOUT = 30
_POLL_TIMEOUT = 60
# The first answer waits for imports, which take minutes from a cold network disk.
_FIRST_POLL_TIMEOUT = 900
_SPAWN_TIMEOUT, _SPAWN_TRIES = 35, 10
_CLOCK_READINGS = 200


class TimerFired(Message, frozen=True):
    """The time given to `Host.call_later` is up."""

    # The function to call now.
    call: Callable[[], None]


class SignalReceived(Message, frozen=True):
    """The controller has received SIGINT, SIGTERM or SIGUSR1."""

    # The signal's number.
    number: int
    # Whether the controller is only to leave, and the job to go on.
    leaves_job: bool = False


class CannotContinue(Message, frozen=True):
    """The job must fail: its launcher is broken, or another job has its run folder."""

    # Why, as a sentence for the user.
    reason: str


class HostReady(Message, frozen=True):
    """A worker's host has passed the check, and can be given a replica."""

    # What the check found there.
    job: JobSpec


class HostUnfit(Message, frozen=True):
    """A worker's host has been quarantined before it could join."""

    # The host's name.
    name: str
    # Why, as text for the user.
    reason: str


class Evicted(Message, frozen=True):
    """The scheduler wants a host back, or has more to say on that."""

    notice: Retirement


class LeaseBroken(Message, frozen=True):
    """The lease on a host that had joined is broken."""

    # How that was noticed, as text for the user.
    cause: str
    # The seconds since the host was last heard from, if it fell silent, and otherwise zero.
    age: float


InboxMessage = (
    FromAgent
    | Evicted
    | TimerFired
    | SignalReceived
    | CannotContinue
    | HostReady
    | HostUnfit
    | LeaseBroken
)


@dataclass(frozen=True)
class Delivery:
    """A message in the inbox, with where it comes from."""

    message: InboxMessage
    # The host that it is from or about. If it concerns none, this is the controller's own.
    host: "Host"
    # The incarnation id or the service that it is from, if any.
    name: str | None = None
    # The rank that sent it, if any.
    rank: int | None = None
    # When it happened, by the controller's `time.monotonic`. None means now.
    at: float | None = None
    # As in the agent's `Notification`.
    number: int = 0


Inbox = asyncio.Queue[Delivery]


class AgentHandle(Protocol):
    """A way to reach an agent."""

    def submit(self, command: Command) -> None: ...

    async def poll(self) -> NotificationBatch: ...


class MonarchAgent:
    """Starts the agent's actor on a host, and is the `AgentHandle` for it."""

    def __init__(self, procs: Any, attach: Attach, agent_socket: str = "") -> None:
        """`procs` is what `spawn_process` has returned."""
        self.procs = procs
        self._actor = self.procs.spawn("agent", Agent, attach, agent_socket)

    def submit(self, command: Command) -> None:
        self._actor.submit.broadcast(command)

    async def poll(self) -> NotificationBatch:
        batch: NotificationBatch = await self._actor.poll.call_one()
        return batch


class Host:
    """Sends commands to a host's agent, and puts its notifications in `inbox`.

    A controller that adopts a job has one for each host before it has reached any.
    """

    def __init__(self, state: HostState) -> None:
        # It is in the job's state from when the host joins until it is lost or released.
        self.state = state
        self.id, self.name, self.address = state.id, state.name, state.address
        # A worker's host has an inbox of its own until it has passed the check, or is adopted.
        self.inbox = Inbox()
        # It is set once the agent has answered, or is lost.
        self.has_answered = asyncio.Event()
        # On the controller's own host: the code of the launch, which all other hosts get.
        self.code = Snapshot()
        self._agent: AgentHandle | None = None
        self._relaying: asyncio.Task[None] | None = None
        self._unsent: list[Command] = []

    def connect(self, agent: AgentHandle) -> None:
        """Begins to listen to the agent, and sends it the commands that were waiting."""
        self._agent, self._relaying = agent, asyncio.create_task(self._relay(agent))
        while self._unsent:
            self.send(self._unsent.pop(0))

    def send(self, command: Command) -> None:
        """Sends a command without waiting. It is dropped if the agent is lost."""
        if not (self._agent and self._relaying):
            self._unsent.append(command)
        elif not self._relaying.done():
            with suppress(Exception):  # A lost agent is reported by `_relay`.
                self._agent.submit(command)

    def use_code(self, code: Snapshot) -> None:
        """Has the host's later processes run this code."""
        if code != self.code:
            self.code = code
            self.send(UseCode(code))

    def post(self, message: InboxMessage) -> None:
        """Puts a message about this host in the inbox."""
        self.inbox.put_nowait(Delivery(message, self))

    def call_later(self, seconds: float, call: Callable[[], None]) -> None:
        """Has the supervisor's loop call a function after that time."""
        asyncio.get_running_loop().call_later(seconds, self.post, TimerFired(call))

    def warn(self, text: str) -> None:
        """Has a warning logged and shown."""
        self.post(Warned(text))

    async def close(self) -> None:
        """Kills what still runs there. A lost agent's children are ended by their fork server."""
        if self._relaying and not (self._relaying.done() or self._relaying.cancelling()):
            with suppress(Exception):
                self.send(CloseAgent())
                await asyncio.wait_for(self._relaying, 2 * _CLOSE_TIMEOUT)
                if isinstance(self._agent, MonarchAgent):
                    await asyncio.wait_for(self._agent.procs.stop(), _CLOSE_TIMEOUT)

    def abandon(self) -> None:
        """Stops listening, and stops nothing there. On an unreachable host, `close` would hang."""
        if self._relaying:
            self._relaying.cancel()

    async def _relay(self, agent: AgentHandle) -> None:
        # How far this clock seems ahead of the agent's. The least is from the quickest answer.
        offsets: deque[float] = deque(maxlen=_CLOCK_READINGS)
        try:
            while True:
                timeout = _POLL_TIMEOUT if offsets else _FIRST_POLL_TIMEOUT
                batch = await running_time.wait_for(agent.poll(), timeout)
                offsets.append(time.monotonic() - batch.clock)
                offset = min(offsets)
                for each in batch.notifications:
                    if isinstance(each.message, AgentClosed):
                        return
                    delivery = Delivery(
                        each.message, self, each.name, each.rank, each.at + offset, each.number
                    )
                    self.inbox.put_nowait(delivery)
                self.has_answered.set()
        except Exception as error:
            self.post(AgentLost(f"the agent was lost: {error!s:.200}"))
            self.has_answered.set()


def use_tls(own: Certificate, interface: Interface) -> None:
    """Has Monarch talk to other hosts over mutual TLS. Call it before anything else in Monarch."""
    configure_from_environment(own.monarch_environment())
    monarch.actor.enable_transport(f"tls://{interface.address}:0")


def prepare_monarch() -> None:
    """Call it before the first host is started or attached."""
    prepare_host()
    # By default a failed actor ends this process. Each host's own calls report it instead.
    monarch.actor.unhandled_fault_hook = lambda failure: None


async def attach(address: str) -> Any:
    """Returns the host mesh of the Monarch host that a worker has started at `address`."""
    mesh = monarch.actor.attach_to_workers(workers=[address], ca="trust_all_connections")
    await mesh.initialized
    return mesh


async def spawn_process(mesh: Any) -> Any:
    """Returns a new process of Monarch on that host. Raises ConnectionError.

    Whatever its timeouts are, Monarch never reports one that has taken over 30 s to start, as on a
    cold network disk. The next finds the files cached. The late ones idle until the host ends.
    """
    for _ in range(_SPAWN_TRIES):
        procs = mesh.spawn_procs(name="agent")
        with suppress(TimeoutError):
            await running_time.wait_for(procs.initialized, _SPAWN_TIMEOUT)
            return procs
    raise ConnectionError("Python keeps taking over 30 s to import Monarch. Use a faster disk")


@asynccontextmanager
async def this_machine(
    interface: Interface, environment: dict[str, str], code: Snapshot
) -> AsyncIterator[Host]:
    """Starts an agent on the controller's own host, and kills its processes after the block."""
    prepare_monarch()
    procs = await spawn_process(await this_host_quietly())
    host = Host(HostState("localhost", interface.address))
    host.code = code
    host.connect(MonarchAgent(procs, Attach(environment, os.getcwd(), interface, code=code)))
    try:
        yield host
    finally:
        await host.close()

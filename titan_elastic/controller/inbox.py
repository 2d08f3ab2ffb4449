"""The one queue through which the controller hears of everything, so that it needs no locks.

Most messages in it come from agents. The classes here are those that the controller posts itself.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from titan_elastic.ipc.agent_messages import FromAgent
from titan_elastic.ipc.codec import Message
from titan_elastic.ipc.worker_messages import Preempted
from titan_elastic.job.spec import JobSpec

if TYPE_CHECKING:
    from titan_elastic.controller.agent_client import AgentClient

# Takes seconds and a function, and has the supervisor's loop call the function after that time.
CallLater = Callable[[float, Callable[[], None]], None]


class TimerFired(Message, frozen=True):
    """The time given to a `CallLater` is up."""

    # The function to call now.
    call: Callable[[], None]


class SignalReceived(Message, frozen=True):
    """The controller has received SIGINT or SIGTERM."""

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


class HostLost(Message, frozen=True):
    """The lease on a host that had joined is broken."""

    # How that was noticed, as text for the user.
    cause: str
    # The seconds since the host was last heard from, if it fell silent, and otherwise zero.
    age: float


InboxMessage = (
    FromAgent
    | Preempted
    | TimerFired
    | SignalReceived
    | CannotContinue
    | HostReady
    | HostUnfit
    | HostLost
)


@dataclass(frozen=True)
class Delivery:
    """A message in the inbox, with where it comes from."""

    message: InboxMessage
    # The host that it is from or about. If it concerns none, this is the controller's own.
    host: "AgentClient"
    # The incarnation id or the service that it is from, if any.
    name: str | None = None
    # The rank that sent it, if any.
    rank: int | None = None
    # When it happened, by the controller's `time.monotonic`. None means now.
    at: float | None = None
    # As in the agent's `Notification`.
    number: int = 0


Inbox = asyncio.Queue[Delivery]

"""One start of a replica: its processes, on one host or several, until they have all exited."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.placement import DeviceRange
from titan_elastic.ipc.agent_messages import ExitCause, FailureKind, Forward, Kill, SendSignal
from titan_elastic.ipc.child_messages import ToChild


class Stage(Enum):
    """How far an incarnation has got. It only moves forward."""

    # It imports, builds its model and warms up.
    STARTING = auto()
    # It is warm, and waits for the lighthouse to withdraw its replica's death notice.
    READY = auto()
    # It may take part in the quorum.
    ADMITTED = auto()
    # It has left or failed, but some of its processes may still run.
    OUT = auto()


@dataclass(eq=False)
class Incarnation:
    """What the controller knows of one start of a replica."""

    replica: int
    id: str
    # Where its ranks run, in their order.
    device_ranges: list[DeviceRange]
    stage: Stage = Stage.STARTING
    has_committed: bool = False
    # Whether it has been asked to leave.
    is_leaving: bool = False
    # Whether it has left the quorum in good order.
    has_ended: bool = False
    # Whether a drill has injected a fault into it, so that its host is not to blame for a failure.
    has_injected_fault: bool = False
    is_reported_slow: bool = False
    started_at: float = field(default_factory=time.monotonic)
    # The step of the state that it holds, or zero; the one before that; and when it got there.
    step: int = 0
    previous_step: int = 0
    stepped_at: float = 0.0
    pids: dict[AgentClient, tuple[int, ...]] = field(default_factory=dict)
    # The hosts whose ranks have exited, in the order that it was heard. None is a clean exit.
    exits: dict[AgentClient, ExitCause | None] = field(default_factory=dict)
    # If it has failed an audit, the host of the rank at fault, and the failure to log.
    conviction: tuple[AgentClient, ExitCause] | None = None

    @property
    def hosts(self) -> list[AgentClient]:
        return [devices.host for devices in self.device_ranges]

    def holds(self, step: int, previous_step: int) -> None:
        """Notes which state it has in memory now."""
        self.step, self.previous_step, self.stepped_at = step, previous_step, time.monotonic()

    def send(self, message: ToChild) -> None:
        """Sends a message to all its ranks."""
        for host in self.hosts:
            host.send(Forward(self.id, message))

    def signal(self, number: int) -> None:
        """Sends a signal to all its ranks."""
        for host in self.hosts:
            host.send(SendSignal(self.id, number))

    def kill(self) -> None:
        """Kills all its ranks. Unlike a signal, this is not reported as a failure."""
        for host in self.hosts:
            host.send(Kill(self.id))

    def root_cause(self) -> tuple[AgentClient, ExitCause] | None:
        """Returns the first failure and its host. A communicator error counts only if it is all."""
        if self.conviction:
            return self.conviction
        failures = [(host, cause) for host, cause in self.exits.items() if cause]
        return min(failures, key=lambda f: f[1].kind is FailureKind.COMMUNICATOR, default=None)

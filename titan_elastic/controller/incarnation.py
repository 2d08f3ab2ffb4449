"""One life of a replica: its processes, on one host or several."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.placement import DeviceRange
from titan_elastic.ipc.channel import Message


class Stage(Enum):
    STARTING = auto()
    READY = auto()  # Warm, and waiting for its place to be cleared at the lighthouse.
    ADMITTED = auto()
    OUT = auto()


@dataclass(eq=False)
class Incarnation:
    replica: int
    token: str
    berths: list[DeviceRange]
    stage: Stage = Stage.STARTING
    has_committed: bool = False
    leaving: bool = False
    ended: bool = False
    drilled: bool = False
    reported_slow: bool = False
    started_at: float = field(default_factory=time.monotonic)
    # The step of the state that it holds, or zero; the one before that; and when it got there.
    step: int = 0
    previous_step: int = 0
    stepped_at: float = 0.0
    pids: dict[AgentClient, list[int]] = field(default_factory=dict)
    # Why the ranks on each host exited, in the order that it was heard. None is a clean exit.
    causes: dict[AgentClient, Message | None] = field(default_factory=dict)

    @property
    def hosts(self) -> list[AgentClient]:
        return [berth.host for berth in self.berths]

    def holds(self, step: int, previous_step: int) -> None:
        self.step, self.previous_step, self.stepped_at = step, previous_step, time.monotonic()

    def tell(self, type: str, **fields: Any) -> None:
        for host in self.hosts:
            host.tell(self.token, type, **fields)

    def signal(self, number: int) -> None:
        for host in self.hosts:
            host.do("signal", name=self.token, number=number)

    def kill(self) -> None:
        """Unlike a signal, this is not reported as the cause of the exit."""
        for host in self.hosts:
            host.do("kill", name=self.token)

    def root_cause(self) -> tuple[AgentClient, Message] | None:
        """The first cause that is not a mere echo of another."""
        causes = [(host, cause) for host, cause in self.causes.items() if cause]
        return min(causes, key=lambda item: item[1]["kind"] == "communicator", default=None)

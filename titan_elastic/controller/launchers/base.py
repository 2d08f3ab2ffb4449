"""The interface through which the controller gets hosts from a cluster."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.ipc.journal import Retirement

DEFAULT_PORT = 29610


@dataclass(frozen=True)
class WorkerAddress:
    """Where a worker listens."""

    name: str
    """The host's name, by which users drain it and it is quarantined."""
    address: str
    """The IP address or DNS name to connect to."""
    port: int
    """The port on which the worker grants leases."""
    key: str = ""
    """The launcher's own handle on the worker, such as a job id or a pod."""


@dataclass(frozen=True)
class Request:
    """The settings of a job that launchers read."""

    run_dir: Path
    """The run folder."""
    description: str
    """`job.description`, which names the SLURM jobs."""
    count: int
    """The number of hosts for all replicas, plus the spare hosts."""
    hosts: list[str]
    """The key of this name in `[fault_tolerance]`, as are the other fields without a text."""
    controller_address: str
    """The IP address that the workers must have a route to."""
    slurm_options: list[str]
    kubernetes_selector: str
    memory: dict[str, str] = field(default_factory=dict)
    """If the job is adopted, the `Launcher.memory` of the controller before."""
    worker_command: list[str] = field(default_factory=list)
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    """The user's environment, without Monarch's variables."""
    spare_hosts: int = 0


class LauncherError(Exception):
    """The cluster did not answer, or refused. The controller warns once and tries again."""


class Launcher(ABC):
    """Gets hosts that run a worker from one kind of cluster.

    Its constructor takes a `Request`, and raises `ConfigError` if that can never work. The methods
    may block and may raise `LauncherError`. The controller calls them one at a time, on a thread.
    The exceptions are `add` and `resize`, which must not block.
    """

    gives_hosts_back = False
    """Whether a host that a smaller job no longer needs should be discarded, to free it."""
    knows_deadlines = False
    """Whether a notice follows soon after `warned`."""
    replaces_warned_hosts = False
    """Whether another host can come while one that was told to exit is still there."""

    # `poll` replaces these.
    notices: Mapping[str, Retirement] = {}
    """By `WorkerAddress.key`, the hosts that the scheduler wants back."""
    problems: Sequence[str] = ()
    """What keeps hosts from coming, as text for the user."""
    ends_at: float | None = None
    """When the scheduler ends the whole job, in Unix seconds."""
    is_preempted = False
    """Whether that is because another job is to have its hosts."""

    @abstractmethod
    def poll(self) -> list[WorkerAddress]:
        """Asks for hosts where some are missing, and returns the workers that should be up.

        Called twice a second. The controller tries to connect to each until it answers.
        """

    @abstractmethod
    def resize(self, count: int, held: int) -> str:
        """Takes a new `Request.count`, and returns what the operator should know or do, if any.

        `held` is the number of hosts that the job has.
        """

    def add(self, hosts: Sequence[str]) -> list[tuple[str, bool]]:
        """Takes the operator's `--host`s, or none of them. Returns each name, and if it is new."""
        raise ConfigError("--host: this controller cannot choose its hosts")

    def warned(self, address: WorkerAddress) -> None:  # noqa: B027
        """Hears that a worker has been told to exit."""

    def failed(self, address: WorkerAddress) -> None:  # noqa: B027
        """Hears that a worker was lost before its host could join. `discard` follows."""

    def discard(self, address: WorkerAddress, avoid: bool) -> None:  # noqa: B027
        """Gives up a worker that is lost or done with, so that a later `poll` finds another.

        With `avoid`, the machine is quarantined or drained and is not wanted again.
        """

    def memory(self) -> dict[str, str]:
        """Returns what a later controller's launcher needs, to adopt these workers."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Gives back all that `poll` asked for."""

    def finish(self, requeue: bool, cancel: bool) -> None:  # noqa: B027
        """Has the scheduler's job that holds the controller run again, or else ends it.

        Without `cancel` it is ended only if its script is known to be lost.
        """

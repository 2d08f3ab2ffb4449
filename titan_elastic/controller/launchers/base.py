"""What the controller needs from a cluster."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

DEFAULT_PORT = 29610


@dataclass(frozen=True)
class WorkerAddress:
    """Where a worker listens."""

    # The machine's name, by which users drain it and it is quarantined.
    name: str
    address: str
    port: int
    # The launcher's own handle on the worker, such as a job id or a pod.
    key: str = ""


@dataclass(frozen=True)
class Request:
    """The parts of the job that launchers read. The last four are its TOML keys."""

    run_dir: Path
    description: str
    # Hosts for all replicas, and the spares.
    count: int
    hosts: list[str]
    interface: str
    slurm_options: list[str]
    kubernetes_selector: str


class LauncherError(Exception):
    """The cluster did not answer or said no. The controller says so once and tries again."""


class Launcher(Protocol):
    """Made from a `Request`, raising `ConfigError` if it can never work.

    Calls may block. They come one at a time, on a thread.
    """

    def poll(self) -> list[WorkerAddress]:
        """Asks for hosts where some are missing, and returns the workers that should be up.

        Called twice a second. The controller knocks at each door until it opens.
        """

    def discard(self, door: WorkerAddress, avoid: bool) -> None:
        """Gives up a worker that is lost or done with, so that a later `poll` finds another.

        With `avoid`, the machine is quarantined or drained and is not wanted again.
        """

    def close(self) -> None:
        """Gives back all that `poll` asked for."""

"""Hosts that are listed in the TOML, on each of which the user keeps a worker running."""

from urllib.parse import urlsplit

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import DEFAULT_PORT, Request, WorkerAddress


class Listed:
    """The `Launcher` for `fault_tolerance.hosts`. It starts and stops nothing."""

    def __init__(self, request: Request) -> None:
        self._workers = [_worker_address(host) for host in request.hosts]
        if len({(worker.address, worker.port) for worker in self._workers}) < len(self._workers):
            raise ConfigError("fault_tolerance.hosts names a host twice")

    def poll(self) -> list[WorkerAddress]:
        return self._workers

    def discard(self, address: WorkerAddress, avoid: bool) -> None:
        """Does nothing: there are no other hosts, and the next poll finds one that comes back."""

    def close(self) -> None:
        """Does nothing: the workers stay for the next job."""


def _worker_address(host: str) -> WorkerAddress:
    try:
        url = urlsplit(f"//{host.strip()}")
        if url.hostname and url.netloc == host.strip() and " " not in url.netloc:
            return WorkerAddress(url.netloc, url.hostname, url.port or DEFAULT_PORT)
    except ValueError:
        pass
    raise ConfigError(f"fault_tolerance.hosts: write {host!r} as HOST or HOST:PORT")

"""Hosts that are listed in the TOML, on each of which the user keeps a worker running."""

from urllib.parse import urlsplit

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import DEFAULT_PORT, Request, WorkerAddress


class Listed:
    def __init__(self, request: Request) -> None:
        self._doors = [_door(host) for host in request.hosts]
        if len({(door.address, door.port) for door in self._doors}) < len(self._doors):
            raise ConfigError("fault_tolerance.hosts names a host twice")

    def poll(self) -> list[WorkerAddress]:
        return self._doors

    def discard(self, door: WorkerAddress, avoid: bool) -> None:
        """There are no others to be had. A host that comes back is found by the next poll."""

    def close(self) -> None:
        """Workers stay for the next job."""


def _door(host: str) -> WorkerAddress:
    try:
        url = urlsplit(f"//{host.strip()}")
        if url.hostname and url.netloc == host.strip() and " " not in url.netloc:
            return WorkerAddress(url.netloc, url.hostname, url.port or DEFAULT_PORT)
    except ValueError:
        pass
    raise ConfigError(f"fault_tolerance.hosts: write {host!r} as HOST or HOST:PORT")

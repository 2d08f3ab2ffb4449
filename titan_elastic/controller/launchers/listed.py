"""Hosts that are listed in the TOML, on each of which the user keeps a worker running."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import DEFAULT_PORT, Launcher, Request, WorkerAddress


class Listed(Launcher):
    """The `Launcher` for `fault_tolerance.hosts`. It starts and stops nothing."""

    def __init__(self, request: Request) -> None:
        self._workers = [_worker_address(host) for host in request.hosts]
        if len({(worker.address, worker.port) for worker in self._workers}) < len(self._workers):
            raise ConfigError("fault_tolerance.hosts names a host twice")
        # The hosts that the operator has listed since the launch.
        self.added: list[str] = []
        self.add(list(request.memory))

    def add(self, hosts: Sequence[str]) -> list[tuple[str, bool]]:
        known = {(worker.address, worker.port): worker for worker in self._workers}
        results = []
        for worker in [_worker_address(host, key="--host") for host in hosts]:
            listed = known.setdefault((worker.address, worker.port), worker)
            results.append((listed.name, listed is worker))
        self.added += [name for name, is_new in results if is_new]
        self._workers = list(known.values())  # A new list, since the last poll's may be in use.
        return results

    def resize(self, count: int, held: int) -> str:
        if count > held:
            return "to add a host, start a worker on it and repeat this command with --host ADDRESS"
        if count < held:
            return "free hosts stay as spares. To take one out, use titan-elastic drain"
        return ""

    def poll(self) -> list[WorkerAddress]:
        return self._workers

    def memory(self) -> dict[str, str]:
        return dict.fromkeys(self.added, "")


def _worker_address(host: str, key: str = "fault_tolerance.hosts") -> WorkerAddress:
    try:
        url = urlsplit(f"//{host.strip()}")
        if url.hostname and url.netloc == host.strip() and " " not in url.netloc:
            return WorkerAddress(url.netloc, url.hostname, url.port or DEFAULT_PORT)
    except ValueError:
        pass
    raise ConfigError(f"{key}: write {host!r} as HOST or HOST:PORT")

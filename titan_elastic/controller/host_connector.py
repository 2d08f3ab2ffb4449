"""Connects to the workers that a launcher finds, checks their hosts, and notices a lost one."""

import asyncio
import contextlib
import math
import socket
import ssl
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from titan_elastic.config import ConfigError
from titan_elastic.controller.agent_client import AgentClient, attach
from titan_elastic.controller.inbox import CannotContinue, HostLost, HostReady, HostUnfit
from titan_elastic.controller.launchers.base import Launcher, LauncherError, WorkerAddress
from titan_elastic.controller.launchers.listed import Listed
from titan_elastic.controller.preflight import CheckInterrupted, check_job
from titan_elastic.ipc.child_messages import CheckJob
from titan_elastic.ipc.lease import Lease, LeaseTimeout
from titan_elastic.ipc.tls import Identity
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.ipc.worker_messages import (
    UNVERSIONED_RELEASE,
    Busy,
    Claim,
    ClaimAnswer,
    Greeting,
    HostLent,
    Preempted,
    Unfit,
    describe_version_mismatch,
)
from titan_elastic.job.spec import ClusterSpec, LaunchSpec
from titan_elastic.version import __version__

_POLL_INTERVAL = 0.5
_CONNECT_TIMEOUT = 3.0
# After this long with no answer from a worker, the user is warned, and then it is given up.
_UNREACHABLE_WARN_SECONDS = 15.0
_UNREACHABLE_GIVE_UP_SECONDS = 60.0
_REPEAT_WARNING_SECONDS = 900.0
_CHECK_TIMEOUT = 900.0


class _UnfitError(Exception):
    """The host cannot run this job."""


@dataclass
class _Worker:
    """One attempt to use a worker, from connecting to it until its lease ends."""

    address: WorkerAddress
    host: AgentClient | None = None
    # Whether the supervisor has been given the host.
    has_joined: bool = False
    # Is set when the controller is done with the host, to whether to avoid it from now on.
    released: asyncio.Future[bool] = field(default_factory=asyncio.Future)


class HostConnector:
    """Keeps a lease on each worker that the launcher lists, from tasks of its own.

    It posts `HostReady`, `HostUnfit`, `HostLost`, `Preempted`, `Warned` and `CannotContinue`.
    """

    def __init__(
        self,
        launcher: Launcher,
        local: AgentClient,
        own: Identity,
        environment: dict[str, str],
        launch: LaunchSpec,
        cluster: ClusterSpec,
    ) -> None:
        """`local` is the controller's own host, whose inbox all hosts that join will share."""
        # The names of the hosts that this launch will not use again.
        self.quarantined: set[str] = set()
        # How many hosts the operator has listed since the launch.
        self.added_hosts = 0
        self.gives_hosts_back = launcher.gives_hosts_back
        self._launcher = launcher
        self._local = local
        self._context = own.context(ssl.Purpose.SERVER_AUTH)
        self._environment = environment
        self._launch = launch
        self._claim = Claim(launch.launch_id, cluster.interface, cluster.host_timeout, __version__)
        self._workers: dict[WorkerAddress, tuple[_Worker, asyncio.Task[None]]] = {}
        self._unreachable_since: dict[WorkerAddress, float] = {}
        # The `Greeting.instance` of each worker that was released to be avoided.
        self._retired_instances: set[str] = set()
        # The workers on quarantined hosts that the launcher has been told to discard.
        self._discarded: set[WorkerAddress] = set()
        self._warned_at: dict[str, float] = {}
        self._launcher_thread = ThreadPoolExecutor(1)
        self._polling = asyncio.create_task(self._poll())

    def add_hosts(self, hosts: Sequence[str]) -> list[str]:
        """Lists more hosts, and returns a line on each. Raises ConfigError for a malformed one."""
        assert isinstance(self._launcher, Listed)
        lines = []
        for name, is_new in self._launcher.add(hosts):
            self.added_hosts += is_new
            if name in self.quarantined:
                lines.append(f"{name} is quarantined, and this launch will not use it")
            elif is_new:
                lines.append(f"{name} joins once its worker answers")
            else:
                lines.append(f"{name} is listed already")
        return lines

    def resize(self, count: int, held: int) -> str:
        """See `Launcher.resize`."""
        return self._launcher.resize(count, held)

    def release(self, host: AgentClient, avoid: bool) -> None:
        """Ends the lease on a host. With `avoid`, the launcher is told not to offer it again."""
        for worker, _ in self._workers.values():
            if worker.host is host and not worker.released.done():
                worker.released.set_result(avoid)

    async def close(self) -> None:
        """Ends all leases, and has the launcher give back all hosts."""
        self._polling.cancel()
        tasks = []
        for worker, task in self._workers.values():
            tasks.append(task)
            if worker.host and worker.has_joined:
                self.release(worker.host, avoid=False)
            else:
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._call_launcher(self._launcher.close)

    def _warn(self, text: str) -> None:
        if time.monotonic() - self._warned_at.get(text, -math.inf) > _REPEAT_WARNING_SECONDS:
            self._warned_at[text] = time.monotonic()
            self._local.post(Warned(text))

    async def _call_launcher(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method that may block. If it raises, this posts why and returns None."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._launcher_thread, method, *arguments)
        except LauncherError as error:
            self._warn(str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else repr(error)
            self._local.post(CannotContinue(reason))
        return None

    async def _poll(self) -> None:
        while True:
            for address in await self._call_launcher(self._launcher.poll) or []:
                if address in self._workers or address in self._discarded:
                    continue
                if address.name in self.quarantined:  # The launcher may not have heard.
                    self._discarded.add(address)
                    await self._call_launcher(self._launcher.discard, address, True)
                else:
                    worker = _Worker(address)
                    self._workers[address] = worker, asyncio.create_task(self._attempt(worker))
            await asyncio.sleep(_POLL_INTERVAL)

    async def _attempt(self, worker: _Worker) -> None:
        """Uses a worker for as long as that works. A later poll may try it again."""
        try:
            if connected := await self._connect(worker.address):
                lease, greeting = connected
                with contextlib.closing(lease):
                    avoid = await self._hold_lease(worker, lease, greeting)
                if avoid is not None and not self._polling.cancelled():
                    await self._call_launcher(self._launcher.discard, worker.address, avoid)
        finally:
            del self._workers[worker.address]

    async def _connect(self, address: WorkerAddress) -> tuple[Lease, Greeting] | None:
        """Returns a connection and the worker's greeting, or None if it cannot be used now."""
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                # The certificate names an IP address, and the user may have listed a host name.
                found = await asyncio.get_running_loop().getaddrinfo(
                    address.address, None, family=socket.AF_INET
                )
                ip = str(found[0][4][0])
                lease = Lease(*await asyncio.open_connection(ip, address.port, ssl=self._context))
                greeting: Greeting = await lease.receive(Greeting)
        except OSError as error:
            await self._note_unreachable(address, error)
            return None
        self._unreachable_since.pop(address, None)
        if greeting.instance in self._retired_instances:  # Drained, and not restarted since.
            lease.close()
            await asyncio.sleep(_CONNECT_TIMEOUT)
            return None
        return lease, greeting

    async def _note_unreachable(self, address: WorkerAddress, error: OSError) -> None:
        seconds = time.monotonic() - self._unreachable_since.setdefault(address, time.monotonic())
        if isinstance(error, ssl.SSLError):
            self._warn(f"{address.name} has other credentials than this controller: {error}")
        elif seconds > _UNREACHABLE_WARN_SECONDS:
            self._warn(f"no worker answers at {address.address}:{address.port} ({address.name})")
        if seconds > _UNREACHABLE_GIVE_UP_SECONDS:
            del self._unreachable_since[address]
            await self._call_launcher(self._launcher.discard, address, False)

    async def _hold_lease(self, worker: _Worker, lease: Lease, greeting: Greeting) -> bool | None:
        """Claims a host, and keeps it until it is released or lost.

        Returns the `avoid` with which to discard the worker, or None if it should not be discarded.
        """
        name = worker.address.name
        try:
            match answer := await self._claim_host(lease, greeting):
                case Busy(reason):
                    self._warn(f"{name}: {reason}")
                    return None
                case Unfit(reason):
                    raise _UnfitError(reason)
                case Preempted():
                    return False
                case HostLent():
                    await _first_to_end(self._use_host(worker, answer), self._watch(worker, lease))
        except (_UnfitError, ConfigError, CheckInterrupted) as error:
            self.quarantined.add(name)
            self._local.post(HostUnfit(name, str(error).strip()))
            return True
        except Exception as error:  # Monarch's errors have no common class.
            if not worker.released.done():
                self._report_loss(worker, error)
        finally:
            if worker.host:
                worker.host.abandon()
        avoid = worker.released.done() and worker.released.result()
        if avoid:
            self._retired_instances.add(greeting.instance)
        return avoid

    async def _claim_host(self, lease: Lease, greeting: Greeting) -> ClaimAnswer:
        """Returns the worker's answer to a claim, or `Unfit` if it is of another version."""
        # A worker of another version logs why it refuses the claim. One that predates versions
        # would accept it, and then fail to load the agent.
        if greeting.version != UNVERSIONED_RELEASE:
            lease.send(self._claim)
        if greeting.version != __version__:
            return Unfit(describe_version_mismatch(worker=greeting.version, controller=__version__))
        return await lease.receive(ClaimAnswer, self._claim.timeout)

    def _report_loss(self, worker: _Worker, error: Exception) -> None:
        if worker.host and worker.has_joined:
            age = self._claim.timeout if isinstance(error, LeaseTimeout) else 0.0
            worker.host.post(HostLost(str(error) or repr(error), age))
        else:
            self._warn(f"{worker.address.name} was lost while it was being set up: {error}")

    async def _watch(self, worker: _Worker, lease: Lease) -> None:
        """Passes on a preemption, and raises OSError when the lease breaks."""
        while True:
            preempted: Preempted = await lease.receive(Preempted, self._claim.timeout)
            if not (worker.host and worker.has_joined):
                raise ConnectionError("it was preempted")
            worker.host.post(preempted)

    async def _use_host(self, worker: _Worker, lent: HostLent) -> None:
        """Starts an agent, checks the job there, and leaves the host to the supervisor."""
        mesh = await attach(lent.monarch)
        worker.host = host = AgentClient(
            mesh, worker.address.name, lent.interface, self._environment, on_worker=True
        )
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT):
                job = await check_job(host, CheckJob(self._launch, on_worker=True))
        except TimeoutError:
            raise _UnfitError(f"it did not read the job within {_CHECK_TIMEOUT:g} s") from None
        if job.problems:
            raise _UnfitError(job.problems[0])
        host.inbox, worker.has_joined = self._local.inbox, True
        host.post(HostReady(job))
        await asyncio.shield(worker.released)
        await host.close()


async def _first_to_end(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Runs coroutines until one returns or raises, and then cancels the others."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()

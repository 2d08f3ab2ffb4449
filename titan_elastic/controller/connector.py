"""Connects to the workers that a launcher finds, checks their hosts, and notices a lost one."""

import asyncio
import contextlib
import heapq
import math
import os
import ssl
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from titan_elastic.config import ConfigError
from titan_elastic.controller.host import (
    CannotContinue,
    Delivery,
    Evicted,
    Host,
    HostReady,
    HostUnfit,
    Inbox,
    LeaseBroken,
    MonarchAgent,
    attach,
    spawn_process,
)
from titan_elastic.controller.launchers.base import Launcher, LauncherError, Request, WorkerAddress
from titan_elastic.controller.launchers.choose import open_launcher
from titan_elastic.controller.launchers.inherited import Inherited
from titan_elastic.controller.launchers.listed import Listed
from titan_elastic.controller.preflight import CheckInterrupted, check_job
from titan_elastic.controller.succession import HeldEpoch
from titan_elastic.ipc.agent_messages import Attach, JoinLaunch
from titan_elastic.ipc.child_messages import CheckJob
from titan_elastic.ipc.journal import HostState, JobState, Retirement
from titan_elastic.ipc.lease import CONNECT_TIMEOUT, Lease, LeaseTimeout, greet
from titan_elastic.ipc.tls import Certificate
from titan_elastic.ipc.trainer_messages import Committed, Metrics, Warned
from titan_elastic.ipc.worker_messages import (
    Claim,
    ClaimAnswer,
    Greeting,
    HostLent,
    Preempted,
    Readiness,
    Unavailable,
    Unfit,
    describe_version_mismatch,
)
from titan_elastic.job import epochs, running_time
from titan_elastic.job.code.snapshot import Snapshot
from titan_elastic.job.spec import LaunchSpec
from titan_elastic.version import __version__

_POLL_INTERVAL = 0.5
# After this long with no answer from a worker, the user is warned, and then it is given up.
_UNREACHABLE_WARN_SECONDS = 15.0
_UNREACHABLE_GIVE_UP_SECONDS = 60.0
_REPEAT_WARNING_SECONDS = 900.0
_CHECK_TIMEOUT = 900
# For this long the scheduler's deadline is awaited, before the worker's own guess counts.
_DEADLINE_SECONDS = 5.0
# A host that has been silent for this long may be on the other side of a partition.
_SILENT_SECONDS = 1.0
# One try to reach an adopted host may fail only because this controller is busy with hundreds.
_FEWEST_TRIES = 3
# After this many seconds, an adopted host is given up even if its replica trains.
_LONGEST_WAIT = 60.0

# A term and a step.
_Position = tuple[int, int]


def make_launcher(
    state: JobState, is_interim: bool, environment: dict[str, str], address: str
) -> Launcher:
    """Returns the job's launcher. It may block, and raises ConfigError if none can work."""
    job, cluster = state.job, state.job.cluster
    request = Request(
        Path(job.run_dir),
        job.title,
        state.roster.wanted * cluster.hosts_per_replica + job.spare_hosts,
        cluster.hosts,
        address,
        cluster.slurm_options,
        cluster.kubernetes_selector,
        state.launcher_memory,
        cluster.worker_command,
        environment,
        job.spare_hosts,
    )
    if not is_interim or cluster.launcher == "hosts":
        return open_launcher(cluster.launcher, request)
    if cluster.launcher == "slurm" and "SLURM_JOB_ID" in environment:
        with contextlib.suppress(ConfigError):  # A worker's container may lack SLURM's commands.
            return open_launcher(cluster.launcher, request)
    return Inherited(state)


class _UnfitError(Exception):
    """The host cannot run this job."""


@dataclass
class _Attempt:
    """One attempt to use a worker, from connecting to it until its lease ends."""

    address: WorkerAddress
    host: Host | None = None
    lease: Lease | None = None
    # Whether the supervisor has been given the host.
    has_joined: bool = False
    # The last notice that the supervisor was given, and the last readiness that the worker was.
    notice: Retirement | None = None
    is_ready: bool | None = None
    # Is set when the controller is done with the host, to whether to avoid it from now on.
    released: asyncio.Future[bool] = field(default_factory=asyncio.Future)


class Connector:
    """Keeps a lease on each worker that the launcher lists, from tasks of its own.

    It posts `HostReady`, `HostUnfit`, `LeaseBroken`, `Evicted`, `Warned` and `CannotContinue`.
    """

    def __init__(
        self,
        launcher: Launcher,
        local: Host,
        own: Certificate,
        environment: dict[str, str],
        launch: LaunchSpec,
        state: JobState,
        held: HeldEpoch,
    ) -> None:
        """`local` is the controller's own host, whose inbox all hosts that join will share."""
        cluster = state.job.cluster
        state.launcher_memory = launcher.memory()
        self._state = state
        self.launcher = launcher
        self._local = local
        self._context = own.context(ssl.Purpose.SERVER_AUTH)
        self._environment = environment
        self._launch = launch
        self._cluster = cluster
        self._held = held
        self._claim = Claim(
            launch.launch_id,
            cluster.interface,
            cluster.host_timeout,
            __version__,
            held.epoch.number,
            folder=launch.journal_dir,
        )
        self._workers: dict[WorkerAddress, tuple[_Attempt, asyncio.Task[None]]] = {}
        self._unreachable_since: dict[WorkerAddress, float] = {}
        self.awaited = AwaitedHosts()
        # The tasks that try to reach those.
        self._adopting: list[asyncio.Task[None]] = []
        # The workers on quarantined hosts that the launcher has been told to discard.
        self._discarded: set[WorkerAddress] = set()
        self._warned_at: dict[str, float] = {}
        self._launcher_thread = ThreadPoolExecutor(1)
        self._polling = asyncio.create_task(self._poll())

    @property
    def code(self) -> Snapshot:
        """The code that every host gets."""
        return self._local.code

    @property
    def added_hosts(self) -> int:
        """How many hosts the operator has listed since the launch."""
        return len(self.launcher.added) if isinstance(self.launcher, Listed) else 0

    def add_hosts(self, hosts: Sequence[str]) -> list[str]:
        """Takes the operator's hosts, and returns a line on each. Raises ConfigError."""
        lines = []
        for name, is_new in self.launcher.add(hosts):
            if name in self._state.quarantined:
                lines.append(f"{name} is quarantined, and this launch will not use it")
            elif is_new:
                lines.append(f"{name} joins once its worker answers")
            else:
                lines.append(f"{name} is listed already")
        self._state.launcher_memory = self.launcher.memory()
        return lines

    def tell_readiness(self, ready: Collection[str]) -> None:
        """Tells each worker whether its host's id is among these, if that has changed."""
        for worker, _ in self._workers.values():
            is_ready = bool(worker.host and worker.host.id in ready)
            if worker.lease and worker.has_joined and is_ready != worker.is_ready:
                worker.is_ready = is_ready
                worker.lease.send(Readiness(is_ready))

    def release(self, host: Host, avoid: bool) -> None:
        """Ends the lease on a host. With `avoid`, the launcher is told not to offer it again."""
        for worker, _ in self._workers.values():
            if worker.host is host and not worker.released.done():
                worker.released.set_result(avoid)

    def adopt(self) -> list[Host]:
        """Returns the hosts that an earlier controller has left, and begins to reach them."""
        hosts = list(map(Host, self._state.hosts.values()))
        for host in hosts:
            self.awaited.add(WorkerAddress(*host.state.worker), host)
        self._adopting = [asyncio.create_task(self._reach(each)) for each in self.awaited]
        self._adopting.append(asyncio.create_task(self.awaited.hear_backlog(self._local.inbox)))
        return hosts

    def give_up_awaited(self, training: Collection[Host]) -> None:
        """Reports the adopted hosts as lost that have been out of reach for too long."""
        timeout = self._claim.timeout
        if self.is_in_minority():  # The others get the time to replace it.
            timeout += epochs.longest_succession_seconds(timeout)
        self.awaited.lose_overdue(timeout, training)

    def is_in_minority(self) -> bool:
        """Returns whether most of the job's hosts are silent, as if this one were cut off."""
        leases = [each.lease for each, _ in self._workers.values() if each.has_joined]
        silent = [time.monotonic() - each.heard_at > _SILENT_SECONDS for each in leases if each]
        silent += map(self.awaited.is_failing, self.awaited)
        return 2 * sum(silent) > len(silent)

    def abandon(self) -> None:
        """Ends all leases, and leaves the hosts and their processes to the next controller."""
        for task in self._polling, *self._adopting, *(task for _, task in self._workers.values()):
            task.cancel()

    async def close(self) -> None:
        """Ends all leases, and has the launcher give back all hosts."""
        for task in self._polling, *self._adopting:
            task.cancel()
        tasks = []
        for worker, task in self._workers.values():
            tasks.append(task)
            if worker.host and worker.has_joined:
                self.release(worker.host, avoid=False)
            else:
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._call_launcher(self.launcher.close)

    async def finish(self, requeue: bool, cancel: bool) -> None:
        """See `Launcher.finish`. Raises LauncherError."""
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._launcher_thread, self.launcher.finish, requeue, cancel)

    def _warn(self, text: str) -> None:
        if time.monotonic() - self._warned_at.get(text, -math.inf) > _REPEAT_WARNING_SECONDS:
            self._warned_at[text] = time.monotonic()
            self._local.post(Warned(text))

    async def _call_launcher(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method that may block. If it raises, this posts why and returns None."""

        def call() -> Any:
            # A replaced controller must not cancel the workers that its successor uses.
            if not self._held.is_confirmed():
                return None
            try:
                return method(*arguments)
            finally:
                self._state.launcher_memory = self.launcher.memory()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._launcher_thread, call)
        except LauncherError as error:
            self._warn(str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else repr(error)
            self._local.post(CannotContinue(reason))
        return None

    async def _poll(self) -> None:
        while True:
            listed = await self._call_launcher(self.launcher.poll)
            self._pass_on_news()
            for address in set(self.awaited).difference(self.awaited if listed is None else listed):
                if self.awaited.is_failing(address):
                    self.awaited.lose(address, "its worker has ended")
            for address in listed or []:
                if (
                    address in self._workers
                    or address in self._discarded
                    or address in self.awaited
                ):
                    continue
                if address.name in self._state.quarantined:  # The launcher may not have heard.
                    self._discarded.add(address)
                    await self._call_launcher(self.launcher.discard, address, True)
                else:
                    worker = _Attempt(address)
                    self._workers[address] = worker, asyncio.create_task(self._attempt(worker))
            await asyncio.sleep(_POLL_INTERVAL)

    def _pass_on_news(self) -> None:
        for text in self.launcher.problems:
            self._warn(text)
        for address, (worker, _) in self._workers.items():
            notice = self.launcher.notices.get(address.key)
            if notice and notice != worker.notice and worker.host and worker.has_joined:
                worker.notice = notice
                worker.host.post(Evicted(notice))

    async def _reach(self, address: WorkerAddress) -> None:
        """Tries an adopted host until it answers or is given up. It needs no launcher."""
        while address in self.awaited:
            worker, started = _Attempt(address), time.monotonic()
            self._workers[address] = worker, asyncio.create_task(self._attempt(worker))
            await asyncio.wait([self._workers[address][1]])
            self.awaited.note_failed_try(address, started)
            await asyncio.sleep(_POLL_INTERVAL)
        if address in self._unreachable_since:  # It is lost, so another is asked for.
            await self._call_launcher(self.launcher.discard, address, False)

    async def _attempt(self, worker: _Attempt) -> None:
        """Uses a worker for as long as that works. A later poll may try it again."""
        try:
            if connected := await self._connect(worker.address):
                lease, greeting = connected
                worker.lease = lease
                with contextlib.closing(lease):
                    avoid = await self._hold_lease(worker, lease, greeting)
                if avoid is not None and not self._polling.cancelled():
                    await self._call_launcher(self.launcher.discard, worker.address, avoid)
        finally:
            del self._workers[worker.address]

    async def _connect(self, address: WorkerAddress) -> tuple[Lease, Greeting] | None:
        """Returns a connection and the worker's greeting, or None if it cannot be used now."""
        started = time.monotonic()
        try:
            lease, greeting = await greet(address.address, address.port, self._context)
        except OSError as error:
            self._unreachable_since.setdefault(address, started)
            await self._note_unreachable(address, error)
            return None
        self._unreachable_since.pop(address, None)
        if greeting.instance in self._state.retired_instances:  # Drained, and not restarted since.
            lease.close()
            await asyncio.sleep(CONNECT_TIMEOUT)
            return None
        return lease, greeting

    async def _note_unreachable(self, address: WorkerAddress, error: OSError) -> None:
        seconds = time.monotonic() - self._unreachable_since[address]
        if isinstance(error, ssl.SSLError):
            self._warn(f"{address.name} has other credentials than this controller: {error}")
        elif seconds > _UNREACHABLE_WARN_SECONDS:
            self._warn(f"no worker answers at {address.address}:{address.port} ({address.name})")
        if seconds > _UNREACHABLE_GIVE_UP_SECONDS:
            self._unreachable_since[address] = time.monotonic()
            await self._call_launcher(self.launcher.failed, address)
            await self._call_launcher(self.launcher.discard, address, False)

    async def _hold_lease(self, worker: _Attempt, lease: Lease, greeting: Greeting) -> bool | None:
        """Claims a host, and keeps it until it is released or lost.

        Returns the `avoid` with which to discard the worker, or None if it should not be discarded.
        """
        name, adopted = worker.address.name, self.awaited.host_at(worker.address)
        is_as_left = adopted and (greeting.instance, greeting.launch_id) == (
            adopted.state.instance,
            self._claim.launch_id,
        )
        if adopted and not is_as_left:
            self.awaited.lose(worker.address, "the job's processes there have ended")
            return None
        try:
            match answer := await self._claim_host(lease, greeting, adopts=bool(adopted)):
                case Unavailable(reason):
                    self._warn(f"{name}: {reason}")
                    return None
                case Unfit(reason):
                    raise _UnfitError(reason)
                case Preempted():
                    return False
                case HostLent():
                    if adopted:
                        if not self.awaited.note_reached(worker.address):
                            return None
                        worker.host, worker.has_joined = adopted, True
                    using = self._use_host(worker, answer, greeting)
                    await _first_to_end(using, self._watch(worker, lease))
        except (_UnfitError, ConfigError, CheckInterrupted) as error:
            self.awaited.lose(worker.address, str(error).strip())
            self._state.quarantined.add(name)
            self._local.post(HostUnfit(name, str(error).strip()))
            return True
        except Exception as error:  # Monarch's errors have no common class.
            if not worker.released.done():
                await self._report_loss(worker, lease, error)
        finally:
            if worker.host:
                worker.host.abandon()
                worker.host.has_answered.set()
        if worker.address in self.awaited:  # It may still be training, so it is tried again.
            return None
        avoid = worker.released.done() and worker.released.result()
        if avoid:
            self._state.retired_instances.add(greeting.instance)
        return avoid

    async def _claim_host(self, lease: Lease, greeting: Greeting, adopts: bool) -> ClaimAnswer:
        """Returns the worker's answer to a claim, or `Unfit` if it is of another version."""
        # A worker of another version gets it too, and logs why it refuses.
        lease.send(replace(self._claim, adopts=adopts))
        if greeting.version != __version__:
            return Unfit(describe_version_mismatch(worker=greeting.version, controller=__version__))
        return await lease.receive(ClaimAnswer, self._claim.timeout)

    async def _report_loss(self, worker: _Attempt, lease: Lease, error: Exception) -> None:
        if worker.host and worker.has_joined:
            worker.host.abandon()
            # After a pause of this host, a lease ends with a reset and not with a timeout.
            silence = time.monotonic() - lease.heard_at
            age = silence if silence > _SILENT_SECONDS or isinstance(error, LeaseTimeout) else 0.0
            # If this host is the one that is cut off, the others get the time to replace it.
            longest = age + epochs.longest_succession_seconds(self._claim.timeout)
            while 0 < age < longest and self.is_in_minority():
                await asyncio.sleep(epochs.INTERVAL)
                age += epochs.INTERVAL
            self._held.is_over(look_now=True)  # Its worker may have dropped it for a successor.
            worker.host.post(LeaseBroken(str(error) or repr(error), age))
        else:
            self._warn(f"{worker.address.name} was lost while it was being set up: {error}")
            await self._call_launcher(self.launcher.failed, worker.address)

    async def _watch(self, worker: _Attempt, lease: Lease) -> None:
        """Passes on a preemption, and raises OSError when the lease breaks."""
        while True:
            preempted: Preempted = await lease.receive(Preempted, self._claim.timeout)
            if not (worker.host and worker.has_joined):
                raise ConnectionError("it was preempted")
            notice = Retirement("preempted", False, may_stay=self.launcher.replaces_warned_hosts)
            worker.host.post(Evicted(notice))
            guess = replace(notice, deadline=time.time() + preempted.seconds, is_guess=True)
            delay = _DEADLINE_SECONDS if self.launcher.knows_deadlines else 0.0
            asyncio.get_running_loop().call_later(delay, worker.host.post, Evicted(guess))
            # Not awaited, since the lease must be watched while the scheduler is slow.
            self._launcher_thread.submit(self.launcher.warned, worker.address)

    async def _use_host(self, worker: _Attempt, lent: HostLent, greeting: Greeting) -> None:
        """Reaches the host's agent, and leaves the host to the supervisor until it is released."""
        procs, adopted = await spawn_process(await attach(lent.monarch)), worker.host
        address = worker.address
        host = adopted or Host(
            HostState(address.name, lent.interface.address, greeting.instance, astuple(address))
        )
        resume_after = adopted.state.handled if adopted else None
        first = Attach(
            self._environment,
            os.getcwd(),
            lent.interface,
            self._held.epoch,
            resume_after,
            code=self.code,
        )
        worker.host = host
        host.connect(MonarchAgent(procs, first, lent.agent_socket))
        if not adopted:
            await self._check_and_join(worker, host)
        await asyncio.shield(worker.released)
        await host.close()

    async def _check_and_join(self, worker: _Attempt, host: Host) -> None:
        try:
            checking = check_job(host, CheckJob(self._launch, on_worker=True), self._warn)
            job = await running_time.wait_for(checking, _CHECK_TIMEOUT)
        except TimeoutError:
            raise _UnfitError(f"it did not read the job within {_CHECK_TIMEOUT:g} s") from None
        if job.problems:
            raise _UnfitError(job.problems[0])
        host.inbox, worker.has_joined = self._local.inbox, True
        host.send(JoinLaunch(self._launch, self._cluster, host.name, host.state.instance))
        host.post(HostReady(job))


async def _first_to_end(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Runs coroutines until one returns or raises, and then cancels the others."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()


@dataclass
class _Awaited:
    host: Host
    failed_tries: int = 0
    # When the first of those began, by `time.monotonic`.
    failing_since: float = 0.0


class AwaitedHosts:
    """The hosts of an adopted job that the new controller has yet to reach.

    Such a host may be training, so it is given up later than one whose lease has broken.
    """

    def __init__(self) -> None:
        self._by_address: dict[WorkerAddress, _Awaited] = {}

    def __iter__(self) -> Iterator[WorkerAddress]:
        return iter(list(self._by_address))

    def __contains__(self, address: WorkerAddress) -> bool:
        return address in self._by_address

    def add(self, address: WorkerAddress, host: Host) -> None:
        self._by_address[address] = _Awaited(host)

    def host_at(self, address: WorkerAddress) -> Host | None:
        return self._by_address[address].host if address in self else None

    def includes(self, host: Host) -> bool:
        return any(each.host is host for each in self._by_address.values())

    def is_failing(self, address: WorkerAddress) -> bool:
        return address in self and self._by_address[address].failed_tries > 0

    def note_failed_try(self, address: WorkerAddress, started: float) -> None:
        if awaited := self._by_address.get(address):
            awaited.failed_tries += 1
            awaited.failing_since = awaited.failing_since or started

    def note_reached(self, address: WorkerAddress) -> bool:
        """Returns False if the host has been given up meanwhile."""
        return self._by_address.pop(address, None) is not None

    def lose(self, address: WorkerAddress, cause: str) -> None:
        if awaited := self._by_address.pop(address, None):
            awaited.host.post(LeaseBroken(cause, age=0.0))
            awaited.host.has_answered.set()

    def lose_overdue(self, timeout: float, training: Collection[Host]) -> None:
        """Gives up those that have failed for so long. The `training` hosts get more time."""
        for address, each in list(self._by_address.items()):
            limit = max(timeout, _LONGEST_WAIT) if each.host in training else timeout
            if each.failed_tries >= _FEWEST_TRIES and time.monotonic() > each.failing_since + limit:
                self.lose(address, "it did not answer the new controller")

    async def hear_backlog(self, inbox: Inbox) -> None:
        """Lets the hosts be heard in that inbox, once each has answered or has failed to."""
        awaited = list(self._by_address.values())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                while not all(a.host.has_answered.is_set() or a.failed_tries for a in awaited):
                    await asyncio.sleep(0.02)
        hand_over([each.host for each in awaited], inbox)


def hand_over(hosts: Sequence[Host], inbox: Inbox) -> None:
    """Empties the hosts' own inboxes into the shared one, which they use from now on.

    Only the first report of a step is logged, and none after a later step's. So the host of a
    replica that was out for some steps must not be heard to its end before the others.
    """
    backlogs = []
    for host in hosts:
        deliveries = [host.inbox.get_nowait() for _ in range(host.inbox.qsize())]
        backlogs.append(_with_positions(deliveries))
        host.inbox = inbox
    for _, delivery in heapq.merge(*backlogs, key=itemgetter(0)):
        inbox.put_nowait(delivery)


def _with_positions(deliveries: Sequence[Delivery]) -> Iterator[tuple[_Position, Delivery]]:
    """Gives each the position of the commit before it. Metrics come just ahead of their commit."""
    messages = (each.message for each in deliveries)
    commits = iter([(each.term, each.step) for each in messages if isinstance(each, Committed)])
    last, upcoming = (0, 0), next(commits, (0, 0))
    for delivery in deliveries:
        if isinstance(delivery.message, Committed):
            last, upcoming = upcoming, next(commits, upcoming)
        yield upcoming if isinstance(delivery.message, Metrics) else last, delivery

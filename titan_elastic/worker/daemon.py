"""`titan-elastic worker`: lends this host to one controller at a time."""

import asyncio
import contextlib
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec.structs import replace

from titan_elastic.compat.before_monarch import claim_log_folder
from titan_elastic.compat.linux import adopt_orphans
from titan_elastic.config import ConfigError
from titan_elastic.ipc.codec import encode
from titan_elastic.ipc.doctor_messages import Diagnose
from titan_elastic.ipc.lease import Lease, LeaseTimeout
from titan_elastic.ipc.network import Interface, address_towards, find_interface, reserve_port
from titan_elastic.ipc.tls import identity
from titan_elastic.ipc.worker_messages import (
    Announcement,
    Claim,
    Greeting,
    HostLent,
    LeaseBegan,
    LeaseEnded,
    Preempted,
    Readiness,
    Unavailable,
    Unfit,
    describe_version_mismatch,
)
from titan_elastic.job import presence, run_folder
from titan_elastic.job.process_log import print_line
from titan_elastic.version import __version__
from titan_elastic.worker.diagnosis import serve_doctor

_MONARCH_HOST = "titan_elastic.worker.monarch_host"
_RESIDENT = "titan_elastic.agent.resident"
# A socket's whole path may have only 107 bytes.
_LONGEST_FOLDER = 70
_CLAIM_TIMEOUT = 10.0
_FOLDER_TIMEOUT = 60.0
# With --once, the worker exits if no job has claimed it after this long.
_UNCLAIMED_SECONDS = 120.0
# A worker that no job has wanted for this long is ready, or a rollout with no job would never end.
_READY_WHEN_IDLE_SECONDS = 30.0
# A little more than a fork server gives its trainers to save.
_LEFTOVER_GRACE = 630.0
# How long an agent that was given up gets to exit, before a claim is told to try again.
_AGENT_EXIT_SECONDS = 2.0
_POLL_INTERVAL = 0.05


@dataclass
class WorkerOptions:
    """The flags of `titan-elastic worker`."""

    interface: str
    port: int
    name: str
    announce: Path | None
    once: bool
    controller: str = ""
    grace: float = 30.0
    ready_file: Path | None = None


def serve(options: WorkerOptions) -> int:
    """Runs the worker until it is signalled or, with `once`, has served a job.

    Returns the signal's number, or zero.
    """
    adopt_orphans()
    claim_log_folder()
    choice = options.interface
    if options.controller and not choice:
        try:
            choice = address_towards(options.controller)
        except OSError as error:
            raise ConfigError(f"no route to {options.controller}: {error.strerror}") from None
    interface = find_interface(choice)
    worker = _Worker(options, interface)
    with identity(interface.address) as own:
        asyncio.run(worker.serve(own.context(ssl.Purpose.CLIENT_AUTH)))
    return worker.signal_number


class _ResidentAgent:
    """Starts `agent/resident.py` for one launch. It exits by itself, or after `close`."""

    def __init__(self, launch_id: str) -> None:
        self.launch_id = launch_id
        # Only this user can enter the folder, and whoever reaches the socket can run code here.
        is_too_long = len(tempfile.gettempdir().encode()) > _LONGEST_FOLDER
        self._folder = tempfile.TemporaryDirectory(
            prefix="titan-elastic-", dir="/tmp" if is_too_long else None
        )
        self.socket_path = str(Path(self._folder.name, "agent"))
        with socket.create_server(self.socket_path, family=socket.AF_UNIX) as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-m", _RESIDENT, str(listener.fileno())],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker alone.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def tell(self, message: LeaseBegan | LeaseEnded) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(encode(message))

    def close(self) -> None:
        """Has the agent exit, and so its trainers save and exit."""
        assert self._process.stdin
        self._process.stdin.close()
        self._folder.cleanup()


class _Worker:
    def __init__(self, options: WorkerOptions, interface: Interface) -> None:
        self._options = options
        self._interface = interface
        self._greeting = Greeting(options.name, uuid.uuid4().hex, __version__)
        # The lease of the controller that has the host now.
        self._lease: Lease | None = None
        # The task that serves that lease, and the newest epoch that has claimed the agent.
        self._serving: asyncio.Task[None] | None = None
        self._epoch = 0
        self._agent: _ResidentAgent | None = None
        self._last_launch_id: str | None = None
        # The first signal that has told it to exit, and when it expects to be killed.
        self.signal_number, self._killed_at = 0, 0.0
        self._has_doctor = False
        self._is_ready: bool | None = None
        self._done = asyncio.Event()

    async def serve(self, context: ssl.SSLContext) -> None:
        options, address, loop = self._options, self._interface.address, asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
            loop.add_signal_handler(number, self._preempt, number)
        self._show_readiness(False)
        try:
            server = await asyncio.start_server(self._accept, address, options.port, ssl=context)
        except OSError as error:
            raise ConfigError(f"cannot listen: {error.strerror}. Pick another --port") from None
        port = server.sockets[0].getsockname()[1]
        print_line(f"worker {options.name} listens on {address}:{port}")
        if options.announce:
            draft = options.announce.with_name(f".{options.announce.name}.draft")
            draft.write_bytes(encode(Announcement(options.name, address, port)))
            draft.rename(options.announce)
        busy_at = time.monotonic()
        try:
            while not self._done.is_set():
                await asyncio.sleep(5 * _POLL_INTERVAL)
                if self._lease or self._running_launch() or self._has_doctor:
                    busy_at = time.monotonic()
                elif options.once and (
                    self._last_launch_id or time.monotonic() > busy_at + _UNCLAIMED_SECONDS
                ):
                    self._done.set()
                elif time.monotonic() > busy_at + _READY_WHEN_IDLE_SECONDS:
                    self._show_readiness(True)
                if self.signal_number and not self._lease:
                    self._done.set()
        finally:
            server.close()
            if self._agent:
                self._agent.close()
        await _wait_for_descendants(kill=False)

    def _show_readiness(self, is_ready: bool) -> None:
        if (path := self._options.ready_file) and is_ready != self._is_ready:
            try:
                path.touch() if is_ready else path.unlink(missing_ok=True)
            except OSError as error:
                print_line(f"cannot change {path}: {error.strerror}")
        self._is_ready = is_ready

    def _preempt(self, number: int) -> None:
        if not self.signal_number:
            self.signal_number, self._killed_at = number, time.monotonic() + self._options.grace
        if self._lease:
            print_line("preempted: leaving at a step boundary")
            self._tell_of_preemption(self._lease)

    def _tell_of_preemption(self, lease: Lease) -> None:
        lease.send(Preempted(self._killed_at - time.monotonic()))

    def _running_launch(self) -> str:
        """Returns the id of the launch whose agent runs here, if any."""
        return self._agent.launch_id if self._agent and self._agent.is_alive else ""

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Greets a controller, and accepts or refuses its claim."""
        with contextlib.closing(Lease(reader, writer)) as lease:
            try:
                launch_id, is_lent = self._running_launch(), self._lease is not None
                lease.send(replace(self._greeting, launch_id=launch_id, is_lent=is_lent))
                claim: Claim | Diagnose = await lease.receive(Claim | Diagnose, _CLAIM_TIMEOUT)
            except OSError:
                return
            if claim.version != __version__:
                reason = describe_version_mismatch(worker=__version__, controller=claim.version)
                who = f"job {claim.launch_id}" if isinstance(claim, Claim) else "the doctor"
                print_line(f"refused {who}: {reason}")
                lease.send(Unfit(reason))
            elif isinstance(claim, Diagnose):
                await self._serve_doctor(lease, claim)
            elif refusal := await _why_folder_fails(lease, claim) or await self._make_way(claim):
                lease.send(Unavailable(refusal))
            else:
                await self._serve_claim(lease, claim)

    async def _serve_doctor(self, lease: Lease, task: Diagnose) -> None:
        if self._lease or self._running_launch() or self._has_doctor:
            return lease.send(Unavailable("it is serving a job"))
        self._has_doctor = True
        try:
            interface = find_interface(task.interface or self._interface.address)
            await serve_doctor(lease, replace(task, interface=interface.address))
        except ConfigError as error:
            lease.send(Unfit(str(error)))
        finally:
            self._has_doctor = False

    async def _make_way(self, claim: Claim) -> str:
        """Returns why the claim cannot be served now, or else nothing."""
        if self._agent and claim.launch_id == self._running_launch() and claim.epoch >= self._epoch:
            self._epoch = claim.epoch
            if claim.adopts:
                return ""
            if not self._lease:  # The agent exits if this controller has the right to ask that.
                self._agent.tell(LeaseBegan(claim))
                self._agent.tell(LeaseEnded())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AGENT_EXIT_SECONDS):
                while self._running_launch() and not self._lease:
                    await asyncio.sleep(_POLL_INTERVAL)
        is_ending = self.signal_number or self._done.is_set()
        if self._lease or self._running_launch() or self._has_doctor or is_ending:
            return "it is serving another job"
        return "the job's processes there have ended" if claim.adopts else ""

    async def _serve_claim(self, lease: Lease, claim: Claim) -> None:
        if self._serving:  # It is that of an earlier epoch.
            self._serving.cancel()
        self._lease, self._serving = lease, asyncio.current_task()
        keeping_alive = asyncio.create_task(lease.keep_alive(claim.timeout))
        try:
            if not claim.adopts:
                self._show_readiness(False)
                await self._clear_host(claim)
                self._agent, self._epoch = _ResidentAgent(claim.launch_id), claim.epoch
            elif self._agent:
                self._agent.tell(LeaseBegan(claim))
            await self._lend_host(lease, claim)
        except ConfigError as error:
            lease.send(Unfit(str(error)))
        except LeaseTimeout as error:
            print_line(f"cut off from the controller: {error}")
        except OSError:
            print_line("the controller has gone")
        except asyncio.CancelledError:
            print_line(f"the controller of epoch {claim.epoch} is replaced")
        finally:
            keeping_alive.cancel()
            if self._lease is lease:
                self._lease = self._serving = None
                if self._agent:
                    self._agent.tell(LeaseEnded())

    async def _clear_host(self, claim: Claim) -> None:
        """Waits for the trainers of the last lease, which may still be saving."""
        if self._agent:
            self._agent.close()
        # Those of another launch get as long as they need.
        timeout = _LEFTOVER_GRACE if claim.launch_id == self._last_launch_id else None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await _wait_for_descendants(kill=False)
        await _wait_for_descendants(kill=True)
        self._last_launch_id = claim.launch_id

    async def _lend_host(self, lease: Lease, claim: Claim) -> None:
        """Runs a Monarch host for the controller, and raises OSError when the lease ends."""
        interface = listening = self._interface
        if claim.interface not in ("", interface.name):
            interface = find_interface(claim.interface)
        # The controller has reached this address, and may have no route to the trainers' network.
        with identity(listening.address) as own, reserve_port(listening.address) as port_holder:
            address = f"tls://{listening.address}:{port_holder.getsockname()[1]}"
            with subprocess.Popen(
                [sys.executable, "-m", _MONARCH_HOST, address],
                env=os.environ | own.monarch_environment(),
                stdout=subprocess.PIPE,
                start_new_session=True,
            ) as host:
                try:
                    assert host.stdout and self._agent
                    if not await asyncio.to_thread(host.stdout.readline):
                        raise ConfigError("Monarch did not start; see the worker's output")
                    print_line(f"serving job {claim.launch_id} on {address}")
                    lease.send(HostLent(address, interface, self._agent.socket_path))
                    if self.signal_number:  # An earlier controller may not have acted on it.
                        self._tell_of_preemption(lease)
                    while True:
                        self._show_readiness((await lease.receive(Readiness)).is_ready)
                finally:
                    host.kill()


async def _why_folder_fails(lease: Lease, claim: Claim) -> str:
    """Returns why this host could not follow the job's controllers, or else nothing."""
    if claim.adopts or not claim.folder:
        return ""
    folder, keeping_alive = Path(claim.folder), asyncio.create_task(lease.keep_alive(claim.timeout))
    try:
        looking = asyncio.to_thread(presence.is_seen_at_once, folder)
        with contextlib.suppress(TimeoutError):
            if await asyncio.wait_for(looking, _FOLDER_TIMEOUT):
                return ""
        return run_folder.unseen(folder.parent)
    finally:
        keeping_alive.cancel()


def _running_descendants() -> list[psutil.Process]:
    """Returns the descendants that still run, and reaps the others."""
    return psutil.wait_procs(psutil.Process().children(recursive=True), timeout=0)[1]


async def _wait_for_descendants(kill: bool) -> None:
    while processes := _running_descendants():
        if kill:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        await asyncio.sleep(_POLL_INTERVAL)

"""`titan-elastic worker`: lends this host to one controller at a time."""

import asyncio
import contextlib
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from titan_elastic.compat.linux import adopt_orphans
from titan_elastic.config import ConfigError
from titan_elastic.ipc.codec import encode
from titan_elastic.ipc.lease import Lease, LeaseTimeout
from titan_elastic.ipc.network import Interface, find_interface
from titan_elastic.ipc.tls import identity
from titan_elastic.ipc.worker_messages import (
    Announcement,
    Busy,
    Claim,
    Greeting,
    HostLent,
    Preempted,
    Unfit,
    describe_version_mismatch,
)
from titan_elastic.version import __version__

_MONARCH_HOST = "titan_elastic.worker.monarch_host"
_CLAIM_TIMEOUT = 10.0
# With --once, the worker exits if no job has claimed it after this long.
_UNCLAIMED_SECONDS = 120.0
# A little more than a fork server gives its trainers to save.
_LEFTOVER_GRACE = 630.0


@dataclass
class Options:
    """The flags of `titan-elastic worker`."""

    interface: str
    port: int
    name: str
    announce: Path | None
    once: bool


def serve(options: Options) -> int:
    """Runs the worker until it is signalled or, with `once`, has served a job. Returns 0."""
    adopt_orphans()
    interface = find_interface(options.interface)
    with identity(interface.address) as own:
        asyncio.run(_Worker(options, interface).serve(own.context(ssl.Purpose.CLIENT_AUTH)))
    return 0


class _Worker:
    def __init__(self, options: Options, interface: Interface) -> None:
        self._options = options
        self._interface = interface
        self._greeting = Greeting(options.name, uuid.uuid4().hex, __version__)
        # The lease of the controller that has the host now.
        self._lease: Lease | None = None
        self._last_launch_id: str | None = None
        self._is_preempted = False
        self._done = asyncio.Event()

    async def serve(self, context: ssl.SSLContext) -> None:
        options, address, loop = self._options, self._interface.address, asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
            loop.add_signal_handler(number, self._preempt)
        try:
            server = await asyncio.start_server(self._accept, address, options.port, ssl=context)
        except OSError as error:
            raise ConfigError(f"cannot listen: {error.strerror}. Pick another --port") from None
        port = server.sockets[0].getsockname()[1]
        _log(f"worker {options.name} listens on {address}:{port}")
        if options.announce:
            draft = options.announce.with_name(f".{options.announce.name}.draft")
            draft.write_bytes(encode(Announcement(options.name, address, port)))
            draft.rename(options.announce)
        if options.once:
            loop.call_later(_UNCLAIMED_SECONDS, self._end_if_unclaimed)
        await self._done.wait()
        server.close()
        await _wait_for_descendants(kill=False)

    def _end_if_unclaimed(self) -> None:
        if self._last_launch_id is None:
            self._done.set()

    def _preempt(self) -> None:
        self._is_preempted = True
        if self._lease:
            _log("preempted: leaving at a step boundary")
            self._lease.send(Preempted())
        else:
            self._done.set()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Greets a controller, and accepts or refuses its claim."""
        with contextlib.closing(Lease(reader, writer)) as lease:
            try:
                lease.send(self._greeting)
                claim: Claim = await lease.receive(Claim, _CLAIM_TIMEOUT)
            except OSError:
                return
            if claim.version != __version__:
                reason = describe_version_mismatch(worker=__version__, controller=claim.version)
                _log(f"refused job {claim.launch_id}: {reason}")
                lease.send(Unfit(reason))
            elif self._lease or self._done.is_set():
                lease.send(Busy("it is serving another job"))
            else:
                await self._serve_claim(lease, claim)

    async def _serve_claim(self, lease: Lease, claim: Claim) -> None:
        self._lease = lease
        keeping_alive = asyncio.create_task(lease.keep_alive(claim.timeout))
        try:
            await self._clear_host(claim)
            await self._lend_host(lease, claim)
        except ConfigError as error:
            lease.send(Unfit(str(error)))
        except LeaseTimeout as error:
            _log(f"cut off, so the trainers save and exit: {error}")
        except OSError:
            _log("the controller has gone")
        finally:
            keeping_alive.cancel()
            self._lease = None
            if self._options.once or self._is_preempted:
                self._done.set()

    async def _clear_host(self, claim: Claim) -> None:
        """Waits for the trainers of the last lease, which may still be saving."""
        # Those of another launch get as long as they need.
        timeout = _LEFTOVER_GRACE if claim.launch_id == self._last_launch_id else None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await _wait_for_descendants(kill=False)
        await _wait_for_descendants(kill=True)
        self._last_launch_id = claim.launch_id

    async def _lend_host(self, lease: Lease, claim: Claim) -> None:
        """Runs a Monarch host for the controller, and raises OSError when the lease ends."""
        interface = self._interface
        if claim.interface not in ("", interface.name):
            interface = find_interface(claim.interface)
        with identity(interface.address) as own, socket.socket() as port_holder:
            port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port_holder.bind((interface.address, 0))
            address = f"tls://{interface.address}:{port_holder.getsockname()[1]}"
            with subprocess.Popen(
                [sys.executable, "-m", _MONARCH_HOST, address],
                env=os.environ | own.monarch_environment(),
                stdout=subprocess.PIPE,
                start_new_session=True,
            ) as host:
                try:
                    assert host.stdout
                    if not await asyncio.to_thread(host.stdout.readline):
                        raise ConfigError("Monarch did not start; see the worker's output")
                    _log(f"serving job {claim.launch_id} on {address}")
                    lease.send(HostLent(address, interface))
                    await lease.receive(Claim)  # The controller sends nothing more.
                finally:
                    host.kill()  # The agent dies with it, and its fork server ends the trainers.


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"{time.strftime('%H:%M:%S')}  {text}", flush=True)


def _running_descendants() -> list[psutil.Process]:
    """Returns the descendants that still run, and reaps the others."""
    return psutil.wait_procs(psutil.Process().children(recursive=True), timeout=0)[1]


async def _wait_for_descendants(kill: bool) -> None:
    while processes := _running_descendants():
        if kill:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        await asyncio.sleep(0.05)

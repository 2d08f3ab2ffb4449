"""`titan-elastic worker`: lends this host to one controller at a time."""

import asyncio
import contextlib
import json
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
from titan_elastic.ipc.channel import Message
from titan_elastic.ipc.lease import Connection, Silence
from titan_elastic.ipc.network import Interface, find_interface
from titan_elastic.ipc.tls import identity

_GREETING_PATIENCE = 10.0
_UNCLAIMED_SECONDS = 120.0
# A little more than a nursery gives its trainers to save.
_LEFTOVER_GRACE = 630.0


@dataclass
class Options:
    interface: str
    port: int
    name: str
    announce: Path | None
    once: bool


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"{time.strftime('%H:%M:%S')}  {text}", flush=True)


def _descendants() -> list[psutil.Process]:
    """Those that still run. The rest are reaped."""
    return psutil.wait_procs(psutil.Process().children(recursive=True), timeout=0)[1]


async def _until_alone(kill: bool) -> None:
    while processes := _descendants():
        for process in processes * kill:
            with contextlib.suppress(psutil.Error):
                process.kill()
        await asyncio.sleep(0.05)


class _Worker:
    def __init__(self, options: Options, interface: Interface) -> None:
        self._options = options
        self._interface = interface
        self._instance = uuid.uuid4().hex
        self._session: Connection | None = None
        self._last_run: str | None = None
        self._preempted = False
        self._done = asyncio.Event()

    async def serve(self, context: ssl.SSLContext) -> None:
        options, address, loop = self._options, self._interface.address, asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
            loop.add_signal_handler(number, self._preempt)
        try:
            server = await asyncio.start_server(self._answer, address, options.port, ssl=context)
        except OSError as error:
            raise ConfigError(f"cannot listen: {error.strerror}. Pick another --port") from None
        port = server.sockets[0].getsockname()[1]
        _say(f"worker {options.name} listens on {address}:{port}")
        if options.announce:
            draft = options.announce.with_name(f".{options.announce.name}.draft")
            draft.write_text(json.dumps({"name": options.name, "address": address, "port": port}))
            draft.rename(options.announce)
        if options.once:
            loop.call_later(_UNCLAIMED_SECONDS, self._end_if_unclaimed)
        await self._done.wait()
        server.close()
        await _until_alone(kill=False)

    def _end_if_unclaimed(self) -> None:
        if self._last_run is None:
            self._done.set()

    def _preempt(self) -> None:
        self._preempted = True
        if self._session:
            _say("preempted: leaving at a step boundary")
            self._session.send("preempted")
        else:
            self._done.set()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(Connection(reader, writer)) as connection:
            try:
                connection.send("greeting", name=self._options.name, instance=self._instance)
                claim = await connection.receive(_GREETING_PATIENCE)
            except OSError:
                return
            if self._session or self._done.is_set():
                connection.send("refused", reason="it is serving another job")
                return
            self._session = connection
            beating = asyncio.create_task(connection.beat(claim["timeout"]))
            try:
                await self._lend(connection, claim)
            except ConfigError as error:
                connection.send("unfit", reason=str(error))
            except Silence as error:
                _say(f"cut off, so the trainers save and exit: {error}")
            except OSError:
                _say("the controller has gone")
            finally:
                beating.cancel()
                self._session = None
                if self._options.once or self._preempted:
                    self._done.set()

    async def _lend(self, connection: Connection, claim: Message) -> None:
        """Ends with an error, when the connection does."""
        # Trainers of the last session may still be saving. Another job's get as long as they need.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEFTOVER_GRACE if claim["run"] == self._last_run else None):
                await _until_alone(kill=False)
        await _until_alone(kill=True)
        self._last_run = claim["run"]
        interface = self._interface
        if claim["interface"] not in ("", interface.name):
            interface = find_interface(claim["interface"])
        with identity(interface.address) as own, socket.socket() as holder:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((interface.address, 0))
            address = f"tls://{interface.address}:{holder.getsockname()[1]}"
            with subprocess.Popen(
                [sys.executable, "-m", "titan_elastic.worker.monarch_host", address],
                env=os.environ | own.monarch_environment(),
                stdout=subprocess.PIPE,
                start_new_session=True,
            ) as host:
                try:
                    assert host.stdout
                    if not await asyncio.to_thread(host.stdout.readline):
                        raise ConfigError("Monarch did not start; see the worker's output")
                    _say(f"serving job {claim['run']} on {address}")
                    connection.send("ready", monarch=address, interface=vars(interface))
                    await connection.receive()
                finally:
                    host.kill()  # The agent dies with it, and its nursery winds the trainers up.


def serve(options: Options) -> int:
    adopt_orphans()
    interface = find_interface(options.interface)
    with identity(interface.address) as own:
        asyncio.run(_Worker(options, interface).serve(own.context(ssl.Purpose.CLIENT_AUTH)))
    return 0

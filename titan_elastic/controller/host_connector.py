"""Turns a launcher's doors into checked hosts, and notices when one is lost."""

import asyncio
import contextlib
import math
import socket
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from titan_elastic.config import ConfigError
from titan_elastic.controller.agent_client import AgentClient, attach
from titan_elastic.controller.launchers.base import Launcher, LauncherError, WorkerAddress
from titan_elastic.controller.preflight import Interrupted, check_job
from titan_elastic.ipc.channel import Message
from titan_elastic.ipc.lease import Connection, Silence
from titan_elastic.ipc.network import Interface
from titan_elastic.ipc.tls import Identity

_POLL_INTERVAL = 0.5
_KNOCK_TIMEOUT = 3.0
_KNOCK_SAY_SECONDS = 15.0
_KNOCK_GIVE_UP_SECONDS = 60.0
_SAY_AGAIN_SECONDS = 900.0
_CHECK_TIMEOUT = 900.0


class _Unfit(Exception):
    pass


@dataclass
class _Visit:
    door: WorkerAddress
    host: AgentClient | None = None
    instance: str = ""
    # Set, to whether the machine is to be avoided, when the controller is done with it.
    released: asyncio.Future[bool] = field(default_factory=asyncio.Future)


class HostConnector:
    """Posts `host_ready`, `host_unfit`, `host_lost`, `preempted`, `notice` and `cluster_failed`."""

    def __init__(
        self,
        launcher: Launcher,
        inbox: asyncio.Queue[Message],
        own: Identity,
        environment: dict[str, str],
        order: Message,
        claim: Message,
    ) -> None:
        self.barred: set[str] = set()
        self._launcher = launcher
        self._inbox = inbox
        self._context = own.context(ssl.Purpose.SERVER_AUTH)
        self._environment = environment
        self._order = order
        self._claim = claim
        self._visits: dict[WorkerAddress, tuple[_Visit, asyncio.Task[None]]] = {}
        self._shut_since: dict[WorkerAddress, float] = {}
        self._retired_instances: set[str] = set()
        self._refused: set[WorkerAddress] = set()
        self._said: dict[str, float] = {}
        self._thread = ThreadPoolExecutor(1)
        self._polling = asyncio.create_task(self._poll())

    def release(self, host: AgentClient, avoid: bool) -> None:
        for visit, _ in self._visits.values():
            if visit.host is host and not visit.released.done():
                visit.released.set_result(avoid)

    async def close(self) -> None:
        self._polling.cancel()
        tasks = []
        for visit, task in self._visits.values():
            tasks.append(task)
            if visit.host and visit.host.inbox is self._inbox:
                self.release(visit.host, avoid=False)
            else:
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._ask(self._launcher.close)

    def _post(self, type: str, **fields: Any) -> None:
        self._inbox.put_nowait({"type": type, "name": None, **fields})

    def _say(self, text: str) -> None:
        if time.monotonic() - self._said.get(text, -math.inf) > _SAY_AGAIN_SECONDS:
            self._said[text] = time.monotonic()
            self._post("notice", text=text)

    async def _ask(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)
        except LauncherError as error:
            self._say(str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else repr(error)
            self._post("cluster_failed", reason=reason)
        return None

    async def _poll(self) -> None:
        while True:
            for door in await self._ask(self._launcher.poll) or []:
                if door in self._visits or door in self._refused:
                    continue
                if door.name in self.barred:  # The launcher may not have heard.
                    self._refused.add(door)
                    await self._ask(self._launcher.discard, door, True)
                else:
                    visit = _Visit(door)
                    self._visits[door] = visit, asyncio.create_task(self._visit(visit))
            await asyncio.sleep(_POLL_INTERVAL)

    async def _visit(self, visit: _Visit) -> None:
        try:
            if connection := await self._knock(visit):
                with contextlib.closing(connection):
                    avoid = await self._stay(visit, connection)
                if avoid is not None and not self._polling.cancelled():
                    await self._ask(self._launcher.discard, visit.door, avoid)
        finally:
            del self._visits[visit.door]

    async def _knock(self, visit: _Visit) -> Connection | None:
        door = visit.door
        try:
            async with asyncio.timeout(_KNOCK_TIMEOUT):
                # The certificate names an address, and the user may have listed a name.
                loop = asyncio.get_running_loop()
                [(*_, (address, *_)), *_] = await loop.getaddrinfo(
                    door.address, None, family=socket.AF_INET
                )
                streams = await asyncio.open_connection(str(address), door.port, ssl=self._context)
                connection = Connection(*streams)
                visit.instance = (await connection.receive())["instance"]
        except OSError as error:
            shut_for = time.monotonic() - self._shut_since.setdefault(door, time.monotonic())
            if isinstance(error, ssl.SSLError):
                self._say(f"{door.name} has other credentials than this controller: {error}")
            elif shut_for > _KNOCK_SAY_SECONDS:
                self._say(f"no worker answers at {door.address}:{door.port} ({door.name})")
            if shut_for > _KNOCK_GIVE_UP_SECONDS:
                del self._shut_since[door]
                await self._ask(self._launcher.discard, door, False)
            return None
        self._shut_since.pop(door, None)
        if visit.instance in self._retired_instances:  # Drained, and not restarted since.
            connection.close()
            await asyncio.sleep(_KNOCK_TIMEOUT)
            return None
        return connection

    async def _stay(self, visit: _Visit, connection: Connection) -> bool | None:
        """Returns whether to avoid the machine from now on, or None to leave it as it is."""
        name, patience = visit.door.name, self._claim["timeout"]
        try:
            connection.send("claim", **self._claim)
            answer = await connection.receive(patience)
            if answer["type"] == "refused":
                self._say(f"{name}: {answer['reason']}")
                return None
            if answer["type"] == "unfit":
                raise _Unfit(answer["reason"])
            if answer["type"] != "ready":
                return False
            await _first_to_end(self._use(visit, answer), self._watch(visit, connection, patience))
        except (_Unfit, ConfigError, Interrupted) as error:
            self.barred.add(name)
            self._post("host_unfit", host_name=name, reason=str(error).strip())
            return True
        except Exception as error:  # Monarch's errors have no common class.
            if visit.host and visit.host.inbox is self._inbox and not visit.released.done():
                age = patience * isinstance(error, Silence)
                visit.host.post("host_lost", cause=str(error) or repr(error), age=age)
            elif not visit.released.done():
                self._say(f"{name} was lost while it was being set up: {error}")
        finally:
            if visit.host:
                visit.host.abandon()
        avoid = visit.released.done() and visit.released.result()
        if avoid:
            self._retired_instances.add(visit.instance)
        return avoid

    async def _watch(self, visit: _Visit, connection: Connection, patience: float) -> None:
        while True:
            await connection.receive(patience)
            if not (visit.host and visit.host.inbox is self._inbox):
                raise ConnectionError("it was preempted")
            visit.host.post("preempted")

    async def _use(self, visit: _Visit, answer: Message) -> None:
        mesh = await attach(answer["monarch"])
        interface = Interface(**answer["interface"])
        visit.host = host = AgentClient(
            mesh, visit.door.name, interface, self._environment, remote=True
        )
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT):
                job = await check_job(host, self._order, trains_here=True)
        except TimeoutError:
            raise _Unfit(f"it did not read the job within {_CHECK_TIMEOUT:g} s") from None
        if job["problems"]:
            raise _Unfit(job["problems"][0])
        host.inbox = self._inbox
        host.post("host_ready", job=job)
        await asyncio.shield(visit.released)
        await host.close()


async def _first_to_end(*coroutines: Any) -> None:
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()

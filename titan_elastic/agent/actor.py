"""The Monarch actor that starts, watches and kills a host's processes."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Coroutine
from typing import Any

from monarch.actor import Actor, concurrent_endpoint, endpoint

from titan_elastic.agent.fork_client import Child, ForkClient
from titan_elastic.agent.watcher import ProcessWatcher
from titan_elastic.compat.linux import ignore_preemption_signals
from titan_elastic.config import ConfigError
from titan_elastic.devices import health, masks
from titan_elastic.ipc.channel import Message
from titan_elastic.policy.hangs import Hang

_TRAIN = "titan_elastic.adapters.titan_0_2.tasks:train"
_OF_ONE_HOST = re.compile(r"SLURM|HOSTNAME$|\w+_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$")
_MONARCHS = re.compile(r"HYPERACTOR_|MONARCH_|BOOTSTRAP_")


def _trainer_environment(given: dict[str, str], interface: str, remote: bool) -> dict[str, str]:
    """The user's environment. On a worker, what the worker itself was started with wins."""
    if remote:
        paths = filter(None, (os.environ.get("PYTHONPATH"), given.get("PYTHONPATH")))
        given = {name: value for name, value in given.items() if not _OF_ONE_HOST.match(name)}
        given |= {name: value for name, value in os.environ.items() if not _MONARCHS.match(name)}
        given["PYTHONPATH"] = os.pathsep.join(paths)
    # Without the "=", NCCL takes the name as a prefix, and ib1 also means ib10.
    sockets = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {"RUST_LOG": "warn"} | sockets | given


async def _check_health() -> health.Health:
    return await asyncio.to_thread(health.check, masks.vendor())


class Agent(Actor):
    def __init__(
        self, environment: dict[str, str], directory: str, interface: str, remote: bool
    ) -> None:
        ignore_preemption_signals()
        self._environment = _trainer_environment(environment, interface, remote)
        self._directory = directory
        self._current_nursery: ForkClient | None = None
        self._crews: dict[str, ProcessWatcher] = {}
        self._warm: list[Child] = []
        self._reserved: list[socket.socket] = []
        self._events: asyncio.Queue[Message] = asyncio.Queue()
        self._commands: asyncio.Queue[tuple[str, dict[str, Any]]] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    @concurrent_endpoint
    async def events(self) -> list[Message]:
        """Waits for news, but only briefly, so that an answer also shows a living agent."""
        events = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                events.append(await self._events.get())
        while not self._events.empty():
            events.append(self._events.get_nowait())
        return [{"type": "clock", "name": None, "at": time.monotonic()}, *events]

    @endpoint
    async def command(self, name: str, arguments: dict[str, Any]) -> None:
        """Queues a call of `_do_<name>`. They run in order, and answer through `events`."""
        if not self._tasks:
            self._keep(self._obey())
            self._first_health = asyncio.create_task(_check_health())
        self._commands.put_nowait((name, arguments))

    @endpoint
    async def reserve_port(self, host: str) -> int:
        """Holds a port that only a listener with SO_REUSEADDR, like the lighthouse, can share."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        self._reserved.append(holder)
        return int(holder.getsockname()[1])

    @concurrent_endpoint
    async def close(self) -> None:
        for crew in self._crews.values():
            crew.signal(signal.SIGKILL)
        for child in self._warm:
            child.signal(signal.SIGKILL)
        if self._current_nursery:
            await self._current_nursery.close()
        for task in self._tasks:
            task.cancel()
        self._events.put_nowait({"type": "closed", "name": None})

    @property
    def _nursery(self) -> ForkClient:
        if not (self._current_nursery and self._current_nursery.alive):
            environment = masks.settle_masks(self._environment, masks.vendor())
            self._current_nursery = ForkClient(environment, self._directory)
        return self._current_nursery

    def _keep(self, coroutine: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                reason = f"the agent failed: {task.exception()!r}"
                self._events.put_nowait({"type": "agent_lost", "name": None, "reason": reason})

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(finished)

    async def _obey(self) -> None:
        while True:
            name, arguments = await self._commands.get()
            await getattr(self, f"_do_{name}")(**arguments)

    def _launch(
        self, name: str, children: list[Child], orders: list[Message], watched: bool
    ) -> None:
        def emit(message: Message) -> None:
            if message["type"] == "exited":
                del self._crews[name]
            self._events.put_nowait({"at": time.monotonic(), **message, "name": name})

        self._crews[name] = crew = ProcessWatcher(children, orders, watched, emit)
        emit({"type": "started", "pids": [child.pid for child in children]})
        self._keep(crew.run())

    async def _do_start_helper(self, name: str, task: str, order: Message, watched: bool) -> None:
        try:
            self._launch(name, [await self._nursery.fork(task)], [order], watched)
        except (ConfigError, FileNotFoundError) as error:  # Bad masks, or no such directory here.
            self._events.put_nowait({"type": "refused", "name": name, "reason": str(error)})

    async def _do_check_health(self) -> None:
        async def check() -> None:
            earlier = await self._first_health
            problem = (await _check_health()).problem(earlier)
            self._events.put_nowait({"type": "health", "name": None, "problem": problem})

        self._keep(check())

    async def _do_kill(self, name: str) -> None:
        if crew := self._crews.get(name):
            crew.kill()

    async def _do_put_down(self, name: str, hang: Message) -> None:
        if crew := self._crews.get(name):
            self._keep(crew.put_down(Hang(**hang)))

    async def _do_warm_up(self, order: Message, count: int) -> None:
        for child in [child for child in self._warm if child.code.done()]:
            self._warm.remove(child)
            child.close()
        for _ in range(count - len(self._warm)):
            self._warm.append(await self._nursery.fork(_TRAIN))
            self._warm[-1].tell(order)

    async def _do_start_replica(
        self, name: str, order: Message, places: list[Message], watched: bool
    ) -> None:
        await self._do_warm_up(order, len(places))
        children, self._warm = self._warm[: len(places)], self._warm[len(places) :]
        self._launch(name, children, places, watched)

    async def _do_tell(self, name: str, message: Message) -> None:
        if crew := self._crews.get(name):
            crew.tell(message)

    async def _do_signal(self, name: str, number: int) -> None:
        if crew := self._crews.get(name):
            crew.signal(number)

    async def _do_hang_up(self, name: str) -> None:
        if crew := self._crews.get(name):
            crew.hang_up()

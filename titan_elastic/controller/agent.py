"""The Monarch actor that starts, watches and kills a host's processes."""

import asyncio
import signal
import socket
from collections.abc import Coroutine
from typing import Any

from monarch.actor import Actor, concurrent_endpoint, endpoint

from titan_elastic.controller.children import Child, Nursery
from titan_elastic.controller.crew import Crew
from titan_elastic.link import Message

_TRAIN = "titan_elastic.titan.tasks:train"


class Agent(Actor):
    def __init__(self, environment: dict[str, str], directory: str) -> None:
        self._environment = environment
        self._directory = directory
        self._current_nursery: Nursery | None = None
        self._crews: dict[str, Crew] = {}
        self._warm: list[Child] = []
        self._reserved: list[socket.socket] = []
        self._events: asyncio.Queue[Message] = asyncio.Queue()
        self._commands: asyncio.Queue[tuple[str, dict[str, Any]]] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    @concurrent_endpoint
    async def events(self) -> list[Message]:
        """Waits for news."""
        events = [await self._events.get()]
        while not self._events.empty():
            events.append(self._events.get_nowait())
        return events

    @endpoint
    async def command(self, name: str, arguments: dict[str, Any]) -> None:
        """Queues a call of `_do_<name>`. They run in order, and answer through `events`."""
        if not self._tasks:
            self._keep(self._obey())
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
    def _nursery(self) -> Nursery:
        if not (self._current_nursery and self._current_nursery.alive):
            self._current_nursery = Nursery(self._environment, self._directory)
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
        self, name: str, children: list[Child], orders: list[Message], hang_timeout: float | None
    ) -> None:
        def emit(message: Message) -> None:
            if message["type"] == "exited":
                del self._crews[name]
            self._events.put_nowait({**message, "name": name})

        self._crews[name] = crew = Crew(children, orders, hang_timeout, emit)
        emit({"type": "started", "pids": [child.pid for child in children]})
        self._keep(crew.run())

    async def _do_start_helper(
        self, name: str, task: str, order: Message, stays: bool, hang_timeout: float | None
    ) -> None:
        self._launch(name, [await self._nursery.fork(task, stays)], [order], hang_timeout)

    async def _do_warm_up(self, order: Message, count: int) -> None:
        for child in [child for child in self._warm if child.code.done()]:
            self._warm.remove(child)
            child.close()
        for _ in range(count - len(self._warm)):
            self._warm.append(await self._nursery.fork(_TRAIN))
            self._warm[-1].tell(order)

    async def _do_start_replica(
        self, name: str, order: Message, places: list[Message], hang_timeout: float | None
    ) -> None:
        await self._do_warm_up(order, len(places))
        children, self._warm = self._warm[: len(places)], self._warm[len(places) :]
        self._launch(name, children, places, hang_timeout)

    async def _do_tell(self, name: str, message: Message) -> None:
        if crew := self._crews.get(name):
            crew.tell(message)

    async def _do_signal(self, name: str, number: int) -> None:
        if crew := self._crews.get(name):
            crew.signal(number)

    async def _do_hang_up(self, name: str) -> None:
        if crew := self._crews.get(name):
            crew.hang_up()

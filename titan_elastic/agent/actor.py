"""The Monarch actor that starts, watches and kills a host's processes."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Coroutine, Sequence
from typing import Any, assert_never

from monarch.actor import Actor, concurrent_endpoint, endpoint

from titan_elastic import adapters
from titan_elastic.agent.fork_client import Child, ForkClient
from titan_elastic.agent.watcher import FirstMessage, ProcessWatcher
from titan_elastic.compat.linux import ignore_preemption_signals
from titan_elastic.config import ConfigError
from titan_elastic.devices import health, masks
from titan_elastic.ipc.agent_messages import (
    AgentClosed,
    AgentLost,
    CheckHealth,
    CloseChannel,
    Command,
    Exited,
    Forward,
    FromAgent,
    HealthChecked,
    Kill,
    KillHung,
    Notification,
    NotificationBatch,
    PrepareTrainers,
    SendSignal,
    Started,
    StartProcess,
    StartRanks,
)
from titan_elastic.ipc.child_messages import (
    CheckJob,
    JobChecked,
    JobRefused,
    PrepareTrainer,
    RunLighthouse,
    Task,
    WriteMetrics,
)
from titan_elastic.job.spec import LaunchSpec

# Environment variables that describe one host, and so are not copied from the controller's.
_HOST_VARIABLES = re.compile(r"SLURM|HOSTNAME$|\w+_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$")
_MONARCH_VARIABLES = re.compile(r"HYPERACTOR_|MONARCH_|BOOTSTRAP_")
_POLL_SECONDS = 1.0


class Agent(Actor):
    """Carries out the controller's commands on one host, and queues what happens there."""

    def __init__(
        self, environment: dict[str, str], directory: str, interface: str, on_worker: bool
    ) -> None:
        """`environment` and `directory` are the controller's. `interface` is this host's."""
        ignore_preemption_signals()
        self._environment = _child_environment(environment, interface, on_worker)
        self._directory = directory
        self._fork_client: ForkClient | None = None
        self._watchers: dict[str, ProcessWatcher] = {}
        self._warm_trainers: list[Child] = []
        self._reserved_ports: list[socket.socket] = []
        # What the check of the job found. Only ECC errors since then make the host unfit.
        self._health_at_start: health.Health | None = None
        self._notifications: asyncio.Queue[Notification] = asyncio.Queue()
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    @concurrent_endpoint
    async def poll(self) -> NotificationBatch:
        """Returns what has happened. It waits only briefly, so an answer shows a living agent."""
        batch = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                batch.append(await self._notifications.get())
        while not self._notifications.empty():
            batch.append(self._notifications.get_nowait())
        return NotificationBatch(time.monotonic(), tuple(batch))

    @endpoint
    async def submit(self, command: Command) -> None:
        """Queues a command. Commands run in order, and their results come through `poll`."""
        if not self._tasks:
            self._run_in_background(self._run_commands())
        self._commands.put_nowait(command)

    @endpoint
    async def reserve_port(self, host: str) -> int:
        """Holds a port that only a listener with SO_REUSEADDR, like the lighthouse, can share."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        self._reserved_ports.append(holder)
        return int(holder.getsockname()[1])

    @concurrent_endpoint
    async def close(self) -> None:
        """Kills all processes of this agent, and returns when they are gone."""
        for watcher in self._watchers.values():
            watcher.signal(signal.SIGKILL)
        for child in self._warm_trainers:
            child.signal(signal.SIGKILL)
        if self._fork_client:
            await self._fork_client.close()
        for task in self._tasks:
            task.cancel()
        self._notify(AgentClosed())

    def _notify(self, message: FromAgent, name: str | None = None) -> None:
        self._notifications.put_nowait(Notification(message, time.monotonic(), name))

    def _run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine as a task. If it raises, the controller gives this agent up."""

        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._notify(AgentLost(f"the agent failed: {task.exception()!r}"))

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(finished)

    async def _run_commands(self) -> None:
        while True:
            match command := await self._commands.get():
                case StartProcess():
                    await self._start_process(command)
                case PrepareTrainers(launch, count):
                    await self._prepare_trainers(launch, count)
                case StartRanks():
                    await self._start_ranks(command)
                case CheckHealth():
                    self._run_in_background(self._check_health())
                case _ if watcher := self._watchers.get(command.name):
                    self._command_group(watcher, command)

    def _command_group(
        self,
        watcher: ProcessWatcher,
        command: Forward | SendSignal | Kill | KillHung | CloseChannel,
    ) -> None:
        match command:
            case Forward(message=message):
                watcher.send(message)
            case SendSignal(number=number):
                watcher.signal(number)
            case Kill():
                watcher.kill()
            case KillHung(hang=hang):
                self._run_in_background(watcher.kill_hung(hang))
            case CloseChannel():
                watcher.close_channels()
            case _:
                assert_never(command)

    async def _start_process(self, command: StartProcess) -> None:
        try:
            child = await self._fork(command.task)
        except (ConfigError, FileNotFoundError) as error:  # Bad masks, or no such directory here.
            self._notify(JobRefused(str(error)), command.name)
        else:
            self._watch(command.name, [child], [command.task], command.report_heartbeats)

    async def _prepare_trainers(self, launch: LaunchSpec, count: int) -> None:
        for child in [child for child in self._warm_trainers if child.exit_code.done()]:
            self._warm_trainers.remove(child)
            child.close()
        task = PrepareTrainer(launch)
        while len(self._warm_trainers) < count:
            child = await self._fork(task)
            child.send(task)
            self._warm_trainers.append(child)

    async def _start_ranks(self, command: StartRanks) -> None:
        count = len(command.assignments)
        await self._prepare_trainers(command.launch, count)
        children, self._warm_trainers = self._warm_trainers[:count], self._warm_trainers[count:]
        self._watch(command.name, children, command.assignments, command.report_heartbeats)

    async def _check_health(self) -> None:
        now = await asyncio.to_thread(health.check, masks.vendor())
        self._notify(HealthChecked(now.problem(self._health_at_start)))

    async def _fork(self, task: Task) -> Child:
        """Returns a child that waits for this task. It starts a fork server if none is alive."""
        if not (self._fork_client and self._fork_client.is_alive):
            environment = masks.settle_masks(self._environment, masks.vendor())
            self._fork_client = ForkClient(environment, self._directory)
        return await self._fork_client.fork(_entry_point(task))

    def _watch(
        self,
        name: str,
        children: list[Child],
        first_messages: Sequence[FirstMessage],
        report_heartbeats: bool,
    ) -> None:
        def notify(notification: Notification) -> None:
            match notification.message:
                case JobChecked(gpu_health=gpu_health):
                    self._health_at_start = gpu_health
                case Exited():
                    del self._watchers[name]
            self._notifications.put_nowait(notification)

        self._watchers[name] = watcher = ProcessWatcher(name, children, first_messages, notify)
        self._notify(Started(tuple(child.pid for child in children)), name)
        self._run_in_background(watcher.run(report_heartbeats))


def _entry_point(task: Task) -> str:
    """Returns the function that carries out a task, as MODULE:NAME."""
    match task:
        case CheckJob():
            return adapters.entry_points().check
        case PrepareTrainer():
            return adapters.entry_points().train
        case RunLighthouse():
            return "titan_elastic.services.lighthouse:serve"
        case WriteMetrics():
            return "titan_elastic.services.metrics_writer:serve"


def _child_environment(given: dict[str, str], interface: str, on_worker: bool) -> dict[str, str]:
    """Returns the user's environment, as the children get it. A worker's own variables win."""
    if on_worker:
        paths = filter(None, (os.environ.get("PYTHONPATH"), given.get("PYTHONPATH")))
        own = {key: value for key, value in os.environ.items() if not _MONARCH_VARIABLES.match(key)}
        given = {key: value for key, value in given.items() if not _HOST_VARIABLES.match(key)} | own
        given["PYTHONPATH"] = os.pathsep.join(paths)
    # Without the "=", NCCL takes the name as a prefix, and ib1 also means ib10.
    sockets = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {"RUST_LOG": "warn"} | sockets | given

"""Starts, watches and kills a host's processes, as the controller commands."""

import asyncio
import os
import re
import signal
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, assert_never

from titan_elastic import adapters
from titan_elastic.agent.fork_client import Child, ForkClient
from titan_elastic.agent.notifications import Notifications
from titan_elastic.agent.watcher import FirstMessage, ProcessWatcher
from titan_elastic.config import ConfigError
from titan_elastic.devices import health, masks
from titan_elastic.ipc.agent_messages import (
    AgentClosed,
    AgentLost,
    Attach,
    CheckHealth,
    CloseAgent,
    CloseChannel,
    Command,
    Exited,
    Forward,
    FromAgent,
    HealthChecked,
    JoinLaunch,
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
from titan_elastic.ipc.trainer_messages import Admit, Ready, UseLighthouse
from titan_elastic.job.spec import LaunchSpec

# Environment variables that describe one host, and so are not copied from the controller's.
_HOST_VARIABLES = re.compile(r"SLURM|HOSTNAME$|\w+_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$")
_MONARCH_VARIABLES = re.compile(r"HYPERACTOR_|MONARCH_|BOOTSTRAP_")


class Forker:
    """Gives out children of one fork server, and starts another if that has died."""

    def __init__(self, attach: Attach, on_worker: bool) -> None:
        self._environment = _child_environment(attach.environment, attach.interface.name, on_worker)
        self._directory = attach.directory
        self._client: ForkClient | None = None

    async def fork(self, task: Task) -> Child:
        """Returns a child that waits for this task."""
        if not (self._client and self._client.is_alive):
            environment = masks.settle_masks(self._environment, masks.vendor())
            self._client = ForkClient(environment, self._directory)
        return await self._client.fork(_entry_point(task))

    async def close(self) -> None:
        """Returns when the server and all its children are gone."""
        if self._client:
            await self._client.close()


class Processes:
    """Carries out one controller's commands after another's, and queues what happens."""

    def __init__(self, forker: Forker, shares_forker: bool = False) -> None:
        self.notifications = Notifications()
        self._forker = forker
        self._shares_forker = shares_forker
        self._watchers: dict[str, ProcessWatcher] = {}
        self._warm_trainers: list[Child] = []
        # What the check of the job found. Only ECC errors since then make the host unfit.
        self._health_at_start: health.Health | None = None
        # On a cluster, the lighthouse to use, and the groups that have been told of one.
        self._lighthouse: UseLighthouse | None = None
        self._at_lighthouse: set[str] = set()
        self._admitted: set[str] = set()
        # The first of these is being carried out.
        self._commands: deque[Command] = deque()
        self._tasks: set[asyncio.Task[None]] = set()

    async def poll(self) -> NotificationBatch:
        return await self.notifications.take()

    def submit(self, command: Command) -> None:
        """Queues a command. Commands run in order, and their results come through `poll`."""
        if isinstance(command, CloseAgent):  # The queue may be waiting for a fork server's imports.
            self._run_in_background(self._close())
            return
        if not self._commands:
            self._run_in_background(self._run_commands())
        self._commands.append(command)

    def resume_after(self, number: int) -> None:
        """Prepares for a controller that knows the notifications up to this number."""
        self.notifications.resume_after(number, self._watchers, self._admitted)

    def use_lighthouse(self, lighthouse: UseLighthouse) -> None:
        """Sends the trainers to this lighthouse: at once, or as each of them becomes ready."""
        self._lighthouse = lighthouse
        for name in self._at_lighthouse:
            self._watchers[name].send(lighthouse)

    async def _close(self) -> None:
        for watcher in self._watchers.values():
            watcher.signal(signal.SIGKILL)
        for child in self._warm_trainers:
            child.signal(signal.SIGKILL)
        if self._shares_forker:
            while self._watchers:
                await asyncio.sleep(0.01)
        else:
            await self._forker.close()
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        self._notify(AgentClosed())

    def _notify(self, message: FromAgent, name: str | None = None) -> None:
        self.notifications.add(Notification(message, time.monotonic(), name))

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
        while self._commands:
            match command := self._commands[0]:
                case StartProcess(name) if name not in self._watchers:
                    await self._start_process(command)
                case PrepareTrainers(launch, count):
                    await self._prepare_trainers(launch, count)
                case StartRanks():
                    await self._start_ranks(command)
                case CheckHealth():
                    self._run_in_background(self._check_health())
                case StartProcess() | JoinLaunch() | CloseAgent():
                    pass
                case _ if watcher := self._watchers.get(command.name):
                    self._command_group(watcher, command)
            self._commands.popleft()

    def _command_group(
        self,
        watcher: ProcessWatcher,
        command: Forward | SendSignal | Kill | KillHung | CloseChannel,
    ) -> None:
        match command:
            case Forward(message=message):
                watcher.send(message)
                if isinstance(message, Admit):
                    self._admitted.add(command.name)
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
            child = await self._forker.fork(command.task)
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
            child = await self._forker.fork(task)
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
                # Not sooner, since a trainer that is starting expects other messages.
                case Ready() if self._lighthouse and name not in self._at_lighthouse:
                    self._at_lighthouse.add(name)
                    self._watchers[name].send(self._lighthouse)
                case Exited():
                    del self._watchers[name]
                    self._at_lighthouse.discard(name)
                    self._admitted.discard(name)
            self.notifications.add(notification)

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

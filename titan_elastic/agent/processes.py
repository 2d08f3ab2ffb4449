"""Starts, watches and kills a host's processes, as the controller commands."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, assert_never

from titan_elastic import adapters
from titan_elastic.agent.fork_client import Child, ForkClient
from titan_elastic.agent.keeper import Keeper
from titan_elastic.agent.notifications import Notifications
from titan_elastic.agent.watcher import FirstMessage, ProcessWatcher
from titan_elastic.config import ConfigError
from titan_elastic.devices import health, masks
from titan_elastic.devices.environment import for_trainers
from titan_elastic.ipc.agent_messages import (
    AgentClosed,
    AgentLost,
    Attach,
    CheckHealth,
    ClearKeeper,
    CloseAgent,
    CloseChannel,
    Command,
    Exited,
    Forward,
    FromAgent,
    HealthChecked,
    JoinLaunch,
    KeeperChanged,
    Kill,
    KillHung,
    MoveLogs,
    Notification,
    NotificationBatch,
    PrepareTrainers,
    SendSignal,
    Started,
    StartKeeper,
    StartProcess,
    StartRanks,
    UseCode,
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
from titan_elastic.ipc.network import Interface
from titan_elastic.ipc.trainer_messages import Admit, Ready, UseLighthouse, Warned
from titan_elastic.job.code import snapshot
from titan_elastic.job.code.archive import open_archive, with_archive
from titan_elastic.job.code.snapshot import Snapshot
from titan_elastic.job.spec import LaunchSpec

# Environment variables that describe one host, and so are not copied from the controller's.
_HOST_VARIABLES = re.compile(r"SLURM|HOSTNAME$|\w+_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$")
_MONARCH_VARIABLES = re.compile(r"HYPERACTOR_|MONARCH_|BOOTSTRAP_")
# How many servers are asked for one child, if they are killed before they answer.
_FORK_TRIES = 3

_ForGroup = Forward | SendSignal | Kill | KillHung | MoveLogs | CloseChannel


class Forker:
    """Gives out children of one fork server, and starts another if that is lost."""

    def __init__(self, attach: Attach, on_worker: bool) -> None:
        self.warn: Callable[[str], None] | None = None
        self._environment = _child_environment(attach.environment, attach.interface, on_worker)
        self._directory = attach.directory
        # The last is the one in use. Those before it are lost, and their children run on.
        self._clients: list[ForkClient] = []
        self._code = attach.code
        # A worker's host may have a PYTHONPATH and editable packages of its own.
        self._lacks_own_code = on_worker
        self.archive = open_archive(self._code)

    def use_code(self, code: Snapshot) -> None:
        """Has later children run this code. A server that may have imported other code is ended."""
        if not self._code.files.items() <= code.files.items():
            for client in self._clients:
                client.end()
        self._code, self.archive = code, open_archive(code)

    async def fork(self, task: Task) -> Child:
        """Returns a child that waits for this task."""
        if self._lacks_own_code:
            arguments = self._environment, self._directory, "", self._code
            code = await asyncio.to_thread(snapshot.take, *arguments)
            if self._lacks_own_code:
                self._lacks_own_code = False
                self.use_code(code)
        for _ in range(_FORK_TRIES - 1):
            child = await self._client().fork(_entry_point(task), self.archive)
            if child.pid or child.exit_code.result() != -signal.SIGKILL:
                return child
            child.close()
        return await self._client().fork(_entry_point(task), self.archive)

    async def close(self) -> None:
        """Kills the server and all children, and returns when they are gone or given up."""
        await asyncio.gather(*(client.close() for client in self._clients))

    def _client(self) -> ForkClient:
        if not (self._clients and self._clients[-1].is_alive):
            environment = for_trainers(self._environment, masks.vendor())
            environment = with_archive(environment, self.archive)
            client = ForkClient(environment, self._directory, self._replace_server)
            self._clients = [*(each for each in self._clients if each.running_children), client]
        return self._clients[-1]

    def _replace_server(self, what: str) -> None:
        """Starts the next server at once, so that no replacement has to wait for its imports."""
        if self.warn:
            self.warn(f"the fork server on {socket.gethostname()} {what}. Another takes its place")
        with contextlib.suppress(ConfigError, OSError):  # The next fork reports it.
            self._client()


class Processes:
    """Carries out one controller's commands after another's, and queues what happens."""

    def __init__(self, forker: Forker, shares_forker: bool = False) -> None:
        self.notifications = Notifications()
        self._forker = forker
        # An interim controller's services share the forker of the trainers, which came first.
        forker.warn = forker.warn or (lambda text: self._notify(Warned(text)))
        self._shares_forker = shares_forker
        self._watchers: dict[str, ProcessWatcher] = {}
        self._warm_trainers: list[Child] = []
        self._keeper: Keeper | None = None
        # What the check of the job found. Only ECC errors since then make the host unfit.
        self._health_at_start: health.Health | None = None
        # On a cluster, the lighthouse to use, and the groups that have been told of one.
        self._lighthouse: UseLighthouse | None = None
        self._at_lighthouse: set[str] = set()
        self._admitted: set[str] = set()
        # The groups that wait for the fork server, each with the commands that have come for it.
        self._starting: dict[str, list[_ForGroup]] = {}
        self._preparing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def poll(self) -> NotificationBatch:
        return await self.notifications.take()

    def submit(self, command: Command) -> None:
        """Takes a command. Those for one group run in order, and results come through `poll`.

        No group waits for the start of another, which may wait for a fork server's imports.
        """
        match command:
            case StartProcess(name) | StartRanks(name):
                if name not in self._watchers and name not in self._starting:
                    self._starting[name] = []
                    self._run_in_background(self._start(command))
            case PrepareTrainers(launch, count):
                self._run_in_background(self._prepare_trainers(launch, count))
            case StartKeeper(host, secret):
                self._start_keeper(host, secret)
            case ClearKeeper():
                if self._keeper:
                    self._run_in_background(self._clear_keeper(self._keeper))
            case CheckHealth():
                self._run_in_background(self._check_health())
            case CloseAgent():
                self._run_in_background(self._close())
            case UseCode(code):
                self._forker.use_code(code)
            case JoinLaunch():
                pass
            case Kill(name) if name in self._starting:
                del self._starting[name]
                self._notify(Exited(None), name)
            case _ if command.name in self._starting:
                self._starting[command.name].append(command)
            case _ if watcher := self._watchers.get(command.name):
                self._command_group(watcher, command)

    def resume_after(self, number: int) -> None:
        """Prepares for a controller that knows the notifications up to this number."""
        self.notifications.resume_after(number, [*self._watchers, *self._starting], self._admitted)

    def use_lighthouse(self, lighthouse: UseLighthouse) -> None:
        """Sends the trainers to this lighthouse: at once, or as each of them becomes ready."""
        self._lighthouse = lighthouse
        for name in self._at_lighthouse:
            self._watchers[name].send(lighthouse)

    async def _close(self) -> None:
        self._starting.clear()
        for watcher in self._watchers.values():
            watcher.kill()
        for child in self._warm_trainers:
            child.kill()
        if self._shares_forker:
            while self._watchers:
                await asyncio.sleep(0.01)
        else:
            await self._forker.close()
        if self._keeper:
            await asyncio.to_thread(self._keeper.close)
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        self._notify(AgentClosed())

    def _start_keeper(self, host: str, secret: str) -> None:
        loop = asyncio.get_running_loop()
        try:
            self._keeper = self._keeper or Keeper(
                host, secret, partial(loop.call_soon_threadsafe, self._report_keeper)
            )
        except OSError as error:
            self._notify(Warned(f"no snapshots can be kept at {host}: {error}"))
        self._report_keeper()

    async def _clear_keeper(self, keeper: Keeper) -> None:
        await asyncio.to_thread(keeper.clear)  # The kernel takes seconds to free a large buffer.
        self._report_keeper()

    def _report_keeper(self) -> None:
        if self._keeper:
            self._notify(KeeperChanged(self._keeper.address, self._keeper.is_in_use))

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

    def _command_group(self, watcher: ProcessWatcher, command: _ForGroup) -> None:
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
            case MoveLogs(logs=logs):
                watcher.move_logs(logs)
            case CloseChannel():
                watcher.close_channels()
            case _:
                assert_never(command)

    async def _start(self, command: StartProcess | StartRanks) -> None:
        if isinstance(command, StartProcess):
            await self._start_process(command)
        else:
            await self._start_ranks(command)
        for waiting in self._starting.pop(command.name, ()):
            self.submit(waiting)

    async def _start_process(self, command: StartProcess) -> None:
        try:
            child = await self._forker.fork(command.task)
        except (ConfigError, FileNotFoundError) as error:  # Bad masks, or no such directory here.
            self._notify(JobRefused(str(error)), command.name)
            return
        if command.name in self._starting:
            self._watch(command.name, [child], [command.task], command.report_heartbeats)
        else:
            _discard(child)

    async def _prepare_trainers(self, launch: LaunchSpec, count: int) -> None:
        async with self._preparing:
            for child in [child for child in self._warm_trainers if not child.can_run]:
                self._warm_trainers.remove(child)
                _discard(child)
            task = PrepareTrainer(launch)
            while len(self._warm_trainers) < count:
                child = await self._forker.fork(task)
                child.send(task)
                self._warm_trainers.append(child)

    async def _start_ranks(self, command: StartRanks) -> None:
        count = len(command.assignments)
        devices = {each.device for each in command.assignments}
        # A spare that has made way for these ranks may still have their devices' memory.
        while any(each.is_killed and each.devices & devices for each in self._watchers.values()):
            await asyncio.sleep(0.01)
        await self._prepare_trainers(command.launch, count)
        if command.name in self._starting:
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


def _discard(child: Child) -> None:
    child.kill()
    child.close()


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


def _child_environment(
    given: dict[str, str], interface: Interface, on_worker: bool
) -> dict[str, str]:
    """Returns the user's environment, as the children get it. A worker's own variables win."""
    if on_worker:
        paths = filter(None, (os.environ.get("PYTHONPATH"), given.get("PYTHONPATH")))
        own = {key: value for key, value in os.environ.items() if not _MONARCH_VARIABLES.match(key)}
        given = {key: value for key, value in given.items() if not _HOST_VARIABLES.match(key)} | own
        given["PYTHONPATH"] = os.pathsep.join(paths)
    return {"RUST_LOG": "warn"} | interface.for_collectives() | given

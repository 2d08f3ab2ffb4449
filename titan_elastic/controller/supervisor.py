"""The controller's main loop: it takes each message from the inbox until the job has ended."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from signal import Signals

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.commands import Commands
from titan_elastic.controller.ending import Ending
from titan_elastic.controller.hang_monitor import HangMonitor
from titan_elastic.controller.host_connector import HostConnector
from titan_elastic.controller.host_handler import HostHandler
from titan_elastic.controller.inbox import CannotContinue, Delivery, SignalReceived, TimerFired
from titan_elastic.controller.incarnation import Stage
from titan_elastic.controller.outcome import Outcome
from titan_elastic.controller.placement import Placement
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.replica_handler import ReplicaHandler
from titan_elastic.controller.replicas import Replicas
from titan_elastic.controller.scaler import Scaler
from titan_elastic.controller.services import LIGHTHOUSE, METRICS_WRITER, Services
from titan_elastic.ipc import requests
from titan_elastic.ipc.agent_messages import ExitCause, Exited, Heartbeats, Started
from titan_elastic.ipc.child_messages import DeathNoticeWithdrawn
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.job import events
from titan_elastic.job.spec import JobSpec, LaunchSpec


class Supervisor:
    """Runs one launch of a fault-tolerant job.

    It passes messages from replicas to `ReplicaHandler`, and those about hosts to `HostHandler`.
    Each message is handled to its end before the next, and no handler waits for anything.
    """

    def __init__(
        self,
        local: AgentClient,
        connector: HostConnector | None,
        launch: LaunchSpec,
        job: JobSpec,
        recorder: Recorder,
    ) -> None:
        """`local` is the controller's own host. With no `connector`, the replicas run there too."""
        later = self._call_later
        self._local = local
        self._is_on_cluster = connector is not None
        self._recorder = recorder
        self._run_dir = Path(job.run_dir)
        self._placement = placement = Placement(connector, recorder, job.cluster.min_hosts)
        self._services = services = Services(local, launch, self._run_dir, recorder, later)
        self._replicas = replicas = Replicas(launch, job, placement, services, recorder, later)
        self._scaler = scaler = Scaler(replicas, placement, services, recorder)
        self._hang_monitor = monitor = HangMonitor(job.hang_timeout, replicas, recorder)
        self._ending = ending = Ending(replicas, recorder, later)
        self._commands = Commands(local, connector, placement, replicas, scaler, ending, recorder)
        self._replica_handler = handler = ReplicaHandler(
            replicas, placement, services, monitor, ending, recorder, later, self._is_on_cluster
        )
        self._host_handler = HostHandler(
            local, connector, placement, replicas, scaler, handler, ending, recorder, later
        )

    @property
    def restarts(self) -> int:
        """How often a replica has been started again."""
        return self._replicas.restarts

    @property
    def saved_step(self) -> int | None:
        """The step of the newest checkpoint, or None if there is none."""
        return self._ending.saves.step

    async def run(self) -> Outcome:
        """Starts the job, and returns its outcome once its trainers have exited or are given up."""
        self._start()
        self._tick()
        await self._handle_while(self._is_running)
        self._services.finish_metrics()
        self._ending.abandon_after_grace()
        await self._handle_while(lambda: METRICS_WRITER in self._services.running)
        return self._ending.final_outcome()

    def _start(self) -> None:
        job = self._replicas.job
        self._services.start(LIGHTHOUSE)
        if self._is_on_cluster:  # Hosts come one by one, and training need not wait for the last.
            for replica in range(job.replicas):
                self._services.post_death_notice(replica)
        else:
            self._placement.divide(self._local, job.replicas, job.ranks)
            self._scaler.adjust()
        if job.writes_metrics:
            self._services.start(METRICS_WRITER)

    def _is_running(self) -> bool:
        return bool(self._replicas.incarnations) or not self._ending.outcome

    def _call_later(self, seconds: float, call: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later(seconds, self._local.post, TimerFired(call))

    def _tick(self) -> None:
        """Does what no message prompts, four times a second."""
        self._call_later(requests.POLL_INTERVAL, self._tick)
        with contextlib.suppress(OSError, ValueError):  # Withdrawn, or the disk is full.
            requests.serve(self._run_dir, self._commands.handle)
        self._recorder.refresh()
        self._replicas.move_off_retiring_hosts()
        self._scaler.adjust()
        self._host_handler.fail_if_too_few_hosts()

    async def _handle_while(self, condition: Callable[[], bool]) -> None:
        while condition() and not self._ending.is_abandoned:
            delivery = await self._local.inbox.get()
            self._recorder.happened_at = delivery.at
            if delivery.name is None:
                self._handle_job_message(delivery)
            elif incarnation := self._replicas.incarnations.get(delivery.name):
                self._replica_handler.handle(incarnation, delivery)
            elif delivery.name in self._services.running:
                self._handle_service_message(delivery.name, delivery)

    def _handle_job_message(self, delivery: Delivery) -> None:
        match delivery.message:
            case TimerFired(call):
                call()
            case SignalReceived(number):
                self._ending.stop_on_signal(Signals(number))
            case Warned(text):
                self._recorder.write(events.Warning(text=text))
            case CannotContinue(reason):
                self._ending.fail(reason)
            case about_a_host:
                self._host_handler.handle(delivery.host, about_a_host)

    def _handle_service_message(self, name: str, delivery: Delivery) -> None:
        match message := delivery.message:
            case Started(pids):
                self._recorder.write(events.ProcessStarted(process=name, pid=pids[0]))
            case Warned(text):
                self._recorder.write(events.Warning(text=text))
            case DeathNoticeWithdrawn(incarnation_id):
                incarnation = self._replicas.incarnations.get(incarnation_id)
                if incarnation and incarnation.stage is Stage.READY and not incarnation.is_leaving:
                    self._replicas.admit(incarnation)
            case Heartbeats():
                self._hang_monitor.judge_service(name, delivery.host, message)
            case Exited(cause):
                self._service_exited(name, cause)

    def _service_exited(self, name: str, cause: ExitCause | None) -> None:
        self._hang_monitor.forget(name)
        self._services.running.remove(name)
        if cause and self._is_running():
            will_restart = self._services.restart_after(name, cause)
            if name == LIGHTHOUSE and not will_restart:  # A job can do without its metrics.
                self._ending.fail("the lighthouse keeps failing", cause.detail)

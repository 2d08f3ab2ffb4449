"""The controller's main loop: it takes each message from the inbox until the job has ended."""

import contextlib
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from titan_elastic.controller.cluster import Cluster
from titan_elastic.controller.commands import Commands
from titan_elastic.controller.ending import JobEnding
from titan_elastic.controller.hangs import HangMonitor
from titan_elastic.controller.host import (
    CannotContinue,
    Delivery,
    Evicted,
    Host,
    HostReady,
    HostUnfit,
    LeaseBroken,
    SignalReceived,
    TimerFired,
)
from titan_elastic.controller.log_tail import log_path
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.replicas import Replicas
from titan_elastic.controller.services import Services
from titan_elastic.controller.succession import SteppedDown
from titan_elastic.ipc import requests
from titan_elastic.ipc.agent_messages import (
    AgentLost,
    CheckHealth,
    ExitCause,
    Exited,
    FailureKind,
    HealthChecked,
    Heartbeats,
    KeeperChanged,
    Kill,
    Killed,
    Resumed,
    SendSignal,
    Started,
)
from titan_elastic.ipc.child_messages import (
    LIGHTHOUSE,
    METRICS_WRITER,
    DeathNoticeWithdrawn,
    PhaseTimed,
    StoreAddress,
)
from titan_elastic.ipc.journal import Incarnation, JobState, Outcome, Stage
from titan_elastic.ipc.trainer_messages import (
    AuditFailed,
    CheckpointFailed,
    CheckpointSaved,
    Committed,
    Corrupt,
    Ended,
    FaultInjected,
    Healed,
    LinkBroken,
    Metrics,
    NotFinite,
    Ready,
    Restored,
    TrainingFailed,
    TransferFailed,
    Validated,
    Waiting,
    Warned,
    WentBack,
)
from titan_elastic.job import events
from titan_elastic.job.faults import LASTING_KINDS
from titan_elastic.job.spec import JobSpec, LaunchSpec
from titan_elastic.policy.hangs import Phase, wait_for_laggards
from titan_elastic.policy.host_health import Stragglers, seconds_to_leave

# The failures that the job's own code is likely to be the cause of.
_EXCEPTION_KINDS = (FailureKind.EXCEPTION, FailureKind.OUT_OF_MEMORY, FailureKind.EXIT)
# With this many hosts unfit and none fit, the fault is the job's.
_MAX_UNFIT_HOSTS = 3


@dataclass(eq=False)
class _PendingRestart:
    incarnation: Incarnation
    # The ids of the hosts whose health has yet to be checked.
    unchecked_hosts: set[str]
    # The seconds to wait after that.
    delay: float


class Supervisor:
    """Runs one launch of a fault-tolerant job.

    Each message is handled to its end before the next, and no handler waits for anything.
    """

    def __init__(
        self,
        state: JobState,
        local: Host,
        cluster: Cluster,
        launch: LaunchSpec,
        recorder: Recorder,
        show_logs: Callable[[list[int]], None],
    ) -> None:
        """`local` is the controller's own host, which has the inbox and the services."""
        self._state = state
        self._local = local
        self._cluster = cluster
        self._recorder = recorder
        self._run_dir = Path(state.job.run_dir)
        self._services = Services(state, local, launch, recorder)
        self._replicas = Replicas(state, cluster, launch, self._services, recorder, show_logs)
        self._hangs = HangMonitor(state, cluster, self._replicas.restart_policy, recorder)
        self._ending = JobEnding(state, local, self._replicas, recorder)
        self._commands = Commands(state, cluster, self._replicas, self._ending)
        self._stragglers = Stragglers()
        self._pending_restarts: list[_PendingRestart] = []
        # The numbers of the lasting faults of a drill that have begun.
        self._logged_faults: set[int] = set()
        # Whether the checkpoint that was loaded had already finished the job.
        self._was_finished_before = False
        # The traceback or stack dump of the last failure since the last commit.
        self._last_detail = ""
        self._slot_seconds = 0.0
        self._has_lost_the_lighthouse = False
        # What the checks of the hosts have warned of. Most of it is the same on each.
        self._host_warnings = set(state.job.warnings if cluster.has_layout else ())

    async def run(self) -> Outcome:
        """Starts or adopts the job, and returns its outcome once its trainers are gone or given up.

        Raises SteppedDown if the job is to go on without this controller.
        """
        self._start()
        self._tick()
        await self._handle_while(self._is_running)
        if not self._has_lost_the_lighthouse and self._ending.save_snapshot():
            await self._handle_while(self._is_running)
        self._services.finish_metrics()
        self._ending.abandon_after_grace()
        await self._handle_while(lambda: METRICS_WRITER in self._services.running)
        return self._ending.final_outcome()

    def _start(self) -> None:
        state = self._state
        self._services.start(LIGHTHOUSE)
        if state.is_adopted:
            self._replicas.repeat_commands()
            if state.outcome:
                self._ending.resume(state.outcome)
        else:
            for host in self._cluster.hosts:
                self._replicas.start_keeper(host)
            if not self._cluster.waits_for_laggards:
                for replica in range(state.job.replicas):
                    self._services.post_death_notice(replica)
            self._replicas.adjust()
        if state.job.writes_metrics:
            self._services.start(METRICS_WRITER)

    def _is_running(self) -> bool:
        return bool(self._state.incarnations) or not self._state.outcome

    def _tick(self) -> None:
        """Does what no message prompts, four times a second."""
        self._local.call_later(requests.POLL_INTERVAL, self._tick)
        with contextlib.suppress(OSError, ValueError):  # Withdrawn, or the disk is full.
            requests.serve(self._run_dir, self._commands.handle)
        if stall := self._recorder.stalls.tick(self._hangs.activity_of):
            self._recorder.write(stall)
        self._recorder.refresh()
        self._follow_deadlines()
        self._replicas.adjust()
        if reason := self._cluster.shortage():
            self._ending.fail(reason)
        if reason := self._cluster.tick():
            self._ending.fail(reason)
        self._cluster.write_journal()

    def _follow_deadlines(self) -> None:
        """Has replicas leave the hosts that the scheduler is about to take."""
        state, job = self._state, self._state.job
        # Those that stay compute the slots of those that have left.
        slots = 1 if job.shrink else math.ceil(job.group_size / max(1, len(state.staying_holders)))
        is_timed = state.saves.seconds or state.step <= 1 or not job.saves_checkpoints
        save_seconds = state.saves.seconds if is_timed else None
        seconds = seconds_to_leave(max(2, slots) * self._slot_seconds, save_seconds)
        self._replicas.move_off_retiring_hosts(seconds)
        if self._cluster.seconds_left < seconds:
            self._ending.stop_for_lack_of_time()

    async def _handle_while(self, condition: Callable[[], bool]) -> None:
        while condition() and not self._ending.is_abandoned:
            delivery = await self._local.inbox.get()
            self._cluster.step_down_if_replaced()
            self._recorder.happened_at = delivery.at
            self._handle(delivery)
            if delivery.number:
                delivery.host.state.handled = delivery.number
                if self._local.inbox.empty():  # Otherwise a later message or a tick will.
                    self._cluster.write_journal()

    def _handle(self, delivery: Delivery) -> None:
        state, recorder, host, name = self._state, self._recorder, delivery.host, delivery.name
        incarnation = state.incarnations.get(name or "")
        service = name if name in self._services.running else None
        if name and not (incarnation or service):
            return self._handle_for_spare(name, delivery)
        match message := delivery.message:
            # A replica dies and comes back, in this order. A timer calls `_restart` halfway.
            case Killed() if incarnation:
                self._replicas.remove_from_quorum(incarnation)
            case Exited(cause) if incarnation:
                self._exited(incarnation, host, cause)
            case HealthChecked(problem):
                self._health_checked(host, problem)
            case Started(pids) if incarnation:
                incarnation.pids[host.id] = pids
                self._replicas.log_start(incarnation)
            case StoreAddress() if incarnation:
                self._cluster.forward(incarnation, message)
            case Ready(cold_slot_seconds) if incarnation and delivery.rank == 0:
                self._ready(incarnation, cold_slot_seconds)
            case DeathNoticeWithdrawn(incarnation_id):
                self._notice_withdrawn(incarnation_id)
            case Healed(step) if incarnation:
                incarnation.holds(step, step)
                recorder.reported(incarnation.replica, message)
            case Restored() if incarnation:
                self._restored(incarnation, message)
            case Committed() if incarnation:
                self._committed(incarnation, message)

            # It trains.
            case Heartbeats() if incarnation:
                self._hangs.judge_replica(incarnation, host, message)
            case PhaseTimed(phase, seconds) if incarnation:
                self._hangs.durations.add(phase, seconds)
            case Metrics(step, values) if recorder.is_new(step, values):
                self._services.log_metrics(step, recorder.with_own_metrics(values))
            case Validated(step, loss):
                recorder.validated(step, loss)
            case CheckpointSaved() if incarnation:
                self._saved(incarnation.replica, message)
            case Ended() if incarnation:
                self._ended(incarnation, message)

            # It reports trouble.
            case Waiting(reason) if reason != state.waiting_for:
                state.waiting_for = reason
                recorder.write(events.Waiting(reason=reason))
            case NotFinite() | TransferFailed() if incarnation:
                recorder.reported(incarnation.replica, message)
            case Corrupt() if incarnation:
                incarnation.holds(0, 0)
                recorder.reported(incarnation.replica, message)
            case AuditFailed() if incarnation:
                self._convict(incarnation, message)
            case WentBack():
                self._went_back(message)
            case LinkBroken() if incarnation and not incarnation.has_injected_fault:
                self._cluster.quarantine_if_others_remain(host, "it cannot reach the other hosts")
            case CheckpointFailed() if incarnation:
                self._save_failed(incarnation.replica, message)
            case FaultInjected(number, step) if incarnation:
                incarnation.has_injected_fault = True
                self._injected(number, step)
            case TrainingFailed(reason):
                self._ending.fail(reason, self._last_detail)

            # The lighthouse and the metrics writer.
            case Started(pids) if service:
                recorder.write(events.ProcessStarted(process=service, pid=pids[0]))
            case Heartbeats() if service:
                self._hangs.judge_service(service, host, message)
            case Exited(cause) if service:
                self._service_exited(service, cause)

            # Whole hosts.
            case HostReady(job):
                self._host_ready(host, job)
            case HostUnfit(host_name, reason):
                self._host_unfit(host_name, reason)
            case Resumed():
                self._host_resumed(host, message)
            case KeeperChanged(address, is_in_use):
                host.state.keeper, host.state.is_keeper_in_use = address, is_in_use
                self._replicas.keepers.announce()
            case Evicted(notice):
                self._cluster.retire(host, notice)
                self._follow_deadlines()
            case LeaseBroken(reason, age):
                self._host_lost(host, reason, age)
            case AgentLost(reason) if host is not self._local:
                self._host_lost(host, reason, age=0.0)

            # The controller itself.
            case AgentLost(reason) if self._cluster.outlives_controller:
                raise SteppedDown(f"{reason}. The job's hosts go on without this controller")
            case AgentLost(reason):
                self._ending.lose_local_agent(reason)
            case SignalReceived(number, leaves_job=True):
                self._cluster.write_journal()
                why = signal.Signals(number).name
                raise SteppedDown(f"{why}: this controller leaves, and the job's hosts go on")
            case SignalReceived(number):
                self._ending.stop_on_signal(signal.Signals(number))
            case CannotContinue(reason):
                self._ending.fail(reason)
            case Warned(text):
                recorder.write(events.Warning(text=text))
            case TimerFired(call):
                call()

    def _handle_for_spare(self, name: str, delivery: Delivery) -> None:
        """The group may also have exited or been ended, or its host was lost."""
        spare, message = self._state.spares.get(name), delivery.message
        if isinstance(message, Exited):
            self._hangs.forget(name)
        if spare and isinstance(message, Heartbeats):
            self._hangs.judge_replica(spare, delivery.host, message)
        elif spare:
            self._replicas.spares.handle(spare, delivery.host, message, delivery.rank)

    # A replica dies and comes back.

    def _exited(self, incarnation: Incarnation, host: Host, cause: ExitCause | None) -> None:
        """Acts on the exit of an incarnation's ranks on one host, or on the loss of that host."""
        incarnation.exits.setdefault(host.id, cause)
        if cause:
            self._note_cause(incarnation, host, cause)
        is_gone = len(incarnation.exits) == len(incarnation.host_ids)
        if cause or is_gone:
            self._replicas.remove_from_quorum(incarnation)
        if not is_gone:
            return
        del self._state.incarnations[incarnation.id]
        self._hangs.forget(incarnation.id)
        self._stragglers.forget(incarnation.replica)
        if failure := incarnation.root_cause():
            host_id, root_cause = failure
            self._failed(incarnation, self._cluster.host(host_id), root_cause)
        elif not self._state.outcome:
            self._recorder.went_out(incarnation.replica)
            self._check_health(incarnation, delay=0.0)

    def _note_cause(self, incarnation: Incarnation, host: Host, cause: ExitCause) -> None:
        state = self._state
        if cause.kind is FailureKind.HANG:
            hang = f"replica {incarnation.replica} was {cause.summary}"
            self._last_detail = f"{hang}\n{cause.detail}"
            if state.outcome and incarnation.step > (state.saves.step or 0):
                state.saves.error = hang  # Until another replica has saved.
        elif cause.kind is not FailureKind.COMMUNICATOR:
            self._last_detail = cause.detail
        if cause.unkillable_pid:
            devices = incarnation.device_ranges[incarnation.host_ids.index(host.id)]
            reason = f"SIGKILL does not end process {cause.unkillable_pid} there"
            self._cluster.quarantine_devices(devices, reason)

    def _failed(self, incarnation: Incarnation, host: Host, cause: ExitCause) -> None:
        """Logs a failure, and arranges a restart unless it keeps coming back."""
        state, policy = self._state, self._replicas.restart_policy
        replica, is_hang = incarnation.replica, cause.kind is FailureKind.HANG
        if state.outcome and not (is_hang or incarnation.conviction):
            return
        log = log_path(Path(state.job.run_dir), replica, cause.rank)
        self._recorder.process_fault("trainer", replica, cause, log, host.name)
        if replica in state.size.retiring:  # It is not tried again, so it is no reason to give up.
            delay: float | None = 0.0
        elif is_hang:  # In a job that is ending too, so that the next replica's save gets longer.
            delay = policy.hung(replica, cause.signature)
        else:
            delay = policy.failed(replica, cause.signature, cause.kind in _EXCEPTION_KINDS)
        if state.outcome:
            return
        if delay is None and is_hang:
            self._ending.fail(f"the same hang keeps coming back: {cause.summary}", cause.detail)
        elif delay is None:
            self._ending.fail("the same failure keeps coming back:", cause.detail or cause.summary)
        else:
            # The cluster has already counted a lost host.
            if not incarnation.has_injected_fault and cause.kind is not FailureKind.HOST_LOST:
                self._cluster.count_failure(host)
            self._check_health(incarnation, delay)

    def _check_health(self, incarnation: Incarnation, delay: float) -> None:
        """Has the hosts checked. The restart follows `delay` seconds after the last answer."""
        self._pending_restarts.append(
            _PendingRestart(incarnation, set(incarnation.host_ids), delay)
        )
        for host in self._cluster.hosts_of(incarnation):
            if self._cluster.has(host):
                host.send(CheckHealth())
            else:
                self._health_checked(host)

    def _health_checked(self, host: Host, problem: str | None = None) -> None:
        if problem:
            self._cluster.failed_health_check(host, problem)
        for pending in list(self._pending_restarts):
            pending.unchecked_hosts.discard(host.id)
            if not pending.unchecked_hosts:
                self._pending_restarts.remove(pending)
                self._local.call_later(pending.delay, partial(self._restart, pending.incarnation))

    def _restart(self, incarnation: Incarnation) -> None:
        """Frees the devices, and starts the replica again if it is wanted and there is room."""
        if self._state.outcome:  # A replica that saves a snapshot may have taken the devices.
            return
        for devices in reversed(incarnation.device_ranges):
            self._cluster.give_back(devices)
        self._state.size.vacate(incarnation.replica)
        self._replicas.adjust(vacated=incarnation)

    def _ready(self, incarnation: Incarnation, cold_slot_seconds: float) -> None:
        if incarnation.stage is not Stage.STARTING:
            return
        incarnation.stage = Stage.READY
        self._replicas.warm_up_policy.add_cold_slot(cold_slot_seconds)
        self._services.withdraw_death_notice(incarnation.replica, incarnation.id)
        seconds, durations = time.monotonic() - incarnation.started_at, self._hangs.durations
        if durations.longest(Phase.START) is None and self._cluster.waits_for_laggards:
            wait = wait_for_laggards(self._state.job.hang_timeout, seconds)
            self._local.call_later(wait, self._replicas.go_on_without_laggards)
        durations.add(Phase.START, seconds)

    def _notice_withdrawn(self, incarnation_id: str) -> None:
        incarnation = self._state.incarnations.get(incarnation_id)
        if incarnation and incarnation.stage is Stage.READY and not incarnation.is_leaving:
            self._replicas.admit(incarnation)

    def _restored(self, incarnation: Incarnation, restored: Restored) -> None:
        step = restored.step
        incarnation.holds(step, step)
        self._hangs.saved(step)
        self._services.metrics_are_resumed |= step > 0
        self._was_finished_before = restored.finished
        self._state.snapshot_step = step if restored.from_snapshot else 0
        if not restored.from_snapshot:
            self._state.saves.step = step or None
        self._recorder.reported(incarnation.replica, restored)
        self._go_back_to(step)

    def _committed(self, incarnation: Incarnation, commit: Committed) -> None:
        state, replicas, step = self._state, self._replicas, commit.step
        incarnation.holds(step, commit.previous_step)
        self._last_detail = ""
        # Anything older is a second copy, or the last commit of a replica that was left behind.
        if (commit.term, step) > (state.term, state.step):
            state.waiting_for = None
            self._go_back_to(commit.previous_step)
            state.term, state.step = commit.term, step
            if commit.snapshot_step > state.snapshot_step:
                self._hangs.saved(commit.snapshot_step)
            self._recorder.committed(commit)
        self._recorder.took_part(incarnation.replica, step)
        replicas.restart_policy.committed(incarnation.replica, step)
        for fault in list(state.drill.values()):
            if fault.kind == "lighthouse_kill" and fault.step <= step:
                self._injected(fault.number, step)
                self._services.kill_lighthouse()
        if not incarnation.has_committed:
            incarnation.has_committed = True
            # Only now, so that the new processes do not slow this replica's own start.
            replicas.prepare_trainers(self._cluster.hosts_of(incarnation))
        state.holders = commit.replicas
        if commit.slot_seconds:
            self._slot_seconds = commit.slot_seconds
            replicas.warm_up_policy.add_slot(commit.slot_seconds)
            self._judge_speed(incarnation, commit.slot_seconds)

    # What else a replica reports.

    def _went_back(self, news: WentBack) -> None:
        state = self._state
        state.spoiled_term = max(state.spoiled_term, news.spoiled_term)
        self._replicas.keepers.announce()
        if news.term >= state.term:
            state.saves.step, state.snapshot_step = news.step or None, 0
            self._go_back_to(news.step)

    def _go_back_to(self, step: int) -> None:
        """Makes `step` the job's step, and logs a rewind if that undoes committed steps."""
        if step < self._state.step:  # Promise 6: progress is never dropped silently.
            self._recorder.rewound(step)
            self._services.rewind_metrics(step)
        self._state.step = step

    def _judge_speed(self, incarnation: Incarnation, slot_seconds: float) -> None:
        """Reports a slow replica, and moves it if there are spare hosts to move it to."""
        if not (slowness := self._stragglers.add(incarnation.replica, slot_seconds)):
            return
        times, hosts = slowness.times, self._cluster.hosts_of(incarnation)
        if not incarnation.is_reported_slow:
            incarnation.is_reported_slow = True
            self._recorder.write(events.Slow(replica=incarnation.replica, times=round(times, 2)))
        # A spare that works counts too: its replica then stands in for this one.
        spare_hosts = self._cluster.usable_hosts - self._state.size.wanted * len(hosts)
        if slowness.is_worth_moving and spare_hosts >= len(hosts):
            for host in hosts:
                self._cluster.quarantine(host, f"its replica was {times:.1f} times slower")

    def _saved(self, replica: int, saved: CheckpointSaved) -> None:
        if not saved.seconds and saved.step == self._state.saves.step:
            return
        self._hangs.saved(saved.step)
        self._hangs.durations.add(Phase.CHECKPOINT, saved.seconds)
        self._replicas.restart_policy.saved()
        self._state.saves.seconds = max(self._state.saves.seconds, saved.seconds)
        self._state.saves.step, self._state.saves.error = saved.step, ""
        self._recorder.reported(replica, saved)

    def _save_failed(self, replica: int, failure: CheckpointFailed) -> None:
        saves = self._state.saves
        # A try every few seconds must not flood the log and the console.
        if (failure.step, failure.cause) != (saves.failed_step, saves.error):
            self._recorder.reported(replica, failure)
        self._ending.save_failed(failure.step, failure.cause)

    def _ended(self, incarnation: Incarnation, ended: Ended) -> None:
        incarnation.has_ended = True
        self._replicas.remove_from_quorum(incarnation)
        if ended.finished:
            self._state.saves.error = ended.save_error
            self._ending.finish(None if self._was_finished_before else ended.checksum)

    def _convict(self, incarnation: Incarnation, failure: AuditFailed) -> None:
        """Has a faulty replica replaced, and holds that against its devices."""
        state, ranges, text = self._state, incarnation.device_ranges, failure.text
        if failure.rank is not None:
            ranges = [ranges[failure.rank * len(ranges) // state.job.ranks]]
        elif state.job.ranks > 1:
            text += ". It is not known which of its ranks is at fault"
        kind = FailureKind.WRONG_RESULT
        cause = ExitCause(rank=failure.rank or 0, kind=kind, summary=text, signature=kind.value)
        incarnation.conviction = ranges[0].host_id, cause
        self._replicas.remove_from_quorum(incarnation)
        drills = [
            fault.number
            for fault in state.drill.values()
            if (fault.kind, fault.replica) == ("wrong_result", incarnation.replica)
            if fault.number in self._logged_faults
        ]
        for number in drills:
            del state.drill[number]
        if drills or incarnation.has_injected_fault:
            return
        for devices in ranges:
            self._cluster.count_wrong_result(devices)
        if reason := self._cluster.shortage():
            self._ending.fail(reason)

    def _injected(self, number: int, step: int) -> None:
        if (fault := self._state.drill.get(number)) and number not in self._logged_faults:
            self._recorder.injected(fault, step)
            if fault.kind in LASTING_KINDS:  # A replacement gets it too.
                self._logged_faults.add(number)
            else:
                del self._state.drill[number]

    # Services and hosts.

    def _service_exited(self, name: str, cause: ExitCause | None) -> None:
        self._hangs.forget(name)
        self._services.running.remove(name)
        if cause and self._is_running():
            will_restart = self._services.restart_after(name, cause)
            if name == LIGHTHOUSE and not will_restart:  # A job can do without its metrics.
                self._has_lost_the_lighthouse = True
                self._ending.fail("the lighthouse keeps failing", cause.detail)
                self._ending.dismiss_replicas()  # One may have been started in order to save.

    def _host_ready(self, host: Host, job: JobSpec) -> None:
        if not self._cluster.has_layout:
            self._cluster.has_layout = True
            self._replicas.set_job(job)
            self._recorder.write(events.Layout(ranks=job.ranks, description=job.description))
            if self._state.size.wanted > job.units:  # It was scaled by the controller's layout.
                text = f"on these hosts a step has work for only {job.units} replicas"
                self._recorder.write(events.Warning(text=text))
                self._replicas.scale(job.units)
        for warning in (each for each in job.warnings if each not in self._host_warnings):
            self._host_warnings.add(warning)
            self._recorder.write(events.Warning(text=warning))
        self._cluster.add(host)
        if job.host_traits != (expected := self._state.job.host_traits):
            reason = f"it has {job.host_traits}, but the job began with {expected}"
            self._cluster.quarantine(host, reason)
            return
        self._recorder.write(events.HostJoined(host=host.name))
        self._replicas.start_keeper(host)
        self._replicas.prepare_trainers([host])
        self._replicas.adjust()

    def _host_unfit(self, name: str, reason: str) -> None:
        self._recorder.write(events.Quarantined(host=name, reason=reason))
        limit = min(_MAX_UNFIT_HOSTS, self._state.job.cluster.wanted_hosts)
        if not self._cluster.has_layout and len(self._state.quarantined) >= limit:
            self._ending.fail(f"no host can run this job: {reason}")

    def _host_resumed(self, host: Host, resumed: Resumed) -> None:
        """Settles where an adopted host's processes differ from the journal's."""
        for incarnation in self._state.on(host.id):
            if incarnation.id not in resumed.names and host.id not in incarnation.exits:
                self._exited(incarnation, host, None)
        for spare in list(self._state.spares.values()):
            if host.id in spare.host_ids and spare.id not in resumed.names:
                self._replicas.spares.end(spare)
        for name in set(resumed.names).difference(self._state.incarnations, self._state.spares):
            host.send(SendSignal(name, signal.SIGTERM) if name in resumed.admitted else Kill(name))
        self._cluster.answered(host)

    def _host_lost(self, host: Host, reason: str, age: float) -> None:
        self._cluster.lose(host, reason)
        self._health_checked(host)  # No answer will come.
        for incarnation in self._state.on(host.id):
            if host.id not in incarnation.exits:
                cause = ExitCause(
                    rank=incarnation.host_ids.index(host.id) * self._replicas.ranks_per_host,
                    kind=FailureKind.HOST_LOST,
                    summary=f"host {host.name} was lost: {reason}",
                    signature="host lost",
                    age=age,
                )
                self._exited(incarnation, host, None if incarnation.has_ended else cause)

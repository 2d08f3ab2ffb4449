"""One controller's time with a job: sets up the supervisor, and logs the first and last event."""

import asyncio
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from titan_elastic.config import ConfigError
from titan_elastic.controller.alerts import Alerts
from titan_elastic.controller.cluster import Cluster, OneMachine, Workers
from titan_elastic.controller.connector import Connector, make_launcher
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.host import CannotContinue, Host, SignalReceived
from titan_elastic.controller.log_tail import following, log_path, ranks_to_show
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.succession import HeldEpoch
from titan_elastic.controller.supervisor import Supervisor
from titan_elastic.controller.upkeep import maintaining
from titan_elastic.ipc import tls
from titan_elastic.ipc.agent_messages import AgentLost, ExitCause, Exited, Forward, StartRanks
from titan_elastic.ipc.child_messages import RankAssignment, StoreAddress
from titan_elastic.ipc.journal import JobState, Outcome
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.job import events, launch_record, run_lock
from titan_elastic.job.epochs import Epoch
from titan_elastic.job.spec import JobSpec, LaunchSpec
from titan_elastic.report.console import Console
from titan_elastic.report.formatting import printable
from titan_elastic.report.prometheus import Exporter

# The name of the ranks of a job without fault tolerance.
_PLAIN_GROUP = "unsupervised"
# So many of the earlier launches' saves tell how long the next will take.
_SAVES_TIMED = 5
# From this on, an exit code tells of a signal, whose sender will not wait long.
_SIGNALLED = 128
_POLL_INTERVAL, _POLLS_BEFORE_SAYING_SO = 0.1, 20


@dataclass(frozen=True)
class OnCluster:
    """What only the controller of a job on a cluster has."""

    held: HeldEpoch
    certificate: tls.Certificate
    # The user's environment, before Monarch's variables are added to it.
    environment: dict[str, str]


async def run_job(
    host: Host, spec: LaunchSpec, state: JobState, claim: run_lock.Lock | OnCluster
) -> int:
    """Runs a fault-tolerant job in the folder that `claim` is on, and returns the exit code.

    Raises SteppedDown if the job goes on without this controller.
    """
    run_dir = Path(state.job.run_dir)
    on_cluster = claim if isinstance(claim, OnCluster) else None
    holder = claim.held if isinstance(claim, OnCluster) else claim
    log, outcome = EventLog(run_dir, host.warn), None
    earlier = [each.seconds for each in log.events if isinstance(each, events.Checkpoint)]
    state.saves.seconds = state.saves.seconds or max(earlier[-_SAVES_TIMED:], default=0.0)
    on_lock_lost = partial(host.post, CannotContinue(run_lock.in_use(run_dir)))
    with _open_alerts(state.job, host) as alerts:
        try:
            async with maintaining(run_dir, holder, log, host.warn, on_lock_lost, state.is_adopted):
                with _open_recorder(state, host, log, alerts) as recorder:
                    cluster = await _open_cluster(host, spec, state, recorder, on_cluster)
                    if on_cluster and state.is_adopted:
                        _record_adoption(recorder, state, on_cluster.held.epoch)
                    else:
                        launch_record.write(run_dir, spec.source, spec.trainer, spec.script)
                        _record_start(recorder, state.job, is_on_cluster=on_cluster is not None)
                    outcome = await _supervise(host, spec, state, cluster, recorder)
        finally:
            if on_cluster:
                on_cluster.held.close(has_ended=outcome is not None)
        if isinstance(claim, run_lock.Lock):  # `stop` waits for this, and a command may call it.
            claim.close()
        if alerts and outcome.code < _SIGNALLED and not state.may_end_unsaved:
            await _wait_for_checkpoint_commands(host, alerts)
    await cluster.leave_scheduler(outcome)  # Last, since that may end this process.
    return outcome.code


async def _open_cluster(
    host: Host, spec: LaunchSpec, state: JobState, recorder: Recorder, on_cluster: OnCluster | None
) -> Cluster:
    """Await nothing between this and `Supervisor.run`: the connector's tasks would begin."""
    if not on_cluster:
        return OneMachine(state, recorder, host)
    held, certificate, environment = on_cluster.held, on_cluster.certificate, on_cluster.environment
    launcher = await asyncio.to_thread(
        make_launcher, state, held.epoch.is_interim, environment, host.address
    )
    connector = Connector(launcher, host, certificate, environment, spec, state, held)
    return Workers(state, recorder, connector, held)


async def _supervise(
    host: Host, spec: LaunchSpec, state: JobState, cluster: Cluster, recorder: Recorder
) -> Outcome:
    run_dir, ranks = Path(state.job.run_dir), ranks_to_show(default="")

    def shown_logs(replicas: Iterable[int]) -> list[Path]:
        return [log_path(run_dir, replica, rank) for replica in replicas for rank in ranks]

    has_orphans = True
    try:
        # Only here, so that the summary comes last.
        async with following(shown_logs(range(state.job.replicas))) as follow:
            outcome = await Supervisor(
                state, host, cluster, spec, recorder, lambda replicas: follow(shown_logs(replicas))
            ).run()
        has_orphans = outcome.has_orphans
    finally:
        # As if this process had been killed. On one machine the trainers then save and exit, and
        # on a cluster they go on.
        if has_orphans:
            host.abandon()
            cluster.abandon()
        else:
            await cluster.close()
    cluster.step_down_if_replaced(look_now=True)
    recorder.happened_at = None
    recorder.write(
        events.JobEnded(
            outcome=outcome.name,
            step=state.step,
            faults=state.faults,
            restarts=state.restarts,
            checksum=outcome.checksum,
            checksum_version=events.CHECKSUM_VERSION,
            saved_step=state.saves.step,
            reason=outcome.reason,
            detail=outcome.detail,
        )
    )
    return outcome


async def _wait_for_checkpoint_commands(host: Host, alerts: Alerts) -> None:
    """The last checkpoint is the one that an evaluation must not miss."""
    for waited in itertools.count():
        is_done = not alerts.has_checkpoints_left
        if waited == _POLLS_BEFORE_SAYING_SO and not is_done:
            print("waiting for the on_event command of a checkpoint. Ctrl-C ends it", flush=True)
        try:
            delivery = await asyncio.wait_for(host.inbox.get(), _POLL_INTERVAL)
        except TimeoutError:
            if is_done:
                return
            continue
        match delivery.message:
            case SignalReceived():
                return
            case Warned(text):  # The event log has ended.
                print(printable(f"WARNING {text}"), flush=True)


def _record_adoption(recorder: Recorder, state: JobState, epoch: Epoch) -> None:
    recorder.replay_log()
    recorder.write(
        events.Adopted(
            epoch=epoch.number,
            host=epoch.host,
            pid=os.getpid(),
            interim=epoch.is_interim,
            step=state.step,
        )
    )


def _record_start(recorder: Recorder, job: JobSpec, is_on_cluster: bool) -> None:
    description, warnings = job.description, job.warnings
    if is_on_cluster:  # Those describe this host. The first worker's host will give its own.
        hosts, launcher = job.cluster.wanted_hosts, job.cluster.launcher
        description, warnings = [f"{job.replicas} replicas on {hosts} hosts, by {launcher}"], []
    recorder.write(
        events.JobStarted(
            pid=os.getpid(),
            ranks=None if is_on_cluster else job.ranks,
            run_dir=job.run_dir,
            group_size=job.group_size,
            replicas=job.replicas,
            steps=job.steps,
            description=description,
            name=job.title,
            checkpoint_dir=job.checkpoint_dir if job.saves_checkpoints else None,
            batch_ramp=job.batch_ramp or UNSET,
            settings=job.settings,
        )
    )
    for warning in warnings:
        recorder.write(events.Warning(text=warning))


@contextmanager
def _open_recorder(
    state: JobState, host: Host, log: EventLog, alerts: Alerts | None
) -> Iterator[Recorder]:
    job = state.job
    with ExitStack() as stack:
        exporter = None
        try:
            if port := job.prometheus_port:
                exporter = stack.enter_context(closing(Exporter(host.address, port)))
        except ConfigError as error:
            if not state.is_adopted:
                raise
            host.warn(str(error))  # A frozen controller may have the port, and the job needs one.
        console = stack.enter_context(closing(Console(sys.stdout, job.log_interval)))
        yield Recorder(state, log, console, exporter, alerts)


def _open_alerts(job: JobSpec, host: Host) -> AbstractContextManager[Alerts | None]:
    if not job.on_event:
        return nullcontext()
    loop, fields = asyncio.get_running_loop(), {"job": job.title, "run_dir": job.run_dir}
    return closing(
        Alerts(job.on_event, fields, lambda text: loop.call_soon_threadsafe(host.warn, text))
    )


async def run_plain_job(host: Host, spec: LaunchSpec, job: JobSpec) -> int:
    """Runs a job with `fault_tolerance.enable = false`, and returns the exit code."""
    run_dir = Path(job.run_dir)
    logs = [log_path(run_dir, 0, rank) for rank in ranks_to_show(default="0")]
    on_lock_lost = partial(host.post, CannotContinue(run_lock.in_use(run_dir)))
    with closing(run_lock.claim(run_dir, host.warn)) as lock:
        async with maintaining(run_dir, lock, None, host.warn, on_lock_lost), following(logs):
            launch_record.write(run_dir, spec.source, spec.trainer, spec.script)
            return await _run_ranks_once(host, spec, job)


async def _run_ranks_once(host: Host, launch: LaunchSpec, job: JobSpec) -> int:
    assignments = tuple(
        RankAssignment(
            replica=0,
            rank=rank,
            device=rank,
            host=host.address,
            log=str(log_path(Path(job.run_dir), 0, rank)),
        )
        for rank in range(job.ranks)
    )
    launch = replace(launch, ranks=job.ranks)
    host.send(StartRanks(_PLAIN_GROUP, launch, assignments, report_heartbeats=False))
    while True:
        match message := (await host.inbox.get()).message:
            case StoreAddress():
                host.send(Forward(_PLAIN_GROUP, message))
            case SignalReceived(number):
                return 128 + number
            case Warned(text):
                print(f"WARNING {text}", file=sys.stderr)
            case AgentLost(reason) | CannotContinue(reason):
                print(reason, file=sys.stderr)
                return 1
            case Exited(ExitCause() as cause):
                print(f"rank {cause.rank} failed: {cause.summary}", file=sys.stderr)
                return 1
            case Exited():
                return 0

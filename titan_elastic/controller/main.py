"""The controller's entry: checks a job, runs it to its end, and returns the exit code."""

import asyncio
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from titan_elastic.config import ConfigError
from titan_elastic.controller.agent_client import AgentClient, this_machine, use_tls
from titan_elastic.controller.cluster import make_launcher, peek_setting, runs_on_other_hosts
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.host_connector import HostConnector
from titan_elastic.controller.inbox import CannotContinue, SignalReceived
from titan_elastic.controller.log_tail import following, log_path, ranks_to_show
from titan_elastic.controller.preflight import CheckInterrupted, check_job
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.supervisor import Supervisor
from titan_elastic.controller.unsupervised import run_unsupervised
from titan_elastic.controller.upkeep import maintaining
from titan_elastic.ipc import tls
from titan_elastic.ipc.child_messages import CheckJob
from titan_elastic.ipc.network import LOOPBACK, Interface, find_interface
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.job import events, run_lock
from titan_elastic.job.source import JobSource
from titan_elastic.job.spec import JobSpec, LaunchSpec
from titan_elastic.report.console import Console
from titan_elastic.report.prometheus import Exporter


@dataclass(frozen=True)
class _Surroundings:
    """What the controller settles before Monarch starts."""

    # The user's environment, before Monarch's variables are added to it.
    environment: dict[str, str]
    interface: Interface
    # The controller's certificate. It is None unless the job runs on a cluster.
    certificate: tls.Identity | None


def launch(
    source: JobSource,
    trainer: str,
    script: str,
    dry_run: bool,
    afterwards: Callable[[Path], None],
) -> int:
    """Runs a job with this process as its controller, and returns the exit code.

    `afterwards` is given the run folder once a fault-tolerant job has ended. Raises ConfigError if
    the job cannot start.
    """
    spec = LaunchSpec(source=source, trainer=trainer, script=script, ranks=_ngpu())
    environment, interface, certificate = dict(os.environ), LOOPBACK, None
    with ExitStack() as stack:
        if runs_on_other_hosts(source) and not dry_run:
            interface = find_interface(peek_setting(source, "interface"))
            tls.make_authority()
            certificate = stack.enter_context(tls.identity(interface.address))
            use_tls(certificate, interface)
        surroundings = _Surroundings(environment, interface, certificate)
        try:
            return asyncio.run(_check_and_run(spec, surroundings, dry_run, afterwards))
        except CheckInterrupted as interruption:
            if text := str(interruption).rstrip():
                print(text, file=sys.stderr if interruption.code else sys.stdout)
            return interruption.code
        except ConnectionError as error:
            raise ConfigError(str(error)) from None


async def _check_and_run(
    spec: LaunchSpec,
    surroundings: _Surroundings,
    dry_run: bool,
    afterwards: Callable[[Path], None],
) -> int:
    async with this_machine(surroundings.interface, surroundings.environment) as host:
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, host.post, SignalReceived(number))
        job = await check_job(host, CheckJob(spec, dry_run=dry_run))
        if dry_run:
            print(*job.description, sep="\n")
            for text in *job.warnings, *job.problems:
                print(f"on this machine: {text}")
            return 0
        if job.problems and not surroundings.certificate:  # On a cluster, this host does not train.
            raise ConfigError(job.problems[0])
        code = await _run_in_folder(host, spec, job, surroundings)
        if job.is_fault_tolerant:
            try:
                afterwards(Path(job.run_dir))
            except ConfigError as error:
                print(f"WARNING {error}", file=sys.stderr)
        return code


async def _run_in_folder(
    host: AgentClient, spec: LaunchSpec, job: JobSpec, surroundings: _Surroundings
) -> int:
    """Claims the run folder, and runs the job in it."""

    def warn(text: str) -> None:
        host.post(Warned(text))

    run_dir = Path(job.run_dir)
    ranks = ranks_to_show(default="" if job.is_fault_tolerant else "0")

    def logs(replicas: Iterable[int]) -> list[Path]:
        return [log_path(run_dir, replica, rank) for replica in replicas for rank in ranks]

    on_lock_lost = partial(host.post, CannotContinue(run_lock.in_use(run_dir)))
    with closing(run_lock.claim(run_dir, warn)) as lock:
        log = EventLog(run_dir, warn) if job.is_fault_tolerant else None
        async with maintaining(run_dir, lock, log, warn, on_lock_lost):
            if not log:
                async with following(logs([0])):
                    return await run_unsupervised(host, spec, job)
            with _open_recorder(job, host.address, log) as recorder:
                return await _supervise(host, spec, job, surroundings, recorder, logs)


async def _supervise(
    host: AgentClient,
    spec: LaunchSpec,
    job: JobSpec,
    surroundings: _Surroundings,
    recorder: Recorder,
    shown_logs: Callable[[Iterable[int]], list[Path]],
) -> int:
    """Runs a fault-tolerant job, from its first event to its last."""
    spec = replace(
        spec,
        group_size=job.group_size,
        launch_id=secrets.token_hex(4),
        secret=secrets.token_hex(32),
        lighthouse=f"{host.address}:{await host.reserve_port()}",
    )
    connector = None
    if certificate := surroundings.certificate:
        launcher = await asyncio.to_thread(make_launcher, job)
        environment = surroundings.environment
        connector = HostConnector(launcher, host, certificate, environment, spec, job.cluster)
    _record_start(recorder, job, is_on_cluster=connector is not None)
    supervisor = Supervisor(host, connector, spec, job, recorder)
    has_orphans = True
    try:
        # Only here, so that the summary comes last.
        async with following(shown_logs(range(job.replicas))) as follow:
            recorder.on_resize = lambda replicas: follow(shown_logs(replicas))
            outcome = await supervisor.run()
        has_orphans = outcome.has_orphans
    finally:
        if has_orphans:  # As if this process had been killed: the trainers save, and then exit.
            host.abandon()
        elif connector:
            await connector.close()
    recorder.happened_at = None
    recorder.write(
        events.JobEnded(
            outcome=outcome.name,
            step=recorder.step,
            faults=recorder.faults,
            restarts=supervisor.restarts,
            checksum=outcome.checksum,
            saved_step=supervisor.saved_step,
            reason=outcome.reason,
            detail=outcome.detail,
        )
    )
    return outcome.code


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
        )
    )
    for warning in warnings:
        recorder.write(events.Warning(text=warning))


def _ngpu() -> int:
    """Returns NGPU, or zero. TorchTitan's run_train.sh gives the size of one replica in it."""
    text = os.environ.get("NGPU") or "0"
    if not text.isdecimal():
        raise ConfigError(f"NGPU is {text!r}, but must be a whole number")
    return int(text)


@contextmanager
def _open_recorder(job: JobSpec, address: str, log: EventLog) -> Iterator[Recorder]:
    port = job.prometheus_port
    with ExitStack() as stack:
        exporter = stack.enter_context(closing(Exporter(address, port))) if port else None
        console = stack.enter_context(closing(Console(sys.stdout, job.log_interval)))
        yield Recorder(log, console, exporter)

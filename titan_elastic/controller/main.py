"""The controller's entry: checks a job, starts or adopts it, and returns the exit code."""

import asyncio
import errno
import os
import secrets
import signal
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from titan_elastic.config import ConfigError
from titan_elastic.controller import succession
from titan_elastic.controller.host import Host, SignalReceived, this_machine, use_tls
from titan_elastic.controller.launchers.slurm import check_is_same_allocation
from titan_elastic.controller.log_tail import ranks_to_show
from titan_elastic.controller.preflight import (
    CheckInterrupted,
    check_job,
    check_peeked_settings,
    peek_setting,
    runs_on_other_hosts,
)
from titan_elastic.controller.run import OnCluster, run_job, run_plain_job
from titan_elastic.controller.succession import STEPPED_DOWN, HeldEpoch, SteppedDown
from titan_elastic.ipc import journal, tls
from titan_elastic.ipc.child_messages import CheckJob
from titan_elastic.ipc.journal import JobState
from titan_elastic.ipc.network import LOOPBACK, Interface, find_controllers_interface, reserve_port
from titan_elastic.job import epochs, presence, run_folder, run_lock
from titan_elastic.job.code import snapshot
from titan_elastic.job.spec import JobSource, JobSpec, LaunchSpec
from titan_elastic.protocol.digest import digest
from titan_elastic.report.history import read_history
from titan_elastic.report.status import status_of
from titan_elastic.version import __version__

# For this long, a launch tries a run folder whose server is out.
_OUTAGE_SECONDS, _OUTAGE_INTERVAL = 300.0, 5.0


@dataclass(frozen=True)
class RunOptions:
    """The flags of `titan-elastic run` that are not TorchTitan's."""

    dry_run: bool = False
    leave_on_sigterm: bool = False
    requeue: bool = False


@dataclass(frozen=True)
class _Surroundings:
    """What the controller settles before Monarch starts."""

    # The user's environment, before Monarch's variables are added to it.
    environment: dict[str, str]
    interface: Interface
    # The controller's certificate. It is None unless the job runs on a cluster.
    certificate: tls.Certificate | None


def launch(
    source: JobSource,
    trainer: str,
    script: str,
    options: RunOptions,
    afterwards: Callable[[Path], None],
) -> int:
    """Runs a job with this process as its controller, and returns the exit code.

    `afterwards` is given the run folder once a fault-tolerant job has ended. Raises ConfigError if
    the job cannot start.
    """
    spec = LaunchSpec(
        source=source, trainer=trainer, script=script, ranks=_ngpu(), secret=secrets.token_hex(32)
    )
    environment, interface, certificate = dict(os.environ), LOOPBACK, None
    with ExitStack() as stack:
        if runs_on_other_hosts(source) and not options.dry_run:
            interface = find_controllers_interface(peek_setting(source, "interface"))
            tls.make_authority()
            certificate = stack.enter_context(tls.identity(interface.address))
            use_tls(certificate, interface)
        surroundings = _Surroundings(environment, interface, certificate)
        try:
            return asyncio.run(_check_and_run(spec, surroundings, options, afterwards))
        except CheckInterrupted as interruption:
            if text := str(interruption).rstrip():
                print(text, file=sys.stderr if interruption.code else sys.stdout)
            return interruption.code
        except SteppedDown as reason:
            print(f"titan-elastic: {reason}", file=sys.stderr)
            return STEPPED_DOWN
        except ConnectionError as error:
            raise ConfigError(str(error)) from None


async def _check_and_run(
    spec: LaunchSpec,
    surroundings: _Surroundings,
    options: RunOptions,
    afterwards: Callable[[Path], None],
) -> int:
    code = snapshot.take(surroundings.environment, os.getcwd(), spec.script)
    async with this_machine(surroundings.interface, surroundings.environment, code) as host:
        loop = asyncio.get_running_loop()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
            may_leave = options.leave_on_sigterm and number != signal.SIGINT
            loop.add_signal_handler(number, host.post, SignalReceived(number, may_leave))
        job = await check_job(
            host,
            CheckJob(spec, dry_run=options.dry_run),
            on_code_use=lambda use: host.use_code(snapshot.extended(code, use)),
        )
        if host.code.is_incomplete:
            print(f"WARNING {snapshot.TOO_LARGE}", file=sys.stderr)
        if options.dry_run:
            print(*job.description, sep="\n")
            for text in *job.warnings, *job.problems:
                print(f"on this machine: {text}")
            return 0
        check_peeked_settings(spec.source, job)
        if options.leave_on_sigterm and not surroundings.certificate:
            raise ConfigError(
                "--leave-on-sigterm needs a job on a cluster: set fault_tolerance.launcher"
            )
        is_allocated = job.cluster.launcher == "slurm" and "SLURM_JOB_ID" in os.environ
        if options.requeue and not is_allocated:
            raise ConfigError('--requeue needs launcher = "slurm", inside the job of an sbatch')
        if job.problems and not surroundings.certificate:  # On a cluster, this host does not train.
            raise ConfigError(job.problems[0])
        ranks_to_show(default="")  # A malformed LOG_RANK is refused before the folder is touched.
        if not job.is_fault_tolerant:
            return await run_plain_job(host, spec, job)
        if options.leave_on_sigterm and (state := _collect_ending(spec, job)):
            print(f"the job has {state} while it had no controller. Run this again to start anew")
            return 0
        exit_code = await _run_fault_tolerant(host, spec, job, surroundings, options)
        try:
            afterwards(Path(job.run_dir))
        except ConfigError as error:
            print(f"WARNING {error}", file=sys.stderr)
        return exit_code


async def _run_fault_tolerant(
    host: Host, spec: LaunchSpec, job: JobSpec, surroundings: _Surroundings, options: RunOptions
) -> int:
    with reserve_port(host.address) as port_holder:
        spec = replace(
            spec,
            group_size=job.group_size,
            launch_id=secrets.token_hex(4),
            lighthouse="{}:{}".format(*port_holder.getsockname()),
        )
        if not surroundings.certificate:
            with closing(run_lock.claim(Path(job.run_dir), host.warn)) as lock:
                return await run_job(host, spec, JobState.at_launch(job, spec.launch_id), lock)

        context = surroundings.certificate.context(ssl.Purpose.SERVER_AUTH)
        held, state = await _despite_outages(
            host, job, partial(_take_epoch, host, spec, job, context)
        )
        state.requeues |= options.requeue
        launch_id = state.launch_id
        secret = tls.launch_secret(launch_id)
        spec = replace(spec, launch_id=launch_id, secret=secret, journal_dir=str(held.folder))
        cluster = OnCluster(held, surroundings.certificate, surroundings.environment)
        try:
            return await run_job(host, spec, state, cluster)
        except ConfigError:
            held.close(has_ended=not state.is_adopted)
            raise


def _collect_ending(spec: LaunchSpec, job: JobSpec) -> str:
    """Returns "finished" or "stopped", once, if an interim controller has ended this job so.

    A controller that its scheduler brings back too late must not launch the job again.
    """
    folder = presence.folder_of(Path(job.run_dir))
    with suppress(OSError, ConfigError):
        last = epochs.look(folder)
        if not (last.has_ended and last.epoch and last.epoch.is_interim):
            return ""
        state: str = status_of(read_history(Path(job.run_dir)))["state"]
        if last.epoch.command_digest == _command_digest(spec) and state in ("finished", "stopped"):
            epochs.take(folder, replace(last.epoch, number=last.number + 1, is_interim=False))
            epochs.end(folder, last.number + 1)
            return state
    return ""


def _command_digest(spec: LaunchSpec) -> str:
    return digest(spec.source.text, spec.source.flags, spec.trainer)


async def _despite_outages(
    host: Host, job: JobSpec, take_epoch: Callable[[], Awaitable[tuple[HeldEpoch, JobState]]]
) -> tuple[HeldEpoch, JobState]:
    """Tries again while the run folder fails, since a scheduler takes a refusal for final."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return await take_epoch()
        except OSError as error:
            if not run_folder.is_passing(error) or time.monotonic() > deadline:
                raise ConfigError(run_lock.cannot_write(Path(job.run_dir), error)) from None
            print(f"WARNING {job.run_dir}: {error.strerror}. Trying again", file=sys.stderr)
            await succession.pause(host.inbox, _OUTAGE_INTERVAL)


async def _take_epoch(
    host: Host, spec: LaunchSpec, job: JobSpec, context: ssl.SSLContext
) -> tuple[HeldEpoch, JobState]:
    """Begins a launch in the run folder, or adopts the one that runs there with no controller."""
    run_dir = Path(job.run_dir)
    folder, present_code = presence.folder_of(run_dir), host.code
    run_folder.check(run_dir)
    while True:
        number, live = await succession.find_live_job(job, host.inbox, context)
        epoch = epochs.Epoch(
            number=number + 1,
            launch_id=live.epoch.launch_id if live else spec.launch_id,
            version=__version__,
            command_digest=_command_digest(spec),
            host=socket.gethostname(),
            lighthouse=spec.lighthouse,
        )
        if not live:
            host.use_code(present_code)
            signs = presence.read(folder)
            run_lock.clear(run_dir, [each for each in signs if not each.epoch])
            if epochs.take(folder, epoch):
                succession.begin_launch(folder, epoch.launch_id)
                state = JobState.at_launch(job, epoch.launch_id, epoch.number)
                presence.remove(folder, signs)
                return HeldEpoch(folder, epoch), state
            continue
        succession.check_adoption(run_dir, live, epoch)
        if not (running := journal.read(folder, epoch.launch_id)):
            raise OSError(errno.EIO, "the journal of the job that runs there cannot be read")
        check_is_same_allocation(running.launcher_memory, os.environ)
        if not (code := journal.read_code(folder, epoch.launch_id)):
            raise OSError(errno.EIO, "the code of the job that runs there cannot be read")
        if code != host.code:  # The metrics writer runs on this host.
            host.use_code(code)
            await check_job(host, CheckJob(spec))  # The job trains on while that is imported.
        elif epochs.take(folder, epoch):
            return succession.adopt(run_dir, epoch)


def _ngpu() -> int:
    """Returns NGPU, or zero. TorchTitan's run_train.sh gives the size of one replica in it."""
    text = os.environ.get("NGPU") or "0"
    if not text.isdecimal():
        raise ConfigError(f"NGPU is {text!r}, but must be a whole number")
    return int(text)

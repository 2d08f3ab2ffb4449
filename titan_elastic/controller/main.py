"""Checks a job, runs it to its end, and returns the exit code."""

import asyncio
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.agent_client import AgentClient, this_machine, use_tls
from titan_elastic.controller.cluster import make_launcher, peek
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.host_connector import HostConnector
from titan_elastic.controller.log_tail import following, log_path, ranks_to_show
from titan_elastic.controller.preflight import Interrupted, check_job
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.supervisor import Supervisor
from titan_elastic.controller.unsupervised import run_plainly
from titan_elastic.controller.upkeep import kept_up
from titan_elastic.ipc import tls
from titan_elastic.ipc.channel import Message
from titan_elastic.ipc.network import LOOPBACK, Interface, find_interface
from titan_elastic.job import events, run_lock
from titan_elastic.job.source import JobSource
from titan_elastic.report.console import Console
from titan_elastic.report.prometheus import Exporter


def launch(
    job_file: JobSource,
    trainer: str,
    script: str,
    dry_run: bool,
    afterwards: Callable[[Path], None],
) -> int:
    """`afterwards` is given the dump folder once a fault-tolerant job has ended."""
    order: Message = {"job": asdict(job_file), "trainer": trainer, "script": script}
    order["ranks"] = _ranks_from_environment()
    environment, interface, own = dict(os.environ), LOOPBACK, None
    with ExitStack() as stack:
        if peek(job_file, "launcher").lower() in ("hosts", "slurm", "kubernetes") and not dry_run:
            interface = find_interface(peek(job_file, "interface"))
            tls.make_authority()
            own = stack.enter_context(tls.identity(interface.address))
            use_tls(own, interface)
        try:
            return asyncio.run(_launch(order, environment, interface, own, dry_run, afterwards))
        except Interrupted as early:
            if text := str(early).rstrip():
                print(text, file=sys.stderr if early.code else sys.stdout)
            return early.code
        except ConnectionError as error:
            raise ConfigError(str(error)) from None


async def _launch(
    order: Message,
    environment: dict[str, str],
    interface: Interface,
    own: tls.Identity | None,
    dry_run: bool,
    afterwards: Callable[[Path], None],
) -> int:
    async with this_machine(interface, environment) as host:
        for number in signal.SIGINT, signal.SIGTERM:
            post = partial(host.post, "signal", number=number)
            asyncio.get_running_loop().add_signal_handler(number, post)
        job = await check_job(host, order | {"dry_run": dry_run}, trains_here=False)
        if dry_run:
            print(*job["description"], sep="\n")
            for text in *job["warnings"], *job["problems"]:
                print(f"on this machine: {text}")
            return 0
        if job["problems"] and not own:
            raise ConfigError(job["problems"][0])
        run_dir = Path(job["run_dir"])
        shown = ranks_to_show("" if job["enable"] else "0")
        logs = [log_path(run_dir, r, rank) for r in range(job["group_size"]) for rank in shown]

        def warn(text: str) -> None:
            host.post("notice", text=text)

        oust = partial(host.post, "ousted", reason=run_lock.in_use(run_dir))
        with closing(run_lock.claim(run_dir, warn)) as lock:
            log = EventLog(run_dir, warn) if job["enable"] else None
            async with kept_up(run_dir, lock, log, warn, oust):
                if not log:
                    async with following(logs):
                        return await run_plainly(host, {**order, "ranks": job["ranks"]}, job)
                with _open_record(job, host.address, log) as record:
                    code = await _supervise(host, order, job, environment, own, record, logs)
        try:
            afterwards(run_dir)
        except ConfigError as error:
            print(f"WARNING {error}", file=sys.stderr)
        return code


def _ranks_from_environment() -> int:
    """For TorchTitan's run_train.sh, which starts one replica, NGPU is that replica's size."""
    text = os.environ.get("NGPU") or "0"
    if not text.isdecimal():
        raise ConfigError(f"NGPU is {text!r}, but must be a whole number")
    return int(text)


@contextmanager
def _open_record(job: Message, address: str, log: EventLog) -> Iterator[Recorder]:
    port = job["prometheus_port"]
    with ExitStack() as stack:
        exporter = stack.enter_context(closing(Exporter(address, port))) if port else None
        console = stack.enter_context(closing(Console(sys.stdout, job["log_interval"])))
        yield Recorder(log, console, exporter)


async def _supervise(
    host: AgentClient,
    order: Message,
    job: Message,
    environment: dict[str, str],
    own: tls.Identity | None,
    record: Recorder,
    shown_logs: list[Path],
) -> int:
    order = order | {
        "run": secrets.token_hex(4),
        "secret": secrets.token_hex(32),
        "lighthouse": f"{host.address}:{await host.reserve_port()}",
        "group_size": job["group_size"],
    }
    pool = None
    if own:
        claim = {"run": order["run"], "interface": job["interface"], "timeout": job["host_timeout"]}
        launcher = await asyncio.to_thread(make_launcher, job)
        pool = HostConnector(launcher, host.inbox, own, environment, order, claim)
        title = f"{job['group_size']} replicas on {job['count']} hosts, by {job['launcher']}"
        job = job | {"description": [title], "warnings": []}
    record.write(
        events.JobStarted(
            pid=os.getpid(),
            ranks=None if pool else job["ranks"],
            run_dir=job["run_dir"],
            group_size=job["group_size"],
            steps=job["steps"],
            description=job["description"],
            name=job["title"],
            checkpoint_dir=job["checkpoint_dir"] if job["saves"] else None,
        )
    )
    for warning in job["warnings"]:
        record.write(events.Warning(text=warning))
    supervisor = Supervisor(host, pool, order, job, record)
    orphans = True
    try:
        async with following(shown_logs):  # Only here, so that the summary comes last.
            outcome = await supervisor.run()
        orphans = outcome.orphans
    finally:
        if orphans:  # As if this process had been killed: the trainers save, and then exit.
            host.abandon()
        elif pool:
            await pool.close()
    record.happened_at = None
    record.write(
        events.JobEnded(
            outcome=outcome.name,
            step=record.step,
            faults=record.faults,
            restarts=supervisor.restarts,
            checksum=outcome.checksum,
            saved_step=supervisor.saves.step,
            reason=outcome.reason,
            detail=outcome.detail,
        )
    )
    return outcome.code

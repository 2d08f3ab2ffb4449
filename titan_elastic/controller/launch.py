"""Checks a job, runs it to its end, and returns the exit code."""

import asyncio
import fcntl
import os
import secrets
import signal
import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO

from titan_elastic.config import ConfigError
from titan_elastic.controller import credentials
from titan_elastic.controller.check import Interrupted, check_job
from titan_elastic.controller.cluster import make_launcher, peek
from titan_elastic.controller.console import Console
from titan_elastic.controller.follow import following, log_path, ranks_to_show
from titan_elastic.controller.host import Host, this_machine, use_tls
from titan_elastic.controller.network import LOOPBACK, Interface, find_interface
from titan_elastic.controller.plain import run_plainly
from titan_elastic.controller.pool import Pool
from titan_elastic.controller.record import Record
from titan_elastic.controller.supervisor import Supervisor
from titan_elastic.events import EventLog
from titan_elastic.job_file import JobFile
from titan_elastic.link import Message


def launch(job_file: JobFile, trainer: str, dry_run: bool) -> int:
    order = {"job": asdict(job_file), "trainer": trainer, "ranks": _ranks_from_environment()}
    environment, interface, own = dict(os.environ), LOOPBACK, None
    with ExitStack() as stack:
        if peek(job_file, "launcher").lower() in ("hosts", "slurm", "kubernetes") and not dry_run:
            interface = find_interface(peek(job_file, "interface"))
            credentials.make_authority()
            own = stack.enter_context(credentials.identity(interface.address))
            use_tls(own, interface)
        try:
            return asyncio.run(_launch(order, environment, interface, own, dry_run))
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
    own: credentials.Identity | None,
    dry_run: bool,
) -> int:
    async with this_machine(interface, environment) as host:
        for number in signal.SIGINT, signal.SIGTERM:
            post = partial(host.post, "signal", number=number)
            asyncio.get_running_loop().add_signal_handler(number, post)
        job = await check_job(host, order, trains_here=False)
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
        with _claim(run_dir):
            async with following(logs):
                if not job["enable"]:
                    return await run_plainly(host, {**order, "ranks": job["ranks"]}, job)
                return await _supervise(host, order, job, environment, own)


def _ranks_from_environment() -> int:
    """For TorchTitan's run_train.sh, which starts one replica, NGPU is that replica's size."""
    text = os.environ.get("NGPU") or "0"
    if not text.isdecimal():
        raise ConfigError(f"NGPU is {text!r}, but must be a whole number")
    return int(text)


def _claim(run_dir: Path) -> IO[str]:
    """The lock lasts until the file is closed or this process dies."""
    try:
        (run_dir / "logs").mkdir(parents=True, exist_ok=True)
        lock = (run_dir / ".controller.lock").open("a")
    except OSError as error:
        raise ConfigError(f"job.dump_folder: cannot write to {run_dir}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise ConfigError(
            f"job.dump_folder: a job is running in {run_dir}. Stop it, or pick another folder"
        ) from None
    return lock


async def _supervise(
    host: Host,
    order: Message,
    job: Message,
    environment: dict[str, str],
    own: credentials.Identity | None,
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
        pool = Pool(launcher, host.inbox, own, environment, order, claim)
        title = f"{job['group_size']} replicas on {job['count']} hosts, by {job['launcher']}"
        job = job | {"description": [title], "warnings": []}
    record = Record(EventLog(Path(job["run_dir"])), Console(sys.stdout, job["log_interval"]))
    facts = {key: job[key] for key in ("run_dir", "group_size", "steps", "description")}
    record.write("job_started", pid=os.getpid(), ranks=None if pool else job["ranks"], **facts)
    for warning in job["warnings"]:
        record.write("warning", text=warning)
    supervisor = Supervisor(host, pool, order, job, record)
    orphans = True
    try:
        outcome = await supervisor.run()
        orphans = outcome.orphans
    finally:
        if orphans:  # As if this process had been killed: the trainers save, and then exit.
            host.abandon()
        elif pool:
            await pool.close()
    record.write(
        "job_ended",
        outcome=outcome.name,
        step=record.step,
        faults=record.faults,
        restarts=supervisor.restarts,
        checksum=outcome.checksum,
        reason=outcome.reason,
        detail=outcome.detail,
    )
    return outcome.code

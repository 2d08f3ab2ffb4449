"""Checks a job, runs it to its end, and returns the exit code."""

import asyncio
import fcntl
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import IO

from titan_elastic.config import ConfigError
from titan_elastic.controller.console import Console
from titan_elastic.controller.follow import following, log_path, ranks_to_show
from titan_elastic.controller.host import Host, this_machine
from titan_elastic.controller.plain import run_plainly
from titan_elastic.controller.record import Record
from titan_elastic.controller.supervisor import Supervisor
from titan_elastic.events import EventLog
from titan_elastic.job_file import JobFile
from titan_elastic.link import Message


def launch(job_file: JobFile, trainer: str, dry_run: bool) -> int:
    order = {"job": asdict(job_file), "trainer": trainer, "ranks": _ranks_from_environment()}
    return asyncio.run(_launch(order, dry_run))


async def _launch(order: Message, dry_run: bool) -> int:
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    async with this_machine(inbox) as host:
        for number in signal.SIGINT, signal.SIGTERM:
            event = {"type": "signal", "name": None, "number": number}
            asyncio.get_running_loop().add_signal_handler(number, inbox.put_nowait, event)
        job = await _check(host, inbox, order)
        if isinstance(job, int):
            return job
        if dry_run:
            print(*job["description"], sep="\n")
            for text in *job["warnings"], *job["problems"]:
                print(f"on this machine: {text}")
            return 0
        if job["problems"]:
            raise ConfigError(job["problems"][0])
        run_dir, order = Path(job["run_dir"]), {**order, "ranks": job["ranks"]}
        shown = [
            rank for rank in ranks_to_show("" if job["enable"] else "0") if rank < job["ranks"]
        ]
        with _claim(run_dir):
            logs = [log_path(run_dir, r, rank) for r in range(job["group_size"]) for rank in shown]
            async with following(logs):
                return await (_supervise if job["enable"] else run_plainly)(host, inbox, order, job)


def _ranks_from_environment() -> int:
    """For TorchTitan's run_train.sh, which starts one replica, NGPU is that replica's size."""
    text = os.environ.get("NGPU") or "0"
    if not text.isdecimal():
        raise ConfigError(f"NGPU is {text!r}, but must be a whole number")
    return int(text)


async def _check(host: Host, inbox: asyncio.Queue[Message], order: Message) -> Message | int:
    task = "titan_elastic.titan.tasks:check"
    host.do("start_helper", name="check", task=task, order=order, stays=False, hang_timeout=None)
    while True:
        event = await inbox.get()
        match event["type"]:
            case "checked":
                job = event
            case "refused" | "agent_lost":
                raise ConfigError(event["reason"])
            case "signal":
                return int(128 + event["number"])
            case "exited" if not event["cause"]:
                return job
            case "exited":  # TorchTitan's parser has printed its help or its complaint.
                cause = event["cause"]
                text = cause["detail"] or cause["summary"]
                print(text.rstrip(), file=sys.stderr if cause["code"] else sys.stdout)
                return 2 if cause["code"] else 0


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
    host: Host, inbox: asyncio.Queue[Message], order: Message, job: Message
) -> int:
    record = Record(EventLog(Path(job["run_dir"])), Console(sys.stdout, job["log_interval"]))
    facts = {key: job[key] for key in ("run_dir", "group_size", "ranks", "steps", "description")}
    record.write("job_started", pid=os.getpid(), **facts)
    for warning in job["warnings"]:
        record.write("warning", text=warning)
    supervisor = Supervisor(host, inbox, order, job, record)
    outcome = await supervisor.run()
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

"""Checks a job, runs it to its end, and returns the exit code."""

import asyncio
import fcntl
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.console import Console
from titan_elastic.controller.host import Host, this_machine, trainer_environment
from titan_elastic.controller.record import Record
from titan_elastic.controller.supervisor import Supervisor
from titan_elastic.events import EventLog
from titan_elastic.job_file import JobFile
from titan_elastic.link import Message


def launch(job_file: JobFile, trainer: str, dry_run: bool) -> int:
    result = asyncio.run(_launch(job_file, trainer, dry_run))
    if isinstance(result, int):
        return result
    # Fault tolerance is off, so this process becomes torchrun.
    os.execve(sys.executable, [sys.executable, *result], trainer_environment())


async def _launch(job_file: JobFile, trainer: str, dry_run: bool) -> int | list[str]:
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    async with this_machine(inbox) as host:
        for number in signal.SIGINT, signal.SIGTERM:
            event = {"type": "signal", "name": None, "number": number}
            asyncio.get_running_loop().add_signal_handler(number, inbox.put_nowait, event)
        order = {"job": asdict(job_file), "trainer": trainer, "ranks": _ranks_from_environment()}
        job = await _check(host, inbox, order)
        if isinstance(job, int):
            return job
        if dry_run:
            print(*job["description"], sep="\n")
            for text in *job["warnings"], *job["problems"]:
                print(f"on this machine: {text}")
            return 0
        for problem in job["problems"]:
            raise ConfigError(problem)
        if not job["enable"]:
            return _torchrun_arguments(job_file, trainer, job["ranks"])
        return await _supervise(host, inbox, {**order, "ranks": job["ranks"]}, job)


def _ranks_from_environment() -> int:
    """For TorchTitan's run_train.sh, which starts one replica, NGPU is that replica's size."""
    text = os.environ.get("NGPU") or "0"
    if not text.isdecimal():
        raise ConfigError(f"NGPU is {text!r}, but must be a whole number")
    return int(text)


def _torchrun_arguments(job_file: JobFile, trainer: str, ranks: int) -> list[str]:
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(f"--local-ranks-filter={os.environ.get('LOG_RANK') or 0}", "--role=rank", "--tee=3"),
        *("-m", "titan_elastic.train", f"--trainer={trainer}", "--job.config_file", job_file.path),
        *job_file.flags,
        "--fault_tolerance.no-enable",
    ]


async def _check(host: Host, inbox: asyncio.Queue[Message], order: Message) -> Message | int:
    task = "titan_elastic.titan.tasks:check"
    host.do("start_helper", name="check", task=task, order=order, stays=False, hang_timeout=None)
    while True:
        event = await inbox.get()
        match event["type"]:
            case "checked":
                return event
            case "refused" | "agent_lost":
                raise ConfigError(event["reason"])
            case "signal":
                return int(128 + event["number"])
            case "exited":  # TorchTitan's parser has printed its help or its complaint.
                cause = event["cause"]
                text = cause["detail"] or cause["summary"]
                print(text.rstrip(), file=sys.stderr if cause["code"] else sys.stdout)
                return 2 if cause["code"] else 0


async def _supervise(
    host: Host, inbox: asyncio.Queue[Message], order: Message, job: Message
) -> int:
    run_dir = Path(job["run_dir"])
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / ".controller.lock").open("a")
    except OSError as error:
        raise ConfigError(f"job.dump_folder: cannot write to {run_dir}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"job.dump_folder: a job is running in {run_dir}. Stop it, or pick another folder"
            ) from None
        record = Record(EventLog(run_dir), Console(sys.stdout, job["log_interval"]))
        facts = {
            key: job[key] for key in ("run_dir", "group_size", "ranks", "steps", "description")
        }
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

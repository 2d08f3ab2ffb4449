"""Reads and checks a job before it starts.

The controller has no torch to parse the job with, so a host's agent does that. Only the keys that
it needs before it can start an agent are peeked at here.
"""

import argparse
import asyncio
import contextlib
import sys
import tomllib
from collections.abc import Callable
from typing import get_args, get_type_hints

from titan_elastic.config import ConfigError, FaultTolerance
from titan_elastic.controller.host import Host, SignalReceived
from titan_elastic.ipc.agent_messages import AgentLost, ExitCause, Exited, Started, StartProcess
from titan_elastic.ipc.child_messages import CheckJob, JobChecked, JobRefused
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.job.code.snapshot import CodeUse
from titan_elastic.job.spec import JobSource, JobSpec
from titan_elastic.report.formatting import duration

# The user hears of a check that has taken this long, and again each time that has doubled.
_SLOW_SECONDS = 60.0


class FlagsNeeded(ConfigError):
    """A recipe puts the job on a cluster, which the controller had to know before it started."""

    def __init__(self, job: JobSpec) -> None:
        self.flags = [f"--fault_tolerance.launcher={job.cluster.launcher}"]
        if job.cluster.interface:
            self.flags.append(f"--fault_tolerance.interface={job.cluster.interface}")
        super().__init__(
            f"add {' '.join(self.flags)} to the arguments. The controller opens its connections "
            "before it can read a recipe"
        )


def check_peeked_settings(source: JobSource, job: JobSpec) -> None:
    """Raises FlagsNeeded if the job has settings that `peek_setting` could not see."""
    is_seen = runs_on_other_hosts(source) and (
        peek_setting(source, "interface") == job.cluster.interface.strip()
    )
    if source.is_recipe and job.cluster.launcher != "local" and not is_seen:
        raise FlagsNeeded(job)


def peek_setting(source: JobSource, key: str) -> str:
    """Returns the text of a `[fault_tolerance]` key, or "" if it has none.

    The real parser runs in an agent's child, and so needs Monarch to be running. Anything
    malformed is left for that parser to explain.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    spellings = f"--fault_tolerance.{key}", f"--fault-tolerance.{key}"
    parser.add_argument(*spellings, dest="value", nargs="?")
    value = parser.parse_known_args(source.flags)[0].value
    with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError, KeyError, TypeError):
        value = tomllib.loads(source.text)["fault_tolerance"][key] if value is None else value
    value = ",".join(map(str, value)) if isinstance(value, list) else value
    return value.strip() if isinstance(value, str) else ""


def runs_on_other_hosts(source: JobSource) -> bool:
    """Returns False for an unknown launcher too, which the launch check then reports."""
    launcher = peek_setting(source, "launcher").lower()
    return launcher != "local" and launcher in get_args(get_type_hints(FaultTolerance)["launcher"])


class CheckInterrupted(Exception):
    """The check ended without an answer. It has an exit code, and perhaps text to show."""

    def __init__(self, code: int, text: str = "") -> None:
        super().__init__(text)
        self.code = code


def _print_warning(text: str) -> None:
    print(f"WARNING {text}", file=sys.stderr, flush=True)


async def check_job(
    host: Host,
    task: CheckJob,
    warn: Callable[[str], None] = _print_warning,
    on_code_use: Callable[[CodeUse], None] = lambda use: None,
) -> JobSpec:
    """Returns what the check finds on a host. Nothing else may read that host's inbox meanwhile.

    Raises ConfigError if the job is refused, ConnectionError if the agent is lost, and
    CheckInterrupted on a signal or if the check's process fails.
    """
    pids: list[int] = []

    async def tell_while_slow() -> None:
        seconds = _SLOW_SECONDS
        await asyncio.sleep(seconds)
        while True:
            doing = f"checking the job, in process {pids[0]}" if pids else "importing torch"
            warn(f"after {duration(seconds)}, {host.name} is still {doing}")
            await asyncio.sleep(seconds)
            seconds *= 2

    host.send(StartProcess("check", task))
    telling = asyncio.create_task(tell_while_slow())
    try:
        checked = await _await_answer(host, pids.extend)
    finally:
        telling.cancel()
    on_code_use(checked.code_use)
    return checked.job


async def _await_answer(host: Host, on_started: Callable[[tuple[int, ...]], None]) -> JobChecked:
    answer, last_warning = None, ""
    while True:
        match (await host.inbox.get()).message:
            case Started(pids):
                on_started(pids)
            case JobChecked() as checked:
                answer = checked
            case JobRefused(reason):
                raise ConfigError(reason)
            case Warned(text):
                last_warning = text
            case AgentLost(reason):
                raise ConnectionError(reason)
            case SignalReceived(number):
                raise CheckInterrupted(128 + number)
            case Exited(ExitCause() as cause):  # As after TorchTitan's parser has printed its help.
                raise CheckInterrupted(2 if cause.code else 0, cause.detail or cause.summary)
            case Exited() if answer:
                return answer
            case Exited():
                raise CheckInterrupted(2, f"the job's check gave no answer. {last_warning}")

"""What the controller sets up before Monarch starts, if the job runs on other hosts."""

import argparse
import contextlib
import tomllib
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import Launcher, Request
from titan_elastic.controller.launchers.listed import Listed
from titan_elastic.controller.launchers.slurm import slurm_launcher
from titan_elastic.ipc.channel import Message
from titan_elastic.job.source import JobSource


def peek(job: JobSource, key: str) -> str:
    """A string of the section, ahead of the real parser, which needs Monarch to be running.

    Anything malformed is left for that parser to explain.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    spellings = f"--fault_tolerance.{key}", f"--fault-tolerance.{key}"
    parser.add_argument(*spellings, dest="value", nargs="?")
    value = parser.parse_known_args(job.flags)[0].value
    with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError, KeyError, TypeError):
        value = tomllib.loads(job.text)["fault_tolerance"][key] if value is None else value
    return value.strip() if isinstance(value, str) else ""


def make_launcher(job: Message) -> Launcher:
    keys = "count", "hosts", "interface", "slurm_options", "kubernetes_selector"
    request = Request(Path(job["run_dir"]), job["title"], **{key: job[key] for key in keys})
    if job["launcher"] == "hosts":
        return Listed(request)
    if job["launcher"] == "slurm":
        return slurm_launcher(request)
    try:
        from titan_elastic.controller.launchers.kubernetes import Kubernetes
    except ModuleNotFoundError as error:
        raise ConfigError(f'launcher = "kubernetes": {error}. Run pip install kubernetes') from None
    return Kubernetes(request)

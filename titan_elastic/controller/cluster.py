"""What the controller sets up before Monarch starts, if the job runs on other hosts."""

import argparse
import contextlib
import tomllib
from pathlib import Path
from typing import get_args, get_type_hints

from titan_elastic.config import ConfigError, FaultTolerance
from titan_elastic.controller.launchers.base import Launcher, Request
from titan_elastic.controller.launchers.inherited import Inherited
from titan_elastic.controller.launchers.listed import Listed
from titan_elastic.controller.launchers.slurm import slurm_launcher
from titan_elastic.ipc.journal import Journal
from titan_elastic.job.source import JobSource
from titan_elastic.job.spec import JobSpec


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
    return value.strip() if isinstance(value, str) else ""


def runs_on_other_hosts(source: JobSource) -> bool:
    """Returns False for an unknown launcher too, which the launch check then reports."""
    launcher = peek_setting(source, "launcher").lower()
    return launcher != "local" and launcher in get_args(get_type_hints(FaultTolerance)["launcher"])


def make_launcher(job: JobSpec, adopted: Journal | None, is_interim: bool) -> Launcher:
    """Returns the job's launcher. It may block, and raises ConfigError if none can work."""
    cluster = job.cluster
    if adopted and is_interim and cluster.launcher != "hosts":
        return Inherited(adopted)
    replicas = adopted.roster.wanted if adopted else job.replicas
    request = Request(
        Path(job.run_dir),
        job.title,
        replicas * cluster.hosts_per_replica + job.spare_hosts,
        cluster.hosts,
        cluster.interface,
        cluster.slurm_options,
        cluster.kubernetes_selector,
        adopted.launcher if adopted else {},
    )
    if cluster.launcher == "hosts":
        return Listed(request)
    if cluster.launcher == "slurm":
        return slurm_launcher(request)
    assert cluster.launcher == "kubernetes", cluster.launcher
    try:
        from titan_elastic.controller.launchers.kubernetes import Kubernetes
    except ModuleNotFoundError as error:
        raise ConfigError(f'launcher = "kubernetes": {error}. Run pip install kubernetes') from None
    return Kubernetes(request)

"""Runs SLURM's commands, and reads the state of the user's jobs and of the nodes."""

import os
import shutil
import subprocess
import time
from collections.abc import Mapping
from typing import NamedTuple

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import LauncherError

# slurmctld serves the whole cluster. The queue is read soon after a change, and then ever less.
SHORTEST_SECONDS, LONGEST_SECONDS = 1.0, 15.0
NODES_SECONDS = 60.0
_COMMAND_SECONDS = 60.0
# The queue does not show the grace time of a preempted job that has no time limit.
_ASSUMED_GRACE_SECONDS = 30.0
_FIELDS = (
    "JobID JobArrayID State NodeList EndTime PreemptTime HetJobID HetJobOffset BatchFlag "
    "BatchHost tres-per-node tres-per-job tres-per-task Reason"
)
_ENDED_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class Job(NamedTuple):
    """A job, an element of an array, or a component of a heterogeneous job."""

    # What to call it in a command. An array's last element has the id that means the whole array.
    name: str
    state: str
    # In SLURM's short form.
    nodes: str
    # When SLURM will end it, in Unix seconds.
    ends_at: float | None
    is_preempted: bool
    # The id of the whole job and this component's index, which is empty unless it is heterogeneous.
    leader: str
    component: str
    # The node of its script. It is empty if it has none.
    batch_host: str
    has_gpus: bool
    # Why it waits.
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES


class Queue:
    """Reads `squeue` and `sinfo`, as seldom as will do."""

    def __init__(self) -> None:
        self._read_at = self._nodes_read_at = -NODES_SECONDS
        self._interval = SHORTEST_SECONDS
        self._drained: set[str] = set()

    def hurry(self) -> None:
        """Call it when a change is to be expected. Any thread may."""
        self._interval = SHORTEST_SECONDS

    def read(self) -> dict[str, Job] | None:
        """Returns the user's jobs by their ids, or None if it is too soon."""
        if time.monotonic() < self._read_at + self._interval:
            return None
        self._interval = min(2 * self._interval, LONGEST_SECONDS)
        try:
            # Not --jobs, which fails once SLURM has forgotten the job.
            mine = ["--all", "--states=all", f"--user={os.getuid()}"]
            fields = ",".join(f"{field}:|" for field in _FIELDS.split())
            environment = dict(os.environ, SLURM_TIME_FORMAT="%s")
            text = run("squeue", "--noheader", f"--Format={fields}", *mine, environment=environment)
        finally:
            self._read_at = time.monotonic()
        rows = (line.strip().removesuffix("|").split("|") for line in text.splitlines())
        return {row[0]: _job(*row) for row in rows if len(row) == len(_FIELDS.split())}

    def drained_nodes(self) -> set[str]:
        """Returns those that an administrator wants empty. SLURM lets their jobs run on."""
        if time.monotonic() >= self._nodes_read_at + NODES_SECONDS:
            self._nodes_read_at = time.monotonic()
            try:
                text = run(
                    "sinfo", "--noheader", "--all", "--Node", "--states=drain", "--format=%N"
                )
            except LauncherError:  # A site may hide its nodes from users.
                return self._drained
            self._drained = set(text.split())
        return self._drained


def require(*programs: str) -> None:
    """Raises `ConfigError` unless all these programs are on PATH."""
    for program in programs:
        if not shutil.which(program):
            raise ConfigError(f'fault_tolerance.launcher is "slurm", but {program} is not on PATH')


def run(program: str, *arguments: str, environment: Mapping[str, str] = os.environ) -> str:
    """Runs a SLURM command and returns its output. Raises `LauncherError` if it fails."""
    # A user's own defaults for these would hide our jobs from them.
    hiding = "SQUEUE_", "SCANCEL_", "SINFO_"
    try:
        result = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={key: value for key, value in environment.items() if not key.startswith(hiding)},
            timeout=_COMMAND_SECONDS,
            # Ctrl-C must not end sbatch between submitting a job and telling its id.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise LauncherError(f"{program} did not answer in {_COMMAND_SECONDS:.0f} s") from None
    except OSError as error:
        raise LauncherError(f"cannot run {program}: {error.strerror}") from None
    if result.returncode:
        raise LauncherError(f"{program} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout


def _job(
    job_id: str,
    name: str,
    state: str,
    nodes: str,
    end_time: str,
    preempted_at: str,
    leader: str,
    component: str,
    is_batch: str,
    batch_host: str,
    *rest: str,
) -> Job:
    *resources, reason = rest
    is_preempted, is_part = preempted_at.isdecimal(), leader.isdecimal()
    ends_at = float(end_time) if state == "RUNNING" and end_time.isdecimal() else None
    if is_preempted and not ends_at:
        ends_at = float(preempted_at) + _ASSUMED_GRACE_SECONDS
    return Job(
        name=leader if is_part else name,
        state=state,
        nodes=nodes,
        ends_at=ends_at,
        is_preempted=is_preempted,
        leader=leader if is_part else job_id,
        component=component if is_part else "",
        batch_host=batch_host if is_batch != "0" else "",
        has_gpus=any("gpu" in each for each in resources),
        reason=reason,
    )

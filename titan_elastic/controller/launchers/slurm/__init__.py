"""Workers on SLURM: a batch job for each host, or a step on each node of an allocation."""

# Monarch's SlurmJob is not used: it has fixed ports and plain TCP, and does not quote users' text.

from collections.abc import Mapping

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import Launcher, Request
from titan_elastic.controller.launchers.slurm.jobs import JobLauncher
from titan_elastic.controller.launchers.slurm.steps import ALLOCATION, StepLauncher


def slurm_launcher(request: Request) -> Launcher:
    """Returns the launcher of steps inside an allocation, and of batch jobs outside one."""
    allocation = request.memory.get(ALLOCATION) or request.environment.get("SLURM_JOB_ID")
    return StepLauncher(request, allocation) if allocation else JobLauncher(request)


def check_is_same_allocation(memory: Mapping[str, str], environment: Mapping[str, str]) -> None:
    """Raises ConfigError if a controller would adopt the workers of another allocation."""
    held, own = memory.get(ALLOCATION), environment.get("SLURM_JOB_ID")
    if held and own and held != own:
        raise ConfigError(f"the job is still running in SLURM job {held}. Stop it first")

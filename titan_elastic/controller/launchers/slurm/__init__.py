"""Workers on SLURM: a batch job for each host, or a step on each node of an allocation."""

# Monarch's SlurmJob is not used: it has fixed ports and plain TCP, and does not quote users' text.

from titan_elastic.controller.launchers.base import Launcher, Request
from titan_elastic.controller.launchers.slurm.jobs import JobLauncher
from titan_elastic.controller.launchers.slurm.steps import StepLauncher


def slurm_launcher(request: Request) -> Launcher:
    """Returns the launcher of steps inside an allocation, and of batch jobs outside one."""
    allocation = request.environment.get("SLURM_JOB_ID")
    return StepLauncher(request, allocation) if allocation else JobLauncher(request)

"""Workers on SLURM: a batch job for each host, or a step on each node of an allocation."""

# Monarch's SlurmJob is not used: it has fixed ports and plain TCP, and does not quote users' text.

import os

from titan_elastic.controller.launchers.base import Launcher, Request
from titan_elastic.controller.launchers.slurm.jobs import Jobs
from titan_elastic.controller.launchers.slurm.steps import Steps


def slurm_launcher(request: Request) -> Launcher:
    allocation = os.environ.get("SLURM_JOB_ID")
    return Steps(request, allocation) if allocation else Jobs(request)

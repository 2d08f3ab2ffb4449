"""Workers on SLURM: a batch job for each host, or a step on each node of an allocation."""

# Monarch's SlurmJob is not used: it has fixed ports and plain TCP, and does not quote users' text.

import os

from titan_elastic.controller.launchers.base import Door, Launcher, Request
from titan_elastic.controller.launchers.slurm.jobs import Jobs
from titan_elastic.controller.launchers.slurm.steps import Steps


class Slurm:
    def __init__(self, request: Request) -> None:
        allocation = os.environ.get("SLURM_JOB_ID")
        self._way: Launcher = Steps(request, allocation) if allocation else Jobs(request)

    def poll(self) -> list[Door]:
        return self._way.poll()

    def discard(self, door: Door, avoid: bool) -> None:
        self._way.discard(door, avoid)

    def close(self) -> None:
        self._way.close()

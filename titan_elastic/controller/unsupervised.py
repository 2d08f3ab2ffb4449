"""Runs a job with `fault_tolerance.enable = false`: one set of ranks, started once."""

import sys
from pathlib import Path

from msgspec.structs import replace

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.inbox import CannotContinue, SignalReceived
from titan_elastic.controller.log_tail import log_path
from titan_elastic.ipc.agent_messages import AgentLost, ExitCause, Exited, Forward, StartRanks
from titan_elastic.ipc.child_messages import RankAssignment, StoreAddress
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.job.spec import JobSpec, LaunchSpec

_GROUP_NAME = "unsupervised"


async def run_unsupervised(host: AgentClient, launch: LaunchSpec, job: JobSpec) -> int:
    """Starts the ranks on this machine, and returns the exit code once they have ended."""
    assignments = tuple(
        RankAssignment(
            replica=0,
            rank=rank,
            device=rank,
            host=host.address,
            log=str(log_path(Path(job.run_dir), 0, rank)),
        )
        for rank in range(job.ranks)
    )
    launch = replace(launch, ranks=job.ranks)
    host.send(StartRanks(_GROUP_NAME, launch, assignments, report_heartbeats=False))
    while True:
        match message := (await host.inbox.get()).message:
            case StoreAddress():
                host.send(Forward(_GROUP_NAME, message))
            case SignalReceived(number):
                return 128 + number
            case Warned(text):
                print(f"WARNING {text}", file=sys.stderr)
            case AgentLost(reason) | CannotContinue(reason):
                print(reason, file=sys.stderr)
                return 1
            case Exited(ExitCause() as cause):
                print(f"rank {cause.rank} failed: {cause.summary}", file=sys.stderr)
                return 1
            case Exited():
                return 0

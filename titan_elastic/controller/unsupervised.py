"""Runs a job with `fault_tolerance.enable = false`: one set of ranks, started once."""

import sys
from pathlib import Path

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.log_tail import log_path
from titan_elastic.ipc.channel import Message


async def run_plainly(host: AgentClient, order: Message, job: Message) -> int:
    places = [
        {
            "rank": rank,
            "device": rank,
            "host": host.address,
            "log": str(log_path(Path(job["run_dir"]), 0, rank)),
        }
        for rank in range(job["ranks"])
    ]
    host.do("start_replica", name="plain", order=order, places=places, watched=False)
    while True:
        event = await host.inbox.get()
        match event["type"]:
            case "store":
                host.tell("plain", "store", address=event["address"], port=event["port"])
            case "signal":
                return int(128 + event["number"])
            case "notice" | "warning":
                print(f"WARNING {event['text']}", file=sys.stderr)
            case "agent_lost" | "ousted":
                print(event["reason"], file=sys.stderr)
                return 1
            case "exited":
                if cause := event["cause"]:
                    print(f"rank {cause['rank']} failed: {cause['summary']}", file=sys.stderr)
                return int(bool(cause))

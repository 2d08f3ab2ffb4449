"""The collectives that the exchange is made of, as functions that a group's thread can start."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup

# Starts one collective on the backend that it is given, and returns the work.
Collective = Callable[[Any], Any]


def run_unless_alone(cross_replica: CrossReplicaGroup, collective: Collective) -> None:
    """Runs the collective and waits for it. For a lone replica the tensors stay as they are."""
    if len(cross_replica.replicas) > 1:
        cross_replica.run(collective)


def all_reduce(tensor: torch.Tensor) -> Collective:
    """Replaces the tensor with its sum over all replicas."""
    return lambda group: group.allreduce([tensor], dist.AllreduceOptions())


def all_to_all(outgoing: torch.Tensor, senders: list[bool], arrived: torch.Tensor) -> Collective:
    """Sends each replica an equal slice. `arrived` gets a row from each one that sends."""
    arriving = [arrived.shape[1] * sends for sends in senders]
    leaving = [len(outgoing) // len(senders)] * len(senders)
    options = dist.AllToAllOptions()
    return lambda group: group.alltoall_base(arrived.view(-1), outgoing, arriving, leaving, options)


def all_gather(own: torch.Tensor, rows: torch.Tensor) -> Collective:
    """Fills each row with the `own` of the replica at that index."""
    options = dist.distributed_c10d.AllgatherOptions()
    return lambda group: group.allgather([list(rows)], [own], options)

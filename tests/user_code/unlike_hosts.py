"""The probe, on collectives that misbehave as NCCL's can. It is an `experimental.custom_import`."""

import probe
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torchft.process_group import ProcessGroupGloo

GARBLED_STEP = 5
_all_reduce, _all_to_all = functional.all_reduce, ProcessGroupGloo.alltoall_base
garbled = []


def replica():
    return probe.job.config.fault_tolerance.replica_id


def all_reduce_in_this_replicas_order(tensor, *args, **kwargs):
    """Adds up from a rank that depends on the replica, as another ring would."""
    if not tensor.is_floating_point():
        return _all_reduce(tensor, *args, **kwargs)
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return sum(parts[replica() :] + parts[: replica()])


def all_to_all_garbage_once(group, output, outgoing, *arguments):
    """Garbles the call that hands the sums round, which sends both replicas the same."""
    work = _all_to_all(group, output, outgoing, *arguments)
    step = probe.job.schedulers.schedulers[0].last_epoch + 1
    if replica() == 1 and step == GARBLED_STEP and not garbled and torch.equal(*outgoing.chunk(2)):
        work.wait()
        garbled.append(output.mul_(2))
    return work


functional.all_reduce = all_reduce_in_this_replicas_order
ProcessGroupGloo.alltoall_base = all_to_all_garbage_once

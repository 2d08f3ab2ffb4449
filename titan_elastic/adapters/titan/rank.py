"""Runs one rank of a replica: sets the process up, and builds, trains and closes its trainer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch._dynamo

from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.adapters.titan.layout import JobLayout
from titan_elastic.compat import nccl
from titan_elastic.devices.environment import fix_order_of_sums
from titan_elastic.job.run_folder import Warn, make_folder
from titan_elastic.replica import compiled
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.context import RankContext, ReplicaIdentity
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.main import connect_ranks
from titan_elastic.replica.session import JobFailed

_ACCUMULATION = "_ElasticTrainer_accumulation"


@dataclass(frozen=True)
class Rank:
    """What a process knows of its place in the job before it builds a trainer."""

    layout: JobLayout
    identity: ReplicaIdentity
    agent: AgentLink
    heartbeat: HeartbeatSender

    @property
    def own_slot(self) -> int:
        return self.identity.replica % self.layout.settings.group_size

    def connect(self) -> RankContext:
        """Call it once TorchTitan's constructor has made the replica's process group."""
        torch._dynamo.on_compile_start(lambda _: self.heartbeat.set_compiling(True))
        torch._dynamo.on_compile_end(lambda _: self.heartbeat.set_compiling(False))
        return connect_ranks(self.identity, self.agent, self.heartbeat)


def train_rank(job: TitanJob, rank: Rank) -> None:
    """Returns when the replica leaves the job."""
    with _sharing_compiled_code(job, rank):
        trainer = type(job.trainer_class.__name__, job.trainer_bases(), {})(job, rank)
    try:
        trainer.train()
    except JobFailed:  # Not after a crash: the other ranks may be stuck, and a replacement is due.
        trainer.close()
        raise
    trainer.close()


@contextmanager
def _sharing_compiled_code(job: TitanJob, rank: Rank) -> Iterator[None]:
    """Surrounds the warm-up. On one machine the compiler's own cache does this.

    Ranks compile alike if they have the same pipeline stage and the same index of a device.
    """
    section, ranks, secret = job.fault_tolerance, rank.layout.ranks, rank.identity.secret
    if section.launcher == "local":
        yield
        return
    number, on_a_host = int(os.environ["RANK"]), ranks // section.hosts_per_replica
    stage, in_stage = divmod(number, ranks // job.config.parallelism.pipeline_parallel_degree)
    path = Path(job.dump_folder, ".compiled", f"stage{stage}-device{number % on_a_host}")
    was_there = compiled.load(path, secret)
    yield
    is_writer = in_stage < on_a_host and (
        rank.identity.replica == 0 or rank.identity.committed_term
    )
    if is_writer and not was_there:
        compiled.save(path, secret)


def prepare_trainer(trainer: Any, job: TitanJob, rank: Rank, profiler: str) -> None:
    """Call it before TorchTitan's constructor. `profiler` names that section of the config."""
    # Once training has begun, a heal or a checkpoint replaces a new replica's weights.
    trainer.weights_will_be_replaced = rank.identity.committed_term > 0
    vars(trainer)[_ACCUMULATION] = rank.layout.accumulation
    for kind in (
        (profiler, "save_traces_folder", "enable_profiling"),
        (profiler, "save_memory_snapshot_folder", "enable_memory_snapshot"),
        ("comm", "save_traces_folder", "trace_buf_size"),
    ):
        base = getattr(getattr(job.config, kind[0]), kind[1])
        place = partial(_place_traces, job, *kind, base, rank.agent.warn)
        place(rank.identity.replica)
        rank.agent.on_admission.append(place)
    nccl.set_process_defaults()
    if rank.layout.settings.fixed_order:
        fix_order_of_sums()


class AccumulationOfOneSlot:
    """A trainer's `gradient_accumulation_steps`, which its constructor sets for one replica.

    That first value is replaced by the job's, before the user's constructor can read it.
    """

    def __set__(self, trainer: Any, value: int) -> None:
        entries = vars(trainer)
        entries["gradient_accumulation_steps"] = entries.pop(_ACCUMULATION, value)


def _place_traces(
    job: TitanJob, name: str, folder_key: str, switch: str, base: str, warn: Warn, replica: int
) -> None:
    """Points a section of the config at this replica's own subfolder of `base`, and makes that.

    Replicas would overwrite each other's traces. If the folder cannot be made, they are turned off.
    """
    section, shared = getattr(job.config, name), Path(job.dump_folder, base)
    setattr(section, folder_key, f"{base}/replica_{replica}")
    if is_on := getattr(section, switch):
        try:
            make_folder(shared, warn)
            make_folder(shared / f"replica_{replica}", warn)
        except OSError as error:
            setattr(section, switch, type(is_on)())  # False or 0.
            warn(f"cannot write to {shared}: {error.strerror}. {name}.{switch} is turned off")

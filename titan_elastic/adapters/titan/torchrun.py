"""Runs a trainer that torchrun has started, with no controller and no agent."""

import contextlib
import logging
import os
import pkgutil
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import torch.distributed as dist

from titan_elastic.adapters import entry_points
from titan_elastic.adapters.titan import preflight
from titan_elastic.adapters.titan.job import TitanJob, own_key_names
from titan_elastic.adapters.titan.layout import JobLayout, resolve
from titan_elastic.adapters.titan.rank import Rank, train_rank
from titan_elastic.config import ConfigError
from titan_elastic.ipc import tls
from titan_elastic.ipc.network import address_towards
from titan_elastic.job import launch_record, launch_script
from titan_elastic.job.code.digests import module_digests
from titan_elastic.job.spec import JobSource
from titan_elastic.protocol.messages import Roster
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.intra_replica import sign_objects
from titan_elastic.replica.context import ReplicaIdentity
from titan_elastic.replica.heartbeat import HeartbeatSender

_logger = logging.getLogger(__name__)


def run(source: JobSource, trainer_class: type) -> None:
    """Checks the job, and trains as one rank of one replica. Raises ConfigError for a bad job."""
    job = pkgutil.resolve_name(entry_points().load)(source, trainer_class)
    job.script = launch_script.locate()
    module_digests()  # Now, since the files may be edited while the model is built.
    job.start_logging()
    with own_key_names(job):
        _check_and_train(job, source)
    dist.destroy_process_group()


def _check_and_train(job: TitanJob, source: JobSource) -> None:
    section = job.fault_tolerance
    section.launcher, section.hosts = "local", []  # torchrun has placed this rank already.
    section.hosts_per_replica, section.spare_hosts = 1, 0
    # As with TorchTitan's own trainer, a job that neither asks nor has a lighthouse trains plainly.
    section.enable &= job.asks_for_replicas or "TORCHFT_LIGHTHOUSE" in os.environ
    ranks = int(os.environ["WORLD_SIZE"])
    layout = resolve(job, ranks, is_placed=True)
    preflight.check_settings(job)
    warnings = list(layout.warnings)
    problems = preflight.machine_problems(job, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    problems += preflight.writing_problems(job)
    if problems:
        raise ConfigError(problems[0])
    if os.environ.get("RANK") == "0":
        with contextlib.suppress(ValueError):  # No import could find the trainer's class.
            trainer = launch_script.name_of(job.trainer_class, job.script)
            launch_record.write(Path(job.dump_folder), source, trainer, job.script)
    if section.enable:
        _train_as_replica(job, layout, warnings)
    else:
        job.train_plainly()


def _train_as_replica(job: TitanJob, layout: JobLayout, warnings: list[str]) -> None:
    section = job.fault_tolerance
    lighthouse = os.environ.get("TORCHFT_LIGHTHOUSE", "")
    if not lighthouse.startswith("http://"):
        raise ConfigError("set TORCHFT_LIGHTHOUSE to the lighthouse's address, http://HOST:PORT")
    if section.replica_id >= layout.replicas:
        key = "replicas" if section.replicas else "group_size"
        raise ConfigError(f"fault_tolerance.replica_id must be below the {key}, {layout.replicas}")
    for key in "inject", "on_event":
        if getattr(section, key):
            raise ConfigError(f"fault_tolerance.{key} needs the controller: use titan-elastic run")
    warnings += preflight.check_folder(job, layout, launch_id=None)
    for warning in warnings:
        _logger.warning(job.with_own_key_names(warning))
    identity = ReplicaIdentity(
        replica=section.replica_id,
        incarnation_id=uuid.uuid4().hex[:12],
        lighthouse=lighthouse,
        host=address_towards(urlsplit(lighthouse).hostname or ""),
        roster=Roster(revision=0, wanted=layout.replicas, numbers=layout.replicas),
        secret=os.environ.get("TITAN_ELASTIC_SECRET") or tls.default_secret(),
    )
    sign_objects(identity.secret)
    train_rank(job, Rank(layout, identity, AgentLink(), HeartbeatSender(None)))

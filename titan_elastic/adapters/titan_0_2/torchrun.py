"""A trainer that torchrun started, with no controller."""

import logging
import os
import socket
import tomllib
import uuid
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist
from torchtitan.tools.logging import init_logger
from torchtitan.train import Trainer

from titan_elastic.adapters.titan_0_2 import trainer
from titan_elastic.adapters.titan_0_2.checkpoints import preflight
from titan_elastic.adapters.titan_0_2.config import parse
from titan_elastic.adapters.titan_0_2.layout import machine_problems, resolve
from titan_elastic.config import ConfigError
from titan_elastic.job.source import JobSource
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity

_logger = logging.getLogger(__name__)


def _address_towards(lighthouse: str) -> str:
    """The address of the interface that reaches the lighthouse. A hostname may be neither."""
    url = urlsplit(lighthouse)
    family, kind, _, _, target = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM)[
        0
    ]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Sends nothing.
        return str(probe.getsockname()[0])


def _wants_replicas(job: JobSource, config: Any) -> bool:
    """As with TorchTitan's own trainer, a job that says nothing of replicas trains plainly."""
    stated = "enable" in tomllib.loads(job.text).get("fault_tolerance", {}) or any(
        flag.replace("-", "_") == "__fault_tolerance.enable" for flag in job.flags
    )
    return config.fault_tolerance.enable and (stated or "TORCHFT_LIGHTHOUSE" in os.environ)


def run(job: JobSource, trainer_class: type[Trainer]) -> None:
    init_logger()
    config = parse(job)
    section = config.fault_tolerance
    section.launcher, section.hosts = "local", []  # torchrun has placed this rank already.
    section.hosts_per_replica, section.spare_hosts = 1, 0
    section.enable = _wants_replicas(job, config)
    layout = resolve(config, ranks=int(os.environ["WORLD_SIZE"]), is_placed=True)
    warnings = [*layout.warnings, *preflight.check_settings(config)]
    problems = machine_problems(config, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    for problem in *problems, *preflight.writing_problems(config):
        raise ConfigError(problem)
    if not section.enable:
        trainer.train_plainly(trainer_class, config)
        dist.destroy_process_group()
        return

    group_size = layout.settings.group_size
    lighthouse = os.environ.get("TORCHFT_LIGHTHOUSE", "")
    if not lighthouse.startswith("http://"):
        raise ConfigError("set TORCHFT_LIGHTHOUSE to the lighthouse's address, http://HOST:PORT")
    if section.replica_id >= group_size:
        raise ConfigError(f"fault_tolerance.replica_id must be below the group_size, {group_size}")
    if section.inject:
        raise ConfigError("fault_tolerance.inject needs the controller: use titan-elastic run")
    warnings += preflight.check_folder(config, group_size * layout.data_ranks)
    for warning in warnings:
        _logger.warning(warning)
    identity = ReplicaIdentity(
        replica=section.replica_id,
        incarnation_id=uuid.uuid4().hex[:12],
        lighthouse=lighthouse,
        host=_address_towards(lighthouse),
        secret=os.environ.get("TITAN_ELASTIC_SECRET", ""),
    )
    trainer.train(trainer_class, config, layout, identity, AgentLink(), HeartbeatSender(None))
    dist.destroy_process_group()

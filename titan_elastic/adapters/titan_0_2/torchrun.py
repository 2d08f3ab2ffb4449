"""Runs a trainer that torchrun has started, with no controller and no agent."""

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
from titan_elastic.adapters.titan_0_2.layout import Layout, resolve
from titan_elastic.adapters.titan_0_2.machine import machine_problems
from titan_elastic.config import ConfigError
from titan_elastic.job.source import JobSource
from titan_elastic.protocol.messages import Roster
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity

_logger = logging.getLogger(__name__)


def run(job: JobSource, trainer_class: type[Trainer]) -> None:
    """Checks the job, and trains as one rank of one replica. Raises ConfigError for a bad job."""
    init_logger()
    config = parse(job)
    section = config.fault_tolerance
    section.launcher, section.hosts = "local", []  # torchrun has placed this rank already.
    section.hosts_per_replica, section.spare_hosts = 1, 0
    section.enable = _wants_replicas(job, config)
    ranks = int(os.environ["WORLD_SIZE"])
    layout = resolve(config, ranks, is_placed=True, trainer_class=trainer_class)
    warnings = [*layout.warnings, *preflight.check_settings(config)]
    problems = machine_problems(config, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    problems += preflight.writing_problems(config)
    if problems:
        raise ConfigError(problems[0])
    if section.enable:
        _train_as_replica(trainer_class, config, layout, warnings)
    else:
        trainer.train_plainly(trainer_class, config)
    dist.destroy_process_group()


def _wants_replicas(job: JobSource, config: Any) -> bool:
    """Returns whether the job asks for fault tolerance, by setting `enable` or a lighthouse.

    As with TorchTitan's own trainer, a job that does neither trains plainly.
    """
    is_in_toml = "enable" in tomllib.loads(job.text).get("fault_tolerance", {})
    is_in_flags = any(flag.replace("-", "_") == "__fault_tolerance.enable" for flag in job.flags)
    has_lighthouse = "TORCHFT_LIGHTHOUSE" in os.environ
    return config.fault_tolerance.enable and (is_in_toml or is_in_flags or has_lighthouse)


def _train_as_replica(
    trainer_class: type[Trainer], config: Any, layout: Layout, warnings: list[str]
) -> None:
    section, group_size = config.fault_tolerance, layout.settings.group_size
    lighthouse = os.environ.get("TORCHFT_LIGHTHOUSE", "")
    if not lighthouse.startswith("http://"):
        raise ConfigError("set TORCHFT_LIGHTHOUSE to the lighthouse's address, http://HOST:PORT")
    if section.replica_id >= layout.replicas:
        key = "replicas" if section.replicas else "group_size"
        raise ConfigError(f"fault_tolerance.replica_id must be below the {key}, {layout.replicas}")
    for key in "inject", "on_event":
        if getattr(section, key):
            raise ConfigError(f"fault_tolerance.{key} needs the controller: use titan-elastic run")
    for warning in warnings + preflight.check_folder(config, group_size * layout.data_ranks):
        _logger.warning(warning)
    identity = ReplicaIdentity(
        replica=section.replica_id,
        incarnation_id=uuid.uuid4().hex[:12],
        lighthouse=lighthouse,
        host=_address_towards(lighthouse),
        roster=Roster(revision=0, wanted=layout.replicas, numbers=layout.replicas),
        secret=os.environ.get("TITAN_ELASTIC_SECRET", ""),
    )
    trainer.train(trainer_class, config, layout, identity, AgentLink(), HeartbeatSender(None))


def _address_towards(lighthouse: str) -> str:
    """Returns this host's address on the interface that reaches the lighthouse.

    The host's name may resolve to another interface, or to none.
    """
    url = urlsplit(lighthouse)
    addresses = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = addresses[0]
    with socket.socket(family, kind) as udp:
        udp.connect(target)  # This picks a route, and sends nothing.
        return str(udp.getsockname()[0])

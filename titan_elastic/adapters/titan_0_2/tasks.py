"""What the agent's child processes run: the check of a job, and its trainers."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torchtitan.tools.logging import init_logger

from titan_elastic.adapters.titan_0_2 import trainer
from titan_elastic.adapters.titan_0_2.checkpoints import preflight
from titan_elastic.adapters.titan_0_2.checkpoints.folder import CheckpointFolder
from titan_elastic.adapters.titan_0_2.config import parse
from titan_elastic.adapters.titan_0_2.config_summary import versions
from titan_elastic.adapters.titan_0_2.layout import Layout, describe, machine_problems, resolve
from titan_elastic.adapters.titan_0_2.memory import describe_memory
from titan_elastic.agent.process_log import log_to
from titan_elastic.config import ConfigError
from titan_elastic.devices import health, masks, sharing
from titan_elastic.devices.detect import gpu_count
from titan_elastic.ipc.channel import Channel, Message
from titan_elastic.job import launch_script
from titan_elastic.job.faults import parse_schedule
from titan_elastic.job.source import JobSource
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.store import open_store
from titan_elastic.replica.heartbeat import HeartbeatSender, starting_up
from titan_elastic.replica.identity import ReplicaIdentity

_CLUSTER_KEYS = (
    "launcher",
    "hosts",
    "hosts_per_replica",
    "interface",
    "slurm_options",
    "kubernetes_selector",
)


def check(link: Channel, order: Message) -> None:
    """Tells the controller, which has no torch, what it needs to know of the job."""
    try:
        launch_script.load(order)
        config = parse(JobSource(**order["job"]))
        section = config.fault_tolerance
        seeding = config.checkpoint.create_seed_checkpoint
        ranks = int(seeding) or section.ranks_per_replica or order["ranks"]
        layout = resolve(config, ranks, order.get("group_size", 0))
        group_size, is_local = layout.settings.group_size, section.launcher == "local"
        gpus_needed = 1 if layout.shares_gpu else _ranks_on_a_host(config, layout)
        problems, warnings = machine_problems(config, gpus_needed), list(layout.warnings)
        warnings += preflight.check_settings(config)
        if is_local or order["trains_here"]:
            gpus = health.check(masks.vendor())
            problems += filter(None, [gpus.problem()])
            warnings += gpus.warnings()
            problems += preflight.writing_problems(config)
            if section.enable:
                warnings += preflight.check_folder(config, group_size * layout.data_ranks)
        faults = parse_schedule(section.inject, group_size, layout.ranks)
    except ConfigError as error:
        link.send("refused", reason=str(error))
        return
    description = describe(config, layout)
    if order.get("dry_run"):
        description += describe_memory(config, layout)
    link.send(
        "checked",
        enable=section.enable,
        run_dir=os.path.abspath(config.job.dump_folder),
        group_size=group_size,
        ranks=layout.ranks,
        steps=layout.settings.steps,
        saves=layout.settings.checkpoint_interval > 0,
        prometheus_port=section.prometheus_port,
        shrink=layout.settings.shrink,
        log_interval=config.metrics.log_freq,
        hang_timeout=section.hang_timeout_seconds,
        writes_metrics=config.metrics.enable_tensorboard or config.metrics.enable_wandb,
        faults=[asdict(fault) for fault in faults],
        description=description,
        warnings=warnings,
        problems=problems,
        # Hosts whose traits differ cannot train together.
        traits=_traits(layout),
        checkpoint_dir=os.path.abspath(CheckpointFolder(config, None).path),
        title=config.job.description,
        count=group_size * section.hosts_per_replica + section.spare_hosts,
        fewest=section.min_replica_size * section.hosts_per_replica,
        host_timeout=section.host_timeout_seconds,
        **{key: getattr(section, key) for key in _CLUSTER_KEYS},
    )


def _traits(layout: Layout) -> str:
    backend = f"{layout.backend} {layout.settings.float8}".strip()
    packages = (f"{name} {number}" for name, number in versions().items())
    return ", ".join([f"{layout.ranks} ranks a replica", backend, *packages])


def _ranks_on_a_host(config: Any, layout: Layout) -> int:
    section = config.fault_tolerance
    if section.launcher == "local":
        return layout.settings.group_size * layout.ranks
    return int(layout.ranks // section.hosts_per_replica)


def train(link: Channel, order: Message) -> None:
    """Gets ready, and then waits to be told which rank of which replica it is."""
    with starting_up(link):
        trainer_class = launch_script.load(order)
        config = parse(JobSource(**order["job"]))
        layout = resolve(config, order["ranks"], order.get("group_size", 0))
    if layout.shares_gpu:
        sharing.pose_as_own_host()

    place = link.receive()
    log_to(Path(place["log"]), link.warn)
    init_logger()
    activity = HeartbeatSender(link)
    rank, host = place["rank"], place["host"]
    if rank == 0:
        store = open_store(host)
        link.send("store", address=host, port=store.port)
    address = link.receive()
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(layout.ranks),
        # An index among the GPUs that the user made visible, so no mask has to be rewritten.
        LOCAL_RANK=str(place["device"] if gpu_count() and not layout.shares_gpu else 0),
        MASTER_ADDR=address["address"],
        MASTER_PORT=str(address["port"]),
        TORCHELASTIC_USE_AGENT_STORE="True",  # Makes every rank a client of the store above.
    )
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) // _ranks_on_a_host(config, layout)
        torch.set_num_threads(max(1, cores))
    if not config.fault_tolerance.enable:
        trainer.train_plainly(trainer_class, config)
        return
    config.fault_tolerance.replica_id = replica = place["replica"]
    identity = ReplicaIdentity(
        replica=replica,
        incarnation_id=place["token"],
        lighthouse=f"http://{order['lighthouse']}",
        host=host,
        launch_id=order["run"],
        secret=order["secret"],
        committed_term=place["committed_term"],
        cold_slot_seconds=place["cold_slot_seconds"],
    )
    trainer.train(trainer_class, config, layout, identity, AgentLink(link), activity)

"""The entry points for an agent's children: the job's check, a trainer and the metrics setup."""

import os
import pkgutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from titan_elastic.adapters import MetricsSetup, entry_points
from titan_elastic.adapters.titan import preflight
from titan_elastic.adapters.titan.checkpoints.options import checkpoint_path
from titan_elastic.adapters.titan.description import (
    checkpoint_bytes,
    describe,
    describe_memory,
    describe_saving,
    describe_settings,
    describe_work_units,
    snapshot_bytes,
)
from titan_elastic.adapters.titan.job import TitanJob, own_key_names
from titan_elastic.adapters.titan.layout import JobLayout, resolve
from titan_elastic.adapters.titan.options import versions
from titan_elastic.adapters.titan.rank import Rank, train_rank
from titan_elastic.compat import group_timeouts, socket_keys
from titan_elastic.config import ConfigError
from titan_elastic.devices import environment, health, host_memory, masks
from titan_elastic.devices.detect import gpu_count
from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.child_messages import (
    CheckJob,
    JobChecked,
    JobRefused,
    PrepareTrainer,
    RankAssignment,
    StoreAddress,
)
from titan_elastic.job import launch_script, places
from titan_elastic.job.code import data_files
from titan_elastic.job.code.digests import module_digests
from titan_elastic.job.faults import check_survivable, parse_schedule
from titan_elastic.job.process_log import AGENT_IS_GONE, log_to
from titan_elastic.job.spec import ClusterSpec, JobSpec, LaunchSpec
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.cross_replica import open_store
from titan_elastic.replica.comm.intra_replica import sign_objects
from titan_elastic.replica.context import ReplicaIdentity
from titan_elastic.replica.data.generators import note_unseeded
from titan_elastic.replica.heartbeat import HeartbeatSender, starting_up


def check(channel: Channel, task: CheckJob) -> None:
    """Tells the controller, which has no torch, what it needs to know of the job."""
    try:
        job = _load(task.launch)
        with own_key_names(job):
            channel.send(_check(job, task))
    except ConfigError as error:
        channel.send(JobRefused(str(error)))


def train(channel: Channel, task: PrepareTrainer) -> None:
    """Gets ready, waits to be told which rank of which replica it is, and then trains."""
    launch = task.launch
    with starting_up(channel):
        socket_keys.use_secret(launch.secret)
        sign_objects(launch.secret)
        note_unseeded()
        job = _load(launch)
        layout = resolve(job, launch.ranks, launch.group_size)
        module_digests()  # While there is time.
    if layout.shares_gpu:
        environment.pose_as_own_host()

    assignment = channel.receive(RankAssignment)
    log_to(Path(assignment.log), channel.warn, once=AGENT_IS_GONE)
    job.start_logging()
    heartbeat = HeartbeatSender(channel)
    if assignment.rank == 0:
        store = open_store(assignment.host)  # It serves until this variable is dropped.
        channel.send(StoreAddress(assignment.host, store.port))
    _set_rank_environment(assignment, channel.receive(StoreAddress), layout)
    if "OMP_NUM_THREADS" not in os.environ:
        # By the slots and not the replicas, since the number of threads changes a CPU's rounding.
        ranks = _ranks_on_a_host(job, layout, layout.settings.group_size)
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    if not job.fault_tolerance.enable:
        data_files.end_start_up()
        job.train_plainly()
        return
    _leave_hangs_to_the_controller(job.config.comm)
    job.fault_tolerance.replica_id = assignment.replica
    identity = ReplicaIdentity(
        replica=assignment.replica,
        incarnation_id=assignment.incarnation_id,
        lighthouse=f"http://{launch.lighthouse}",
        host=assignment.host,
        roster=assignment.roster,
        secret=launch.secret,
        launch_id=launch.launch_id,
        journal_dir=launch.journal_dir,
        committed_term=assignment.committed_term,
        cold_slot_seconds=assignment.cold_slot_seconds,
    )
    agent = AgentLink(channel)
    agent.on_admission.append(partial(setattr, job.fault_tolerance, "replica_id"))
    train_rank(job, Rank(layout, identity, agent, heartbeat))


def metrics_setup(launch: LaunchSpec) -> MetricsSetup:
    """Returns where the job's config wants its metrics."""
    job = _load(launch)
    data_files.end_start_up()
    config = job.config
    return MetricsSetup(
        folder=Path(job.dump_folder, config.metrics.save_tb_folder),
        tensorboard=config.metrics.enable_tensorboard,
        open_wandb=job.open_wandb if config.metrics.enable_wandb else None,
    )


def _load(launch: LaunchSpec) -> TitanJob:
    """Imports the launch script first, since that may register parts of the job."""
    data_files.begin_start_up()
    trainer_class = launch_script.load(launch.script, launch.trainer)
    job: TitanJob = pkgutil.resolve_name(entry_points().load)(launch.source, trainer_class)
    job.script = launch.script
    return job


def _check(job: TitanJob, task: CheckJob) -> JobChecked:
    config, section = job.config, job.fault_tolerance
    ranks = 1 if job.creates_seed_checkpoint else section.ranks_per_replica or task.launch.ranks
    layout = resolve(job, ranks, task.launch.group_size)
    group_size = layout.settings.group_size
    gpus_needed = 1 if layout.shares_gpu else _ranks_on_a_host(job, layout, layout.replicas)
    problems = preflight.machine_problems(job, gpus_needed)
    preflight.check_settings(job)
    warnings = list(layout.warnings)
    gpu_health, size = None, checkpoint_bytes(job) if section.enable else None
    for_snapshots = snapshot_bytes(job, layout, size)
    if section.launcher == "local" or task.on_worker:
        gpu_health = health.check(masks.vendor())
        problems += filter(None, [gpu_health.problem()])
        warnings += gpu_health.warnings()
        problems += preflight.writing_problems(job)
        if reason := host_memory.why_no_room(for_snapshots):
            warnings.append(f"a lone replica will use the disk in place of snapshots: {reason}")
        if not socket_keys.is_supported():
            warnings.append("this kernel lacks TCP_MD5SIG, so the lighthouse and stores are open")
        if section.enable:
            warnings += preflight.check_folder(job, layout, task.launch.launch_id)
    faults = parse_schedule(section.inject, layout.replicas, layout.ranks)
    checks = tuple(
        k for k in ("audit_interval", "max_skipped_batches") if getattr(layout.settings, k)
    )
    check_survivable(faults, checks)
    description = describe(job, layout)
    if for_snapshots and layout.replicas == 1:
        description.append(
            f"snapshots: {host_memory.format_bytes(for_snapshots)} of each host's memory"
        )
    if section.enable:
        description.append(describe_saving(job, size))
    if task.dry_run:
        description += describe_work_units(job, layout) + describe_memory(job, layout)
    spec = JobSpec(
        title=job.title,
        is_fault_tolerant=section.enable,
        run_dir=os.path.abspath(job.dump_folder),
        checkpoint_dir=places.absolute(checkpoint_path(job)),
        saves_checkpoints=layout.settings.saves,
        group_size=group_size,
        replicas=layout.replicas,
        units=layout.settings.units,
        is_resizable=not layout.settings.own_slot_only,
        ranks=layout.ranks,
        steps=layout.settings.steps,
        shrink=layout.settings.shrink,
        hang_timeout=section.hang_timeout_seconds,
        log_interval=config.metrics.log_freq,
        prometheus_port=section.prometheus_port,
        writes_metrics=config.metrics.enable_tensorboard or config.metrics.enable_wandb,
        faults=faults,
        cluster=_cluster_spec(section, layout.replicas),
        description=description,
        warnings=[job.with_own_key_names(text) for text in warnings],
        problems=[job.with_own_key_names(text) for text in problems],
        host_traits=_host_traits(layout),
        gpus=0 if layout.shares_gpu else gpu_count(),
        checks=checks,
        on_event=section.on_event.strip(),
        takes_snapshots=layout.shards_on_a_host > 0,
        batch_ramp=layout.settings.batches.stages if section.batch_ramp else [],
        settings=describe_settings(job),
    )
    return JobChecked(spec, gpu_health, data_files.used_so_far(spec.run_dir))


def _cluster_spec(section: Any, replicas: int) -> ClusterSpec:
    return ClusterSpec(
        launcher=section.launcher,
        hosts=section.hosts,
        hosts_per_replica=section.hosts_per_replica,
        wanted_hosts=replicas * section.hosts_per_replica + section.spare_hosts,
        min_hosts=section.min_replica_size * section.hosts_per_replica,
        host_timeout=section.host_timeout_seconds,
        controller_timeout=section.controller_timeout_seconds,
        interface=section.interface,
        slurm_options=section.slurm_options,
        kubernetes_selector=section.kubernetes_selector,
        worker_command=section.worker_command,
    )


def _host_traits(layout: JobLayout) -> str:
    backend = f"{layout.backend} {layout.settings.float8}".strip()
    packages = (f"{name} {number}" for name, number in versions().items())
    kernel = [] if socket_keys.is_supported() else ["no TCP_MD5SIG"]
    return ", ".join([f"{layout.ranks} ranks a replica", backend, *packages, *kernel])


def _ranks_on_a_host(job: TitanJob, layout: JobLayout, replicas: int) -> int:
    section = job.fault_tolerance
    if section.launcher == "local":
        return replicas * layout.ranks
    return int(layout.ranks // section.hosts_per_replica)


def _leave_hangs_to_the_controller(comm: Any) -> None:
    """Only the controller can tell a hang from a suspension. A timeout of the user's stands."""
    group_timeouts.make_endless_the_default()
    if comm.train_timeout_seconds == type(comm)().train_timeout_seconds:
        comm.train_timeout_seconds = int(group_timeouts.ENDLESS.total_seconds())


def _set_rank_environment(
    assignment: RankAssignment, store: StoreAddress, layout: JobLayout
) -> None:
    """Sets the variables that torchrun would have set for this rank."""
    socket_keys.expect_store("ranks", f"{store.address}:{store.port}")
    os.environ.update(
        RANK=str(assignment.rank),
        WORLD_SIZE=str(layout.ranks),
        # An index among the GPUs that the user made visible, so no mask has to be rewritten.
        LOCAL_RANK=str(assignment.device if gpu_count() and not layout.shares_gpu else 0),
        MASTER_ADDR=store.address,
        MASTER_PORT=str(store.port),
        TORCHELASTIC_USE_AGENT_STORE="True",  # Makes every rank a client of rank 0's store.
    )

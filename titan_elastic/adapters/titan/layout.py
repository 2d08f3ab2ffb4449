"""Works out how a job is divided into replicas, ranks and microbatches, and what they agree on."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from titan_elastic.adapters.titan.batch_schedule import batch_schedule
from titan_elastic.adapters.titan.config_checks import check_config
from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.config import ConfigError, FaultTolerance
from titan_elastic.devices.detect import float8_dtype, gpu_count, pick_backend
from titan_elastic.job import places
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.messages import MAX_REPLICAS, SharedSettings

_DEFAULT_LOCAL_GROUP_SIZE = 2
_DEFAULT_CHECKSUM_INTERVAL = 20
_MAX_SLOTS = 4096


@dataclass(frozen=True)
class JobLayout:
    """A job's shape, with every default and "auto" of its config worked out."""

    # What the protocol needs to know, such as the number of slots.
    settings: SharedSettings
    # The number of replicas that the launch begins with.
    replicas: int
    # The ranks in one replica.
    ranks: int
    # Those of them that read different rows: the product of the data-parallel degrees.
    data_ranks: int
    # What keeps a slot's microbatches in one work unit. It is empty if each is a unit of its own.
    why_slots_stay_whole: str
    # Whether a gradient is final when its hook runs, so that it can be exchanged right then.
    can_overlap: bool
    # The backend between replicas: "gloo", or "nccl" for both NCCL and RCCL.
    backend: str
    # Whether all ranks of all replicas use this machine's only GPU.
    shares_gpu: bool
    # The steps between two comparisons of the replicas' checksums.
    checksum_interval: int
    # How many copies of a rank's shard the snapshots keep on one host, or zero if there are none.
    shards_on_a_host: int
    # What the user should know of how the config was taken.
    warnings: list[str]

    @property
    def accumulation(self) -> int:
        """The microbatches that a data rank computes for one slot of the first step."""
        return self.settings.batches.size(1)


def resolve(
    job: TitanJob,
    ranks: int = 0,
    group_size: int = 0,
    is_placed: bool = False,
) -> JobLayout:
    """Returns the job's layout, or raises ConfigError if the job cannot be trained.

    It also changes the config: it respells names, and turns off what cannot apply. Pass `ranks` and
    `group_size` if they are settled already, and zero to have them worked out. `is_placed` says
    that another launcher, such as torchrun, has put the ranks on their hosts and devices.
    """
    config, section = job.config, job.fault_tolerance
    check_config(config)
    warnings = job.check()
    if job.creates_seed_checkpoint:
        section.enable = False
    elif not section.enable:
        keys = (k for k in ("batch_ramp", "skip_batches", "skip_spikes") if getattr(section, k))
        warnings += [f"fault_tolerance.{key} has no effect on plain TorchTitan" for key in keys]
    group_size = (group_size or _group_size(section)) if section.enable else 1
    ranks, data_ranks = _ranks(config, group_size, ranks or section.ranks_per_replica)
    if section.launcher != "local" and not section.enable:
        raise ConfigError("plain TorchTitan runs on this machine only: remove the launcher key")
    on_this_machine = section.launcher == "local" and not is_placed
    # Only NCCL has been tried with the ranks of one replica on one GPU.
    may_share = on_this_machine and gpu_count() == 1 and not (torch.version.hip and ranks > 1)
    batches = batch_schedule(job, group_size, data_ranks)
    why_whole = _why_slots_stay_whole(job, data_ranks)
    _fit_to_object_storage(job)
    warnings += job.fit_to_replicas() if section.enable else []
    settings = _shared_settings(job, group_size, batches, 1 if why_whole else batches.largest)
    replicas = _replica_count(config, settings)
    shares_gpu = may_share and max(group_size, replicas) * ranks > 1
    backend, warning = pick_backend(section.process_group, shares_gpu)
    warnings += [warning] if warning else []
    if shares_gpu:
        warnings.append(f"{replicas * ranks} ranks share one GPU: good for a try, but slow")
    warnings += _turn_off_gpu_options(job)
    obstacle = _why_no_overlap(job, ranks, data_ranks)
    if section.overlap_exchange == "on" and obstacle:
        raise ConfigError(f'fault_tolerance.overlap_exchange = "on" does not work with {obstacle}')
    return JobLayout(
        settings=settings,
        replicas=replicas,
        ranks=ranks,
        data_ranks=data_ranks,
        why_slots_stay_whole=why_whole,
        can_overlap=not obstacle,
        backend=backend,
        shares_gpu=shares_gpu,
        checksum_interval=section.checksum_interval or _DEFAULT_CHECKSUM_INTERVAL,
        shards_on_a_host=0 if is_placed else _shards_on_a_host(section, ranks),
        warnings=warnings,
    )


def _fit_to_object_storage(job: TitanJob) -> None:
    section = job.checkpoint
    if not job.fault_tolerance.enable:
        return
    if places.is_url(job.dump_folder):
        raise ConfigError("job.dump_folder must be on a disk. Give the URL as checkpoint.folder")
    for key, in_hf in ("folder", "last_save_in_hf"), ("initial_load_path", "initial_load_in_hf"):
        if (
            job.has_checkpoints
            and places.in_store(getattr(section, key))
            and getattr(section, in_hf)
        ):
            raise ConfigError(
                f"checkpoint.{in_hf} needs checkpoint.{key} to be on a disk. "
                "`titan-elastic export` converts a checkpoint from anywhere"
            )
    if (
        job.writes_checkpoints
        and places.in_store(section.folder)
        and section.async_mode == "disabled"
    ):
        section.async_mode = "async"  # Or an outage would stop the training.


def _shards_on_a_host(section: Any, ranks: int) -> int:
    """Each rank has two buffers on its own host, and on a cluster two on another."""
    if not (section.enable and section.snapshot_budget_percent and section.min_replica_size == 1):
        return 0
    hosts: int = section.hosts_per_replica
    return (4 if hosts > 1 else 2) * ranks // hosts


def _group_size(section: Any) -> int:
    """Returns the number of slots: the config's, or else as many as the hosts have room for."""
    hosts = 0
    if section.worker_command and section.launcher != "slurm":
        raise ConfigError('fault_tolerance.worker_command needs launcher = "slurm"')
    if section.launcher == "local":
        for key, default in ("hosts", []), ("hosts_per_replica", 1), ("spare_hosts", 0):
            if getattr(section, key) != default:
                raise ConfigError(f"fault_tolerance.{key} needs a launcher other than 'local'")
        return int(section.group_size or _DEFAULT_LOCAL_GROUP_SIZE)
    if section.launcher == "hosts":
        hosts = len(section.hosts)
        replicas = max(section.min_replica_size, section.replicas or section.group_size)
        needed = replicas * section.hosts_per_replica
        if hosts < needed:
            raise ConfigError(f"fault_tolerance.hosts lists {hosts}, but the job needs {needed}")
    elif section.launcher == "slurm" and "SLURM_JOB_ID" in os.environ:
        is_one_kind = "SLURM_HET_SIZE" not in os.environ  # Or it counts only the first component.
        hosts = int(os.environ.get("SLURM_JOB_NUM_NODES", 0)) * is_one_kind
    group_size = section.group_size or (hosts - section.spare_hosts) // section.hosts_per_replica
    if group_size < 1:
        raise ConfigError("set fault_tolerance.group_size, the number of slots and replicas")
    return int(group_size)


def _ranks(config: Any, group_size: int, ranks: int) -> tuple[int, int]:
    """Returns a replica's ranks and its data ranks. `ranks` is the wanted number, or zero.

    For example, with a tensor-parallel degree of 2 and 8 GPUs for 2 replicas, a replica has 4
    ranks, of which 2 are data ranks.
    """
    degrees, section = config.parallelism, config.fault_tolerance
    shard = degrees.data_parallel_shard_degree
    fills_the_rest = shard == -1  # FSDP then takes as many ranks as the other degrees leave.
    if shard < 1 and not fills_the_rest:
        raise ConfigError(f"parallelism.data_parallel_shard_degree is {shard}; use -1, 1 or more")
    ranks_per_data_rank = math.prod(
        getattr(degrees, f"{kind}_parallel_degree") for kind in ("context", "tensor", "pipeline")
    )
    fewest = ranks_per_data_rank * degrees.data_parallel_replicate_degree * max(shard, 1)
    hosts = section.hosts_per_replica
    gpus = gpu_count() // group_size if section.launcher == "local" else gpu_count() * hosts
    if not ranks:
        ranks = (gpus or math.lcm(fewest, hosts)) if fills_the_rest else fewest
    if ranks % hosts:
        raise ConfigError(
            f"a replica of {ranks} ranks cannot be spread evenly over "
            f"fault_tolerance.hosts_per_replica = {hosts}"
        )
    if ranks % fewest or (ranks != fewest and not fills_the_rest):
        raise ConfigError(
            f"the [parallelism] degrees multiply to {fewest}, which does not fit a replica of "
            f"{ranks} ranks. They describe one replica: change them or "
            "fault_tolerance.ranks_per_replica"
        )
    return ranks, ranks // ranks_per_data_rank


def _shared_settings(
    job: TitanJob, group_size: int, batches: BatchSchedule, units_per_slot: int
) -> SharedSettings:
    """Returns the job's settings. Raises ConfigError for what replicas cannot train together."""
    config, section, checkpoint = job.config, job.fault_tolerance, job.checkpoint
    if not section.enable:
        return SharedSettings(group_size=1, steps=config.training.steps, batches=batches)
    _check_fits_replicas(config, group_size)
    semi_sync = section.semi_sync_method is not None
    device = torch.device("cuda" if gpu_count() else "cpu")
    return SharedSettings(
        group_size=group_size,
        steps=config.training.steps,
        min_replicas=section.min_replica_size,
        shrink=semi_sync or section.batch_policy == "shrink",
        steps_per_commit=_steps_per_commit(section) if semi_sync else 1,
        own_slot_only=semi_sync,
        checkpoint_interval=checkpoint.interval if job.writes_checkpoints else 0,
        max_unsaved_seconds=60 * section.max_unsaved_minutes,
        # All replicas are audited in step 1, so there is always a checkpoint to go back to.
        checkpoint_first_step=bool(
            checkpoint.enable_first_step_checkpoint
            or section.max_unsaved_minutes
            or section.audit_interval
        ),
        float8=str(float8_dtype(device)) if job.uses_float8 or section.should_quantize else "",
        batches=batches,
        units_per_slot=units_per_slot,
        fixed_order=config.debug.deterministic and not semi_sync,
        has_audits=not semi_sync,
        audit_interval=0 if semi_sync else section.audit_interval,
        audit_tolerance=_audit_tolerance(job),
        max_skipped_batches=section.max_skipped_batches,
    )


def _why_slots_stay_whole(job: TitanJob, data_ranks: int) -> str:
    """Returns what keeps a slot's microbatches on one replica, or nothing if they may part."""
    config, section, degrees = job.config, job.fault_tolerance, job.config.parallelism
    if section.semi_sync_method:
        return "fault_tolerance.semi_sync_method"
    if degrees.pipeline_parallel_degree > 1:
        return "a pipeline schedule"
    if job.own_step:
        return f"the trainer's own {job.own_step}"
    if config.debug.deterministic and job.adds_twice:
        return f"debug.deterministic with {job.adds_twice}"
    # These two do not add each microbatch's finished gradient to the sum of the earlier ones, so
    # the bits would depend on where a slot is cut. FSDP does.
    is_parallel = max(degrees.data_parallel_replicate_degree, degrees.tensor_parallel_degree) > 1
    if config.debug.deterministic and is_parallel and not job.uses_fsdp(data_ranks):
        return "debug.deterministic with DDP or tensor parallelism, and no FSDP"
    return ""


def _why_no_overlap(job: TitanJob, ranks: int, data_ranks: int) -> str:
    """Returns what keeps the exchange from overlapping the backward pass, or nothing."""
    config = job.config
    if config.fault_tolerance.semi_sync_method:
        return "fault_tolerance.semi_sync_method"
    if config.parallelism.pipeline_parallel_degree > 1:
        return "a pipeline schedule"
    if job.own_step:
        return f"the trainer's own {job.own_step}"
    if job.adds_twice:
        return job.adds_twice
    if config.training.enable_cpu_offload:
        return "training.enable_cpu_offload"
    # These two reduce a gradient only after its hook has run.
    if ranks > 1 and not job.uses_fsdp(data_ranks):
        return "DDP or tensor parallelism, and no FSDP"
    return ""


def _replica_count(config: Any, settings: SharedSettings) -> int:
    """Returns how many replicas a launch begins with, or raises ConfigError if it cannot."""
    section = config.fault_tolerance
    if not section.enable:
        return 1
    replicas = int(section.replicas or settings.group_size)
    key = "replicas" if section.replicas else "group_size"
    if replicas > MAX_REPLICAS:
        raise ConfigError(
            f"fault_tolerance.{key} asks for {replicas} replicas, and a job can have at most "
            f"{MAX_REPLICAS}. Lower fault_tolerance.replicas, or make each replica larger"
        )
    if settings.own_slot_only and replicas != settings.group_size:
        raise ConfigError(
            "with fault_tolerance.semi_sync_method each replica has a slot of its own, so "
            "fault_tolerance.replicas must equal group_size"
        )
    if replicas > settings.units:
        raise ConfigError(
            f"fault_tolerance.replicas is {replicas}, but a step has only {settings.units} work "
            "units. Lower it, or raise fault_tolerance.group_size"
        )
    if section.min_replica_size > replicas:
        raise ConfigError(
            f"fault_tolerance.min_replica_size is {section.min_replica_size}, above the "
            f"{key} of {replicas}. Lower the one or raise the other"
        )
    return replicas


def fragment_count(section: Any) -> int:
    """Returns how many parts of the model take turns to sync, by the `[fault_tolerance]` keys."""
    if section.semi_sync_method != "diloco":
        return 1
    return len(section.module_fqns_per_model_fragment) or int(section.num_fragments)


def _check_fits_replicas(config: Any, group_size: int) -> None:
    if group_size > _MAX_SLOTS:
        raise ConfigError(f"fault_tolerance.group_size must be at most {_MAX_SLOTS}")
    for key in "audit_interval", "max_skipped_batches", "skip_spikes":
        is_set = getattr(config.fault_tolerance, key) not in (0, getattr(FaultTolerance, key))
        if is_set and config.fault_tolerance.semi_sync_method:
            raise ConfigError(
                f"fault_tolerance.{key} does not work with semi_sync_method, since no replica can "
                "then repeat another's work"
            )
    for key in "batch_ramp", "skip_batches":
        if getattr(config.fault_tolerance, key) and config.fault_tolerance.semi_sync_method:
            raise ConfigError(f"fault_tolerance.{key} does not work with semi_sync_method")


def _audit_tolerance(job: TitanJob) -> float:
    """Returns a part of a gradient's norm that is above what other kernels change by rounding."""
    debug, training = job.config.debug, job.config.training
    if debug.deterministic and not debug.deterministic_warn_only:
        return 0.0
    if job.uses_float8:
        return 0.25
    return 0.005 if training.mixed_precision_param == training.dtype == "float32" else 0.05


def _steps_per_commit(section: Any) -> int:
    """Returns the local steps between two syncs. Each sync takes the next fragment in turn."""
    steps_per_commit, remainder = divmod(section.sync_steps, fragment_count(section))
    if remainder:
        raise ConfigError(
            f"fault_tolerance.sync_steps is {section.sync_steps}, but must be a multiple of the "
            f"number of fragments, {fragment_count(section)}"
        )
    if section.fragment_sync_delay >= steps_per_commit:
        raise ConfigError(
            f"fault_tolerance.fragment_sync_delay must be below {steps_per_commit}, "
            "the steps between syncs"
        )
    if not 0 <= section.fragment_update_alpha <= 1:
        raise ConfigError("fault_tolerance.fragment_update_alpha must be from 0 to 1")
    return int(steps_per_commit)


def _turn_off_gpu_options(job: TitanJob) -> list[str]:
    """Turns off the options that need a GPU, if there is none. Returns a warning for each."""
    if gpu_count():
        return []
    warnings = []
    if job.checkpoint.async_mode == "async_with_pinned_mem":
        warnings.append('checkpoint.async_mode: pinned memory needs a GPU; using "async"')
        job.checkpoint.async_mode = "async"
    if job.config.training.enable_cpu_offload:
        warnings.append("training.enable_cpu_offload: there is no GPU to offload from; ignoring it")
        job.config.training.enable_cpu_offload = False
    return warnings

"""Works out a job's shape from its config, and refuses by name what cannot be trained."""

import math
import os
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torchtitan.components.tokenizer import build_hf_tokenizer
from torchtitan.experiments import _supported_experiments
from torchtitan.models import _supported_models
from torchtitan.protocols import train_spec

from titan_elastic.adapters.titan_0_2.config import spelt_as, suggestion, unlisted_choices
from titan_elastic.config import ConfigError
from titan_elastic.devices.detect import float8_dtype, gpu_count, pick_backend
from titan_elastic.protocol.messages import SharedSettings

_SUPPORTED_VERSION = "0.2.2"
_MAX_REPLICAS = 4096
_CHECKSUM_INTERVAL = 20
_LOWEST = {
    "fault_tolerance.group_size": 0,
    "fault_tolerance.ranks_per_replica": 0,
    "fault_tolerance.min_replica_size": 1,
    "fault_tolerance.process_group_timeout_ms": 1,
    "fault_tolerance.replica_id": 0,
    "fault_tolerance.hang_timeout_seconds": 0,
    "fault_tolerance.checksum_interval": 0,
    "fault_tolerance.final_save_timeout_seconds": 0,
    "fault_tolerance.sync_steps": 1,
    "fault_tolerance.num_fragments": 1,
    "fault_tolerance.fragment_sync_delay": 0,
    "fault_tolerance.hosts_per_replica": 1,
    "fault_tolerance.spare_hosts": 0,
    "fault_tolerance.host_timeout_seconds": 1,
    "fault_tolerance.prometheus_port": 0,
    "training.steps": 1,
    "training.local_batch_size": 1,
    "training.seq_len": 1,
    "checkpoint.interval": 1,
    "metrics.log_freq": 1,
    "parallelism.data_parallel_replicate_degree": 1,
    "parallelism.context_parallel_degree": 1,
    "parallelism.tensor_parallel_degree": 1,
    "parallelism.pipeline_parallel_degree": 1,
    "parallelism.expert_parallel_degree": 1,
}


@dataclass(frozen=True)
class Layout:
    settings: SharedSettings
    ranks: int
    # Ranks of a replica that read different rows.
    data_ranks: int
    accumulation: int
    backend: str
    # Whether all ranks of all replicas use this machine's only GPU.
    shares_gpu: bool
    checksum_interval: int
    warnings: list[str]


def resolve(config: Any, ranks: int = 0, group_size: int = 0, is_placed: bool = False) -> Layout:
    """Also respells names in `config`. `ranks` and `group_size` are given once they are facts.

    `is_placed` says that another launcher has put the ranks on their hosts and devices.
    """
    found = version("torchtitan")
    if found.partition("+")[0] != _SUPPORTED_VERSION:
        raise ConfigError(
            f"TorchTitan {found} is not supported: pip install torchtitan=={_SUPPORTED_VERSION}"
        )
    for key, lowest in _LOWEST.items():
        section, name = key.split(".")
        if section == "checkpoint" and not config.checkpoint.enable:
            continue
        if not (value := getattr(getattr(config, section), name)) >= lowest:
            raise ConfigError(f"{key} is {value}, but must be at least {lowest}")
    _check_model(config)
    section = config.fault_tolerance
    if section.prometheus_port > 65535:
        raise ConfigError("fault_tolerance.prometheus_port must be at most 65535")
    section.enable &= not config.checkpoint.create_seed_checkpoint
    group_size = (group_size or _group_size(section)) if section.enable else 1
    ranks, data_ranks = _ranks(config, group_size, ranks or section.ranks_per_replica)
    if section.launcher != "local" and not section.enable:
        raise ConfigError("plain TorchTitan runs on this machine only: remove the launcher key")
    on_this_machine = section.launcher == "local" and not is_placed
    # Only NCCL has been tried with the ranks of one replica on one GPU.
    may_share = on_this_machine and gpu_count() == 1 and not (torch.version.hip and ranks > 1)
    shares_gpu = may_share and group_size * ranks > 1
    backend, warning = pick_backend(section.process_group, shares_gpu)
    warnings = ([warning] if warning else []) + unlisted_choices(config)
    if shares_gpu:
        warnings.append(f"{group_size * ranks} ranks share one GPU: good for a try, but slow")
    if not gpu_count() and config.checkpoint.async_mode == "async_with_pinned_mem":
        warnings.append('checkpoint.async_mode: pinned memory needs a GPU; using "async"')
        config.checkpoint.async_mode = "async"
    if not gpu_count() and config.training.enable_cpu_offload:
        warnings.append("training.enable_cpu_offload: there is no GPU to offload from; ignoring it")
        config.training.enable_cpu_offload = False
    checksum_interval = 1 if config.debug.deterministic else _CHECKSUM_INTERVAL
    return Layout(
        settings=_shared_settings(config, group_size)
        if section.enable
        else SharedSettings(1, config.training.steps),
        ranks=ranks,
        data_ranks=data_ranks,
        accumulation=_accumulation(config, group_size * data_ranks),
        backend=backend,
        shares_gpu=shares_gpu,
        checksum_interval=section.checksum_interval or checksum_interval,
        warnings=warnings,
    )


def machine_problems(config: Any, gpus_needed: int) -> list[str]:
    """What keeps the job from running here, though it may run elsewhere."""
    problems = []
    gpus, parallelism = gpu_count(), config.parallelism
    if 0 < gpus < gpus_needed:
        problems.append(
            f"the job needs {gpus_needed} GPUs and {gpus} are visible. Lower "
            "fault_tolerance.group_size or fault_tolerance.ranks_per_replica"
        )
    for key in "context_parallel_degree", "expert_parallel_degree":
        if not gpus and getattr(parallelism, key) > 1:
            problems.append(f"parallelism.{key} needs GPUs, and there are none. Set it to 1")
    spec = train_spec.get_train_spec(config.model.name)
    assets = config.model.hf_assets_path
    if spec.build_tokenizer_fn is build_hf_tokenizer and not any(
        os.path.isfile(os.path.join(assets, name))
        for name in ("tokenizer.json", "vocab.json", "vocab.txt")
    ):
        problems.append(
            f"model.hf_assets_path: there is no tokenizer in {assets!r}. "
            "Point it at a folder with a tokenizer.json"
        )
    return problems


def describe(config: Any, layout: Layout) -> list[str]:
    settings, training, degrees = layout.settings, config.training, config.parallelism
    rows = settings.group_size * layout.data_ranks * layout.accumulation * training.local_batch_size
    replicate = degrees.data_parallel_replicate_degree
    policy = config.fault_tolerance.semi_sync_method or config.fault_tolerance.batch_policy
    return [
        f"model: {config.model.name} {config.model.flavor}, {settings.steps} steps",
        f"replicas: {settings.group_size} of {layout.ranks} rank{'s' * (layout.ranks > 1)} each "
        f"(at least {settings.min_replicas}), {policy}, over {layout.backend}",
        f"in a replica: replicate {replicate} x shard {layout.data_ranks // replicate} x context "
        f"{degrees.context_parallel_degree} x tensor {degrees.tensor_parallel_degree} x pipeline "
        f"{degrees.pipeline_parallel_degree}",
        f"global batch: {settings.group_size} slots x {layout.data_ranks} data ranks x "
        f"{layout.accumulation} microbatches x {training.local_batch_size} rows = {rows} rows, "
        f"{rows * training.seq_len:,} tokens",
    ]


def _known(key: str, value: str, known: Any) -> str:
    value = spelt_as(value, known)
    if value not in known:
        raise ConfigError(f"{key} {value!r} is not known. {suggestion(value, known)}")
    return value


def _check_model(config: Any) -> None:
    model = config.model
    names = {*train_spec._extra_train_specs, *_supported_models, *_supported_experiments}
    model.name = _known("model.name", model.name, names)
    flavors = train_spec.get_train_spec(model.name).model_args
    model.flavor = _known("model.flavor", model.flavor, flavors)
    config.optimizer.name = spelt_as(config.optimizer.name, ["Adam", "AdamW"])


def _group_size(section: Any) -> int:
    hosts = 0
    if section.launcher == "local":
        for key, default in ("hosts", []), ("hosts_per_replica", 1), ("spare_hosts", 0):
            if getattr(section, key) != default:
                raise ConfigError(f"fault_tolerance.{key} needs a launcher other than 'local'")
        return int(section.group_size or 2)
    if section.launcher == "hosts":
        hosts = len(section.hosts)
        needed = max(section.min_replica_size, section.group_size) * section.hosts_per_replica
        if hosts < needed:
            raise ConfigError(f"fault_tolerance.hosts lists {hosts}, but the job needs {needed}")
    elif section.launcher == "slurm":
        hosts = int(os.environ.get("SLURM_JOB_NUM_NODES", 0))
    group_size = section.group_size or (hosts - section.spare_hosts) // section.hosts_per_replica
    if group_size < 1:
        raise ConfigError("set fault_tolerance.group_size, the number of replicas")
    return int(group_size)


def _ranks(config: Any, group_size: int, ranks: int) -> tuple[int, int]:
    degrees = config.parallelism
    shard = degrees.data_parallel_shard_degree
    if shard != -1 and shard < 1:
        raise ConfigError(f"parallelism.data_parallel_shard_degree is {shard}; use -1, 1 or more")
    beside_data = math.prod(
        getattr(degrees, f"{kind}_parallel_degree") for kind in ("context", "tensor", "pipeline")
    )
    fewest = beside_data * degrees.data_parallel_replicate_degree * max(shard, 1)
    section = config.fault_tolerance
    hosts = section.hosts_per_replica
    gpus = gpu_count() // group_size if section.launcher == "local" else gpu_count() * hosts
    ranks = ranks or (shard == -1 and (gpus or math.lcm(fewest, hosts))) or fewest
    if ranks % hosts:
        raise ConfigError(
            f"a replica of {ranks} ranks cannot be spread evenly over "
            f"fault_tolerance.hosts_per_replica = {hosts}"
        )
    if ranks % fewest or (shard != -1 and ranks != fewest):
        raise ConfigError(
            f"the [parallelism] degrees multiply to {fewest}, which does not fit a replica of "
            f"{ranks} ranks. They describe one replica: change them or "
            "fault_tolerance.ranks_per_replica"
        )
    return ranks, ranks // beside_data


def _accumulation(config: Any, data_ranks: int) -> int:
    training = config.training
    if training.global_batch_size < 0:
        return 1
    unit = data_ranks * training.local_batch_size
    if training.global_batch_size % unit or not training.global_batch_size:
        raise ConfigError(
            f"training.global_batch_size is {training.global_batch_size}, but must be a multiple "
            f"of {unit}: {data_ranks} data ranks over all replicas times a local_batch_size of "
            f"{training.local_batch_size}"
        )
    return int(training.global_batch_size // unit)


def _shared_settings(config: Any, group_size: int) -> SharedSettings:
    section, checkpoint = config.fault_tolerance, config.checkpoint
    if group_size > _MAX_REPLICAS:
        raise ConfigError(f"fault_tolerance.group_size must be at most {_MAX_REPLICAS}")
    if section.min_replica_size > group_size:
        raise ConfigError(
            f"fault_tolerance.min_replica_size is {section.min_replica_size}, above the "
            f"group_size of {group_size}. Lower the one or raise the other"
        )
    if config.optimizer.early_step_in_backward:
        raise ConfigError(
            "optimizer.early_step_in_backward changes weights before replicas agree on a step. "
            "Turn it off"
        )
    if config.comm.mode != "default":
        raise ConfigError(
            f"comm.mode {config.comm.mode!r} does not train. Set fault_tolerance.enable = false"
        )
    if checkpoint.enable and checkpoint.keep_latest_k == 1:
        raise ConfigError("checkpoint.keep_latest_k is 1, but TorchTitan needs 0, 2 or more")
    semi_sync = section.semi_sync_method is not None
    uses_float8 = section.should_quantize or any("float8" in c for c in config.model.converters)
    device = torch.device("cuda" if gpu_count() else "cpu")
    return SharedSettings(
        group_size=group_size,
        steps=config.training.steps,
        min_replicas=section.min_replica_size,
        shrink=semi_sync or section.batch_policy == "shrink",
        steps_per_commit=_stride(section) if semi_sync else 1,
        own_slot_only=semi_sync,
        checkpoint_interval=checkpoint.interval * (checkpoint.enable and not checkpoint.load_only),
        checkpoint_first_step=checkpoint.enable_first_step_checkpoint,
        float8=str(float8_dtype(device)) if uses_float8 else "",
    )


def fragment_count(section: Any) -> int:
    if section.semi_sync_method != "diloco":
        return 1
    return len(section.module_fqns_per_model_fragment) or int(section.num_fragments)


def _stride(section: Any) -> int:
    steps_per_commit, rest = divmod(section.sync_steps, fragment_count(section))
    if rest:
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

"""Describes a job for the user: its layout, its checkpoints, and the memory that it will need."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.tools.utils import set_default_dtype

from titan_elastic.adapters.titan.checkpoints.options import checkpoint_path
from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.adapters.titan.layout import JobLayout, fragment_count
from titan_elastic.devices.host_memory import format_bytes
from titan_elastic.job import places
from titan_elastic.job.code.digests import module_digests
from titan_elastic.protocol.deal import MAX_BORROWED_UNITS, units_of_the_busiest
from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.replica.comm.reduce import buffer_budget
from titan_elastic.replica.data.streams import READ_AHEAD_BYTES

# Smaller units are suggested if a missing replica costs this many times its share of the speed.
_WORTH_ADVICE = 1.1
_STAGES_SHOWN = 4
_LONGEST_SETTING = 200
# Matches KEY=VALUE if the key sounds like a secret's, or the value is a URL that may hold one.
_SECRET = re.compile(
    r"^[^=]*(on_event|worker_command|password|secret|credential|[._](token|key)=)|://\S*[@?]", re.I
)


def describe(job: TitanJob, layout: JobLayout) -> list[str]:
    """Returns the lines that the console shows at launch, and that `--dry-run` prints."""
    settings, degrees = layout.settings, job.config.parallelism
    replicate = degrees.data_parallel_replicate_degree
    policy = job.fault_tolerance.semi_sync_method or job.fault_tolerance.batch_policy
    streams, batches = settings.group_size * layout.data_ranks, settings.batches
    microbatches = streams * layout.accumulation
    later = [
        f"from step {step}: {size} microbatches x {job.describe_microbatches(streams * size)}"
        for step, size in batches.ramp
        if step > 1
    ]
    ranges = ", ".join(f"{first}-{last}" for first, last in batches.skipped)
    ranks = "1 rank" if layout.ranks == 1 else f"{layout.ranks} ranks"
    return [
        f"model: {job.model_name}, {settings.steps} steps",
        f"replicas: {layout.replicas} of {ranks} each "
        f"(at least {settings.min_replicas}), {policy}, over {layout.backend}",
        f"in a replica: replicate {replicate} x shard {layout.data_ranks // replicate} x context "
        f"{degrees.context_parallel_degree} x tensor {degrees.tensor_parallel_degree} x pipeline "
        f"{degrees.pipeline_parallel_degree}",
        f"global batch: {settings.group_size} slots x {layout.data_ranks} data ranks x "
        f"{layout.accumulation} microbatches x {job.describe_microbatches(microbatches)}",
        *(
            later
            if len(later) <= _STAGES_SHOWN
            else [*later[: _STAGES_SHOWN - 1], "...", later[-1]]
        ),
        *([f"passed over: the batches of steps {ranges}"] if ranges else []),
    ]


def describe_saving(job: TitanJob, size: int | None) -> str:
    """Returns the line on what is saved, when and where. `size` is a full checkpoint's bytes."""
    minutes = job.fault_tolerance.max_unsaved_minutes
    when = [f"every {job.checkpoint.interval} steps"] if job.writes_checkpoints else []
    when += [f"after {minutes:g} unsaved minutes"] if minutes else []
    if not when:
        return "checkpoints: none, since fault_tolerance.max_unsaved_minutes is 0"
    kind = "checkpoints" if job.writes_checkpoints else "safety checkpoint"
    about = f" (about {format_bytes(size)})" if size else ""
    return (
        f"{kind}: the whole training state{about}, {', '.join(when)} and at any ending, "
        f"in {places.absolute(checkpoint_path(job))}"
    )


def describe_settings(job: TitanJob) -> dict[str, str]:
    """Returns the settings for the event log, which is passed around. So a secret is a digest."""
    shown = {"the trainer class": job.trainer_class.__qualname__}
    for key, text in job.all_settings():
        is_hidden = len(text) > _LONGEST_SETTING or _SECRET.search(f"{key}={text}")
        is_empty = text in ("''", "[]", "None")
        shown[key] = f"digest {digest(text)[:8]}" if is_hidden and not is_empty else text
    return shown | {name: f"digest {text[:8]}" for name, text in module_digests().items()}


def snapshot_bytes(job: TitanJob, layout: JobLayout, size: int | None) -> int:
    """Returns what snapshots take on each host, or zero. `size` is a full checkpoint's bytes."""
    copies: int = job.config.parallelism.data_parallel_replicate_degree * layout.shards_on_a_host
    return (size or 0) * copies // layout.ranks


def describe_work_units(job: TitanJob, layout: JobLayout) -> list[str]:
    """Returns the lines of `--dry-run` on what a missing replica costs, and how to lower that."""
    settings, replicas = layout.settings, layout.replicas
    if not job.fault_tolerance.enable or settings.own_slot_only:
        return []
    reason = layout.why_slots_stay_whole
    kind = f"whole slots, because of {reason}" if reason else "one for each microbatch"
    step = "the largest step" if settings.batches.ramp else "a step"
    lines = [f"work units: {settings.units} in {step} ({kind})"]
    if replicas <= settings.min_replicas:
        return [*lines, "while a replica is out: training waits"]
    if settings.shrink:
        return [*lines, "while a replica is out: a step leaves out its part of the batch"]
    usual, without = (units_of_the_busiest(settings, count) for count in (replicas, replicas - 1))
    lines.append(f"while a replica is out: a step takes {without / usual:.2f} times as long")
    if without / usual > _WORTH_ADVICE * replicas / (replicas - 1):
        lines.append(
            "to lower that: raise fault_tolerance.group_size, keep fault_tolerance.replicas at "
            f"{replicas}, and make each slot smaller"
            if reason
            else f"to lower that: {job.smaller_units_advice}, so that there are more units"
        )
    return lines


@dataclass(frozen=True)
class _Shard:
    """One rank's part of the model, taking all ranks' parts to be equal. Sizes are in bytes."""

    # The number of parameters in the whole model.
    parameters: int
    # This rank's weights, the frozen ones too.
    weights: int
    # Its gradient. Each of Adam's two moments is as large.
    gradient: int
    # Its gradient in pinned memory, where torch rounds each allocation up to a power of two.
    pinned_gradient: int


def _meta_parameters(job: TitanJob) -> list[torch.nn.Parameter]:
    """Builds the whole model on the meta device."""
    with torch.device("meta"), set_default_dtype(TORCH_DTYPE_MAP[job.config.training.dtype]):
        return list(job.build_model().parameters())


def _measure_shard(job: TitanJob, layout: JobLayout) -> _Shard:
    parameters, degrees = _meta_parameters(job), job.config.parallelism
    stages = degrees.pipeline_parallel_degree
    # The number of ranks over which each tensor is divided.
    shards = layout.ranks // degrees.data_parallel_replicate_degree // stages
    trained = [math.ceil(p.nbytes / shards) for p in parameters if p.requires_grad and p.numel()]
    return _Shard(
        parameters=sum(p.numel() for p in parameters),
        weights=sum(p.nbytes for p in parameters) // shards // stages,
        gradient=sum(trained) // stages,
        pinned_gradient=sum(1 << (size - 1).bit_length() for size in trained) // stages,
    )


def saved_bytes(job: TitanJob, parameters: Iterable[torch.Tensor]) -> int:
    """Returns the size of these parameters in a full checkpoint, if their optimizer is Adam."""
    outer = {"diloco": 2, "local_sgd": 1}.get(job.fault_tolerance.semi_sync_method or "", 0)
    copies = 3 + outer + job.ema_copies()
    return sum(
        p.numel() * p.element_size() * (copies if p.requires_grad else 1) for p in parameters
    )


def checkpoint_bytes(job: TitanJob) -> int | None:
    """Returns about how large a full checkpoint is, or None if only a trainer could tell."""
    try:
        return saved_bytes(job, _meta_parameters(job))
    except Exception:  # A user's model may need a running trainer in order to be built.
        return None


def _memory_line(kind: str, parts: dict[str, int], uncounted: str) -> str:
    """Returns the line on one kind of memory. `parts` has the bytes for each purpose."""
    listed = ", ".join(f"{format_bytes(size)} {purpose}" for purpose, size in parts.items() if size)
    total = f"{format_bytes(sum(parts.values()))} ({listed})" if listed else "nothing"
    return f"{kind} memory of a rank: {total}, plus {uncounted} as in plain TorchTitan"


def _most_waiting_gradients(settings: SharedSettings, replicas: int) -> int:
    """Returns how many finished gradients a replica may hold while it computes another."""
    fewest = replicas if settings.shrink else settings.min_replicas
    passes = math.ceil(settings.group_size / fewest)
    passes += settings.has_audits
    if settings.units_per_slot > 1:
        passes += MAX_BORROWED_UNITS
    # A run that is not deterministic adds its finished gradients together.
    return passes - 1 if settings.fixed_order else min(1, passes - 1)


def describe_memory(job: TitanJob, layout: JobLayout) -> list[str]:
    """Returns the lines of `--dry-run` on memory. They assume GPUs, whatever this machine has."""
    try:
        shard = _measure_shard(job, layout)
    except Exception as error:  # A user's model may need a running trainer in order to be built.
        return [f"memory: not known, because the model cannot be built here: {error!r}"]
    section, settings, config = job.fault_tolerance, layout.settings, job.config
    saved = shard.weights + 2 * shard.gradient
    state = {"of weights, gradients and Adam moments": saved + shard.gradient}
    state["of moving averages"] = job.ema_copies() * shard.gradient
    saved += state["of moving averages"]
    if section.enable and section.semi_sync_method:
        # Both keep the weights of the last sync, and DiLoCo also the outer momentum.
        outer = shard.gradient * (2 if section.semi_sync_method == "diloco" else 1)
        change = shard.gradient // fragment_count(section)
        state["of outer state and changes to sync"] = outer + 2 * change
    device, host = ({}, state) if config.training.enable_cpu_offload else (state, {})
    has_sums = section.enable and (settings.group_size > 1 or layout.replicas > 1)
    if has_sums and section.process_group == "gloo":
        host["of buffers between replicas"] = buffer_budget(shard.gradient, "cpu")
    elif has_sums:
        device["of buffers between replicas"] = buffer_budget(shard.gradient)
    if section.enable and not settings.own_slot_only:
        waiting = _most_waiting_gradients(settings, layout.replicas) * shard.pinned_gradient
        host["at most for finished work while replicas are out or slow"] = waiting
        if section.read_ahead_steps:
            host["at most for batches that are read ahead"] = 2 * READ_AHEAD_BYTES
    if section.enable and layout.replicas > 1:
        host["in a replica that is healed of an outdated state"] = saved
    buffers = layout.shards_on_a_host * section.hosts_per_replica // layout.ranks
    host["of snapshots while one replica trains alone"] = buffers * saved
    if settings.saves and job.checkpoint.async_mode != "disabled":
        host["in the replica that writes a checkpoint"] = saved
    return [
        f"parameters: {shard.parameters:,}",
        _memory_line("device", device, "activations and gathered layers"),
        _memory_line("host", host, "the program and its data"),
    ]

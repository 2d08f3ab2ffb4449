"""Translates TorchTitan's config into a replica's options, with what all replicas must share."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from titan_elastic.adapters.titan.engine import TitanEngine
from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.adapters.titan.layout import JobLayout
from titan_elastic.devices import environment
from titan_elastic.devices.detect import gpu_model
from titan_elastic.job.code.digests import module_digests
from titan_elastic.protocol.digest import digest
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.seeds import temporary_seed
from titan_elastic.version import __version__

# Those of our keys that must be equal in all replicas. The job lists TorchTitan's.
_COMPARED_KEYS = (
    "fault_tolerance.min_replica_size",
    "fault_tolerance.batch_policy",
    "fault_tolerance.audit_interval",
    "fault_tolerance.max_skipped_batches",
    "fault_tolerance.skip_spikes",
    "fault_tolerance.skip_batches",
    "fault_tolerance.batch_ramp",
    "fault_tolerance.max_unsaved_minutes",
    "fault_tolerance.semi_sync_method",
    "fault_tolerance.sync_steps",
    "fault_tolerance.num_fragments",
    "fault_tolerance.module_fqns_per_model_fragment",
    "fault_tolerance.fragment_sync_delay",
    "fault_tolerance.fragment_update_alpha",
    "fault_tolerance.should_quantize",
)


def replica_options(
    job: TitanJob, layout: JobLayout, engine: TitanEngine, has_controller: bool
) -> ReplicaOptions:
    """Returns the options for a trainer that has been built."""
    section, loaders = job.fault_tolerance, engine.loaders
    first_batch = None
    if not has_controller:  # A controller gives all replicas the same paths. torchrun may not.
        with temporary_seed(0, engine.device):
            first_batch = loaders.first_tensors()
    return ReplicaOptions(
        settings=layout.settings,
        config_summary=summarize_config(job, layout, engine.all_parameters, first_batch),
        microbatch_tokens=loaders.dp_world_size * job.microbatch_tokens,
        backend=layout.backend,
        transfer_timeout=section.process_group_timeout_ms / 1000,
        checksum_interval=layout.checksum_interval,
        final_save_timeout=section.final_save_timeout_seconds,
        seed=job.config.debug.seed,
        normalises_gradients=engine.normalises_gradients,
        semi_sync=engine.semi_sync_options(),
        read_ahead_steps=loaders.read_ahead_steps,
        overlap=section.overlap_exchange if layout.can_overlap else "off",
        run_dir=Path(job.dump_folder),
        skips_spikes=section.skip_spikes,
        snapshot_budget=section.snapshot_budget_percent / 100,
        shards_on_a_host=layout.shards_on_a_host,
        has_notes=engine.has_own_step,
        has_only_data_ranks=layout.ranks == layout.data_ranks and not engine.parts.dims.ep_enabled,
    )


def versions() -> dict[str, str]:
    """Returns the version of each package that must be the same on all hosts."""
    libraries = {name: version(name) for name in ("torch", "torchtitan")}
    return libraries | {"titan-elastic": __version__}


def summarize_config(
    job: TitanJob, layout: JobLayout, parameters: Sequence[torch.Tensor], first_batch: Any
) -> dict[str, str]:
    """Returns each setting as text, by the name that an error should give it.

    `first_batch` is that of slot 0. It is None under a controller, which gives all replicas the
    same files, and tells them how many they are.
    """
    summary = {f"the version of {name}": number for name, number in versions().items()}
    summary.update(job.compared_settings(has_same_paths=first_batch is None))
    summary.update((key, repr(attrgetter(key)(job.config))) for key in _COMPARED_KEYS)
    summary.update(module_digests())
    if first_batch is not None:
        summary["fault_tolerance.replicas"] = str(layout.replicas)
    if layout.settings.fixed_order:  # An audit would convict a replica that only rounds otherwise.
        summary.update(environment.what_decides_rounding(), **{"the GPU's model": gpu_model()})
    shapes = [(tuple(p.shape), p.dtype, p.requires_grad) for p in parameters]
    return summary | {
        "fault_tolerance.group_size": str(layout.settings.group_size),
        "fault_tolerance.ranks_per_replica": str(layout.ranks),
        "fault_tolerance.process_group": layout.backend,
        "fault_tolerance.checksum_interval": str(layout.checksum_interval),
        "the device's FP8 type": layout.settings.float8,
        "the digest of the parameters' shapes": digest(shapes),
        "the digest of the first batch": _batch_digest(first_batch),
    }


def _batch_digest(batch: Any) -> str:
    """Returns a digest of the batch's integer tensors, such as its tokens.

    Floats are left out, because each process may augment its images differently.
    """
    hashed = hashlib.blake2b(digest_size=8)
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int32, torch.int64):
            hashed.update(leaf.cpu().numpy().tobytes())
    return hashed.hexdigest()

"""Describes a job's layout for the user."""

from typing import Any

from titan_elastic.adapters.titan_0_2.layout import Layout


def describe(config: Any, layout: Layout) -> list[str]:
    """Returns the lines that the console shows at launch, and that `--dry-run` prints."""
    settings, training, degrees = layout.settings, config.training, config.parallelism
    rows = settings.group_size * layout.data_ranks * layout.accumulation * training.local_batch_size
    replicate = degrees.data_parallel_replicate_degree
    policy = config.fault_tolerance.semi_sync_method or config.fault_tolerance.batch_policy
    ranks = "1 rank" if layout.ranks == 1 else f"{layout.ranks} ranks"
    return [
        f"model: {config.model.name} {config.model.flavor}, {settings.steps} steps",
        f"replicas: {settings.group_size} of {ranks} each "
        f"(at least {settings.min_replicas}), {policy}, over {layout.backend}",
        f"in a replica: replicate {replicate} x shard {layout.data_ranks // replicate} x context "
        f"{degrees.context_parallel_degree} x tensor {degrees.tensor_parallel_degree} x pipeline "
        f"{degrees.pipeline_parallel_degree}",
        f"global batch: {settings.group_size} slots x {layout.data_ranks} data ranks x "
        f"{layout.accumulation} microbatches x {training.local_batch_size} rows = {rows} rows, "
        f"{rows * training.seq_len:,} tokens",
    ]

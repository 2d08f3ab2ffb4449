"""Compares what a job needs with what this machine has."""

import os
from typing import Any

from torchtitan.components.tokenizer import build_hf_tokenizer
from torchtitan.protocols import train_spec

from titan_elastic.devices.detect import gpu_count


def machine_problems(config: Any, gpus_needed: int) -> list[str]:
    """Returns what keeps the job from running here, though it may run elsewhere."""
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


def turn_off_gpu_options(config: Any) -> list[str]:
    """Turns off the options that need a GPU, if there is none. Returns a warning for each."""
    if gpu_count():
        return []
    warnings = []
    if config.checkpoint.async_mode == "async_with_pinned_mem":
        warnings.append('checkpoint.async_mode: pinned memory needs a GPU; using "async"')
        config.checkpoint.async_mode = "async"
    if config.training.enable_cpu_offload:
        warnings.append("training.enable_cpu_offload: there is no GPU to offload from; ignoring it")
        config.training.enable_cpu_offload = False
    return warnings

"""Compares what a job needs with what this machine has."""

import os

from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.devices.detect import gpu_count


def machine_problems(job: TitanJob, gpus_needed: int) -> list[str]:
    """Returns what keeps the job from running here, though it may run elsewhere."""
    problems = []
    gpus, parallelism = gpu_count(), job.config.parallelism
    if 0 < gpus < gpus_needed:
        problems.append(
            f"the job needs {gpus_needed} GPUs and {gpus} are visible. Lower "
            "fault_tolerance.group_size or fault_tolerance.ranks_per_replica"
        )
    for key in "context_parallel_degree", "expert_parallel_degree":
        if not gpus and getattr(parallelism, key) > 1:
            problems.append(f"parallelism.{key} needs GPUs, and there are none. Set it to 1")
    if not gpus:
        problems += [f"{each} needs GPUs, and there are none" for each in job.gpu_only_settings()]
    assets = job.hf_assets_path
    if job.needs_tokenizer_files() and not any(
        os.path.isfile(os.path.join(assets, name))
        for name in ("tokenizer.json", "vocab.json", "vocab.txt")
    ):
        problems.append(
            f"model.hf_assets_path: there is no tokenizer in {assets!r}. "
            "Point it at a folder with a tokenizer.json"
        )
    return problems


def turn_off_gpu_options(job: TitanJob) -> list[str]:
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

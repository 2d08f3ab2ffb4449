"""Checks at launch that this machine and its disk have what the job will need."""

import contextlib
import errno
import importlib
import os
import tempfile
import uuid

from titan_elastic.adapters.titan.checkpoints.options import (
    checkpoint_options,
    checkpoint_path,
)
from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.adapters.titan.layout import JobLayout
from titan_elastic.config import ConfigError
from titan_elastic.devices.detect import gpu_count
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job.object_store.client import Outage
from titan_elastic.job.object_store.path import StorePath
from titan_elastic.job.places import Place
from titan_elastic.replica.checkpoints.choice import (
    check_fits,
    check_initial_cursors,
    choose,
    is_from_this_command,
)

# The errors that will not go away while the job runs, as a full disk may.
_LASTING_ERRORS = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT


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


def check_settings(job: TitanJob) -> None:
    """Raises ConfigError for checkpoint settings that cannot be met."""
    if job.writes_checkpoints and job.checkpoint.last_save_in_hf:
        _check_hugging_face(job, "last_save_in_hf", "last_save_model_only")


def check_folder(job: TitanJob, layout: JobLayout, launch_id: str | None) -> list[str]:
    """Raises ConfigError if the job cannot start from what is on disk. Returns warnings.

    The folder is not changed.
    """
    streams = layout.settings.group_size * layout.data_ranks
    options = checkpoint_options(job, streams, layout.settings.batches, launch_id)
    try:
        warnings = [
            f"{entry.path} was not written to its end, and is passed over"
            for entry in index.entries(options.path)
            if options.enabled and entry.kind == index.PUBLISHED and not entry.is_in_use()
        ]
        if (choice := choose(options)) is None:
            if options.initial_path:
                _check_initial_path(job, options.initial_path)
                with contextlib.suppress(index.Damaged):  # The load reports that.
                    check_initial_cursors(options)
            return warnings
        with contextlib.suppress(index.Damaged):  # The load reports that, and takes another.
            check_fits(choice, options)
    except Outage as outage:  # A scheduler would take a refusal for final.
        return [f"{outage}. The job waits for it. If that lasts, check the URL and the endpoint"]
    except OSError as error:
        raise ConfigError(f"the checkpoints cannot be read: {error}") from error
    is_going_on = not (choice.finishes_job or options.is_safety_only)
    if is_going_on and is_from_this_command(choice.manifest, options):
        keys = []
        if options.load_step is not None:
            keys.append("load_step")
        if options.excluded:
            keys.append("exclude_from_loading")
        warnings += [
            f"checkpoint.{key} took effect when this command first ran, so it goes on from "
            f"{choice.entry.path}. To apply it again, move away the checkpoints written since"
            for key in keys
        ]
    return warnings


def writing_problems(job: TitanJob) -> list[str]:
    """Returns what keeps this machine from writing checkpoints."""
    if not job.writes_checkpoints:
        return []
    if isinstance(path := checkpoint_path(job), StorePath):
        return _store_problems(path)
    path = path.absolute()
    # The folder is not made, or plain TorchTitan would ignore `initial_load_path`.
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    try:
        os.rmdir(tempfile.mkdtemp(prefix=".probe-", dir=nearest))
    except OSError as error:
        if error.errno in _LASTING_ERRORS:
            return [f"checkpoint.folder: cannot write in {nearest}: {error.strerror}"]
    return []


def _store_problems(folder: StorePath) -> list[str]:
    probe = f".probe-{uuid.uuid4().hex}"
    try:
        folder.client.put(probe)
        folder.client.remove(probe)
    except (FileNotFoundError, PermissionError) as error:
        return [f"checkpoint.folder: cannot write and delete in {folder}: {error}"]
    except OSError:  # `check_folder` tells of an outage.
        pass
    return []


def _check_hugging_face(job: TitanJob, key: str, weights_only_key: str) -> None:
    """Raises ConfigError unless the Hugging Face format, which `key` asks for, can be used."""
    if not getattr(job.checkpoint, weights_only_key):
        raise ConfigError(f"checkpoint.{key} needs checkpoint.{weights_only_key} = true")
    if not job.has_state_dict_adapter():
        raise ConfigError(
            f"checkpoint.{key} needs a state dict adapter, and model {job.model_name} has none"
        )
    try:
        importlib.import_module("safetensors.torch")
    except ImportError as error:
        raise ConfigError(f"checkpoint.{key} needs safetensors: pip install safetensors") from error


def _check_initial_path(job: TitanJob, path: Place) -> None:
    """Raises ConfigError unless `path` has weights in the format that the config names."""
    section = job.checkpoint
    key = "checkpoint.initial_load_path" if section.initial_load_path else "model.hf_assets_path"
    if not path.is_dir():
        raise ConfigError(f"{key}: there is no folder at {path}")
    if section.initial_load_in_hf:
        _check_hugging_face(job, "initial_load_in_hf", "initial_load_model_only")
        if not _has_safetensors(path):
            raise ConfigError(f"{key}: {path} has no .safetensors file")
    elif section.initial_load_in_hf_quantized:
        raise ConfigError("checkpoint.initial_load_in_hf_quantized needs initial_load_in_hf = true")
    elif not any(path.glob(f"*{index.METADATA}")):
        advice = "Name a step-N folder"
        if _has_safetensors(path):
            advice = "For Hugging Face weights, set checkpoint.initial_load_in_hf = true"
        raise ConfigError(f"{key}: {path} has no {index.METADATA}. {advice}")


def _has_safetensors(path: Place) -> bool:
    return any(path.glob("*.safetensors"))

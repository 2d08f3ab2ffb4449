"""Translates TorchTitan's config into the options of `replica/checkpoints`."""

import os
from dataclasses import replace
from pathlib import Path

from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.job import places
from titan_elastic.job.checkpoint_index import SAFETY_FOLDER
from titan_elastic.job.code.digests import module_digests
from titan_elastic.job.places import Place
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.digest import digest
from titan_elastic.replica.checkpoints.options import CheckpointOptions

# The value of `checkpoint.load_step` that asks for the newest checkpoint.
NEWEST = -1


def checkpoint_path(job: TitanJob) -> Place:
    """Returns the folder to which the job writes its checkpoints."""
    return places.at(
        job.checkpoint.folder if job.writes_checkpoints else SAFETY_FOLDER, job.dump_folder
    )


def checkpoint_options(
    job: TitanJob, streams: int, batches: BatchSchedule, launch_id: str | None
) -> CheckpointOptions:
    """Returns the options of a job that has that many data streams."""
    section, is_safe = job.checkpoint, job.fault_tolerance.max_unsaved_minutes > 0
    first_load = section.load_step, sorted(section.exclude_from_loading)
    has_request = first_load != (NEWEST, [])
    common = CheckpointOptions(
        path=places.at(section.folder, job.dump_folder),
        run_dir=Path(job.dump_folder),
        has_hook=bool(job.fault_tolerance.on_event.strip()),
        steps=job.config.training.steps,
        streams=streams,
        launch_id=launch_id,
        command=_command(job, streams),
        code=module_digests(),
        batches=batches,
        batch_ramp=tuple(job.fault_tolerance.batch_ramp),
        initial_path=_initial_path(job),
        initial_weights_only=section.initial_load_model_only,
        load_step=None if section.load_step == NEWEST else section.load_step,
        excluded=tuple(section.exclude_from_loading),
        request=digest(*first_load) if has_request else None,
        older_request=_older_request(job, streams) if has_request else None,
    )
    safety = replace(
        common,
        path=Path(job.dump_folder, SAFETY_FOLDER),
        enabled=is_safe,
        is_safety_only=True,
        load_step=None,
    )
    if not job.has_checkpoints:
        return safety
    if section.load_only:
        return replace(safety, fallback=replace(common, load_only=True))
    return replace(
        common,
        # The first-load options ask for a checkpoint in TorchTitan's folder.
        fallback=None if has_request else safety,
        interval=section.interval,
        saves_first_step=section.enable_first_step_checkpoint,
        keep_latest=section.keep_latest_k,
        is_exempt=job.retention_exemption(),
        ends_with_export=section.last_save_model_only,
        # A state dict adapter leaves out the tensors that it does not know, such as LoRA's.
        backs_up_export=is_safe or section.last_save_in_hf,
    )


def _command(job: TitanJob, streams: int) -> dict[str, str]:
    """Returns a digest of each setting that makes another job of it, if it is changed."""
    section, keys = job.checkpoint, job.fault_tolerance
    only_read = section.folder, section.load_step, sorted(section.exclude_from_loading)
    settings = job.trained_settings | {
        "the trainer class": job.trainer_class.__qualname__,
        "the launch script": _script_name(job.script),
        "the number of data streams": streams,
        "fault_tolerance.semi_sync_method": keys.semi_sync_method,
        "the initial weights": (path := _initial_path(job)) and places.absolute(path),
        "what it only loads": only_read if section.load_only else None,
    }
    return {key: digest(value) for key, value in settings.items()}


def _script_name(script: str) -> str:
    """Leaves out the folder, since a job's code may be moved or checked out anew."""
    if script == "titan_elastic.train":  # It adds nothing to `titan-elastic run`.
        return ""
    return Path(script).stem if os.path.isabs(script) else script.rpartition(".")[2]


def _initial_path(job: TitanJob) -> Place | None:
    section = job.checkpoint
    if not (job.has_checkpoints and (section.initial_load_path or section.initial_load_in_hf)):
        return None
    return places.checkpoint_at(section.initial_load_path or job.hf_assets_path)


def _older_request(job: TitanJob, streams: int) -> str:
    """If its inputs change, a job that an earlier release rolled back is rolled back again."""
    section = job.checkpoint
    return digest(
        section.load_step,
        sorted(section.exclude_from_loading),
        job.config.debug.seed,
        streams,
        job.what_is_trained(),
    )

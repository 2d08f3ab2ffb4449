"""Translates TorchTitan's config into the options of `replica/checkpoints`."""

import re
from pathlib import Path
from typing import Any

from titan_elastic.protocol.digest import digest
from titan_elastic.replica.checkpoints.options import CheckpointOptions

# The value of `checkpoint.load_step` that asks for the newest checkpoint.
NEWEST = -1


def checkpoint_path(config: Any) -> Path:
    """Returns the folder that holds the job's checkpoints."""
    return Path(config.job.dump_folder, config.checkpoint.folder)


def checkpoint_options(config: Any, streams: int, launch_id: str | None) -> CheckpointOptions:
    """Returns the options of a job that has that many data streams."""
    section = config.checkpoint
    return CheckpointOptions(
        path=checkpoint_path(config),
        steps=config.training.steps,
        streams=streams,
        enabled=section.enable,
        load_only=section.load_only,
        keep_latest=section.keep_latest_k,
        ends_with_export=section.last_save_model_only,
        launch_id=launch_id,
        initial_path=_initial_path(config),
        initial_weights_only=section.initial_load_model_only,
        load_step=None if section.load_step == NEWEST else section.load_step,
        excluded=tuple(section.exclude_from_loading),
        command_digest=_command_digest(config, streams),
    )


def _initial_path(config: Any) -> Path | None:
    section = config.checkpoint
    if not (section.enable and (section.initial_load_path or section.initial_load_in_hf)):
        return None
    return Path(section.initial_load_path or config.model.hf_assets_path)


def _command_digest(config: Any, streams: int) -> str | None:
    """Returns a digest of the first-load options and of what they train, if any is set.

    Manifests hold it. If its inputs change, a job that an earlier release rolled back is rolled
    back again.
    """
    section, model = config.checkpoint, config.model
    if section.load_step == NEWEST and not section.exclude_from_loading:
        return None
    trained = model.name, model.flavor, config.training, config.optimizer, config.lr_scheduler
    text = re.sub(r" at 0x\w+", "", repr(trained))  # An object's address differs by process.
    return digest(
        section.load_step, sorted(section.exclude_from_loading), config.debug.seed, streams, text
    )

"""Checks at launch what the first load and the last save will need."""

import contextlib
import errno
import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

from torchtitan.protocols.train_spec import get_train_spec

from titan_elastic.adapters.titan_0_2.checkpoints.folder import CheckpointFolder
from titan_elastic.adapters.titan_0_2.checkpoints.loader import initial_path
from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index as index

_LASTING_ERRORS = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT


def check_settings(config: Any) -> list[str]:
    """Raises ConfigError for checkpoint settings that cannot be met. Returns warnings."""
    settings = config.checkpoint
    if not settings.enable:
        if settings.load_step != -1:
            raise ConfigError("checkpoint.load_step needs checkpoint.enable = true")
        keys = [k for k in ("initial_load_path", "initial_load_in_hf") if getattr(settings, k)]
        return [f"checkpoint.{key} has no effect without checkpoint.enable" for key in keys]
    if settings.last_save_in_hf and not settings.load_only:
        _check_hugging_face(config, "last_save_in_hf", "last_save_model_only")
    return []


def check_folder(config: Any, streams: int) -> list[str]:
    """Raises ConfigError if the job cannot start from what is on disk. Returns warnings."""
    if not config.checkpoint.enable:
        return []
    folder = CheckpointFolder(config, None, streams)
    try:
        warnings = [
            f"{entry.path} was not written to its end, and is passed over"
            for entry in index.entries(folder.path)
            if entry.kind == index.PUBLISHED and not entry.is_in_use()
        ]
        if (choice := folder.choose()) is None:
            _check_initial(config)
            return warnings
        with contextlib.suppress(index.Damaged):  # The load reports that, and takes another.
            folder.check_streams(choice)
    except OSError as error:
        raise ConfigError(f"checkpoint.folder cannot be read: {error}") from error
    if folder.is_ours(choice.note) and not choice.finishes_job:
        keys = ["load_step"] * (config.checkpoint.load_step != -1)
        keys += ["exclude_from_loading"] * bool(config.checkpoint.exclude_from_loading)
        warnings += [
            f"checkpoint.{key} took effect when this command first ran, so it goes on from "
            f"{choice.entry.path}. To apply it again, move away the checkpoints written since"
            for key in keys
        ]
    return warnings


def writing_problems(config: Any) -> list[str]:
    """Returns what keeps this machine from writing checkpoints. A full disk may yet be freed."""
    if not config.checkpoint.enable or config.checkpoint.load_only:
        return []
    path = CheckpointFolder(config, None).path.absolute()
    # The folder is not made, or plain TorchTitan would pass over `initial_load_path`.
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    try:
        os.rmdir(tempfile.mkdtemp(prefix=".probe-", dir=nearest))
    except OSError as error:
        if error.errno in _LASTING_ERRORS:
            return [f"checkpoint.folder: cannot write in {nearest}: {error.strerror}"]
    return []


def _check_hugging_face(config: Any, key: str, weights_only_key: str) -> None:
    if not getattr(config.checkpoint, weights_only_key):
        raise ConfigError(f"checkpoint.{key} needs checkpoint.{weights_only_key} = true")
    if get_train_spec(config.model.name).state_dict_adapter is None:
        raise ConfigError(
            f"checkpoint.{key} needs a state dict adapter, and model {config.model.name} has none"
        )
    try:
        importlib.import_module("safetensors.torch")
    except ImportError as error:
        raise ConfigError(f"checkpoint.{key} needs safetensors: pip install safetensors") from error


def _check_initial(config: Any) -> None:
    settings = config.checkpoint
    if (path := initial_path(config)) is None:
        return
    key = "checkpoint.initial_load_path" if settings.initial_load_path else "model.hf_assets_path"
    if not path.is_dir():
        raise ConfigError(f"{key}: there is no folder at {path}")
    if settings.initial_load_in_hf:
        _check_hugging_face(config, "initial_load_in_hf", "initial_load_model_only")
        if not _has_safetensors(path):
            raise ConfigError(f"{key}: {path} has no .safetensors file")
    elif settings.initial_load_in_hf_quantized:
        raise ConfigError("checkpoint.initial_load_in_hf_quantized needs initial_load_in_hf = true")
    elif not any(path.glob(f"*{index.METADATA}")):
        advice = "Name a step-N folder"
        if _has_safetensors(path):
            advice = "For Hugging Face weights, set checkpoint.initial_load_in_hf = true"
        raise ConfigError(f"{key}: {path} has no {index.METADATA}. {advice}")


def _has_safetensors(path: Path) -> bool:
    return any(path.glob("*.safetensors"))

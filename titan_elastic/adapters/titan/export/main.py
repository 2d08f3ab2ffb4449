"""Finds the job and the checkpoint of an export, and puts the result in place."""

import contextlib
import json
import os
import pkgutil
import shutil
import sys
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.config import TORCH_DTYPE_MAP

from titan_elastic.adapters import entry_points
from titan_elastic.adapters.titan.checkpoints.options import checkpoint_path
from titan_elastic.adapters.titan.export import model_files
from titan_elastic.adapters.titan.export.weights import write_weights
from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job import launch_script
from titan_elastic.job.code.digests import changed_modules, module_digests
from titan_elastic.job.holds import Hold
from titan_elastic.job.launch_record import LaunchRecord
from titan_elastic.protocol.digest import digest
from titan_elastic.replica.checkpoints.choice import manifest_or_guess
from titan_elastic.replica.checkpoints.errors import describe_error, root_cause
from titan_elastic.replica.checkpoints.integrity import verify

# In an export, where it is from and which files it has. Only those are ever replaced.
_RECEIPT = "titan_elastic_export.json"
# With another value for one of these, the same tensors could mean another model.
_MODEL_SETTINGS = "model", "model.name", "model.flavor"


def export(launch: LaunchRecord, run_dir: Path, wanted: int | str | None, output: Path) -> None:
    """`wanted` is a step, a checkpoint's name, or None for the newest. Raises ConfigError.

    The paths must be absolute, and this process must be in the launch's surroundings.
    """
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    trainer_class = launch_script.load(launch.script, launch.trainer)
    job: TitanJob = pkgutil.resolve_name(entry_points().load)(launch.source, trainer_class)
    job.check()
    if not job.has_state_dict_adapter():
        raise ConfigError(f"an export needs a state dict adapter, and {job.model_name} has none")
    try:
        candidates = _candidates(job, run_dir, wanted)
        with Hold(run_dir, candidates[0].step), _replacing(output) as draft:
            entry = _first_sound(candidates)
            _check_is_this_model(entry, job)
            _write(entry, job, draft)
    except (OSError, CheckpointException) as error:
        raise ConfigError(f"the export failed: {describe_error(root_cause(error))}") from None
    print(f"{entry.path} is exported to {output}")


def _warn(text: str) -> None:
    print(f"WARNING {text}", file=sys.stderr)


def _candidates(job: TitanJob, run_dir: Path, wanted: int | str | None) -> list[index.Entry]:
    """Returns checkpoints of one step, the best first. A final export may have been rounded."""
    job.dump_folder = str(run_dir)  # It may have been moved.
    folder = checkpoint_path(job)
    listed = (index.entries(folder) or index.entries(run_dir / index.SAFETY_FOLDER))[::-1]
    in_use = [entry for entry in listed if entry.is_in_use()]
    if isinstance(wanted, str):
        found = [entry for entry in listed if entry.path.name == wanted]
    else:
        step = max((each.step for each in in_use), default=0) if wanted is None else wanted
        found = [entry for entry in in_use if entry.step == step]
    if not found:
        what = wanted if isinstance(wanted, str) else f"of step {wanted}"
        what = "at all" if wanted is None else what
        names = ", ".join(entry.path.name for entry in listed[:20]) or "none"
        raise ConfigError(f"there is no checkpoint {what} in {folder}. It has {names}")
    return sorted(found, key=lambda entry: manifest_or_guess(entry).weights_only)


def _first_sound(candidates: list[index.Entry]) -> index.Entry:
    problems = []
    for entry in candidates:
        try:
            verify(entry.path, rank=0, ranks=1)
        except index.Damaged as damage:
            problems.append(f"{entry.path} is damaged: {damage}")
        else:
            if (entry.path / index.METADATA).exists():
                return entry
            problems.append(f"{entry.path} is in Hugging Face's format already")
    raise ConfigError(". ".join(problems))


def _check_is_this_model(entry: index.Entry, job: TitanJob) -> None:
    manifest = manifest_or_guess(entry)
    for key in job.trained_settings.keys() & manifest.command.keys() & {*_MODEL_SETTINGS}:
        if manifest.command[key] != digest(job.trained_settings[key]):
            raise ConfigError(
                f"{entry.path} is of a job that differs in {key}. Add the TOML or the recipe, and "
                "the flags, with which it was trained"
            )
    if modules := changed_modules(module_digests(), manifest.code):
        _warn(f"the code has changed since {entry.path.name} was saved, in {modules}")


def _write(entry: index.Entry, job: TitanJob, folder: Path) -> None:
    conversion, assets = job.conversion(), Path(job.hf_assets_path)
    dtype = TORCH_DTYPE_MAP[job.checkpoint.export_dtype]
    shapes = write_weights(entry.path, conversion, dtype, folder, _warn)
    model_files.copy_tokenizer(assets, folder)
    model_files.write_config(conversion.decoder, shapes, dtype, assets, folder, _warn)
    receipt = {"checkpoint": str(entry.path), "step": entry.step, "files": os.listdir(folder)}
    (folder / _RECEIPT).write_text(json.dumps(receipt, indent=2))


@contextlib.contextmanager
def _replacing(output: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` once it is complete."""
    earlier, own = os.listdir(output) if output.exists() else [], []
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        own = [*json.loads((output / _RECEIPT).read_bytes())["files"], _RECEIPT]
    if earlier and not own:
        raise ConfigError(f"{output} is not empty, and is no earlier export. Name a new folder")
    # Inside one that exists, since that may be a mount point.
    beside = output / "export" if output.exists() else output
    draft = beside.with_name(f".{beside.name}.partial-{uuid.uuid4().hex[:8]}")
    draft.mkdir(parents=True)
    try:
        yield draft
        if beside == output:
            draft.rename(output)
            return
        # Nothing loads a folder that has no config, so that goes first and comes last.
        for name in sorted({*earlier} & {*own} - {_RECEIPT}, key=model_files.CONFIG.__ne__):
            (output / name).unlink()
        for name in sorted(os.listdir(draft), key=model_files.CONFIG.__eq__):
            (draft / name).replace(output / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""Keeps a job's last command in its run folder, from which `export` builds the model again."""

import contextlib
import json
import os
import sys
import uuid
from pathlib import Path

import msgspec

from titan_elastic.config import ConfigError
from titan_elastic.job.spec import JobSource

FILE_NAME = "launch.json"


class LaunchRecord(msgspec.Struct, frozen=True):
    """The field names are its format on disk. The first three are those of `LaunchSpec`."""

    source: JobSource
    trainer: str
    script: str
    working_dir: str = ""
    python_path: str = ""

    def enter(self) -> None:
        """Lets this process find the files and the modules that the launch has found."""
        with contextlib.suppress(OSError):  # The job may have been moved.
            os.chdir(self.working_dir)
        folders = [os.getcwd(), *filter(None, self.python_path.split(os.pathsep))]
        if os.path.isabs(self.script):
            folders.insert(0, os.path.dirname(self.script))
        sys.path[:0] = map(os.path.abspath, folders)


def write(run_dir: Path, source: JobSource, trainer: str, script: str) -> None:
    """It never raises, since a job can do without. Only its owner may read a config's secrets."""
    draft = run_dir / f".{FILE_NAME}-{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        try:
            record = LaunchRecord(source, trainer, script, os.getcwd(), os.getenv("PYTHONPATH", ""))
            run_dir.mkdir(parents=True, exist_ok=True)
            draft.touch(0o600)
            draft.write_text(json.dumps(msgspec.to_builtins(record), indent=2))
            draft.replace(run_dir / FILE_NAME)
        finally:
            draft.unlink(missing_ok=True)


def read(run_dir: Path) -> LaunchRecord:
    try:
        return msgspec.convert(json.loads((run_dir / FILE_NAME).read_bytes()), LaunchRecord)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{run_dir / FILE_NAME} cannot be read: {getattr(error, 'strerror', error)}. Name the "
            "job's dump_folder, or add the job's TOML or recipe and its flags"
        ) from None

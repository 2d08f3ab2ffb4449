"""A job's one TensorBoard run. If its folder fails, values are lost and the user is warned."""

import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from titan_elastic.job import run_folder
from titan_elastic.job.run_folder import Warn

# Each try to open the run leaves a file behind, so tries are rare.
_RETRY_INTERVAL = 60.0
_NAME_FILE = "run_name"


def run_name(folder: Path, resumed: bool, warn: Warn) -> str:
    """Returns the run's name: the last run's if the job is `resumed`, and otherwise a new one."""
    with suppress(OSError, ValueError), run_folder.open_to_read(folder / _NAME_FILE) as record:
        name = record.read(100).decode().strip()
        if resumed and name.replace("-", "").replace("_", "").isalnum():
            return name
    name = f"{time.strftime('%Y%m%d-%H%M')}-{uuid.uuid4().hex[:6]}"
    try:
        _record_name(folder / name, warn)
    except OSError as error:
        warn(f"cannot write to {folder}: {error.strerror}")
    return name


def _record_name(run: Path, warn: Warn) -> None:
    run_folder.make_folder(run.parent, warn)
    descriptor = run_folder.open_to_write(run.with_name(_NAME_FILE), warn, flags=0)
    with open(descriptor, "w") as record:
        record.write(run.name)
        record.truncate()


class TensorBoardRun:
    """Writes one run. It never raises OSError, and opens its file again after a failure."""

    def __init__(self, run: Path, warn: Warn) -> None:
        self._run, self._warn = run, warn
        self._writer: SummaryWriter | None = None
        self._next_try = 0.0
        self._has_warned = False

    def log(self, values: dict[str, Any], step: int) -> None:
        if not self._run.is_dir():
            self.close()
        try:
            if writer := self._writer or self._open(step):
                for key, value in values.items():
                    writer.add_scalar(key, value, step)
        except OSError as error:
            self._failed(error)

    def go_back_to(self, step: int) -> None:
        """Hides the values of later steps."""
        self.close()
        try:
            self._open(step + 1)
        except OSError as error:
            self._failed(error)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with suppress(OSError):
                writer.close()

    def _open(self, step: int) -> SummaryWriter | None:
        """Begins a file that hides what earlier ones have from `step` on."""
        if time.monotonic() >= self._next_try:
            _record_name(self._run, self._warn)
            run_folder.make_folder(self._run, self._warn)
            self._writer = SummaryWriter(str(self._run), purge_step=step, flush_secs=10)
        return self._writer

    def _failed(self, error: OSError) -> None:
        self.close()
        if not isinstance(error, FileNotFoundError):  # What was deleted is made again at once.
            self._next_try = time.monotonic() + _RETRY_INTERVAL
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"TensorBoard misses steps: cannot write to {self._run}: {error.strerror}")

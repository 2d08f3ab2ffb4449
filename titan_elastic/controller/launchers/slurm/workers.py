"""What both ways of using SLURM share: the start of a worker, and the pause after a failure."""

import contextlib
import json
import re
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import LauncherError, Request, WorkerAddress
from titan_elastic.devices.masks import MASKS
from titan_elastic.job.run_folder import make_folder, names_in

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 600.0
# The key of the nodes to avoid in a launcher's memory.
EXCLUDED = "excluded nodes"
# srun takes a worker's node as it is: the worker shares its CPUs and GPUs out among the ranks.
WHOLE_NODE = "--nodes=1", "--ntasks=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none"


class WorkerStart:
    """One start of a worker: its command, its output file and, once it listens, its address."""

    def __init__(self, request: Request, earlier_id: str = "") -> None:
        """With `earlier_id`, it is a start that an earlier controller has made."""
        folder = _folder(request)
        try:
            make_folder(folder, warn=print)
        except OSError as error:
            raise LauncherError(f"cannot make {folder}: {error.strerror}") from None
        # Never used twice, so what an earlier worker announced is not taken for this one's.
        self.id = earlier_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self.began_at = time.monotonic()
        self.output = folder / f"{self.id}.log"
        self._announcement = folder / f"{self.id}.json"
        self.address: WorkerAddress | None = None
        program = request.worker_command or [sys.executable, "-m", "titan_elastic"]
        # With no --name, it goes by SLURM's name for the node, which --exclude understands.
        self.command = [*program, "worker", "--port", "0", "--once"]
        self.command += ["--announce", str(self._announcement)]
        self.command += ["--controller", request.controller_address]

    def read_announcement(self, key: str, names: set[str]) -> bool:
        """Sets `address` from the file that the worker writes. Returns True only the first time.

        `names` is what `announcements` has returned.
        """
        if self.address or self._announcement.name not in names:
            return False
        try:
            announced = json.loads(self._announcement.read_text())
        except (OSError, ValueError):
            return False
        self.address = WorkerAddress(
            announced["name"], announced["address"], announced["port"], key
        )
        return True

    def describe_output(self) -> str:
        """Returns the last lines of the worker's output, for an error message."""
        try:
            lines = self.output.read_text(errors="replace").strip().splitlines()
        except OSError:
            return f"It did not write {self.output}: is job.dump_folder shared with the node?"
        return "\n".join([f"The end of {self.output}:", *(lines[-10:] or ["(empty)"])])


@dataclass
class Backoff:
    """A pause before the next try, which doubles while the tries keep failing."""

    pause: float = 0.0
    until: float = 0.0

    def fail(self) -> None:
        if not self.is_over():  # Tries that were made together count once.
            return
        if time.monotonic() > self.until + 2 * LONGEST_PAUSE_SECONDS:
            self.pause = 0.0
        self.pause = min(max(2 * self.pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        self.until = time.monotonic() + self.pause

    def is_over(self) -> bool:
        return time.monotonic() >= self.until


def announcements(request: Request, workers: Sequence[WorkerStart]) -> set[str]:
    """Returns the names of the workers' files, if any of these workers has yet to be heard of."""
    if not all(worker.address for worker in workers):
        with contextlib.suppress(OSError):
            return set(names_in(_folder(request)))
    return set()


def environment_for_workers(request: Request, without: re.Pattern[str]) -> dict[str, str]:
    """Returns the user's, less those variables and the GPU masks, which are of another host."""
    return {
        key: value
        for key, value in request.environment.items()
        if key not in (*MASKS, "GPU_DEVICE_ORDINAL") and not without.fullmatch(key)
    }


def check_are_excluded(nodes: Sequence[str], excluded: Sequence[str]) -> None:
    """Raises ConfigError unless the operator's `--host` names only nodes that the job avoids."""
    if unknown := [node for node in nodes if node not in excluded]:
        raise ConfigError(
            f"--host: SLURM chooses the nodes, so it can only name one that was drained, and "
            f"{unknown[0]} was not"
        )


def _folder(request: Request) -> Path:
    return request.run_dir.absolute() / "slurm"

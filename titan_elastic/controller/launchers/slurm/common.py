"""What both ways of using SLURM share: its commands, its queue and a worker's files."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import LauncherError, Request, WorkerAddress
from titan_elastic.job.run_folder import make_folder

# slurmctld serves the whole cluster, so it is not asked at every poll.
QUEUE_SECONDS = 3.0
COMMAND_SECONDS = 60.0
FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 600.0

ENDED_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class WorkerStart:
    """One start of a worker: its command, its output file and, once it listens, its address."""

    def __init__(self, request: Request, earlier_id: str = "") -> None:
        """With `earlier_id`, it is a start that an earlier controller has made."""
        folder = request.run_dir.absolute() / "slurm"
        try:
            make_folder(folder, warn=print)
        except OSError as error:
            raise LauncherError(f"cannot make {folder}: {error.strerror}") from None
        # Never used twice, so what an earlier worker announced is not taken for this one's.
        self.id = earlier_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self.output = folder / f"{self.id}.log"
        self._announcement = folder / f"{self.id}.json"
        self.address: WorkerAddress | None = None
        # With no --name, it goes by SLURM's name for the node, which --exclude understands.
        self.command = [sys.executable, "-m", "titan_elastic", "worker", "--port", "0", "--once"]
        self.command += ["--announce", str(self._announcement)]
        if request.interface:
            self.command += ["--interface", request.interface]

    def read_announcement(self, key: str) -> bool:
        """Sets `address` from the file that the worker writes. Returns True only the first time."""
        if self.address:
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
    """A pause before the next try, which doubles with each failure."""

    pause: float = 0.0
    until: float = 0.0

    def fail(self) -> None:
        self.pause = min(max(2 * self.pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        self.until = time.monotonic() + self.pause

    def is_over(self) -> bool:
        return time.monotonic() >= self.until


class Queue:
    """Reads `squeue`, at most once in `QUEUE_SECONDS`."""

    def __init__(self) -> None:
        self._next_read_at = 0.0

    def read(self) -> dict[str, tuple[str, str]] | None:
        """Returns each of the user's jobs' state and nodes by its id, or None if it is too soon."""
        if time.monotonic() < self._next_read_at:
            return None
        try:
            # Not --jobs, which fails once SLURM has forgotten the job.
            mine = ["--all", "--states=all", f"--user={os.getuid()}"]
            text = run("squeue", "--noheader", "--format=%i|%T|%N", *mine)
        finally:
            self._next_read_at = time.monotonic() + QUEUE_SECONDS
        rows = (line.strip().split("|") for line in text.splitlines())
        return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}


def require(*programs: str) -> None:
    """Raises `ConfigError` unless all these programs are on PATH."""
    for program in programs:
        if not shutil.which(program):
            raise ConfigError(f'fault_tolerance.launcher is "slurm", but {program} is not on PATH')


def run(program: str, *arguments: str) -> str:
    """Runs a SLURM command and returns its output. Raises `LauncherError` if it fails."""
    # A user's own defaults for these two would hide our jobs from them.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=COMMAND_SECONDS,
            # Ctrl-C must not end sbatch between submitting a job and telling its id.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise LauncherError(f"{program} did not answer in {COMMAND_SECONDS:.0f} s") from None
    except OSError as error:
        raise LauncherError(f"cannot run {program}: {error.strerror}") from None
    if result.returncode:
        raise LauncherError(f"{program} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout

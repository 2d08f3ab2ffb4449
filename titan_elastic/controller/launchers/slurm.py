"""Workers on SLURM: a batch job for each host, or a step on each node of an allocation."""

# Monarch's SlurmJob is not used: it has fixed ports and plain TCP, and does not quote users' text.

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import Door, Launcher, LauncherError, Request

# slurmctld serves the whole cluster, so it is not asked at every poll.
QUEUE_SECONDS = 3.0
COMMAND_SECONDS = 60.0
STEP_EXIT_SECONDS = 10.0
FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 600.0

ENDED = {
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
# With any of these, sbatch does not return at once with one job that squeue lists.
UNUSABLE = re.compile(r"--(array|clusters?|test-only|wait|wrap)(=|$)|-[aMW]")
# srun would apply these to our one task: the allocation's totals, or one task's share of a node.
TASK_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|GPUS|.*_PER_TASK|(CPU|GPU|MEM)_BIND.*|DISTRIBUTION)"
)


class Slurm:
    def __init__(self, request: Request) -> None:
        allocation = os.environ.get("SLURM_JOB_ID")
        self._way: Launcher = _Steps(request, allocation) if allocation else _Jobs(request)

    def poll(self) -> list[Door]:
        return self._way.poll()

    def discard(self, door: Door, avoid: bool) -> None:
        self._way.discard(door, avoid)

    def close(self) -> None:
        self._way.close()


class _Worker:
    """One start of a worker, and the files through which it is heard."""

    def __init__(self, request: Request) -> None:
        folder = request.run_dir.absolute() / "slurm"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LauncherError(f"cannot make {folder}: {error.strerror}") from None
        # Never used twice, so what an earlier worker announced is not taken for this one's.
        self.token = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self.output = folder / f"{self.token}.log"
        self._announcement = folder / f"{self.token}.json"
        self.door: Door | None = None
        # With no --name, it goes by SLURM's name for the node, which --exclude understands.
        self.command = [sys.executable, "-m", "titan_elastic", "worker", "--port", "0", "--once"]
        self.command += ["--announce", str(self._announcement)]
        if request.interface:
            self.command += ["--interface", request.interface]

    def announces(self, key: str) -> bool:
        """True once, when the worker is first found to listen."""
        if self.door:
            return False
        try:
            said = json.loads(self._announcement.read_text())
        except (OSError, ValueError):
            return False
        self.door = Door(said["name"], said["address"], said["port"], key)
        return True

    def last_words(self) -> str:
        try:
            lines = self.output.read_text(errors="replace").strip().splitlines()
        except OSError:
            return f"It did not write {self.output}: is job.dump_folder shared with the node?"
        return "\n".join([f"The end of {self.output}:", *(lines[-10:] or ["(empty)"])])


@dataclass
class _Backoff:
    pause: float = 0.0
    until: float = 0.0

    def fail(self) -> None:
        self.pause = min(max(2 * self.pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        self.until = time.monotonic() + self.pause

    def over(self) -> bool:
        return time.monotonic() >= self.until


class _Queue:
    def __init__(self) -> None:
        self._next = 0.0

    def read(self) -> dict[str, tuple[str, str]] | None:
        """The state and nodes of each of the user's jobs, or None if it is too soon to ask."""
        if time.monotonic() < self._next:
            return None
        try:
            # Not --jobs, which fails once SLURM has forgotten the job.
            mine = ["--all", "--states=all", f"--user={os.getuid()}"]
            text = _run("squeue", "--noheader", "--format=%i|%T|%N", *mine)
        finally:
            self._next = time.monotonic() + QUEUE_SECONDS
        rows = (line.strip().split("|") for line in text.splitlines())
        return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}


class _Jobs:
    """A job for each host, because SLURM ends all of a job that loses its first node."""

    def __init__(self, request: Request) -> None:
        _require("sbatch", "squeue", "scancel", "scontrol")
        self._request = request
        self._options, self._excluded = _split_options(request.slurm_options)
        self._queue = _Queue()
        self._backoff = _Backoff()
        self._jobs: dict[str, _Worker] = {}
        # Told to end by SLURM. They are replaced at once, but may still finish their step.
        self._ending: set[str] = set()
        self._to_cancel: set[str] = set()
        try:
            self._submit()
        except LauncherError as error:
            raise ConfigError(f"fault_tolerance.slurm_options: {error}") from None

    def poll(self) -> list[Door]:
        for job, worker in list(self._jobs.items()):
            if worker.announces(job):
                self._backoff = _Backoff()
            # It was placed just before its node was excluded.
            if worker.door and worker.door.name in self._excluded:
                self._drop(job)
        if (queue := self._queue.read()) is not None:
            self._follow(queue)
            self._cancel()
        while len(self._jobs.keys() - self._ending) < self._request.count and self._backoff.over():
            try:
                self._submit()
            except LauncherError:
                self._backoff.fail()
                raise
        return [worker.door for worker in self._jobs.values() if worker.door]

    def discard(self, door: Door, avoid: bool) -> None:
        if avoid and door.name not in self._excluded:
            self._excluded.append(door.name)
            # Or a job that is waiting would get the very node that is about to be free.
            excluded = f"ExcNodeList={','.join(self._excluded)}"
            for job in [job for job, worker in self._jobs.items() if not worker.door]:
                with contextlib.suppress(LauncherError):  # It has started; `poll` sees where.
                    _run("scontrol", "update", f"JobId={job}", excluded)
        if door.key in self._jobs:
            self._drop(door.key)
            with contextlib.suppress(LauncherError):  # `poll` tries again, and reports it.
                self._cancel()

    def close(self) -> None:
        for job in list(self._jobs):
            self._drop(job)
        self._cancel()

    def _submit(self) -> None:
        worker = _Worker(self._request)
        # Of two values for one option sbatch takes the later, so users can override only these.
        defaults = [
            f"--job-name={self._request.description[:200] or 'titan-elastic'}",
            "--exclusive",
            "--export=ALL",
            "--signal=B:USR1@120",
        ]
        fixed = ["--parsable", "--nodes=1", "--ntasks=1", "--no-requeue"]
        fixed.append(f"--output={_as_file_pattern(worker.output)}")
        if self._excluded:
            fixed.append(f"--exclude={','.join(self._excluded)}")
        # With exec, the signals that SLURM sends to the batch shell reach the worker.
        script = f"--wrap=exec {shlex.join(worker.command)}"
        answer = _run("sbatch", *defaults, *self._options, *fixed, script)
        # A site's wrapper may print more than the id.
        if not (ids := re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)):
            raise LauncherError(f"sbatch gave no job id: {answer.strip()}")
        self._jobs[ids[-1]] = worker

    def _follow(self, queue: dict[str, tuple[str, str]]) -> None:
        complaint = ""
        for job, worker in list(self._jobs.items()):
            state, node = queue.get(job, ("", ""))
            if state == "COMPLETING" and worker.door:
                self._ending.add(job)
            elif not state or state in ENDED:
                del self._jobs[job]
                self._ending.discard(job)
                if not worker.door:
                    where = f" on {node}" if node else ""
                    complaint = (
                        f"SLURM job {job} ended{where} ({state or 'no longer listed'}) before its "
                        f"worker was up. {worker.last_words()}"
                    )
        if complaint:
            self._backoff.fail()
            raise LauncherError(complaint)

    def _drop(self, job: str) -> None:
        del self._jobs[job]
        self._ending.discard(job)
        self._to_cancel.add(job)

    def _cancel(self) -> None:
        if self._to_cancel:
            _run("scancel", "--quiet", *sorted(self._to_cancel))
            self._to_cancel.clear()


@dataclass
class _Step:
    worker: _Worker
    srun: subprocess.Popen[bytes]
    kill_at: float = 0.0


@dataclass
class _Node:
    step: _Step | None = None
    backoff: _Backoff = field(default_factory=_Backoff)


class _Steps:
    """A step for each host, on the nodes of the allocation that the controller runs in."""

    def __init__(self, request: Request, allocation: str) -> None:
        _require("srun", "squeue", "scontrol")
        self._request = request
        self._allocation = allocation
        self._queue = _Queue()
        self._stopping: list[_Step] = []
        try:
            self._nodelist = self._read_nodelist() or ""
            self._nodes = {name: _Node() for name in _expand(self._nodelist)}
        except LauncherError as error:
            raise ConfigError(f'fault_tolerance.launcher is "slurm", but {error}') from None
        if len(self._nodes) < request.count:
            raise ConfigError(
                f"fault_tolerance.group_size, hosts_per_replica and spare_hosts ask for "
                f"{request.count} nodes, but SLURM job {allocation} has {len(self._nodes)}. "
                "Allocate more, or unset SLURM_JOB_ID to submit a job for each host"
            )

    def poll(self) -> list[Door]:
        self._reap()
        self._forget_lost_nodes()
        for name, node in self._nodes.items():
            if node.step:
                self._follow(name, node, node.step)
        idle = [name for name, node in self._nodes.items() if not node.step]
        missing = self._request.count - (len(self._nodes) - len(idle))
        ready = [name for name in idle if self._nodes[name].backoff.over()]
        for name in sorted(ready, key=lambda name: self._nodes[name].backoff.pause)[:missing]:
            self._start(name)
        workers = [node.step.worker for node in self._nodes.values() if node.step]
        return [worker.door for worker in workers if worker.door]

    def discard(self, door: Door, avoid: bool) -> None:
        if not (node := self._nodes.get(door.name)):
            return
        if avoid or (node.step and node.step.worker.token == door.key):
            self._stop(node)
        if avoid:
            del self._nodes[door.name]

    def close(self) -> None:
        for node in self._nodes.values():
            self._stop(node)
        while self._stopping:
            time.sleep(0.05)
            self._reap()

    def _read_nodelist(self) -> str | None:
        if (queue := self._queue.read()) is None:
            return None
        state, nodelist = queue.get(self._allocation, ("", ""))
        return "" if state in ENDED else nodelist

    def _forget_lost_nodes(self) -> None:
        """SLURM takes a node that is down out of the allocation, and never gives it back."""
        nodelist = self._read_nodelist()
        if nodelist is None or nodelist == self._nodelist:
            return
        for name in self._nodes.keys() - _expand(nodelist):
            self._stop(self._nodes.pop(name))
        self._nodelist = nodelist

    def _follow(self, name: str, node: _Node, step: _Step) -> None:
        if step.worker.announces(step.worker.token):
            node.backoff = _Backoff()
        if step.srun.poll() is None:
            return
        node.step = None
        if not step.worker.door:
            node.backoff.fail()
            raise LauncherError(
                f"the step on {name} ended before its worker was up. {step.worker.last_words()}"
            )

    def _start(self, name: str) -> None:
        node, worker = self._nodes[name], _Worker(self._request)
        command = ["srun", f"--jobid={self._allocation}", f"--nodelist={name}"]
        command += ["--nodes=1", "--ntasks=1", "--no-kill", "--overlap", "--job-name=titan-elastic"]
        # The worker shares the node's CPUs and GPUs out among its ranks itself.
        command += ["--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
        gpus = os.environ.get("SLURM_GPUS_ON_NODE", "0")
        if gpus != "0" and "SLURM_GPUS_PER_NODE" not in os.environ:
            command.append(f"--gpus-per-node={gpus}")
        environment = {k: v for k, v in os.environ.items() if not TASK_SHAPE.fullmatch(k)}
        try:
            with worker.output.open("wb") as output:
                srun = subprocess.Popen(
                    [*command, *worker.command],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            node.backoff.fail()
            raise LauncherError(f"cannot start srun: {error}") from None
        node.step = _Step(worker, srun)

    def _stop(self, node: _Node) -> None:
        if step := node.step:
            node.step = None
            # srun then kills its step, but waits for an answer that a dead node never gives.
            step.srun.terminate()
            step.kill_at = time.monotonic() + STEP_EXIT_SECONDS
            self._stopping.append(step)

    def _reap(self) -> None:
        self._stopping = [step for step in self._stopping if step.srun.poll() is None]
        for step in self._stopping:
            if time.monotonic() > step.kill_at:
                step.srun.kill()


def _require(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise ConfigError(f'fault_tolerance.launcher is "slurm", but {program} is not on PATH')


def _run(program: str, *arguments: str) -> str:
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


def _expand(nodelist: str) -> list[str]:
    return _run("scontrol", "show", "hostnames", nodelist).split() if nodelist else []


def _split_options(options: list[str]) -> tuple[list[str], list[str]]:
    """Takes the user's --exclude out, because sbatch would heed only theirs or ours."""
    rest: list[str] = []
    excluded: list[str] = []
    words = iter(options)
    for word in words:
        if UNUSABLE.match(word):
            raise ConfigError(
                f"fault_tolerance.slurm_options: remove {word}. Each host is one plain job on "
                "the default cluster"
            )
        if not (match := re.fullmatch(r"--exclude(?:=(.*))?|-x(.*)", word)):
            rest.append(word)
            continue
        nodes = next(words, "") if word in ("--exclude", "-x") else match[1] or match[2] or ""
        if "/" in nodes:  # To sbatch, that makes it a file of names.
            try:
                nodes = re.sub(r"#.*", "", Path(nodes).read_text())
            except OSError as error:
                raise ConfigError(
                    f"fault_tolerance.slurm_options: cannot read {nodes}: {error.strerror}"
                ) from None
        excluded += nodes.split()
    return rest, excluded


def _as_file_pattern(path: Path) -> str:
    """SLURM expands `%` in a file name, unless the name has a backslash, which then escapes."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")

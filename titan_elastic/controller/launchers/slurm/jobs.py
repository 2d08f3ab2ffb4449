"""Submits a batch job for each host."""

import contextlib
import re
import shlex
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import LauncherError, Request, WorkerAddress
from titan_elastic.controller.launchers.slurm.common import (
    ENDED_STATES,
    Backoff,
    Queue,
    WorkerStart,
    require,
    run,
)

# With any of these, sbatch does not return at once with one job that squeue lists.
UNUSABLE = re.compile(r"--(array|clusters?|test-only|wait|wrap)(=|$)|-[aMW]")
# The key of the excluded nodes in the launcher's memory. The other keys are job ids.
_EXCLUDED = "excluded nodes"


class JobLauncher:
    """The `Launcher` that submits a batch job for each host.

    One job for all would not do, because SLURM ends all of a job that loses its first node.
    """

    gives_hosts_back = True

    def __init__(self, request: Request) -> None:
        require("sbatch", "squeue", "scancel", "scontrol")
        self._request = request
        self._count = request.count
        self._options, self._excluded = _split_options(request.slurm_options)
        self._queue = Queue()
        self._backoff = Backoff()
        self._jobs = {
            job: WorkerStart(request, start)
            for job, start in request.memory.items()
            if job.isdecimal()
        }
        self._excluded = request.memory.get(_EXCLUDED, "").split() or self._excluded
        # Told to end by SLURM. They are replaced at once, but may still finish their step.
        self._ending: set[str] = set()
        self._to_cancel: set[str] = set()
        try:
            if not self._jobs:
                self._submit()
        except LauncherError as error:
            raise ConfigError(f"fault_tolerance.slurm_options: {error}") from None

    def resize(self, count: int, held: int) -> str:
        self._count = count
        if count > held:
            return "a SLURM job is submitted for each missing host"
        return "the SLURM jobs of hosts that become free are cancelled" if count < held else ""

    def poll(self) -> list[WorkerAddress]:
        for job, worker in list(self._jobs.items()):
            if worker.read_announcement(job):
                self._backoff = Backoff()
            # It was placed just before its node was excluded.
            if worker.address and worker.address.name in self._excluded:
                self._drop(job)
        self._drop_surplus()
        if (queue := self._queue.read()) is not None:
            self._check_on_jobs(queue)
            self._cancel()
        while self._missing() > 0 and self._backoff.is_over():
            try:
                self._submit()
            except LauncherError:
                self._backoff.fail()
                raise
        return [worker.address for worker in self._jobs.values() if worker.address]

    def discard(self, address: WorkerAddress, avoid: bool) -> None:
        if avoid and address.name not in self._excluded:
            self._excluded.append(address.name)
            # Or a job that is waiting would get the very node that is about to be free.
            excluded = f"ExcNodeList={','.join(self._excluded)}"
            for job in [job for job, worker in self._jobs.items() if not worker.address]:
                with contextlib.suppress(LauncherError):  # It has started; `poll` sees where.
                    run("scontrol", "update", f"JobId={job}", excluded)
        if address.key in self._jobs:
            self._drop(address.key)
            with contextlib.suppress(LauncherError):  # `poll` tries again, and reports it.
                self._cancel()

    def memory(self) -> dict[str, str]:
        starts = {job: worker.id for job, worker in self._jobs.items()}
        return starts | {_EXCLUDED: " ".join(self._excluded)}

    def close(self) -> None:
        for job in list(self._jobs):
            self._drop(job)
        self._cancel()

    def _missing(self) -> int:
        """Returns how many more jobs there should be. It is negative if there are too many."""
        return self._count - len(self._jobs.keys() - self._ending)

    def _drop_surplus(self) -> None:
        """Drops the newest jobs that are too many, unless a replica could be on them."""
        for job, worker in reversed(list(self._jobs.items())):
            if not worker.address and self._missing() < 0:
                self._drop(job)

    def _submit(self) -> None:
        worker = WorkerStart(self._request)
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
        answer = run("sbatch", *defaults, *self._options, *fixed, script)
        # A site's wrapper may print more than the id.
        if not (ids := re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)):
            raise LauncherError(f"sbatch gave no job id: {answer.strip()}")
        self._jobs[ids[-1]] = worker

    def _check_on_jobs(self, queue: dict[str, tuple[str, str]]) -> None:
        """Forgets ended jobs. Raises `LauncherError` if one ended before its worker was up."""
        failure = ""
        for job, worker in list(self._jobs.items()):
            state, node = queue.get(job, ("", ""))
            if state == "COMPLETING" and worker.address:
                self._ending.add(job)
            elif not state or state in ENDED_STATES:
                del self._jobs[job]
                self._ending.discard(job)
                if not worker.address:
                    where = f" on {node}" if node else ""
                    failure = (
                        f"SLURM job {job} ended{where} ({state or 'no longer listed'}) before its "
                        f"worker was up. {worker.describe_output()}"
                    )
        if failure:
            self._backoff.fail()
            raise LauncherError(failure)

    def _drop(self, job: str) -> None:
        del self._jobs[job]
        self._ending.discard(job)
        self._to_cancel.add(job)

    def _cancel(self) -> None:
        if self._to_cancel:
            run("scancel", "--quiet", *sorted(self._to_cancel))
            self._to_cancel.clear()


def _split_options(options: list[str]) -> tuple[list[str], list[str]]:
    """Returns the user's options without --exclude, and the nodes that it named.

    sbatch would heed only one --exclude, so theirs is merged with ours.
    """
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
    """Returns a path escaped for --output.

    SLURM expands `%` in a file name, unless the name has a backslash, which then escapes.
    """
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")

"""Submits a batch job for each host."""

import contextlib
import re
import shlex
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import Launcher, LauncherError, Request, WorkerAddress
from titan_elastic.controller.launchers.slurm.queue import Job, Queue, require, run
from titan_elastic.controller.launchers.slurm.workers import (
    EXCLUDED,
    WHOLE_NODE,
    Backoff,
    WorkerStart,
    announcements,
    check_are_excluded,
    environment_for_workers,
)
from titan_elastic.ipc.journal import Retirement

# With any of these, sbatch does not return at once with one job that squeue lists.
UNUSABLE = re.compile(r"--(array|clusters?|test-only|wait|wrap)(=|$)|-[aMW]")
# These describe the job in which the controller itself may run.
_OF_ANOTHER_JOB = re.compile(r"SLURMD?_(?!CONF|CLUSTERS$|JWT$).*")
# The reasons of a job that only waits for its turn. They are shown after this many seconds.
_ORDINARY_REASONS = "None", "Priority", "Resources"
_ORDINARY_SECONDS = 60.0
# A node is excluded once this many workers have failed there, if others have come up.
_MOST_FAILURES = 2


class JobLauncher(Launcher):
    """Submits a batch job for each host.

    One job for all would not do, because SLURM ends all of a job that loses its first node.
    """

    gives_hosts_back = knows_deadlines = replaces_warned_hosts = True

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
        self._excluded = request.memory.get(EXCLUDED, "").split() or self._excluded
        self._readmitted: deque[str] = deque()
        self._failures: Counter[str] = Counter()
        # Those that SLURM wants back. They are replaced at once, and train on meanwhile.
        self._ending: set[str] = set()
        self._to_cancel: set[str] = set()
        try:
            if not self._jobs:
                self._submit()
        except LauncherError as error:
            raise ConfigError(f"fault_tolerance.slurm_options: {error}") from None

    def add(self, hosts: Sequence[str]) -> list[tuple[str, bool]]:
        check_are_excluded(hosts, self._excluded)
        self._readmitted += hosts
        return [(host, True) for host in hosts]

    def resize(self, count: int, held: int) -> str:
        self._count = count
        if count > held:
            return "a SLURM job is submitted for each missing host"
        return "the SLURM jobs of hosts that become free are cancelled" if count < held else ""

    def poll(self) -> list[WorkerAddress]:
        while self._readmitted:
            readmitted = self._readmitted.popleft()
            self._exclude([name for name in self._excluded if name != readmitted])
        names = announcements(self._request, list(self._jobs.values()))
        for job, worker in list(self._jobs.items()):
            worker.read_announcement(job, names)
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

    def warned(self, address: WorkerAddress) -> None:
        self._queue.hurry()
        if address.key in self._jobs:
            self._ending.add(address.key)

    def failed(self, address: WorkerAddress) -> None:
        self._note_failure(address.name, address.key)

    def discard(self, address: WorkerAddress, avoid: bool) -> None:
        if avoid and address.name not in self._excluded:
            self._exclude([*self._excluded, address.name])
        if address.key in self._jobs:
            self._drop(address.key)
            with contextlib.suppress(LauncherError):  # `poll` tries again, and reports it.
                self._cancel()

    def memory(self) -> dict[str, str]:
        starts = {job: worker.id for job, worker in self._jobs.items()}
        return starts | {EXCLUDED: " ".join(self._excluded)}

    def close(self) -> None:
        for job in list(self._jobs):
            self._drop(job)
        self._cancel()

    def _exclude(self, nodes: list[str]) -> None:
        self._excluded = nodes
        # Or a job that is waiting would get the very node that is about to be free.
        for job in [job for job, worker in self._jobs.items() if not worker.address]:
            with contextlib.suppress(LauncherError):  # It has started; `poll` sees where.
                run("scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join(nodes)}")

    def _note_failure(self, node: str, job: str) -> None:
        self._backoff.fail()
        self._failures[node] += 1
        others_work = any(each.address for key, each in self._jobs.items() if key != job)
        if node and others_work and self._failures[node] >= _MOST_FAILURES:
            self._exclude([*self._excluded, node])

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
        srun = ["srun", *WHOLE_NODE] if worker.command[0].startswith("-") else []
        # With exec, the signals that SLURM sends to the batch shell reach the worker.
        script = f"--wrap=exec {shlex.join([*srun, *worker.command])}"
        environment = environment_for_workers(self._request, without=_OF_ANOTHER_JOB)
        answer = run("sbatch", *defaults, *self._options, *fixed, script, environment=environment)
        self._queue.hurry()
        # A site's wrapper may print more than the id.
        if not (ids := re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)):
            raise LauncherError(f"sbatch gave no job id: {answer.strip()}")
        self._jobs[ids[-1]] = worker

    def _check_on_jobs(self, queue: dict[str, Job]) -> None:
        """Forgets ended jobs. Raises `LauncherError` if one ended before its worker was up."""
        failure, drained = "", self._queue.drained_nodes()
        notices, problems = {}, set()
        for key, worker in list(self._jobs.items()):
            if not (job := queue.get(key)) or job.has_ended:
                del self._jobs[key]
                self._ending.discard(key)
                if not worker.address:
                    node, state = (job.nodes, job.state) if job else ("", "no longer listed")
                    self._note_failure(node, key)
                    failure = (
                        f"SLURM job {key} ended{f' on {node}' if node else ''} ({state}) before "
                        f"its worker was up. {worker.describe_output()}"
                    )
            elif worker.address:
                if job.is_preempted or job.state == "COMPLETING" or job.nodes in drained:
                    self._ending.add(key)
                if key in self._ending:
                    reason = "drained" if job.nodes in drained else "preempted"
                    notices[key] = Retirement(reason, False, job.ends_at, may_stay=True)
            elif job.state == "PENDING":
                has_waited = time.monotonic() > worker.began_at + _ORDINARY_SECONDS
                if has_waited or job.reason not in _ORDINARY_REASONS:
                    problems.add(f"a worker waits in SLURM's queue. The reason is: {job.reason}")
        self.notices, self.problems = notices, sorted(problems)
        if failure:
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

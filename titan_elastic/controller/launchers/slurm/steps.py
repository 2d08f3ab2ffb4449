"""Starts a step on each node of an existing allocation."""

import math
import re
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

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

STEP_EXIT_SECONDS = 10.0
# The key of the allocation's id in the launcher's memory.
ALLOCATION = "allocation id"
# By this much, our clock may be behind SLURM's.
_END_SECONDS = 5.0
# srun waits for a dead node until SLURM has noticed. After this long, a free one is tried too.
_START_SECONDS = 120.0
# srun would apply these to our one task: the allocation's totals, or one task's share of a node.
_TASK_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|GPUS|.*_PER_TASK|(CPU|GPU|MEM)_BIND.*|DISTRIBUTION)"
    r"(_HET_GROUP_\d+)?"
)


@dataclass
class _Step:
    """A running `srun` with its worker. Once told to end, it is killed at `kill_at`."""

    worker: WorkerStart
    # It is None if an earlier controller has started the step.
    srun: subprocess.Popen[bytes] | None
    kill_at: float = 0.0
    # Whether its worker has been told to exit.
    is_warned: bool = False


@dataclass
class _Node:
    """A node of the allocation, with its step if it has one."""

    # As in `Job`.
    component: str = ""
    step: _Step | None = None
    backoff: Backoff = field(default_factory=Backoff)
    # When its last worker was given up. SLURM takes minutes to notice a node that has died.
    given_up_at: float = 0.0


class StepLauncher(Launcher):
    """Starts a step on each node of the controller's own allocation.

    The nodes stay allocated anyway, so a worker that a smaller job does not need is a spare.
    """

    def __init__(self, request: Request, allocation: str) -> None:
        require("srun", "squeue", "scontrol")
        self._request = request
        self._count = request.count
        self._allocation = allocation
        self._queue = Queue()
        self._stopping: list[_Step] = []
        self._excluded = request.memory.get(EXCLUDED, "").split()
        self._readmitted: deque[str] = deque()
        # The allocation's first component, and the nodes of each, as they were last read.
        self._job: Job | None = None
        self._expanded: dict[str, list[str]] = {}
        self._nodes = {
            name: _Node(step=_Step(WorkerStart(request, start), srun=None))
            for name, start in request.memory.items()
            if name not in (EXCLUDED, ALLOCATION)
        }
        if request.memory:
            return
        try:
            self._follow_allocation()
        except LauncherError as error:
            raise ConfigError(f'fault_tolerance.launcher is "slurm", but {error}') from None
        if len(self._nodes) < request.count:
            raise ConfigError(
                f"the job's replicas, hosts_per_replica and spare_hosts ask for "
                f"{request.count} nodes, but SLURM job {allocation} has {len(self._nodes)}. "
                "Allocate more, or unset SLURM_JOB_ID to submit a job for each host"
            )

    def add(self, hosts: Sequence[str]) -> list[tuple[str, bool]]:
        check_are_excluded(hosts, self._excluded)
        self._readmitted += hosts
        return [(host, True) for host in hosts]

    def resize(self, count: int, held: int) -> str:
        self._count = count
        if count > (nodes := len(self._nodes.keys() - self._excluded) + len(self._readmitted)):
            return (
                f"SLURM job {self._allocation} has only {nodes} usable nodes. For more, stop the "
                "job and launch it in a larger allocation"
            )
        return "free nodes stay in the allocation, as spares" if count < held else ""

    def poll(self) -> list[WorkerAddress]:
        while self._readmitted:
            readmitted = self._readmitted.popleft()
            self._excluded = [name for name in self._excluded if name != readmitted]
        self._reap()
        names = announcements(self._request, [step.worker for step in self._steps().values()])
        for name, step in self._steps().items():
            self._check_on_step(name, step, names)
        drained = self._queue.drained_nodes()
        self.notices = {
            step.worker.id: Retirement("drained", avoid=False, may_stay=True)
            for name, step in self._steps().items()
            if name in drained
        }
        if wanted := self._nodes_to_start(drained):
            self._queue.hurry()
        # Only on fresh news, or a preempted allocation would get its workers back.
        if self._follow_allocation() and self._job and not self._job.is_preempted and wanted:
            for name in self._nodes_to_start(drained):
                self._start(name)
        return [step.worker.address for step in self._steps().values() if step.worker.address]

    def warned(self, address: WorkerAddress) -> None:
        self._queue.hurry()
        if (step := self._steps().get(address.name)) and step.worker.id == address.key:
            step.is_warned = True

    def failed(self, address: WorkerAddress) -> None:
        if node := self._nodes.get(address.name):
            node.backoff.fail()

    def discard(self, address: WorkerAddress, avoid: bool) -> None:
        if not (node := self._nodes.get(address.name)):
            return
        if address.key in self.notices:  # If it is used again, it may be given up again.
            node.backoff.fail()
        if avoid or (node.step and node.step.worker.id == address.key):
            self._stop(node)
        if avoid and address.name not in self._excluded:
            self._excluded.append(address.name)

    def memory(self) -> dict[str, str]:
        starts = {name: step.worker.id for name, step in self._steps().items()}
        return starts | {EXCLUDED: " ".join(self._excluded), ALLOCATION: self._allocation}

    def close(self) -> None:
        for node in self._nodes.values():
            self._stop(node)
        while self._stopping:
            time.sleep(0.05)
            self._reap()

    def finish(self, requeue: bool, cancel: bool) -> None:
        is_over = time.time() > (self.ends_at or math.inf) - _END_SECONDS
        last, self._queue = self._job, Queue()
        self._follow_allocation()
        job = self._job
        # One that SLURM is ending before its time has been cancelled, and must stay so.
        if requeue and last and (is_over or (job and job.state == "RUNNING")):
            run("scontrol", "requeue", last.name)
        elif job and job.batch_host and (cancel or job.batch_host not in self._expanded[job.nodes]):
            run("scancel", job.name)  # Or it would idle until its time limit.

    def _steps(self) -> dict[str, _Step]:
        return {name: node.step for name, node in self._nodes.items() if node.step}

    def _nodes_to_start(self, drained: set[str]) -> list[str]:
        """Returns the best free nodes for the workers that are missing."""
        late, batch_host = time.monotonic() - _START_SECONDS, self._job and self._job.batch_host
        staying = sum(
            not (step.is_warned or name in drained)
            for name, step in self._steps().items()
            if step.worker.address or step.worker.began_at > late
        )
        # The controller's node comes last, so that its loss takes no replica with it.
        free = sorted(
            (name in drained, node.backoff.pause, node.given_up_at, name == batch_host, name)
            for name, node in self._nodes.items()
            if not node.step and node.backoff.is_over() and name not in self._excluded
        )
        names = [name for *_, name in free if name not in drained][: max(0, self._count - staying)]
        # A drained node is better than a missing replica.
        lacking = max(0, self._count - self._request.spare_hosts - len(self._steps()) - len(names))
        return names + [name for *_, name in free if name in drained][:lacking]

    def _follow_allocation(self) -> bool:
        """Learns which nodes it has, and when it ends. Returns False if it is too soon to ask."""
        if (queue := self._queue.read()) is None:
            return False
        parts = [j for j in queue.values() if j.leader == self._allocation and not j.has_ended]
        known = self._expanded
        self._expanded = {j.nodes: known.get(j.nodes) or _expand(j.nodes) for j in parts}
        self._job = min(parts, key=lambda job: int(job.component or 0), default=None)
        # Among components with GPUs, one without is for the controller.
        training = [job for job in parts if job.has_gpus] or parts
        components = {name: job.component for job in training for name in self._expanded[job.nodes]}
        for name in self._nodes.keys() - components:  # SLURM never gives one back.
            self._stop(self._nodes.pop(name))
        for name, component in components.items():
            self._nodes.setdefault(name, _Node()).component = component
        self.is_preempted = any(job.is_preempted for job in parts)
        self.ends_at = min((job.ends_at for job in parts if job.ends_at), default=None)
        return True

    def _check_on_step(self, name: str, step: _Step, names: set[str]) -> None:
        """Forgets an ended step. Raises `LauncherError` if it ended before its worker was up."""
        step.worker.read_announcement(step.worker.id, names)
        if not step.srun or step.srun.poll() is None:
            return
        self._stop(node := self._nodes[name])
        if not step.worker.address:
            node.backoff.fail()
            raise LauncherError(
                f"the step on {name} ended before its worker was up. "
                f"{step.worker.describe_output()}"
            )

    def _start(self, name: str) -> None:
        node, worker = self._nodes[name], WorkerStart(self._request)
        command = ["srun", f"--jobid={self._allocation}", f"--nodelist={name}", *WHOLE_NODE]
        command += ["--no-kill", "--job-name=titan-elastic", "--export=ALL"]
        environment = environment_for_workers(self._request, without=_TASK_SHAPE)
        gpus = environment.get("SLURM_GPUS_ON_NODE", "0")  # Those of the controller's node.
        if node.component:
            command.append(f"--het-group={node.component}")
        elif gpus != "0" and "SLURM_GPUS_PER_NODE" not in environment:
            command.append(f"--gpus-per-node={gpus}")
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
        step, node.step, node.given_up_at = node.step, None, time.monotonic()
        if step and step.srun:  # Without one, the worker exits once its lease and its agent end.
            # srun then kills its step, but waits for an answer that a dead node never gives.
            step.srun.terminate()
            step.kill_at = time.monotonic() + STEP_EXIT_SECONDS
            self._stopping.append(step)

    def _reap(self) -> None:
        """Forgets the stopped steps that have exited, and kills those that are overdue."""
        self._stopping = [step for step in self._stopping if step.srun and step.srun.poll() is None]
        for step in self._stopping:
            if step.srun and time.monotonic() > step.kill_at:
                step.srun.kill()


def _expand(nodelist: str) -> list[str]:
    return run("scontrol", "show", "hostnames", nodelist).split() if nodelist else []

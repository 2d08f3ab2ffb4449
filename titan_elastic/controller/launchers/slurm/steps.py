"""Starts a step on each node of an existing allocation."""

import os
import re
import subprocess
import time
from dataclasses import dataclass, field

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

STEP_EXIT_SECONDS = 10.0
# srun would apply these to our one task: the allocation's totals, or one task's share of a node.
TASK_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|GPUS|.*_PER_TASK|(CPU|GPU|MEM)_BIND.*|DISTRIBUTION)"
)


@dataclass
class _Step:
    """A running `srun` with its worker. Once told to end, it is killed at `kill_at`."""

    worker: WorkerStart
    # It is None if an earlier controller has started the step.
    srun: subprocess.Popen[bytes] | None
    kill_at: float = 0.0


@dataclass
class _Node:
    """A node of the allocation, with its step if it has one."""

    step: _Step | None = None
    backoff: Backoff = field(default_factory=Backoff)


class StepLauncher:
    """The `Launcher` that starts a step on each node of the controller's own allocation."""

    # The nodes stay allocated anyway, so their workers may as well be spares.
    gives_hosts_back = False

    def __init__(self, request: Request, allocation: str) -> None:
        require("srun", "squeue", "scontrol")
        self._request = request
        self._count = request.count
        self._allocation = allocation
        self._queue = Queue()
        self._stopping: list[_Step] = []
        try:
            self._nodelist = self._read_nodelist() or ""
            self._nodes = {name: _Node() for name in _expand(self._nodelist)}
        except LauncherError as error:
            raise ConfigError(f'fault_tolerance.launcher is "slurm", but {error}') from None
        for name in self._nodes.keys() & request.memory:
            self._nodes[name].step = _Step(WorkerStart(request, request.memory[name]), srun=None)
        if len(self._nodes) < request.count and not request.memory:
            raise ConfigError(
                f"the job's replicas, hosts_per_replica and spare_hosts ask for "
                f"{request.count} nodes, but SLURM job {allocation} has {len(self._nodes)}. "
                "Allocate more, or unset SLURM_JOB_ID to submit a job for each host"
            )

    def resize(self, count: int, held: int) -> str:
        self._count = count
        if count > (nodes := len(self._nodes)):
            return (
                f"SLURM job {self._allocation} has only {nodes} usable nodes. For more, stop the "
                "job and launch it in a larger allocation"
            )
        return "free nodes stay in the allocation, as spares" if count < held else ""

    def poll(self) -> list[WorkerAddress]:
        self._reap()
        self._forget_lost_nodes()
        for name, node in self._nodes.items():
            if node.step:
                self._check_on_step(name, node, node.step)
        idle = [name for name, node in self._nodes.items() if not node.step]
        missing = max(0, self._count - (len(self._nodes) - len(idle)))
        ready = [name for name in idle if self._nodes[name].backoff.is_over()]
        for name in sorted(ready, key=lambda name: self._nodes[name].backoff.pause)[:missing]:
            self._start(name)
        workers = [node.step.worker for node in self._nodes.values() if node.step]
        return [worker.address for worker in workers if worker.address]

    def discard(self, address: WorkerAddress, avoid: bool) -> None:
        if not (node := self._nodes.get(address.name)):
            return
        if avoid or (node.step and node.step.worker.id == address.key):
            self._stop(node)
        if avoid:
            del self._nodes[address.name]

    def memory(self) -> dict[str, str]:
        return {name: node.step.worker.id for name, node in self._nodes.items() if node.step}

    def close(self) -> None:
        for node in self._nodes.values():
            self._stop(node)
        while self._stopping:
            time.sleep(0.05)
            self._reap()

    def _read_nodelist(self) -> str | None:
        """Returns the allocation's nodes in SLURM's short form, or None if it is too soon."""
        if (queue := self._queue.read()) is None:
            return None
        state, nodelist = queue.get(self._allocation, ("", ""))
        return "" if state in ENDED_STATES else nodelist

    def _forget_lost_nodes(self) -> None:
        """Drops the nodes that have left the allocation. SLURM never gives one back."""
        nodelist = self._read_nodelist()
        if nodelist is None or nodelist == self._nodelist:
            return
        for name in self._nodes.keys() - _expand(nodelist):
            self._stop(self._nodes.pop(name))
        self._nodelist = nodelist

    def _check_on_step(self, name: str, node: _Node, step: _Step) -> None:
        """Forgets an ended step. Raises `LauncherError` if it ended before its worker was up."""
        if step.worker.read_announcement(step.worker.id):
            node.backoff = Backoff()
        if not step.srun or step.srun.poll() is None:
            return
        node.step = None
        if not step.worker.address:
            node.backoff.fail()
            raise LauncherError(
                f"the step on {name} ended before its worker was up. "
                f"{step.worker.describe_output()}"
            )

    def _start(self, name: str) -> None:
        node, worker = self._nodes[name], WorkerStart(self._request)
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
        step, node.step = node.step, None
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

"""Carries out what the operator asks of a running job: scale, drain, stop, save and inject."""

from dataclasses import dataclass, replace

from titan_elastic.config import ConfigError
from titan_elastic.controller.cluster import Cluster
from titan_elastic.controller.ending import JobEnding
from titan_elastic.controller.replicas import Replicas
from titan_elastic.ipc.journal import JobState, Retirement
from titan_elastic.ipc.operator_messages import (
    Checkpoint,
    Drain,
    Inject,
    OperatorRequest,
    Scale,
    Stop,
)
from titan_elastic.job.faults import ScheduledFault, check_survivable, parse_schedule
from titan_elastic.protocol.messages import MAX_REPLICAS
from titan_elastic.report.formatting import plural

# The kinds of fault that leave their replica's state intact.
_HARMLESS_KINDS = ("slow", "abort", "nan", "lighthouse_kill", "bad_batch")
# A bad batch hits one exact step, so the news of it needs a head start of this many steps.
_BAD_BATCH_LEAD = 3


@dataclass
class Commands:
    """Handles operator requests, and refuses those that would lose the job's progress."""

    state: JobState
    cluster: Cluster
    replicas: Replicas
    ending: JobEnding

    def handle(self, request: OperatorRequest) -> str:
        """Returns what to tell the operator, or raises ConfigError with why it is refused."""
        match request:
            case Drain(host):
                return self._drain(host)
            case Stop(without_checkpoint):
                return self._stop(without_checkpoint)
            case Inject(fault):
                return self._inject(fault)
            case Scale(replicas, hosts):
                return self._scale(replicas, hosts)
            case Checkpoint():
                return self._checkpoint()

    def _checkpoint(self) -> str:
        if not self.state.job.saves_checkpoints:
            raise ConfigError(
                "this job writes no checkpoints, since fault_tolerance.max_unsaved_minutes is 0"
            )
        self.replicas.request_save(max(1, self.state.step))
        return "saving at the next step boundary"

    def _scale(self, wanted: int, new_hosts: tuple[str, ...]) -> str:
        job, before = self.state.job, self.state.size.wanted
        if self.state.outcome:
            raise ConfigError("the job is ending")
        if new_hosts and job.cluster.launcher not in ("hosts", "slurm"):
            raise ConfigError(
                f'--host needs launcher = "hosts" or "slurm", not "{job.cluster.launcher}"'
            )
        self._check_size(wanted)
        replicas = plural(wanted, "replica")
        lines = [f"staying at {replicas}" if wanted == before else f"scaling to {replicas}"]
        lines += self.cluster.resize(wanted, new_hosts)
        self.replicas.scale(wanted)
        if self.state.size.surplus:
            lines.append("replicas retire only once one that stays holds the state")
        if job.shrink and wanted > before:
            lines.append(
                'with batch_policy = "shrink", steps leave out the new replicas\' part of the '
                "batch until those have joined"
            )
        if len(self.state.size.expected) == 1 and not job.saves_checkpoints:
            lines.append("this job writes no checkpoints, so a fault of its only replica ends it")
        if wanted != job.replicas:
            lines.append(
                f"a new launch begins with {job.replicas} again, unless you set "
                f"fault_tolerance.replicas = {wanted}"
            )
        return "\n".join(lines)

    def _check_size(self, wanted: int) -> None:
        """Raises ConfigError if the job can never have that many replicas."""
        job = self.state.job
        fewest = job.cluster.min_hosts // job.cluster.hosts_per_replica
        if not job.is_resizable and wanted != job.replicas:
            raise ConfigError(
                "with fault_tolerance.semi_sync_method each replica has a slot of its own, so "
                f"the job stays at {job.replicas}"
            )
        if wanted < 1:
            raise ConfigError("a job needs at least 1 replica. To end it, use titan-elastic stop")
        if wanted < fewest:
            raise ConfigError(f"{wanted} is below fault_tolerance.min_replica_size, {fewest}")
        if wanted > MAX_REPLICAS:
            raise ConfigError(f"a job can have at most {MAX_REPLICAS} replicas")
        if wanted > job.units:
            raise ConfigError(
                f"a step has only {plural(job.units, 'work unit')}, and each replica needs one"
            )

    def _drain(self, name: str) -> str:
        job = self.state.job
        if job.cluster.launcher == "local":
            raise ConfigError("this job runs on one machine, so there is nowhere to move to")
        hosts = [h for h in self.cluster.hosts if name.lower() in (h.name.lower(), h.address)]
        if not hosts:
            known = ", ".join(host.name for host in self.cluster.hosts) or "none yet"
            raise ConfigError(f"the job has no host {name}. Its hosts: {known}")
        if len(self.state.size.expected) == 1 and any(self.state.on(host.id) for host in hosts):
            raise ConfigError(
                f"{name} has the only replica. Scale the job up first, or stop it and start it "
                "again"
            )
        for host in hosts:
            self.cluster.retire(host, Retirement("drained", avoid=True))
        return f"{name} will be free once its replica can leave at a step boundary"

    def _stop(self, without_checkpoint: bool) -> str:
        if not (self.state.job.saves_checkpoints or without_checkpoint):
            raise ConfigError(
                "this job writes no checkpoints, so stopping it would lose its progress. "
                "Add --without-checkpoint to stop it all the same"
            )
        self.ending.stop_on_request(without_checkpoint)
        is_at_once = without_checkpoint and self.state.job.saves_checkpoints
        return "stopping now, without a checkpoint" if is_at_once else "stopping after this step"

    def _inject(self, text: str) -> str:
        job = self.state.job
        if self.state.outcome or not self.state.incarnations:
            raise ConfigError("the job is not training")
        is_random = text.strip().lower().startswith("random")
        # The numbers may have gaps, so a random fault's replica is taken as an index among them.
        targets = self.state.size.expected
        choices = len(targets) if is_random else max(targets) + 1
        faults = parse_schedule([text], choices, job.ranks, key="FAULT")
        check_survivable(faults, job.checks)
        if not job.saves_checkpoints and (is_random or not self._state_survives(faults[0])):
            raise ConfigError(
                "this job writes no checkpoints, and that drill could lose the only sound copy "
                "of its state"
            )
        if is_random:
            for fault in faults:  # Their steps count from now, or all would be due at once.
                step = fault.step + self.state.step
                self.replicas.inject(replace(fault, step=step, replica=targets[fault.replica]))
            return f"{len(faults)} faults are scheduled"
        [fault] = faults
        if fault.replica not in targets:
            raise ConfigError(f"the job has no replica {fault.replica} at present")
        if fault.kind == "bad_batch":
            step = max(fault.step, self.state.step + _BAD_BATCH_LEAD)
            self.replicas.inject(replace(fault, step=step))
            return f"{fault.kind} is scheduled for step {step}"
        self.replicas.inject(fault)
        if fault.kind == "lighthouse_kill":
            return f"{fault.kind} is scheduled"
        return f"{fault.kind} is scheduled for replica {fault.replica}, rank {fault.rank}"

    def _state_survives(self, fault: ScheduledFault) -> bool:
        """Returns whether a sound copy of the state would be left in memory after a fault."""
        if fault.kind == "wrong_result":  # Only a checkpoint can undo the steps that it spoils.
            return False
        if fault.kind in ("bit_flip", "spike"):  # It takes two sound replicas to outvote one.
            return len(self.state.size.expected) > 2
        has_other_holder = any(holder != fault.replica for holder in self.state.holders)
        return has_other_holder or fault.kind in _HARMLESS_KINDS

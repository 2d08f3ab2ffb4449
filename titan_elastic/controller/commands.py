"""Carries out what the operator asks of a running job: drain, stop and inject."""

from dataclasses import dataclass, replace

from titan_elastic.config import ConfigError
from titan_elastic.controller.ending import Ending
from titan_elastic.controller.placement import Placement
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.replicas import Replicas
from titan_elastic.ipc.operator_messages import Drain, Inject, OperatorRequest, Stop
from titan_elastic.job.faults import Fault, parse_schedule

# The kinds of fault that leave their replica's state intact.
_HARMLESS_KINDS = ("slow", "abort", "nan", "lighthouse_kill")


@dataclass
class Commands:
    """Handles operator requests, and refuses those that would lose the job's progress."""

    placement: Placement
    replicas: Replicas
    ending: Ending
    recorder: Recorder

    def handle(self, request: OperatorRequest) -> str:
        """Returns what to tell the operator, or raises ConfigError with why it is refused."""
        match request:
            case Drain(host):
                return self._drain(host)
            case Stop(without_checkpoint):
                return self._stop(without_checkpoint)
            case Inject(fault):
                return self._inject(fault)

    def _drain(self, name: str) -> str:
        job = self.replicas.job
        if job.cluster.launcher == "local":
            raise ConfigError("this job runs on one machine, so there is nowhere to move to")
        hosts = [h for h in self.placement.hosts if name.lower() in (h.name.lower(), h.address)]
        if not hosts:
            known = ", ".join(host.name for host in self.placement.hosts) or "none yet"
            raise ConfigError(f"the job has no host {name}. Its hosts: {known}")
        if job.group_size == 1 and any(map(self.replicas.on, hosts)):
            raise ConfigError(
                f"{name} has the only replica. Stop the job and start it again instead"
            )
        for host in hosts:
            self.placement.retire(host, "drained", avoid=True)
        return f"{name} will be free once its replica can leave at a step boundary"

    def _stop(self, without_checkpoint: bool) -> str:
        if not (self.replicas.job.saves_checkpoints or without_checkpoint):
            raise ConfigError(
                "this job writes no checkpoints, so stopping it would lose its progress. "
                "Add --without-checkpoint to stop it all the same"
            )
        self.ending.stop_on_request(without_checkpoint)
        return "stopping after this step"

    def _inject(self, text: str) -> str:
        job = self.replicas.job
        if self.replicas.is_ending or not self.replicas.incarnations:
            raise ConfigError("the job is not training")
        faults = parse_schedule([text], job.group_size, job.ranks, key="FAULT")
        is_random = text.strip().lower().startswith("random")
        if not job.saves_checkpoints and (is_random or not self._state_survives(faults[0])):
            raise ConfigError(
                "this job writes no checkpoints, and that drill could lose the only sound copy "
                "of its state"
            )
        if is_random:
            for fault in faults:  # Their steps count from now, or all would be due at once.
                self.replicas.inject(replace(fault, step=fault.step + self.recorder.step))
            return f"{len(faults)} faults are scheduled"
        [fault] = faults
        self.replicas.inject(fault)
        if fault.kind == "lighthouse_kill":
            return f"{fault.kind} is scheduled"
        return f"{fault.kind} is scheduled for replica {fault.replica}, rank {fault.rank}"

    def _state_survives(self, fault: Fault) -> bool:
        """Returns whether a sound copy of the state would be left in memory after a fault."""
        if fault.kind == "bit_flip":  # It takes two sound replicas to outvote the corrupt one.
            return self.replicas.job.group_size > 2
        has_other_holder = any(holder != fault.replica for holder in self.replicas.holders)
        return has_other_holder or fault.kind in _HARMLESS_KINDS

"""Carries out what the operator asks of a running job: drain, stop and inject."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from titan_elastic.config import ConfigError
from titan_elastic.controller.placement import Placement
from titan_elastic.controller.replicas import Replicas
from titan_elastic.ipc.channel import Message
from titan_elastic.job.faults import Fault, parse_schedule


@dataclass
class Commands:
    job: Message
    fleet: Placement
    replicas: Replicas
    step: int
    # Is told whether the job may end without a checkpoint.
    stop: Callable[[bool], None]

    def obey(self, request: Message) -> str:
        """Returns what to tell the operator, or raises ConfigError with why not."""
        match request["type"]:
            case "drain":
                return self._drain(request["host"])
            case "stop":
                return self._stop(request["without_checkpoint"])
            case "inject":
                return self._inject(request["fault"])
        raise ConfigError(f"this job's release of titan-elastic cannot {request['type']}")

    def _drain(self, name: str) -> str:
        if self.job["launcher"] == "local":
            raise ConfigError("this job runs on one machine, so there is nowhere to move to")
        hosts = [h for h in self.fleet.hosts if name.lower() in (h.name.lower(), h.address)]
        if not hosts:
            known = ", ".join(host.name for host in self.fleet.hosts) or "none yet"
            raise ConfigError(f"the job has no host {name}. Its hosts: {known}")
        if self.job["group_size"] == 1 and any(map(self.replicas.on, hosts)):
            raise ConfigError(
                f"{name} has the only replica. Stop the job and start it again instead"
            )
        for host in hosts:
            self.fleet.retire(host, "drained", avoid=True)
        return f"{name} will be free once its replica can leave at a step boundary"

    def _stop(self, without_checkpoint: bool) -> str:
        if not (self.job["saves"] or without_checkpoint):
            raise ConfigError(
                "this job writes no checkpoints, so stopping it would lose its progress. "
                "Add --without-checkpoint to stop it all the same"
            )
        self.stop(without_checkpoint)
        return "stopping after this step"

    def _inject(self, text: str) -> str:
        if self.replicas.ending or not self.replicas.lives:
            raise ConfigError("the job is not training")
        faults = parse_schedule([text], self.job["group_size"], self.job["ranks"], key="FAULT")
        is_drawn = text.strip().lower().startswith("random")
        if not self.job["saves"] and (is_drawn or not self._survives(faults[0])):
            raise ConfigError(
                "this job writes no checkpoints, and that drill could lose the only sound copy "
                "of its state"
            )
        for fault in faults:  # Drawn steps count from now, or all would be due at once.
            self.replicas.inject(replace(fault, step=fault.step + self.step * is_drawn))
        if is_drawn:
            return f"{len(faults)} faults are scheduled"
        [fault] = faults
        target = f"replica {fault.replica}, rank {fault.rank}"
        return f"{fault.kind} is scheduled" + f" for {target}" * (fault.kind != "lighthouse_kill")

    def _survives(self, fault: Fault) -> bool:
        others = [replica for replica in self.replicas.holders if replica != fault.replica]
        if fault.kind == "bit_flip":  # It takes two to outvote one.
            return self.job["group_size"] > 2
        return bool(others) or fault.kind in ("slow", "abort", "nan", "lighthouse_kill")

"""The states that one replica went through during a launch."""

from dataclasses import dataclass, field
from enum import StrEnum


class ReplicaState(StrEnum):
    """What a replica is doing. The values appear in `status --json`."""

    TRAINING = "training"
    DOWN = "down"
    STARTING = "starting"
    HEALING = "healing"
    # The job does not count on this number at present. The status leaves such replicas out.
    RETIRED = "retired"


@dataclass
class ReplicaHistory:
    """One replica over all its incarnations in a launch."""

    states: list[tuple[float, ReplicaState]]
    """Each state with the time at which the replica entered it, from old to new."""
    hosts: list[str] = field(default_factory=list)
    """The hosts of its latest incarnation."""
    restarts: int = 0
    """How often it was started again. A start after it had retired does not count."""
    has_started: bool = False
    """Whether its next start is a restart."""
    has_lost_state: bool = False
    """True from a fault until the replica is healed or has loaded a checkpoint."""
    occupies_hosts: bool = False
    """Whether it still runs on `hosts`. If not, they count as spare hosts."""

    @property
    def state(self) -> ReplicaState:
        return self.states[-1][1]

    def enter(self, state: ReplicaState, time: float) -> None:
        """Changes the state at `time`, or at the time of the last change if that is later."""
        if state is not self.state:
            self.states.append((max(time, self.states[-1][0]), state))

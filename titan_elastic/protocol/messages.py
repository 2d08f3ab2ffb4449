"""What replicas bring to a round of the quorum, and the plan that they all derive from it."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Self


@dataclass(frozen=True)
class SharedSettings:
    """The settings that every replica of a job must share."""

    group_size: int
    steps: int
    min_replicas: int = 1
    shrink: bool = False
    # Optimizer steps in one commit. More than one only in semi-synchronous training.
    stride: int = 1
    # A replica computes its own slot or none, because its weights are its own between commits.
    own_slot_only: bool = False
    checkpoint_interval: int = 0
    checkpoint_first_step: bool = False
    # The device's FP8 type, if the job uses it. Two types would round differently.
    float8: str = ""


@dataclass(frozen=True)
class StateVersion:
    """Names a training state. Equal lineage means equal state (promise 1)."""

    term: int
    step: int
    lineage: str
    # For each slot, how many commits have drawn on its stream.
    positions: tuple[int, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "positions": tuple(data["positions"])})


@dataclass(frozen=True)
class Contribution:
    """Finished slots whose gradients are already added together, so they count whole or not."""

    slots: tuple[int, ...]
    # Tokens read, and those of them that count in the loss.
    tokens: int = 0
    valid_tokens: float = 0
    loss_sum: float = 0
    max_loss: float = 0
    cursor_bytes: int = 0


@dataclass(frozen=True)
class DeathNotice:
    """The controller's word that no process holds state in this replica's place."""

    replica: int
    committed_term: int


@dataclass(frozen=True)
class Report:
    """One replica's side of a round."""

    replica: int
    # Names this life of the replica; a replacement has another.
    token: str
    round: int
    # A digest of all that replicas must have in common: model, batch, data, optimizer, versions.
    settings: str = ""
    # The newest term that it has seen, and who may have gone on from that term.
    term: int = 0
    cohort: tuple[str, ...] = ()
    # The newest term known to have committed a step. Zero until training has begun.
    committed_term: int = 0
    group: str | None = None
    mark: StateVersion | None = None
    checksum: int | None = None
    shares: tuple[Contribution, ...] = ()
    # Slots that came out non-finite here, once for each time.
    spoiled: tuple[int, ...] = ()
    exhausted: bool = False
    leaving: bool = False
    # It has met an exception. Its state is sound, but it cannot compute and is about to die.
    failing: bool = False
    # It would rather send its state while it computes the next step than pause for a heal.
    heals_behind: bool = False
    # Checkpoint steps: the one to load, the last that was published, and the one being written.
    stored: int | None = None
    saved: int = 0
    saving: int = 0
    # How often it has failed to save since a checkpoint was last published, and the last cause.
    failed_saves: int = 0
    save_error: str = ""
    # It has failed to save only just now, so nobody should try again yet.
    pauses_saving: bool = False
    # The ending that it has written the last checkpoint for or, with a `save_error`, given up on.
    closed: str | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        # A replica of a later release has more to say, and is refused for its settings.
        known = {each.name: data[each.name] for each in fields(cls) if each.name in data}
        return cls(
            **{
                **known,
                "cohort": tuple(data["cohort"]),
                "mark": data["mark"] and StateVersion.from_json(data["mark"]),
                "shares": tuple(
                    Contribution(**{**s, "slots": tuple(s["slots"])}) for s in data["shares"]
                ),
                "spoiled": tuple(data["spoiled"]),
            }
        )


@dataclass(frozen=True)
class Round:
    """The lighthouse's answer: the same for all who are in it, sorted by replica."""

    quorum_id: int
    reports: tuple[Report, ...]
    vacancies: tuple[DeathNotice, ...] = ()


class Action(StrEnum):
    WAIT = "wait"
    RESTORE = "restore"
    DISCARD = "discard"
    HEAL = "heal"
    SAVE = "save"
    COMPUTE = "compute"
    COMMIT = "commit"
    FINISH = "finish"
    STOP = "stop"
    FAIL = "fail"
    # Keep the state of a job that has ended, until it is time to try saving it again.
    HOLD = "hold"
    # The replicas that are failing die now. The others meet again.
    CRASH = "crash"
    # For a replica whose settings are not the job's. The others never see this plan.
    REFUSE = "refuse"


@dataclass(frozen=True)
class Plan:
    """What happens before the next round."""

    action: Action
    reason: str = ""
    members: tuple[Report, ...] = ()
    # Zero if this quorum has no right to move the history.
    term: int = 0
    # Names the process group. It changes whenever the group must be made anew.
    group: str | None = None
    # The state to go on from, and who holds it intact.
    mark: StateVersion | None = None
    holders: tuple[int, ...] = ()
    corrupt: tuple[int, ...] = ()
    saved: int = 0
    # Who restores or saves, from which checkpoint, and for which ending.
    actor: int | None = None
    stored: int | None = None
    ending: Action | None = None
    # Why the state is not saved, in a hold or in an ending that has given up on saving it.
    save_error: str = ""
    # By joiner. With a commit, they send its outcome while they compute the next step.
    donors: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # The finished work that counts, and the slots to compute next, by replica.
    shares: dict[int, tuple[Contribution, ...]] = field(default_factory=dict)
    slots: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # The state after a commit.
    outcome: StateVersion | None = None

    @property
    def counted(self) -> list[Contribution]:
        """The shares that count, in slot order."""
        every = [share for shares in self.shares.values() for share in shares]
        return sorted(every, key=lambda share: share.slots)

    @property
    def valid_tokens(self) -> float:
        return max(1, sum(share.valid_tokens for share in self.counted))

    @property
    def loss(self) -> float:
        return sum(share.loss_sum for share in self.counted) / self.valid_tokens

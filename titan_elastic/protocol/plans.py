"""The plans that `decide` can derive from a round, one type for each thing that replicas can do.

A plan holds until the next round. `Session` carries it out.
"""

from msgspec import Struct

from titan_elastic.protocol.messages import (
    Contribution,
    Divergence,
    Ending,
    Report,
    Rollback,
    StateVersion,
)

# For each joiner, the holders that send it their state.
Donors = dict[int, tuple[int, ...]]
# For each replica that has work, its work units in order.
Deal = dict[int, tuple[int, ...]]


class Quorum(Struct, frozen=True):
    """The replicas that have met in a round, and what they hold."""

    # Their reports, in the order of their numbers.
    members: tuple[Report, ...] = ()
    # Counts the process groups that the job has had. It is zero if this quorum may not train,
    # because an absent replica may hold a later state.
    term: int = 0
    # Names the term's process group, or is None if there is no term.
    group_name: str | None = None
    # The newest state that any member holds, or None if none holds one.
    state_version: StateVersion | None = None
    # The members that hold that state intact. The other members are joiners.
    holders: tuple[int, ...] = ()
    # The members that claim that state, but whose checksum is not the majority's.
    corrupt: tuple[int, ...] = ()
    # The step of the last checkpoint that any holder knows to be published, or zero.
    saved_step: int = 0

    @property
    def holder_reports(self) -> list[Report]:
        holders = set(self.holders)
        return [report for report in self.members if report.replica in holders]

    @property
    def joiner_reports(self) -> list[Report]:
        holders = set(self.holders)
        return [report for report in self.members if report.replica not in holders]

    @property
    def incarnation_ids(self) -> tuple[str, ...]:
        return tuple(report.incarnation_id for report in self.members)


class Shipment(Struct, frozen=True):
    """Batches of one data stream that one replica sends to another."""

    slot: int
    sender: int
    receiver: int
    # The first step whose batches are sent. Zero is the step after the quorum's state.
    start: int
    # The step before which it stops, or None for all that the sender has.
    stop: int | None


class Supply(Struct, frozen=True):
    """Says who reads which data stream, and how the batches reach those who need them."""

    # By slot, the replica that reads its stream.
    readers: dict[int, int] = {}
    # By slot, the replica that read it before, and keeps its reader paused during the move.
    paused: dict[int, int] = {}
    shipments: tuple[Shipment, ...] = ()


class _Plan(Struct, frozen=True):
    quorum: Quorum


class Wait(_Plan, frozen=True):
    """Do nothing, because a replica that is needed is absent. Those that are leaving go now."""

    # Says to the user who is waited for.
    reason: str
    # Why the state is unsaved, if the last holders are leaving and have given up saving it.
    save_error: str = ""


class Refuse(_Plan, frozen=True):
    """Exit, because this replica's config is not the job's. The others never get this plan."""


class Compare(_Plan, frozen=True):
    """Every holder adds its checksum to its next report, because the next plan depends on them."""


class Discard(_Plan, frozen=True):
    """The corrupt members drop their state. They are healed later, or else go back to the disk."""

    divergence: Divergence
    # With no majority, one replica of each side. It saves its state first.
    keepers: tuple[int, ...] = ()


class Probe(_Plan, frozen=True):
    """Pairs of members try their link, because a transfer has failed although nobody is lost."""

    pairs: tuple[tuple[int, int], ...]


class Expel(_Plan, frozen=True):
    """Some members exit, so that the transfers among the rest work again."""

    replicas: tuple[int, ...]
    # Whether the probes show that the fault is theirs, and not that of the other end.
    is_certain: bool


class Conviction(Struct, frozen=True):
    """Names a replica whose result in an audit was wrong."""

    replica: int
    # The units that were audited.
    units: tuple[int, ...]
    # The only rank whose loss differed, if there is one.
    rank: int | None
    # The step after which it may have spoiled the job's state, or None if it has spoiled nothing.
    unaudited_since: int | None
    # Whether the error is so gross that it cannot have gone unnoticed in an earlier step.
    is_new: bool = False


class Convict(_Plan, frozen=True):
    """The faulty members exit. With a rollback, all drop their state and the later checkpoints."""

    # It is empty if the plan only repeats a rollback, for a member that has missed it.
    convictions: tuple[Conviction, ...]
    # It is None if no step is spoiled, or if there is no checkpoint to go back to.
    rollback: Rollback | None
    # Why it goes back although nobody is known to be faulty.
    reason: str = ""


class Search(_Plan, frozen=True):
    """Members look for snapshots, because the replica that trained last is gone."""


class Restore(_Plan, frozen=True):
    """One member starts the history, because none holds a state as new as one that is stored.

    The others are then healed from it, so that all start from the same weights.
    """

    # The member that does it.
    replica: int
    # The checkpoint that it loads. With None it keeps its newly initialised weights.
    checkpoint_step: int | None
    # If it is set, it loads this snapshot, which is newer than that checkpoint.
    snapshot: StateVersion | None = None


class Heal(_Plan, frozen=True):
    """Training pauses while holders copy their state to joiners."""

    # There may be more joiners than are served here. They follow in the next rounds.
    donors: Donors
    # Set if training has finished and no holder can save, so a joiner's host is to try.
    ending: Ending | None = None


class Train(_Plan, frozen=True):
    """The base of the plans that work on a step."""

    # By replica, the finished gradients that count. A replica drops any others that it has.
    contributions: dict[int, tuple[Contribution, ...]]
    # The work units to compute before the next round.
    units: Deal
    # Where their batches come from.
    supply: Supply


class Compute(Train, frozen=True):
    """Compute the work units that the step still lacks."""

    # The units to leave out of every pass, because they are bad batches.
    skipped: tuple[int, ...] = ()


class Audit(Train, frozen=True):
    """All units are finished. Some replicas compute one again, to compare the results."""

    # By replica, the units for which it is to report an `AuditResult`.
    checks: Deal


class Save(Train, frozen=True):
    """One holder starts a checkpoint that is due, and all compute the units that are lacking."""

    # The holder that writes it.
    checkpointer: int
    # As in `Compute`.
    skipped: tuple[int, ...] = ()


class AuditOutcome(Struct, frozen=True):
    """What the audits of a step have shown."""

    # The replicas that have passed one, which vouches for all their work.
    passed: tuple[int, ...] = ()
    # Those with a spike that no other replica was there to check.
    unchecked: tuple[int, ...] = ()
    # As in `Ledger`.
    noise: float | None = None


class Commit(Train, frozen=True):
    """Add up the contributions and apply the step. `units` are those of the step after it."""

    # The state that results.
    outcome: StateVersion
    # The heals that run in the background of the next step. They send the outcome.
    donors: Donors
    # The slots that make up the step, in order.
    slots: tuple[int, ...]
    # Whether the next step's exchange begins during its backward pass.
    overlaps: bool = False
    audit: AuditOutcome = AuditOutcome()

    @property
    def skipped(self) -> tuple[int, ...]:
        """Returns the units that the step leaves out."""
        return tuple(unit for each in self.in_unit_order for unit in each.skipped)

    @property
    def in_unit_order(self) -> list[Contribution]:
        """Returns every contribution to the step."""
        every = [each for own in self.contributions.values() for each in own]
        return sorted(every, key=lambda contribution: contribution.units)

    @property
    def is_summed(self) -> bool:
        """Returns whether the contributions were added up during the backward pass."""
        return any(each.sum_of for own in self.contributions.values() for each in own)

    @property
    def previous_step(self) -> int:
        """Returns the step of the state that the commit starts from."""
        assert self.quorum.state_version
        return self.quorum.state_version.step


class FinalSave(_Plan, frozen=True):
    """One holder writes a checkpoint and all wait for it, because the last holders will exit."""

    # The holder that writes it.
    checkpointer: int
    # Why they will exit.
    ending: Ending


class Hold(_Plan, frozen=True):
    """Keep the state in memory, because its final save has failed and will be tried again."""

    # The ending that waits for the save.
    ending: Ending
    # Why the save failed.
    save_error: str


class End(_Plan, frozen=True):
    """Exit. With `Ending.CRASH` only the members that are crashing do, and the others go on."""

    ending: Ending
    # Says to the user why the job has failed. It is empty for the other endings.
    reason: str = ""
    # Why the state is unsaved, if its final save was given up.
    save_error: str = ""
    # If set, the state and the checkpoints after this step may be spoiled, and are given up.
    spoiled_after: int | None = None


# The plans that a round in the group may give. All others need the lighthouse.
InTheGroup = Compute | Audit | Compare | Commit
# What the replicas do before the next round.
Plan = (
    Wait
    | Refuse
    | Compare
    | Discard
    | Probe
    | Expel
    | Convict
    | Search
    | Restore
    | Heal
    | Compute
    | Audit
    | Save
    | Commit
    | FinalSave
    | Hold
    | End
)

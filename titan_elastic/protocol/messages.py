"""What replicas bring to a round, and what they get back.

Training is a series of rounds. In each, every replica sends a `Report` and gets back a `Round` with
the reports of all. From that, `decide` derives the same plan on every replica. They meet at the
lighthouse, or among themselves while nothing changes.

Every replica gets every report, so a report must not grow with the number of replicas.
"""

from enum import IntEnum, StrEnum
from typing import NamedTuple

from msgspec import Struct

from titan_elastic.protocol.batches import BatchSchedule

# The most replicas with which a round has been measured on a real lighthouse.
MAX_REPLICAS = 1024


class Ending(StrEnum):
    """Why replicas are about to exit. If no holder would stay, a final save comes first."""

    # The last step is committed, or the data has run out.
    FINISH = "finish"
    # The replicas were asked to leave, by a signal or by the controller.
    STOP = "stop"
    # Training cannot go on, and a restart would not help.
    FAIL = "fail"
    # Some replicas have met an exception. They will be restarted.
    CRASH = "crash"


class SharedSettings(Struct, frozen=True):
    """The settings that the protocol's decisions depend on. All replicas have the same."""

    # The number of slots in the global batch.
    group_size: int
    # The optimizer step with which the job finishes.
    steps: int
    # With fewer holders than this, the replicas wait instead of training.
    min_replicas: int = 1
    # Whether a step leaves out the slots of absent replicas, instead of having others compute them.
    shrink: bool = False
    # Optimizer steps in one commit. It is more than one only in semi-synchronous training.
    steps_per_commit: int = 1
    # Whether a replica computes no slot but its own, because its weights differ from the others'.
    own_slot_only: bool = False
    # Steps between two of the checkpoints that the user has asked for, or zero if there are none.
    checkpoint_interval: int = 0
    # After this long without a checkpoint, a safety checkpoint is due. Zero means never.
    max_unsaved_seconds: float = 0.0
    # Whether step 1 gets a checkpoint too.
    checkpoint_first_step: bool = False
    # The device's FP8 type, or empty if the job uses none. Two types would round differently.
    float8: str = ""
    batches: BatchSchedule = BatchSchedule()
    # The work units in a slot of the largest step: one for each microbatch, or one in all if a slot
    # cannot be split. A smaller step leaves the last numbers of each slot unused.
    units_per_slot: int = 1
    # Whether gradients are added in one fixed order, so that no result depends on the deal.
    fixed_order: bool = False
    # Whether a spike is audited before it counts. Then the job may have regular audits too.
    has_audits: bool = False
    # Steps between two regular audits, or zero if the job has none.
    audit_interval: int = 0
    # By what part of its norm a gradient may differ from another's in an audit. With zero, both
    # must have the same bits.
    audit_tolerance: float = 0.0
    # How many work units the whole job may leave out because they are not finite.
    max_skipped_batches: int = 0

    @property
    def saves(self) -> bool:
        """Whether the job writes checkpoints at all."""
        return bool(self.checkpoint_interval or self.max_unsaved_seconds)

    @property
    def units(self) -> int:
        """The number of work units in the largest step."""
        return self.group_size * self.units_per_slot

    def slot_of(self, unit: int) -> int:
        return unit // self.units_per_slot

    def first_unit(self, slot: int) -> int:
        return slot * self.units_per_slot

    def units_in_a_slot(self, step: int) -> int:
        most = self.units_per_slot
        return min(most, self.batches.size(step)) if self.batches.ramp else most

    def units_of(self, slot: int, step: int) -> range:
        return range(first := self.first_unit(slot), first + self.units_in_a_slot(step))


class Roster(Struct, frozen=True, order=True, array_like=True):
    """The size of the job. Replicas pass it on, and of two rosters the greater one counts."""

    # How often the controller has changed the roster in this launch.
    revision: int
    # How many replicas the user wants. Spare hosts that work come on top of them.
    wanted: int
    # Every replica of this launch so far has a number below this. It never shrinks, because a
    # replica that was told to leave may still hold the latest state.
    numbers: int

    def home_of(self, slot: int) -> int:
        """Returns the replica that reads and computes the slot while all are there and as fast."""
        return slot % self.wanted


class StateVersion(Struct, frozen=True, array_like=True):
    """Identifies one training state: weights, optimizer, schedule and data cursors."""

    # The term in which the state was committed or loaded. Of two states, the later term's wins.
    term: int
    # How many optimizer steps have gone into it.
    step: int
    # A running digest of all its commits. Equal lineage means equal state (promise 1).
    lineage: str


class Members(Struct, frozen=True, array_like=True):
    """A set of incarnations, in a form whose size does not depend on how many they are."""

    # Their replicas' numbers, as the start and the stop of each run of consecutive ones.
    ranges: tuple[tuple[int, int], ...] = ()
    # A digest of their incarnation ids, in the order of their numbers.
    digest: str = ""


class TermRecord(Struct, frozen=True, order=True, array_like=True):
    """The newest term of a job on a cluster, as its run folder has it.

    A term begins only once it has replaced the record before it. Of two sides of a partition that
    each have a lighthouse, only one can do that.
    """

    term: int = 0
    # The epoch of the lighthouse at which the term began.
    epoch: int = 0
    # The name of the term's process group.
    group_name: str = ""


class ReaderState(IntEnum):
    """What a replica's reader of one data stream is doing. The slowest rank's state counts."""

    NONE = 0
    # It waits in place, in case the replica that is taking the stream over needs too long.
    PAUSED = 1
    # It has yet to reach its first batch.
    SEEKING = 2
    READING = 3


class StreamStatus(Struct, frozen=True, array_like=True):
    """What one replica has of one slot's data stream."""

    slot: int
    # For how many steps it has the batches and can ship them, from the committed cursor on.
    steps: int = 0
    reader: ReaderState = ReaderState.NONE
    # Whether now is a good time for the slot's home to take the reading over.
    may_move: bool = False
    # Whether the stream is known to run out after the next step.
    is_last: bool = False


class PassSize(NamedTuple):
    """The figures of a pass by which a later one is found to be a spike."""

    # The largest mean loss of one of its units.
    loss: float = 0.0
    # The gradient's norm, divided by the number of units and by the root of that.
    norm_by_units: float = 0.0
    norm_by_root: float = 0.0


class Spike(NamedTuple):
    """The figures of a committed step that is far from the usual."""

    # As in `PassSize`.
    loss: float
    usual_loss: float
    # Of the whole gradient.
    norm: float | None
    usual_norm: float | None


class Contribution(Struct, frozen=True, array_like=True):
    """Describes a gradient that a replica has computed for the next step and not yet exchanged."""

    # The work units that it covers. Their gradients are already added, so all count or none.
    units: tuple[int, ...]
    # The tokens in their batches.
    tokens: int = 0
    # Those of the tokens that count in the loss.
    valid_tokens: float = 0
    # The loss, summed over the valid tokens.
    loss_sum: float = 0
    # The largest mean loss that one rank had in one pass.
    max_loss: float = 0
    # The size of the largest cursor, so that every replica sets aside the same room for it.
    cursor_bytes: int = 0
    # If not zero, the gradient is already the sum over that many replicas, all of which have it.
    sum_of: int = 0
    # Those of `units` that were left out, as bad batches.
    skipped: tuple[int, ...] = ()
    # That of the largest of its passes.
    size: PassSize = PassSize()
    # The digest of that sum on all ranks. An aborted kernel can leave garbage and no error.
    sum_digest: int = 0


class AuditResult(Struct, frozen=True, array_like=True):
    """What a replica has got for some units of the next step. Sound replicas get the same."""

    # The units, which are computed in one pass.
    units: tuple[int, ...]
    # A digest of their gradient on all ranks, and a few random projections of it.
    digest: int
    sketch: tuple[float, ...]
    # The loss on each rank.
    losses: tuple[float, ...]
    # As `Ledger.spike_height` gives it.
    height: float | None = None
    # Whether it describes the gradient that is to count, and not a repeat of it.
    is_pass: bool = False
    # Whether the replica has computed no gradient since, so that this vouches for all its work.
    is_latest: bool = True

    @property
    def is_spike(self) -> bool:
        return self.height is None or self.height > 1


class Divergence(Struct, frozen=True, order=True, array_like=True):
    """The finding that replicas' states differ, although they should be the same."""

    # How many there have been in this launch, this one included.
    number: int
    # How many of them have followed each other with no progress in between.
    in_a_row: int
    # The furthest step among those, and the lineage of the last.
    step: int
    lineage: str
    # Whether the last had no majority, so that nobody may train on from that lineage.
    is_dispute: bool
    # The names of the tensors that differ, as text for the user, once they are known.
    tensors: str = ""


class Rollback(Struct, frozen=True, order=True, array_like=True):
    """The finding that faulty replicas may have spoiled the job's latest states."""

    # The last term whose states are affected.
    term: int
    # The last step that is free of their unaudited work.
    step: int
    # The faulty replicas.
    replicas: tuple[int, ...] = ()
    # The last step up to which all work is audited, which an older checkpoint does not know.
    trusted_step: int = 0

    def spoils(self, version: StateVersion | None) -> bool:
        return version is not None and version.term <= self.term and version.step > self.step


class SnapshotSearch(Struct, frozen=True, array_like=True):
    """What a replica has found in the memory of the job's hosts."""

    # The term in which it has looked, or zero.
    term: int = 0
    # The newest snapshot of which every rank's shard is somewhere.
    newest: StateVersion | None = None
    # Whether its first rank has its shard on its own host.
    is_near: bool = False


class DeathNotice(Struct, frozen=True):
    """The controller's statement that a replica is dead, so it cannot hold a later state."""

    # The dead replica's number.
    replica: int
    # The newest term in which the controller has seen a commit, or zero.
    committed_term: int
    # The controller's roster when it posted the notice.
    roster: Roster
    # That controller's epoch. It knows nothing of the replicas of a later one.
    epoch: int = 0


class Report(Struct, frozen=True, omit_defaults=True):
    """What one replica tells the others in a round."""

    # Its number, from zero. A replacement takes over the number.
    replica: int
    # Tells this start of the replica from its earlier and later ones.
    incarnation_id: str
    # How many reports this incarnation has made, this one included.
    round_number: int
    # HOST:PORT of its rendezvous store. A quorum's process group meets at its first member's.
    store_address: str = ""
    # A digest of all that replicas must have in common: model, batch, data, optimizer and versions.
    config_digest: str = ""
    # The greatest roster that it has heard of.
    roster: Roster = Roster(revision=0, wanted=1, numbers=1)

    # The newest term that it has been in, or zero.
    term: int = 0
    # The incarnations that may have trained on from that term, as far as it knows.
    term_members: Members = Members()
    # The newest term known to have committed a step. It is zero until training has begun.
    committed_term: int = 0
    # The process group that it is in. None asks for a new one, as after a failed transfer.
    group_name: str | None = None

    # The epoch of the lighthouse that it reports to. It is zero unless the job is on a cluster,
    # and then the next two fields mean nothing.
    epoch: int = 0
    # The newest record that it has seen.
    term_record: TermRecord = TermRecord()
    # Whether it has been a holder in every term since its last commit, up to `term`.
    was_in_every_term: bool = False

    # The state that it holds intact. It is None before its first heal or restore.
    state_version: StateVersion | None = None
    # The checksum of that state's weights and buffers, taken after its last pass.
    weights_checksum: int | None = None
    # Whether they are known to have changed since the optimizer step.
    weights_have_changed: bool = False
    # The checksum of the whole state, or None in a round where none is due.
    checksum: int | None = None
    # The newest divergence that it has heard of.
    divergence: Divergence | None = None
    # The gradients that it has ready for the step after that state, oldest first.
    contributions: tuple[Contribution, ...] = ()
    # The units of that step whose loss or gradient was not finite here, once for each try.
    non_finite_units: tuple[int, ...] = ()
    # Whether it can train no further: a data stream has run out, or the user's code said to finish.
    is_finished: bool = False
    # Why that step cannot be trained as the user's code asks, or empty.
    cannot_train: str = ""
    # The units of that step that were not finite here even alone, once for each try. Only a job
    # that may skip batches looks for them, and they are then not in `non_finite_units`.
    bad_units: tuple[int, ...] = ()
    # For a loss with several divisors: the slots of that step whose counts it knows, with those.
    token_counts: tuple[tuple[int, tuple[int, ...]], ...] = ()
    # How many units the commits of its state have left out.
    skipped_batches: int = 0

    # What it has computed for the audits of the step after that state.
    audit_results: tuple[AuditResult, ...] = ()
    # Whether this incarnation has passed an audit.
    has_passed_audit: bool = False
    # As in its `Ledger`.
    suspects: tuple[int, ...] = ()
    noise: float | None = None
    # The step before the first one with work of this replica that no audit vouches for, if any.
    unaudited_since: int | None = None
    # The earliest such step of any replica, present or not.
    trusted_step: int | None = None
    # The step of the oldest checkpoint on disk, if any. It is sent only with `audit_results`.
    oldest_checkpoint: int | None = None
    # The newest rollback that it has heard of.
    rollback: Rollback | None = None

    # How many transfers have failed here since one last worked.
    failed_transfers: int = 0
    # A digest of the members whose links it wants probed, or empty.
    members_to_probe: str = ""
    # The peers with which it has probed its link since, each with whether that worked.
    probes: tuple[tuple[int, bool], ...] = ()
    # How many hosts it has failed to reach since it last reached one.
    unreachable_hosts: int = 0

    # The data streams that it reads, or of which it holds batches.
    streams: tuple[StreamStatus, ...] = ()
    # For each slot, how many commits have trained on its stream. Only one holder sends this, and
    # only under `shrink`.
    positions: tuple[int, ...] = ()
    # How long a work unit has lately taken it, or zero if it does not know yet.
    unit_seconds: float = 0.0
    # How many times as long as its peers it takes. It stays at 1 until the difference is clear.
    slowness: float = 1.0

    # Whether it was asked to leave. It goes after the next commit.
    is_leaving: bool = False
    # Whether it has met an exception. Its state is sound, but it cannot compute and will exit.
    is_crashing: bool = False
    # Whether it would rather heal a joiner while it computes the next step than pause for that.
    prefers_background_heal: bool = False
    # For how many seconds it could wait for a peer in an exchange that begins during the backward
    # pass. It is zero if it wants no such exchange.
    overlap_patience: float = 0.0
    # Whether a pass from the middle of a slot must first run the earlier units, for their draws.
    replays_units: bool = False

    # The step of the checkpoint that it would load. None if there is none, or it did not look.
    loadable_step: int | None = None
    # It is None if there can be no snapshot, or none newer than its own state.
    search: SnapshotSearch | None = None
    # The step of the last checkpoint of its history that it knows to be published, or zero.
    saved_step: int = 0
    # A checkpoint of this step or a later one is wanted now, by the operator or for safety.
    requested_save: int = 0
    # For how long the steps after `saved_step` have been held in memory alone, as far as it knows.
    unsaved_seconds: float = 0.0
    # The step that it is writing in the background, or zero.
    saving_step: int = 0
    # How often it has failed to save since a checkpoint was last published.
    failed_saves: int = 0
    # The cause of the last of those failures, or empty.
    save_error: str = ""
    # Whether its last failure is so recent that nobody should try to save yet.
    is_backing_off: bool = False
    # The ending whose final save it has published or, if there is a `save_error`, has given up.
    final_save_done: Ending | None = None

    @property
    def host(self) -> str:
        return self.store_address.rpartition(":")[0]


class Round(Struct, frozen=True):
    """What comes of a meeting. Every replica that is in it gets the same."""

    # Goes up by one whenever the members change. It starts again if the lighthouse restarts.
    # It is None for a round in the group, of which no lighthouse knows.
    quorum_id: int | None
    # The reports of the replicas that are present, in the order of their numbers.
    reports: tuple[Report, ...]
    # A notice for each absent replica that is known to be dead.
    death_notices: tuple[DeathNotice, ...] = ()

    @property
    def roster(self) -> Roster:
        """The greatest roster that anybody in the round has heard of."""
        of_the_dead = [notice.roster for notice in self.death_notices]
        return max([report.roster for report in self.reports] + of_the_dead)

    @property
    def epoch(self) -> int:
        """The epoch of the lighthouse that has held the round."""
        return self.reports[0].epoch

    @property
    def term_record(self) -> TermRecord:
        """The newest record that anybody in the round has seen."""
        return max(report.term_record for report in self.reports)

    @property
    def committed_term(self) -> int:
        """The newest term in which anybody in the round, or the controller, has seen a commit."""
        of_the_dead = [notice.committed_term for notice in self.death_notices]
        return max([report.committed_term for report in self.reports] + of_the_dead)

    @property
    def divergence(self) -> Divergence | None:
        """The newest divergence that anybody in the round has heard of."""
        return max(filter(None, (report.divergence for report in self.reports)), default=None)

    @property
    def rollback(self) -> Rollback | None:
        """The newest rollback that anybody in the round has heard of."""
        return max(filter(None, (report.rollback for report in self.reports)), default=None)

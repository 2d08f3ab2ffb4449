"""What one replica remembers from round to round."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from titan_elastic.protocol import history, links
from titan_elastic.protocol.deal import Pace
from titan_elastic.protocol.decide import decide
from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.ledger import Ledger, largest_size
from titan_elastic.protocol.messages import (
    AuditResult,
    Contribution,
    Divergence,
    Ending,
    Report,
    Rollback,
    Roster,
    Round,
    SharedSettings,
    SnapshotSearch,
    StateVersion,
    StreamStatus,
    TermRecord,
)
from titan_elastic.protocol.plans import (
    Commit,
    Compare,
    Convict,
    Discard,
    InTheGroup,
    Plan,
    Probe,
    Quorum,
    Refuse,
    Train,
    Wait,
)

# Tries to replace the run folder's first record with the second. It returns the record that is
# there afterwards.
ReplaceRecord = Callable[[TermRecord, TermRecord], TermRecord]
# After this many rounds in the group, one is at the lighthouse. That bounds the work of a group
# that has been given up and cannot hear of it, and the wait of a joiner that nobody announces.
MOST_ROUNDS_IN_THE_GROUP = 100


@dataclass
class Member:
    """One replica's side of the protocol. A field that `Report` has too is described there.

    Each round is a call of `report` and then one of `observe`. The other methods record what came
    of the plan. Every rank keeps a `Member`, and rank 0's is the one that reports.

    Anybody may read the fields, but only these methods change them. They assert what must always
    hold, in real jobs too: a crash costs a restart, and a wrong state would cost the run.
    """

    settings: SharedSettings
    replica: int
    incarnation_id: str
    roster: Roster
    committed_term: int = 0
    config_digest: str = ""
    round_number: int = 0
    term: int = 0
    # By replica, the incarnation ids that `Report.term_members` stands for.
    term_members: dict[int, str] = field(default_factory=dict)
    group_name: str | None = None
    term_record: TermRecord = field(default_factory=TermRecord)
    was_in_every_term: bool = False
    # The replicas of its last commit.
    committed_with: frozenset[int] = frozenset()
    state_version: StateVersion | None = None
    contributions: tuple[Contribution, ...] = ()
    non_finite_units: tuple[int, ...] = ()
    bad_units: tuple[int, ...] = ()
    token_counts: dict[int, tuple[int, ...]] = field(default_factory=dict)
    audit_results: tuple[AuditResult, ...] = ()
    has_passed_audit: bool = False
    divergence: Divergence | None = None
    rollback: Rollback | None = None
    # Whether it has yet to hold a state that follows that rollback.
    is_going_back: bool = False
    # It is part of the training state, so a heal or a load replaces what it holds.
    ledger: Ledger = field(default_factory=Ledger)
    is_finished: bool = False
    cannot_train: str = ""
    saved_step: int = 0
    failed_saves: int = 0
    save_error: str = ""
    final_save_done: Ending | None = None
    # Whether a plan has asked for the checksum of the state that it holds.
    is_checksum_requested: bool = False
    pace: Pace = field(default_factory=Pace)
    # Whether it was the first holder in its last round, and so reports the streams' positions.
    is_first_holder: bool = False
    # True from a commit on, for as long as this replica has been in every quorum since.
    saw_every_quorum: bool = False
    # The id of the last quorum that it was in.
    quorum_id: int = 0
    # How many rounds it has had in the group since that quorum.
    rounds_in_group: int = 0
    # The members of its last round, if their next one is to be in the group.
    group_to_meet: Quorum | None = None
    failed_transfers: int = 0
    # A digest of the members among which the last of those has failed.
    failed_transfer_members: str = ""
    members_to_probe: str = ""
    probes: dict[int, bool] = field(default_factory=dict)
    unreachable_hosts: set[str] = field(default_factory=set)
    # In how many steps in a row a unit was not finite here, and finite on another replica.
    steps_not_finite: int = 0
    # How many passes it has run.
    passes: int = 0

    @property
    def step(self) -> int:
        """Returns the step of the state that this replica holds, or zero if it holds none."""
        return self.state_version.step if self.state_version else 0

    def report(
        self,
        *,
        store_address: str = "",
        epoch: int = 0,
        weights_checksum: int | None = None,
        weights_have_changed: bool = False,
        checksum: int | None = None,
        is_leaving: bool = False,
        is_crashing: bool = False,
        prefers_background_heal: bool = False,
        overlap_patience: float = 0.0,
        replays_units: bool = False,
        streams: tuple[StreamStatus, ...] = (),
        positions: Sequence[int] = (),
        loadable_step: int | None = None,
        search: SnapshotSearch | None = None,
        oldest_checkpoint: int | None = None,
        requested_save: int = 0,
        unsaved_seconds: float = 0.0,
        saving_step: int = 0,
        is_backing_off: bool = False,
    ) -> Report:
        """Returns the report for the next round. The arguments are what only the caller knows."""
        self.round_number += 1
        if unsaved_seconds >= self.settings.max_unsaved_seconds > 0:
            requested_save = max(requested_save, self.saved_step + 1)
        return Report(
            replica=self.replica,
            incarnation_id=self.incarnation_id,
            round_number=self.round_number,
            roster=self.roster,
            store_address=store_address,
            config_digest=self.config_digest,
            term=self.term,
            term_members=history.describe_members(self.term_members),
            committed_term=self.committed_term,
            group_name=self.group_name,
            epoch=epoch,
            term_record=self.term_record,
            was_in_every_term=self.was_in_every_term and epoch > 0,
            state_version=self.state_version,
            weights_checksum=weights_checksum,
            weights_have_changed=weights_have_changed,
            checksum=checksum,
            divergence=self.divergence,
            contributions=self.contributions,
            non_finite_units=self.non_finite_units,
            is_finished=self.is_finished,
            cannot_train=self.cannot_train,
            bad_units=self.bad_units,
            token_counts=tuple(self.token_counts.items()),
            skipped_batches=self.ledger.skipped_batches,
            audit_results=self.audit_results,
            has_passed_audit=self.has_passed_audit,
            suspects=tuple(sorted(self.ledger.suspects)),
            noise=self.ledger.noise,
            unaudited_since=self.ledger.unaudited.get(self.replica),
            trusted_step=self.ledger.trusted_step,
            oldest_checkpoint=oldest_checkpoint,
            rollback=self.rollback,
            requested_save=requested_save if requested_save > self.saved_step else 0,
            failed_transfers=self.failed_transfers,
            members_to_probe=self.members_to_probe,
            probes=tuple(self.probes.items()),
            unreachable_hosts=len(self.unreachable_hosts),
            streams=streams,
            positions=tuple(positions) if self.settings.shrink and self.is_first_holder else (),
            unit_seconds=self.pace.unit_seconds,
            slowness=self.pace.slowness,
            is_leaving=is_leaving,
            is_crashing=is_crashing,
            prefers_background_heal=prefers_background_heal,
            overlap_patience=overlap_patience,
            replays_units=replays_units,
            loadable_step=loadable_step,
            search=search,
            saved_step=self.saved_step,
            unsaved_seconds=unsaved_seconds,
            saving_step=saving_step,
            failed_saves=self.failed_saves,
            save_error=self.save_error,
            is_backing_off=is_backing_off,
            final_save_done=self.final_save_done,
        )

    def observe(
        self, round_: Round, is_same_lighthouse: bool, replace_record: ReplaceRecord
    ) -> Plan | None:
        """Returns the plan for a round that holds this replica's latest report.

        It returns None if the plan has a new term that could not be recorded, or is one that only
        the lighthouse may give. The replica must then report again, at the lighthouse.

        A replica that has seen every quorum since its last commit knows that the absent have not
        trained without it. It drops them from its `term_members`, and the next round may train.

        For example, A and B commit in quorum 7. B is cut off, and A finds itself alone in quorum 8.
        A has seen every quorum, so it drops B and trains on. If B reaches the lighthouse later, its
        quorum is 9 or more. B sees that it missed 8, so it waits for A and is healed from A.
        """
        self.group_to_meet = None
        members = history.admitted(round_.reports)
        if all(member.incarnation_id != self.incarnation_id for member in members):
            if history.is_settled(round_, members):
                return Refuse(Quorum(members))
            reason = "the replicas' settings differ, and those yet to come will decide"
            return Wait(Quorum(round_.reports), reason)

        round_ = replace(round_, reports=members)
        self.adopt_roster(round_.roster)
        plan = decide(self.settings, round_)
        if isinstance(plan, Commit):
            counted = sorted(unit for each in plan.in_unit_order for unit in each.units)
            step = plan.previous_step + 1
            due = [unit for slot in plan.slots for unit in self.settings.units_of(slot, step)]
            assert counted == due, "a unit does not count exactly once"
        quorum = plan.quorum
        if round_.quorum_id is None:
            # It has needed every member of the term, so no other side can do the same.
            if not (isinstance(plan, InTheGroup) and quorum.term == self.term):
                return None
            self.rounds_in_group += 1
        else:
            if not is_same_lighthouse or round_.quorum_id - self.quorum_id not in (0, 1):
                self.saw_every_quorum = False
            self.quorum_id, self.rounds_in_group = round_.quorum_id, 0
        self.is_first_holder = quorum.holders[:1] == (self.replica,)
        self.term_record = round_.term_record
        if round_.epoch and quorum.term > self.term_record.term:
            wanted = TermRecord(quorum.term, round_.epoch, quorum.group_name or "")
            self.term_record = replace_record(self.term_record, wanted)
            if self.term_record != wanted:
                self.group_name = None  # Others may have entered it, so the old term is over.
                return None
        self.is_checksum_requested |= isinstance(plan, Compare)
        self.divergence = plan.divergence if isinstance(plan, Discard) else round_.divergence
        probed = links.members_digest(quorum) if isinstance(plan, Probe) else ""
        if probed != self.members_to_probe:
            self.members_to_probe, self.probes = probed, {}
        if quorum.term:
            self._enter_term(plan)
        elif self.saw_every_quorum and self._holds(quorum):
            self._drop_absent_members(round_)
        else:
            self.saw_every_quorum = False
        self._give_up_what_is_spoiled(round_, plan)
        if self.rounds_in_group < MOST_ROUNDS_IN_THE_GROUP and history.is_steady(round_, plan):
            self.group_to_meet = quorum
        return plan

    def forget_group_round(self) -> None:
        """Has the next round be at the lighthouse."""
        self.group_to_meet = None

    def _holds(self, quorum: Quorum) -> bool:
        return history.is_same_state(self.state_version, quorum.state_version)

    def _give_up_what_is_spoiled(self, round_: Round, plan: Plan) -> None:
        """Takes on the newest rollback, and drops this replica's state if that spoils it."""
        if isinstance(plan, Convict):
            for conviction in plan.convictions:
                self.ledger.unaudited.pop(conviction.replica, None)
                self.ledger.suspects.add(conviction.replica)
        rollback = (plan.rollback if isinstance(plan, Convict) else None) or round_.rollback
        if rollback and rollback != self.rollback:
            self.rollback, self.is_going_back = rollback, True
        # The checkpoints are those of the new history once that has begun.
        if rollback and round_.committed_term > rollback.term:
            self.is_going_back = False
        if rollback and rollback.spoils(self.state_version):
            self.adopt(None)
            # What follows must be of a later term, or it would count as spoiled too.
            self.group_name, self.saw_every_quorum, self.saved_step = None, False, 0

    def _drop_absent_members(self, round_: Round) -> None:
        """Stops waiting for the absent, unless this is the smaller side of a cluster.

        That side may be cut off together with the lighthouse, so it leaves the next term to the
        larger one. It goes on once the controller has given the absent up.
        """
        present = {report.replica: report.incarnation_id for report in round_.reports}
        living = self.committed_with.difference(notice.replica for notice in round_.death_notices)
        if not round_.epoch or 2 * len(living.intersection(present)) >= len(living):
            self.term_members = dict(self.term_members.items() & present.items())

    def _enter_term(self, plan: Plan) -> None:
        """Takes on the quorum's term, and drops the state or the gradients that do not count."""
        quorum = plan.quorum
        assert quorum.term >= self.term, "the term goes back"
        assert self.replica not in quorum.holders or self._holds(quorum), "a holder lacks the state"
        self.was_in_every_term &= quorum.term <= self.term + 1 and self.replica in quorum.holders
        self.term, self.group_name = quorum.term, quorum.group_name
        self.term_members = {member.replica: member.incarnation_id for member in quorum.members}
        # A joiner notes it too: if its heal fails, its tensors must not pass for initial weights.
        self._record_training_has_begun(quorum.state_version)
        self.record_saved(quorum.saved_step)
        self.saved_step = quorum.saved_step  # Its own may be of a history that was given up.
        if self.replica not in quorum.holders:
            self.saw_every_quorum = False
            self.adopt(None if self.replica in quorum.corrupt else self.state_version)
        elif isinstance(plan, Train):
            self.contributions = plan.contributions.get(self.replica, ())

    def take_place_of(self, replica: int, committed_term: int) -> None:
        """Call before the first report. A spare learns only then which replica it is."""
        assert not self.round_number, "a member changes its number"
        self.replica, self.committed_term = replica, max(self.committed_term, committed_term)

    def adopt_roster(self, roster: Roster) -> None:
        self.roster = max(self.roster, roster)

    def adopt_config(self, config_digest: str) -> None:
        """Call if this replica's config differs from the job's only in what does not matter."""
        self.config_digest = config_digest

    # The state.

    def adopt(self, state_version: StateVersion | None) -> None:
        """Records which state the tensors hold, and forgets all work on the step after the old one.

        Pass None while the tensors are half overwritten.
        """
        assert not state_version or state_version.term <= self.term, "the state is of a later term"
        self.state_version = state_version
        self.contributions, self.audit_results = (), ()
        self.non_finite_units, self.bad_units, self.token_counts = (), (), {}
        if self.rollback and state_version and state_version.term > self.rollback.term:
            self.is_going_back = False
        self.is_finished, self.final_save_done = False, None
        self.cannot_train = ""
        self.is_checksum_requested = False
        self._record_training_has_begun(state_version)

    def _record_training_has_begun(self, state_version: StateVersion | None) -> None:
        if state_version and state_version.step:
            self.committed_term = max(self.committed_term, state_version.term)

    def start_history(self, quorum: Quorum, step: int, saved_step: int) -> None:
        """Records that the tensors hold new weights, or those of a checkpoint or a snapshot."""
        # One group may restore twice, as when a later checkpoint appears, so the round counts too.
        lineage = digest(quorum.group_name, [member.round_number for member in quorum.members])
        rollback = self.rollback if self.is_going_back else None
        faulty = rollback.replicas if rollback else ()
        if rollback and step <= rollback.trusted_step:
            self.ledger.unaudited.clear()
        self.ledger.unaudited = {
            replica: since
            for replica, since in self.ledger.unaudited.items()
            if since < step and replica not in faulty
        }
        self.ledger.suspects.update(faulty)
        self.adopt(StateVersion(quorum.term, step, lineage))
        self.saved_step = saved_step

    def commit(self, plan: Commit, norm: float | None = None) -> None:
        """Call once the exchange has succeeded. `norm` is that of the whole gradient, if known.

        After a round at the lighthouse, that shows that all members saw this plan. One in the group
        shows nothing of who else has met there.
        """
        assert self._holds(plan.quorum), "the step starts from another state"
        steps = plan.outcome.step - self.step
        assert 0 < steps <= self.settings.steps_per_commit, "the step does not follow"
        assert plan.outcome.term == self.term, "the step is of another term"
        failed = {*self.non_finite_units, *self.bad_units}.difference(plan.skipped)
        if failed.difference(unit for each in self.contributions for unit in each.units):
            self.steps_not_finite += 1
        elif self.contributions:
            self.steps_not_finite = 0
        self.adopt(plan.outcome)
        self.ledger.add(plan, norm, self.settings, self.roster)
        self.has_passed_audit |= self.replica in plan.audit.passed
        if not self.rounds_in_group:
            self.saw_every_quorum = self.was_in_every_term = True
        self.committed_with = frozenset(plan.quorum.holders)
        unit_seconds = [holder.unit_seconds for holder in plan.quorum.holder_reports]
        units = self.settings.group_size * self.settings.units_in_a_slot(self.step + 1)
        self.pace.end_step(unit_seconds, units)

    def finish(self) -> None:
        """Makes the last commit the job's last, as when the data has run out."""
        self.is_finished = True

    def refuse_step(self, reason: str) -> None:
        """Has the job save and fail, because the next step would not be what the user asks for."""
        self.cannot_train = f"step {self.step + 1} cannot be trained: {reason}"

    def request_checksum(self) -> None:
        self.is_checksum_requested = True

    def record_differing_tensors(self, names: str) -> None:
        assert self.divergence
        self.divergence = replace(self.divergence, tensors=names)

    # The work on the next step.

    def add_contribution(self, new: Contribution, merge: bool) -> None:
        """Records a finished pass. With `merge`, its gradient was added to the previous one."""
        done = {unit for each in self.contributions for unit in each.units}
        assert done.isdisjoint(new.units), "a unit is finished twice"
        if merge and self.contributions:
            old, self.contributions = self.contributions[-1], self.contributions[:-1]
            new = Contribution(
                units=old.units + new.units,
                tokens=old.tokens + new.tokens,
                valid_tokens=old.valid_tokens + new.valid_tokens,
                loss_sum=old.loss_sum + new.loss_sum,
                max_loss=max(old.max_loss, new.max_loss),
                cursor_bytes=max(old.cursor_bytes, new.cursor_bytes),
                skipped=old.skipped + new.skipped,
                size=largest_size([old.size, new.size]),
            )
        self.contributions += (new,)
        self.audit_results = tuple(replace(each, is_latest=False) for each in self.audit_results)

    def record_early_sum(self, replicas: int, sum_digest: int) -> None:
        """Call if all its contributions have gone into a sum over that many replicas."""
        self.contributions = tuple(
            replace(each, sum_of=replicas, sum_digest=sum_digest) for each in self.contributions
        )

    def drop_contributions(self) -> None:
        """Forgets the finished units, so that the next plan has them computed again."""
        self.contributions, self.audit_results = (), ()

    def add_audit_result(self, result: AuditResult) -> None:
        self.audit_results += (result,)

    def add_token_counts(self, by_slot: Iterable[tuple[int, tuple[int, ...]]]) -> None:
        self.token_counts.update(by_slot)

    def record_pass(self, seconds: float, units: int) -> None:
        self.passes += 1
        self.pace.add_pass(seconds, units)

    def record_non_finite(self, units: Iterable[int]) -> None:
        self.non_finite_units += tuple(units)

    def record_bad_units(self, units: Iterable[int]) -> None:
        self.bad_units += tuple(units)

    # Saves.

    def record_saved(self, step: int) -> None:
        """Call when a checkpoint of this history is known to be published."""
        if step > self.saved_step:
            # Without its error, a final save that was given up would pass for one that worked.
            if self.save_error:
                self.final_save_done = None
            self.saved_step, self.failed_saves, self.save_error = step, 0, ""

    def record_failed_save(self, error: str) -> None:
        self.failed_saves, self.save_error = self.failed_saves + 1, error

    def record_final_save(self, ending: Ending) -> None:
        """Call when this replica has published the last checkpoint for that ending."""
        self.final_save_done, self.failed_saves, self.save_error = ending, 0, ""

    def give_up_final_save(self, ending: Ending | None) -> None:
        """Call when the time for that ending's save is up. `save_error` says why it has failed."""
        self.final_save_done = ending

    # Transfers.

    def leave_group(self) -> None:
        """Has the next plan make a new process group."""
        self.group_name = None

    def record_transfer(self, quorum: Quorum) -> None:
        """Call when an exchange or a heal has worked."""
        self.failed_transfers, self.failed_transfer_members = 0, ""
        if len(quorum.members) > 1:
            self.unreachable_hosts.clear()

    def record_failed_transfer(self, quorum: Quorum, has_timed_out: bool) -> None:
        """Call when an exchange or a heal has failed. The next plan makes a new process group."""
        members = links.members_digest(quorum)
        # One quick failure is cheaper to try again than to look into.
        if has_timed_out or members == self.failed_transfer_members:
            self.members_to_probe = members
        self.group_name, self.failed_transfer_members = None, members
        self.failed_transfers += 1

    def record_probe(self, peer: Report, has_worked: bool) -> None:
        self.probes[peer.replica] = has_worked
        if has_worked:
            self.unreachable_hosts.clear()
        else:
            self.unreachable_hosts.add(peer.host)

"""Takes this replica's report to a round, and brings the plan back to all its ranks."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from titan_elastic.config import ConfigError
from titan_elastic.ipc.trainer_messages import Waiting
from titan_elastic.job.code import digests
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol import history
from titan_elastic.protocol.messages import Report, StreamStatus, TermRecord
from titan_elastic.protocol.plans import Hold, Plan, Refuse, Wait
from titan_elastic.protocol.saving import checkpoint_due
from titan_elastic.replica.checksums import Checksums
from titan_elastic.replica.context import SessionParts
from titan_elastic.replica.quorum_client import QuorumClient, ReceivedRound
from titan_elastic.replica.saves import Saves
from titan_elastic.replica.snapshots import Snapshots
from titan_elastic.replica.surveys import Survey, run_surveys

# The seconds for which a replica that is about to exit still tries to reach the lighthouse.
_EXIT_TIMEOUT = 5.0
# The seconds between two tries to record a term, while the run folder fails.
_RECORD_RETRY_INTERVAL = 0.5
# A wait is reported to the user once it has lasted this many rounds.
_ROUNDS_BEFORE_REPORTING_A_WAIT = 50
# The first round after a joiner's admission may still have its death notice.
_ROUNDS_AFTER_AN_ADMISSION = 2


class _Status(NamedTuple):
    """What the ranks have agreed on for a report."""

    # How many passes had been run by then.
    passes: int
    # Whether any rank was asked to leave.
    is_leaving: bool
    saving_step: int
    streams: tuple[StreamStatus, ...]


class Rounds:
    """Call `meet` and `surveys` on all ranks. Only rank 0 goes to the rounds."""

    def __init__(
        self,
        parts: SessionParts,
        quorum_client: QuorumClient | None,
        saves: Saves,
        checksums: Checksums,
        snapshots: Snapshots,
    ) -> None:
        self.snapshots = snapshots
        self.context, self.member = parts.context, parts.member
        self.options, self.streams = parts.options, parts.streams
        self.quorum_client, self.saves, self.checksums = quorum_client, saves, checksums
        self._rounds_waited = 0
        # A signal handler sets this on one rank, and `meet` passes it on to the others.
        self.is_asked_to_leave = False
        self.is_crashing = False
        # Whether this replica's config has turned out not to be the job's.
        self.is_refused = False
        # The record that this replica has last failed to replace, while that keeps failing.
        self._failed_to_replace: TermRecord | None = None
        self._status: _Status | None = None
        # How many joiners it has heard of, and how many more rounds must be at the lighthouse.
        self._admitted_peers = self._visits_due = 0

    def surveys(self) -> list[Survey]:
        """Returns those that the next report needs, so that they can share the last pass's."""
        return [self._status_survey(), self.checksums.survey(self._is_checksum_due(False))]

    def meet(
        self, prefers_background_heal: bool, overlap_patience: float, replays_units: bool
    ) -> Plan | None:
        """Reports until a round gives a plan, and returns that.

        Returns None if this replica is about to exit and cannot reach the lighthouse. Raises
        ConfigError if its config is not the job's.
        """
        intra_replica = self.context.intra_replica
        unanswered_since = math.inf
        while True:
            _, is_leaving, saving_step, streams = self._take_status()
            is_exiting = is_leaving or self.is_crashing
            vote = self.checksums.for_vote(self._is_checksum_due(is_exiting))
            answer = None
            if client := self.quorum_client:
                # A replica that has missed no quorum holds a state as new as any checkpoint.
                knows_it_is_current = self.member.saw_every_quorum
                may_need_a_snapshot = not knows_it_is_current and self.snapshots.can_search
                if roster := self.context.agent.roster:
                    self.member.adopt_roster(roster)
                report = self.member.report(
                    store_address=client.store_address,
                    epoch=client.epoch,
                    weights_checksum=vote.weights,
                    weights_have_changed=vote.weights_have_changed,
                    checksum=vote.whole,
                    is_leaving=is_leaving,
                    is_crashing=self.is_crashing,
                    prefers_background_heal=prefers_background_heal,
                    overlap_patience=overlap_patience,
                    replays_units=replays_units,
                    streams=streams,
                    positions=self.streams.positions,
                    loadable_step=None if knows_it_is_current else self.saves.loadable_step(),
                    search=self.snapshots.search if may_need_a_snapshot else None,
                    oldest_checkpoint=self._oldest_checkpoint(),
                    requested_save=self.context.agent.requested_save,
                    unsaved_seconds=self.saves.unsaved_seconds(),
                    saving_step=saving_step,
                    is_backing_off=self.saves.is_backing_off,
                )
                with self.context.heartbeat(Phase.WAITING):
                    answer = self._attend(client, report)
            if answer := intra_replica.broadcast(answer, ReceivedRound | None):
                plan = self.member.observe(
                    answer.round, answer.is_same_lighthouse, self._replace_record
                )
                if isinstance(plan, Refuse):
                    self._exit_if_different(plan)
                elif plan:
                    self.saves.observe(plan)
                    self.snapshots.observe(plan, self.saves.unsaved_seconds)
                    self._announce_wait(plan)
                    return plan
            unanswered_since = min(unanswered_since, time.monotonic())
            is_overdue = is_exiting and time.monotonic() - unanswered_since > _EXIT_TIMEOUT
            if intra_replica.broadcast(is_overdue or self._is_cut_off_and_exiting()):
                return None

    def close(self) -> None:
        """Stops this replica's heartbeats to the lighthouse, so that nobody waits for it."""
        if self.quorum_client:
            self.quorum_client.close()

    def _attend(self, client: QuorumClient, report: Report) -> ReceivedRound | None:
        """Meets in the group if the last plan allows that and nothing has changed since."""
        member, should_give_up = self.member, self._is_cut_off_and_exiting
        if self._admitted_peers != (admitted := self.context.agent.admitted_peers):
            self._admitted_peers, self._visits_due = admitted, _ROUNDS_AFTER_AN_ADMISSION
        if last := member.group_to_meet:
            member.forget_group_round()
            if self._visits_due or not history.may_meet_in_group(last, report):
                client.group_rounds.call_off(last)
            elif answer := client.meet_in_group(last, report, should_give_up):
                return answer
        if answer := client.meet(report, should_give_up):
            self._visits_due = max(self._visits_due - 1, 0)
        return answer

    def _announce_wait(self, plan: Plan) -> None:
        """Tells the user, once, why training stands still."""
        self._rounds_waited = self._rounds_waited + 1 if isinstance(plan, Wait | Hold) else 0
        if isinstance(plan, Hold) and self._rounds_waited == 1:
            reason = (
                f"step {self.member.step} is not saved: {plan.save_error}. It stays in memory and "
                f"is tried again, for up to {self.options.final_save_timeout:g} s"
            )
            self.context.send_from_rank_0(Waiting(reason))
        elif isinstance(plan, Wait) and self._rounds_waited == _ROUNDS_BEFORE_REPORTING_A_WAIT:
            self.context.send_from_rank_0(Waiting(plan.reason))

    def _oldest_checkpoint(self) -> int | None:
        return self.saves.oldest_step() if self.member.audit_results else None

    def _replace_record(self, old: TermRecord, new: TermRecord) -> TermRecord:
        """The member's `ReplaceRecord`. Raises RuntimeError if only this host's disk fails."""
        intra_replica, record, error = self.context.intra_replica, old, ""
        if self.quorum_client:
            with self.context.heartbeat(Phase.WAITING):
                try:
                    record = self.quorum_client.replace_record(old, new)
                except OSError as failure:
                    error = f"the next term cannot be recorded in the run folder: {failure}"
                    time.sleep(_RECORD_RETRY_INTERVAL)
        record, error = intra_replica.broadcast((record, error), tuple[TermRecord, str])
        before, self._failed_to_replace = self._failed_to_replace, old if error else None
        if error and before is None:
            self.context.send_from_rank_0(Waiting(error))
        elif error and before != old and not self.is_crashing:  # Others have recorded one since.
            raise RuntimeError(error)
        return record

    def _take_status(self) -> _Status:
        if self.is_crashing or not (self._status and self._status.passes == self.member.passes):
            run_surveys(self.context, self._status_survey())
        status, self._status = self._status, None
        assert status
        return status

    def _status_survey(self) -> Survey:
        """It also ends a snapshot's copy, and tells the member how its saves went.

        All ranks go by rank 0's view of those, or they would disagree on whether a checksum is due.
        """
        self.snapshots.end_copy()

        def figures() -> Sequence[float]:
            # An exception may have left the ranks with different streams.
            own_streams = [] if self.is_crashing else self.streams.own_figures()
            return (
                self.is_asked_to_leave,
                *self.snapshots.figures(),
                *self.saves.poll(),
                *own_streams,
            )

        def conclude(*by_rank: Sequence[float]) -> None:
            member, (asked, progress, warns, *rest) = self.member, by_rank
            saving_steps, saved_steps, *of_streams = rest
            self.snapshots.agree_on(progress, warns)
            streams = () if self.is_crashing else self.streams.statuses(of_streams)
            member.record_saved(min(int(saved_steps[0]), member.step))
            self._status = _Status(member.passes, any(asked), int(saving_steps[0]), streams)

        return Survey(figures, conclude)

    def _is_checksum_due(self, is_exiting: bool) -> bool:
        """Returns whether the whole state's checksum is due, and not only that of the weights.

        A corrupt state must not be saved, and may be what made a unit not finite.
        """
        member, settings = self.member, self.member.settings
        return member.state_version is not None and (
            member.step % self.options.checksum_interval < settings.steps_per_commit
            or checkpoint_due(settings, member.step) > member.saved_step
            or member.step >= settings.steps
            or is_exiting
            or member.is_checksum_requested
            or bool(member.non_finite_units or member.bad_units)
        )

    def _is_cut_off_and_exiting(self) -> bool:
        if not (self.quorum_client and (self.is_asked_to_leave or self.is_crashing)):
            return False
        return time.monotonic() - self.quorum_client.last_contact > _EXIT_TIMEOUT

    def _exit_if_different(self, plan: Refuse) -> None:
        """Raises an error that names the settings and modules in which this replica differs.

        It returns if only the modules that each has imported differ. This replica then counts as
        one of the job's.
        """
        member, differences = plan.quorum.members[0], ""
        if self.quorum_client:
            theirs = self.quorum_client.fetch_config_summary(member.store_address)
            differences = _differences(self.options.config_summary, theirs)
            if theirs and not differences:  # A later joiner may ask this replica.
                self.quorum_client.offer_config_summary({**theirs, **self.options.config_summary})
        if not (differences := self.context.intra_replica.broadcast(differences)):
            self.member.adopt_config(member.config_digest)
            return
        self.is_refused = True
        self.close()  # Or the others would wait for this replica while it saves.
        self.saves.save_alone()
        raise ConfigError(f"replica {self.context.replica} cannot join this job: {differences}")


def _differences(ours: Mapping[str, str], theirs: Mapping[str, str] | None) -> str:
    if theirs is None:
        return "its settings, its code or its release differ"
    differences = [
        f"{key} is {ours.get(key)} here, and {theirs.get(key)} in the job"
        for key in sorted({*theirs, *ours})
        if ours.get(key) != theirs.get(key) and not key.startswith(digests.PREFIX)
    ]
    if changed := digests.changed_modules(ours, theirs):
        differences.append(f"its code differs from the job's in {changed}")
    return "; ".join(differences)

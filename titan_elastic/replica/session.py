"""A replica's main loop: meet the others in a round, carry out the plan, and meet again.

A step without faults takes one round:

1. `agree` computes this replica's work units, as the last commit's plan said.
2. It reports that in a round. All units are there, so the plan is a `Commit`.
3. It exchanges the gradients with the other replicas, unless it has done so in 1, and returns.
4. `apply` takes the optimizer step.

If a replica has died, its units are missing in 2. The plan is then a `Compute` of those, and the
commit comes one round later. If the exchange fails in 3, nothing has changed and `agree` goes on
with another round.
"""

import logging
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, assert_never

from titan_elastic.ipc.trainer_messages import (
    AuditFailed,
    Committed,
    Corrupt,
    Ended,
    LinkBroken,
    Restored,
    TrainingFailed,
    UseLighthouse,
    Warned,
)
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol import plans
from titan_elastic.protocol.audits import explain_conviction
from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Ending, Rollback, Spike, StateVersion
from titan_elastic.protocol.step import sums_differ
from titan_elastic.replica.algorithms.base import Algorithm, step_stats
from titan_elastic.replica.checksums import Checksums
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.context import RankContext, SessionParts
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import CannotTrain, Engine
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.overlap import Overlap
from titan_elastic.replica.quorum_client import QuorumClient
from titan_elastic.replica.rounds import Rounds
from titan_elastic.replica.saves import Saves
from titan_elastic.replica.seeds import Seeder, temporary_seed
from titan_elastic.replica.shards import Shards
from titan_elastic.replica.sharing import share_out
from titan_elastic.replica.snapshots import Snapshots
from titan_elastic.replica.storage import Storage
from titan_elastic.replica.transfers import ExchangedStep, Transfers
from titan_elastic.replica.work import Work

# The seconds between two rounds that have nothing to do.
_WAIT_INTERVAL = 0.02
_HOLD_INTERVAL = 0.2
# The seconds that `close` waits for the process group's thread. Python may crash at exit beside it.
_CLOSE_TIMEOUT = 5.0
# A heal pauses training if, at this many bytes a second, it takes at most this part of a slot's
# time. That has the joiner back one step sooner than a heal in the background.
_SLOW_HEAL_RATE = 1e9
_BEARABLE_PAUSE = 0.1
_MOST_STEPS_NOT_FINITE = 3

_logger = logging.getLogger(__name__)


class JobFailed(Exception):
    """The quorum agreed that training cannot go on, or its last state could not be saved."""


@dataclass(eq=False)
class Session:
    """One incarnation's part in a job. Call each method on all ranks, unless it says otherwise."""

    context: RankContext
    options: ReplicaOptions
    engine: Engine
    # Only rank 0 has one.
    quorum_client: QuorumClient | None
    cross_replica: CrossReplicaGroup
    streams: SlotStreams
    algorithm: Algorithm
    storage: Storage
    shards: Shards
    seeder: Seeder
    # It is None if the exchange can never begin during the backward pass.
    overlap: Overlap | None
    # Whether the loss has several divisors.
    has_divisors: bool = False

    def __post_init__(self) -> None:
        context, options, algorithm = self.context, self.options, self.algorithm
        self._member = member = Member(
            options.settings,
            context.replica,
            context.identity.incarnation_id,
            context.identity.roster,
            context.identity.committed_term,
            config_digest=digest(sorted(options.config_summary.items())),
            ledger=algorithm.ledger,
        )
        self._injector = injector = FaultInjector(
            context, options.settings, self.cross_replica, algorithm.shared_state.tensors
        )
        parts = SessionParts(context, options, member, self.engine, algorithm, self.streams)
        self._saves = Saves(parts, self.storage, self._before_publishing)
        self._checksums = Checksums(parts)
        self._snapshots = Snapshots(parts, self.shards, injector.inject_due)
        self._rounds = Rounds(
            parts, self.quorum_client, self._saves, self._checksums, self._snapshots
        )
        self._transfers = Transfers(parts, self.cross_replica, injector, self._checksums)
        self._work = Work(
            parts,
            self._transfers,
            injector,
            self.seeder,
            self.overlap,
            self.has_divisors,
            self._rounds.surveys,
        )
        # Set from the end of `agree` until `apply`.
        self._exchanged: ExchangedStep | None = None
        # Set from `apply` until the next `agree`, which computes the units that it deals.
        self._last_commit: plans.Commit | None = None
        # Set once this replica is to exit.
        self._ending: Ending | None = None
        self._save_error = ""
        self._is_applying = False
        self._apply_seconds = 0.0
        self._state_bytes = 0
        # How often work has been shared out since the last commit.
        self._shares = 0

    @property
    def step(self) -> int:
        """Returns the last committed step."""
        return self._member.step

    @property
    def saving_step(self) -> int:
        """Returns the step of the checkpoint that is being written, or zero. Any thread may ask."""
        return self._saves.saving_step

    def wait_for_admission(self) -> None:
        """Returns once the controller lets this replica join. Under torchrun it does not wait."""
        heartbeat = self.context.heartbeat
        heartbeat.switch(Phase.WAITING)
        # The controller may signal all ranks once rank 0 is ready, so they need their handlers.
        self.context.intra_replica.all(True)
        if admission := self.context.agent.wait_for_admission(
            self._lose_peer, self._use_lighthouse, heartbeat.first_guess
        ):
            self.context.identity = replace(self.context.identity, replica=admission.replica)
            self._member.take_place_of(admission.replica, admission.committed_term)
            if self.quorum_client:
                self.quorum_client.take_place_of(admission.replica)
        heartbeat.switch(Phase.BETWEEN_STEPS)

    def join(self) -> None:
        """Returns once this replica holds the job's state, or the job is over."""
        while self._member.state_version is None and not self._ending:
            self._run_round()

    def agree(self) -> bool:
        """Works until a step is ready for `apply`. Returns False if this replica is to exit.

        Raises JobFailed if training cannot go on.
        """
        last_commit, self._last_commit = self._last_commit, None
        if self._member.steps_not_finite >= _MOST_STEPS_NOT_FINITE:
            self._exit_faulty(
                f"in {_MOST_STEPS_NOT_FINITE} steps in a row its result was not finite, and "
                "another replica's was"
            )
        if last_commit:
            self._snapshots.follow(last_commit, self._passes_change_the_state())
            self._compute_after(last_commit)
        while not (self._exchanged or self._ending):
            self._run_round()
        if self._exchanged:
            return True
        self._end()
        return False

    def apply(self) -> bool:
        """Applies the step that `agree` has prepared. Only here does training move (promise 2).

        Returns False if the engine has refused the step. The next `agree` then ends the job.
        """
        assert self._exchanged and self._member.state_version
        exchanged, self._exchanged = self._exchanged, None
        plan = self._last_commit = exchanged.plan
        heartbeat, started = self.context.heartbeat, time.monotonic()
        self._injector.all_are_present = len(plan.quorum.holders) >= self._member.roster.wanted
        self._saves.wait_for_staging()
        with heartbeat(Phase.APPLY):
            self._injector.inject_due("apply", plan.outcome.step)
            self._checksums.before_step(len(plan.quorum.holders))
            self._is_applying = True
            self._work.finished.keep_only([])
            self.seeder.seed_step(self._member.state_version)
            try:
                with self.seeder.own.unless_it_raises():
                    self.algorithm.apply(plan, exchanged.sums, exchanged.notes)
            except CannotTrain as error:
                self._give_up_commit(error)
                return False
            self._warn_of_noise(plan)
            norm = self.engine.optimizer_figures().whole_norm
            has_audits = self.options.settings.has_audits
            spike = self._member.ledger.spike(plan, norm) if has_audits else None
            self._member.commit(plan, norm)
            self.streams.advance(exchanged.cursors)
            self._is_applying = False
            self._checksums.after_commit(len(plan.quorum.holders))
        self._apply_seconds, self._shares = time.monotonic() - started, 0
        self._work.end_step(plan, has_spike=bool(spike))
        if not self._state_bytes:  # The optimizer has its moments only after its first step.
            self._state_bytes = sum(tensor.nbytes for tensor in self.algorithm.state.tensors())
        if self.overlap and not plan.is_summed:
            self.overlap.add_exchange(exchanged.seconds, exchanged.latency)
        self._announce_commit(plan, exchanged.gb_per_second, spike)
        if self._has_announced_exit(plan):
            self._ending = Ending.STOP
        return True

    def share_out(self, compute: Callable[[int], Any]) -> list[Any]:
        """Has the replicas of the last commit compute a result for each slot, and returns them all.

        Call it between `apply` and `agree`. At any other time this replica computes all by itself.
        """
        self._shares += 1
        quorum = self._last_commit.quorum if self._last_commit else plans.Quorum()
        topic = f"{self._member.state_version} {self._shares}"
        is_lost = self.cross_replica.lost_peers.__contains__
        settings, generators = self._member.settings, self.seeder.own

        def compute_slot(slot: int) -> bytes:
            unit, state = settings.first_unit(slot), self._member.state_version
            with generators.in_a_pass(slot, {}) as ends, temporary_seed(0, self.engine.device):
                self.seeder.seed_unit(state or StateVersion(0, 0, ""), unit, "validation")
                result = compute(slot)
            return pickle.dumps((result, ends[unit]))

        shared = share_out(self.context, quorum, topic, is_lost, settings.group_size, compute_slot)
        results, states = zip(*map(pickle.loads, shared), strict=True)
        generators.move_on(states)
        return list(results)

    def ask_to_leave(self) -> None:
        """Has this replica leave at the next step boundary. A signal handler may call it."""
        self._rounds.is_asked_to_leave = True

    def finish_early(self) -> None:
        """Makes the last commit the job's last, as if the data had run out."""
        self._member.finish()

    def refuse(self, reason: str) -> None:
        """Has the job save and fail, because the next step would not be what the user asks for."""
        self._member.refuse_step(reason)

    def save_before_crashing(self) -> None:
        """Saves the state after an exception, if it is sound and no other holder stays (promise 7).

        All ranks must have raised. If some are stuck in a collective instead, it soon gives up.
        """
        member = self._member
        is_sound = member.state_version and not (
            self._is_applying or self._transfers.is_half_healed
        )
        is_unsaved = member.settings.saves and self.step > member.saved_step
        if self._ending or self._rounds.is_refused or not (is_sound and is_unsaved):
            return
        if not self.context.intra_replica.all_have_raised():
            return
        self._rounds.is_crashing = True
        self._transfers.leave_group()
        try:
            while not self._ending:
                self._run_round()
        except Exception:  # The first exception is the one to report.
            _logger.exception("The state could not be saved after an exception")

    def close(self) -> None:
        self._rounds.close()
        self._snapshots.close()
        self.streams.close()
        self.cross_replica.close(linger=_CLOSE_TIMEOUT)

    def _give_up_commit(self, error: CannotTrain) -> None:
        self._last_commit, self._is_applying = None, False
        self._member.drop_contributions()
        self.refuse(str(error))
        self._transfers.leave_group()  # A joiner may be waiting for the step's outcome.

    def _before_publishing(self, step: int) -> None:
        """Raises OSError if this host is cut off, so that it adds no checkpoint. Rank 0 only."""
        assert self.quorum_client
        self._injector.inject_due("checkpoint", step)
        self.quorum_client.confirm_contact()

    def _lose_peer(self, incarnation_id: str) -> None:
        """Is called on another thread."""
        self.cross_replica.lose_peer(incarnation_id)
        if self.quorum_client:
            self.quorum_client.group_rounds.wake()

    def _use_lighthouse(self, lighthouse: UseLighthouse) -> None:
        """Is called on another thread."""
        if self.quorum_client:
            self.quorum_client.use_lighthouse(lighthouse.address, lighthouse.epoch)
        if lighthouse.follows_a_loss:
            self.cross_replica.break_off("the lighthouse has moved")

    def _run_round(self) -> None:
        """Meets the other replicas once, and does this replica's part of the plan."""
        self._injector.inject_due("quorum", self.step + 1)
        patience = self.overlap.patience(self._work.slot_seconds) if self.overlap else 0.0
        plan = self._rounds.meet(
            self._prefers_background_heal(), patience, self.seeder.own.are_in_use
        )
        if plan is None:
            self._rounds.close()  # Or the others would wait for this replica while it saves.
            self._ending, self._save_error = Ending.STOP, self._saves.save_alone()
            return
        replica = self.context.replica
        self._work.finished.keep_only(self._member.contributions)
        if sums_differ(plan.quorum.holder_reports):
            self._transfers.note_garbled_sum(plan.quorum)
        match plan:
            case plans.Commit():
                self._exchange(plan)
            case plans.Compute() | plans.Save() | plans.Audit():
                self._work_on_step(plan)
            case plans.Heal():
                self._begin_heal(plan)
                self._transfers.end_heal()
            case plans.Search():
                self._snapshots.look(plan.quorum.term)
            case plans.Restore():
                if plan.replica == replica:
                    self._restore(plan)
            case plans.Discard():
                self._discard(plan)
            case plans.Convict():
                self._convict(plan)
            case plans.Probe():
                self._transfers.probe(plan)
            case plans.Expel():
                if replica in plan.replicas:
                    self._exit_cut_off(plan)
            case plans.Wait():
                time.sleep(_WAIT_INTERVAL)
                if self._has_announced_exit(plan):
                    self._ending, self._save_error = Ending.STOP, plan.save_error
            case plans.FinalSave():
                if plan.checkpointer == replica:
                    self._saves.save(plan.quorum, plan.ending)
            case plans.Hold():
                time.sleep(_HOLD_INTERVAL)
            case plans.End():
                self._follow_ending(plan)
            case plans.Compare() | plans.Refuse():
                pass  # `Rounds` sees to these.
            case _:
                assert_never(plan)

    def _work_on_step(self, plan: plans.Compute | plans.Save | plans.Audit) -> None:
        replica = self.context.replica
        if self._transfers.ship(plan) and replica in plan.quorum.holders:
            self._follow_supply(plan)
        if isinstance(plan, plans.Save) and plan.checkpointer == replica:
            self._saves.save(plan.quorum, ending=None)
        if isinstance(plan, plans.Audit):
            self._work.audit(plan)
        self._work.compute(plan)

    def _follow_ending(self, plan: plans.End) -> None:
        if plan.ending in (Ending.FINISH, Ending.STOP):
            self._ending, self._save_error = plan.ending, plan.save_error
        elif plan.ending is Ending.CRASH and self._rounds.is_crashing:
            self._ending = Ending.CRASH
        elif plan.ending is Ending.FAIL and not self._has_missed_a_checkpoint(plan):
            self._ending = Ending.FAIL
            if plan.spoiled_after is not None:
                self._saves.abandon(Rollback(plan.quorum.term, plan.spoiled_after))
                self._keep_doubted_state(plan)
            self.context.send_from_rank_0(TrainingFailed(plan.reason))
            raise JobFailed(plan.reason)

    def _discard(self, plan: plans.Discard) -> None:
        """`Member` has dropped a corrupt state, but the tensors still hold it."""
        quorum, replica = plan.quorum, self.context.replica
        assert quorum.state_version
        if replica in quorum.corrupt:
            self.context.send_from_rank_0(Corrupt(quorum.state_version.step, bool(quorum.holders)))
        if plan.divergence.is_dispute or plan.divergence.in_a_row > 1:
            self._transfers.name_differing_tensors(plan)
        if replica in plan.keepers:
            self._saves.save_disputed(quorum.state_version.step)

    def _exit_cut_off(self, plan: plans.Expel) -> NoReturn:
        """Raises an error, after which a last holder saves as after any other."""
        if not plan.is_certain:
            raise RuntimeError("transfers between the replicas keep failing, so this one makes way")
        if self._transfers.is_link_broken:
            self.context.agent.send(LinkBroken())
        raise RuntimeError("its link to the other replicas is broken")

    def _convict(self, plan: plans.Convict) -> None:
        """`Member` has dropped a spoiled state. Raises RuntimeError if this replica is faulty."""
        if plan.rollback:
            self._saves.abandon(plan.rollback)
        if plan.reason:
            self._keep_doubted_state(plan)
            if self.context.replica == plan.quorum.holders[0]:
                self.context.send_from_rank_0(Warned(plan.reason))
        for conviction in plan.convictions:
            if conviction.replica == self.context.replica:
                rank = conviction.rank if self.options.has_only_data_ranks else None
                self._exit_faulty(explain_conviction(self.options.settings, plan, conviction), rank)

    def _exit_faulty(self, reason: str, rank: int | None = None) -> NoReturn:
        self._ending = Ending.CRASH  # A faulty device must not save.
        self.context.send_from_rank_0(AuditFailed(reason, rank))
        raise RuntimeError(reason)

    def _keep_doubted_state(self, plan: plans.Plan) -> None:
        """It may well be sound, so the user gets to choose."""
        assert plan.quorum.state_version
        if self.context.replica == plan.quorum.holders[0]:
            self._saves.save_disputed(plan.quorum.state_version.step)

    def _exchange(self, plan: plans.Commit) -> None:
        """Takes part in a commit's exchange. A joiner does too, but has nothing to apply it to."""
        work = self._work
        exchanged = self._transfers.exchange(
            plan, work.finished.tensors, work.notes, work.early_cursors
        )
        if self.context.replica in plan.quorum.holders:
            self._exchanged = exchanged
        elif exchanged:
            del exchanged  # The sums take as much memory as the next pass's gradient will.
            self._compute_after(plan)

    def _compute_after(self, plan: plans.Commit) -> None:
        """Computes this replica's units for the step after a commit.

        A heal that the plan has runs in the background, and is complete on return.
        """
        if not plan.donors or self._begin_heal(plan):
            self._follow_supply(plan)
            self._work.compute(plan)
        self._transfers.end_heal()

    def _follow_supply(self, plan: plans.Train) -> None:
        last_step = self._member.settings.steps
        with self.context.heartbeat(Phase.LOAD):
            self.streams.follow(plan.supply, self.context.replica, self.step + 1, last_step)

    def _begin_heal(self, plan: plans.Heal | plans.Commit) -> bool:
        """Returns whether this replica has weights to compute with."""
        if self.context.replica in plan.donors:
            self._saves.before_heal()
        return self._transfers.begin_heal(plan)

    def _prefers_background_heal(self) -> bool:
        """Returns whether a pause would be long, and a joiner could wait for the next step's start.

        The joiner would time out if the donors took long to apply the step, or validated after it.
        It would refuse weights that the job's own code changes during the donors' pass.
        """
        return (
            self.cross_replica.can_run_in_background
            and not self._passes_change_the_state()
            and self._state_bytes / _SLOW_HEAL_RATE > _BEARABLE_PAUSE * self._work.slot_seconds
            and self._apply_seconds < self.cross_replica.timeout / 2
            and not self.engine.validates_after(self.step + 1)
        )

    def _passes_change_the_state(self) -> bool:
        """The user's own step may write to any tensor, and semi-synchronous passes take steps."""
        return bool(
            self.options.has_notes or self.options.semi_sync or self._checksums.weights_move
        )

    def _restore(self, plan: plans.Restore) -> None:
        """Starts the history on this replica, from what is stored or from its own new weights."""
        self._saves.before_restore()
        if plan.snapshot:
            self._restore_snapshot(plan, plan.snapshot)
            return
        member, state = self._member, self.algorithm.state
        step, is_final = 0, False
        state.reusable_moments.clear()
        with self.context.heartbeat(Phase.RESTORE):
            if plan.checkpoint_step is not None:
                # If the load raises, the half-loaded tensors must not pass for a sound state.
                before = member.state_version
                member.adopt(None)
                if (loaded := self._saves.load(plan.checkpoint_step)) is None:
                    member.adopt(before)
                    return
                step, is_final = loaded.step, loaded.is_final
                self._checksums.forget()
                cursors = self.streams.cursors  # The load has set these.
                self.streams.load_state_dict({"cursors": cursors, "positions": loaded.positions})
                self.context.send_from_rank_0(Restored(step, is_final))
            state.refresh()
        member.start_history(plan.quorum, step, saved_step=step)
        if is_final:
            member.finish()
            member.record_final_save(Ending.FINISH)

    def _restore_snapshot(self, plan: plans.Restore, version: StateVersion) -> None:
        with self.context.heartbeat(Phase.RESTORE):
            self._saves.before_heal()
            if (label := self._snapshots.load(version)) is None:
                return
            self._checksums.forget()
            self.algorithm.state.refresh()
        self._member.start_history(plan.quorum, version.step, plan.checkpoint_step or 0)
        self._saves.go_on_from_snapshot(self._member.saved_step, label.unsaved_seconds)
        self.context.send_from_rank_0(Restored(version.step, finished=False, from_snapshot=True))

    def _has_missed_a_checkpoint(self, plan: plans.End) -> bool:
        """Returns whether the plan gives the state up as lost, although there is a checkpoint.

        Its writer may have published it and died while this replica's report waited for the round.
        """
        if plan.quorum.state_version:
            return False
        is_on_disk = self.context.rank == 0 and self._saves.loadable_step() is not None
        return self.context.intra_replica.broadcast(is_on_disk)

    def _has_announced_exit(self, plan: plans.Plan) -> bool:
        """Returns whether the plan was made in the knowledge that this replica is about to exit."""
        [own] = [each for each in plan.quorum.members if each.replica == self.context.replica]
        return own.is_leaving or own.is_crashing

    def _announce_commit(
        self, plan: plans.Commit, gb_per_second: float | None, spike: Spike | None
    ) -> None:
        figures, positions = self.engine.optimizer_figures(), self.streams.positions
        places = (divmod(unit, self.options.settings.units_per_slot) for unit in plan.skipped)
        stats, holders = step_stats(plan), plan.quorum.holders
        # One that is too slow to get work repeats its last time, so that it can still be moved.
        slow = [each.replica for each in plan.quorum.holder_reports if each.slowness > 1]
        is_timed = self.context.replica in (*plan.contributions, *slow)
        self.context.send_from_rank_0(
            Committed(
                term=plan.quorum.term,
                step=stats.step,
                previous_step=stats.previous_step,
                lineage=plan.outcome.lineage,
                loss=stats.loss,
                tokens=stats.tokens,
                replicas=holders,
                slots=plan.slots,
                slot_seconds=self._work.slot_seconds if is_timed else 0.0,
                units=tuple(
                    sum(len(each.units) for each in plan.contributions.get(holder, ()))
                    for holder in holders
                ),
                learning_rate=figures.learning_rate,
                grad_norm=figures.grad_norm,
                audited=plan.audit.passed,
                skipped=tuple((slot, index, positions[slot] - 1) for slot, index in places),
                exchange_gb_per_second=gb_per_second,
                snapshot_step=kept.step if (kept := self._snapshots.kept) else 0,
                spike=spike,
                is_left_out=bool(spike) and self.options.skips_spikes,
            )
        )

    def _warn_of_noise(self, plan: plans.Commit) -> None:
        """Warns if an audit has found that sound replicas do not repeat each other's results."""
        noise, is_first = plan.audit.noise or 0.0, self.context.replica == plan.quorum.holders[0]
        if is_first and noise > (self._member.ledger.noise or 0.0):
            text = (
                f"two computations of one batch give gradients that differ by {noise:.1g} of their "
                "norm, so audits find only much larger errors. The model may draw from a generator "
                "of its own, or the hosts may be unlike"
            )
            self.context.send_from_rank_0(Warned(text))

    def _end(self) -> None:
        checksum = self._checksums.final() if self._member.state_version else None
        is_finished, error = self._ending is Ending.FINISH, self._save_error
        trusted_step, interval = (
            self._member.ledger.trusted_step,
            self._member.settings.audit_interval,
        )
        is_overdue = trusted_step is not None and self.step > trusted_step + interval
        if is_finished and is_overdue and self._member.is_first_holder:
            text = f"the steps after {trusted_step} have work that no audit has checked"
            self.context.send_from_rank_0(Warned(text))
        self.context.send_from_rank_0(Ended(is_finished, self.step, checksum, error))
        self.close()
        if error and not self.context.agent.has_controller:  # A controller reports it itself.
            raise JobFailed(f"step {self.step} is not saved: {error}")

"""One replica's life in the quorum: meet, do what the plan says, and meet again."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from titan_elastic.config import ConfigError
from titan_elastic.protocol.decide import checkpoint_due
from titan_elastic.protocol.hangs import Phase
from titan_elastic.protocol.history import digest
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Action, Mark, Plan, Rules, Share
from titan_elastic.protocol.slots import standby_slot
from titan_elastic.replica.activity import Activity
from titan_elastic.replica.contracts import Learner, Storage
from titan_elastic.replica.drill import Drill
from titan_elastic.replica.finished import FinishedSlots
from titan_elastic.replica.peers import Peers
from titan_elastic.replica.quorum import Quorum, read_round, store_of
from titan_elastic.replica.saves import Saves
from titan_elastic.replica.seat import Seat
from titan_elastic.replica.siblings import Siblings
from titan_elastic.replica.streams import SlotStreams
from titan_elastic.replica.tensors import all_finite, checksum
from titan_elastic.replica.transfers import Agreed, Transfers

_WAIT_INTERVAL = 0.02
_HOLD_INTERVAL = 0.2
_ROUNDS_BEFORE_SAYING_SO = 50
# How long a replica that has been told to leave still tries to reach the lighthouse.
_LEAVING_PATIENCE = 5.0
# How long the end waits for the group's thread. Python may crash if it exits beside one.
_CLOSING_PATIENCE = 5.0
# A slow link's bytes a second, and the part of a slot's time that training may pause for a heal.
# Pausing has the joiner back a step sooner.
_HEAL_RATE = 1e9
_BEARABLE_PAUSE = 0.1

_logger = logging.getLogger(__name__)


class JobFailed(Exception):
    """The quorum agreed that training cannot go on, or its last state could not be saved."""


@dataclass(eq=False)
class Session:
    """Every rank runs the same steps; rank 0 speaks for the replica."""

    rules: Rules
    seat: Seat
    activity: Activity
    siblings: Siblings
    peers: Peers
    streams: SlotStreams
    learner: Learner
    storage: Storage
    # What all replicas must have in common, by the name that the user knows it by.
    settings: Mapping[str, str]
    checksum_interval: int
    final_save_timeout: float
    # Seeds the random generators for a slot of the step after a mark.
    reseed: Callable[[Mark, int], None]
    # Whether validation follows a step.
    validates: Callable[[int], bool]

    def __post_init__(self) -> None:
        seat = self.seat
        self.asked_to_leave = False
        settings = digest(sorted(self.settings.items()))
        self._member = Member(self.rules, seat.replica, seat.token, seat.committed_term, settings)
        self._quorum = None if self.siblings.rank else Quorum(seat, self.settings, self.peers.lost)
        self._saves = Saves(
            self._member,
            self.storage,
            self.learner,
            self.siblings,
            self.activity,
            self.final_save_timeout,
        )
        self._drill = Drill(
            seat, self.siblings.rank, self.peers.close, self.learner.shared_state.tensors
        )
        self._transfers = Transfers(
            self._member, seat, self.activity, self.siblings, self.peers, self.learner, self._drill
        )
        self._finished = FinishedSlots(self.activity)
        self._applied: Plan | None = None
        self._agreed: Agreed | None = None
        self._ending: Action | None = None
        self._save_error = ""
        self._is_failing = self._is_applying = False
        self._rounds_waited = 0
        self._slot_seconds = self._apply_seconds = 0.0
        self._state_bytes = 0

    @property
    def step(self) -> int:
        return self._member.mark.step if self._member.mark else 0

    def join(self) -> None:
        """Returns once this replica holds the job's state, or the job is over."""
        while self._member.mark is None and not self._ending:
            self._round()

    def agree(self) -> bool:
        """Works until the quorum agrees on a step, and returns False if it agrees to end."""
        applied, self._applied = self._applied, None
        if applied:
            self._go_on_from(applied)
        while not (self._agreed or self._ending):
            self._round()
        if self._agreed:
            return True
        weights = self._checksum() if self._member.mark else None
        ending, error = self._ending, self._save_error
        self._tell("ended", ending=ending, step=self.step, checksum=weights, save_error=error)
        self.close()
        if error and not self.seat.link:  # A controller tells this itself.
            raise JobFailed(f"step {self.step} is not saved: {error}")
        return False

    def finish_early(self) -> None:
        """Makes the last commit the job's last, as if the data had run out. Call on all ranks."""
        self._member.exhausted = True

    def save_before_crashing(self) -> None:
        """Call on an exception. It saves the state if that is sound and no other replica stays.

        All ranks must have raised. If some are stuck in a collective instead, it gives up soon.
        """
        member = self._member
        is_sound = member.mark and not (self._is_applying or self._transfers.is_being_healed)
        is_needed = self.rules.checkpoint_interval and self.step > member.saved
        if self._ending or not (is_sound and is_needed and self.siblings.all_have_raised()):
            return
        self._is_failing = True
        self.peers.close()
        member.group = None
        try:
            while not self._ending:
                self._round()
        except Exception:  # The first exception is the one to report.
            _logger.exception("The state could not be saved after an exception")

    def apply(self) -> None:
        """The only place where training moves anything (promise 2)."""
        assert self._agreed
        plan, sums, cursors = self._agreed.plan, self._agreed.sums, self._agreed.cursors
        self._applied, self._agreed = plan, None
        assert plan.mark and plan.outcome
        replica, started = self.seat.replica, time.monotonic()
        self._drill.all_present = len(plan.holders) == self.rules.group_size
        if self.storage.saving:
            with self.activity(Phase.CHECKPOINT):
                self.storage.wait_for_staging()
        with self.activity(Phase.APPLY):
            self._drill.strike("apply", plan.outcome.step)
            self._is_applying = True
            self._member.commit(plan)
            self._finished.keep([])
            self.streams.advance(cursors, keep=(replica, *plan.slots.get(replica, ())))
            self.learner.apply(plan, sums)
            self._is_applying = False
        self._apply_seconds = time.monotonic() - started
        if not self._state_bytes:  # Only now has the optimizer its moments.
            self._state_bytes = sum(tensor.nbytes for tensor in self.learner.state.tensors())
        self._tell(
            "commit",
            term=plan.term,
            step=plan.outcome.step,
            previous_step=plan.mark.step,
            lineage=plan.outcome.lineage,
            loss=plan.loss,
            tokens=sum(share.tokens for share in plan.counted),
            replicas=plan.holders,
            slots=sorted(cursors),
            slot_seconds=self._slot_seconds * (replica in plan.shares),
        )
        if self._is_going(plan):
            self._ending = Action.STOP

    def before_publishing(self, step: int) -> None:
        """A host that is cut off must not add a checkpoint. Called on rank 0."""
        assert self._quorum
        self._drill.strike("checkpoint", step)
        self._quorum.confirm_contact()

    def close(self) -> None:
        if self._quorum:
            self._quorum.close()
        self.peers.close(linger=_CLOSING_PATIENCE)

    def _tell(self, type: str, **fields: object) -> None:
        if self._quorum:
            self.seat.tell(type, **fields)

    def _round(self) -> None:
        plan = self._meet()
        if plan is None:
            self._ending, self._save_error = Action.STOP, self._saves.save_alone()
            return
        replica = self.seat.replica
        self._saves.observe(plan)
        self._finished.keep(self._member.shares)
        self._say_if_waiting(plan)
        match plan.action:
            case Action.WAIT:
                time.sleep(_WAIT_INTERVAL)
                if self._is_going(plan):
                    self._ending, self._save_error = Action.STOP, plan.save_error
            case Action.HOLD:
                time.sleep(_HOLD_INTERVAL)
            case Action.CRASH if self._is_failing:
                self._ending = Action.CRASH
            case Action.DISCARD if replica in plan.corrupt:
                assert plan.mark
                self._tell("corrupt", step=plan.mark.step, majority=bool(plan.holders))
            case Action.RESTORE if plan.actor == replica:
                self._restore(plan)
            case Action.HEAL:
                self._begin_heal(plan)
                self._transfers.end_heal()
            case Action.SAVE | Action.COMPUTE:
                if plan.actor == replica:
                    self._saves.save(plan)
                self._compute(plan.slots.get(replica, ()))
            case Action.COMMIT:
                self._commit(plan)
            case Action.FINISH | Action.STOP:
                self._ending, self._save_error = plan.action, plan.save_error
            case Action.FAIL:
                self._ending = Action.FAIL
                self._tell("failed", reason=plan.reason)
                raise JobFailed(plan.reason)

    def _is_going(self, plan: Plan) -> bool:
        """Whether the others know, by this plan, that this replica is about to go."""
        [own] = [member for member in plan.members if member.replica == self.seat.replica]
        return own.leaving or own.failing

    def _say_if_waiting(self, plan: Plan) -> None:
        is_waiting = plan.action in (Action.WAIT, Action.HOLD)
        self._rounds_waited = self._rounds_waited + 1 if is_waiting else 0
        if plan.action is Action.HOLD and self._rounds_waited == 1:
            reason = (
                f"step {self.step} is not saved: {plan.save_error}. It stays in memory and is "
                f"tried again, for {self.final_save_timeout:g} s in all"
            )
            self._tell("waiting", reason=reason)
        elif plan.action is Action.WAIT and self._rounds_waited == _ROUNDS_BEFORE_SAYING_SO:
            self._tell("waiting", reason=plan.reason)

    def _meet(self) -> Plan | None:
        """None if this replica is to leave and there is no lighthouse to leave through."""
        member = self._member
        unanswered_since = math.inf
        self._drill.strike("quorum", self.step + 1)
        while True:
            # In this order: a background write sets `saved` before it clears `saving`. All ranks
            # go by rank 0's view of it, or they would disagree on whether a checksum is due.
            asked, savings, saveds = self.siblings.gather(
                self.asked_to_leave, self.storage.saving, self.storage.saved
            )
            leaving, saving = any(asked), int(savings[0])
            is_going = leaving or self._is_failing
            self._saves.catch_up()
            member.note_saved(min(int(saveds[0]), self.step))
            state_sum = self._checksum() if self._checksum_due(is_going) else None
            answer = None
            if self._quorum:
                stored = None if member.witness else self.storage.newest()
                report = member.report(
                    checksum=state_sum,
                    leaving=leaving,
                    failing=self._is_failing,
                    stored=stored,
                    saving=saving,
                    pauses_saving=self._saves.is_pausing,
                    heals_behind=self._should_heal_behind(),
                )
                with self.activity(Phase.WAITING):
                    answer = self._quorum.meet(report, self._is_cut_off_and_going)
            if answer := self.siblings.share(answer):
                return self._read(answer)
            unanswered_since = min(unanswered_since, time.monotonic())
            is_overdue = is_going and time.monotonic() - unanswered_since > _LEAVING_PATIENCE
            if self.siblings.share(is_overdue or self._is_cut_off_and_going()):
                return None

    def _is_cut_off_and_going(self) -> bool:
        if not (self._quorum and (self.asked_to_leave or self._is_failing)):
            return False
        return time.monotonic() - self._quorum.last_contact > _LEAVING_PATIENCE

    def _read(self, answer: dict[str, Any]) -> Plan:
        plan = self._member.observe(read_round(answer), answer["same_lighthouse"])
        self._transfers.store_address = store_of(answer, plan.members[0])
        if plan.action is Action.REFUSE:
            self._be_refused()
        return plan

    def _be_refused(self) -> NoReturn:
        """Raises an error that names the settings in which this replica differs from the job."""
        address = self._transfers.store_address
        theirs = self.siblings.share(self._quorum and self._quorum.settings_at(address))
        differences = [
            f"{key} is {self.settings.get(key)} here, and {theirs.get(key)} in the job"
            for key in (sorted({*theirs, *self.settings}) if theirs else [])
            if self.settings.get(key) != theirs.get(key)
        ]
        self._ending = Action.REFUSE
        if self._quorum:  # Or the others would wait for this replica while it saves.
            self._quorum.close()
        self._saves.save_alone()
        raise ConfigError(
            f"replica {self.seat.replica} cannot join this job: "
            + ("; ".join(differences) or "its settings or its release differ")
        )

    def _should_heal_behind(self) -> bool:
        """Not if the joiner would time out while the donors apply the step, or validate."""
        return (
            self.peers.can_overlap
            and self._state_bytes / _HEAL_RATE > _BEARABLE_PAUSE * self._slot_seconds
            and self._apply_seconds < self.peers.timeout / 2
            and not self.validates(self.step + 1)
        )

    def _checksum_due(self, is_going: bool) -> bool:
        """Also before a checkpoint, so that a corrupt state is not made durable."""
        return self._member.mark is not None and (
            self.step % self.checksum_interval < self.rules.stride
            or checkpoint_due(self.rules, self.step) > self._member.saved
            or self.step >= self.rules.steps
            or is_going
            or bool(self._member.spoiled)
        )

    def _checksum(self) -> int:
        with self.activity(Phase.EXCHANGE):
            [sums] = self.siblings.gather(checksum(self.learner.shared_state.tensors()))
        return int(digest([int(value) for value in sums])[:12], 16)

    def _compute(self, slots: tuple[int, ...]) -> None:
        member = self._member
        for slot in slots:
            assert member.mark
            step, reseed = member.mark.step, partial(self.reseed, member.mark, slot)
            if (batches := self._load(slot, step, reseed)) is None:
                member.exhausted = True
                return
            self._finished.keep(member.shares)
            self._finished.make_room()
            started = time.monotonic()
            with self.activity(Phase.COMPUTE):
                result = self.learner.compute(step, batches, reseed)
                is_first_try = slot == self.seat.replica and not member.spoiled
                self._drill.strike("compute", step + 1, result.tensors if is_first_try else None)
                finite = all_finite(t for t in result.tensors if t is not None)
            self._slot_seconds = time.monotonic() - started
            finites, tokens, valid_tokens, loss_sums, mean_losses, sizes = self.siblings.gather(
                finite and math.isfinite(result.loss_sum),
                result.tokens,
                result.valid_tokens,
                result.loss_sum,
                result.mean_loss,
                len(self.streams.cursor_after(slot)),
            )
            if not all(finites):
                member.spoiled.append(slot)
                self._tell("not_finite", step=step + 1, slot=slot)
                del result
                continue
            share = Share(
                slots=(slot,),
                tokens=round(sum(tokens)),
                valid_tokens=round(sum(valid_tokens)),
                loss_sum=sum(loss_sums),
                max_loss=max(mean_losses),
                cursor_bytes=int(max(sizes)),
            )
            member.finish_slot(share, self.learner.merges_slots)
            self._finished.add(member.shares[-1], result.tensors)
            del result
        if slots:
            self._follow_standby()

    def _load(self, slot: int, step: int, reseed: Callable[[], None]) -> list[Any] | None:
        """Returns None if the data has run out. If one rank cannot read, all of them raise."""
        count = self.learner.batch_count(step)
        try:
            with self.activity(Phase.LOAD):
                self._drill.strike("load", step + 1)
                batches = self.streams.read(slot, count, reseed)
        except Exception:
            self.siblings.gather(-1)
            raise
        [counts] = self.siblings.gather(len(batches))
        if -1 in counts:
            raise dist.DistError(f"rank {counts.index(-1)} could not read its data")
        return batches if min(counts) == count else None

    def _follow_standby(self) -> None:
        mark, slot = self._member.mark, standby_slot(self.rules, self.seat.replica)
        if mark and slot is not None:
            # A replacement would hold the others up if it opened and sought a second stream.
            may_seek = self.seat.committed_term == 0
            count = self.learner.batch_count(mark.step)
            self.streams.follow(slot, count, partial(self.reseed, mark, slot), may_seek)

    def _commit(self, plan: Plan) -> None:
        agreed = self._transfers.exchange(plan, self._finished.tensors, self.streams.cursor_after)
        if self.seat.replica in plan.holders:
            self._agreed = agreed
        elif agreed:
            del agreed
            self._go_on_from(plan)

    def _go_on_from(self, plan: Plan) -> None:
        """The step after a commit: its slots, and behind them any heal that the plan holds."""
        if not plan.donors or self._begin_heal(plan):
            self._compute(plan.slots.get(self.seat.replica, ()))
        self._transfers.end_heal()

    def _begin_heal(self, plan: Plan) -> bool:
        if self.seat.replica in plan.donors:
            self.storage.wait_for_staging()
        return self._transfers.begin_heal(plan)

    def _restore(self, plan: Plan) -> None:
        step, positions, finished = 0, (0,) * self.rules.group_size, False
        self.learner.state.spare.clear()
        with self.activity(Phase.RESTORE):
            if plan.stored is not None:
                # Until it is over, an exception must not take the tensors for a sound state.
                mark, self._member.mark = self._member.mark, None
                if (restored := self.storage.load(plan.stored)) is None:
                    self._member.mark = mark
                    return
                step, positions, finished = restored.step, restored.positions, restored.finished
                self._tell("restored", step=step, finished=finished)
            self.learner.state.refresh()
        self._member.originate(plan, step, positions)
        if finished:
            self._member.exhausted = True
            self._member.close(Action.FINISH)

"""One replica's life in the quorum: meet, do what the plan says, and meet again."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from titan_elastic.ipc.trainer_messages import (
    Committed,
    Corrupt,
    Ended,
    FromTrainer,
    Restored,
    TrainingFailed,
    Waiting,
)
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.history import digest
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Action, Plan, SharedSettings, StateVersion
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.comm.transfers import Agreed, Transfers
from titan_elastic.replica.engine import Learner, Storage
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity
from titan_elastic.replica.rounds import Rounds
from titan_elastic.replica.saves import Saves
from titan_elastic.replica.slots import Slots
from titan_elastic.replica.streams import SlotStreams

_WAIT_INTERVAL = 0.02
_HOLD_INTERVAL = 0.2
_ROUNDS_BEFORE_SAYING_SO = 50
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

    rules: SharedSettings
    identity: ReplicaIdentity
    agent: AgentLink
    activity: HeartbeatSender
    siblings: IntraReplicaGroup
    peers: CrossReplicaGroup
    streams: SlotStreams
    learner: Learner
    storage: Storage
    # What all replicas must have in common, by the name that the user knows it by.
    settings: Mapping[str, str]
    checksum_interval: int
    final_save_timeout: float
    # Seeds the random generators for a slot of the step after a mark.
    reseed: Callable[[StateVersion, int], None]
    # Whether validation follows a step.
    validates: Callable[[int], bool]

    def __post_init__(self) -> None:
        identity = self.identity
        settings = digest(sorted(self.settings.items()))
        self._member = Member(
            self.rules, identity.replica, identity.incarnation_id, identity.committed_term, settings
        )
        self._saves = Saves(
            self._member,
            self.storage,
            self.learner,
            self.siblings,
            self.activity,
            self.final_save_timeout,
        )
        self._drill = FaultInjector(
            self.agent, self.siblings.rank, self.peers.close, self.learner.shared_state.tensors
        )
        shared = self._member, identity, self.agent, self.activity, self.siblings
        self._transfers = Transfers(*shared, self.peers, self.learner, self._drill)
        self._slots = Slots(*shared, self.streams, self.learner, self._drill, self.reseed)
        self._rounds = Rounds(
            self._member,
            identity,
            self.activity,
            self.siblings,
            self.storage,
            self._saves,
            self.learner.shared_state,
            self.settings,
            self.checksum_interval,
            self.peers.lost,
        )
        self._applied: Plan | None = None
        self._agreed: Agreed | None = None
        self._ending: Action | None = None
        self._save_error = ""
        self._is_applying = False
        self._rounds_waited = 0
        self._apply_seconds = 0.0
        self._state_bytes = 0

    @property
    def step(self) -> int:
        return self._member.step

    def ask_to_leave(self) -> None:
        """Has this replica leave at the next step boundary. A signal handler may call it."""
        self._rounds.asked_to_leave = True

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
        weights = self._rounds.checksum() if self._member.mark else None
        finished, error = self._ending is Action.FINISH, self._save_error
        self._tell(Ended(finished, self.step, checksum=weights, save_error=error))
        self.close()
        if error and not self.agent.has_controller:  # A controller tells this itself.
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
        has_ended = self._ending or self._rounds.is_refused
        if has_ended or not (is_sound and is_needed and self.siblings.all_have_raised()):
            return
        self._rounds.is_failing = True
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
        replica, started = self.identity.replica, time.monotonic()
        self._drill.all_present = len(plan.holders) == self.rules.group_size
        if self.storage.saving:
            with self.activity(Phase.CHECKPOINT):
                self.storage.wait_for_staging()
        with self.activity(Phase.APPLY):
            self._drill.strike("apply", plan.outcome.step)
            self._is_applying = True
            self._member.commit(plan)
            self._slots.finished.keep([])
            self.streams.advance(cursors, keep=(replica, *plan.slots.get(replica, ())))
            self.learner.apply(plan, sums)
            self._is_applying = False
        self._apply_seconds = time.monotonic() - started
        if not self._state_bytes:  # Only now has the optimizer its moments.
            self._state_bytes = sum(tensor.nbytes for tensor in self.learner.state.tensors())
        self._tell(
            Committed(
                term=plan.term,
                step=plan.outcome.step,
                previous_step=plan.mark.step,
                lineage=plan.outcome.lineage,
                loss=plan.loss,
                tokens=sum(share.tokens for share in plan.counted),
                replicas=plan.holders,
                slots=tuple(sorted(cursors)),
                slot_seconds=self._slots.seconds * (replica in plan.shares),
            )
        )
        if self._is_going(plan):
            self._ending = Action.STOP

    def before_publishing(self, step: int) -> None:
        """A host that is cut off must not add a checkpoint. Called on rank 0."""
        self._drill.strike("checkpoint", step)
        self._rounds.confirm_contact()

    def close(self) -> None:
        self._rounds.close()
        self.peers.close(linger=_CLOSING_PATIENCE)

    def _tell(self, message: FromTrainer) -> None:
        if self.siblings.rank == 0:
            self.agent.send(message)

    def _round(self) -> None:
        self._drill.strike("quorum", self.step + 1)
        plan = self._rounds.meet(self._should_heal_behind())
        self._transfers.store_address = self._rounds.store_address
        if plan is None:
            self._rounds.close()  # Or the others would wait for this replica while it saves.
            self._ending, self._save_error = Action.STOP, self._saves.save_alone()
            return
        replica = self.identity.replica
        self._saves.observe(plan)
        self._slots.finished.keep(self._member.shares)
        self._say_if_waiting(plan)
        match plan.action:
            case Action.WAIT:
                time.sleep(_WAIT_INTERVAL)
                if self._is_going(plan):
                    self._ending, self._save_error = Action.STOP, plan.save_error
            case Action.HOLD:
                time.sleep(_HOLD_INTERVAL)
            case Action.CRASH if self._rounds.is_failing:
                self._ending = Action.CRASH
            case Action.DISCARD if replica in plan.corrupt:
                assert plan.mark
                self._tell(Corrupt(plan.mark.step, majority=bool(plan.holders)))
            case Action.RESTORE if plan.actor == replica:
                self._restore(plan)
            case Action.HEAL:
                self._begin_heal(plan)
                self._transfers.end_heal()
            case Action.SAVE | Action.COMPUTE:
                if plan.actor == replica:
                    self._saves.save(plan)
                self._slots.compute(plan.slots.get(replica, ()))
            case Action.COMMIT:
                self._commit(plan)
            case Action.FINISH | Action.STOP:
                self._ending, self._save_error = plan.action, plan.save_error
            case Action.FAIL:
                self._ending = Action.FAIL
                self._tell(TrainingFailed(plan.reason))
                raise JobFailed(plan.reason)

    def _is_going(self, plan: Plan) -> bool:
        """Whether the others know, by this plan, that this replica is about to go."""
        [own] = [member for member in plan.members if member.replica == self.identity.replica]
        return own.leaving or own.failing

    def _say_if_waiting(self, plan: Plan) -> None:
        is_waiting = plan.action in (Action.WAIT, Action.HOLD)
        self._rounds_waited = self._rounds_waited + 1 if is_waiting else 0
        if plan.action is Action.HOLD and self._rounds_waited == 1:
            reason = (
                f"step {self.step} is not saved: {plan.save_error}. It stays in memory and is "
                f"tried again, for {self.final_save_timeout:g} s in all"
            )
            self._tell(Waiting(reason))
        elif plan.action is Action.WAIT and self._rounds_waited == _ROUNDS_BEFORE_SAYING_SO:
            self._tell(Waiting(plan.reason))

    def _should_heal_behind(self) -> bool:
        """Not if the joiner would time out while the donors apply the step, or validate."""
        return (
            self.peers.can_overlap
            and self._state_bytes / _HEAL_RATE > _BEARABLE_PAUSE * self._slots.seconds
            and self._apply_seconds < self.peers.timeout / 2
            and not self.validates(self.step + 1)
        )

    def _commit(self, plan: Plan) -> None:
        agreed = self._transfers.exchange(
            plan, self._slots.finished.tensors, self.streams.cursor_after
        )
        if self.identity.replica in plan.holders:
            self._agreed = agreed
        elif agreed:
            del agreed
            self._go_on_from(plan)

    def _go_on_from(self, plan: Plan) -> None:
        """The step after a commit: its slots, and behind them any heal that the plan holds."""
        if not plan.donors or self._begin_heal(plan):
            self._slots.compute(plan.slots.get(self.identity.replica, ()))
        self._transfers.end_heal()

    def _begin_heal(self, plan: Plan) -> bool:
        if self.identity.replica in plan.donors:
            self.storage.wait_for_staging()
            self.storage.saved = 0  # That checkpoint may be of a history that was given up.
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
                self._tell(Restored(step, finished))
            self.learner.state.refresh()
        self._member.originate(plan, step, positions)
        if finished:
            self._member.exhausted = True
            self._member.close(Action.FINISH)

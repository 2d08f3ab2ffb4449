"""One replica's life in the quorum: meet, do what the plan says, and meet again."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from titan_elastic.protocol.decide import checkpoint_due
from titan_elastic.protocol.hangs import Phase
from titan_elastic.protocol.history import digest
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Action, Mark, Plan, Rules, Share
from titan_elastic.replica import heal, reduce
from titan_elastic.replica.activity import Activity
from titan_elastic.replica.contracts import Learner, Storage
from titan_elastic.replica.drill import Drill
from titan_elastic.replica.peers import Peers, PeersLost
from titan_elastic.replica.quorum import Quorum, read_round
from titan_elastic.replica.seat import Seat
from titan_elastic.replica.siblings import Siblings
from titan_elastic.replica.streams import SlotStreams
from titan_elastic.replica.tensors import all_finite, checksum

_WAIT_INTERVAL = 0.02
_ROUNDS_BEFORE_SAYING_SO = 50
# How long a replica that has been told to leave still tries to reach the lighthouse.
_LEAVING_PATIENCE = 5.0


class JobFailed(Exception):
    """The quorum agreed that training cannot go on."""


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
    checksum_interval: int
    # Seeds the random generators for a slot of the step after a mark.
    reseed: Callable[[Mark, int], None]

    def __post_init__(self) -> None:
        seat = self.seat
        self.asked_to_leave = False
        self._member = Member(self.rules, seat.replica, seat.token, seat.committed_term)
        self._quorum = None if self.siblings.rank else Quorum(seat, self.rules, self.peers.lost)
        self._drill = Drill(
            seat, self.siblings.rank, self.peers.close, self.learner.shared_state.tensors
        )
        self._store_address = ""
        self._finished: dict[tuple[int, ...], reduce.Tensors] = {}
        self._ahead: tuple[int, ...] = ()
        self._agreed: tuple[Plan, reduce.Tensors, dict[int, bytes]] | None = None
        self._ending: Action | None = None
        self._rounds_waited = 0
        self._slot_seconds = 0.0

    @property
    def step(self) -> int:
        return self._member.mark.step if self._member.mark else 0

    def join(self) -> None:
        """Returns once this replica holds the job's state, or the job is over."""
        while self._member.mark is None and not self._ending:
            self._round()

    def agree(self) -> bool:
        """Works until the quorum agrees on a step, and returns False if it agrees to end."""
        ahead, self._ahead = self._ahead, ()
        self._compute(ahead)
        while not (self._agreed or self._ending):
            self._round()
        if self._agreed:
            return True
        weights = self._checksum() if self._member.mark else None
        self._tell("ended", ending=self._ending, step=self.step, checksum=weights)
        self.close()
        return False

    def apply(self) -> None:
        """The only place where training moves anything (promise 2)."""
        assert self._agreed
        (plan, sums, cursors), self._agreed = self._agreed, None
        assert plan.mark and plan.outcome
        replica = self.seat.replica
        self._ahead = plan.slots.get(replica, ())
        self._drill.all_present = len(plan.holders) == self.rules.group_size
        if self.storage.saving:
            with self.activity(Phase.CHECKPOINT):
                self.storage.wait_for_staging()
        with self.activity(Phase.APPLY):
            self._drill.strike("apply", plan.outcome.step)
            self._member.commit(plan)
            self._finished.clear()
            self.streams.advance(cursors, keep=(replica, *self._ahead))
            self.learner.apply(plan, sums)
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
        if any(member.leaving for member in plan.members if member.replica == replica):
            self._ending = Action.STOP

    def before_publishing(self, step: int) -> None:
        """A host that is cut off must not add a checkpoint. Called on rank 0."""
        assert self._quorum
        self._drill.strike("checkpoint", step)
        self._quorum.confirm_contact()

    def close(self) -> None:
        if self._quorum:
            self._quorum.close()
        self.peers.close(linger=1)

    def _tell(self, type: str, **fields: object) -> None:
        if self._quorum:
            self.seat.tell(type, **fields)

    def _round(self) -> None:
        plan = self._meet()
        if plan is None:
            self._ending = Action.STOP
            return
        replica = self.seat.replica
        self._finished = {s.slots: self._finished[s.slots] for s in self._member.shares}
        self._rounds_waited = self._rounds_waited + 1 if plan.action is Action.WAIT else 0
        if self._rounds_waited == _ROUNDS_BEFORE_SAYING_SO:
            self._tell("waiting", reason=plan.reason)
        match plan.action:
            case Action.WAIT:
                time.sleep(_WAIT_INTERVAL)
                if any(member.leaving for member in plan.members if member.replica == replica):
                    self._ending = Action.STOP
            case Action.DISCARD if replica in plan.corrupt:
                assert plan.mark
                self._tell("corrupt", step=plan.mark.step, majority=bool(plan.holders))
            case Action.RESTORE if plan.actor == replica:
                self._restore(plan)
            case Action.HEAL:
                self._heal(plan)
            case Action.SAVE | Action.COMPUTE:
                if plan.actor == replica:
                    self._save(plan)
                self._compute(plan.slots.get(replica, ()))
            case Action.COMMIT:
                self._exchange(plan)
            case Action.FINISH | Action.STOP:
                self._ending = plan.action
            case Action.FAIL:
                self._tell("failed", reason=plan.reason)
                raise JobFailed(plan.reason)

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
            member.saved = max(member.saved, min(int(saveds[0]), self.step))
            state_sum = self._checksum() if self._checksum_due(leaving) else None
            answer = None
            if self._quorum:
                stored = None if member.witness else self.storage.newest()
                report = member.report(
                    checksum=state_sum, leaving=leaving, stored=stored, saving=saving
                )
                with self.activity(Phase.WAITING):
                    answer = self._quorum.meet(report)
            if answer := self.siblings.share(answer):
                self._store_address = answer["store"]
                return member.observe(read_round(answer), answer["same_lighthouse"])
            unanswered_since = min(unanswered_since, time.monotonic())
            if leaving and self.siblings.all(
                time.monotonic() - unanswered_since > _LEAVING_PATIENCE
            ):
                return None

    def _checksum_due(self, leaving: bool) -> bool:
        """Also before a checkpoint, so that a corrupt state is not made durable."""
        return self._member.mark is not None and (
            self.step % self.checksum_interval < self.rules.stride
            or checkpoint_due(self.rules, self.step) > self._member.saved
            or self.step >= self.rules.steps
            or leaving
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
            with self.activity(Phase.LOAD):
                self._drill.strike("load", step + 1)
                count = self.learner.batch_count(step)
                batches = self.streams.read(slot, count, reseed)
            if not self.siblings.all(len(batches) == count):
                member.exhausted = True
                return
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
            tensors = result.tensors
            if merge := self.learner.merges_slots and bool(self._finished):
                tensors = reduce.accumulate(self._finished.popitem()[1], tensors)
            member.finish_slot(share, merge)
            self._finished[member.shares[-1].slots] = tensors
            del result, tensors

    def _with_peers(self, plan: Plan, phase: Phase, transfer: Callable[[], None]) -> bool:
        """Runs a transfer, and returns whether it worked on every rank of this replica."""
        worked, cause = True, "it failed on another rank"
        with self.activity(phase):
            try:
                self.peers.connect(plan, self.seat.replica, self.siblings.rank, self._store_address)
                transfer()
            except PeersLost as error:
                worked, cause = False, str(error)
                self.seat.tell("regroup", step=self.step + 1, cause=cause)
                self.peers.close()
        if self.siblings.all(worked):
            self._member.transfer_worked()
            return True
        self.peers.close()
        if not self._member.transfer_failed(plan):
            raise RuntimeError(f"transfers to the other replicas keep failing: {cause}")
        return False

    def _exchange(self, plan: Plan) -> None:
        def transfer() -> None:
            cursors = reduce.exchange_cursors(self.peers, plan, self.streams.cursor_after)
            self._drill.strike("exchange", self.step + 1)
            self._agreed = plan, self.learner.exchange(self.peers, plan, self._finished), cursors

        if not self._with_peers(plan, Phase.EXCHANGE, transfer):
            self._agreed = None

    def _heal(self, plan: Plan) -> None:
        assert plan.mark
        replica, state, step = self.seat.replica, self.learner.state, plan.mark.step
        started = time.monotonic()
        donors = plan.donors.get(replica)

        def transfer() -> None:
            if donors:
                heal.receive(
                    self.peers, state, donors, lambda: self._drill.strike("heal", step + 1)
                )
            for joiner, serving in plan.donors.items():
                if replica in serving:
                    midway = partial(self._drill.strike, "donate", step + 1)
                    heal.donate(self.peers, state, joiner, serving, midway)

        if donors:
            self.storage.wait_for_staging()
            self._member.adopt(None)
        if self._with_peers(plan, Phase.HEAL, transfer) and donors:
            with self.activity(Phase.HEAL):
                state.refresh()
            self._member.adopt(plan.mark)
            self._tell("healed", step=step, donors=donors, seconds=time.monotonic() - started)

    def _restore(self, plan: Plan) -> None:
        step, positions, finished = 0, (0,) * self.rules.group_size, False
        with self.activity(Phase.CHECKPOINT):
            if plan.stored is not None:
                restored = self.storage.load(plan.stored)
                step, positions, finished = restored.step, restored.positions, restored.finished
                self._tell("restored", step=step, finished=finished)
            self.learner.state.refresh()
        self._member.originate(plan, step, positions)
        if finished:
            self._member.exhausted, self._member.closed = True, Action.FINISH

    def _save(self, plan: Plan) -> None:
        assert plan.mark
        with self.activity(Phase.CHECKPOINT):
            if self.learner.rewind():
                self._member.shares.clear()
            self.storage.save(plan.mark.step, plan.mark.positions, plan.ending)
        self._member.closed = plan.ending

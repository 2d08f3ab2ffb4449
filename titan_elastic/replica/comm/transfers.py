"""Exchanges and heals as a whole replica sees them: they work on all its ranks or on none."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from titan_elastic.ipc.trainer_messages import Healed, TransferFailed
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Action, Plan, StateVersion
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm import heal, reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, PeersLost
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Learner
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity


@dataclass
class Agreed:
    """A step that is ready to be applied."""

    plan: Plan
    sums: reduce.Tensors
    cursors: dict[int, bytes]


@dataclass(eq=False)
class Transfers:
    member: Member
    identity: ReplicaIdentity
    agent: AgentLink
    activity: HeartbeatSender
    siblings: IntraReplicaGroup
    peers: CrossReplicaGroup
    learner: Learner
    drill: FaultInjector
    # The store through which the last round's members find each other.
    store_address: str = ""

    def __post_init__(self) -> None:
        self._heal: tuple[Plan, Callable[[], None], float] | None = None
        # The state that a joiner had before its heal, and the way to put it back (promise 7).
        self._backup: tuple[StateVersion, Callable[[], None]] | None = None

    @property
    def is_being_healed(self) -> bool:
        """Whether a part of this replica's state has yet to arrive."""
        return self._heal is not None and self.identity.replica in self._heal[0].donors

    def exchange(
        self, plan: Plan, own: reduce.Shares, cursor_after: Callable[[int], bytes]
    ) -> Agreed | None:
        """Returns None if it failed. If that spoiled `own`, the replica's shares are dropped."""
        agreed, is_intact = None, True

        def transfer() -> None:
            nonlocal agreed, is_intact
            self._connect(plan)
            # The cursors go first, so a peer that has died since the round spoils nothing.
            cursors = reduce.exchange_cursors(self.peers, plan, cursor_after)
            self.drill.strike("exchange", plan.mark.step + 1 if plan.mark else 1)
            is_intact = not self.learner.sums_in_place
            agreed = Agreed(plan, self.learner.exchange(self.peers, plan, own), cursors)

        if self._attempt(plan, Phase.EXCHANGE, transfer):
            if self.identity.replica in plan.holders:
                self._backup = None
            return agreed
        if not self.siblings.all(is_intact):
            self.member.drop_shares()
        return None

    def begin_heal(self, plan: Plan) -> bool:
        """Does this replica's part, if any, so far that it can compute. Returns whether it can."""
        mark = plan.outcome or plan.mark
        assert mark
        replica, state, started = self.identity.replica, self.learner.state, time.monotonic()
        donors, rest = plan.donors.get(replica), None

        def transfer() -> None:
            nonlocal rest
            self._connect(plan)
            if donors:
                midway = partial(self.drill.strike, "heal", mark.step + 1)
                rest = heal.receive(self.peers, state, donors, midway)
            for joiner, serving in plan.donors.items():
                if replica in serving:
                    midway = partial(self.drill.strike, "donate", mark.step + 1)
                    rest = heal.donate(self.peers, state, joiner, serving, midway)

        if donors:
            self._back_up()
            self.member.adopt(None)
        if self._attempt(plan, Phase.HEAL, transfer, is_whole=False) and rest:
            self._heal = plan, rest, started
            if donors:
                with self.activity(Phase.HEAL):
                    state.refresh()
                self.member.adopt(mark)
        elif donors:
            self._put_back()
            return False
        return self.member.mark is not None

    def end_heal(self) -> None:
        """Call before the state is reported, changed or saved."""
        if self._heal is None:
            return
        plan, rest, started = self._heal
        worked = self._attempt(plan, Phase.HEAL, rest)
        self._heal = None  # Only now: if that raised, this replica may be half healed.
        if not (donors := plan.donors.get(self.identity.replica)):
            return
        if not worked:
            self._put_back()
            return
        self._backup = None
        if self.siblings.rank == 0:
            assert self.member.mark
            self.agent.send(
                Healed(
                    step=self.member.mark.step,
                    donors=donors,
                    seconds=self.peers.background_ended - started,
                    overlapped=plan.action is Action.COMMIT,
                )
            )

    def _back_up(self) -> None:
        """Keeps a state that is only out of date, in case the donors die in the heal."""
        mark = self.member.mark
        if not (mark and mark.step):
            self._backup = None
        elif not (self._backup and self._backup[0] == mark):
            with self.activity(Phase.HEAL):
                progress = partial(self.activity.switch, Phase.HEAL)
                self._backup = mark, self.learner.state.back_up(progress)

    def _put_back(self) -> None:
        self.member.adopt(None)
        if self._backup:
            mark, put_back = self._backup
            with self.activity(Phase.HEAL):
                put_back()
            self.member.adopt(mark)

    def _connect(self, plan: Plan) -> None:
        self.peers.connect(plan, self.identity.replica, self.siblings.rank, self.store_address)

    def _attempt(
        self, plan: Plan, phase: Phase, transfer: Callable[[], None], is_whole: bool = True
    ) -> bool:
        worked, cause = True, "it failed on another rank"
        with self.activity(phase):
            try:
                transfer()
            except PeersLost as error:
                worked, cause = False, str(error)
                self.agent.send(TransferFailed(self.member.step + 1, cause))
                self.peers.close()
        if self.siblings.all(worked):
            # An exchange that a heal follows must not hide that the heal keeps failing.
            if is_whole and not (phase is Phase.EXCHANGE and plan.donors):
                self.member.transfer_worked()
            return True
        self.peers.close()
        if not self.member.transfer_failed(plan):
            raise RuntimeError(f"transfers to the other replicas keep failing: {cause}")
        return False

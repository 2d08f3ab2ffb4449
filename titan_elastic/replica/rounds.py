"""Takes this replica's report to a round of the quorum, and brings the plan to all its ranks."""

import math
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, NoReturn

from titan_elastic.config import ConfigError
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.decide import checkpoint_due
from titan_elastic.protocol.history import digest_number
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Action, Plan
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Storage
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity
from titan_elastic.replica.quorum_client import QuorumClient, read_round, store_of
from titan_elastic.replica.saves import Saves
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import checksum

# How long a replica that has been told to leave still tries to reach the lighthouse.
_LEAVING_PATIENCE = 5.0


@dataclass(eq=False)
class Rounds:
    """Call `meet` and `checksum` on all ranks. Only rank 0 talks to the lighthouse."""

    member: Member
    identity: ReplicaIdentity
    activity: HeartbeatSender
    siblings: IntraReplicaGroup
    storage: Storage
    saves: Saves
    # The part of the state that is the same on every replica.
    state: TrainingState
    settings: Mapping[str, str]
    checksum_interval: int
    # The tokens that the controller has given up.
    lost: Set[str]

    def __post_init__(self) -> None:
        self.asked_to_leave = self.is_failing = self.is_refused = False
        # The store through which the last round's members find each other.
        self.store_address = ""
        self._quorum = (
            None if self.siblings.rank else QuorumClient(self.identity, self.settings, self.lost)
        )

    def confirm_contact(self) -> None:
        """Raises OSError on a host that is cut off. Call it on rank 0."""
        assert self._quorum
        self._quorum.confirm_contact()

    def close(self) -> None:
        if self._quorum:
            self._quorum.close()

    def meet(self, heals_behind: bool) -> Plan | None:
        """Returns None if this replica is to go, and there is no lighthouse to go through."""
        member = self.member
        unanswered_since = math.inf
        while True:
            # In this order: a background write sets `saved` before it clears `saving`. All ranks
            # go by rank 0's view of it, or they would disagree on whether a checksum is due.
            asked, savings, saveds = self.siblings.gather(
                self.asked_to_leave, self.storage.saving, self.storage.saved
            )
            leaving, saving = any(asked), int(savings[0])
            is_going = leaving or self.is_failing
            self.saves.catch_up()
            member.note_saved(min(int(saveds[0]), self.member.step))
            state_sum = self.checksum() if self._checksum_due(is_going) else None
            answer = None
            if self._quorum:
                stored = None if member.witness else self.storage.newest()
                report = member.report(
                    checksum=state_sum,
                    leaving=leaving,
                    failing=self.is_failing,
                    stored=stored,
                    saving=saving,
                    pauses_saving=self.saves.is_pausing,
                    heals_behind=heals_behind,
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
        if not (self._quorum and (self.asked_to_leave or self.is_failing)):
            return False
        return time.monotonic() - self._quorum.last_contact > _LEAVING_PATIENCE

    def _read(self, answer: dict[str, Any]) -> Plan:
        plan = self.member.observe(read_round(answer), answer["same_lighthouse"])
        self.store_address = store_of(answer, plan.members[0])
        if plan.action is Action.REFUSE:
            self._be_refused()
        return plan

    def _be_refused(self) -> NoReturn:
        """Raises an error that names the settings in which this replica differs from the job."""
        theirs = self.siblings.share(self._quorum and self._quorum.settings_at(self.store_address))
        differences = [
            f"{key} is {self.settings.get(key)} here, and {theirs.get(key)} in the job"
            for key in (sorted({*theirs, *self.settings}) if theirs else [])
            if self.settings.get(key) != theirs.get(key)
        ]
        self.is_refused = True
        self.close()  # Or the others would wait for this replica while it saves.
        self.saves.save_alone()
        raise ConfigError(
            f"replica {self.identity.replica} cannot join this job: "
            + ("; ".join(differences) or "its settings or its release differ")
        )

    def _checksum_due(self, is_going: bool) -> bool:
        """Also before a checkpoint, so that a corrupt state is not made durable."""
        return self.member.mark is not None and (
            self.member.step % self.checksum_interval < self.member.rules.stride
            or checkpoint_due(self.member.rules, self.member.step) > self.member.saved
            or self.member.step >= self.member.rules.steps
            or is_going
            or bool(self.member.spoiled)
        )

    def checksum(self) -> int:
        """Returns the checksum of all ranks' state."""
        with self.activity(Phase.EXCHANGE):
            [sums] = self.siblings.gather(checksum(self.state.tensors()))
        return digest_number([int(value) for value in sums])

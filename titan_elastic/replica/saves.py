"""Writes the checkpoints that the quorum asks of this replica, and paces the tries (promise 7)."""

import math
import time
from dataclasses import dataclass

from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Action, Plan
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Learner, Storage
from titan_elastic.replica.heartbeat import HeartbeatSender

# The longest pauses between two tries, in seconds: while training goes on, and when it has ended.
_LONGEST_PAUSE = 300.0
_LONGEST_PAUSE_AT_THE_END = 5.0
_ERROR_CHARACTERS = 300


@dataclass(eq=False)
class Saves:
    """Call every method on all ranks. Only rank 0 knows how a save went, and speaks for them."""

    member: Member
    storage: Storage
    learner: Learner
    siblings: IntraReplicaGroup
    activity: HeartbeatSender
    # How long a state that cannot be saved is held at the end, in seconds.
    patience: float

    def __post_init__(self) -> None:
        self._ending: Action | None = None
        self._failures_seen = 0
        # How often the whole job had failed to save when this replica last tried.
        self._earlier_failures = 0
        self._failed_at = -math.inf
        self._give_up_at = math.inf

    @property
    def is_pausing(self) -> bool:
        """Whether the next try should wait. After one failure, another replica tries at once."""
        if not (self.member.failed_saves and self._earlier_failures):
            return False
        longest = _LONGEST_PAUSE_AT_THE_END if self._ending else _LONGEST_PAUSE
        pause = min(2 ** min(self._earlier_failures - 1, 16), longest)
        return time.monotonic() < self._failed_at + pause

    def observe(self, plan: Plan) -> None:
        """Call for every plan, so that the time for an ending runs from its first failure."""
        if plan.ending != self._ending:
            self._ending, self._give_up_at = plan.ending, math.inf

    def catch_up(self) -> None:
        """Tells the member of saves that have failed, and of an ending that has run out of time."""
        member, storage, now = self.member, self.storage, time.monotonic()
        if storage.failures > self._failures_seen:
            self._failures_seen, self._failed_at = storage.failures, now
            member.save_failed(storage.error[:_ERROR_CHARACTERS])
            if self._ending:
                self._give_up_at = min(self._give_up_at, now + self._patience_for_error())
        if now >= self._give_up_at and member.failed_saves:
            member.closed = self._ending

    def save(self, plan: Plan) -> None:
        self._earlier_failures = sum(member.failed_saves for member in plan.members)
        # A quorum with no term cannot know that no later state exists.
        if self._try(plan.ending, fenced=not plan.term) and plan.ending:
            self.member.close(plan.ending)

    def save_alone(self) -> str:
        """Saves without a quorum, under this replica's own name. Returns why it failed, if so."""
        member, started = self.member, time.monotonic()
        if not (member.rules.checkpoint_interval and member.mark):
            return ""
        while member.mark.step > member.saved and not self._try(Action.STOP, fenced=True):
            if self.siblings.share(time.monotonic() >= started + self._patience_for_error()):
                return str(self.siblings.share(self.storage.error))
            with self.activity(Phase.WAITING):
                time.sleep(_LONGEST_PAUSE_AT_THE_END)
        return ""

    def _patience_for_error(self) -> float:
        """An operator can mend a disk, but not a bug."""
        return self.patience if self.storage.error_is_the_disks else 0.0

    def _try(self, ending: Action | None, fenced: bool) -> bool:
        """Returns whether it worked. That is known only for an ending, which waits for it."""
        mark = self.member.mark
        assert mark
        with self.activity(Phase.CHECKPOINT):
            if self.learner.rewind():
                self.member.drop_shares()
            self.storage.save(mark.step, mark.positions, ending, fenced)
        return bool(self.siblings.share(not self.storage.error))

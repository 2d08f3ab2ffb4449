"""Writes the checkpoints that plans ask of this replica, and spaces out the tries (promise 7)."""

import math
import time
from collections.abc import Callable

from titan_elastic.ipc.trainer_messages import WentBack
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.messages import Ending, Rollback
from titan_elastic.protocol.plans import FinalSave, Heal, Hold, Plan, Quorum
from titan_elastic.replica.context import SessionParts
from titan_elastic.replica.storage import (
    LoadedCheckpoint,
    SaveFailure,
    SaveRequest,
    SaveResult,
    Storage,
)

# The longest pauses between two tries, in seconds: while training goes on, and at an ending.
_LONGEST_BACKOFF = 300.0
_LONGEST_BACKOFF_AT_AN_ENDING = 5.0
# An error goes into every report, so it is cut to this length.
_ERROR_CHARACTERS = 300


class Saves:
    """The only user of the storage. Call every method on all ranks, unless it says otherwise.

    Only rank 0 knows how a save went, and tells the others.
    """

    def __init__(
        self, parts: SessionParts, storage: Storage, before_publishing: Callable[[int], None]
    ) -> None:
        self.context, self.member = parts.context, parts.member
        self.algorithm, self.streams = parts.algorithm, parts.streams
        self._final_save_timeout = parts.options.final_save_timeout
        self._storage, self._before_publishing = storage, before_publishing
        # The step of the last save and its result, until `_take_result` has seen that.
        self._step = 0
        self._result: SaveResult | None = None
        # The last step that this replica has published or loaded, or zero.
        self._saved_step = 0
        # The ending that waits for a final save, if any, and when that save is to be given up.
        self._ending: Ending | None = None
        self._give_up_at = math.inf
        # Why the last save failed, whether the member has yet to hear of that, and when it did.
        self._failure: SaveFailure | None = None
        self._is_failure_new = False
        self._failed_at = -math.inf
        # How often the whole job had failed to save when this replica last tried.
        self._earlier_failures = 0
        # The last step known to be saved, and when training began to go beyond it.
        self._unsaved_since: tuple[int, float] | None = None

    @property
    def saving_step(self) -> int:
        """Returns the step that is being written, or zero. Any thread may ask."""
        result = self._result
        return 0 if result and result.done() else self._step

    @property
    def is_backing_off(self) -> bool:
        """Returns whether the next try should wait.

        After the job's first failure another replica tries at once. The pause then starts at one
        second and doubles with each failure.
        """
        if not (self.member.failed_saves and self._earlier_failures):
            return False
        longest = _LONGEST_BACKOFF_AT_AN_ENDING if self._ending else _LONGEST_BACKOFF
        backoff = min(2 ** min(self._earlier_failures - 1, 16), longest)
        return time.monotonic() < self._failed_at + backoff

    def unsaved_seconds(self) -> float:
        """Returns for how long the steps since the last checkpoint have been in memory alone."""
        member, now = self.member, time.monotonic()
        saved_step, since = self._unsaved_since or (None, now)
        if saved_step != member.saved_step or 0 < member.step <= member.saved_step:
            self._unsaved_since = member.saved_step, (since := now)
        return round(now - since, 1)

    def go_on_from_snapshot(self, saved_step: int, unsaved_seconds: float) -> None:
        """Keeps the clock running, or a job that fails often would never save."""
        self._unsaved_since = saved_step, time.monotonic() - unsaved_seconds

    def loadable_step(self) -> int | None:
        """Returns the step of the checkpoint to go on from, if any. Call it on rank 0 only."""
        return self._storage.loadable_step()

    def oldest_step(self) -> int | None:
        """Returns the step of the oldest checkpoint, if any. Call it on rank 0 only."""
        return self._storage.oldest_step()

    def observe(self, plan: Plan) -> None:
        """Call for every plan, so that the timeout of an ending runs from its own first failure."""
        # A joiner takes the holders' clock on, or replicas that fail in turn would never save.
        quorum = plan.quorum
        if quorum.term and self.context.replica not in quorum.holders:
            current = (
                each for each in quorum.holder_reports if each.saved_step == quorum.saved_step
            )
            seconds = max((each.unsaved_seconds for each in current), default=0.0)
            self._unsaved_since = quorum.saved_step, time.monotonic() - seconds
        ending = plan.ending if isinstance(plan, FinalSave | Hold | Heal) else None
        if ending != self._ending:
            self._ending, self._give_up_at = ending, math.inf

    def poll(self) -> tuple[int, int]:
        """Returns the step that this rank is writing, and the last that it has saved or loaded.

        It tells the member of a save that has failed, and of a final save whose time is up.
        """
        member, now = self.member, time.monotonic()
        self._take_result(wait=False)
        if self._failure and self._is_failure_new:
            self._is_failure_new, self._failed_at = False, now
            member.record_failed_save(self._failure.reason[:_ERROR_CHARACTERS])
            if self._ending:
                self._give_up_at = min(self._give_up_at, now + self._timeout_for_last_error())
        if now >= self._give_up_at and member.failed_saves:
            member.give_up_final_save(self._ending)
        return self._step, self._saved_step

    def save(self, quorum: Quorum, ending: Ending | None) -> None:
        """Starts a checkpoint. For an ending it also waits for it."""
        self._earlier_failures = sum(member.failed_saves for member in quorum.members)
        # A quorum with no term cannot know that no later state exists.
        has_worked = self._try_to_save(ending, fenced=not quorum.term)
        if has_worked and ending:
            self.member.record_final_save(ending)

    def save_alone(self) -> str:
        """Saves a fenced checkpoint with no quorum. Returns why it gave up, or else nothing."""
        member, started = self.member, time.monotonic()
        intra_replica = self.context.intra_replica
        if not (member.settings.saves and member.step > member.saved_step):
            return ""
        while not self._try_to_save(Ending.STOP, fenced=True):
            if intra_replica.broadcast(
                time.monotonic() >= started + self._timeout_for_last_error()
            ):
                return intra_replica.broadcast(self._failure.reason if self._failure else "")
            with self.context.heartbeat(Phase.WAITING):
                time.sleep(_LONGEST_BACKOFF_AT_AN_ENDING)
        return ""

    def save_disputed(self, step: int) -> None:
        """Saves a state that the member has given up, while the tensors still hold it."""
        if self.member.settings.saves:
            with self.context.heartbeat(Phase.CHECKPOINT):
                self.algorithm.rewind()
                self._storage.save_disputed(step, tuple(self.streams.positions))

    def abandon(self, rollback: Rollback) -> None:
        """Sets the checkpoints aside that may be spoiled."""
        with self.context.heartbeat(Phase.CHECKPOINT):
            self._storage.abandon(rollback)
            self._forget_saves()
        if self.context.rank == 0:
            self.context.agent.send(
                WentBack(self.member.term, self.loadable_step() or 0, rollback.term)
            )

    def wait_for_staging(self) -> None:
        """Call before the state changes, since a save in the background may still read it."""
        if self.saving_step:
            with self.context.heartbeat(Phase.CHECKPOINT):
                self._storage.wait_for_staging()

    def before_heal(self) -> None:
        """Call before a heal or a snapshot brings a state, of which it may have saved nothing."""
        self._storage.wait_for_staging()
        self._forget_saves()
        if self.member.settings.has_audits:
            self._storage.ignore_past_rollbacks()

    def before_restore(self) -> None:
        if self.member.rollback and self.member.is_going_back:
            self.abandon(self.member.rollback)  # A member may have died before it did this.
        with self.context.heartbeat(Phase.RESTORE):
            self._storage.ignore_past_rollbacks()

    def load(self, step: int) -> LoadedCheckpoint | None:
        """Returns None, with the state untouched, if that checkpoint is damaged or gone."""
        self._take_result(wait=True)
        if loaded := self._storage.load(step):
            self._saved_step = loaded.step
        return loaded

    def _forget_saves(self) -> None:
        self._take_result(wait=False)
        self._saved_step = 0

    def _take_result(self, wait: bool) -> None:
        if self._result and (wait or self._result.done()):
            self._failure = self._result.result()
            self._is_failure_new = self._failure is not None
            if not self._failure:
                self._saved_step = self._step
            self._step, self._result = 0, None

    def _timeout_for_last_error(self) -> float:
        """Returns how long to keep trying. An operator can free a disk, but cannot mend a bug."""
        return self._final_save_timeout if self._failure and self._failure.is_disk_error else 0.0

    def _try_to_save(self, ending: Ending | None, fenced: bool) -> bool:
        """Returns whether it worked. That is known only for an ending, which waits for the save."""
        state = self.member.state_version
        assert state
        with self.context.heartbeat(Phase.CHECKPOINT):
            if not ending and (failure := self._storage.wait_unless_down(state.step)):
                self._failure, self._is_failure_new = failure, True
                return False
            if self.algorithm.rewind():
                self.member.drop_contributions()
            request = SaveRequest(
                state.step,
                tuple(self.streams.positions),
                state.term,
                ending,
                fenced,
                self.member.ledger.trusted_step,
                self._before_publishing,
            )
            self._take_result(wait=True)
            self._step = state.step
            self._result = self._storage.save(request)
        self._take_result(wait=False)
        return self.context.intra_replica.broadcast(not self._failure)

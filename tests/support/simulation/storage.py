"""Stands in for the checkpoints."""

from concurrent.futures import Future
from dataclasses import dataclass, replace

from greenlet import getcurrent

from simulation.model import History
from titan_elastic.protocol.messages import Ending, StateVersion
from titan_elastic.replica.storage import LoadedCheckpoint, SaveFailure

_ROUNDS_FOR_A_BACKGROUND_SAVE = 2


@dataclass(frozen=True)
class Checkpoint:
    history: History
    cursors: tuple
    positions: tuple[int, ...]
    is_final: bool
    is_fenced: bool
    ledger: str


class _Result(Future):
    """To wait for it is to end the save."""

    def __init__(self, storage):
        super().__init__()
        self._storage = storage

    def result(self):
        if not self.done():
            self._storage.conclude()
        return super().result()


class Storage:
    """Implements `Storage` on the job's dict of checkpoints, by the rules of `FolderStorage`.

    All ranks of a replica share one.
    """

    def __init__(self, process):
        self.process, self.disk = process, process.job.disk
        self._together = process.ranks.together
        # The request, the checkpoint and the result of the save that is under way.
        self._writing, self.rounds_left = None, 0
        self.has_failed = False
        self.ignore_past_rollbacks()

    def ignore_past_rollbacks(self):
        if getcurrent() is not self.process.ranks.second:
            self._past_rollbacks = len(self.process.job.rollbacks_on_disk)

    def wait_for_staging(self):
        pass

    def wait_unless_down(self, step):
        pass

    def loadable_step(self):
        assert getcurrent().rank == 0
        return max(self.disk, default=None)

    def oldest_step(self):
        assert getcurrent().rank == 0
        return min(self.disk, default=None)

    def abandon(self, rollback):
        self._together(("abandon", rollback), lambda: self._abandon(rollback))

    def _abandon(self, rollback):
        self.conclude()
        self.process.job.rollbacks_on_disk.append(rollback)
        for later in [each for each in self.disk if each > rollback.step]:
            del self.disk[later]

    def load(self, step):
        checkpoint = self._together(("load", step), lambda: self.conclude() or self.disk.get(step))
        if not checkpoint:  # It has been abandoned since the report.
            return None
        getcurrent().model.load(
            checkpoint.history, checkpoint.cursors, checkpoint.positions, checkpoint.ledger
        )
        return LoadedCheckpoint(step, checkpoint.positions, checkpoint.is_final)

    def save(self, request):
        call = "save", replace(request, before_publishing=None)
        return self._together(call, lambda: self._save(request))

    def _save(self, request):
        self.conclude()
        history, cursors, _, ledger = self.process.model.snapshot()
        is_final, result = request.ending is Ending.FINISH, _Result(self)
        new = Checkpoint(history, cursors, request.positions, is_final, request.fenced, ledger)
        self.process.job.check_checkpoint(request.step, new)
        if request.step == 0 or self.is_on_disk(request.step, new):
            self.has_failed = False
            result.set_result(None)
            return result
        self._writing, self.rounds_left = (request, new, result), _ROUNDS_FOR_A_BACKGROUND_SAVE
        if request.ending or not self.process.job.saves_in_background:
            self.conclude()
        return result

    def save_disputed(self, step, positions):
        self._together(("save_disputed", step), self._save_disputed)

    def _save_disputed(self):
        self.conclude()
        self.process.job.disputed.append(self.process.model.history)

    def is_on_disk(self, step, new):
        if not (newest := self.disk.get(self.loadable_step())):
            return False
        if newest.is_final:
            return new.is_fenced or not newest.is_fenced
        if new.is_final:
            return False
        if new.is_fenced:
            return newest.history.step >= step
        return newest.history.step == step and not newest.is_fenced

    def pass_a_round(self):
        self.rounds_left -= 1
        if self.rounds_left == 0:
            self.conclude()

    def conclude(self):
        """Ends the save that is under way, if any."""
        if self._writing:
            (request, new, result), self._writing = self._writing, None
            failure = self._publish(request, new)
            self.has_failed = bool(failure)
            result.set_result(failure)

    def _publish(self, request, new):
        step = request.step
        try:
            if self.process.replica in self.process.job.broken_disks:
                raise OSError("the disk is full")
            if new.is_final and self.process.job.has_broken_export:
                raise ValueError("the export failed")
            version = StateVersion(request.term, step, "")
            rollbacks = self.process.job.rollbacks_on_disk[self._past_rollbacks :]
            if any(each.spoils(version) for each in rollbacks):
                raise ValueError("the state may be spoiled")
            try:
                request.before_publishing(step)
            except OSError:
                if not request.ending:
                    raise
                new = replace(new, is_fenced=True)
        except (OSError, ValueError) as error:
            self.process.job.reached["failed save"] += 1
            return SaveFailure(str(error), isinstance(error, OSError))
        if not (new.is_fenced and step in self.disk):
            self.disk[step] = new
        self.process.job.reached["fenced save" if new.is_fenced else "save"] += 1
        return None

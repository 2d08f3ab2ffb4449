"""Decides that a job ends and with which outcome, and how long its trainers are waited for."""

from dataclasses import replace
from signal import Signals

from titan_elastic.controller.host import Host
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.replicas import Replicas
from titan_elastic.ipc.journal import JobState, Outcome, SaveStatus
from titan_elastic.job import checkpoint_index, events, places
from titan_elastic.job.places import Place

# How long the remaining processes get to exit once the job's work is done.
_EXIT_GRACE = 60.0


class JobEnding:
    """Sets the job's outcome.

    The first outcome stands. Only a stop gives way, to any other but the loss of the local agent.
    """

    def __init__(
        self, state: JobState, local: Host, replicas: Replicas, recorder: Recorder
    ) -> None:
        # Whether the controller has stopped waiting for processes to exit by themselves.
        self.is_abandoned = False
        self._state = state
        self._local = local
        self._replicas = replicas
        self._recorder = recorder
        self._next_signal_abandons = False

    def finish(self, checksum: int | None) -> None:
        """Ends the job because a replica has completed the training."""
        if self._can_change_outcome():
            self._end(Outcome("finished", 0))
            self.abandon_after_grace()
        assert self._state.outcome
        self._state.outcome.checksum = self._state.outcome.checksum or checksum

    def fail(self, reason: str, detail: str = "") -> None:
        """Ends the job as a failure. Its replicas still save what they have."""
        if self._can_change_outcome():
            self._end(Outcome("failed", 1, reason, detail))

    def stop_on_signal(self, signal: Signals) -> None:
        """Stops the job after a save. A second signal ends it without waiting for that.

        A scheduler's warning does not count, since its SIGTERM follows whatever the job does.
        """
        if signal is Signals.SIGUSR1:
            self._stop(signal.name, code=128 + signal)
        elif self._next_signal_abandons:
            self.is_abandoned = True
        else:
            self._next_signal_abandons = True
            self._stop(signal.name, code=128 + signal)

    def stop_for_lack_of_time(self) -> None:
        """Stops the job as the scheduler's warning signal would."""
        if not self._state.outcome:
            self._recorder.write(events.Warning(text="the scheduler is about to end the job"))
            self._stop(None, code=128 + Signals.SIGUSR1)

    def stop_on_request(self, without_checkpoint: bool) -> None:
        """Stops the job with exit code 0, so that a scheduler does not start it again."""
        self._state.is_stopped_by_operator = True
        self._state.may_end_unsaved |= without_checkpoint
        self._stop(None, code=0)
        if self._state.may_end_unsaved and self._state.saves.error:
            self.is_abandoned = True
        elif self._skips_last_save():  # Trainers that leave in good order always save.
            for incarnation in self._state.incarnations.values():
                self._replicas.remove_from_quorum(incarnation)

    def resume(self, outcome: Outcome) -> None:
        """Goes on with the ending that an earlier controller has begun."""
        self._end(outcome)
        if outcome.name == "finished":
            self.abandon_after_grace()

    def lose_local_agent(self, reason: str) -> None:
        """Ends the controller at once. The trainers save and exit by themselves."""
        self._state.outcome = self._state.outcome or Outcome("failed", 1, reason)
        self._state.outcome.has_orphans = True
        self.is_abandoned = True

    def save_failed(self, step: int, cause: str) -> None:
        """Notes a failed save. After `stop --without-checkpoint`, no other try is waited for."""
        self._state.saves.failed_step, self._state.saves.error = step, cause
        if self._state.may_end_unsaved:
            self.is_abandoned = True

    def dismiss_replicas(self) -> None:
        self._replicas.spares.make_way()
        for incarnation in self._state.incarnations.values():
            self._replicas.ask_to_leave(incarnation)

    def save_snapshot(self) -> bool:
        """Call once no trainer is left. Returns whether one is started, to save a snapshot."""
        state, saves = self._state, self._state.saves
        if self.is_abandoned or state.may_end_unsaved or saves.error:
            return False
        if not (state.job.saves_checkpoints and state.outcome and state.outcome.name != "finished"):
            return False
        if state.snapshot_step <= (saves.step or 0) or not self._replicas.start_to_save():
            return False
        text = (
            f"no trainer is left, so one starts to save the snapshot of step {state.snapshot_step}"
        )
        self._recorder.write(events.Warning(text=text))
        return True

    def abandon_after_grace(self) -> None:
        """Gives the remaining processes a last while to exit."""
        self._local.call_later(_EXIT_GRACE, self._abandon)

    def final_outcome(self) -> Outcome:
        """Returns the outcome of a job that has ended. An unsaved ending is a failure."""
        assert self._state.outcome
        job, saves, outcome = self._state.job, self._state.saves, self._state.outcome
        if not job.saves_checkpoints:
            return outcome
        judged = judge(outcome, saves, self._state.step, places.at(job.checkpoint_dir))
        return outcome if self._skips_last_save() and not saves.error else judged

    def _skips_last_save(self) -> bool:
        is_stopped = self._state.outcome is not None and self._state.outcome.name == "stopped"
        return is_stopped and self._state.may_end_unsaved and self._state.job.saves_checkpoints

    def _can_change_outcome(self) -> bool:
        return not self._state.outcome or self._state.outcome.name == "stopped"

    def _abandon(self) -> None:
        self.is_abandoned = True

    def _stop(self, signal_name: str | None, code: int) -> None:
        if not self._state.outcome:
            self._recorder.write(events.Stopping(signal=signal_name))
            self._end(Outcome("stopped", code))

    def _end(self, outcome: Outcome) -> None:
        self._state.outcome = outcome
        if outcome.name != "stopped":
            self._next_signal_abandons = True
        self.dismiss_replicas()


def judge(outcome: Outcome, saves: SaveStatus, last_step: int, folder: Place) -> Outcome:
    """Returns the outcome, as a failure if the last step is not saved (promise 7)."""
    # Both count, since trainers that are cut off cannot tell us, and a network disk may lag.
    on_disk = checkpoint_index.newest_step(folder)
    saves.step = max((step for step in (saves.step, on_disk) if step is not None), default=None)
    # A final export is more than a checkpoint, and one that we remember may have been deleted.
    is_missing = outcome.name == "finished" or last_step > (on_disk or 0)
    if last_step <= (saves.step or 0) and not (saves.error and is_missing):
        return outcome
    if outcome.has_orphans:
        loss = "the trainers are saving by themselves, which can take 10 minutes"
    elif on_disk == last_step:  # As a full checkpoint, where a final export was asked for.
        loss = f"the last save failed: {saves.error}"
    else:
        loss = ": ".join(filter(None, [f"step {last_step} is not saved", saves.error]))
    reason = "\n".join(filter(None, [outcome.reason, loss]))
    # A second signal keeps its own code. It asks for an end without a save.
    code = outcome.code if outcome.code and not saves.error else 1
    return replace(outcome, name="failed", code=code, reason=reason)

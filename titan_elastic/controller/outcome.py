"""How a job has ended. The exit code, the event log and the console all go by this."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from titan_elastic.job import checkpoint_index


@dataclass
class Outcome:
    """The result of one launch."""

    name: Literal["finished", "stopped", "failed"]
    # The controller's exit code.
    code: int
    # Why it failed, and the traceback or stack dump that goes with that.
    reason: str = ""
    detail: str = ""
    # The checksum of the final state, if this launch finished the job.
    checksum: int | None = None
    # Whether trainers may still be saving, and must be left to end by themselves.
    has_orphans: bool = False


@dataclass
class SaveStatus:
    """What the controller has heard of a job's checkpoints."""

    # The last checkpoint that this launch loaded or wrote.
    step: int | None = None
    # The last save that failed, and why. The error is empty once a later one has worked.
    failed_step: int = 0
    error: str = ""

    def judge(self, outcome: Outcome, last_step: int, folder: Path) -> Outcome:
        """Returns the outcome, as a failure if the last step is not saved (promise 7)."""
        # Both count, since trainers that are cut off cannot tell us, and a network disk may lag.
        on_disk = checkpoint_index.newest_step(folder)
        self.step = max((step for step in (self.step, on_disk) if step is not None), default=None)
        # A final export is more than a checkpoint, and one that we remember may have been deleted.
        is_missing = outcome.name == "finished" or last_step > (on_disk or 0)
        if last_step <= (self.step or 0) and not (self.error and is_missing):
            return outcome
        if outcome.has_orphans:
            loss = "the trainers are saving by themselves, which can take 10 minutes"
        elif on_disk == last_step:  # As a full checkpoint, where a final export was asked for.
            loss = f"the last save failed: {self.error}"
        else:
            loss = ": ".join(filter(None, [f"step {last_step} is not saved", self.error]))
        reason = "\n".join(filter(None, [outcome.reason, loss]))
        # A second signal keeps its own code. It asks for an end without a save.
        code = outcome.code if outcome.code and not self.error else 1
        return replace(outcome, name="failed", code=code, reason=reason)

"""How a job has ended. The exit code, the event log and the console all go by this."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass
class Outcome:
    name: str
    code: int
    reason: str = ""
    detail: str = ""
    checksum: int | None = None
    # Trainers may still be saving, and must be left to end by themselves.
    orphans: bool = False

    def unsaved(self, step: int, error: str, is_on_disk: bool) -> Self:
        """Returns this outcome as a failure, for a job that has not saved `step` (promise 7)."""
        if self.orphans:
            loss = "the trainers are saving by themselves, which can take 10 minutes"
        elif is_on_disk:  # As a full checkpoint, where a final export was asked for.
            loss = f"the last save failed: {error}"
        else:
            loss = f"step {step} is not saved: {error}" if error else f"step {step} is not saved"
        reason = "\n".join(filter(None, [self.reason, loss]))
        # A second signal keeps its own code. It asks for an end without a save.
        code = self.code if self.code and not error else 1
        return replace(self, name="failed", code=code, reason=reason)

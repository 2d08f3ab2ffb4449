"""Where a launch's time went. The parts always add up to its length."""

import math
from collections import defaultdict
from dataclasses import dataclass

TRAINING = "training"
START_UP = "start-up"
CHECKPOINTS = "checkpoints"
WAITING = "waiting"
DONE_AGAIN = "steps done again"
SHUTTING_DOWN = "shutting down"
NO_PROGRESS = "no progress"
BETWEEN_LAUNCHES = "between launches"
# A step that takes this many seconds more than two usual ones has stood still.
STALL = 60.0


@dataclass(eq=False)
class Account:
    """Time that had something wrong with it, and the full steps' worth of work done in it."""

    cause: str
    seconds: float = 0.0
    work: float = 0.0


class Accounts:
    def __init__(self) -> None:
        self.calm = Account(TRAINING)
        self.start_up = Account(START_UP)
        self.checkpoints = Account(CHECKPOINTS)
        self.waiting = Account(WAITING)
        self.stalls = Account(NO_PROGRESS)
        self.others: list[Account] = []
        self.steps_undone = 0
        self._fastest = math.inf

    def open(self, cause: str) -> Account:
        self.others.append(Account(cause))
        return self.others[-1]

    def charge(self, accounts: list[Account], seconds: float, work: float) -> None:
        """Splits the time between two commits evenly among what troubled it."""
        for account in accounts or [self.calm]:
            account.seconds += seconds / (len(accounts) or 1)
            account.work += work / (len(accounts) or 1)
        if work and seconds:
            self._fastest = min(self._fastest, seconds / work)

    @property
    def usual_step(self) -> float:
        """The mean time of a step with nothing wrong, or else that of the fastest."""
        if self.calm.work:
            return self.calm.seconds / self.calm.work
        return self._fastest if math.isfinite(self._fastest) else 0.0

    def is_stall(self, seconds: float, steps: int) -> bool:
        return bool(self.usual_step) and seconds > 2 * steps * self.usual_step + STALL

    def lost(self, account: Account) -> float:
        return max(0.0, account.seconds - account.work * self.usual_step)

    def by_cause(self) -> dict[str, float]:
        parts = defaultdict(float, {TRAINING: self.calm.seconds})
        for account in self.start_up, self.checkpoints, self.waiting, self.stalls, *self.others:
            lost = self.lost(account)
            parts[account.cause] += lost
            parts[TRAINING] += account.seconds - lost
        parts[DONE_AGAIN] = min(parts[TRAINING], self.steps_undone * self.usual_step)
        parts[TRAINING] -= parts[DONE_AGAIN]
        return parts

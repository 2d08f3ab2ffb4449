"""Splits a launch's wall time into training and the causes of lost time.

The time between two commits is charged to an account, together with the work done in it. Work is
counted in full steps. Whatever an account's time exceeds that work at the usual pace is lost. For
example, if steps usually take 1 s, then 3 steps in 5 s during a fault are 3 s of training and 2 s
lost to the fault. The parts always add up to the launch's length.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

# The causes that are not incidents. They are keys of `lost_seconds` in `status --json`.
TRAINING = "training"
START_UP = "start-up"
CHECKPOINTS = "checkpoints"
WAITING = "waiting"
DONE_AGAIN = "steps done again"
SHUTTING_DOWN = "shutting down"
NO_PROGRESS = "no progress"
BETWEEN_LAUNCHES = "between launches"
# A step has stalled if it takes this much longer than two usual ones.
STALL_SECONDS = 60.0


@dataclass(eq=False)
class TimeAccount:
    """The time that one cause has affected, and the work that was done in it all the same."""

    cause: str
    seconds: float = 0.0
    work: float = 0.0
    """In full steps. A step with half of its slots counts as 0.5."""


class TimeAccounts:
    """The accounts of one launch: a fixed one for each usual cause, and one for each incident."""

    def __init__(self) -> None:
        self.start_up = TimeAccount(START_UP)
        self.checkpoints = TimeAccount(CHECKPOINTS)
        self.waiting = TimeAccount(WAITING)
        self.stalls = TimeAccount(NO_PROGRESS)
        self.steps_undone = 0
        """Committed steps that a rewind or a later launch has dropped."""
        self._undisturbed = TimeAccount(TRAINING)
        self._incidents: list[TimeAccount] = []
        self._fastest_step_seconds = math.inf

    def open(self, cause: str) -> TimeAccount:
        """Returns a new account for an incident."""
        self._incidents.append(TimeAccount(cause))
        return self._incidents[-1]

    def charge(self, accounts: list[TimeAccount], seconds: float, work: float) -> None:
        """Splits the time between two commits evenly among `accounts`.

        With no accounts, nothing disturbed that time, and it counts towards the usual pace.
        """
        accounts = accounts or [self._undisturbed]
        for account in accounts:
            account.seconds += seconds / len(accounts)
            account.work += work / len(accounts)
        if work and seconds:
            self._fastest_step_seconds = min(self._fastest_step_seconds, seconds / work)

    @property
    def usual_step_seconds(self) -> float:
        """The mean time of an undisturbed step, or else that of the fastest step, or else 0."""
        if self._undisturbed.work:
            return self._undisturbed.seconds / self._undisturbed.work
        return self._fastest_step_seconds if math.isfinite(self._fastest_step_seconds) else 0.0

    def is_stall(self, seconds: float, steps: int) -> bool:
        """Returns whether `seconds` is far too long for so many steps."""
        usual = self.usual_step_seconds
        return bool(usual) and seconds > 2 * steps * usual + STALL_SECONDS

    def lost_seconds(self, account: TimeAccount) -> float:
        """Returns how much longer an account's work took than it would at the usual pace."""
        return max(0.0, account.seconds - account.work * self.usual_step_seconds)

    def seconds_by_cause(self) -> dict[str, float]:
        """Returns the time up to the last commit, split into `TRAINING` and the losses."""
        parts = defaultdict(float, {TRAINING: self._undisturbed.seconds})
        for account in self.start_up, self.checkpoints, self.waiting, self.stalls, *self._incidents:
            lost = self.lost_seconds(account)
            parts[account.cause] += lost
            parts[TRAINING] += account.seconds - lost
        parts[DONE_AGAIN] = min(parts[TRAINING], self.steps_undone * self.usual_step_seconds)
        parts[TRAINING] -= parts[DONE_AGAIN]
        return parts

"""Splits a launch's wall time into training and the causes of lost time.

The time between two commits is charged to an account, together with the work done in it. Work is
counted in full steps, of the size that the first has. Whatever an account's time exceeds that work
at the usual pace is lost. For example, if steps usually take 1 s, then 3 steps in 5 s during a
fault are 3 s of training and 2 s lost to the fault. The parts always add up to the launch's length.

The usual pace is kept for each size that the job has had, so running on fewer replicas by choice
loses nothing.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from titan_elastic.job.event_file import STALL_SECONDS

# The causes that are not incidents. They are keys of `lost_seconds` in `status --json`.
TRAINING = "training"
START_UP = "start-up"
CHECKPOINTS = "checkpoints"
WAITING = "waiting"
RESIZING = "resizing"
DONE_AGAIN = "steps done again"
SHUTTING_DOWN = "shutting down"
NO_PROGRESS = "no progress"
BETWEEN_LAUNCHES = "between launches"


@dataclass(eq=False)
class TimeAccount:
    """The time that one cause has affected, and the work that was done in it all the same."""

    cause: str
    seconds: float = 0.0
    work: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """In full steps, by the job's size at the time. A step with half of its slots counts as 0.5."""


class TimeAccounts:
    """The accounts of one launch: a fixed one for each usual cause, and one for each incident."""

    def __init__(self) -> None:
        self.start_up = TimeAccount(START_UP)
        self.checkpoints = TimeAccount(CHECKPOINTS)
        self.waiting = TimeAccount(WAITING)
        self.resizing = TimeAccount(RESIZING)
        self.stalls = TimeAccount(NO_PROGRESS)
        self.work_undone = 0.0
        """The work of the committed steps that a rewind or a later launch has dropped."""
        self.size = 0
        """The number of replicas that the job has when none is out. `charge` goes by it."""
        self._undisturbed: dict[int, TimeAccount] = {}
        self._incidents: list[TimeAccount] = []
        self._fastest_step_seconds: dict[int, float] = {}

    def open(self, cause: str) -> TimeAccount:
        """Returns a new account for an incident."""
        self._incidents.append(TimeAccount(cause))
        return self._incidents[-1]

    def charge(self, accounts: list[TimeAccount], seconds: float, work: float) -> None:
        """Splits the time between two commits evenly among `accounts`.

        With no accounts, nothing disturbed that time, and it counts towards the usual pace.
        """
        accounts = accounts or [self._undisturbed.setdefault(self.size, TimeAccount(TRAINING))]
        for account in accounts:
            account.seconds += seconds / len(accounts)
            account.work[self.size] += work / len(accounts)
        if work and seconds:
            fastest = self._fastest_step_seconds.get(self.size, math.inf)
            self._fastest_step_seconds[self.size] = min(fastest, seconds / work)

    @property
    def usual_step_seconds(self) -> float:
        """The usual time of a step at the job's present size, or 0 if that is not known."""
        return self._usual_seconds(self.size)

    def is_stall(self, seconds: float, work: float) -> bool:
        """Returns whether `seconds` is far too long for so much work."""
        usual = self.usual_step_seconds
        return bool(usual) and seconds > 2 * work * usual + STALL_SECONDS

    def lost_seconds(self, account: TimeAccount) -> float:
        """Returns how much longer an account's work took than it would at the usual pace."""
        usual = sum(work * self._usual_seconds(size) for size, work in account.work.items())
        return max(0.0, account.seconds - usual)

    def seconds_by_cause(self) -> dict[str, float]:
        """Returns the time up to the last commit, split into `TRAINING` and the losses."""
        undisturbed = sum((account.seconds for account in self._undisturbed.values()), 0.0)
        parts = defaultdict(float, {TRAINING: undisturbed})
        fixed = self.start_up, self.checkpoints, self.waiting, self.resizing, self.stalls
        for account in *fixed, *self._incidents:
            lost = self.lost_seconds(account)
            parts[account.cause] += lost
            parts[TRAINING] += account.seconds - lost
        parts[DONE_AGAIN] = min(parts[TRAINING], self.work_undone * self.usual_step_seconds)
        parts[TRAINING] -= parts[DONE_AGAIN]
        return parts

    def _usual_seconds(self, size: int) -> float:
        """Returns the mean time of an undisturbed step at a size, or else the least estimate."""
        means = {
            each: account.seconds / account.work[each]
            for each, account in self._undisturbed.items()
            if account.work[each]
        }
        if size in means:
            return means[size]
        # Fewer replicas are slower in proportion at worst, and more are no slower.
        estimates = [mean * max(1, other / max(1, size)) for other, mean in means.items()]
        if size in self._fastest_step_seconds:
            estimates.append(self._fastest_step_seconds[size])
        return min(estimates, default=0.0)

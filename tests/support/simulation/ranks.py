"""Keeps the ranks of a replica in step, and fails if one makes a call that the other does not.

The second rank is like one of tensor parallelism. It has a real session and the same data as the
first, but no share of the model's figures. It runs only when the first comes to a call that needs
both. The job sees the first alone.
"""

import sys

from greenlet import getcurrent


class RanksOutOfStep(BaseException):
    """Real ranks would hang here, or mistake each other's messages."""


class Ranks:
    """Stands in for the `IntraReplicaGroup` of all ranks of one replica."""

    def __init__(self, first):
        self.first, self.second = first, None
        # Whether the first rank has met an exception in a call that only it makes.
        self.has_raised_alone = False
        # The call in which the second rank waits and its values, or else what came of its last.
        self._waiting_in = self._values = None
        self._outcome = None

    @property
    def rank(self):
        return getcurrent().rank

    @property
    def size(self):
        return self.first.job.ranks

    def together(self, call, action=lambda: None, values=None):
        """Both ranks must pass an equal `call`. Both get what `action` gives on the first."""
        if self.second is None:
            return action()
        if getcurrent() is self.second:
            self._waiting_in, self._values = call, values
            self.first.switch()
            result, error = self._outcome
            if error:
                raise error
            return result
        self.let_the_second_catch_up()
        if call != self._waiting_in:
            raise RanksOutOfStep(f"rank 0 calls {call}, and rank 1 {self._waiting_in}")
        try:
            self._outcome = action(), None
        except Exception as error:
            self._outcome = None, error
            raise
        finally:
            self._waiting_in, self.second.now = None, self.first.now
        return self._outcome[0]

    def let_the_second_catch_up(self):
        if self.second is not None and self._waiting_in is None:
            self.second.switch()

    def gather(self, *values):
        if self.second is None:
            return [[value] for value in values]
        return self._gather(_caller(), values)

    def all(self, condition):
        return condition if self.second is None else all(*self._gather(_caller(), [condition]))

    def broadcast(self, value, expected=None):
        return value if self.second is None else self.together(_caller(), lambda: value)

    def all_have_raised(self):
        if self.second is not None and self.has_raised_alone:
            return False
        return self.together("all_have_raised", lambda: True)

    def _gather(self, caller, values):
        def pair_up():
            return list(zip(values, self._values, strict=True))

        return self.together((*caller, len(values)), pair_up, values)


def _caller():
    frame = sys._getframe(2)
    while frame.f_code.co_name in ("run_surveys", "_attempt"):
        frame = frame.f_back
    return frame.f_code.co_qualname, frame.f_lineno

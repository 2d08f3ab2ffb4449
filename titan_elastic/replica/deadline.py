"""Breaks off code on the main thread that takes too long."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The code may swallow the exception, as a destructor does.
_REPEAT_INTERVAL = 1.0


class Overdue(BaseException):
    """Not an `Exception`, or a loop that tries again after errors would swallow it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises `Overdue` in the block once its time is up. A C call may never let it.

    A signal and not a thread: one that was left behind could wake, and draw from the random
    generators in the middle of a step (promise 4).
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:  # The user has it.
        yield
        return
    is_inside = True

    def interrupt(*_: object) -> None:
        if is_inside:
            raise Overdue(f"it took more than {seconds:.0f} s")

    signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_INTERVAL)
        yield
    finally:
        is_inside = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

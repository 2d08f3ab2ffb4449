"""Breaks off code on the main thread that takes too long."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The exception is raised again at this interval, because a destructor would swallow it.
_REPEAT_INTERVAL = 1.0


class Overdue(BaseException):
    """The time is up. It is no `Exception`, so that a loop that retries cannot swallow it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises `Overdue` in the block once its time is up, unless it is stuck inside a C call.

    It uses SIGALRM, and does nothing if the user's code handles that. Running the block on a thread
    would not do: an abandoned thread could wake and draw from the random generators in the middle
    of a later step (promise 4).
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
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

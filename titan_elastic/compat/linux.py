"""Private. Process controls that Python's library lacks."""

import ctypes
import signal

# Asks a trainer to give up a read of its data. No scheduler sends this one.
BREAK_OFF_READ = int(signal.SIGRTMIN)

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_main_thread(pid: int, number: int) -> None:
    _LIBC.tgkill(pid, pid, number)


def ignore_preemption_signals() -> None:
    """From any thread, and over Monarch's own handler.

    A scheduler signals every process of a job, and trainers need the rest to leave in order.
    """
    for number in signal.SIGTERM, signal.SIGUSR1:
        _LIBC.signal(number, ctypes.c_void_p(signal.SIG_IGN))

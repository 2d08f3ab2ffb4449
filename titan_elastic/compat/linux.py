"""Linux's process controls that Python's library lacks, called through libc."""

import ctypes
import signal

# Asks a trainer to give up a read of its data. No scheduler sends this signal.
BREAK_OFF_READ = int(signal.SIGRTMIN)

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent dies, even if the parent is killed."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent dies.

    It can then still find that descendant, and wait for it.
    """
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_main_thread(pid: int, number: int) -> None:
    """Sends a signal to a process's main thread. `os.kill` lets the kernel pick any thread."""
    _LIBC.tgkill(pid, pid, number)


def ignore_preemption_signals() -> None:
    """Ignores SIGTERM and SIGUSR1, even where Monarch has set a handler.

    A scheduler signals every process of a job, and the trainers need the other processes while
    they leave. Unlike `signal.signal`, this may be called from any thread.
    """
    for number in signal.SIGTERM, signal.SIGUSR1:
        _LIBC.signal(number, ctypes.c_void_p(signal.SIG_IGN))

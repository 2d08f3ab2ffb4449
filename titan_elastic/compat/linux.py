"""Linux's calls that Python's library lacks, through libc, /proc and signals."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Asks a trainer to give up a read of its data. No scheduler sends this signal.
BREAK_OFF_READ = int(signal.SIGRTMIN)

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = 0x1000, 0x2000, 0x7FF
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2


class ProcessState(NamedTuple):
    """What the kernel tells of any process of this user's, and not only of a child."""

    # In clock ticks since the boot. It tells a process from a later one with the same id.
    started_at: int
    cpu_ticks: int
    # Whether a signal such as SIGSTOP has stopped it.
    is_stopped: bool
    # Whether all its threads have ended, and it only waits for its parent.
    has_exited: bool
    # As from `os.waitpid`, once it has exited. Some sandboxes always give zero.
    wait_status: int


def process_state(pid: int) -> ProcessState | None:
    """Returns None if there is no such process."""
    try:
        text = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # By their numbers in proc(5). The second is the name, which may have any character.
    fields = dict(enumerate(os.fsdecode(text).rpartition(")")[2].split(), start=3))
    return ProcessState(
        started_at=int(fields[22]),
        cpu_ticks=int(fields[14]) + int(fields[15]),
        is_stopped=fields[3] == "T",
        has_exited=fields[3] in "ZX" and int(fields[20]) <= 1,
        wait_status=int(fields.get(52, 0)),
    )


def signal_when_parent_dies(number: int) -> None:
    """Has the kernel send this process that signal, in place of any that was asked for before."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, number)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent dies, even if the parent is killed."""
    signal_when_parent_dies(signal.SIGKILL)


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


def refresh_attributes(descriptor: int) -> None:
    """Has a mount ask its server for the file's size. Reads end at the size that it has cached."""
    flags, result = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, ctypes.create_string_buffer(256)
    _LIBC.statx(descriptor, b"", flags, _STATX_BASIC_STATS, result)


def free_start_of_file(descriptor: int, size: int) -> None:
    """Gives back the room of a file's first bytes. The rest stays where it is."""
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    _LIBC.fallocate(descriptor, mode, ctypes.c_int64(0), ctypes.c_int64(size))


class ChildExits:
    """Becomes readable on SIGCHLD. Make it on the main thread, before the first child.

    So one `select` can wait for exits and for sockets. A pidfd would do that, but conda's builds of
    Python have no `os.pidfd_open`, and older kernels and some sandboxes lack the system call.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])  # A launcher may block it.

    def fileno(self) -> int:
        return self._reader

    def among(self, pids: Iterable[int]) -> list[int]:
        """Returns those of the children that have exited. The caller must still wait for them."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._reader, 1 << 16)
        options = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return [pid for pid in pids if os.waitid(os.P_PID, pid, options)]

    def close(self) -> None:
        """Puts the handling of signals back as it was. A forked child must call it."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        os.close(self._reader)
        os.close(self._writer)

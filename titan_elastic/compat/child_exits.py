"""Lets a process wait in one `select` for its children's exits and for its sockets.

A pidfd would do that, but conda's builds of Python have no `os.pidfd_open`, and older kernels and
some sandboxes lack the system call.
"""

import contextlib
import os
import signal
from collections.abc import Iterable


class ChildExits:
    """Becomes readable on SIGCHLD. Make it on the main thread, before the first child."""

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

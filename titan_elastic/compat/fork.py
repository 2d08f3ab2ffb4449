"""Separates a forked process from what it must not share with the trainer that forked it."""

import contextlib
import faulthandler
import fcntl
import gc
import os
import signal
import socket
import stat
from typing import NoReturn

from torch.distributed import ProcessGroup

from titan_elastic.compat.linux import die_with_parent

_STANDARD_STREAMS = 0, 1, 2
# A method of `ProcessGroup` communicates if its name has one of these words.
_COLLECTIVE_WORDS = "barrier", "broadcast", "reduce", "gather", "scatter", "toall", "send", "recv"


def detach_from_parent(parent: int, keep: socket.socket) -> None:
    """Call it first in the child. `keep` is its own connection, which its children do not get."""
    die_with_parent()
    if os.getppid() != parent:  # The parent died before that call.
        os._exit(1)
    gc.freeze()  # The destructors of the parent's process groups and GPU tensors must not run here.
    gc.enable()
    signal.set_wakeup_fd(-1)
    # A scheduler signals every process of a job, and the trainer needs this one while it leaves.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    faulthandler.register(signal.SIGUSR1, file=2)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (*_STANDARD_STREAMS, keep.fileno()):
            with contextlib.suppress(OSError):  # One was the listing's own.
                _unshare(descriptor, nothing)
    os.register_at_fork(after_in_child=keep.close)
    # The threads of the parent's process groups are missing here, so a collective would never end.
    for name in dir(ProcessGroup):
        if not name.startswith("__") and any(word in name for word in _COLLECTIVE_WORDS):
            setattr(ProcessGroup, name, _refuse_collective)


def _refuse_collective(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError("a process that was forked from a trainer cannot use its process groups")


def _unshare(descriptor: int, nothing: int) -> None:
    """Replaces a descriptor. Its number stays taken, since some object will still close it."""
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISSOCK(mode):
        # Or the trainer's peers would not notice when it closes its connections.
        os.dup2(nothing, descriptor)
    elif stat.S_ISREG(mode) and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
        # Or a read here would move the file's offset for the parent and its later children.
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, descriptor)
        os.close(own)

"""Keeps Python from shutting down beside Monarch's threads, which would abort the process.

Monarch's own exit handlers wait a second for them, and on a busy host that is too short. A job that
had succeeded would then end with "FATAL: exception not rethrown" (Monarch's issue 4749).
"""

import atexit
import contextlib
import threading
import time
from pathlib import Path

# A thread that is still there after this many seconds is blocked, and so does no harm.
_LONGEST_WAIT = 5.0
_POLL_INTERVAL = 0.01


def wait_for_monarch_at_exit() -> None:
    """Call it before Monarch is imported, since exit handlers run in reverse order."""
    atexit.register(_wait_for_threads)


def _wait_for_threads() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while _monarch_threads() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)


def _monarch_threads() -> list[str]:
    """Returns their names. Python knows those of its own threads, and Linux those of Rust's."""
    names = [thread.name for thread in threading.enumerate()]
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((task / "comm").read_text(errors="replace").strip())
    return [name for name in names if name.startswith(("monarch-actor", "monarch-pytokio"))]

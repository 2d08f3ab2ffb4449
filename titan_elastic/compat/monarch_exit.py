"""Keeps Python from shutting down beside Monarch's threads, which would abort the process.

Monarch's own exit handlers wait a second for them, and on a busy host that is too short. A job that
had succeeded would then end with "FATAL: exception not rethrown" (Monarch's issue 4749). If a
host is out of reach, the handlers also print a traceback that would pass for the job's.
"""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# A thread that is still there after this many seconds is blocked, and so does no harm.
_LONGEST_WAIT = 5.0
_POLL_INTERVAL = 0.01


def wait_for_monarch_at_exit() -> None:
    """Call it before Monarch is imported, since exit handlers run in reverse order."""
    atexit.register(_wait_for_threads)
    sys.unraisablehook = partial(_unless_monarch_timed_out, sys.unraisablehook)


def _unless_monarch_timed_out(show: Callable[[Any], object], failure: Any) -> None:
    is_monarchs = getattr(failure.object, "__module__", "").startswith("monarch.")
    if not (is_monarchs and failure.exc_type is TimeoutError):
        show(failure)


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

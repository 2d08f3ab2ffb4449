"""Sends a process's output to its log file. Trouble with that file never stops training."""

import contextlib
import io
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from titan_elastic.job import run_folder
from titan_elastic.job.run_folder import Warn

_CHECK_INTERVAL = 2.0
# It is set in a child of the fork server once its agent no longer copies its output.
AGENT_IS_GONE = threading.Event()


class _ErrorIgnoringFile(io.FileIO):
    """Drops what it cannot write, so that a `print` on a full disk does not raise in a step."""

    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            super().write(data)
        return len(data)


def print_line(text: str) -> None:
    """Prints a line with the time, as a worker and its agent do."""
    with contextlib.suppress(OSError):
        print(f"{time.strftime('%H:%M:%S')}  {text}", flush=True)


def log_to(path: Path, warn: Warn, once: threading.Event | None = None) -> None:
    """Appends this process's output, that of C libraries too, to a file.

    Until `once` is set, and while there can be no such file, the output goes where it went before.
    """

    def connect() -> None:
        run_folder.make_folder(path.parent, warn)
        descriptor = run_folder.open_to_write(path, warn)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)

    def keep_connected() -> None:
        """Makes a deleted log again. It would go on taking room, and nobody could read it."""
        if once:
            once.wait()
            with contextlib.suppress(OSError):
                connect()
        while True:
            time.sleep(_CHECK_INTERVAL)
            with contextlib.suppress(OSError):
                if not path.is_file():
                    connect()

    with contextlib.suppress(OSError):
        sys.stdout.flush()
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            _ErrorIgnoringFile(descriptor, "w", closefd=False),
            encoding=sys.stdout.encoding,
            errors="backslashreplace",
            write_through=True,
        )
        for descriptor in (1, 2)
    )
    try:
        if not once:
            connect()
    except OSError as error:
        warn(f"cannot write {path}: {error.strerror}. That process runs without a log")
    threading.Thread(target=keep_connected, name="log", daemon=True).start()

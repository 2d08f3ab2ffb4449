"""Copies a child's output from a local file to its log, so that no step waits for a mount."""

import asyncio
import contextlib
import os
import threading
from pathlib import Path
from typing import IO

from titan_elastic.compat.linux import free_start_of_file
from titan_elastic.job import run_folder
from titan_elastic.job.run_folder import Warn

_INTERVAL = 0.2
# How long the news of an exit waits for the last lines.
_LAST_LINES_SECONDS = 1.0
# So much of the end stays in the local file, for the account of a failure.
_KEPT_BYTES = 1 << 20


class LogCopier:
    """Has a thread of its own, which a mount that hangs may keep. Use it on the event loop."""

    def __init__(self, output: IO[bytes], log: Path, warn: Warn) -> None:
        """It begins at the present end of `output`."""
        self._loop, self._log, self._warn = asyncio.get_running_loop(), log, warn
        self._output = os.dup(output.fileno())
        self._copied = os.fstat(self._output).st_size
        self._descriptor: int | None = None
        self._has_warned = False
        self._is_ending, self._has_ended = threading.Event(), asyncio.Event()
        threading.Thread(target=self._keep_copying, name="log", daemon=True).start()

    def move_to(self, log: Path) -> None:
        self._log = log

    async def finish(self) -> None:
        """Call it once the child has exited."""
        self._is_ending.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_ended.wait(), _LAST_LINES_SECONDS)

    def _keep_copying(self) -> None:
        self._append(b"")
        is_last = False
        while not is_last:
            is_last = self._is_ending.wait(_INTERVAL)
            if os.fstat(self._output).st_size < self._copied:  # As by `open("/dev/stdout", "w")`.
                self._copied = 0
            while data := os.pread(self._output, _KEPT_BYTES, self._copied):
                self._append(data)
                self._copied += len(data)
                if self._copied > _KEPT_BYTES:
                    free_start_of_file(self._output, self._copied - _KEPT_BYTES)
        self._close_log()
        os.close(self._output)
        with contextlib.suppress(RuntimeError):  # The agent is ending.
            self._loop.call_soon_threadsafe(self._has_ended.set)

    def _append(self, data: bytes) -> None:
        """Drops what the disk refuses. A deleted log would still take room, so it is made anew."""
        try:
            if self._descriptor is None or not run_folder.is_at(self._descriptor, self._log):
                self._close_log()
                run_folder.make_folder(self._log.parent, self._tell)
                self._descriptor = run_folder.open_to_write(self._log, self._tell)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._tell(f"cannot write {self._log}: {error.strerror}. That process has no log")
            return
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]

    def _close_log(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _tell(self, text: str) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._warn, text)

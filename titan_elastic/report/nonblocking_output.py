"""Standard output and error that never make their writer wait, and never raise."""

import contextlib
import fcntl
import io
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

# Beyond this many bytes that wait for the reader, the oldest are left out.
_BACKLOG = 8 << 20
# At the exit a reader gets this many seconds for all, and is then given only the last bytes.
_CATCH_UP_SECONDS = 2.0
_LAST_BYTES = 32 << 10
# A reader that takes none of those for this many seconds is given up.
_READER_TIMEOUT = 10.0
_CHUNK = 512


class Outlet(io.TextIOBase):
    """A text stream whose own thread does the writing."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        self._descriptor, self._encoding = descriptor, encoding
        self._chunks: deque[bytes] = deque()
        # The bytes that are not written yet, those of the chunk being written included.
        self._waiting = 0
        self._has_gap = False
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="outlet", daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    @property
    def is_behind(self) -> bool:
        """Whether so much waits for the reader that optional output should be left out."""
        return self._waiting > _LAST_BYTES // 4

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        data = text.encode(self._encoding, "replace")  # Not every terminal speaks UTF-8.
        with self._changed:
            self._chunks += (data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK))
            self._waiting += len(data)
            self._cut_to(_BACKLOG)
            self._changed.notify_all()
        return len(text)

    def finish(self) -> None:
        """Waits until the last lines are out, unless nobody reads them."""
        with self._changed:
            if self._changed.wait_for(lambda: not self._waiting, _CATCH_UP_SECONDS):
                return
            self._cut_to(_LAST_BYTES)
            # A pipe can grow to take them, and keeps them for a reader who comes after the exit.
            with contextlib.suppress(OSError):
                size = fcntl.fcntl(self._descriptor, fcntl.F_GETPIPE_SZ)
                fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, size + 2 * _LAST_BYTES)
            while self._waiting and self._changed.wait(_READER_TIMEOUT):
                pass

    def _cut_to(self, size: int) -> None:
        while self._waiting > size and self._chunks:
            self._waiting -= len(self._chunks.popleft())
            self._has_gap = True

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                chunk, has_gap, self._has_gap = self._chunks.popleft(), self._has_gap, False
            with contextlib.suppress(OSError):  # It is closed, or a file on a full disk.
                if has_gap:
                    self._send(b"\nWARNING output that was not read in time is left out\n")
                self._send(chunk)
            with self._changed:
                self._waiting -= len(chunk)
                self._changed.notify_all()

    def _send(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


@contextlib.contextmanager
def outlets() -> Iterator[None]:
    """Puts an `Outlet` in the place of `sys.stdout` and `sys.stderr`."""
    # A standard descriptor that is closed would go to the next file that is opened.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    with contextlib.ExitStack() as stack:

        def wrap(stream: TextIO | None, descriptor: int) -> Any:
            if stream is None:
                return open(os.devnull, "w")
            if id(stream) not in (id(sys.__stdout__), id(sys.__stderr__)):
                return stream  # The calling program's own.
            with contextlib.suppress(OSError):
                stream.flush()
            outlet = Outlet(descriptor, stream.encoding)
            stack.callback(outlet.finish)
            return outlet

        out = wrap(sys.stdout, 1)
        # One outlet for both keeps their lines in order.
        is_shared = sys.stderr is sys.__stderr__ and os.path.sameopenfile(1, 2)
        errors = out if is_shared and isinstance(out, Outlet) else wrap(sys.stderr, 2)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            yield

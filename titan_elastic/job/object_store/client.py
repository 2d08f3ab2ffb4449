"""Sends requests to an object store through fsspec, and turns its failures into `OSError`."""

import contextlib
import io
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, NamedTuple

from titan_elastic.config import ConfigError

# The seconds for which a small request may hold its caller up. The libraries try for minutes.
_DEADLINE = 10.0
_PING_INTERVAL = 1.0
_BUFFER_BYTES, _LARGEST_READ = 8 << 20, 64 << 20


class Outage(OSError):
    """The store has failed a request, for a reason that may pass."""


class Listing(NamedTuple):
    # The size of each object.
    files: dict[str, int]
    prefixes: set[str]


class Client:
    """Keys are relative to its URL. In an outage requests fail at once, until a ping succeeds."""

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs  # Or every command would wait for it.

        try:
            # Other hosts write there too.
            self._fs, root = url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"{url} cannot be opened: {error}") from None
        self.url, self._root = url, root.rstrip("/")
        self._outage = ""

    def ping(self) -> None:
        """Raises OSError unless the store answers."""
        self.listing(".ping")

    def listing(self, prefix: str) -> Listing:
        """Returns what is right below a prefix."""
        listing, path = Listing({}, set()), self._path(prefix)
        with contextlib.suppress(FileNotFoundError):
            for each in self._call(lambda: self._fs.ls(path, detail=True)):
                parent, _, name = each["name"].rstrip("/").rpartition("/")
                if parent == path and each["type"] == "directory":
                    listing.prefixes.add(name)
                elif parent == path:
                    listing.files[name] = each["size"]
        return listing

    def keys_below(self, prefix: str) -> list[str]:
        """Returns all keys at any depth, without the prefix."""
        path = self._path(prefix)
        found = self._call(lambda: self._fs.find(path), deadline=None)
        return [key.removeprefix(f"{path}/") for key in found if key.startswith(f"{path}/")]

    def get(self, key: str) -> bytes:
        """Reads a small object."""
        return bytes(self._call(lambda: self._fs.cat_file(self._path(key))))

    def put(self, key: str, data: bytes = b"") -> None:
        deadline = _DEADLINE if len(data) < 1 << 20 else None
        self._call(lambda: self._fs.pipe_file(self._path(key), data), deadline)

    def open_to_read(self, key: str, size: int) -> io.BufferedReader:
        def read(start: int, end: int) -> bytes:
            path = self._path(key)
            return bytes(
                self._call(lambda: self._fs.cat_file(path, start=start, end=end), deadline=None)
            )

        return io.BufferedReader(_RangeReader(f"{self.url}/{key}", size, read), _BUFFER_BYTES)

    def copy(self, key: str, to: str) -> None:
        self._call(lambda: self._fs.cp_file(self._path(key), self._path(to)), deadline=None)

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(lambda: self._fs.rm_file(self._path(key)))

    def remove_below(self, prefix: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(lambda: self._fs.rm(self._path(prefix), recursive=True), deadline=None)

    def abort_uploads(self, prefix: str) -> None:
        """Frees the parts that a killed writer has left on S3. They are billed, but not listed."""
        if not hasattr(self._fs, "call_s3"):
            return
        bucket, key, _ = self._fs.split_path(self._path(prefix))

        def abort() -> None:
            found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/")
            for each in found.get("Uploads", ()):
                upload = {"Key": each["Key"], "UploadId": each["UploadId"]}
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, **upload)

        with contextlib.suppress(FileNotFoundError, PermissionError):  # It is a right of its own.
            self._call(abort, deadline=None)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _call(self, request: Callable[[], Any], deadline: float | None = _DEADLINE) -> Any:
        if outage := self._outage:
            raise Outage(outage)
        try:
            return _within(deadline, request)
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:  # Each library has exceptions of its own.
            self._outage = outage = f"{self.url} is out of reach: {error or type(error).__name__}"
            threading.Thread(target=self._await_return, daemon=True).start()
            raise Outage(outage) from None

    def _await_return(self) -> None:
        while self._outage:
            try:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    _within(_DEADLINE, lambda: self._fs.ls(self._path(".ping")))
                self._outage = ""
            except Exception:
                time.sleep(_PING_INTERVAL)


@cache
def client_for(url: str) -> Client:
    """Raises ConfigError if fsspec cannot open such a URL."""
    return Client(url)


def _within(deadline: float | None, request: Callable[[], Any]) -> Any:
    """A request cannot be cancelled, so one that is late goes on unheeded."""
    if deadline is None:
        return request()
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], deadline).done:
        raise TimeoutError(f"no answer in {deadline:g} s")
    return result.result()


class _RangeReader(io.RawIOBase):
    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.name, self._size, self._read, self._at = name, size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + min(len(buffer), _LARGEST_READ), self._size)
        data = self._read(self._at, end) if end > self._at else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_LARGEST_READ), b""))

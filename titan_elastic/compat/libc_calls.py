"""Takes over one library's calls of a function of libc.

Monarch, torchft and torch open their sockets in compiled code, and have no setting for who may
connect. A check that is added once a socket listens comes too late, and a preloaded library would
need a compiler. So the function's address is replaced in the library's own table of imports, which
the loader has filled in. No code is changed, and no other library is affected.
"""

import ctypes
import errno
import mmap
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mprotect.argtypes = c_void_p, c_size_t, c_int
_WORD = ctypes.sizeof(c_void_p)
_ARGUMENTS = {
    "accept4": (c_int, c_void_p, c_void_p, c_int),
    "bind": (c_int, c_void_p, c_uint),
    "connect": (c_int, c_void_p, c_uint),
    "getnameinfo": (c_void_p, c_uint, c_void_p, c_uint, c_void_p, c_uint, c_int),
}
_intercepted: set[tuple[str, str]] = set()


def admit_only(library: str, is_admitted: Callable[[socket.socket], bool]) -> None:
    """Has each other connection to the library's listeners closed before it sees a byte of it."""

    def accept(call: Callable[..., int], *arguments: Any) -> int:
        while (descriptor := call(*arguments)) >= 0:
            with _borrowed(descriptor) as connection:
                if is_admitted(connection):
                    break
            os.close(descriptor)
        return descriptor

    _intercept(library, "accept4", accept)


def prepare_sockets(
    library: str, function: str, prepare: Callable[[socket.socket, bytes], None]
) -> None:
    """Has `prepare` called before each "bind" or "connect", with the socket and its `sockaddr`."""

    def prepared(call: Callable[..., int], descriptor: int, address: int, length: int) -> int:
        with _borrowed(descriptor) as each:
            prepare(each, ctypes.string_at(address, length))
        return call(descriptor, address, length)

    _intercept(library, function, prepared)


def look_up_no_names(library: str) -> None:
    """Has the library get an address as a number, where it would ask DNS for its name."""

    def numeric(call: Callable[..., int], *arguments: Any) -> int:
        *others, flags = arguments
        return call(*others, flags | socket.NI_NUMERICHOST)

    _intercept(library, "getnameinfo", numeric)


def _intercept(library: str, function: str, replacement: Callable[..., int]) -> None:
    """`library` is how the file name of a loaded library begins. Only the first call counts."""
    if (library, function) in _intercepted:
        return
    prototype = ctypes.CFUNCTYPE(c_int, *_ARGUMENTS[function], use_errno=True)
    original = prototype((function, _LIBC))

    def call(*arguments: Any) -> int:
        try:
            return replacement(original, *arguments)
        except BaseException as error:  # ctypes would return any number, which passes for success.
            ctypes.set_errno(getattr(error, "errno", None) or errno.EIO)
            return -1

    callback = prototype(call)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # It must outlive this module.
    places = list(_places_of(_address_of(original), library))
    if not places:
        raise RuntimeError(f"cannot guard the sockets of {library}: it does not import {function}")
    for place, is_writable in places:
        _protect(place, mmap.PROT_READ | mmap.PROT_WRITE)
        c_void_p.from_address(place).value = _address_of(callback)
        if not is_writable:
            _protect(place, mmap.PROT_READ)
    _intercepted.add((library, function))


def _places_of(address: int, library: str) -> Iterator[tuple[int, bool]]:
    """Yields where the library's data has this address, and whether that page is writable."""
    word, is_past_code = address.to_bytes(_WORD, sys.byteorder), False
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, *_, path = line.split(maxsplit=5)
        if not path.rpartition("/")[2].startswith(library):
            continue
        if "x" in permissions:
            is_past_code = True
        elif is_past_code and "r" in permissions:
            start, end = (int(each, 16) for each in span.split("-"))
            data, at = ctypes.string_at(start, end - start), -1
            while (at := data.find(word, at + 1)) >= 0:
                if at % _WORD == 0:
                    yield start + at, "w" in permissions


def _protect(place: int, permissions: int) -> None:
    if _LIBC.mprotect(place - place % mmap.PAGESIZE, mmap.PAGESIZE, permissions):
        raise OSError(ctypes.get_errno(), "mprotect has failed")


def _address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Lends a library's socket to Python, which must neither close it nor change its mode."""
    was_blocking = os.get_blocking(descriptor)
    borrowed = socket.socket(fileno=descriptor)  # `setdefaulttimeout` would change the mode.
    try:
        yield borrowed
    finally:
        os.set_blocking(borrowed.detach(), was_blocking)

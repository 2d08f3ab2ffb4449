"""Closes torchft's lighthouse and torch's stores to whoever lacks the launch's secret.

Neither checks its clients. So their sockets get a key, with which the kernel signs each TCP segment
(RFC 2385) and drops those that are not signed. A stranger cannot even connect. Nor does a client
hear that a port is closed, so it must have a short timeout for connecting.

Until `use_secret` is called, as under torchrun, the other functions change nothing.
"""

import hmac
import socket
import struct
import sys

from titan_elastic.compat.libc_calls import look_up_no_names, prepare_sockets

_TCP_MD5SIG_EXT = 32
_FLAG_PREFIX = 1
# How an IPv4 address begins on an IPv6 socket, which torch's client tries first.
_MAPPED = bytes(10) + b"\xff\xff"

_key = b""
# The address of each store that this process uses, as it is in a `sockaddr`, by its role.
_stores: dict[str, bytes] = {}


def is_supported() -> bool:
    """Returns whether this kernel signs segments. Some sandboxes and FIPS mode do not."""
    try:
        with socket.socket() as probe:
            _set_key(probe, b"probe")
    except OSError:
        return False
    return True


def use_secret(secret: str) -> None:
    """Call it before this process serves or reaches a lighthouse or a store."""
    global _key
    import torchft.coordination  # noqa: F401  # It loads both libraries.

    if is_supported():
        _key = hmac.digest(secret.encode(), b"sockets", "sha256")
    prepare_sockets("_torchft.", "bind", _before_the_lighthouse_binds)
    prepare_sockets("_torchft.", "connect", lambda each, _: add_key(each))
    prepare_sockets("libtorch_cpu.", "connect", _before_torch_connects)
    # For its log, each client of a store looks its address up. A lost DNS packet would cost 5 s.
    look_up_no_names("libtorch_cpu.")


def add_key(each: socket.socket) -> None:
    """Gives a socket the key. Call it before the socket listens or connects."""
    if _key:
        _set_key(each, _key)


def expect_store(role: str, address: str) -> None:
    """Has torch use the key for the store at HOST:PORT, in place of the last one in this role.

    Its other connections, which are gloo's, have no key: signing would slow them many times over.
    """
    if _key:
        host, _, port = address.rpartition(":")
        _stores[role] = int(port).to_bytes(2) + socket.inet_aton(host)


def _before_the_lighthouse_binds(listener: socket.socket, address: bytes) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # See `reserve_port`.
    add_key(listener)


def _before_torch_connects(client: socket.socket, address: bytes) -> None:
    port = address[2:4]
    host = address[4:8] if client.family == socket.AF_INET else address[8:24].removeprefix(_MAPPED)
    if port + host in list(_stores.values()):
        add_key(client)


def _set_key(each: socket.socket, key: bytes) -> None:
    """Sets the key for all IPv4 peers, as a prefix of no bits."""
    peers = each.family.to_bytes(2, sys.byteorder)
    if each.family == socket.AF_INET6:
        peers += bytes(6) + _MAPPED
    option = struct.pack("128sBBHi80s", peers, _FLAG_PREFIX, 0, len(key), 0, key)
    each.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, option)

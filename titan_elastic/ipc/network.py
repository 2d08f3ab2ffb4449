"""Picks the interface that a process is bound to and advertised on. IPv4 only."""

import contextlib
import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from titan_elastic.config import ConfigError


@dataclass(frozen=True)
class Interface:
    """A network interface's name, and its IPv4 address."""

    name: str
    address: str

    def for_collectives(self) -> dict[str, str]:
        """Returns the environment variables that have gloo and NCCL use it."""
        # Without the "=", NCCL takes the name as a prefix, and ib1 also means ib10.
        return {"GLOO_SOCKET_IFNAME": self.name, "NCCL_SOCKET_IFNAME": f"={self.name}"}


LOOPBACK = Interface("lo", "127.0.0.1")


def find_interface(choice: str) -> Interface:
    """Returns the interface with this name, address or subnet, or raises ConfigError.

    Of several, with commas between them, the first that this host has counts. With no `choice` it
    is that of the default route, or else the only one that is not a loopback.
    """
    found = [
        Interface(name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    outward = [each.name for each in found if not each.address.startswith("127.")]
    wanted = choice or _default_route() or (outward[0] if len(outward) == 1 else "")
    for word in map(str.strip, wanted.split(",")):
        if match := next((each for each in found if _matches(word, each)), None):
            return match
        if word.startswith("127.") and "/" not in word:
            return Interface(LOOPBACK.name, word)
    known = ", ".join(f"{each.name} ({each.address})" for each in found)
    problem = f"{choice!r} is not an IPv4 interface here" if choice else "say which one to use"
    raise ConfigError(f"interface: {problem}. This host has {known}")


def find_controllers_interface(choice: str) -> Interface:
    """Returns the default one if this host, such as a login node, is not on that network."""
    try:
        return find_interface(choice)
    except ConfigError:
        with contextlib.suppress(ConfigError):
            return find_interface("")
        raise


def address_towards(host: str, port: int = 1) -> str:
    """Returns this host's address on the route to another. Raises OSError.

    This host's name may resolve to another interface, or to none.
    """
    family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as udp:
        udp.connect(target)  # This picks a route, and sends nothing.
        return str(udp.getsockname()[0])


def reserve_port(address: str) -> socket.socket:
    """Returns a socket that holds a free port, for a listener that sets SO_REUSEPORT.

    Only this user can then take the port. With SO_REUSEADDR anybody could, while nothing listens.
    """
    holder = socket.socket()
    holder.bind((address, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # Not before, so it is a free one.
    return holder


def _matches(word: str, interface: Interface) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(interface.address) in ipaddress.ip_network(word, strict=False)
    return word == interface.name


def _default_route() -> str | None:
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    return next((route[0] for route in routes if route[1] == route[7] == "00000000"), None)

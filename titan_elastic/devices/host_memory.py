"""Finds out whether a host has the memory for snapshots."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of cgroups, by its list of controllers: the files with the limit and the use, and
# the lines of memory.stat with the part of that which the kernel can free.
_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def format_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 1):.0f} MB"


def why_no_room(needed: int, held: int = 0) -> str:
    """Returns nothing if snapshots, which have `held` bytes already, may take `needed` in all.

    They get half of what is left, since checkpoints and data loaders may ask for more later.
    """
    free = min([psutil.virtual_memory().available, *_left_in_cgroups()]) + held
    if needed <= free // 2:
        return ""
    return (
        f"they need {format_bytes(needed)} of memory on {socket.gethostname()}, which is over half "
        f"of the {format_bytes(free)} that are free"
    )


def _left_in_cgroups() -> Iterator[int]:
    """Yields what is left under each limit that a scheduler or a container has set."""
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in _FILES:
                continue
            limit, use, caches = _FILES[controllers]
            for group in Path(name), *Path(name).parents:
                folder = _ALL_GROUPS / controllers / group.relative_to("/")
                # With no limit, the file says "max".
                with contextlib.suppress(OSError, ValueError):
                    left = int((folder / limit).read_text()) - int((folder / use).read_text())
                    rows = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield left + sum(int(rows.get(each, 0)) for each in caches)

"""Looks for signs of life in a process that stays long in one phase."""

import contextlib
from collections.abc import Collection

import psutil

# What counts as work between two looks, about a second apart. Heartbeats, logs and idle loader
# workers stay below these.
_CPU_SECONDS = 0.025
_BYTES = 32_000


class SignsOfLife:
    """Compares the CPU time and I/O of one process and its children from look to look."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu: dict[int, float] = {}
        self._bytes: dict[int, float] = {}

    def look(self, threads: Collection[int]) -> bool:
        """Returns whether it or its children have computed, read or written since the last look.

        Of its own threads, only the main one, autograd's and `threads` count for CPU time. Those
        of NCCL and of the GPU's runtime may spin whatever happens.
        """
        cpu: dict[int, float] = {}
        moved: dict[int, float] = {}
        awaits_disk = False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            for thread in process.threads():
                with contextlib.suppress(psutil.Error):
                    task = psutil.Process(thread.id)
                    awaits_disk |= task.status() == psutil.STATUS_DISK_SLEEP  # As in an fsync.
                    if thread.id in (self._pid, *threads) or task.name().startswith("pt_autograd"):
                        cpu[thread.id] = thread.user_time + thread.system_time
            children = process.children(recursive=True)
            for child in children:  # Compilers, loader workers and checkpoint writers.
                with contextlib.suppress(psutil.Error):
                    cpu[child.pid] = sum(child.cpu_times()[:4])
                    awaits_disk |= child.status() == psutil.STATUS_DISK_SLEEP
            for each in process, *children:
                # Some kernels keep no such counts.
                with contextlib.suppress(psutil.Error, AttributeError, ValueError, RuntimeError):
                    counts = each.io_counters()
                    moved[each.pid] = counts.read_chars + counts.write_chars
        has_worked = _growth(self._cpu, cpu) > _CPU_SECONDS or _growth(self._bytes, moved) > _BYTES
        self._cpu, self._bytes = cpu, moved
        return has_worked or awaits_disk


def _growth(before: dict[int, float], now: dict[int, float]) -> float:
    return sum(count - before.get(key, 0) for key, count in now.items())

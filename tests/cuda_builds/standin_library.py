"""Compiles the stand-in for CUDA and NCCL, and steers it from a process that has it preloaded."""

import ctypes
import math
import subprocess
from pathlib import Path

CUDA_ERROR = 1
REMOTE_ERROR = 6
FOREVER = math.inf


def compile_into(folder):
    library = folder / "standin.so"
    sources = sorted((Path(__file__).parent / "standin").glob("*.c"))
    # Under the driver's name it also answers when torch opens the driver by hand.
    options = ["-shared", "-fPIC", "-O1", "-Wall", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, "-o", library, *sources], check=True)
    return library


class Fate(ctypes.Structure):
    """What becomes of a call into NCCL. `standin/nccl.c` explains the fields."""

    _fields_ = (
        ("seconds", ctypes.c_double),
        ("result", ctypes.c_int),
        ("stuck", ctypes.c_int),
        ("error", ctypes.c_int),
    )


class StandIn:
    def __init__(self):
        self._library = ctypes.CDLL(None)
        self._fates = []  # The library keeps only their addresses.

    def next_init(self, **fate):
        self._library.standin_next_init(self._keep(fate))

    def next_collective(self, **fate):
        self._library.standin_next_collective(self._keep(fate))

    def set_last_error(self, text):
        self._library.standin_set_last_error(text.encode())

    def faults(self):
        """Returns how many calls have met a fate that was chosen here."""
        return self._library.standin_faults()

    def open_communicators(self):
        return self._library.standin_open_communicators()

    def has_context(self, device):
        return bool(self._library.standin_has_context(device))

    def _keep(self, fate):
        self._fates.append(Fate(**fate))
        return ctypes.byref(self._fates[-1])

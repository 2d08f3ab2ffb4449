"""Starts the doctor's probe processes, and sends them commands with a timeout."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Pipe
from typing import Any

# Seconds for each answer. Importing torch from a cold network disk can take a minute.
TIMEOUT = 120.0
OVER_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}


class ProbeFailed(Exception):
    """A probe has died, timed out or given a wrong answer."""


class ProbeProcess:
    """The doctor's handle on a process that runs `probe.Probe`."""

    def __init__(self, name: str, environment: dict[str, str]) -> None:
        self.name = name
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "titan_elastic.doctor.probe", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )

    def tell(self, *command: Any) -> None:
        """Sends the name of a method of `Probe` and its arguments, without waiting."""
        with contextlib.suppress(OSError):  # `answer` reports its death.
            self._connection.send(command)

    def answer(self) -> Any:
        """Returns the next answer. Kills the probe and raises `ProbeFailed` if none comes."""
        try:
            if self._connection.poll(TIMEOUT):
                return self._connection.recv()
            what = f"gave no answer in {TIMEOUT:g} s"
        except (EOFError, OSError):
            self.reap()
            what = f"ended with code {self._process.returncode}"
        self.kill()
        self._output.seek(0)
        last_lines = self._output.read().decode(errors="replace").strip().splitlines()[-10:]
        raise ProbeFailed("\n    ".join([f"{self.name} {what}", *last_lines]))

    def ask(self, *command: Any) -> Any:
        """Sends a command and returns its answer."""
        self.tell(*command)
        return self.answer()

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
            self._process.wait(10)

    def close(self) -> None:
        self.reap()
        self._connection.close()
        self._output.close()


@contextlib.contextmanager
def probe_processes(environment: dict[str, str]) -> Iterator[Callable[[str], ProbeProcess]]:
    """Yields a function that starts a probe with a given name, and kills them all at the end."""
    probes: list[ProbeProcess] = []

    def start(name: str) -> ProbeProcess:
        probes.append(ProbeProcess(name, environment))
        return probes[-1]

    try:
        yield start
    finally:
        for probe in probes:
            probe.kill()
        for probe in probes:
            probe.close()

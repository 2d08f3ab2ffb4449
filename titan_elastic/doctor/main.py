"""`titan-elastic doctor`: shows what this host has, and tries whether replicas can regroup on it.

Only child processes import torch, so a driver that hangs cannot hang the doctor.
"""

import contextlib
import ipaddress
import os
import platform
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from multiprocessing.connection import Pipe
from typing import Any

import psutil

from titan_elastic.config import ConfigError
from titan_elastic.devices import health, masks, rdma
from titan_elastic.devices.environment import NO_SCRATCH_RECLAIM, for_trainers
from titan_elastic.ipc.network import LOOPBACK

_PACKAGES = ("titan-elastic", "torch", "torchtitan", "torchft", "torchmonarch", "torchao")
_RESOLVE_TIMEOUT = 5.0
_REPLICAS = 3
# Seconds for each answer of a probe. Importing torch from a cold network disk can take a minute.
TIMEOUT = 120.0
OVER_LOOPBACK = LOOPBACK.for_collectives()
# Stands in for the missed heartbeats, and lets the survivors get stuck before they are told.
_NOTICE_DELAY = 0.3


class _Findings:
    """Prints each finding as it is made, and remembers whether any was a failure."""

    failed = False

    def ok(self, topic: str, text: str) -> None:
        self.show("ok", topic, text)

    def note(self, topic: str, text: str) -> None:
        self.show("note", topic, text)

    def fail(self, topic: str, text: str) -> None:
        self.show("FAIL", topic, text)

    def show(self, verdict: str, topic: str, text: str) -> None:
        self.failed |= verdict == "FAIL"
        print(f"{verdict:<5}{topic:<10}{text}", flush=True)


class ProbeFailed(Exception):
    """A probe has died, timed out or given a wrong answer."""


class ProbeProcess:
    """The doctor's handle on a process that runs `probe.ProbeServer`."""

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
        """Sends the name of a method of `ProbeServer` and its arguments, without waiting."""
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


def main(check_job: Callable[[Callable[[str, str, str], None]], None] | None = None) -> int:
    """Runs every check, and returns the exit code: 1 if any has failed.

    `check_job` comes last. It shows each finding as a verdict, a topic and a text.
    """
    findings = _Findings()
    vendor = masks.vendor()
    _check_versions(findings)
    _check_network(findings)
    findings.ok("vendor", vendor or "none: there is no sign of AMD's or NVIDIA's driver")
    _check_health(findings, vendor)
    topic = "masks"
    try:
        environment = _check_masks(findings, vendor)
        with probe_processes(environment | OVER_LOOPBACK) as start:
            topic = "devices"
            found = start("the device probe").ask("inspect")
            _check_devices(findings, vendor, found, environment)
            topic = "regroup"
            backend, gpus = found["backend"], len(found["devices"])
            # Each replica has a GPU of its own, unless there is only one.
            size = min(gpus, _REPLICAS) if backend == "nccl" and gpus > 1 else _REPLICAS
            outcome = try_regroup(start, found["store"], backend, size)
            way = found["library"] if backend == "nccl" else "gloo"
            shared = " on one GPU" if backend == "nccl" and gpus == 1 else ""
            findings.ok(topic, f"over {way}{shared}, {outcome}")
    except (ConfigError, ProbeFailed) as error:
        findings.fail(topic, str(error))
    try:
        if check_job:
            check_job(findings.show)
    except ConfigError as error:
        findings.fail("job", str(error))
    return int(findings.failed)


def _check_versions(findings: _Findings) -> None:
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            findings.fail("versions", f"{name} is not installed")
    findings.ok("versions", ", ".join(versions))


def _check_network(findings: _Findings) -> None:
    states = psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        addresses = [e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)]
        if addresses and (state := states.get(name)) and state.isup:
            speed = f", {state.speed} Mb/s" if state.speed > 0 else ""
            findings.ok("network", f"{name}: {' '.join(addresses)}, MTU {state.mtu}{speed}")
    if ports := rdma.active_ports():
        findings.ok("network", f"RDMA: {' '.join(ports)}")

    hostname = socket.gethostname()
    addresses = _resolve(hostname)
    # Never a failure: titan-elastic does not go by names, but other software on the host may.
    if not addresses:
        findings.note("hostname", f"{hostname} does not resolve")
    elif any(ipaddress.ip_address(address).is_loopback for address in addresses):
        findings.note("hostname", f"{hostname} resolves to loopback: {' '.join(addresses)}")
    else:
        findings.ok("hostname", f"{hostname} resolves to {' '.join(addresses)}")


def _resolve(hostname: str) -> list[str]:
    """Returns a name's addresses, or none if the lookup fails or times out."""
    addresses: set[str] = set()

    def look_up() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            addresses.update([str(entry[4][0]) for entry in socket.getaddrinfo(hostname, None)])

    thread = threading.Thread(target=look_up, daemon=True)  # getaddrinfo takes no timeout.
    thread.start()
    thread.join(_RESOLVE_TIMEOUT)
    return sorted(addresses)


def _check_health(findings: _Findings, vendor: masks.Vendor | None) -> None:
    if not vendor:
        findings.ok("health", "no GPU to check")
    elif not health.find_tool(vendor):
        findings.note("health", f"not checked: {vendor}-smi is not installed")
    elif problem := (found := health.check(vendor)).problem():
        findings.fail("health", problem)
    elif warnings := found.warnings():
        findings.note("health", "; ".join(warnings))
    else:
        findings.ok("health", f"{vendor}-smi reports no fault")


def _check_masks(findings: _Findings, vendor: masks.Vendor | None) -> dict[str, str]:
    """Returns the environment that trainers would get. Raises `ConfigError` for bad masks."""
    environment = for_trainers(dict(os.environ), vendor)
    given, settled = _masks_in(dict(os.environ)), _masks_in(environment)
    change = "" if given == settled else f"; trainers get {settled}"
    findings.ok("masks", f"{given or 'none set'}{change}")
    return environment


def _masks_in(environment: dict[str, str]) -> str:
    return " ".join(f"{name}={environment[name]}" for name in masks.MASKS if name in environment)


def _check_devices(
    findings: _Findings,
    vendor: masks.Vendor | None,
    found: dict[str, Any],
    environment: dict[str, str],
) -> None:
    """Judges `found`, the answer of `ProbeServer.inspect`, against what the host should have."""
    devices = found["devices"]
    if vendor and not devices:
        # Without a mask or another build to explain it, the driver or its permissions are wrong.
        unexplained = found["vendor"] == vendor and not _masks_in(environment)
        say = findings.fail if unexplained else findings.note
        say("devices", f"torch, built for {found['build']}, sees none of this host's GPUs")
    else:
        findings.ok("devices", f"torch, built for {found['build']}, sees {len(devices)} GPUs")
    for index, (description, float8) in enumerate(devices):
        findings.ok("devices", f"{index}: {description}, FP8 type {float8}")
    if len({float8 for _, float8 in devices}) > 1:
        findings.fail("devices", "the FP8 types differ; mask all GPUs but those of one type")
    if vendor == "amd" and devices and environment.get(NO_SCRATCH_RECLAIM) != "1":
        findings.note("devices", f"on older firmware, RCCL needs {NO_SCRATCH_RECLAIM}=1 to start")

    if found["warning"]:
        findings.note("backend", f'"auto" picks {found["backend"]}: {found["warning"]}')
    else:
        why = f"{found['library']} can abort a collective" if devices else "torch sees no GPU"
        findings.ok("backend", f'"auto" picks {found["backend"]}: {why}')


def try_regroup(start: Callable[[str], ProbeProcess], store: str, backend: str, size: int) -> str:
    """Sums over `size` replicas, kills the last inside a collective, and sums again without it.

    Returns a line on how that went. Raises `ProbeFailed` if a probe fails or a sum is wrong.
    """

    def start_replica(replica: int, device: int) -> ProbeProcess:
        probe = start(f"replica {replica}")
        # A shorter timeout than ours, so that the backend's own account of a failure gets out.
        probe.tell("prepare", replica, backend, device, TIMEOUT / 2)
        return probe

    def reduce(group: str) -> None:
        for probe in replicas.values():
            probe.tell("reduce", store, group, list(replicas))
        for probe in replicas.values():
            if not probe.answer():
                raise ProbeFailed(f"{probe.name} got a wrong sum {group} the kill")

    replicas = {replica: start_replica(replica, replica) for replica in range(size)}
    for probe in replicas.values():
        probe.answer()
    reduce("before")

    for probe in replicas.values():
        probe.tell("reduce_until_lost")
    for probe in replicas.values():
        probe.answer()
    dead, victim = replicas.popitem()
    victim.kill()
    killed_at = time.monotonic()
    time.sleep(_NOTICE_DELAY)
    for probe in replicas.values():
        probe.tell("lose", dead)
    for probe in replicas.values():
        probe.answer()

    who = f"the {len(replicas)} survivors"
    if len(replicas) == 1:  # Alone, it would make no new group.
        who = "the survivor and a replacement"
        replicas[size] = start_replica(size, dead)
        replicas[size].answer()
    reduce("after")
    seconds = time.monotonic() - killed_at
    return f"1 of {size} killed in a collective; {who} had the right sum {seconds:.1f} s later"

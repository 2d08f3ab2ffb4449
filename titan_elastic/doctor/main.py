"""`titan-elastic doctor`: shows what this host has, and tries whether replicas can regroup on it.

Only child processes import torch, so a driver that hangs cannot hang the doctor.
"""

import contextlib
import ipaddress
import os
import platform
import socket
import threading
from importlib import metadata
from typing import Any

import psutil

from titan_elastic.config import ConfigError
from titan_elastic.devices import health, masks
from titan_elastic.doctor.probe_process import OVER_LOOPBACK, ProbeFailed, probe_processes
from titan_elastic.doctor.regroup import try_regroup

_PACKAGES = ("titan-elastic", "torch", "torchtitan", "torchft", "torchmonarch", "torchao")
_RESOLVE_TIMEOUT = 5.0
_REPLICAS = 3


class _Findings:
    """Prints each finding as it is made, and remembers whether any was a failure."""

    failed = False

    def ok(self, topic: str, text: str) -> None:
        self._show("ok", topic, text)

    def note(self, topic: str, text: str) -> None:
        self._show("note", topic, text)

    def fail(self, topic: str, text: str) -> None:
        self.failed = True
        self._show("FAIL", topic, text)

    def _show(self, verdict: str, topic: str, text: str) -> None:
        print(f"{verdict:<5}{topic:<10}{text}", flush=True)


def main() -> int:
    """Runs every check, and returns the exit code: 1 if any has failed."""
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
    environment = masks.settle_masks(dict(os.environ), vendor)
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
    """Judges `found`, the answer of `Probe.inspect`, against what the host should have."""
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

    if found["warning"]:
        findings.note("backend", f'"auto" picks {found["backend"]}: {found["warning"]}')
    else:
        why = f"{found['library']} can abort a collective" if devices else "torch sees no GPU"
        findings.ok("backend", f'"auto" picks {found["backend"]}: {why}')

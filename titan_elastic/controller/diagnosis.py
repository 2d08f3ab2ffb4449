"""The part of `doctor` that tries a job's folder, and the network between its hosts.

It gets the hosts as a controller would, and each worker starts a probe in place of trainers.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import ssl
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import msgspec
import tyro

from titan_elastic.config import ConfigError, FaultTolerance
from titan_elastic.controller.launchers.base import Launcher, LauncherError, Request, WorkerAddress
from titan_elastic.controller.launchers.choose import open_launcher
from titan_elastic.ipc import tls
from titan_elastic.ipc.doctor_messages import Diagnose, LinkTried, ProbeStarted, TryLink
from titan_elastic.ipc.lease import Lease, greet
from titan_elastic.ipc.network import find_controllers_interface
from titan_elastic.ipc.worker_messages import Unavailable, Unfit
from titan_elastic.job import epochs, run_folder, run_lock
from titan_elastic.job.presence import Presence
from titan_elastic.job.spec import JobSource
from titan_elastic.version import __version__

# How long the hosts are waited for, and then each answer.
_HOSTS_SECONDS = 600.0
_ANSWER_SECONDS = 300.0
_POLL_INTERVAL = 0.5
# A link is pointed out if it has less than this part of the median rate.
_SLOW_PART = 0.5

# Takes a verdict, a topic and a text.
Show = Callable[[str, str, str], None]


@dataclass
class _JobSection:
    dump_folder: str = "./outputs"


@dataclass
class _Settings:
    """The keys that say where a job runs. Reading them all would take torch."""

    job: _JobSection = field(default_factory=_JobSection)
    fault_tolerance: FaultTolerance = field(default_factory=FaultTolerance)


@dataclass
class _Probe:
    name: str
    lease: Lease
    found: ProbeStarted


def diagnose(source: JobSource, show: Show) -> None:
    """Raises ConfigError if the job's settings cannot be read, or its launcher cannot work."""
    settings = _read(source)
    run_dir, section = Path(settings.job.dump_folder).absolute(), settings.fault_tolerance
    try:
        run_folder.check(run_dir)
    except (ConfigError, OSError) as error:
        text = run_lock.cannot_write(run_dir, error) if isinstance(error, OSError) else str(error)
        show("FAIL", "folder", text)
        return
    show("ok", "folder", f"{run_dir} can append, rename and list")
    if section.launcher != "local":
        asyncio.run(_Diagnosis(run_dir, section, show).run())


def _read(source: JobSource) -> _Settings:
    try:
        table = tomllib.loads(source.text)
        section = table.get("fault_tolerance", {})
        for key in {"launcher", "process_group", "batch_policy"}.intersection(section):
            section[key] = str(section[key]).strip().lower()
        if isinstance(networks := section.get("interface"), list):
            section["interface"] = ",".join(networks)
        in_file = msgspec.convert(table, _Settings, strict=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(str(error)) from None
    settings, _ = tyro.cli(_Settings, args=source.flags, default=in_file, return_unknown_args=True)
    return settings


class _Diagnosis:
    def __init__(self, run_dir: Path, section: FaultTolerance, show: Show) -> None:
        self._section, self._show = section, show
        name = f"doctor-{secrets.token_hex(4)}"
        self._folder = run_dir / f".{name}"
        self._task = Diagnose(__version__, section.interface, str(self._folder), name)

    async def run(self) -> None:
        section, address = (
            self._section,
            find_controllers_interface(self._section.interface).address,
        )
        replicas = section.replicas or section.group_size
        count = replicas and replicas * section.hosts_per_replica + section.spare_hosts
        if section.launcher == "hosts":
            count = len(section.hosts)
        elif section.launcher == "slurm" and "SLURM_JOB_ID" in os.environ:
            count = count or int(os.environ.get("SLURM_JOB_NUM_NODES", 0))
        if not count:
            raise ConfigError("set fault_tolerance.group_size, or list fault_tolerance.hosts")
        request = Request(
            self._folder.parent,
            "titan-elastic doctor",
            count,
            section.hosts,
            address,
            section.slurm_options,
            section.kubernetes_selector,
            worker_command=section.worker_command,
        )
        tls.make_authority()
        with contextlib.ExitStack() as stack:
            context = stack.enter_context(tls.identity(address)).context(ssl.Purpose.SERVER_AUTH)
            launcher = stack.enter_context(
                contextlib.closing(open_launcher(section.launcher, request))
            )
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            stack.callback(asyncio.create_task(self._keep_renewing()).cancel)
            probes = await self._start_probes(launcher, count, context)
            for probe in probes:
                stack.callback(probe.lease.close)
            await self._try_links(probes)

    async def _keep_renewing(self) -> None:
        presence = Presence(self._folder, print)
        while True:
            with contextlib.suppress(OSError):
                presence.renew()
            await asyncio.sleep(epochs.INTERVAL)

    async def _start_probes(
        self, launcher: Launcher, count: int, context: ssl.SSLContext
    ) -> list[_Probe]:
        starting: dict[WorkerAddress, asyncio.Task[_Probe | None]] = {}
        deadline, told = time.monotonic() + _HOSTS_SECONDS, set[str]()
        while len(starting) < count and time.monotonic() < deadline:
            try:
                workers, problems = await asyncio.to_thread(launcher.poll), launcher.problems
            except LauncherError as error:
                workers, problems = [], [str(error)]
            for text in set(problems) - told:
                told.add(text)
                self._show("note", "hosts", text)
            for worker in (each for each in workers if each not in starting):
                starting[worker] = asyncio.create_task(self._start_probe(worker, context))
            await asyncio.sleep(_POLL_INTERVAL)
        if len(starting) < count:
            self._show("FAIL", "hosts", f"only {len(starting)} of {count} have come")
        return [probe for probe in await asyncio.gather(*starting.values()) if probe]

    async def _start_probe(self, worker: WorkerAddress, context: ssl.SSLContext) -> _Probe | None:
        try:
            lease, _ = await greet(worker.address, worker.port, context)
            lease.send(self._task)
            answer = await lease.receive(ProbeStarted | Unavailable | Unfit, _ANSWER_SECONDS)
        except OSError as error:
            self._show("FAIL", "hosts", f"{worker.name}: no answer from its worker: {error}")
            return None
        if not isinstance(answer, ProbeStarted):
            lease.close()
            self._show("FAIL", "hosts", f"{worker.name}: {answer.reason}")
            return None
        self._show("ok", "hosts", f"{worker.name} would train over {answer.interface}")
        if not answer.sees_folder:
            self._show("FAIL", "folder", f"{worker.name}: {run_folder.unseen(self._folder.parent)}")
        return _Probe(worker.name, lease, answer)

    async def _try_links(self, probes: list[_Probe]) -> None:
        """Tries each host with the next, in a ring. A host has one link in use at a time."""
        backends = {self._section.process_group, *(probe.found.backend for probe in probes)}
        backend = "gloo" if "gloo" in backends else "nccl"
        pairs = list(pairwise(probes))
        last = [(probes[-1], probes[0])] if len(probes) > 2 else []
        results: list[tuple[str, LinkTried]] = []
        for batch in pairs[::2], pairs[1::2], last:
            results += await asyncio.gather(*(_try_link(*pair, backend) for pair in batch))
        rates = sorted(result.gb_per_second for _, result in results)
        for name, result in results:
            text = f"{name}: {result.gb_per_second:.3g} GB/s over {backend}"
            if result.error:
                self._show("FAIL", "link", f"{name}: {result.error}")
            elif result.gb_per_second < _SLOW_PART * rates[len(rates) // 2]:
                self._show("note", "link", f"{text}, under half of the others'")
            else:
                self._show("ok", "link", text)


async def _try_link(first: _Probe, second: _Probe, backend: str) -> tuple[str, LinkTried]:
    group = secrets.token_hex(4)

    async def take_part(replica: int, probe: _Probe) -> LinkTried:
        probe.lease.send(TryLink(first.found.store, group, replica, backend))
        try:
            tried: LinkTried = await probe.lease.receive(LinkTried, _ANSWER_SECONDS)
        except OSError as error:
            return LinkTried(error=f"the probe on {probe.name} is lost: {error}")
        return tried

    results = await asyncio.gather(take_part(0, first), take_part(1, second))
    return f"{first.name} and {second.name}", min(results, key=lambda each: each.gb_per_second)

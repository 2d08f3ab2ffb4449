"""Notices from a worker's host that the controller is lost, and starts an interim one there."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from enum import Enum, auto
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from titan_elastic.agent.processes import Forker, Processes
from titan_elastic.ipc import journal
from titan_elastic.ipc.agent_messages import (
    Attach,
    CloseChannel,
    Handover,
    JoinLaunch,
    StartProcess,
)
from titan_elastic.ipc.child_messages import LIGHTHOUSE, METRICS_WRITER, RunLighthouse
from titan_elastic.ipc.codec import encode
from titan_elastic.ipc.journal import JobState
from titan_elastic.ipc.network import reserve_port
from titan_elastic.job import epochs
from titan_elastic.job.code.archive import with_archive
from titan_elastic.job.epochs import Epoch, Sighting
from titan_elastic.job.presence import Presence
from titan_elastic.job.process_log import print_line

_INTERIM = "titan_elastic.controller.interim"
# For this long, the agent renews the epoch of an interim controller that has yet to start.
_START_SECONDS = 60.0


class Finding(Enum):
    """What the run folder tells a host that does not hear from its controller."""

    # The controller may be alive and still count on this host, or the folder cannot be read.
    WAIT = auto()
    CONTROLLER_LOST = auto()
    GIVEN_UP = auto()
    LAUNCH_IS_OVER = auto()


class ControllerWatch:
    """Looks at the run folder again and again. Call `look` on a thread."""

    def __init__(self, joined: JoinLaunch) -> None:
        self.joined = joined
        self.folder = Path(joined.launch.journal_dir)
        self.sighting = Sighting()
        self.journal: JobState | None = None
        # For how long the sighting has been the same.
        self._still_seconds = 0.0
        self._looked_at = time.monotonic()

    @property
    def epoch(self) -> Epoch | None:
        return self.sighting.epoch

    def look(self) -> Finding:
        before, launch_id = self.sighting, self.joined.launch.launch_id
        try:
            self.sighting = epochs.look(self.folder)
        except OSError:
            self.sighting = Sighting()
        # A pause of this host or of the file system is not held against the controller.
        seconds = min(time.monotonic() - self._looked_at, 4 * epochs.INTERVAL)
        self._looked_at = time.monotonic()
        self._still_seconds = self._still_seconds + seconds if self.sighting == before else 0.0
        if self.epoch and (self.epoch.launch_id != launch_id or self.sighting.has_ended):
            return Finding.LAUNCH_IS_OVER
        self.journal = journal.read(self.folder, launch_id)
        if not (self.journal and self.sighting.number):
            return Finding.WAIT
        is_lost = self._still_seconds > epochs.succession_seconds(self.joined.cluster.host_timeout)
        if any(host.instance == self.joined.instance for host in self.journal.hosts.values()):
            return Finding.CONTROLLER_LOST if is_lost else Finding.WAIT
        is_final = is_lost or self.journal.epoch == self.sighting.number
        return Finding.GIVEN_UP if is_final else Finding.WAIT


class Interim:
    """An interim controller's process, and its services, which come from the trainers' fork server.

    The lighthouse is started before the controller, which takes seconds to import Monarch.
    """

    @classmethod
    async def start(
        cls, watch: ControllerWatch, attach: Attach, forker: Forker, agent_socket: str
    ) -> Self | None:
        """Takes the next epoch. Returns None if another has it, or if the run folder refuses."""
        assert attach.epoch
        port_holder = reserve_port(attach.interface.address)
        epoch = replace(
            attach.epoch,
            number=watch.sighting.number + 1,
            host=watch.joined.name,
            lighthouse="{}:{}".format(*port_holder.getsockname()),
            is_interim=True,
        )
        with contextlib.suppress(OSError):
            if await asyncio.to_thread(epochs.take, watch.folder, epoch):
                attach = replace(attach, epoch=epoch, resume_after=None, is_interim=True)
                launch = replace(watch.joined.launch, lighthouse=epoch.lighthouse)
                return cls(watch, Handover(attach, launch, agent_socket), forker, port_holder)
        port_holder.close()
        return None

    def __init__(
        self, watch: ControllerWatch, handover: Handover, forker: Forker, port_holder: socket.socket
    ) -> None:
        assert watch.journal and handover.attach.epoch
        self.epoch = handover.attach.epoch
        self._presence = Presence(watch.folder, print_line, self.epoch.number)
        self._port_holder = port_holder
        self._renew_until = time.monotonic() + _START_SECONDS
        self._services = Processes(forker, shares_forker=True)
        run_dir = Path(watch.journal.job.run_dir)
        expected = tuple(each.replica for each in watch.journal.admitted)
        task = RunLighthouse.of(handover.launch, run_dir, self.epoch.number, expected)
        self._services.submit(StartProcess(LIGHTHOUSE, task, report_heartbeats=True))
        with tempfile.TemporaryFile() as message:
            message.write(encode(handover))
            message.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", _INTERIM],
                stdin=message,
                cwd=handover.attach.directory,
                env=with_archive(dict(os.environ), forker.archive),
            )

    def attach(self) -> Processes:
        """Returns the services to the controller, which renews its epoch itself from now on."""
        self._renew_until = 0.0
        return self._services

    async def look_after(self) -> None:
        """Call it several times a second."""
        if self._process.poll() is not None:
            self.dismiss()
        elif time.monotonic() < self._renew_until:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._presence.renew)

    def dismiss(self) -> None:
        """Ends the controller. Its lighthouse stays until the replicas have moved to the next."""
        if self._port_holder.fileno() < 0:
            return
        self._port_holder.close()
        self._process.kill()
        for name in LIGHTHOUSE, METRICS_WRITER:
            self._services.submit(CloseChannel(name))

"""One controller after another: takes an epoch, keeps it alive, and notices the next one."""

import asyncio
import contextlib
import shutil
import ssl
import threading
import time
from pathlib import Path
from typing import NamedTuple

from titan_elastic.config import ConfigError
from titan_elastic.controller.host import Inbox, SignalReceived
from titan_elastic.controller.preflight import CheckInterrupted
from titan_elastic.ipc import journal
from titan_elastic.ipc.journal import HostState, JobState
from titan_elastic.ipc.lease import greet
from titan_elastic.ipc.worker_messages import Greeting
from titan_elastic.job import epochs, presence, run_lock
from titan_elastic.job.epochs import Epoch, Sighting, TermRecordFile
from titan_elastic.job.presence import Presence
from titan_elastic.job.process_log import print_line
from titan_elastic.job.spec import JobSpec
from titan_elastic.protocol.messages import TermRecord

# The exit code of a controller whose job goes on without it.
STEPPED_DOWN = 3
# After a longer pause than this, as in a freeze, nothing is done before the folder has been read.
_TRUSTED_SECONDS = 1.0
# A controller whose event loop stands still for this long no longer renews its epoch.
_STUCK_SECONDS = 60.0
# How long a controller whose epoch is over gets to finish writing.
_HANDOVER_SECONDS = 1.5


class SteppedDown(Exception):
    """This controller must leave its job as it is. The text says why, for the user."""


class HeldEpoch:
    """Renews an epoch from a thread, since the event loop can be busy for seconds."""

    def __init__(self, folder: Path, epoch: Epoch) -> None:
        self.folder, self.epoch = folder, epoch
        # The least time between two renewals. See `epochs.minority_interval`.
        self.renewal_interval = 0.0
        # The first term that is known to have begun at this epoch's lighthouse, or zero.
        self.first_term = 0
        self._successor: Sighting | None = None
        self._looked_at = self._asked_at = _clock()
        self._record = TermRecordFile(folder, epoch.launch_id)
        self._is_closed = threading.Event()
        self._renewing = threading.Lock()
        self._presence = Presence(folder, print_line, epoch.number)
        with contextlib.suppress(OSError):
            self._presence.renew()
        threading.Thread(target=self._keep_renewing, name="epoch", daemon=True).start()

    def is_over(self, look_now: bool = False) -> bool:
        """Returns whether a later epoch has begun. Ask it before acting on the job."""
        self._asked_at = _clock()
        if look_now or self._asked_at - self._looked_at > _TRUSTED_SECONDS:
            self._look()
        return self._successor is not None

    def is_confirmed(self) -> bool:
        """Returns whether the run folder can be read now, and shows no later epoch."""
        asked_at = _clock()
        return not self.is_over(look_now=True) and self._looked_at >= asked_at

    def step_down_if_over(self, look_now: bool = False) -> None:
        if self.is_over(look_now):
            assert self._successor
            where = f" on {self._successor.epoch.host}" if self._successor.epoch else ""
            raise SteppedDown(f"this controller is replaced: another{where} has adopted the job")

    def close(self, has_ended: bool) -> None:
        """Stops renewing. Unless the launch has ended, its hosts then start a successor."""
        with self._renewing:
            self._is_closed.set()
        if has_ended:
            epochs.end(self.folder, self.epoch.number)
        elif self._successor:
            self._presence.close()

    def _look(self) -> None:
        started = _clock()
        with contextlib.suppress(OSError):
            if (sighting := epochs.look(self.folder)).number > self.epoch.number:
                self._successor = sighting
            elif sighting.number < self.epoch.number and not self._successor:  # It was deleted.
                epochs.take(self.folder, self.epoch)
            self._looked_at = max(self._looked_at, started)

    def _keep_renewing(self) -> None:
        renewed_at = _clock()
        while not (self._is_closed.wait(epochs.INTERVAL) or self._successor):
            self._look()
            with self._renewing:
                is_due = _clock() >= renewed_at + self.renewal_interval
                is_stuck = _clock() - self._asked_at > _STUCK_SECONDS
                if is_due and not (self._is_closed.is_set() or is_stuck or self._successor):
                    with contextlib.suppress(OSError):
                        self._presence.renew()
                    renewed_at = _clock()
            with contextlib.suppress(OSError):
                record = None if self.first_term else self._record.read()
                if record and record.epoch == self.epoch.number:
                    self.first_term = record.term


class LiveJob(NamedTuple):
    """A launch that has been found running."""

    epoch: Epoch
    # Whether it has a controller that does not give way.
    is_controlled: bool


async def find_live_job(
    job: JobSpec, inbox: Inbox, context: ssl.SSLContext
) -> tuple[int, LiveJob | None]:
    """Returns the number of the newest epoch, and its job if that is alive. Raises OSError.

    A launch that has not ended is watched for as long as its hosts would need to start a successor.
    Its hosts are then asked too, since this host's view of the folder may be out of date.
    """
    folder = presence.folder_of(Path(job.run_dir))
    first = latest = epochs.look(folder)
    for _ in range(
        int(epochs.longest_succession_seconds(job.cluster.host_timeout) / epochs.INTERVAL)
    ):
        if latest.has_ended:
            return latest.number, None
        if latest != first and latest.epoch:
            return latest.number, LiveJob(latest.epoch, not latest.epoch.is_interim)
        await pause(inbox, epochs.INTERVAL)
        latest = epochs.look(folder)
    if (epoch := latest.epoch) and (state := journal.read(folder, epoch.launch_id)):
        greetings = await asyncio.gather(*(_ask(each, context) for each in state.hosts.values()))
        if running := [each for each in greetings if each and each.launch_id == epoch.launch_id]:
            is_controlled = any(each.is_lent for each in running) and not epoch.is_interim
            return latest.number, LiveJob(epoch, is_controlled)
    return latest.number, None


async def pause(inbox: Inbox, seconds: float) -> None:
    """Waits for at most that long before a launch. Raises CheckInterrupted on a signal."""
    with contextlib.suppress(TimeoutError):
        delivery = await asyncio.wait_for(inbox.get(), seconds)
        if isinstance(delivery.message, SignalReceived):
            raise CheckInterrupted(128 + delivery.message.number)


async def _ask(host: HostState, context: ssl.SSLContext) -> Greeting | None:
    _, address, port, _ = host.worker
    with contextlib.suppress(OSError):
        lease, greeting = await greet(address, port, context)
        lease.close()
        return greeting
    return None


def check_adoption(run_dir: Path, job: LiveJob, own: Epoch) -> None:
    """Raises ConfigError unless the controller of `own` may take that job."""
    live = job.epoch
    if job.is_controlled:
        raise ConfigError(f"{run_lock.in_use(run_dir)}. Its controller is on {live.host}")
    advice = f"To start anew, first run: titan-elastic stop {run_dir}"
    if live.version != own.version:
        raise ConfigError(f"the job in {run_dir} runs titan-elastic {live.version}. {advice}")
    if live.command_digest != own.command_digest:
        raise ConfigError(
            f"the job in {run_dir} was launched with another TOML or other flags, and only the "
            f"same can adopt it. {advice}"
        )


def adopt(run_dir: Path, epoch: Epoch) -> tuple[HeldEpoch, JobState]:
    """Takes the folder from the controller before. Call it once `epoch` has begun."""
    held = HeldEpoch(presence.folder_of(run_dir), epoch)
    # That one removes its sign when it writes no more. While an interim one started, it had time.
    deadline = time.monotonic() + (0 if epoch.is_interim else _HANDOVER_SECONDS)
    with contextlib.suppress(OSError):
        while earlier := [each for each in presence.read(held.folder) if each.epoch < epoch.number]:
            if time.monotonic() >= deadline:
                presence.remove(held.folder, earlier)
                break
            time.sleep(0.05)
    if not (adopted := journal.read(held.folder, epoch.launch_id)):
        raise ConfigError(f"the journal in {held.folder} cannot be read")
    adopted.adopt(epoch.number)
    return held, adopted


def begin_launch(folder: Path, launch_id: str) -> None:
    """Makes the new launch's record of its terms, and removes what earlier launches have left."""
    for old in folder.glob("term-*"):
        shutil.rmtree(old, ignore_errors=True)
    for old in folder.glob("code-*"):
        with contextlib.suppress(OSError):
            old.unlink()
    TermRecordFile(folder, launch_id).create(TermRecord())


def _clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # Unlike `monotonic`, it counts a suspension.

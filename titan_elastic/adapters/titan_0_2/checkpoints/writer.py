"""Writes one checkpoint at a time, with its digests, and records how that went."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.components.checkpoint import CheckpointManager

from titan_elastic.adapters.titan_0_2.checkpoints.errors import Failure, save_failure
from titan_elastic.adapters.titan_0_2.checkpoints.files import take_digests
from titan_elastic.adapters.titan_0_2.checkpoints.folder import CheckpointFolder
from titan_elastic.config import ConfigError
from titan_elastic.ipc.trainer_messages import CheckpointSaved
from titan_elastic.job.checkpoint_index import CheckpointManifest
from titan_elastic.policy.hangs import OPEN_ENDED_TIMEOUT
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.identity import ReplicaIdentity


class Ranks:
    """A replica's ranks on a group of their own, so that a background thread can use it."""

    def __init__(self, is_used: bool) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        timeout = timedelta(seconds=OPEN_ENDED_TIMEOUT)
        is_needed = is_used and self.size > 1
        self._group = dist.new_group(backend="gloo", timeout=timeout) if is_needed else None

    def gather(self, value: Any) -> list[Any]:
        """Returns what every rank passed."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values


@dataclass
class Write:
    """One try at one checkpoint. Call `start` and then `conclude`, on all ranks."""

    manager: CheckpointManager
    folder: CheckpointFolder
    ranks: Ranks
    identity: ReplicaIdentity
    agent: AgentLink
    note: CheckpointManifest
    # Whether it is published under a name of its own. That may become so as it concludes.
    fenced: bool
    is_for_an_ending: bool
    before_publishing: Callable[[int], None]

    def __post_init__(self) -> None:
        self._workspace = self.folder.workspace(self.note.step, self.identity.incarnation_id)
        self._started = time.monotonic()
        self._earlier = sys.exception()
        self._failure: Failure | None = None
        self._writing: Future[Any] | None = None

    def start(self) -> None:
        """Writes the files, or in an async mode starts to."""
        manager = self.manager
        if self.ranks.rank == 0:
            shutil.rmtree(self._workspace, ignore_errors=True)
        self.ranks.gather(None)
        manager.folder, manager.save_future = str(self._workspace), None
        is_last = self.note.finished_steps is not None
        self._try(lambda: manager.save(self.note.step, last_step=is_last))
        self._writing = manager.save_future

    @property
    def is_in_background(self) -> bool:
        return self._writing is not None

    def conclude(self) -> Failure | None:
        """Waits for the files and publishes them. All ranks return the same, and none raises."""
        ranks, written = self.ranks, self.folder.written_in(self._workspace, self.note.step)
        try:
            if self._writing:
                self._try(self._writing.result)
                self.manager.staging = False  # Or a failed staging would raise in the next step.
            self._together(lambda: None)
            shares = self._together(lambda: take_digests(written, ranks.rank, ranks.size))
            self._together(lambda: None if ranks.rank else self._publish(shares))
        except RuntimeError as error:  # A rank is gone.
            self._failure = self._failure or save_failure(error, self._earlier, self._workspace)
        if ranks.rank == 0 and (self._failure or self.fenced):
            shutil.rmtree(self._workspace, ignore_errors=True)
        return self._failure

    def _try(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (Exception, CheckpointException) as error:
            self._failure = save_failure(error, self._earlier, self._workspace)
            return None

    def _together(self, action: Callable[[], Any]) -> list[Any]:
        """Runs `action` unless the save has failed, and shares its results and any failure."""
        result = None if self._failure else self._try(action)
        results, failures = zip(*self.ranks.gather((result, self._failure)), strict=True)
        # The others may have failed only for want of the rank that met the disk's error.
        self._failure = min(filter(None, failures), key=lambda f: not f.is_the_disks, default=None)
        return list(results)

    def _publish(self, shares: list[dict[str, tuple[int, str]]]) -> None:
        files = sorted(item for share in shares for item in share.items())
        note = msgspec.structs.replace(
            self.note,
            sizes={name: size for name, (size, _) in files},
            digests={name: digest for name, (_, digest) in files},
        )
        if not self.fenced:
            try:
                self.before_publishing(note.step)
            except OSError:
                if not self.is_for_an_ending:
                    raise
                self.fenced = True
        token = self.identity.incarnation_id if self.fenced else None
        news = self.folder.publish(self._workspace, note, fenced_as=token)
        seconds = time.monotonic() - self._started
        with contextlib.suppress(OSError):  # It is saved, even if nobody is left to tell.
            self.agent.send(CheckpointSaved(note.step, seconds, self.fenced))
            for text in news:
                self.agent.warn(text)


class Tidier:
    """Removes old checkpoints in the background, since that can take minutes."""

    def __init__(self, folder: CheckpointFolder, token: str) -> None:
        self._folder = folder
        self._token = token
        self._thread: threading.Thread | None = None
        self._step = 0

    def start(self, step: int) -> None:
        self.wait()
        self._step, self._thread = step, threading.Thread(target=self._tidy, daemon=True)
        self._thread.start()

    def wait(self, to_write: int = 0) -> None:
        """Waits for it to end, or only if it would remove the workspace of that step."""
        if self._thread and to_write <= self._step:
            self._thread.join()

    def _tidy(self) -> None:
        with contextlib.suppress(OSError, ConfigError):  # The next save tries again.
            self._folder.tidy(self._step, self._token)

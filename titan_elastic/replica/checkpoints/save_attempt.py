"""Writes one checkpoint into a workspace, computes its digests and publishes it."""

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from torch.distributed.checkpoint.api import CheckpointException

from titan_elastic.ipc.trainer_messages import CheckpointSaved
from titan_elastic.job import holds, places
from titan_elastic.job.checkpoint_index import DISPUTED, CheckpointManifest
from titan_elastic.replica.checkpoints.errors import explain_failed_save
from titan_elastic.replica.checkpoints.folder import CheckpointFolder
from titan_elastic.replica.checkpoints.group import CheckpointGroup
from titan_elastic.replica.checkpoints.integrity import FileDigest, digest_files
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.storage import SaveFailure, SaveRequest, Serializer


@dataclass(eq=False)
class SaveAttempt:
    """One try at one checkpoint. Call `start` and then `finish`, on all ranks."""

    context: RankContext
    group: CheckpointGroup
    folder: CheckpointFolder
    serializer: Serializer
    # The manifest to write, as yet without sizes and digests.
    manifest: CheckpointManifest
    request: SaveRequest
    # How many attempts this incarnation has made before.
    number: int
    # Whether it is one side of a dispute, and so is kept but not published.
    is_disputed: bool = False
    # Whether the controller is told of its success.
    is_announced: bool = True

    def __post_init__(self) -> None:
        self._incarnation_id = self.context.identity.incarnation_id
        self._workspace = self.folder.workspace(self.manifest.step, self._incarnation_id)
        if self.is_disputed:  # Another replica's clean-up must not find this one.
            self._workspace = self._workspace.with_name(f".{DISPUTED}{self._workspace.name}")
        owner = f"{self._incarnation_id}_{self.number}"
        self._written = self.folder.unpublished_path(self._workspace, self.manifest.step, owner)
        self._started = time.monotonic()
        # A replica may save while it handles an exception, which is then not why the save fails.
        self._unrelated_error = sys.exception()
        self._failure: SaveFailure | None = None
        # Whether it is published as fenced-N. On rank 0, `finish` sets this if it has to.
        self.fenced = self.request.fenced
        # Whether files were still being written when `start` returned.
        self.is_in_background = False
        # On rank 0, where a disputed checkpoint is kept.
        self.disputed_path = ""

    def start(self) -> None:
        """Writes the files, or in an async mode starts to. `finish` returns any failure."""
        if self.group.rank == 0 and isinstance(self._workspace, Path):
            places.remove(self._workspace)
        elif self.group.rank == 0:
            self._try(self._written.touch)
        if self.group.size > 1:  # A rank that raised alone would leave the others in a collective.
            self._try_on_all(self.serializer.rehearse)
        if self._failure:
            return
        step, is_export = self.manifest.step, self.manifest.weights_only
        self._try(lambda: self.serializer.write(self._written, step, is_export))
        self.is_in_background = self.serializer.is_writing_in_background()

    def finish(self) -> SaveFailure | None:
        """Waits for the files and publishes them. Returns the failure, if there was one.

        All ranks return the same, and none raises. It may run on a background thread.
        """
        rank, ranks = self.group.rank, self.group.size
        try:
            if self.is_in_background:
                self._try(self.serializer.wait_for_write)
            self._try_on_all(lambda: None)  # Every rank learns whether all files are written.
            digests = self._try_on_all(lambda: digest_files(self._written, rank, ranks))
            self._try_on_all(lambda: self._publish(digests) if rank == 0 else None)
        except RuntimeError as error:  # A rank is gone.
            self._failure = self._failure or self._explain(error)
        if rank == 0 and (self._failure or self.fenced or self.is_disputed):
            places.remove(self._written)  # In a store, a clean-up may have taken its name away.
            places.remove(self._workspace)
        elif rank == 0 and isinstance(self._workspace, Path):
            # If it holds a checkpoint that was replaced, the clean-up removes it.
            with contextlib.suppress(OSError):
                self._workspace.rmdir()
        return self._failure

    def _try(self, action: Callable[[], Any]) -> Any:
        """Returns what `action` returns. If it raises, records the failure and returns None."""
        try:
            return action()
        except (Exception, CheckpointException) as error:
            self._failure = self._explain(error)
            return None

    def _try_on_all(self, action: Callable[[], Any]) -> list[Any]:
        """Runs `action` unless the save has failed, and returns each rank's result.

        Afterwards, all ranks have recorded the same failure, or none.
        """
        result = None if self._failure else self._try(action)
        results, failures = zip(*self.group.gather((result, self._failure)), strict=True)
        # A disk error comes first, because the other ranks may have failed only as a consequence.
        self._failure = min(filter(None, failures), key=lambda f: not f.is_disk_error, default=None)
        return list(results)

    def _explain(self, error: BaseException) -> SaveFailure:
        return explain_failed_save(
            error, self._unrelated_error, self._workspace, self.folder.options.is_safety_only
        )

    def _publish(self, digests_by_rank: list[list[FileDigest]]) -> None:
        files = sorted(chain.from_iterable(digests_by_rank))
        manifest = msgspec.structs.replace(
            self.manifest,
            sizes={file.name: file.size for file in files},
            digests={file.name: file.digest for file in files},
        )
        if self.is_disputed:
            kept = self.folder.keep_disputed(self._written, manifest, self.context.replica)
            self.disputed_path = str(kept)
            return
        if not self.fenced:
            try:
                self.request.before_publishing(manifest.step)
            except OSError:
                if not self.request.ending:
                    raise
                self.fenced = True  # This may be the only copy of the state (promise 7).
        if self.folder.is_spoiled(self.request.term, manifest.step):
            raise ValueError("an audit has found that this state may be spoiled")
        fenced_by = self._incarnation_id if self.fenced else None
        if self.folder.options.has_hook and self.is_announced:
            holds.hold_for_the_controller(self.folder.options.run_dir, manifest.step)
        path, warnings = self.folder.publish(self._written, manifest, fenced_by)
        seconds = time.monotonic() - self._started
        with contextlib.suppress(OSError):  # The save has worked, even if the agent is gone.
            if self.is_announced:
                self.context.agent.send(CheckpointSaved(manifest.step, seconds, self.fenced, path))
            for warning in warnings:
                self.context.agent.warn(warning)

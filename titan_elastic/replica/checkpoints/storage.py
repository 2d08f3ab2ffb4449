"""The `Storage` that keeps checkpoints in a folder which all hosts can reach."""

import contextlib
import itertools
import threading
from concurrent.futures import Future, wait
from dataclasses import replace

import msgspec

from titan_elastic.config import ConfigError
from titan_elastic.ipc.trainer_messages import (
    CheckpointFailed,
    CheckpointSaved,
    TrainingFailed,
    Warned,
)
from titan_elastic.job import places
from titan_elastic.job.checkpoint_index import (
    AT_ENDING,
    BY_CONFIG,
    PUBLISHED,
    CheckpointManifest,
    Damaged,
    check_sizes,
    read_manifest,
)
from titan_elastic.job.object_store.client import Outage
from titan_elastic.job.object_store.path import StorePath
from titan_elastic.protocol.messages import Ending, Rollback
from titan_elastic.replica.checkpoints.cleanup import BackgroundCleanup
from titan_elastic.replica.checkpoints.errors import describe_error
from titan_elastic.replica.checkpoints.folder import CheckpointFolder
from titan_elastic.replica.checkpoints.group import CheckpointGroup
from titan_elastic.replica.checkpoints.loader import CheckpointLoader
from titan_elastic.replica.checkpoints.options import CheckpointOptions
from titan_elastic.replica.checkpoints.save_attempt import SaveAttempt
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.storage import (
    LoadedCheckpoint,
    SaveFailure,
    SaveRequest,
    SaveResult,
    Serializer,
)

_PING_INTERVAL = 2.0


class FolderStorage:
    """Implements `Storage`. `replica/storage.py` says what the methods do.

    Construct it on all ranks, because it makes a process group.
    """

    def __init__(
        self, context: RankContext, options: CheckpointOptions, serializer: Serializer, slots: int
    ) -> None:
        self._context = context
        self._options = options
        self._serializer = serializer
        self._folder = CheckpointFolder(options)
        self._group = CheckpointGroup(True)
        self._cleanup = BackgroundCleanup(self._folder, context.identity.incarnation_id)
        self._loader = CheckpointLoader(context.agent, self._group, self._folder, serializer, slots)
        self._background_save: SaveResult | None = None
        self._attempts = itertools.count()
        self.ignore_past_rollbacks()

    def wait_unless_down(self, step: int) -> SaveFailure | None:
        folder, save, failure = self._options.path, self._background_save, None
        if not (save and isinstance(folder, StorePath)):
            return None
        try:
            while self._context.rank == 0 and not save.done():
                folder.client.ping()
                wait([save], _PING_INTERVAL)
        except OSError as error:
            failure = SaveFailure(describe_error(error), is_disk_error=True)
            self._report(step, failure, is_final=False)
        return self._context.intra_replica.broadcast(failure)

    def wait_for_staging(self) -> None:
        try:
            self._serializer.wait_for_staging()
        except Exception:  # The background save fails with the same error, and reports it.
            self._wait_for_save()

    def loadable_step(self) -> int | None:
        return self._loader.loadable_step()

    def oldest_step(self) -> int | None:
        try:
            return self._folder.oldest_step()
        except Outage:  # Every audit asks, so it cannot wait. A rollback does.
            return 0
        except OSError:
            return None

    def ignore_past_rollbacks(self) -> None:
        if self._context.rank == 0:
            self._folder.ignore_past_rollbacks()

    def abandon(self, rollback: Rollback) -> None:
        self.close()
        while self._context.rank == 0:
            try:
                for warning in self._folder.abandon(rollback):
                    self._context.agent.warn(warning)
                return
            except Outage as outage:  # If the replicas died, a spoiled checkpoint would be loaded.
                self._loader.pause_for(outage)

    def load(self, step: int) -> LoadedCheckpoint | None:
        self._wait_for_save()
        try:
            return self._loader.load(step)
        except ConfigError as refusal:
            # A replacement would be refused too, so the controller must not start one.
            self._context.send_from_rank_0(TrainingFailed(str(refusal)))
            raise

    def save(self, request: SaveRequest) -> SaveResult:
        self._wait_for_save()
        options, step, ending = self._options, request.step, request.ending
        cause, finishes_job = BY_CONFIG, ending is Ending.FINISH
        if self._group.rank == 0 and (options.is_safety_only or not finishes_job):
            cause = self._folder.cause_of(step, bool(ending), self._context.agent.requested_save)
        manifest = msgspec.structs.replace(
            self._manifest(request),
            weights_only=finishes_job and options.ends_with_export,
            finished_steps=options.steps if finishes_job else None,
            cause=cause,
        )
        result: SaveResult = Future()
        if manifest.weights_only:
            result.set_result(self._export(manifest, request))
        elif self._can_skip(manifest, request.fenced):
            if self._group.rank == 0 and not request.fenced:
                self._folder.record_cause(step, cause)
            result.set_result(None)
        elif (attempt := self._start(manifest, request)).is_in_background and not ending:
            self._background_save = result
            threading.Thread(target=self._finish, args=(attempt, result), daemon=True).start()
        else:
            self._finish(attempt, result)
        return result

    def save_disputed(self, step: int, positions: tuple[int, ...]) -> str:
        self._wait_for_save()
        request = SaveRequest(step, positions)
        try:
            attempt = self._start(self._manifest(request), request, is_disputed=True)
            failure = attempt.finish()
        except RuntimeError as error:  # A rank is gone.
            failure = SaveFailure(describe_error(error), is_disk_error=False)
        path = "" if failure else attempt.disputed_path
        outcome = (
            f"could not be saved: {failure.reason}"
            if failure
            else f"is kept as {path}. To go on from it, rename it to {PUBLISHED}-{step}"
        )
        text = f"the state that replica {self._context.replica} has at step {step} {outcome}"
        with contextlib.suppress(OSError):  # The agent may be gone.
            self._context.send_from_rank_0(Warned(text))
        return path

    def close(self) -> None:
        """Waits for any background save and clean-up."""
        self._wait_for_save()
        self._cleanup.wait()

    def _wait_for_save(self) -> None:
        if self._background_save:
            self._background_save.result()

    def _manifest(self, request: SaveRequest) -> CheckpointManifest:
        options = self._options
        return CheckpointManifest(
            step=request.step,
            run=options.launch_id,
            positions=list(request.positions),
            request=options.request,
            command=dict(options.command),
            code=dict(options.code),
            batch_ramp=list(options.batch_ramp),
            skip_batches=list(options.batches.skipped),
        )

    def _can_skip(self, manifest: CheckpointManifest, fenced: bool) -> bool:
        """Returns rank 0's answer to `_is_on_disk`, on all ranks."""
        is_on_disk = self._group.rank == 0 and self._is_on_disk(manifest, fenced)
        if is_on_disk and not fenced:
            self._announce_again(manifest.step)
        return bool(self._context.intra_replica.broadcast(is_on_disk))

    def _announce_again(self, step: int) -> None:
        """Its writer may have died just after publishing it, or missed the store's answer."""
        path, launch_id = self._folder.published_path(step), self._options.launch_id
        with contextlib.suppress(OSError, ConfigError, Damaged):
            found = read_manifest(path)
            if (
                found
                and found.run == launch_id
                and (found.finished_steps or not found.weights_only)
            ):
                if isinstance(path, StorePath):
                    path.publish_metadata()
                self._context.agent.send(CheckpointSaved(step, 0.0, False, places.files_of(path)))

    def _is_on_disk(self, wanted: CheckpointManifest, fenced: bool) -> bool:
        """Returns whether the folder already has what this save would add to it."""
        if wanted.step == 0:  # Nothing has been trained.
            return True
        try:
            if wanted.weights_only and self._folder.has_early_export(wanted):
                return wanted.finished_steps is None
            newest = self._folder.choose()
            if not (newest and newest.manifest.positions):  # titan-elastic did not write it.
                return False
            if newest.entry.path.parent != self._folder.path:
                return False
            check_sizes(newest.entry.path, newest.manifest)
        except (OSError, ConfigError, Damaged):
            return False
        is_published = newest.entry.kind == PUBLISHED
        if newest.finishes_job and newest.manifest.finished_steps:
            # A replica that missed the end of the job must not overwrite the result.
            return is_published or fenced
        if wanted.finished_steps:
            return False
        if fenced:
            return newest.step >= wanted.step
        return is_published and newest.step == wanted.step

    def _start(
        self, manifest: CheckpointManifest, request: SaveRequest, is_disputed: bool = False
    ) -> SaveAttempt:
        self._cleanup.wait_before_writing(manifest.step)
        attempt = SaveAttempt(
            self._context,
            self._group,
            self._folder,
            self._serializer,
            manifest,
            request,
            next(self._attempts),
            is_disputed,
        )
        attempt.start()
        return attempt

    def _finish(self, attempt: SaveAttempt, result: SaveResult) -> None:
        """It may run on a background thread, so it sets the result whatever happens."""
        failure: SaveFailure | None = SaveFailure("the save broke off", is_disk_error=False)
        try:
            failure = attempt.finish()
            self._follow_up(
                attempt.manifest, replace(attempt.request, fenced=attempt.fenced), failure
            )
        finally:
            result.set_result(failure)

    def _export(self, manifest: CheckpointManifest, request: SaveRequest) -> SaveFailure | None:
        """Writes the final export, and a full checkpoint before it or in its place."""
        is_backed_up = self._options.backs_up_export
        lacks_full = self._save_full_checkpoint(manifest, request) if is_backed_up else None
        failure, export = None, manifest
        if lacks_full:  # The export may still fit, but alone it does not finish the job.
            export = msgspec.structs.replace(manifest, finished_steps=None)
        if not self._can_skip(export, request.fenced):
            attempt = self._start(export, request)
            failure, request = attempt.finish(), replace(request, fenced=attempt.fenced)
        if failure and not (failure.is_disk_error or is_backed_up):
            lacks_full = self._save_full_checkpoint(manifest, request)
        if failure and not lacks_full and (is_backed_up or not failure.is_disk_error):
            stand_in = "a full checkpoint stands in for the final export, which failed"
            failure = replace(failure, reason=f"{stand_in}: {failure.reason}")
        self._follow_up(manifest, request, lacks_full or failure)
        return lacks_full or failure

    def _save_full_checkpoint(
        self, export: CheckpointManifest, request: SaveRequest
    ) -> SaveFailure | None:
        """Saves the step of an export in full, unless it is on disk. Returns any failure."""
        is_on_disk = self._group.rank == 0 and self._folder.has_full_checkpoint(export.step)
        if self._context.intra_replica.broadcast(is_on_disk):
            return None
        manifest = msgspec.structs.replace(
            export, weights_only=False, finished_steps=None, cause=AT_ENDING
        )
        attempt = self._start(manifest, request)
        attempt.is_announced = False  # The step counts as saved only with its export.
        return attempt.finish()

    def _follow_up(
        self, manifest: CheckpointManifest, request: SaveRequest, failure: SaveFailure | None
    ) -> None:
        """Tells the user of a failure, or else removes the checkpoints that are now obsolete."""
        if failure:
            self._report(manifest.step, failure, is_final=manifest.finished_steps is not None)
        elif self._group.rank == 0 and not request.fenced:
            self._cleanup.start(manifest.step, request.trusted_step)

    def _report(self, step: int, failure: SaveFailure, is_final: bool) -> None:
        with contextlib.suppress(OSError):  # The agent may be gone.
            self._context.send_from_rank_0(CheckpointFailed(step, failure.reason, is_final))

"""Removes the checkpoints that a job no longer needs, and what interrupted saves have left."""

import contextlib
import re
import threading
from collections import defaultdict

from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job import holds, places
from titan_elastic.job.checkpoint_index import Entry
from titan_elastic.replica.checkpoints.choice import (
    is_foreign,
    manifest_or_guess,
    readable_manifest,
)
from titan_elastic.replica.checkpoints.folder import WORKSPACE_PREFIX, CheckpointFolder
from titan_elastic.replica.checkpoints.options import CheckpointOptions

_WORKSPACE_NAME = re.compile(rf"{re.escape(WORKSPACE_PREFIX)}-([0-9]+)-")


def remove_obsolete(
    folder: CheckpointFolder, step: int, incarnation_id: str, trusted_step: int | None = None
) -> None:
    """Removes obsolete checkpoints and all workspaces, up to `step`, which was just published.

    It never removes exports, damaged or held checkpoints, or the two around `trusted_step`.
    """
    for number, entry in enumerate(_obsolete(folder, step, trusted_step)):
        manifest = readable_manifest(entry)
        if entry.path in folder.known_damaged or (manifest and manifest.weights_only):
            continue
        if entry.step in holds.held_steps(folder.options.run_dir):
            continue
        # It becomes a workspace first, so that a crash leaves no half of it under a usable name.
        with contextlib.suppress(OSError):  # An evicted replica may be cleaning up too.
            places.rename(entry.path, folder.workspace(entry.step, f"{incarnation_id}-old{number}"))
    for path in places.inside(folder.path):
        if (match := _WORKSPACE_NAME.match(path.name)) and int(match[1]) <= step:
            places.remove(path)


def _obsolete(folder: CheckpointFolder, step: int, trusted_step: int | None) -> list[Entry]:
    """Returns the checkpoints up to `step` that the job no longer needs.

    Those are the fenced-N and full-N that a full step-N has caught up with, and the step-N beyond
    the number to keep.
    """
    in_use = [e for e in index.entries(folder.path) if e.step <= step and e.is_in_use()]
    in_use = [entry for entry in in_use if not is_foreign(entry, folder.options)]
    published = [entry for entry in in_use if entry.kind == index.PUBLISHED]
    full_steps = (e.step for e in reversed(published) if not manifest_or_guess(e).weights_only)
    newest_full_step = next(full_steps, -1)
    obsolete = [e for e in in_use if e.kind != index.PUBLISHED and e.step <= newest_full_step]
    is_exempt = folder.options.is_exempt
    surplus = _surplus(folder.options, in_use)
    obsolete += [entry for entry in surplus if not (is_exempt and is_exempt(entry.step))]
    if trusted_step is None:
        return obsolete
    # The next one stays too. Or each would be removed before audits reach it, and the one to go
    # back to would get ever older.
    trusted = [entry for entry in in_use if entry.step <= trusted_step]
    spared = trusted[-1:] + [entry for entry in published if entry.step > trusted_step][:1]
    return [entry for entry in obsolete if entry not in spared]


def _surplus(options: CheckpointOptions, in_use: list[Entry]) -> list[Entry]:
    """Returns the step-N beyond the number to keep. Each cause is counted apart from the others."""
    published = [entry for entry in in_use if entry.kind == index.PUBLISHED]
    if options.is_safety_only:
        return published[:-1]
    manifests = {entry: manifest_or_guess(entry) for entry in in_use if entry.kind != index.FENCED}
    newest_full = max((e.step for e, each in manifests.items() if not each.weights_only), default=0)
    by_cause = defaultdict(list)
    for entry in published:
        by_cause[manifests[entry].cause].append(entry)
    others_kept = min(1, options.keep_latest)  # Zero keeps all, since [:-0] is empty.
    return [
        *by_cause[index.BY_CONFIG][: -options.keep_latest],
        *by_cause[index.ON_REQUEST][:-others_kept],
        *by_cause[index.AT_ENDING][:-others_kept],
        *(entry for entry in by_cause[index.FOR_SAFETY] if entry.step < newest_full),
    ]


class BackgroundCleanup:
    """Runs `remove_obsolete` on a thread, since it can take minutes."""

    def __init__(self, folder: CheckpointFolder, incarnation_id: str) -> None:
        self._folder = folder
        self._incarnation_id = incarnation_id
        self._thread: threading.Thread | None = None
        # The step up to which that thread removes things.
        self._step = 0

    def start(self, step: int, trusted_step: int | None) -> None:
        """Starts a clean-up after `step` was published. Call it on rank 0 only."""
        self.wait()
        self._step = step
        self._thread = threading.Thread(target=self._run, args=(trusted_step,), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Returns once no clean-up is running."""
        if self._thread:
            self._thread.join()

    def wait_before_writing(self, step: int) -> None:
        """Waits for a running clean-up only if it would remove a workspace of `step`."""
        if step <= self._step:
            self.wait()

    def _run(self, trusted_step: int | None) -> None:
        with contextlib.suppress(OSError, ConfigError):  # The next save tries again.
            remove_obsolete(self._folder, self._step, self._incarnation_id, trusted_step)

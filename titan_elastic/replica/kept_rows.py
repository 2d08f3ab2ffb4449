"""Keeps the rows of bad batches and of spikes in the run folder, for the user to look at."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from titan_elastic.job.run_folder import SKIPPED_FOLDER, rows_name, spike_folder
from titan_elastic.protocol.plans import Commit
from titan_elastic.replica.context import SessionParts
from titan_elastic.replica.engine import Batch

_SPIKES_KEPT = 100


class KeptRows:
    """Each rank writes its own microbatches. A failure is only a warning."""

    def __init__(self, parts: SessionParts) -> None:
        self._context, self._settings = parts.context, parts.options.settings
        self._run_dir = parts.options.run_dir

    def keep_skipped(self, step: int, unit: int, batches: list[Batch]) -> None:
        if self._run_dir:
            self._write(self._run_dir / SKIPPED_FOLDER, step, unit, batches)

    def keep_spike(self, plan: Commit, by_unit: Mapping[int, list[Batch]]) -> None:
        """Keeps the passes that were out of line, or all if only their sum was."""
        if not self._run_dir:
            return
        results = (each for holder in plan.quorum.holder_reports for each in holder.audit_results)
        units = {unit for each in results if (each.height or 0) > 1 for unit in each.units}
        folder = self._run_dir / spike_folder(plan.outcome.step, plan.outcome.lineage)
        for unit in by_unit.keys() & (units or by_unit):
            self._write(folder, plan.outcome.step, unit, by_unit[unit])
        if (self._context.replica, self._context.rank) == (plan.quorum.holders[0], 0):
            with contextlib.suppress(OSError):
                by_age = sorted(folder.parent.glob("step*-*"), key=lambda f: f.stat().st_mtime)
                for old in by_age[:-_SPIKES_KEPT]:
                    shutil.rmtree(old)

    def _write(self, folder: Path, step: int, unit: int, batches: list[Batch]) -> None:
        slot, index = divmod(unit, self._settings.units_per_slot)
        path = folder / rows_name(step, slot, index, self._context.rank)
        # A replica that has audited the unit writes it too.
        draft = path.with_name(f".{path.name}-{self._context.replica}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(batches, draft)
            draft.replace(path)
        except Exception as error:  # The disk may fail, and a user's batch may not be picklable.
            with contextlib.suppress(OSError):
                draft.unlink()
            self._context.agent.warn(f"cannot keep a batch in {path}: {error}")

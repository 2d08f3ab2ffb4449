"""Keeps each batch that is left out in a file, so that the user can see its rows."""

from dataclasses import dataclass
from pathlib import Path

import torch

from titan_elastic.job.run_folder import skipped_batch_name
from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.engine import Batch


@dataclass(frozen=True)
class SkippedBatches:
    context: RankContext
    settings: SharedSettings
    # Nothing is kept if it is None.
    folder: Path | None

    def keep(self, step: int, unit: int, batches: list[Batch]) -> None:
        """Writes this rank's microbatches of the unit. A failure is only a warning."""
        if self.folder is None:
            return
        slot, index = divmod(unit, self.settings.units_per_slot)
        path = self.folder / skipped_batch_name(step, slot, index, self.context.rank)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            torch.save(batches, path)
        except Exception as error:  # The disk may fail, and a user's batch may not be picklable.
            self.context.agent.warn(f"cannot keep a skipped batch in {path}: {error}")

"""Builds a TorchTitan data loader for any slot, and reads batches from it."""

import os
from collections.abc import Iterator
from typing import Any

from torchtitan.components.dataloader import DataloaderExhaustedError

from titan_elastic.adapters.titan_0_2.layout import Layout
from titan_elastic.replica.engine import Batch


def rank_along(trainer: Any, dimension: str) -> int:
    """Returns this rank's index in a dimension of TorchTitan's mesh, or zero if that is unused."""
    mesh = trainer.parallel_dims.get_optional_mesh(dimension)
    return mesh.get_local_rank() if mesh else 0


class SlotLoaders:
    """Gives each slot the loaders that plain TorchTitan would give as many data ranks.

    With D data ranks in a replica, the one at index k reads slot s as `dp_rank` s * D + k.
    """

    def __init__(self, trainer: Any, layout: Layout, own_slot: int) -> None:
        # The `build_dataloader_fn` of the user's TrainSpec, once the trainer has looked that up.
        self.build_dataloader: Any = None
        # The data ranks of all slots together.
        self.dp_world_size = layout.settings.group_size * layout.data_ranks
        self._trainer = trainer
        self._data_ranks = layout.data_ranks
        self._own_slot = own_slot
        self._own_loader_is_unused = True
        self._trainers_pid = os.getpid()

    def dp_rank(self, slot: int) -> int:
        return slot * self._data_ranks + rank_along(self._trainer, "batch")

    def build_own(self, **_: Any) -> Any:
        """Builds the loader that this replica warms up on. TorchTitan's constructor calls it."""
        return self.build(self._own_slot)

    def build(self, slot: int) -> Any:
        return self.build_dataloader(
            dp_world_size=self.dp_world_size,
            dp_rank=self.dp_rank(slot),
            tokenizer=self._trainer.tokenizer,
            job_config=self._trainer.job_config,
        )

    def open(self, slot: int) -> Any:
        """Returns a loader at the slot's start. For the own slot, the first is the trainer's.

        A forked reader takes a copy of that only if TorchTitan has built it, and leaves it unused
        for the next one. A user's loader may have started threads, which a fork does not copy.
        """
        is_titans = getattr(self.build_dataloader, "__module__", "").startswith("torchtitan.")
        is_usable = is_titans or os.getpid() == self._trainers_pid
        if slot == self._own_slot and self._own_loader_is_unused and is_usable:
            self._own_loader_is_unused = False
            return self._trainer.dataloader
        return self.build(slot)

    def iterate(self, loader: Any) -> Iterator[Batch]:
        """Returns the loader's batches, through the trainer's own `batch_generator`."""
        trainer = self._trainer
        # `iter` draws from the random generator, so it must run before the read is seeded.
        batches = trainer.batch_generator(iter(loader))

        def next_batch() -> Batch | None:
            metrics = trainer.metrics_processor
            counts_before = trainer.ntokens_seen, metrics.ntokens_since_last_log
            times_before = len(metrics.data_loading_times)
            try:
                batch = next(batches, None)
            except DataloaderExhaustedError:
                return None
            finally:
                # TorchTitan counts tokens as it reads them. We count them as seen when they commit
                # (promise 2), and towards the speed when they are computed.
                trainer.ntokens_seen, metrics.ntokens_since_last_log = counts_before
                del metrics.data_loading_times[times_before:]  # What counts is a pass's wait.
            return batch

        return iter(next_batch, None)

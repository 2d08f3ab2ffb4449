"""Builds a TorchTitan data loader for any slot, and reads batches from it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from titan_elastic.adapters.titan.layout import Layout
from titan_elastic.replica.engine import Batch


def rank_along(dims: Any, dimension: str) -> int:
    """Returns this rank's index in a dimension of TorchTitan's mesh, or zero if that is unused."""
    mesh = dims.get_optional_mesh(dimension)
    return mesh.get_local_rank() if mesh else 0


class TitanLoaders(ABC):
    """Gives each slot the loaders that plain TorchTitan would give as many data ranks.

    With D data ranks in a replica, the one at index k reads slot s as `dp_rank` s * D + k.
    """

    def __init__(self, trainer: Any, layout: Layout, own_slot: int) -> None:
        # The data ranks of all slots together.
        self.dp_world_size = layout.settings.group_size * layout.data_ranks
        self._trainer = trainer
        self._data_ranks = layout.data_ranks
        self._own_slot = own_slot
        self._own_loader_is_unused = True
        self._trainers_pid = os.getpid()

    def dp_rank(self, slot: int) -> int:
        return slot * self._data_ranks + self._data_rank()

    def build_own(self, **_: Any) -> Any:
        """Builds the loader that this replica warms up on. TorchTitan's constructor calls it."""
        return self.build(self._own_slot)

    def open(self, slot: int) -> Any:
        """Returns a loader at the slot's start. For the own slot, the first is the trainer's.

        A forked reader may take a copy of that, and leaves it unused for the next one.
        """
        is_usable = os.getpid() == self._trainers_pid or self._survives_a_fork()
        if slot == self._own_slot and self._own_loader_is_unused and is_usable:
            self._own_loader_is_unused = False
            return self._trainer.dataloader
        return self.build(slot)

    def iterate(self, loader: Any) -> Iterator[Batch]:
        """Returns the loader's batches, through the trainer's own generator."""
        # `iter` draws from the random generator, so it must run before the read is seeded.
        batches = self._generate(iter(loader))

        def next_batch() -> Batch | None:
            metrics = self._trainer.metrics_processor
            tokens, times = metrics.ntokens_since_last_log, len(metrics.data_loading_times)
            try:
                return self._next(batches)
            finally:
                # TorchTitan counts tokens as it reads them. We count them towards the speed when
                # they are computed, and the time that a pass has waited for them.
                metrics.ntokens_since_last_log = tokens
                del metrics.data_loading_times[times:]

        return iter(next_batch, None)

    def first_tensors(self) -> Any:
        """Returns the first batch of slot 0, as a tree of tensors."""
        return next(self.iterate(self.build(0)), None)

    @abstractmethod
    def build(self, slot: int) -> Any: ...

    @abstractmethod
    def _data_rank(self) -> int:
        """Returns this rank's index among the data ranks of its replica."""

    @abstractmethod
    def _survives_a_fork(self) -> bool:
        """Returns whether a new loader is sure to have no threads, which a fork does not copy."""

    @abstractmethod
    def _generate(self, rows: Iterator[Any]) -> Iterator[Any]:
        """Calls the trainer's method that reads from a loader."""

    @abstractmethod
    def _next(self, generated: Iterator[Any]) -> Batch | None:
        """Returns the next batch, or None if the data has run out."""

"""The data loaders of TorchTitan 0.4.

A batch is a list of its microbatches: those of one pipeline step, and otherwise just one.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any
from unittest import mock

from torchtitan.components.data.loader import DataloaderExhaustedError

from titan_elastic.adapters.titan.cpu import set_in_all_modules
from titan_elastic.adapters.titan.data import TitanLoaders, rank_along
from titan_elastic.replica.engine import Batch


class SlotLoaders(TitanLoaders):
    @contextmanager
    def building_own(self, section: Any) -> Iterator[None]:
        """Has TorchTitan's constructor, which knows of one replica only, build the own slot's."""
        self._build = build = section.build

        def build_own(config: Any, **arguments: Any) -> Any:
            return self.build_own() if config is section else build.__func__(config, **arguments)

        with mock.patch.object(type(section), "build", build_own):
            yield

    def build(self, slot: int) -> Any:
        if os.getpid() != self._trainers_pid:
            # Pinning needs the GPU, which a forked reader cannot use.
            set_in_all_modules(HAS_PIN_MEMORY=False)
        training = self._trainer.config.training
        return self._build(
            dp_world_size=self.dp_world_size,
            dp_rank=self.dp_rank(slot),
            tokenizer=self._trainer.tokenizer,
            max_context_length=training.max_context_length,
            num_tokens_per_microbatch=training.num_tokens_per_microbatch_per_dp_rank,
        )

    def first_tensors(self) -> Any:
        with closing(self.build(0)) as loader:  # Its threads must not hold a lock during a fork.
            return [microbatch.as_input_dict() for microbatch in next(self.iterate(loader), ())]

    def _data_rank(self) -> int:
        return rank_along(self._trainer.engine.parallelism_context, "dp")

    def _survives_a_fork(self) -> bool:
        return False  # Grain reads ahead on threads.

    def _generate(self, rows: Iterator[Any]) -> Iterator[Any]:
        return self._trainer.microbatch_generator(rows)

    def _next(self, generated: Iterator[Any]) -> Batch | None:
        count = self._trainer.num_pp_microbatches
        try:
            batch = list(islice(generated, count))
        except DataloaderExhaustedError:
            return None
        return batch if len(batch) == count else None

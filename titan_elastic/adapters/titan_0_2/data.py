"""The data loaders of TorchTitan 0.2.2. A batch is a dict of inputs, and the labels."""

from collections.abc import Iterator
from typing import Any

from torchtitan.components.dataloader import DataloaderExhaustedError

from titan_elastic.adapters.titan.data import TitanLoaders, rank_along
from titan_elastic.replica.engine import Batch


class SlotLoaders(TitanLoaders):
    # The `build_dataloader_fn` of the user's TrainSpec, once the trainer has looked that up.
    build_dataloader: Any = None

    def build(self, slot: int) -> Any:
        return self.build_dataloader(
            dp_world_size=self.dp_world_size,
            dp_rank=self.dp_rank(slot),
            tokenizer=self._trainer.tokenizer,
            job_config=self._trainer.job_config,
        )

    def _data_rank(self) -> int:
        return rank_along(self._trainer.parallel_dims, "batch")

    def _survives_a_fork(self) -> bool:
        return getattr(self.build_dataloader, "__module__", "").startswith("torchtitan.")

    def _generate(self, rows: Iterator[Any]) -> Iterator[Any]:
        return self._trainer.batch_generator(rows)

    def _next(self, generated: Iterator[Any]) -> Batch | None:
        tokens_seen = self._trainer.ntokens_seen
        try:
            return next(generated, None)
        except DataloaderExhaustedError:
            return None
        finally:
            self._trainer.ntokens_seen = tokens_seen  # They count once they commit (promise 2).

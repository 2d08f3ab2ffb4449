"""Runs only one half of TorchTitan's `train_step`.

`train_step` runs the microbatches and then steps the optimizer, and the quorum must exchange the
gradients in between. To keep a user's own `train_step` working, it is called twice and not copied:

- `backward_only` calls it and leaves it by an exception after the last microbatch.
- `optimizer_only` calls it with microbatches that compute nothing, and only set the gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from titan_elastic.replica.engine import Batch, OptimizerFigures


class BackwardDone(BaseException):
    """Leaves `train_step` before it clips, steps or logs, past a user's `except Exception`."""


class SplitTrainStep(ABC):
    def __init__(self) -> None:
        self._loss_sums: list[torch.Tensor] = []
        # Those of the last call. There is no norm if a user's own function clips.
        self.figures = OptimizerFigures()

    @abstractmethod
    def backward_only(
        self,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None] = lambda index: None,
    ) -> None:
        """Leaves on the parameters the gradient of the batches' summed loss over `normaliser`."""

    @abstractmethod
    def optimizer_only(self, any_batch: Batch, set_gradients: Callable[[], None]) -> None:
        """Clips, steps and logs, with the gradients that `set_gradients` puts on the parameters."""

    def take_loss_sums(self) -> list[torch.Tensor]:
        """Returns this rank's summed loss of each microbatch since the last call."""
        loss_sums, self._loss_sums = self._loss_sums, []
        return loss_sums

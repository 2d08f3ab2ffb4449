"""Runs only one half of TorchTitan's `train_step`.

`train_step` runs the microbatches and then steps the optimizer, and the quorum must exchange the
gradients in between. To keep a user's own `train_step` working, it is called twice and not copied:

- `backward_only` calls it and leaves it by an exception after the last microbatch.
- `optimizer_only` calls it with microbatches that compute nothing, and only set the gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from titan_elastic.adapters.titan.own_code.step import FIXED_ACCUMULATION, OwnStep
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Batch, CannotTrain, Note, OptimizerFigures, StepStats


class BackwardDone(BaseException):
    """Leaves `train_step` before it clips, steps or logs, past a user's `except Exception`."""


@dataclass(frozen=True)
class AgreedStep:
    """A step whose gradients the replicas have added up."""

    stats: StepStats
    # What it adds to this rank's `ntokens_seen`.
    tokens: int
    # Puts its gradients on the parameters. It may be called more than once.
    set_gradients: Callable[[], None]
    # A batch for where its values do not matter.
    any_batch: Batch


@dataclass(frozen=True)
class PassFigures:
    # This rank's summed loss of each microbatch.
    loss_sums: list[torch.Tensor]
    # These two are None unless the step is the user's own, which may have changed the batches.
    valid_tokens: int | None = None
    note: Note | None = None


class SplitTrainStep(ABC):
    def __init__(
        self,
        trainer: Any,
        schedule: BatchSchedule,
        own: OwnStep | None,
        intra_replica: IntraReplicaGroup,
    ) -> None:
        """`own` is None unless the user's trainer class has code inside the step."""
        self._trainer, self.schedule, self.own = trainer, schedule, own
        # The microbatches of the step in hand.
        self.accumulation = schedule.size(1)
        self.intra_replica = intra_replica
        self._pass = PassFigures([])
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
    def optimizer_only(self, step: AgreedStep) -> None:
        """Clips, steps and logs."""

    def follow_ramp(self, step: int) -> None:
        """Gives the trainer that step's count of microbatches. A heal may have brought another."""
        if self.schedule.ramp:
            self.accumulation = self._trainer.gradient_accumulation_steps = self.schedule.size(step)
            if self.own:
                self.own.batches = self.accumulation

    def take_pass(self) -> PassFigures:
        """Returns the figures of the microbatches since the last call."""
        figures, self._pass = self._pass, PassFigures([])
        return figures

    def _check_accumulation(self) -> None:
        """For TorchTitan's own `train_step`, which takes its count of batches from there."""
        if (wanted := self._trainer.gradient_accumulation_steps) != self.accumulation:
            raise CannotTrain(
                f"the trainer's own code has set gradient_accumulation_steps to {wanted} outside "
                f"of train_step, and the config gives {self.accumulation}. {FIXED_ACCUMULATION}"
            )

    def _unwatched(self) -> AbstractContextManager[None]:
        """Surrounds our own code in the middle of the user's."""
        return self.own.unwatched() if self.own else nullcontext()

"""What a replica needs from a training framework. An adapter implements this and `Storage`.

An engine knows how to read a batch, compute a gradient and take an optimizer step on one replica.
It knows nothing of other replicas. The methods that compute are called on all ranks of the replica,
in the same order, so they may use the replica's own collectives. `seed_key`,
`validates_after` and the functions in `data` may be called on one rank alone, and must use none.
The last also run in the processes that read ahead.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from titan_elastic.replica.data.reader_server import ReaderServer
from titan_elastic.replica.data.source import DataSource
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import OptionalTensors

# One microbatch, in whatever form the engine's loaders give it.
Batch = Any


class CannotTrain(Exception):
    """The step would not be the one that the user's code asks for, so the job saves and stops.

    An engine raises it on all ranks of the replica, and with the state as it was.
    """


@dataclass(frozen=True)
class Note:
    """What one rank's pass over a whole slot tells that rank of every replica, for the commit."""

    of_each: bytes
    # It is sent for the step's first slot only.
    of_first: bytes


@dataclass(frozen=True)
class PassTotals:
    """One rank's figures for some batches. The first three add up over a replica's ranks."""

    # The tokens in the batches.
    tokens: float
    # Those of them that count in the loss.
    valid_tokens: float
    # The loss, summed over the valid tokens.
    loss_sum: float
    # The mean loss of this rank's own rows.
    mean_loss: float
    # Every pass has one if `ReplicaOptions.has_notes` is set.
    note: Note | None = None
    # The loss sum and the valid tokens of each microbatch. A pass of several units needs them.
    by_microbatch: Sequence[tuple[float, float]] = ()


@dataclass(frozen=True)
class BackwardResult:
    """What one rank has computed in a pass. The caller owns the tensors and may overwrite them."""

    # This rank's contiguous shard of each gradient, for `parameters` and then `frozen_parameters`.
    gradients: OptionalTensors
    # What the pass has added to each of `Engine.counters`.
    counts: list[torch.Tensor]
    totals: PassTotals


@dataclass(frozen=True)
class StepStats:
    """The figures of a committed step, over all its slots, for the engine to log."""

    # The step that the state is at before the commit, and after it.
    previous_step: int
    step: int
    # The mean loss of all valid tokens.
    loss: float
    # The largest mean loss that one rank had in one pass.
    max_loss: float
    tokens: int
    valid_tokens: float
    # How many replicas committed the step.
    replicas: int
    # Those of the slots that were computed, in order.
    notes: Sequence[Note] = ()
    # If it is set, it takes `OptimizerFigures.whole_norm`, and says whether the optimizers are to
    # do nothing in this step. All else goes on, as does the schedule.
    is_left_out: Callable[[float | None], bool] | None = None


@dataclass(frozen=True)
class OptimizerFigures:
    """What only the engine knows of its last optimizer step. An unknown figure is None."""

    # That of the first parameter group.
    learning_rate: float | None = None
    # The norm of the whole gradient, before clipping.
    grad_norm: float | None = None
    # The same, unless the user's own code has taken it, which may give each rank another.
    whole_norm: float | None = None


class Engine(Protocol):
    """One rank's part of a model, with its optimizer and its data loaders."""

    device: torch.device
    # All that a heal must copy, except for the position in the data.
    state: TrainingState
    # The parameters that get gradients. They may be DTensors.
    parameters: Sequence[torch.Tensor]
    # Those that were frozen at the start. The job's own code may unfreeze them.
    frozen_parameters: Sequence[torch.Tensor]
    # Buffers that count something in the forward pass, such as the tokens of each MoE expert.
    # They are added up over the work units as gradients are. If there are frozen parameters, the
    # last one counts for each of those whether the pass gave it a gradient.
    counters: Sequence[torch.Tensor]
    # The session sets this to a batch, for where the engine needs one whose values do not matter.
    any_batch: Batch
    # Before a pass, the session sets this to what `count_divisors` gives for the whole step, up to
    # a common factor.
    step_counts: Sequence[int]
    data: DataSource
    # The result of `start_reader_server`, if the engine called that before it built its model.
    reader_server: ReaderServer | None

    def seed_key(self, slot: int) -> tuple[int, ...]:
        """Returns where this rank sits in the slot. Ranks with equal keys get equal seeds."""

    def generators(self) -> Sequence[Any]:
        """Returns the random generators that the user's code has made, in a fixed order."""

    def count_divisors(self, batches: Sequence[Batch]) -> Sequence[int]:
        """Returns the token count for each part of these batches' loss, or none if it has one."""

    def count_loading_time(self, seconds: float) -> None:
        """Takes the time for which a pass has waited for its batches, for the engine's log."""

    def warm_up(self, batch: Batch) -> None:
        """Runs a forward and a backward pass that leave no trace, to compile what is lazy."""

    def warm_up_optimizer(self) -> None:
        """Runs an optimizer step to no purpose. It may ruin the weights, which a heal replaces."""

    def forward_backward(
        self,
        step: int,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None],
    ) -> BackwardResult:
        """Computes the gradient of the batches' summed loss, divided by `normaliser`.

        `step` is the step being computed, from 1. The training state must not change. An engine
        that cannot divide says so with `ReplicaOptions.normalises_gradients`. It may raise
        CannotTrain, and so may `optimizer_step`.

        It must call `before_microbatch` with each batch's index before it computes that. If slots
        are split into units, it must add each batch's whole gradient to the sum of the earlier.
        """

    def optimizer_step(
        self, gradients: OptionalTensors, counts: Sequence[torch.Tensor], stats: StepStats
    ) -> None:
        """Clips the step's gradients, updates the weights and the schedule, and logs the step.

        The tensors are the sums over all slots. The engine may use them in place or copy them.
        """

    def optimizer_figures(self) -> OptimizerFigures:
        """Returns the figures of the last optimizer step. It must use no collective."""

    def clean_up(self) -> None:
        """Frees what an interrupted pass has left, so that the state can be saved."""

    def validates_after(self, step: int) -> bool:
        """Returns whether the framework runs a validation after that step."""


class LocalStepEngine(Engine, Protocol):
    """An engine that can also train alone for a while, as DiLoCo and LocalSGD need."""

    # A name for each of `parameters`, under which checkpoints hold its outer state.
    parameter_names: Sequence[str]
    # Buffers that optimizer steps change, such as MoE's expert biases. Each sync averages them.
    averaged_buffers: Mapping[str, torch.Tensor]

    def local_step(self, step: int, batches: Sequence[Batch]) -> None:
        """Takes a whole optimizer step on these batches, and logs nothing."""

    def end_local_steps(self, batches: Sequence[Batch]) -> PassTotals:
        """Returns the figures of the local steps since the last call, which had these batches."""

    def schedule_state(self) -> Any:
        """Returns a copy of the learning-rate schedule's state. It must be picklable."""

    def rewind_schedule(self, step: int, schedule_state: Any) -> None:
        """Sets the step count and the schedule back to before some local steps."""

    def commit_local_steps(self, stats: StepStats, were_taken_here: bool) -> None:
        """Logs a sync. If this replica did not take the steps, it also advances the schedule."""

"""Runs the `train_step` of TorchTitan 0.2.2 whole, or only one half of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torchtitan.distributed import utils as dist_utils

from titan_elastic.adapters.titan.train_step import BackwardDone, SplitTrainStep
from titan_elastic.compat.dtensor import local
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Batch, OptimizerFigures
from titan_elastic.replica.grad_norm import clip_gradients

# Has the signature of TorchTitan's `forward_backward_step`, and returns the microbatch's loss.
Microbatch = Callable[..., torch.Tensor]


class TrainStep(SplitTrainStep):
    """Calls the `train_step` and `forward_backward_step` of the trainer class that we extend."""

    def __init__(
        self,
        trainer: Any,
        train_step: Callable[[Iterator[Batch]], None],
        forward_backward_step: Microbatch,
        intra_replica: IntraReplicaGroup,
    ) -> None:
        super().__init__()
        self._trainer = trainer
        self._train_step = train_step
        self._forward_backward_step = forward_backward_step
        self._intra_replica = intra_replica
        # Our trainer's `forward_backward_step` calls this. It is set for each `train_step`.
        self.microbatch: Microbatch = forward_backward_step

    def whole(self, batches: Sequence[Batch]) -> None:
        """Takes an ordinary optimizer step on this replica's own batches."""
        self._run(batches, self._compute_microbatch)

    def backward_only(
        self,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None] = lambda index: None,
    ) -> None:
        """A pipeline does not divide, as in plain TorchTitan."""

        def microbatch(**arguments: Any) -> torch.Tensor:
            before_microbatch(len(self._loss_sums))
            loss = self._compute_microbatch(**{**arguments, "global_valid_tokens": normaliser})
            if len(self._loss_sums) == len(batches):
                raise BackwardDone
            return loss

        with contextlib.suppress(BackwardDone):
            self._run(batches, microbatch)

    def optimizer_only(self, any_batch: Batch, set_gradients: Callable[[], None]) -> None:
        def microbatch(**_: Any) -> torch.Tensor:
            set_gradients()
            return torch.zeros((), device=self._trainer.device)

        self._run([any_batch], microbatch)

    def _compute_microbatch(self, **arguments: Any) -> torch.Tensor:
        loss = self._forward_backward_step(**arguments)
        self._loss_sums.append(local(loss).sum() * arguments["global_valid_tokens"])
        return loss

    def _run(self, batches: Sequence[Batch], microbatch: Microbatch) -> None:
        self.microbatch = microbatch
        first_group = next(iter(self._trainer.optimizers)).param_groups[0]
        self.figures = OptimizerFigures(learning_rate=float(first_group["lr"]))
        clip = dist_utils.clip_grad_norm_
        if clip.__module__ == dist_utils.__name__:  # A user's own replacement stays.
            dist_utils.clip_grad_norm_ = partial(self._clip, clip)
        try:
            # It gets copies, because `train_step` moves the inputs to the device in place.
            self._train_step((dict(inputs), labels) for inputs, labels in cycle(batches))
        finally:
            dist_utils.clip_grad_norm_ = clip
            # The function may hold gradients, and the next step needs their memory.
            self.microbatch = self._forward_backward_step

    def _clip(
        self,
        titans_clip: Callable[..., torch.Tensor],
        parameters: torch.Tensor | Iterable[torch.Tensor],
        max_norm: float,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Stands in for TorchTitan's `clip_grad_norm_`, whose rounding depends on the topology."""
        dims = self._trainer.parallel_dims
        is_usual = (
            not args
            and kwargs.keys() <= {"foreach", "pp_mesh", "ep_enabled"}
            and (kwargs.get("pp_mesh") is not None) == dims.pp_enabled
        )
        if not is_usual:  # A user's own `train_step` asks for another norm, or that of one stage.
            norm = titans_clip(parameters, max_norm, *args, **kwargs)
            self.figures = replace(self.figures, grad_norm=float(norm))
            return norm
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        norm = clip_gradients(listed, max_norm, self._intra_replica, dims.world_size // dims.pp)
        self.figures = replace(self.figures, grad_norm=float(norm))
        return norm.to(self._trainer.device)

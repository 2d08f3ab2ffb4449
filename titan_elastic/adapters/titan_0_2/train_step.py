"""Runs the `train_step` of TorchTitan 0.2.2 whole, or only one half of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.distributed import utils as dist_utils
from torchtitan.train import Trainer

from titan_elastic.adapters.titan.job import TitanJob, replaced_methods
from titan_elastic.adapters.titan.own_code.snapshot import Scope
from titan_elastic.adapters.titan.own_code.step import CommitAttempt, OwnStep, Trial
from titan_elastic.adapters.titan.swap import swapped
from titan_elastic.adapters.titan.train_step import AgreedStep, BackwardDone, SplitTrainStep
from titan_elastic.compat.dtensor import local
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Batch, OptimizerFigures
from titan_elastic.replica.grad_norm import clip_gradients

# Has the signature of TorchTitan's `forward_backward_step`, and returns the microbatch's loss.
Microbatch = Callable[..., torch.Tensor]


def _copied(batch: Batch) -> Batch:
    """`train_step` moves the inputs to the device in place."""
    inputs, labels = batch
    return dict(inputs), labels


def own_step(trainer: Any, job: TitanJob, scope: Scope, **more: Any) -> OwnStep:
    replaced = partial(replaced_methods, job.trainer_class, Trainer)
    return OwnStep(
        scope,
        job.own_step,
        titans_method=(Trainer, "forward_backward_step"),
        replaces_method=bool(replaced("forward_backward_step")),
        is_inside_method=bool(replaced("post_dataloading_process")),
        split=lambda loss: (loss, None),
        join=lambda loss, _: loss,
        model_parts=trainer.model_parts,
        optimizers=trainer.optimizers,
        schedulers=getattr(trainer.lr_schedulers, "schedulers", ()),
        device=trainer.device,
        **more,
    )


class TrainStep(SplitTrainStep):
    """Calls the `train_step` and `forward_backward_step` of the trainer class that we extend."""

    def __init__(
        self,
        trainer: Any,
        schedule: BatchSchedule,
        own: OwnStep | None,
        intra_replica: IntraReplicaGroup,
        parent: Any,
    ) -> None:
        """`parent` is the trainer's `super()`."""
        super().__init__(trainer, schedule, own, intra_replica)
        self._parent = parent
        # Our trainer's `forward_backward_step` calls this. It is set for each `train_step`.
        self.microbatch: Microbatch = self._forward_backward_step

    def whole(self, batches: Sequence[Batch]) -> None:
        """Takes an ordinary optimizer step on this replica's own batches."""
        self._run(map(_copied, cycle(batches)), self._compute_microbatch)

    def backward_only(
        self,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None] = lambda index: None,
    ) -> None:
        """A pipeline does not divide, as in plain TorchTitan."""
        trial = Trial(self.own, batches, normaliser) if self.own else None
        passed, labels = [], []

        def microbatch(**arguments: Any) -> torch.Tensor:
            before_microbatch(len(self._pass.loss_sums))
            divided = {**arguments, "global_valid_tokens": normaliser}
            compute = partial(self._forward_backward_step, **divided)
            if trial:
                passed.append(arguments["global_valid_tokens"])
                labels.append((arguments["labels"] != IGNORE_INDEX).sum())
            loss = trial.call(compute, 1) if trial else compute()
            self._pass.loss_sums.append(local(loss).sum() * normaliser)
            if len(self._pass.loss_sums) == len(batches):
                raise BackwardDone
            return loss

        if not trial:
            self._check_accumulation()
            with contextlib.suppress(BackwardDone):
                self._run_uncounted(batches, microbatch)
            return
        with trial.running(), contextlib.suppress(BackwardDone):
            self._run(
                trial.items(batches, lambda each: self._draw(each, each[1].numel())), microbatch
            )
        # The user's step may count the labels before it changes them, or after.
        unchanged = sum(int((each != IGNORE_INDEX).sum()) for _, each in batches)
        counts = int(torch.stack(labels).sum()), unchanged
        copies = self._trainer.parallel_dims.non_data_parallel_size
        valid_tokens = trial.valid_tokens([float(each) for each in passed], counts, copies)
        self._pass = replace(self._pass, valid_tokens=valid_tokens, note=trial.note)

    def optimizer_only(self, step: AgreedStep) -> None:
        def hand_over(**_: Any) -> torch.Tensor:
            step.set_gradients()
            return torch.zeros((), device=self._trainer.device)

        if not (self.own and step.stats.notes):
            self._trainer.ntokens_seen += step.tokens
            if self.own:
                return self._run(map(_copied, cycle([step.any_batch])), hand_over)
            return self._run_uncounted([step.any_batch], hand_over)
        commit = CommitAttempt(self.own, step.stats, step.any_batch, step.set_gradients)
        valid_tokens: Any = step.stats.valid_tokens
        if not self._trainer.parallel_dims.dp_enabled:  # TorchTitan then passes a tensor.
            valid_tokens = torch.tensor(float(valid_tokens), device=self._trainer.device)

        def draw(batch: Batch) -> list[Batch]:
            share, rest = divmod(step.tokens, self.accumulation)
            return self._draw(batch, share + (len(commit.drawn) <= rest))

        def microbatch(**arguments: Any) -> torch.Tensor:
            arguments["global_valid_tokens"] = valid_tokens
            return commit.call(partial(self._forward_backward_step, **arguments), 1)

        with commit.running(lambda: self._trainer.step == step.stats.step):
            self._run(commit.items(commit.batches, draw), microbatch)

    def _forward_backward_step(self, **arguments: Any) -> torch.Tensor:
        """Looks the method up each time, since a trial or a commit stands in for TorchTitan's."""
        return self._parent.forward_backward_step(**arguments)

    def _compute_microbatch(self, **arguments: Any) -> torch.Tensor:
        loss = self._forward_backward_step(**arguments)
        self._pass.loss_sums.append(local(loss).sum() * arguments["global_valid_tokens"])
        return loss

    def _draw(self, batch: Batch, tokens: int) -> list[Batch]:
        """Counts a batch's tokens at the moment at which TorchTitan's generator would."""
        self._trainer.ntokens_seen += tokens
        return [_copied(batch)]

    def _run_uncounted(self, batches: Sequence[Batch], microbatch: Microbatch) -> None:
        """Runs TorchTitan's own step without its all-reduce of the tokens, which nothing uses."""
        with contextlib.ExitStack() as until_counted:
            until_counted.enter_context(swapped(dist_utils, "dist_sum", lambda *_: 1.0))

            def after_the_count(**arguments: Any) -> torch.Tensor:
                until_counted.close()
                return microbatch(**arguments)

            self._run(map(_copied, cycle(batches)), after_the_count)

    def _run(self, batches: Iterator[Batch], microbatch: Microbatch) -> None:
        self.microbatch = microbatch
        self._note_learning_rate()
        clip = dist_utils.clip_grad_norm_
        if clip.__module__ == dist_utils.__name__:  # A user's own replacement stays.
            clip = partial(self._clip, clip)
        try:
            with swapped(dist_utils, "clip_grad_norm_", clip):
                self._parent.train_step(batches)
        finally:
            # The function may hold gradients, and the next step needs their memory.
            self.microbatch = self._forward_backward_step

    def _note_learning_rate(self, norm: float | None = None, is_whole: bool = False) -> None:
        first_group = next(iter(self._trainer.optimizers)).param_groups[0]
        self.figures = OptimizerFigures(float(first_group["lr"]), norm, norm if is_whole else None)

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
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with self._unwatched():
            if is_usual:
                norm = clip_gradients(
                    listed, max_norm, self.intra_replica, dims.world_size // dims.pp
                )
            else:  # A user's own `train_step` asks for another norm, or that of one stage.
                norm = titans_clip(listed, max_norm, *args, **kwargs)
            self._note_learning_rate(float(norm), is_usual)  # The user's code may have set it.
        return norm.to(self._trainer.device) if is_usual else norm

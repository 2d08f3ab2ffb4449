"""Runs only one half of the `train_step` of TorchTitan 0.4."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, cycle
from typing import Any

import torch
from torchtitan.components.optim.optim import GradientClipper
from torchtitan.training_engine import ForwardBackwardResult, TrainingEngine

from titan_elastic.adapters.titan.job import TitanJob, replaced_methods
from titan_elastic.adapters.titan.own_code.snapshot import Scope
from titan_elastic.adapters.titan.own_code.step import CommitAttempt, OwnStep, Trial
from titan_elastic.adapters.titan.swap import do_nothing, swapped
from titan_elastic.adapters.titan.train_step import AgreedStep, BackwardDone, SplitTrainStep
from titan_elastic.compat.dtensor import local
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Batch, OptimizerFigures
from titan_elastic.replica.grad_norm import clip_gradients

# The engine's methods that its `forward_backward` calls.
INNER_METHODS = (
    "_preprocess_microbatch_groups",
    "_preprocess_microbatch_group",
    "_forward_backward_body",
    "_non_pp_forward_backward_microbatch",
    "_pp_forward_backward_microbatch_group",
)


def own_step(trainer: Any, job: TitanJob, scope: Scope, **more: Any) -> OwnStep:
    engine = trainer.engine
    replaced = partial(replaced_methods, type(engine), TrainingEngine)
    return OwnStep(
        scope,
        job.own_step,
        titans_method=(TrainingEngine, "forward_backward"),
        replaces_method=bool(replaced("forward_backward")),
        is_inside_method=bool(replaced(*INNER_METHODS)),
        split=lambda result: (result.loss, result.loss_metrics),
        join=partial(_result, engine),
        model_parts=engine.model_parts,
        optimizers=engine.optim.optimizers,
        schedulers=getattr(engine.optim.lr_schedulers, "schedulers", ()),
        device=engine.device,
        **more,
    )


class TrainStep(SplitTrainStep):
    """Calls the trainer's `train_step`, with a stand-in for its engine's `forward_backward`."""

    def __init__(
        self,
        trainer: Any,
        schedule: BatchSchedule,
        own: OwnStep | None,
        intra_replica: IntraReplicaGroup,
        train_step: Callable[[Iterator[Any]], None],
    ) -> None:
        super().__init__(trainer, schedule, own, intra_replica)
        self._engine, self._train_step = trainer.engine, train_step
        self._instances_method = vars(self._engine).get("forward_backward")
        # Returns the whole step's `token_counts`, if the loss needs them.
        self.step_counts: Callable[[], Sequence[int]] = tuple
        clipper = self._engine.optim.gradient_clipper
        self._titans_clip, clipper.clip_grad_norm_ = clipper.clip_grad_norm_, self._clip

    def backward_only(
        self,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None] = lambda index: None,
    ) -> None:
        """Computes one batch in each call, so that no bit depends on where a slot is cut."""
        if self.own:
            return self._trial(
                Trial(self.own, batches, normaliser), batches, normaliser, before_microbatch
            )

        def forward_backward(*, microbatch_groups: Sequence[Batch], **_: Any) -> Any:
            for batch in microbatch_groups:
                before_microbatch(len(self._pass.loss_sums))
                divisors = _divisors(batch, normaliser, self.step_counts())
                result = self._forward_backward(microbatch_groups=[batch], **divisors)
                self._pass.loss_sums.append(local(result.loss).sum() * normaliser)
                if len(self._pass.loss_sums) == len(batches):
                    raise BackwardDone
            return result

        self._check_accumulation()
        # Each call would otherwise drop the gradient of the one before.
        with (
            swapped(self._engine.optim, "zero_grad", do_nothing),
            contextlib.suppress(BackwardDone),
        ):
            self._run(chain.from_iterable(cycle(batches)), forward_backward)

    def optimizer_only(self, step: AgreedStep) -> None:
        engine = self._engine
        tokens_seen = engine.ntokens_seen + step.tokens

        def set_gradients() -> None:
            step.set_gradients()
            engine.ntokens_seen = tokens_seen

        def hand_over(**_: Any) -> Any:
            set_gradients()
            # A user's own `optim_step` may look at the loss, and add it up over the ranks.
            dims = engine.parallelism_context
            share = step.stats.loss * dims.tp * dims.pp / dims.world_size
            return _result(engine, torch.full((), share, device=engine.device), None)

        self._note_learning_rate()
        if not (self.own and step.stats.notes):
            return self._run(chain.from_iterable(cycle([step.any_batch])), hand_over)
        commit = CommitAttempt(self.own, step.stats, step.any_batch, set_gradients)

        def forward_backward(*, microbatch_groups: Sequence[Batch], **_: Any) -> Any:
            microbatches = list(chain(*microbatch_groups))
            divisors = _divisors(microbatches, step.stats.valid_tokens, self.step_counts())
            call = partial(self._forward_backward, microbatch_groups=microbatch_groups, **divisors)
            return commit.call(call, len(microbatch_groups))

        with commit.running(lambda: engine.num_completed_steps == step.stats.step):
            self._run(commit.items(commit.batches, list), forward_backward)

    def _trial(
        self,
        trial: Trial,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None],
    ) -> None:
        """A slot is whole if the step is the user's own, so the engine gets it in one call."""
        passed: list[float] = []
        computed: list[Batch] = []

        def forward_backward(*, microbatch_groups: Sequence[Batch], **counts: Any) -> Any:
            before_microbatch(len(computed))
            passed.append(float(torch.as_tensor(counts["global_loss_token_counts"]).flatten()[0]))
            computed.extend(microbatch_groups)
            divisors = _divisors(list(chain(*microbatch_groups)), normaliser, self.step_counts())
            call = partial(self._forward_backward, microbatch_groups=microbatch_groups, **divisors)
            result = trial.call(call, len(microbatch_groups))
            self._pass.loss_sums.append(local(result.loss).sum() * normaliser)
            if len(computed) >= len(batches):
                raise BackwardDone
            return result

        with trial.running(), contextlib.suppress(BackwardDone):
            self._run(trial.items(batches, list), forward_backward)
        # The user's step may count the labels before it changes them, or after.
        counts = [sum(map(valid_tokens, each)) for each in (computed, batches)]
        copies = self._engine.parallelism_context.non_data_parallel_size
        valid = trial.valid_tokens(passed, counts, copies)
        self._pass = replace(self._pass, valid_tokens=valid, note=trial.note)

    def _forward_backward(self, **arguments: Any) -> Any:
        """Looks the method up each time, since a trial or a commit stands in for TorchTitan's."""
        if self._instances_method:
            return self._instances_method(**arguments)
        return type(self._engine).forward_backward(self._engine, **arguments)

    def _run(self, microbatches: Iterator[Any], forward_backward: Callable[..., Any]) -> None:
        # `train_step` restarts the timers of the log, and is called several times for one step.
        with (
            swapped(self._engine, "forward_backward", forward_backward),
            swapped(self._trainer.metrics_processor, "reset", do_nothing),
        ):
            self._train_step(microbatches)

    def _note_learning_rate(self, norm: float | None = None, is_whole: bool = False) -> None:
        first_group = next(iter(self._engine.optim.optimizers)).param_groups[0]
        self.figures = OptimizerFigures(float(first_group["lr"]), norm, norm if is_whole else None)

    def _clip(self, parameters: list[torch.Tensor], max_norm: float, **options: Any) -> Any:
        """Stands in for TorchTitan's clipper, whose rounding depends on the topology."""
        with self._unwatched():
            if is_usual := self._titans_clip.__func__ is GradientClipper.clip_grad_norm_:
                dims = self._engine.parallelism_context
                stage_ranks = dims.world_size // dims.pp
                norm = clip_gradients(parameters, max_norm, self.intra_replica, stage_ranks)
            else:  # A user's own stays.
                norm = self._titans_clip(parameters, max_norm, **options)
            self._note_learning_rate(float(norm), is_usual)  # The user's code may have set it.
        return norm.to(self._engine.device)


def valid_tokens(batch: Batch) -> int:
    return sum(int(microbatch.loss_token_counts.flatten()[0]) for microbatch in batch)


def _result(engine: Any, loss: torch.Tensor, metrics: Any) -> Any:
    engine.loss = loss
    return ForwardBackwardResult(loss, metrics or [])


def token_counts(microbatches: Sequence[Any]) -> list[int]:
    """Returns the counts by which TorchTitan divides the parts of the loss.

    There is one for the main loss, one for each further token that is predicted, and one for the
    MoE routers at each depth.
    """
    counts = [
        torch.cat([each.loss_token_counts.flatten(), each.routing_token_counts.flatten()])
        for each in microbatches
    ]
    return torch.stack(counts).sum(0).tolist()


def _divisors(batch: Batch, normaliser: float, counts: Sequence[int]) -> dict[str, torch.Tensor]:
    """Returns divisors in the ratios of the step's counts, or without those of the batch's own.

    The main loss's is `normaliser`, since the whole gradient is later corrected by its count.
    """
    exact = torch.tensor(counts or token_counts(batch), dtype=torch.float64).clamp_min(1)
    scaled = (exact / exact[0] * normaliser).float()
    losses, routed = batch[0].loss_token_counts, batch[0].routing_token_counts
    return {
        "global_loss_token_counts": scaled[: losses.numel()].view(losses.shape),
        "global_routing_token_counts": scaled[losses.numel() :].view(routed.shape),
    }

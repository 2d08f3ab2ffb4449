"""The `Engine` that is a TorchTitan trainer. `replica/engine.py` says what each method must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from titan_elastic.adapters.titan.data import TitanLoaders, rank_along
from titan_elastic.adapters.titan.metrics import StepMetrics
from titan_elastic.adapters.titan.other_state import (
    MODULES,
    SCHEDULE,
    TRAINER,
    ExtraStates,
    Schedules,
)
from titan_elastic.adapters.titan.own_code.generator import carrying_changes
from titan_elastic.adapters.titan.own_code.snapshot import Scope, TrainerSnapshot
from titan_elastic.adapters.titan.swap import swapped
from titan_elastic.adapters.titan.train_step import AgreedStep, SplitTrainStep
from titan_elastic.compat.dtensor import (
    OnShards,
    drop_unsynced_gradients,
    force_reshard,
    gradient_template,
    local,
)
from titan_elastic.config import ConfigError
from titan_elastic.replica.engine import (
    BackwardResult,
    Batch,
    CannotTrain,
    OptimizerFigures,
    PassTotals,
    StepStats,
)
from titan_elastic.replica.generators import find_generators
from titan_elastic.replica.optimizers import with_inner
from titan_elastic.replica.options import SemiSyncOptions
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import Digest, OptionalTensors, shaped_like, take_gradient


@dataclass(frozen=True)
class TrainerParts:
    """What TorchTitan's constructor has built, wherever that version keeps it."""

    device: torch.device
    # The degrees of parallelism, and their meshes.
    dims: Any
    model_parts: Sequence[torch.nn.Module]
    optimizers: Any
    schedulers: Any
    metrics_processor: Any
    trainer: Any
    # The object that has the step and `ntokens_seen`.
    train_state: Any
    # These two are None if the job has no use for them.
    validator: Any
    pipeline_schedule: Any
    # False on the earlier stages of a pipeline.
    has_loss: bool
    # What the user's code has added to the checkpoints.
    added_states: Mapping[str, Any]


def plain_name(name: str) -> str:
    """Returns a tensor's name without the model part's number and the names of wrappers."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".")[1:] if part not in wrappers)


class TitanEngine(ABC):
    """Implements `Engine`."""

    # How the names of the buffers end that count in the forward pass, for an optimizer hook.
    counter_names: tuple[str, ...]
    # Whether the training step divides a gradient by the `normaliser`.
    normalises_gradients = True

    def __init__(
        self,
        parts: TrainerParts,
        train_step: SplitTrainStep,
        loaders: TitanLoaders,
        token_shares: int,
        scope: Scope | None,
    ) -> None:
        """`token_shares` is as for `StepMetrics`. There is a scope if the user's code has a say."""
        self.scope, self.has_own_step = scope, train_step.own is not None
        self.parts, self.loaders, self.device = parts, loaders, parts.device
        self._train_step = train_step
        self._metrics = StepMetrics(parts.metrics_processor, parts.train_state, token_shares)
        self.any_batch: Batch = None
        self.step_counts: Sequence[int] = ()
        loaders.check_own()
        self.data, self.reader_server = loaders.source, loaders.reader_server
        # What a heal copies and plain TorchTitan does not save, by name.
        self.launch_state: dict[str, Stateful] = {}

        model = torch.nn.ModuleList(parts.model_parts)
        self._fsdp_modules: list[FSDPModule] = [
            each for each in model.modules() if isinstance(each, FSDPModule)
        ]
        # The frozen ones too.
        self.all_parameters = list(model.parameters())
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.parameters: Sequence[torch.Tensor] = list(trained.values())
        self.frozen_parameters: Sequence[torch.Tensor] = [
            each for each in self.all_parameters if not each.requires_grad
        ]
        self.parameter_names: Sequence[str] = [plain_name(name) for name in trained]
        self._buffers = buffers = dict(model.named_buffers())
        self._counters_by_name = {
            name: buffers.pop(name) for name in list(buffers) if name.endswith(self.counter_names)
        }
        self.counters: Sequence[torch.Tensor] = list(self._counters_by_name.values())
        if parts.pipeline_schedule and self.counters:
            _after_shape_inference(parts.pipeline_schedule, self._clear_counters)
        if self.frozen_parameters:
            unfrozen = torch.zeros(len(self.frozen_parameters), dtype=torch.float32, device="cpu")
            self.counters = [*self.counters, unfrozen]
        self._modules = list(model.modules())
        self.state = TrainingState(
            weights=[*self.all_parameters, *buffers.values()],
            names=[plain_name(name) for name in (*dict(model.named_parameters()), *buffers)],
            optimizers=with_inner([*parts.optimizers, parts.optimizers]),
            objects={
                TRAINER: parts.train_state,
                SCHEDULE: Schedules(parts.schedulers),
                MODULES: ExtraStates(model),
                **parts.added_states,
            },
        )
        if scope:
            self._add_other_models(scope)
            if self.data.steering:
                scope.has_steered = self.data.steering.has_news

    def semi_sync_options(self) -> SemiSyncOptions | None:
        return None

    def seed_key(self, slot: int) -> tuple[int, ...]:
        # Tensor-parallel ranks have the same key, because they work on the same activations.
        dims = self.parts.dims
        return self.loaders.dp_rank(slot), rank_along(dims, "pp"), rank_along(dims, "cp")

    def generators(self) -> Sequence[Any]:
        trainer = self.parts.trainer
        return find_generators(
            [*self._modules, trainer, getattr(self.parts.train_state, "loss_fn", None)]
        )

    def count_divisors(self, batches: Sequence[Batch]) -> Sequence[int]:
        return ()

    def connect_lazy_groups(self) -> None:
        """Has NCCL make the communicators that TorchTitan first uses after a step.

        They are for the logged loss and for a barrier. The other replicas would wait for them.
        """
        loss_mesh = self.parts.dims.get_optional_mesh("loss")
        for group in [None, *([loss_mesh.get_group()] if loss_mesh else [])]:
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def count_loading_time(self, seconds: float) -> None:
        self.parts.metrics_processor.data_loading_times.append(seconds)

    def warm_up(self, batch: Batch) -> None:
        """Also raises ConfigError for a model that changes a buffer in its forward pass."""
        before = {name: Digest([local(buffer)]).value() for name, buffer in self._buffers.items()}
        # If the step is refused, that ends the job in good order once it is the real one.
        with self._in_step(self.step + 1), suppress(CannotTrain):
            self._train_step.backward_only([batch], normaliser=self._count_tokens(batch)[0])
        self._train_step.take_pass()
        self.parts.optimizers.zero_grad()
        for module in self._fsdp_modules:
            drop_unsynced_gradients(module)
        self._clear_counters()
        for name, buffer in self._buffers.items():
            if Digest([local(buffer)]).value() != before[name]:
                raise ConfigError(
                    f"the model changes its buffer {plain_name(name)} in the forward pass, "
                    "so replicas would drift apart. This is not supported"
                )

    def warm_up_optimizer(self) -> None:
        # A first step is slow, because DTensor plans each operation and the moments are allocated.
        for parameter in self.parameters:
            parameter.grad = shaped_like(parameter, torch.zeros_like(gradient_template(parameter)))
        with self.state.optimizer_states.keeping_settings(), OnShards():
            for optimizer in self.parts.optimizers:  # The container's hooks must not fire.
                optimizer.step()
        for optimizer in self.state.optimizers:
            self.state.reusable_moments.update(optimizer.state)
            optimizer.state.clear()
        self.parts.optimizers.zero_grad()

    def forward_backward(
        self,
        step: int,
        batches: Sequence[Batch],
        normaliser: float,
        before_microbatch: Callable[[int], None],
    ) -> BackwardResult:
        self._clear_counters()
        self._train_step.take_pass()  # An exception may have left some.
        self._train_step.follow_ramp(step)
        with self._in_step(step):
            self._train_step.backward_only(batches, normaliser, before_microbatch)
        late = [
            None if each.grad is None else take_gradient(each) for each in self.frozen_parameters
        ]
        if unfrozen := [index for index, gradient in enumerate(late) if gradient is not None]:
            self.counters[-1][unfrozen] = 1
        return BackwardResult(
            gradients=[*map(take_gradient, self.parameters), *late],
            counts=[local(counter).clone() for counter in self.counters],
            totals=self._take_totals(batches),
        )

    def optimizer_step(
        self, gradients: OptionalTensors, counts: Sequence[torch.Tensor], stats: StepStats
    ) -> None:
        def set_gradients() -> None:
            for counter, count in zip(self.counters, counts, strict=True):
                local(counter).copy_(count)
            every = *self.parameters, *self.frozen_parameters
            for parameter, gradient in zip(every, gradients, strict=True):
                if gradient is not None and parameter.grad is None:
                    parameter.grad = shaped_like(parameter, gradient)

        tokens, seen = self._metrics.begin_commit(stats), self.parts.train_state.ntokens_seen
        self.set_step(stats.previous_step, is_under_way=True)
        self._train_step.follow_ramp(stats.step)
        try:
            guard = self._leaving_out_if(stats.is_left_out) if stats.is_left_out else nullcontext()
            with OnShards(), guard:
                self._train_step.optimizer_only(
                    AgreedStep(stats, tokens, set_gradients, self.any_batch)
                )
        except CannotTrain:
            self.parts.train_state.ntokens_seen = seen
            self.set_step(stats.previous_step)
            raise
        finally:
            self.parts.optimizers.zero_grad()

    @property
    @abstractmethod
    def step(self) -> int:
        """Returns the trainer's count of steps."""

    @abstractmethod
    def set_step(self, completed: int, is_under_way: bool = False) -> None:
        """Sets that count as it is after so many steps, or while the next one is under way."""

    def carry_generators_changes(self) -> None:
        """Call it if the user's trainer class has a batch generator of its own."""
        iterate, scope = self.data.iterate, self.scope
        assert scope

        def in_this_step() -> int:
            return self._train_step.schedule.portion(self.step + 1).with_gaps

        self.data.iterate = lambda rows: carrying_changes(
            iterate(rows), scope, self.device, in_this_step, self._while_drawing
        )

    def optimizer_figures(self) -> OptimizerFigures:
        return self._train_step.figures

    def reshard(self) -> None:
        """Frees the whole weights that a validation or an exception has left gathered."""
        for module in self._fsdp_modules:
            force_reshard(module)

    def clean_up(self) -> None:
        self.reshard()
        self.parts.optimizers.zero_grad()

    def validates_after(self, step: int) -> bool:
        return bool(self.parts.validator and self.parts.validator.should_validate(step))

    def _take_totals(self, batches: Sequence[Batch]) -> PassTotals:
        """Returns the figures of the microbatches since the last call, which had these batches."""
        dims = self.parts.dims
        figures = self._train_step.take_pass()
        loss_sums = figures.loss_sums
        # In float64, which rounds nothing, so that the loss does not depend on the deal.
        losses = torch.stack(loss_sums).tolist() if self.parts.has_loss else [0.0] * len(loss_sums)
        loss_sum, counts = sum(losses), list(map(self._count_tokens, batches))
        tokens, valid_tokens = map(sum, zip(*counts, strict=True))
        if figures.valid_tokens is not None:
            valid_tokens = figures.valid_tokens
        self.parts.metrics_processor.ntokens_since_last_log += tokens
        # Ranks that have the same rows, or the same loss, each count their part of it.
        return PassTotals(
            tokens=tokens / dims.non_data_parallel_size,
            valid_tokens=valid_tokens / dims.non_data_parallel_size,
            loss_sum=loss_sum / dims.tp,
            mean_loss=loss_sum / max(valid_tokens, 1),
            note=figures.note,
            by_microbatch=[
                (loss / dims.tp, valid / dims.non_data_parallel_size)
                for loss, (_, valid) in zip(losses, counts, strict=False)
            ],
        )

    @contextmanager
    def _leaving_out_if(self, is_left_out: Callable[[float | None], bool]) -> Iterator[None]:
        """Puts the question at each optimizer's `step`, since only then is the norm known."""

        def is_spike() -> bool:
            return is_left_out(self._train_step.figures.whole_norm)

        def guarded(step: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(step)
            def step_or_not(*args: Any, **named: Any) -> Any:
                if not is_spike():
                    return step(*args, **named)
                own = self._train_step.own
                for attempt in own.attempts if own else ():
                    attempt.before_update()
                return None

            return step_or_not

        def refuse_spike(*_: Any) -> None:
            if is_spike():
                raise CannotTrain(
                    "fault_tolerance.skip_spikes cannot leave this update out, since the job's "
                    "code has kept an optimizer's `step` method. Look it up at each call"
                )

        with ExitStack() as stack:
            for optimizer in self.state.optimizers:
                stack.enter_context(swapped(optimizer, "step", guarded(optimizer.step)))
                if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # A wrapper may have none.
                    stack.enter_context(optimizer.register_step_pre_hook(refuse_spike))
            yield

    @contextmanager
    def _in_step(self, step: int) -> Iterator[None]:
        """A user's model or `train_step` may read the counts. They move only with a commit."""
        tokens_seen = self.parts.train_state.ntokens_seen
        self.set_step(step - 1, is_under_way=True)
        try:
            yield
        finally:
            self.set_step(step - 1)
            self.parts.train_state.ntokens_seen = tokens_seen

    @contextmanager
    def _while_drawing(self, drawn: list[Batch]) -> Iterator[None]:
        self._train_step.follow_ramp(self.step + 1)
        with self._in_step(self.step + 1):
            yield

    def _add_other_models(self, scope: Scope) -> None:
        """Has heals carry the weights that the trainer holds beside the model's, as a teacher's."""
        known = set(map(id, (*self.state.weights, *self._modules)))
        others = [each for each in TrainerSnapshot(scope).objects.values() if id(each) not in known]
        scope.other_modules = {id(each) for each in others if isinstance(each, torch.nn.Module)}
        self._fsdp_modules += [each for each in others if isinstance(each, FSDPModule)]
        kinds = torch.nn.Parameter, DTensor
        weights = [each for each in others if isinstance(each, kinds) and not each.is_meta]
        self.state.averages = lambda: weights

    def _clear_counters(self) -> None:
        for counter in self.counters:
            counter.zero_()

    @abstractmethod
    def _count_tokens(self, batch: Batch) -> tuple[int, int]:
        """Returns the tokens of a batch, and those of them that count in the loss."""


def _after_shape_inference(schedule: Any, undo: Callable[[], None]) -> None:
    """Has each stage of the schedule call `undo` once it has found its shapes.

    A stage finds them by a real forward pass, before its first step and again after a validation.
    An MoE layer would count that pass's tokens as if they had been trained on.
    """
    for stage in getattr(schedule, "_stages", None) or [schedule._stage]:
        clean_up = getattr(stage, "_post_metadata_inference_cleanup", lambda: None)

        def clean_up_and_undo(clean_up: Callable[[], None] = clean_up) -> None:
            clean_up()
            undo()

        stage._post_metadata_inference_cleanup = clean_up_and_undo

"""Extends a trainer class of TorchTitan 0.2.2 so that its steps go through the quorum."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torchtitan.components.dataloader import DataloaderExhaustedError, ParallelAwareDataloader
from torchtitan.components.metrics import _get_metrics_rank, build_metrics_processor
from torchtitan.distributed import utils as dist_utils
from torchtitan.train import Trainer

from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.adapters.titan.layout import JobLayout
from titan_elastic.adapters.titan.loop import QuorumLoop
from titan_elastic.adapters.titan.metrics import send_to_controller, without_writers
from titan_elastic.adapters.titan.own_code.generator import is_from_generator
from titan_elastic.adapters.titan.own_code.snapshot import Scope
from titan_elastic.adapters.titan.rank import AccumulationOfOneSlot, Rank, prepare_trainer
from titan_elastic.adapters.titan_0_2.checkpoints import ManagerSerializer, SlotCursors, enabled
from titan_elastic.adapters.titan_0_2.data import SlotLoaders, make_cursors_exact
from titan_elastic.adapters.titan_0_2.engine import TrainerEngine
from titan_elastic.adapters.titan_0_2.train_step import TrainStep, own_step
from titan_elastic.adapters.titan_0_2.validation import SlotValidation
from titan_elastic.compat.dtensor import rough_weights
from titan_elastic.config import ConfigError
from titan_elastic.replica.algorithms.base import Algorithm
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.data.streams import SlotStreams


class _QuorumCheckpointer:
    """Replaces the checkpoint manager in TorchTitan's loop. The session drives the real one."""

    def __init__(self, manager: Any, loop: QuorumLoop) -> None:
        self._manager = manager
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def load(self, step: int = -1) -> None:
        self._loop.join()

    def save(self, curr_step: int, last_step: bool = False) -> None:
        return

    def close(self) -> None:
        self._loop.close()
        self._manager.close()


class ElasticTrainer(Trainer):
    """Goes in front of the user's trainer class, so `super()` is that class.

    Its private names begin with two underscores, so that they cannot clash with the user's.
    """

    checkpointer: Any
    gradient_accumulation_steps: Any = AccumulationOfOneSlot()
    # How the constructor has built the validator, and the loader that this had.
    __validator_builder: Any = None
    __validators_loader: Any = object()

    def __init__(self, job: TitanJob, rank: Rank) -> None:
        config, layout = job.config, rank.layout
        self.__job, self.__agent = job, rank.agent
        self.__loaders = loaders = SlotLoaders(self, job, rank)
        self.__has_stepped = False
        prepare_trainer(self, job, rank, profiler="profiling")
        make_cursors_exact()
        with rough_weights() if self.weights_will_be_replaced else contextlib.nullcontext():
            super().__init__(config)
        if self.dataloader is None:
            raise ConfigError(f"model {config.model.name} has no data loader to take slots from")

        context = rank.connect()
        engine = self.__build_engine(layout, context)
        validation = None
        if validator := engine.parts.validator:
            slots = layout.settings.group_size
            build, loader = self.__validator_builder, self.__validators_loader
            validation = SlotValidation(validator, loaders, slots, build, loader)
            validation.any_batch = lambda: engine.any_batch
            engine.launch_state["validation_places"] = validation
        self.__loop = QuorumLoop(
            job,
            layout,
            context,
            engine,
            validation,
            self.__open_serializer,
            DataloaderExhaustedError,
        )
        self.checkpointer = _QuorumCheckpointer(self.checkpointer, self.__loop)

    @property
    def train_spec(self) -> Any:
        return self.__adapted_spec

    @train_spec.setter
    def train_spec(self, spec: Any) -> None:
        """Swaps in our builders. The constructor sets the spec first, and then builds from it."""
        self.__users_spec = spec
        self.__loaders.build_dataloader = spec.build_dataloader_fn
        self.__adapted_spec = dataclasses.replace(
            spec,
            build_dataloader_fn=spec.build_dataloader_fn and self.__loaders.build_own,
            build_validator_fn=spec.build_validator_fn and self.__build_validator,
            build_metrics_processor_fn=self.__build_metrics_processor,
        )

    def train(self) -> None:
        self.__loop.run(super().train)

    def should_continue_training(self) -> bool:
        method, caller = super().should_continue_training, sys._getframe(1).f_globals["__name__"]
        return self.__loop.should_continue(method, Trainer.should_continue_training, caller)

    def train_step(self, data_iterator: Any) -> None:
        self.__loop.train_step(is_from_generator(data_iterator, type(self), "batch_generator"))
        if not self.__has_stepped and self.step != 1:  # TorchTitan does this at step 1 only.
            seconds = self.job_config.comm.train_timeout_seconds
            dist_utils.set_pg_timeouts(timedelta(seconds=seconds), self.parallel_dims)
        self.__has_stepped = True

    def forward_backward_step(self, **arguments: Any) -> torch.Tensor:
        return self.__train_step.microbatch(**arguments)

    def __build_engine(self, layout: JobLayout, context: RankContext) -> TrainerEngine:
        job, ranks, scope, own = self.__job, context.intra_replica, None, None
        # A semi-synchronous replica takes whole steps of its own, as a plain job does.
        if job.has_own_loop_code and not job.fault_tolerance.semi_sync_method:
            scope = Scope(self, self, [self.lr_schedulers])
        if scope and job.own_step:
            own = own_step(self, job, scope, batches=layout.accumulation, intra_replica=ranks)
        self.__train_step = TrainStep(self, layout.settings.batches, own, ranks, super())
        return TrainerEngine(self, self.__train_step, self.__loaders, scope)

    def __build_validator(self, **arguments: Any) -> Any:
        build = partial(self.__users_spec.build_validator_fn, **arguments)
        validator = build()
        if self.__validator_builder is None:
            self.__validator_builder = build
            self.__validators_loader = getattr(validator, "validation_dataloader", None)
        return validator

    def __open_serializer(
        self, algorithm: Algorithm, streams: SlotStreams, extras: Mapping[str, Any]
    ) -> ManagerSerializer:
        cursors = SlotCursors(
            streams,
            dp_ranks=[self.__loaders.dp_rank(slot) for slot in range(len(streams.cursors))],
            dp_world_size=self.__loaders.dp_world_size,
            has_usual_form=type(self.dataloader).state_dict is ParallelAwareDataloader.state_dict,
        )
        section = self.__job.checkpoint
        manager = (
            self.checkpointer if self.__job.has_checkpoints else enabled(self.checkpointer, section)
        )
        return ManagerSerializer(section, manager, algorithm.state, cursors, extras)

    def __build_metrics_processor(self, config: Any, parallel_dims: Any, model_args: Any) -> Any:
        """Under a controller, sends TensorBoard's and W&B's values to the job's one writer."""
        build = self.__users_spec.build_metrics_processor_fn or build_metrics_processor
        if not self.__agent.has_controller:
            return build(config, parallel_dims, model_args)
        with without_writers(config.metrics):
            processor = build(copy.deepcopy(config), parallel_dims, model_args)
        if torch.distributed.get_rank() == _get_metrics_rank(parallel_dims, config):
            send_to_controller(processor, config.metrics, self.__agent)
        return processor

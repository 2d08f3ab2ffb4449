"""Extends a trainer class of TorchTitan 0.4 so that its steps go through the quorum."""

import contextlib
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from torchtitan.components.checkpointer import MODEL
from torchtitan.components.data.loader import DataloaderExhaustedError
from torchtitan.distributed.utils import set_pg_timeouts
from torchtitan.observability.metrics import _get_metrics_rank
from torchtitan.observability.structured_logger import init_structured_logger
from torchtitan.trainer import Trainer

from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.adapters.titan.layout import JobLayout
from titan_elastic.adapters.titan.loop import QuorumLoop
from titan_elastic.adapters.titan.metrics import send_to_controller, without_writers
from titan_elastic.adapters.titan.own_code.generator import is_from_generator
from titan_elastic.adapters.titan.own_code.snapshot import Scope
from titan_elastic.adapters.titan.rank import AccumulationOfOneSlot, Rank, prepare_trainer
from titan_elastic.adapters.titan_0_4.checkpoints import ManagerSerializer, SlotCursors
from titan_elastic.adapters.titan_0_4.data import SlotLoaders
from titan_elastic.adapters.titan_0_4.engine import TrainerEngine
from titan_elastic.adapters.titan_0_4.train_step import TrainStep, own_step
from titan_elastic.adapters.titan_0_4.validation import SlotValidation
from titan_elastic.replica.algorithms.base import Algorithm
from titan_elastic.replica.checkpoints.options import DATALOADER, TRAIN_STATE
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.data.streams import SlotStreams


def start_structured_log(job: TitanJob, source: str) -> None:
    is_wanted = job.config.debug.enable_structured_logging
    init_structured_logger(source=source, output_dir=job.dump_folder, enable=is_wanted)


class ElasticTrainer(Trainer):
    """Goes in front of the user's trainer class, so `super()` is that class.

    Its private names begin with two underscores, so that they cannot clash with the user's.
    """

    gradient_accumulation_steps: Any = AccumulationOfOneSlot()

    def __init__(self, job: TitanJob, rank: Rank) -> None:
        start_structured_log(job, f"training.replica_{rank.identity.replica}")
        config, has_controller = job.config, rank.agent.has_controller
        self.__job, self.__has_stepped = job, False
        self.__loaders = loaders = SlotLoaders(self, job, rank)
        prepare_trainer(self, job, rank, profiler="profiler")
        with (
            loaders.building_own(config.dataloader),
            without_writers(config.metrics) if has_controller else contextlib.nullcontext(),
        ):
            super().__init__(config)
        if has_controller and torch.distributed.get_rank() == self.__metrics_rank():
            send_to_controller(self.metrics_processor, config.metrics, rank.agent)

        context, layout = rank.connect(), rank.layout
        self.__engine = engine = self.__build_engine(layout, context)
        validator = engine.parts.validator
        validation = validator and SlotValidation(validator, loaders, layout.settings.group_size)
        self.__loop = QuorumLoop(
            job,
            layout,
            context,
            engine,
            validation,
            self.__open_serializer,
            DataloaderExhaustedError,
        )
        self.engine.load_checkpoint = self.__loop.join
        self.engine.save_checkpoint = lambda last_step=False: False

    def train(self) -> None:
        self.__loop.run(super().train)

    def should_continue_training(self) -> bool:
        self.__engine.restart_timers_after_a_log()
        method, caller = super().should_continue_training, sys._getframe(1).f_globals["__name__"]
        return self.__loop.should_continue(method, Trainer.should_continue_training, caller)

    def train_step(self, data_iterator: Any) -> None:
        self.__loop.train_step(is_from_generator(data_iterator, type(self), "microbatch_generator"))
        if not self.__has_stepped:  # TorchTitan misses this if a heal has skipped some steps.
            timeout = timedelta(seconds=self.config.comm.train_timeout_seconds)
            set_pg_timeouts(timeout, self.engine.parallelism_context)
        self.__has_stepped = True

    def close(self) -> None:
        self.__loop.close()
        super().close()

    def __build_engine(self, layout: JobLayout, context: RankContext) -> TrainerEngine:
        job, ranks, optim = self.__job, context.intra_replica, self.engine.optim
        scope = own = None
        if job.has_own_loop_code:
            scope = Scope(self, self.engine, [optim, optim.lr_schedulers])
        if scope and job.own_step:
            own = own_step(self, job, scope, batches=layout.accumulation, intra_replica=ranks)
        train_step = TrainStep(self, layout.settings.batches, own, ranks, super().train_step)
        return TrainerEngine(self, train_step, self.__loaders, scope)

    def __metrics_rank(self) -> int:
        return _get_metrics_rank(
            parallelism_context=self.engine.parallelism_context,
            pp_schedule=self.config.parallelism.pipeline_parallel_schedule,
        )

    def __open_serializer(
        self, algorithm: Algorithm, streams: SlotStreams, extras: Mapping[str, Any]
    ) -> ManagerSerializer:
        manager = self.engine.checkpointer if self.__job.has_checkpoints else self.__own_manager()
        cursors = SlotCursors(streams, self.__loaders, self.dataloader)
        return ManagerSerializer(self.__job.checkpoint, manager, algorithm.state, cursors, extras)

    def __own_manager(self) -> Any:
        """Returns a manager for the safety checkpoints of a job that has no checkpointer."""
        engine = self.engine
        manager = self.__job.checkpoint.build(
            model_parts=[],  # It would call `state_dict` at once, which only a save may fail at.
            optimizers=engine.optim.optimizers,
            lr_schedulers=engine.optim.lr_schedulers,
            ema=engine.optim.ema,
            extra_states={TRAIN_STATE: engine, DATALOADER: self.dataloader},
            sd_adapter=None,
        )
        manager.states[MODEL].model = engine.model_parts
        return manager

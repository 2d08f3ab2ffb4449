"""Extends a TorchTitan trainer class so that its steps go through the quorum.

TorchTitan's own loop stays in charge:

    checkpointer.load()                  # Here: joins the job, by a heal or from a checkpoint.
    while should_continue_training():    # Here: computes units until the quorum agrees on a step.
        train_step()                     # Here: applies that step.
        checkpointer.save()              # Here: nothing, because the quorum decides when to save.
"""

import contextlib
import copy
import dataclasses
from datetime import timedelta
from typing import Any

import torch
import torch._dynamo
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.metrics import _get_metrics_rank, build_metrics_processor
from torchtitan.distributed import utils as dist_utils
from torchtitan.train import Trainer

from titan_elastic.adapters.titan_0_2.checkpoints.cursors import SlotCursors
from titan_elastic.adapters.titan_0_2.checkpoints.serializer import open_storage
from titan_elastic.adapters.titan_0_2.data import SlotLoaders
from titan_elastic.adapters.titan_0_2.engine import TitanEngine
from titan_elastic.adapters.titan_0_2.layout import Layout
from titan_elastic.adapters.titan_0_2.metrics import LinkLogger, report_validations
from titan_elastic.adapters.titan_0_2.options import replica_options
from titan_elastic.adapters.titan_0_2.patches.cpu import for_this_machine
from titan_elastic.adapters.titan_0_2.patches.loaders import make_cursors_exact
from titan_elastic.adapters.titan_0_2.patches.traces import place_traces
from titan_elastic.adapters.titan_0_2.train_step import TrainStep
from titan_elastic.adapters.titan_0_2.validation import adapt_validator
from titan_elastic.compat import nccl
from titan_elastic.compat.dtensor import rough_weights
from titan_elastic.config import ConfigError
from titan_elastic.policy.hangs import Phase
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.algorithms.base import Algorithm
from titan_elastic.replica.checkpoints.storage import FolderStorage
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity
from titan_elastic.replica.main import connect_ranks, handle_signals, open_session
from titan_elastic.replica.session import Session


class _QuorumCheckpointer:
    """Replaces the checkpoint manager in TorchTitan's loop. The session drives the real one."""

    def __init__(self, manager: Any, session: Session, storage: FolderStorage) -> None:
        self.maybe_wait_for_staging = manager.maybe_wait_for_staging
        self._manager = manager
        self._session = session
        self._storage = storage

    def load(self, step: int = -1) -> None:
        self._session.join()

    def save(self, step: int, last_step: bool = False) -> None:
        return

    def close(self) -> None:
        self._session.close()
        self._storage.close()
        self._manager.close()


class _ElasticTrainer(Trainer):
    """Goes in front of the user's trainer class, so `super()` is that class.

    Its private names begin with two underscores, so that they cannot clash with the user's.
    """

    checkpointer: Any

    def __init__(
        self,
        config: Any,
        layout: Layout,
        identity: ReplicaIdentity,
        agent: AgentLink,
        heartbeat: HeartbeatSender,
    ) -> None:
        self.__agent = agent
        own_slot = identity.replica % layout.settings.group_size
        self.__loaders = loaders = SlotLoaders(self, layout, own_slot)
        self.__has_stepped = False
        # Once training has begun, a heal or a checkpoint replaces a new replica's weights.
        self.weights_will_be_replaced = identity.committed_term > 0
        place_traces(config, identity.replica, agent.warn)
        make_cursors_exact()
        nccl.set_process_defaults()
        with rough_weights() if self.weights_will_be_replaced else contextlib.nullcontext():
            super().__init__(config)
        if self.dataloader is None:
            raise ConfigError(f"model {config.model.name} has no data loader to take slots from")
        self.gradient_accumulation_steps = layout.accumulation
        torch._dynamo.on_compile_start(lambda _: heartbeat.set_compiling(True))
        torch._dynamo.on_compile_end(lambda _: heartbeat.set_compiling(False))

        self.__context = context = connect_ranks(identity, agent, heartbeat)
        self.__train_step = TrainStep(
            self, super().train_step, super().forward_backward_step, context.intra_replica
        )
        self.__engine = engine = TitanEngine(self, self.__train_step, loaders)
        engine.connect_lazy_groups()
        options = replica_options(self, super(), layout, engine, loaders, agent.has_controller)
        self.__session = open_session(context, options, engine, self.__open_storage)
        self.checkpointer = _QuorumCheckpointer(self.checkpointer, self.__session, self.__storage)
        if validator := getattr(self, "validator", None):
            adapt_validator(validator, config, layout, context, engine.any_batch)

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
            build_metrics_processor_fn=self.__build_metrics_processor,
        )

    def train(self) -> None:
        handle_signals(self.__session)
        self.__session.wait_for_admission()
        try:
            super().train()
        except Exception:
            self.step = self.__session.step  # TorchTitan's loop counts a step before it is applied.
            self.__session.save_before_crashing()
            raise

    def should_continue_training(self) -> bool:
        self.__engine.reshard()
        if self.__user_wants_to_finish():
            self.__session.finish_early()
        with self.__context.heartbeat(Phase.EXCHANGE):
            return self.__session.agree()

    def train_step(self, data_iterator: Any) -> None:
        self.__session.apply()
        if not self.__has_stepped and self.step != 1:  # TorchTitan does this at step 1 only.
            seconds = self.job_config.comm.train_timeout_seconds
            dist_utils.set_pg_timeouts(timedelta(seconds=seconds), self.parallel_dims)
        self.__has_stepped = True

    def forward_backward_step(self, **arguments: Any) -> torch.Tensor:
        return self.__train_step.microbatch(**arguments)

    def __user_wants_to_finish(self) -> bool:
        """Asks a subclass's own `should_continue_training`. It is enough if one rank says no."""
        users_method = super().should_continue_training
        if getattr(users_method, "__func__", None) is Trainer.should_continue_training:
            return False
        return not self.__context.intra_replica.all(bool(users_method()))

    def __open_storage(self, algorithm: Algorithm, streams: SlotStreams) -> FolderStorage:
        cursors = SlotCursors(
            streams,
            dp_ranks=[self.__loaders.dp_rank(slot) for slot in range(len(streams.cursors))],
            dp_world_size=self.__loaders.dp_world_size,
            has_usual_form=type(self.dataloader).state_dict is ParallelAwareDataloader.state_dict,
        )
        self.__storage = open_storage(
            self.job_config,
            self.checkpointer,
            self.__context,
            algorithm.state,
            cursors,
            algorithm.extra_checkpoint_state,
        )
        return self.__storage

    def __build_metrics_processor(self, config: Any, parallel_dims: Any, model_args: Any) -> Any:
        """Under a controller, sends TensorBoard's and W&B's values to the job's one writer."""
        build = self.__users_spec.build_metrics_processor_fn or build_metrics_processor
        if not self.__agent.has_controller:
            return build(config, parallel_dims, model_args)
        without_writers = copy.deepcopy(config)
        without_writers.metrics.enable_tensorboard = without_writers.metrics.enable_wandb = False
        processor = build(without_writers, parallel_dims, model_args)
        is_wanted = config.metrics.enable_tensorboard or config.metrics.enable_wandb
        if torch.distributed.get_rank() == _get_metrics_rank(parallel_dims, config):
            report_validations(processor, self.__agent)
            if is_wanted:
                processor.logger = LinkLogger(self.__agent)
        return processor


def train(
    trainer_class: type[Trainer],
    config: Any,
    layout: Layout,
    identity: ReplicaIdentity,
    agent: AgentLink,
    heartbeat: HeartbeatSender,
) -> None:
    """Runs one rank of a replica until the replica leaves the job."""
    bases = _ElasticTrainer, for_this_machine(trainer_class)
    trainer = type(trainer_class.__name__, bases, {})(config, layout, identity, agent, heartbeat)
    trainer.train()
    trainer.close()


def train_plainly(trainer_class: type[Trainer], config: Any) -> None:
    """Runs one rank of a job without fault tolerance, as TorchTitan's own `main` would."""
    trainer = for_this_machine(trainer_class)(config)
    if config.checkpoint.create_seed_checkpoint:
        trainer.checkpointer.save(curr_step=0, last_step=True)
    elif config.comm.mode != "local_tensor":
        trainer.train()
    trainer.close()

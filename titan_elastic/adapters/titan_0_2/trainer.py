"""Extends a TorchTitan trainer class so that its steps go through the quorum."""

import contextlib
import copy
import dataclasses
import signal
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch._dynamo
from torch.distributed.checkpoint.stateful import Stateful
from torchtitan.components.dataloader import DataloaderExhaustedError, ParallelAwareDataloader
from torchtitan.components.metrics import _get_metrics_rank, build_metrics_processor
from torchtitan.components.validate import Validator
from torchtitan.distributed import utils as dist_utils
from torchtitan.train import Trainer

from titan_elastic.adapters.titan_0_2.checkpoints.cursors import SlotCursors
from titan_elastic.adapters.titan_0_2.checkpoints.storage import Checkpoints
from titan_elastic.adapters.titan_0_2.engine import Model
from titan_elastic.adapters.titan_0_2.layout import Layout
from titan_elastic.adapters.titan_0_2.metrics import GlobalMetrics, LinkLogger
from titan_elastic.adapters.titan_0_2.patches.cpu import for_this_machine
from titan_elastic.adapters.titan_0_2.patches.loaders import make_cursors_exact
from titan_elastic.adapters.titan_0_2.patches.traces import place_traces
from titan_elastic.adapters.titan_0_2.patches.validation import evened_out
from titan_elastic.adapters.titan_0_2.semi_sync import SemiSynchronous
from titan_elastic.adapters.titan_0_2.settings import shared_settings
from titan_elastic.adapters.titan_0_2.synchronous import Synchronous
from titan_elastic.compat import nccl
from titan_elastic.compat.dtensor import rough_weights
from titan_elastic.compat.linux import BREAK_OFF_READ
from titan_elastic.config import ConfigError
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.history import digest
from titan_elastic.protocol.messages import StateVersion
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import seed_generators
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity
from titan_elastic.replica.session import Session
from titan_elastic.replica.streams import SlotStreams


class _QuorumCheckpointer:
    """Stands in the training loop for the checkpoint manager, which the session now drives."""

    def __init__(self, manager: Any, session: Session, checkpoints: Checkpoints) -> None:
        self.maybe_wait_for_staging = manager.maybe_wait_for_staging
        self._manager = manager
        self._session = session
        self._checkpoints = checkpoints

    def load(self, step: int = -1) -> None:
        self._session.join()

    def save(self, step: int, last_step: bool = False) -> None:
        return

    def close(self) -> None:
        self._session.close()
        self._checkpoints.close()
        self._manager.close()


class _Elastic(Trainer):
    """TorchTitan's loop asks whether to go on and then steps. Here the question does the work:
    it computes slots until the quorum agrees, and `train_step` applies what was agreed."""

    checkpointer: Any
    ntokens_seen: int

    def __init__(
        self,
        config: Any,
        layout: Layout,
        identity: ReplicaIdentity,
        agent: AgentLink,
        activity: HeartbeatSender,
    ) -> None:
        self._layout, self._identity, self._activity = layout, identity, activity
        self._agent = agent
        self._has_stepped = False
        self._opening_seconds = 0.0
        # Once training has begun, a new replica's weights are always replaced.
        self.weights_are_spare = identity.committed_term > 0
        place_traces(config, identity.replica, agent.warn)
        make_cursors_exact()
        nccl.set_process_defaults()
        with rough_weights() if self.weights_are_spare else contextlib.nullcontext():
            super().__init__(config)
        if self.dataloader is None:
            raise ConfigError(f"model {config.model.name} has no data loader to take slots from")
        self.gradient_accumulation_steps = layout.accumulation
        torch._dynamo.on_compile_start(lambda _: activity.set_compiling(True))
        torch._dynamo.on_compile_end(lambda _: activity.set_compiling(False))
        self._siblings = siblings = IntraReplicaGroup(activity)
        shared_id = siblings.share(identity.incarnation_id)  # Under torchrun each rank drew one.
        self._identity = dataclasses.replace(identity, incarnation_id=shared_id)
        self._model = Model(self, super().train_step, super().forward_backward_step, siblings)
        self._session = self._open_session(siblings)

    @property
    def train_spec(self) -> Any:
        return self._adapted_spec

    @train_spec.setter
    def train_spec(self, spec: Any) -> None:
        """The constructor builds from the spec, so this is where its choices can be changed."""
        self._spec = spec
        self._adapted_spec = dataclasses.replace(
            spec,
            build_dataloader_fn=spec.build_dataloader_fn and self._build_own_loader,
            build_metrics_processor_fn=self._build_metrics,
        )

    def train(self) -> None:
        session = self._session
        # Until now there was nothing to lose, and SIGTERM simply ended the process.
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: session.ask_to_leave())
        signal.signal(BREAK_OFF_READ, self._activity.break_off_read)
        self._activity.switch(Phase.WAITING)
        self._agent.wait_for_admission(session.peers.lose, self._activity.first_guess)
        self._activity.switch(Phase.BETWEEN_STEPS)
        try:
            super().train()
        except Exception:
            self.step = session.step  # TorchTitan's loop counts a step before it is applied.
            session.save_before_crashing()
            raise

    def should_continue_training(self) -> bool:
        self._model.reshard()
        if self._wants_to_finish():
            self._session.finish_early()
        with self._activity(Phase.EXCHANGE):
            return self._session.agree()

    def train_step(self, data_iterator: Any) -> None:
        self._session.apply()
        if not self._has_stepped and self.step != 1:  # TorchTitan does this at step 1 only.
            seconds = self.job_config.comm.train_timeout_seconds
            dist_utils.set_pg_timeouts(timedelta(seconds=seconds), self.parallel_dims)
        self._has_stepped = True

    def forward_backward_step(self, **arguments: Any) -> torch.Tensor:
        return self._model.microbatch(**arguments)

    def _wants_to_finish(self) -> bool:
        """Asks a subclass's own `should_continue_training`. One rank's no is enough."""
        theirs = super().should_continue_training
        if getattr(theirs, "__func__", None) is Trainer.should_continue_training:
            return False
        return not self._siblings.all(bool(theirs()))

    def _watch_validation(self, validator: Any, any_batch: Any) -> None:
        validate = validator.validate
        may_be_uneven = (
            getattr(validate, "__func__", None) is Validator.validate
            and self.job_config.validation.steps == -1
            and self._layout.data_ranks > 1
        )

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._activity(Phase.VALIDATE), contextlib.ExitStack() as afterwards:
                if may_be_uneven:
                    own = validator.validation_dataloader
                    afterwards.callback(setattr, validator, "validation_dataloader", own)
                    validator.validation_dataloader = evened_out(own, any_batch, self._siblings.all)
                return validate(*args, **kwargs)

        validator.validate = watched

    def _open_session(self, siblings: IntraReplicaGroup) -> Session:
        config, layout, activity = self.job_config, self._layout, self._activity
        identity, agent = self._identity, self._agent
        group_size = layout.rules.group_size
        loader_state = type(self.dataloader).state_dict
        unused = {identity.replica: self.dataloader}
        streams = SlotStreams(
            group_size,
            lambda slot: unused.pop(slot) if slot in unused else self._build_loader(slot),
            self._iterate,
            activity,
        )
        streams.opening_seconds = self._opening_seconds
        cursors = SlotCursors(
            streams,
            dp_ranks=[self._dp_rank(slot) for slot in range(group_size)],
            dp_world_size=group_size * layout.data_ranks,
            usual_form=loader_state is ParallelAwareDataloader.state_dict,
        )
        with activity(Phase.WARM_UP):
            batch = self._warm_up(streams)

        objects = {"trainer": self, "schedule": self.lr_schedulers, "data": streams}
        validator = getattr(self, "validator", None)
        if isinstance(loader := getattr(validator, "validation_dataloader", None), Stateful):
            objects["validation"] = loader
        metrics = GlobalMetrics(self, cursors.dp_world_size)
        learner: Synchronous | SemiSynchronous = (
            SemiSynchronous(self._model, layout, metrics, objects)
            if config.fault_tolerance.semi_sync_method
            else Synchronous(self._model, layout, metrics, objects, batch)
        )
        if validator:
            self._watch_validation(validator, batch)
        if validator and layout.rules.stride > 1:
            due, stride = validator.should_validate, layout.rules.stride
            validator.should_validate = lambda step: any(map(due, range(step, 0, -1)[:stride]))

        manager = self.checkpointer
        checkpoints = Checkpoints(
            config, manager, identity, agent, siblings, learner.state, cursors, learner.checkpointed
        )
        timeout = config.fault_tolerance.process_group_timeout_ms / 1000
        session = Session(
            rules=layout.rules,
            identity=identity,
            agent=agent,
            activity=activity,
            siblings=siblings,
            peers=CrossReplicaGroup(
                layout.backend, self.device, timeout, activity, identity.secret
            ),
            streams=streams,
            learner=learner,
            storage=checkpoints,
            settings=shared_settings(config, layout, self._model.parameters, self._first_batch()),
            checksum_interval=layout.checksum_interval,
            final_save_timeout=config.fault_tolerance.final_save_timeout_seconds,
            reseed=self._reseed,
            validates=validator.should_validate if validator else lambda step: False,
        )
        activity.saving = lambda: checkpoints.saving
        checkpoints.before_publishing = session.before_publishing
        self.checkpointer = _QuorumCheckpointer(manager, session, checkpoints)
        return session

    def _warm_up(self, streams: SlotStreams) -> Any:
        """Returns a batch. The time that it takes is the first guess at how long a slot is."""
        replica, layout = self._identity.replica, self._layout
        start = StateVersion(term=0, step=0, lineage="", positions=())
        count = layout.accumulation * layout.rules.stride
        batches = streams.read(replica, count, lambda: self._reseed(start, replica))
        if not batches:
            raise ConfigError(f"the data set has no batch for slot {replica}")
        self._model.connect_lazy_groups()
        self._activity.first_guess = self._identity.cold_slot_seconds
        # DDP adds up in another order in its first backward pass (promise 4).
        if not self._identity.cold_slot_seconds or self.job_config.debug.deterministic:
            started = time.monotonic()
            self._model.warm_up(batches[0])
            self._activity.first_guess = count * (time.monotonic() - started)
        if self.weights_are_spare:
            self._model.rehearse_optimizer_step()
        return batches[0]

    def _first_batch(self) -> Any:
        """Returns the first batch of slot 0, or None if a controller gives all the same paths."""
        if self._agent.has_controller:
            return None
        seed_generators(0, self.device)
        return next(self._iterate(self._build_loader(0)), None)

    def _dp_rank(self, slot: int) -> int:
        return slot * self._layout.data_ranks + self._rank_along("batch")

    def _rank_along(self, dimension: str) -> int:
        mesh = self.parallel_dims.get_optional_mesh(dimension)
        return mesh.get_local_rank() if mesh else 0

    def _reseed(self, mark: StateVersion, slot: int) -> None:
        """Dropout must not depend on who computes a slot, or on what they did before."""
        seed = self.job_config.debug.seed
        place = self._dp_rank(slot), self._rank_along("pp"), self._rank_along("cp")
        mixed = digest(mark.lineage if seed is None else seed, mark.step, place)
        seed_generators(int(mixed, 16) >> 1, self.device)

    def _build_own_loader(self, **_: Any) -> Any:
        started = time.monotonic()
        loader = self._build_loader(self._identity.replica)
        self._opening_seconds = time.monotonic() - started
        return loader

    def _build_loader(self, slot: int) -> Any:
        return self._spec.build_dataloader_fn(
            dp_world_size=self._layout.rules.group_size * self._layout.data_ranks,
            dp_rank=self._dp_rank(slot),
            tokenizer=self.tokenizer,
            job_config=self.job_config,
        )

    def _iterate(self, loader: Any) -> Iterator[Any]:
        # `iter` draws from the random generator, so it runs before the stream is seeded.
        batches = self.batch_generator(iter(loader))

        def next_batch() -> Any:
            metrics = self.metrics_processor
            seen = self.ntokens_seen, metrics.ntokens_since_last_log
            try:
                return next(batches, None)
            except DataloaderExhaustedError:
                return None
            finally:
                # Tokens count when they commit (promise 2), and for speed when they are computed.
                self.ntokens_seen, metrics.ntokens_since_last_log = seen

        return iter(next_batch, None)

    def _build_metrics(self, config: Any, parallel_dims: Any, model_args: Any) -> Any:
        build = self._spec.build_metrics_processor_fn or build_metrics_processor
        if not self._agent.has_controller:
            return build(config, parallel_dims, model_args)
        quiet = copy.deepcopy(config)
        quiet.metrics.enable_tensorboard = quiet.metrics.enable_wandb = False
        processor = build(quiet, parallel_dims, model_args)
        wanted = config.metrics.enable_tensorboard or config.metrics.enable_wandb
        if wanted and torch.distributed.get_rank() == _get_metrics_rank(parallel_dims, config):
            processor.logger = LinkLogger(self._agent)
        return processor


def train(
    trainer_class: type[Trainer],
    config: Any,
    layout: Layout,
    identity: ReplicaIdentity,
    agent: AgentLink,
    activity: HeartbeatSender,
) -> None:
    elastic = type(trainer_class.__name__, (_Elastic, for_this_machine(trainer_class)), {})
    trainer = elastic(config, layout, identity, agent, activity)
    trainer.train()
    trainer.close()


def train_plainly(trainer_class: type[Trainer], config: Any) -> None:
    plain = for_this_machine(trainer_class)(config)
    if config.checkpoint.create_seed_checkpoint:
        plain.checkpointer.save(curr_step=0, last_step=True)
    elif config.comm.mode != "local_tensor":
        plain.train()
    plain.close()

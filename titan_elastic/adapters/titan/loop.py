"""Puts the quorum into TorchTitan's own training loop, which stays in charge:

load the checkpoint                  # Here: joins the job, by a heal or from a checkpoint.
while should_continue_training():    # Here: computes units until the quorum agrees on a step.
    train_step()                     # Here: applies that step.
    save a checkpoint                # Here: nothing, because the quorum decides when to save.

A user's own loop may change the trainer between its first two calls, or lack the first. There,
`train_step` does both parts.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from titan_elastic.adapters.titan.checkpoints.options import checkpoint_options
from titan_elastic.adapters.titan.description import describe_saving, saved_bytes
from titan_elastic.adapters.titan.engine import TitanEngine
from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.adapters.titan.layout import JobLayout
from titan_elastic.adapters.titan.options import replica_options
from titan_elastic.adapters.titan.other_state import for_this_launch
from titan_elastic.adapters.titan.own_code.changes import MidRunChanges
from titan_elastic.adapters.titan.own_code.snapshot import TrainerSnapshot
from titan_elastic.adapters.titan.validation import SharedValidation
from titan_elastic.policy.hangs import Phase
from titan_elastic.replica.algorithms.base import Algorithm
from titan_elastic.replica.checkpoints.storage import FolderStorage
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.main import handle_signals, open_session
from titan_elastic.replica.storage import Serializer

_logger = logging.getLogger(__name__)


class QuorumLoop:
    """Owns a rank's session and its storage. The trainer calls it from the methods of its loop."""

    def __init__(
        self,
        job: TitanJob,
        layout: JobLayout,
        context: RankContext,
        engine: TitanEngine,
        validation: SharedValidation | None,
        open_serializer: Callable[[Algorithm, SlotStreams, Mapping[str, Any]], Serializer],
        data_has_run_out: type[Exception],
    ) -> None:
        """`open_serializer` also takes the extra states. The last is TorchTitan's exception."""
        self._context, self._engine, self._steps = context, engine, layout.settings.steps
        self._data_has_run_out = data_has_run_out
        self._changes = None
        if engine.scope:
            saved = [engine.parts.train_state, *engine.parts.added_states.values()]
            self._changes = MidRunChanges(engine.scope, engine.device, context.agent.warn, saved)
            engine.launch_state["changes"] = self._changes
            if job.has_own_batch_generator and engine.has_own_step:
                engine.carry_generators_changes()
        # The changes come first: they undo all else, and cannot see into large tensors.
        engine.state.objects = {**engine.launch_state, **engine.state.objects}
        # The trainer right after a heal that has brought what its own loop is about to do.
        self._healed: TrainerSnapshot | None = None
        self._has_joined = self._is_titans_loop = self._is_over = False
        # Whether a step is ready to be applied, and whether the session is at work on one.
        self._is_agreed = self._is_in_session = False

        def open_storage(algorithm: Algorithm, streams: SlotStreams) -> FolderStorage:
            launch_id = context.identity.launch_id
            options = checkpoint_options(
                job, engine.loaders.dp_world_size, layout.settings.batches, launch_id
            )
            extras = {
                **algorithm.extra_checkpoint_state,
                **for_this_launch(engine.launch_state, context),
            }
            serializer = open_serializer(algorithm, streams, extras)
            self._storage = FolderStorage(context, options, serializer, layout.settings.group_size)
            return self._storage

        if not context.agent.has_controller and context.rank == 0:  # A controller says it itself.
            stages = job.config.parallelism.pipeline_parallel_degree
            _logger.info(describe_saving(job, stages * saved_bytes(job, engine.all_parameters)))
        engine.connect_lazy_groups()
        options = replica_options(job, layout, engine, context.agent.has_controller)
        self.session = open_session(context, options, engine, open_storage)
        if validation:
            validation.install(context, self.session.share_out, layout.settings.steps_per_commit)

    def run(self, loop: Callable[[], None]) -> None:
        """Runs the trainer's `train`."""
        handle_signals(self.session)
        self.session.wait_for_admission()
        try:
            try:
                loop()
            except self._data_has_run_out:
                if not self._is_over:
                    raise
            if not self._is_over:  # The user's own loop has ended, or was broken off.
                self.join()
                self.session.finish_early()
                self._agree()
        except Exception:
            self._engine.set_step(self.session.step)  # A loop counts a step before it is applied.
            self.session.save_before_crashing()
            raise

    def join(self) -> None:
        """Stands in for the load of a checkpoint."""
        if self._has_joined:
            return
        self._has_joined = True
        if self._changes:
            self._changes.begin()
        self.session.join()
        # A semi-synchronous donor has counted local steps that are not committed.
        self._engine.set_step(self.session.step)
        if self._changes and self._changes.were_all_loaded and self._has_loop_run():
            assert self._engine.scope
            self._healed = TrainerSnapshot(self._engine.scope)

    def should_continue(self, method: Callable[[], bool], titans: Any, caller: str) -> bool:
        """`method` is the trainer's, `titans` is TorchTitan's, and `caller` is a module's name.

        For TorchTitan's loop it returns whether there is a step to apply. It is enough if one rank
        says no.
        """
        is_titans_loop = caller == titans.__module__
        if self._is_in_session or (self._is_titans_loop and not is_titans_loop):
            return method()
        if self._is_over:
            return False
        self._is_titans_loop = is_titans_loop
        self.join()
        self._engine.reshard()
        if getattr(method, "__func__", None) is titans:
            goes_on = method()
        elif self._has_loop_run():  # On the donor, and the heal has brought what it did there.
            goes_on = True
        elif goes_on := self._context.intra_replica.all(bool(method())):
            self._warn_if_cut_short()
        if not goes_on and self.session.step < self._steps:
            self.session.finish_early()
        if goes_on and self.session.step < self._steps and not is_titans_loop:
            return True
        return self._agree()

    def train_step(self, has_usual_data: bool) -> None:
        """Applies a step. For a user's own loop it first agrees on one, as late as it can.

        The loop may have changed the trainer for this step. `has_usual_data` says whether it passes
        on the batch generator's iterator, and not one of its own.
        """
        if not (self._is_agreed or self._is_over):
            self.join()
            if self._healed:
                self._healed.restore()
            if not (has_usual_data or self._is_titans_loop):
                self.session.refuse(
                    "the trainer's own train passes train_step another iterator than that of its "
                    "batch generator, and replicas can share out only the batches of that one. "
                    "Move the code into the generator"
                )
            self._agree()
        while self._is_agreed:
            self._is_agreed, self._is_in_session = False, True
            try:
                if self.session.apply():
                    return
            finally:
                self._is_in_session = False
            self._agree()
        raise self._data_has_run_out

    def close(self) -> None:
        self.session.close()
        self._storage.close()

    def _agree(self) -> bool:
        self._healed, self._is_in_session = None, True
        self._engine.set_step(self.session.step)
        self._engine.reshard()
        if self._changes:
            self._changes.loop_ran_after = self.session.step
        try:
            with self._context.heartbeat(Phase.EXCHANGE):
                self._is_agreed = self.session.agree()
        finally:
            self._is_in_session = False
        self._is_over = not self._is_agreed
        return self._is_agreed

    def _has_loop_run(self) -> bool:
        """Returns whether the state has what the user's loop does before the next step."""
        return bool(self._changes and self._changes.loop_ran_after == self.session.step)

    def _warn_if_cut_short(self) -> None:
        if self.session.step >= self._steps and self._context.rank == 0:
            self._context.agent.warn(
                "the trainer's own should_continue_training would go on, but a job ends at "
                "training.steps. Raise that, and run the same command again"
            )

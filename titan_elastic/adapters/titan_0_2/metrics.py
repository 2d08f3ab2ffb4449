"""Metrics of the whole job, written as one run whichever replica reports them."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from torchtitan.components.metrics import BaseLogger, WandBLogger

from titan_elastic.adapters.titan_0_2.config import parse
from titan_elastic.adapters.titan_0_2.tensorboard_run import Board, run_name
from titan_elastic.ipc.channel import Channel, Message
from titan_elastic.ipc.trainer_messages import Metrics
from titan_elastic.job import launch_script
from titan_elastic.job.source import JobSource
from titan_elastic.protocol.messages import Plan
from titan_elastic.replica.agent_link import AgentLink


class GlobalMetrics:
    """Puts the quorum's loss and token count in place of this replica's own."""

    def __init__(self, trainer: Any, streams: int) -> None:
        self._trainer = trainer
        self._streams = streams
        self._processor = processor = trainer.metrics_processor
        self._log, processor.log = processor.log, self._intercept
        self._should_log = processor.should_log
        self._plan: Plan | None = None
        self._grad_norm = 0.0
        self._extra: dict[str, Any] = {}

    def count(self, plan: Plan) -> None:
        self._plan = plan
        # TorchTitan keeps this count per data rank.
        self._trainer.ntokens_seen += sum(share.tokens for share in plan.counted) // self._streams

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """For steps that have not committed yet (promise 2)."""
        self._plan, self._processor.should_log = None, lambda step: True
        try:
            yield
        finally:
            self._processor.should_log = self._should_log

    def log_window(self, plan: Plan) -> None:
        assert plan.mark and plan.outcome
        if any(map(self._should_log, range(plan.mark.step + 1, plan.outcome.step + 1))):
            self._intercept(plan.outcome.step, 0, 0, self._grad_norm, self._extra)

    def _intercept(
        self,
        step: int,
        own_loss: float,
        own_max_loss: float,
        grad_norm: float,
        extra_metrics: dict[str, Any] | None = None,
    ) -> None:
        self._grad_norm, self._extra = grad_norm, extra_metrics or {}
        if (plan := self._plan) is None:
            return
        if not self._processor.data_loading_times:  # A replica that has just joined read nothing.
            self._processor.data_loading_times.append(0.0)
        extra = {**self._extra, "n_tokens_seen": self._trainer.ntokens_seen * self._streams}
        extra["fault_tolerance/replicas_alive"] = len(plan.holders)
        max_loss = max(share.max_loss for share in plan.counted)
        self._log(step, plan.loss, max_loss, grad_norm, extra_metrics=extra)


class LinkLogger(BaseLogger):
    """Sends metrics to the controller, which passes the first copy of each to `write`."""

    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._agent.send(Metrics(step, metrics))


def write(link: Channel, order: Message) -> None:
    """The one process that writes to TensorBoard and W&B. It ends when its link does."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    launch_script.load(order)
    config = parse(JobSource(**order["job"]))
    while (first := link.receive())["type"] != "metrics":
        pass
    folder = Path(config.job.dump_folder, config.metrics.save_tb_folder)
    name = run_name(folder, first["resumed"], link.warn)
    board = Board(folder / name, link.warn) if config.metrics.enable_tensorboard else None
    wandb, wandb_step = None, 0
    if config.metrics.enable_wandb:
        if not {"WANDB_RESUME_FROM", "WANDB_FORK_FROM"} & set(os.environ):
            os.environ.setdefault("WANDB_RUN_ID", name)
            os.environ.setdefault("WANDB_RESUME", "allow")
        try:
            wandb = WandBLogger(str(folder / name), config)
        except Exception as error:  # As in TorchTitan, training goes on without it.
            link.send("warning", text=f"cannot log to W&B: {error}")
    for message in chain([first], link):
        step = message["step"]
        if message["type"] == "rewind":
            if board:
                board.go_back_to(step)
            continue
        if board:
            board.log(message["values"], step)
        if wandb and step >= wandb_step:  # W&B cannot go back.
            wandb.log(message["values"], wandb_step := step)
    for writer in filter(None, (board, wandb)):
        writer.close()

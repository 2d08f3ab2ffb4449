"""Metrics of the whole job, written as one run whichever replica reports them."""

import os
import signal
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
from titan_elastic.replica.agent_link import AgentLink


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

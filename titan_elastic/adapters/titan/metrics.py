"""Sends the metrics that TorchTitan logs to the controller."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from titan_elastic.ipc.trainer_messages import Metrics, Validated
from titan_elastic.replica.agent_link import AgentLink


class _LinkLogger:
    """Sends metrics to the controller, which passes each step on to the metrics writer."""

    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._agent.send(Metrics(int(step), metrics))

    def close(self) -> None:
        return


@contextmanager
def without_writers(section: Any) -> Iterator[None]:
    """Has a metrics processor that is built meanwhile open neither TensorBoard nor W&B."""
    wanted = section.enable_tensorboard, section.enable_wandb
    section.enable_tensorboard = section.enable_wandb = False
    try:
        yield
    finally:
        section.enable_tensorboard, section.enable_wandb = wanted


def send_to_controller(processor: Any, section: Any, agent: AgentLink) -> None:
    """Has a processor send validation losses, and all else if the `metrics` section wants that."""
    if section.enable_tensorboard or section.enable_wandb:
        processor.logger = _LinkLogger(agent)
    log = processor.log_validation

    def log_and_send(loss: float, step: int, *args: Any, **kwargs: Any) -> None:
        log(loss, step, *args, **kwargs)
        agent.send(Validated(int(step), float(loss)))

    processor.log_validation = log_and_send

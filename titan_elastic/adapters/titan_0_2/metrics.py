"""Sends the metrics that TorchTitan logs to the controller."""

from typing import Any

from torchtitan.components.metrics import BaseLogger

from titan_elastic.ipc.trainer_messages import Metrics, Validated
from titan_elastic.replica.agent_link import AgentLink


class LinkLogger(BaseLogger):
    """Sends metrics to the controller, which passes each step on to the metrics writer."""

    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._agent.send(Metrics(int(step), metrics))


def report_validations(processor: Any, agent: AgentLink) -> None:
    """Has a metrics processor also send each validation's loss to the controller."""
    log = processor.log_validation

    def log_and_send(loss: float, step: int, *args: Any, **kwargs: Any) -> None:
        log(loss, step, *args, **kwargs)
        agent.send(Validated(int(step), float(loss)))

    processor.log_validation = log_and_send

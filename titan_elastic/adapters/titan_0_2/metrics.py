"""Sends the metrics that TorchTitan logs to the controller."""

from typing import Any

from torchtitan.components.metrics import BaseLogger

from titan_elastic.ipc.trainer_messages import Metrics
from titan_elastic.replica.agent_link import AgentLink


class LinkLogger(BaseLogger):
    """Sends metrics to the controller, which passes each step on to the metrics writer."""

    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._agent.send(Metrics(int(step), metrics))

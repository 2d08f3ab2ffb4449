"""Has a host's agent read the job, since the controller has no torch to do it with."""

from titan_elastic.config import ConfigError
from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.ipc.channel import Message


class Interrupted(Exception):
    """The check ended without an answer: with this exit code, and perhaps something to show."""

    def __init__(self, code: int, text: str = "") -> None:
        super().__init__(text)
        self.code = code


async def check_job(host: AgentClient, order: Message, trains_here: bool) -> Message:
    host.do(
        "start_helper",
        name="check",
        task="titan_elastic.adapters.titan_0_2.tasks:check",
        order={**order, "trains_here": trains_here},
        watched=False,
    )
    while True:
        event = await host.inbox.get()
        match event["type"]:
            case "checked":
                job = event
            case "refused":
                raise ConfigError(event["reason"])
            case "agent_lost":
                raise ConnectionError(event["reason"])
            case "signal":
                raise Interrupted(128 + event["number"])
            case "exited" if not event["cause"]:
                return job
            case "exited":  # As when TorchTitan's parser has printed its help or its complaint.
                cause = event["cause"]
                raise Interrupted(2 if cause["code"] else 0, cause["detail"] or cause["summary"])

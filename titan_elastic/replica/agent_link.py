"""A trainer's place in the job, and its line to whoever started it."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from titan_elastic.ipc.channel import Channel
from titan_elastic.job.faults import Fault

_logger = logging.getLogger(__name__)


@dataclass
class AgentLink:
    replica: int
    token: str
    lighthouse: str
    # The address that peers reach this host at.
    host: str
    secret: str = field(default="", repr=False)
    # The rest is set only under the controller.
    link: Channel | None = None
    run: str | None = None
    committed_term: int = 0
    # Set if the job's first slot took hardly longer than its others, so a warm-up would not pay.
    cold_slot_seconds: float = 0.0
    faults: list[Fault] = field(default_factory=list)

    def tell(self, type: str, **fields: Any) -> None:
        if self.link:
            self.link.send(type, **fields)
        if type != "commit":
            _logger.info("titan-elastic: %s %s", type, fields)

    def enter(self, on_lost: Callable[[str], None], cold_slot_seconds: float) -> None:
        """Waits until the controller has stopped calling this place vacant."""
        if (link := self.link) is None:
            return
        admitted = threading.Event()

        def listen() -> None:
            for message in link:
                match message["type"]:
                    case "inject":
                        self.faults += [Fault(**fault) for fault in message["faults"]]
                    case "admit":
                        admitted.set()
                    case "lost":
                        on_lost(message["token"])
            if not admitted.is_set():  # The agent is gone, and this replica holds nothing.
                os._exit(1)

        threading.Thread(target=listen, name="link", daemon=True).start()
        link.send("ready", cold_slot_seconds=cold_slot_seconds)
        admitted.wait()

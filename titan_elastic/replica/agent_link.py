"""A trainer's connection to its agent, and through that to the controller."""

import logging
import os
import queue
import threading
from collections.abc import Callable

import msgspec

from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.trainer_messages import (
    Admit,
    Committed,
    FromTrainer,
    InjectFaults,
    Metrics,
    PeerAdmitted,
    PeerLost,
    Ready,
    Resize,
    SaveNow,
    UseKeepers,
    UseLighthouse,
    Warned,
)
from titan_elastic.job.faults import ScheduledFault
from titan_elastic.protocol.messages import Roster

_logger = logging.getLogger(__name__)


class AgentLink:
    """Sends one rank's messages to the controller, and receives the controller's.

    Under torchrun there is no agent. The link then has no channel, and only writes to the log.
    """

    def __init__(self, channel: Channel | None = None) -> None:
        # The injected faults that this replica has yet to carry out. Another thread appends to it.
        self.faults: list[ScheduledFault] = []
        # The size of the job, once the controller has changed it. Another thread sets it.
        self.roster: Roster | None = None
        # The operator wants a checkpoint of this step or a later one. Another thread sets it.
        self.requested_save = 0
        # How many joiners the controller has announced. Another thread counts them.
        self.admitted_peers = 0
        # Where snapshots are kept, if the job takes any. Another thread sets it.
        self.keepers: UseKeepers | None = None
        # Each is called with the replica's number at its admission, since a spare's changes.
        self.on_admission: list[Callable[[int], None]] = []
        self._channel = channel

    @property
    def has_controller(self) -> bool:
        """Whether a controller started this rank."""
        return self._channel is not None

    def send(self, message: FromTrainer) -> None:
        """Sends a message from any thread, and logs it unless it is one that every step has."""
        if self._channel:
            self._channel.send(message)
        if not isinstance(message, Committed | Metrics):
            level = logging.WARNING if isinstance(message, Warned) else logging.INFO
            tag, fields = message.__struct_config__.tag, msgspec.structs.asdict(message)
            _logger.log(level, "titan-elastic: %s %s", tag, fields)

    def warn(self, text: str) -> None:
        """Shows the user a warning."""
        self.send(Warned(text))

    def wait_for_admission(
        self,
        on_peer_lost: Callable[[str], None],
        on_lighthouse: Callable[[UseLighthouse], None],
        cold_slot_seconds: float,
    ) -> Admit | None:
        """Reports this rank as ready, and returns once its replica may join the quorum.

        Call it once, on every rank. From then on a background thread calls `on_peer_lost` with
        the id of each incarnation that the controller gives up, and `on_lighthouse` with each
        lighthouse to use.
        """
        if (channel := self._channel) is None:
            return None
        admissions: queue.SimpleQueue[Admit] = queue.SimpleQueue()

        def listen() -> None:
            is_admitted = False
            for message in channel:
                match message:
                    case InjectFaults(faults):
                        self.faults += faults
                    case Resize(roster):
                        self.roster = roster
                    case SaveNow(step):
                        self.requested_save = step
                    case Admit() if not is_admitted:
                        is_admitted = True
                        admissions.put(message)
                    case UseKeepers():
                        self.keepers = message
                    case PeerAdmitted():
                        self.admitted_peers += 1
                    case PeerLost(incarnation_id):
                        on_peer_lost(incarnation_id)
                    case UseLighthouse():
                        on_lighthouse(message)
            if not is_admitted:  # The agent is gone, and this replica has nothing to save.
                os._exit(1)

        threading.Thread(target=listen, name="agent link", daemon=True).start()
        self.send(Ready(cold_slot_seconds))
        admission = admissions.get()
        for call in self.on_admission:
            call(admission.replica)
        return admission

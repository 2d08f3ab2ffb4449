"""The workers of an interim controller, which has no right or means to ask a scheduler for more."""

from titan_elastic.controller.launchers.base import Launcher, WorkerAddress
from titan_elastic.ipc.journal import JobState


class Inherited(Launcher):
    """Offers the journal's hosts, and keeps the real launcher's memory."""

    def __init__(self, state: JobState) -> None:
        self._workers = [WorkerAddress(*host.worker) for host in state.hosts.values()]
        self._memory = state.launcher_memory

    def resize(self, count: int, held: int) -> str:
        if count > held:
            return "an interim controller gets no new hosts. Launch the job's command to adopt it"
        return ""

    def poll(self) -> list[WorkerAddress]:
        return self._workers

    def memory(self) -> dict[str, str]:
        return self._memory

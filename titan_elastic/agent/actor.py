"""The Monarch actor through which the controller reaches a host's processes."""

from monarch.actor import Actor, concurrent_endpoint, endpoint

from titan_elastic.agent.processes import Forker, Processes
from titan_elastic.compat.linux import ignore_preemption_signals
from titan_elastic.ipc.agent_messages import Attach, Command, NotificationBatch
from titan_elastic.ipc.agent_socket import AgentSocket


class Agent(Actor):
    """On the controller's own host it has the processes itself, and they end with the controller.

    On a worker's host it only passes messages to and from `resident.py`, because Monarch ends an
    actor whose controller is gone, and no other can attach to it.
    """

    def __init__(self, attach: Attach, agent_socket: str) -> None:
        """`agent_socket` is empty on the controller's own host."""
        ignore_preemption_signals()
        self._processes: Processes | AgentSocket
        if agent_socket:
            self._processes = AgentSocket(agent_socket, attach)
        else:
            self._processes = Processes(Forker(attach, on_worker=False))

    @concurrent_endpoint
    async def poll(self) -> NotificationBatch:
        return await self._processes.poll()

    @endpoint
    async def submit(self, command: Command) -> None:
        self._processes.submit(command)

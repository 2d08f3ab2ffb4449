"""Keeps the lighthouse and the metrics writer running on the controller's own host."""

import signal
from collections.abc import Callable
from pathlib import Path

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.recorder import Recorder
from titan_elastic.ipc.channel import Message
from titan_elastic.policy.restarts import RestartPolicy

LIGHTHOUSE = "lighthouse"
METRICS = "metrics writer"
_TASKS = {
    LIGHTHOUSE: "titan_elastic.services.lighthouse:serve",
    METRICS: "titan_elastic.adapters.titan_0_2.metrics:write",
}
_DELAY = 1.0


class Services:
    def __init__(
        self,
        host: AgentClient,
        order: Message,
        run_dir: Path,
        record: Recorder,
        later: Callable[[float, Callable[[], None]], None],
    ) -> None:
        """`order` has the job, and the lighthouse's address and secret."""
        self.running: set[str] = set()
        # Whether the curves go on from those of an earlier launch or writer.
        self.resumed = False
        self._host = host
        self._order = order
        self._run_dir = run_dir
        self._record = record
        self._later = later
        self._policy = RestartPolicy(1)
        # The last word on each place, which a new lighthouse must hear again.
        self._places: dict[int, Message] = {}
        record.on_rewind = lambda step: host.tell(METRICS, "rewind", step=step)

    def start(self, name: str) -> None:
        self.running.add(name)
        paths = {
            "log": str(self._run_dir / "logs" / f"{name.split()[0]}.log"),
            "lock": str(self._run_dir / ".lighthouse.lock"),
        }
        self._host.do(
            "start_helper",
            name=name,
            task=_TASKS[name],
            order=self._order | paths,
            watched=name == LIGHTHOUSE,
        )
        if name == LIGHTHOUSE:
            for message in self._places.values():
                self._host.tell(LIGHTHOUSE, **message)

    def call_vacant(self, replica: int) -> None:
        self._announce(replica, type="vacant", committed_term=self._record.term)

    def clear(self, replica: int, token: str) -> None:
        """The lighthouse answers with "cleared"."""
        self._announce(replica, type="clear", token=token)

    def log(self, step: int, values: Message) -> None:
        self._host.tell(METRICS, "metrics", step=step, values=values, resumed=self.resumed)

    def kill_lighthouse(self) -> None:
        self._host.do("signal", name=LIGHTHOUSE, number=signal.SIGKILL)

    def finish_metrics(self) -> None:
        self._host.do("hang_up", name=METRICS)

    def failed(self, name: str, cause: Message) -> bool:
        """Returns whether it will be started again."""
        self._record.process_fault(name, None, cause)
        self.resumed |= name == METRICS and self._record.step > 0
        self._policy.committed(0, self._record.step)
        if self._policy.failed(0, name, is_exception=False) is None:
            return False
        # Training stands still without a lighthouse, so there is no backing off.
        self._later(0 if cause["kind"] == "signal" else _DELAY, lambda: self.start(name))
        return True

    def _announce(self, replica: int, **message: object) -> None:
        self._places[replica] = {"replica": replica, **message}
        self._host.tell(LIGHTHOUSE, **self._places[replica])

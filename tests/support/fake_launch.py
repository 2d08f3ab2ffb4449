"""A real supervisor on fake hosts, which a test feeds the messages that agents would send."""

import asyncio
import io
import json

import pytest
from fake_hosts import LAUNCH, FakeConnector, FakeEpoch, FakeHost, job_state
from msgspec.structs import replace

from titan_elastic.controller.cluster import OneMachine, Workers
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.host import Delivery, HostReady, TimerFired
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.supervisor import Supervisor
from titan_elastic.ipc.agent_messages import (
    ExitCause,
    FailureKind,
)
from titan_elastic.ipc.child_messages import (
    LIGHTHOUSE,
    DeathNoticeWithdrawn,
)
from titan_elastic.ipc.trainer_messages import (
    Committed,
    Ready,
)
from titan_elastic.job import events
from titan_elastic.report.console import Console
from titan_elastic.report.history import read_history
from titan_elastic.report.status import status_of

KILLED = ExitCause(rank=0, kind=FailureKind.SIGNAL, summary="killed", signature="SIGKILL")
RAISED = ExitCause(
    rank=0, kind=FailureKind.EXCEPTION, summary="Error", signature="a.py:1", detail="Traceback"
)


class Launch:
    """A running supervisor, whose event loop turns only inside these methods."""

    def __init__(self, loop, folder, on_cluster, adopted=None, **changes):
        """With `adopted`, the state from a journal, it is the successor of that controller."""
        self._loop, self._folder = loop, folder
        self.state = state = adopted or job_state(folder, **changes)
        self.job = job = state.job
        self.local = FakeHost()
        self.log = EventLog(folder, pytest.fail)
        self.console = io.StringIO()
        recorder = Recorder(state, self.log, Console(self.console, 1), None)
        if adopted:
            recorder.replay_log()
        else:
            size = {"group_size": job.group_size, "replicas": job.replicas, "ranks": 1}
            recorder.write(events.JobStarted(pid=1, run_dir="r", steps=10, description=[], **size))
        if on_cluster:
            hosts = [FakeHost(inbox=self.local.inbox, state=each) for each in state.hosts.values()]
            self.connector, self.held = FakeConnector(hosts), FakeEpoch(folder)
            cluster = Workers(state, recorder, self.connector, self.held)
        else:
            cluster = OneMachine(state, recorder, self.local)
        self.cluster = cluster
        self.supervisor = Supervisor(state, self.local, cluster, LAUNCH, recorder, lambda _: None)
        self.running = loop.create_task(self.supervisor.run())
        self._settle()

    def deliver(self, name, *messages, host=None, rank=0):
        """Hands over messages from a group of processes, or with no `name` from a host."""
        for message in messages:
            self.local.inbox.put_nowait(Delivery(message, host or self.local, name, rank))
        self._settle()

    def join(self, name, **changes):
        host = FakeHost(name, self.local.inbox)
        self.deliver(None, HostReady(replace(self.job, **changes)), host=host)
        return host

    def admit(self, *ids):
        for each in ids:
            self.deliver(each, Ready(1.0))
            self.deliver(LIGHTHOUSE, DeathNoticeWithdrawn(each))

    def commit(self, step, *ids, loss=2.5, replicas=(0, 1), seconds=0.1):
        for each in ids:
            commit = Committed(1, step, step - 1, "ab", loss, 64, replicas, (0, 1), seconds)
            self.deliver(each, commit)

    def ask(self, request):
        """Returns the answer to an operator's request, or raises its refusal."""
        return self.supervisor._commands.handle(request)

    def tick(self):
        """Does now what the supervisor does four times a second."""
        self.deliver(None, TimerFired(self.supervisor._tick))

    def status(self):
        history = read_history(self._folder)
        history.is_live = True
        return status_of(history)

    def logged(self, *types):
        """Returns the lines of the event log that have one of these types, less their headers."""
        text = (self._folder / "events.jsonl").read_text()
        lines = map(json.loads, filter(None, text.splitlines()))  # A successor begins a new line.
        return [
            {key: value for key, value in line.items() if key not in ("v", "time", "type")}
            for line in lines
            if line["type"] in types
        ]

    def _settle(self):
        """Turns the loop often enough for a chain of timers with no delay."""
        for _ in range(20):
            self._loop.run_until_complete(asyncio.sleep(0))
        if self.running.done():
            self.running.result()

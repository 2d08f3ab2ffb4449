"""Stand-ins for what the controller talks to, so that its logic runs with no processes."""

import asyncio

from titan_elastic.controller.inbox import Delivery
from titan_elastic.ipc.agent_messages import Forward
from titan_elastic.job.source import JobSource
from titan_elastic.job.spec import ClusterSpec, JobSpec, LaunchSpec

LAUNCH = LaunchSpec(
    source=JobSource("job.toml", "", []), trainer="a:B", script="", ranks=0, launch_id="run"
)
CLUSTER = ClusterSpec(
    launcher="local",
    hosts=[],
    hosts_per_replica=1,
    wanted_hosts=2,
    min_hosts=1,
    host_timeout=60,
    interface="",
    slurm_options=[],
    kubernetes_selector="",
)


def job_spec(folder, **changes):
    """Returns a job of two replicas with one rank each."""
    fields = {
        "title": "test",
        "is_fault_tolerant": True,
        "run_dir": str(folder),
        "checkpoint_dir": str(folder / "checkpoint"),
        "saves_checkpoints": False,
        "group_size": 2,
        "replicas": 2,
        "units": 2,
        "is_resizable": True,
        "ranks": 1,
        "steps": 10,
        "shrink": False,
        "hang_timeout": 0,
        "log_interval": 1,
        "prometheus_port": 0,
        "writes_metrics": False,
        "faults": [],
        "cluster": CLUSTER,
        "description": [],
        "warnings": [],
        "problems": [],
        "host_traits": "gloo",
    }
    return JobSpec(**fields | changes)


class FakeHost:
    """An `AgentClient` that keeps the commands that it is given."""

    def __init__(self, name="localhost", inbox=None):
        self.name, self.address = name, "127.0.0.1"
        self.inbox = inbox or asyncio.Queue()
        self.commands = []

    def send(self, command):
        self.commands.append(command)

    def post(self, message):
        self.inbox.put_nowait(Delivery(message, self))

    def sent(self, kind):
        """Returns the commands of one class."""
        return [command for command in self.commands if isinstance(command, kind)]

    def forwarded(self, name):
        """Returns the messages that were sent to one group of processes."""
        return [command.message for command in self.sent(Forward) if command.name == name]


class FakeConnector:
    """A `HostConnector` that keeps the name and the `avoid` of each host that is released."""

    def __init__(self):
        self.quarantined, self.released = set(), []
        self.added_hosts, self.gives_hosts_back, self.count = 0, False, None

    def resize(self, count, held):
        self.count = count
        return ""

    def release(self, host, avoid):
        self.released.append((host.name, avoid))


class FakeRecorder:
    """A `Recorder` that only keeps the events."""

    def __init__(self):
        self.step, self.events = 0, []

    def write(self, event):
        self.events.append(event)

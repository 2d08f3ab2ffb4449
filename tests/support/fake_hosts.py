"""Stand-ins for what the controller talks to, so that its logic runs with no processes."""

from types import SimpleNamespace

from titan_elastic.controller.host import Host
from titan_elastic.controller.succession import SteppedDown
from titan_elastic.ipc.agent_messages import Forward
from titan_elastic.ipc.journal import HostState, JobState
from titan_elastic.job.code.snapshot import Snapshot
from titan_elastic.job.spec import ClusterSpec, JobSource, JobSpec, LaunchSpec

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


def job_state(folder, **changes):
    return JobState.at_launch(job_spec(folder, **changes), LAUNCH.launch_id)


class FakeHost(Host):
    """A `Host` that keeps the commands that it is given."""

    def __init__(self, name="localhost", inbox=None, state=None):
        super().__init__(state or HostState(name, "127.0.0.1"))
        self.inbox = inbox or self.inbox
        self.commands = []

    def send(self, command):
        self.commands.append(command)

    def sent(self, kind):
        """Returns the commands of one class."""
        return [command for command in self.commands if isinstance(command, kind)]

    def forwarded(self, name):
        """Returns the messages that were sent to one group of processes."""
        return [command.message for command in self.sent(Forward) if command.name == name]


class FakeConnector:
    """A `Connector` that keeps the name and the `avoid` of each host that is released."""

    def __init__(self, adopted=()):
        self.adopted, self.released, self.code = list(adopted), [], Snapshot()
        self.awaited = SimpleNamespace(includes=lambda host: False)
        self.added_hosts, self.gives_hosts_back, self.count = 0, False, None
        # It is its own launcher.
        self.launcher, self.ends_at, self.is_preempted = self, None, False
        self.ready, self.is_requeued = set(), None

    def tell_readiness(self, ready):
        self.ready = ready

    async def finish(self, requeue, cancel):
        self.is_requeued = requeue

    def adopt(self):
        return self.adopted

    def is_in_minority(self):
        return False

    def give_up_awaited(self, training):
        """Every host answers."""

    def resize(self, count, held):
        self.count = count
        return ""

    def release(self, host, avoid):
        self.released.append((host.name, avoid))


class FakeEpoch:
    """A `HeldEpoch` that ends when the test sets `is_over`."""

    def __init__(self, folder):
        self.folder, self.epoch = folder, SimpleNamespace(is_interim=False)
        self.first_term, self.is_over = 0, False

    def step_down_if_over(self, look_now=False):
        if self.is_over and look_now:
            raise SteppedDown("replaced")


class FakeRecorder:
    """A `Recorder` that only keeps the events."""

    def __init__(self):
        self.events = []

    def write(self, event):
        self.events.append(event)

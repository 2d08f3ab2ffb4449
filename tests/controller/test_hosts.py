"""Several hosts, as network namespaces that share this machine's files."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid

import psutil
import pytest
from harness import DETERMINISTIC, wait_until

from titan_elastic.job.checkpoint_index import newest_step

CLI = [sys.executable, "-m", "titan_elastic"]
BASE = DETERMINISTIC | {"training.steps": 100}


class Network:
    """The controller's namespace has the bridge, so the machine's own network is not touched."""

    def __init__(self, start, folder, hosts):
        self._start, self._folder = start, folder
        self._prefix = f"te{uuid.uuid4().hex[:6]}"
        self.environment = {"TITAN_ELASTIC_CREDENTIALS": str(folder / "credentials")}
        self.hosts = [f"10.213.0.{number + 2}" for number in range(hosts)]
        self.workers = {}

    def inside(self, host):
        return ["ip", "netns", "exec", f"{self._prefix}-{host}"]

    def run(self, host, command):
        subprocess.run([*self.inside(host), *command.split()], check=True)

    def build(self):
        subprocess.run([*CLI, "credentials"], env=os.environ | self.environment, check=True)
        for host in "hub", *self.hosts:
            subprocess.run(["ip", "netns", "add", f"{self._prefix}-{host}"], check=True)
            self.run(host, "ip link set lo up")
        self.run("hub", "ip link add fabric up type bridge")
        self.run("hub", "ip address add 10.213.0.1/24 dev fabric")
        for port, host in enumerate(self.hosts):
            peer = f"peer name fabric netns {self._prefix}-{host}"
            self.run("hub", f"ip link add port{port} up master fabric type veth {peer}")
            self.run(host, f"ip address add {host}/24 dev fabric")
            self.run(host, "ip link set fabric up")

    def remove(self):
        for host in "hub", *self.hosts:
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{host}"])

    def start_worker(self, host, **environment):
        command = [*self.inside(host), *CLI, "worker"]
        options = {"toml": None, "env": self.environment | environment, "arguments": []}
        self.workers[host] = self._start(name=f"worker-{host}", command=command, **options)

    def start_job(self, settings):
        (self._folder / "run").mkdir(exist_ok=True)
        (self._folder / "run" / "hold").touch()
        cluster = {"launcher": "hosts", "hosts": self.hosts, "interface": "fabric"}
        command = [*self.inside("hub"), *CLI, "run"]
        return self._start(settings | cluster, command=command, env=self.environment)

    @contextlib.contextmanager
    def cut_off(self, host):
        self.run(host, "nft add table inet cut")
        for hook in "input", "output":
            self.run(
                host, f"nft add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; }}"
            )
            self.run(host, f"nft add rule inet cut {hook} {hook[0]}ifname fabric drop")
        yield
        self.run(host, "nft delete table inet cut")


@pytest.fixture
def network(start, tmp_path):
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("network namespaces need root, iproute2 and nftables")
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("this machine does not allow network namespaces")
    with contextlib.ExitStack() as stack:

        def build(hosts):
            made = Network(start, tmp_path, hosts)
            stack.callback(made.remove)
            made.build()
            return made

        yield build


def wait_for_all_replicas(job, starts):
    """Returns each replica's hosts, once that many have started and both take part in a step."""
    wait_until(lambda: len(job.events("replica_started")) >= starts, f"{starts} starts")
    last = job.events("replica_started")[-1]["time"]
    job.wait_for("step", lambda event: event["time"] > last and event["replicas"] == [0, 1])
    return {event["replica"]: event["hosts"] for event in job.events("replica_started")}


def finish(job):
    (job.folder / "hold").unlink()
    return job.wait()


@pytest.mark.slow
def test_a_drain_a_restart_a_dead_host_and_a_partition_leave_no_trace(start, network):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host)
    job = net.start_job(BASE | {"spare_hosts": 1})
    homes = wait_for_all_replicas(job, starts=2)
    wait_until(lambda: len(job.events("host_joined")) == 3, "the spare")
    [[drained], [killed]] = homes[0], homes[1]
    [spare] = set(net.hosts) - {drained, killed}

    subprocess.run([*CLI, "drain", drained, job.folder], check=True)
    assert wait_for_all_replicas(job, starts=3)[0] == [spare]
    assert job.events("host_released")[0]["host"] == drained
    assert job.faults() == job.events("regroup") == []

    net.workers[drained].process.terminate()
    net.workers[drained].wait()
    net.start_worker(drained)
    net.workers[killed].kill_all()
    assert wait_for_all_replicas(job, starts=4)[1] == [drained]

    trainers = [psutil.Process(pid) for pid in job.pids(0)]
    with net.cut_off(spare):
        lost = job.wait_for("host_lost", lambda event: event["host"] == spare)
        job.wait_for("step", lambda event: event["time"] > lost["time"])
        wait_until(lambda: not any(p.is_running() for p in trainers), "the host to fence itself")
    assert wait_for_all_replicas(job, starts=5)[0] == [spare]

    clean = start(BASE, name="clean")
    assert finish(job).states() == clean.wait().states()
    assert job.faults() == [(1, "host lost"), (0, "host lost")]
    assert job.events("rewind") == []
    for host in drained, spare:
        wait_until(lambda host=host: len(net.workers[host].processes()) == 1, "an idle worker")


@pytest.mark.long
def test_a_replica_across_two_hosts_survives_the_loss_of_one(start, network):
    net = network(hosts=4)
    for host in net.hosts:
        net.start_worker(host)
    settings = BASE | {"training.steps": 45, "ranks_per_replica": 2}
    job = net.start_job(settings | {"hosts_per_replica": 2})
    _, second_host = wait_for_all_replicas(job, starts=2)[1]

    for process in net.workers[second_host].processes():
        process.send_signal(signal.SIGSTOP)
    fault = job.wait_for("fault")
    net.workers[second_host].kill_all()
    net.start_worker(second_host)
    assert second_host in wait_for_all_replicas(job, starts=3)[1]

    clean = start(settings, name="clean")
    assert finish(job).states() == clean.wait().states()
    assert (fault["kind"], fault["replica"], fault["rank"]) == ("host lost", 1, 1)
    assert len(job.faults()) == 1


@pytest.mark.long
def test_a_slow_host_is_swapped_a_preempted_one_leaves_and_a_killed_controller_loses_nothing(
    start, network
):
    net = network(hosts=3)
    slow, steady, spare = net.hosts
    net.start_worker(slow, PROBE_SLOW_HOST="0.2")
    net.start_worker(steady)
    base = BASE | {"training.steps": 200}
    settings = base | {"checkpoint.enable": True, "checkpoint.interval": 1000}
    job = net.start_job(settings | {"spare_hosts": 1})
    wait_for_all_replicas(job, starts=2)
    net.start_worker(spare)

    assert job.wait_for("quarantined")["host"] == slow
    assert [spare] in wait_for_all_replicas(job, starts=3).values()
    for process in net.workers[steady].processes():  # As a scheduler signals a whole job.
        process.terminate()
    net.workers[steady].wait()
    assert [event["reason"] for event in job.events("host_released")] == [
        "quarantined",
        "preempted",
    ]
    assert job.faults() == job.events("regroup") == []

    job.process.kill()
    wait_until(lambda: len(net.workers[spare].processes()) == 1, "the trainer to save and exit")
    wait_until(lambda: not job.processes(), "the lighthouse to exit")
    last = max(entry["step"] for entry in job.audit())
    job = start(settings)
    assert job.wait_for("restored")["step"] == last
    assert finish(job).states() == start(base, name="clean").wait().states()


@pytest.mark.long
def test_a_host_that_keeps_failing_is_quarantined(network):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host)
    job = net.start_job(BASE | {"spare_hosts": 1})
    [bad] = wait_for_all_replicas(job, starts=2)[0]
    for starts in 3, 4, 5:
        assert job.events("quarantined") == []
        os.kill(job.pids(0)[0], signal.SIGKILL)
        assert (wait_for_all_replicas(job, starts)[0] == [bad]) == (starts < 5)

    [event] = finish(job).events("quarantined")
    assert event["host"] == bad and "3 faults" in event["reason"]


@pytest.mark.slow
def test_hosts_that_lose_the_controller_save_and_the_job_goes_on_from_that(start, network):
    """Promise 7."""
    net = network(hosts=2)
    for host in net.hosts:
        net.start_worker(host)
    settings = BASE | {"checkpoint.enable": True, "checkpoint.interval": 1000}
    job = net.start_job(settings)
    wait_for_all_replicas(job, starts=2)

    with net.cut_off("hub"):
        workers = net.workers.values()
        wait_until(lambda: all(len(w.processes()) == 1 for w in workers), "the trainers to exit")
        last = max(entry["step"] for entry in job.audit())
        assert newest_step(job.folder / "checkpoint") == last

    assert job.wait_for("restored")["step"] == last
    assert finish(job).states() == start(BASE, name="clean").wait().states()
    assert job.events("rewind") == []

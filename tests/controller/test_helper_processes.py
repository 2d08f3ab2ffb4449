"""Real jobs whose helper processes are killed or stopped, and whose ranks cannot be killed."""

import contextlib
import os
import signal
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest
from harness import COMMAND, wait_until

pytestmark = pytest.mark.long

ENDLESS = {"training.steps": 100_000, "probe.step_seconds": 0.1}
# Replica 1 sticks in a forward pass, as in a call to a GPU that has stopped answering.
STICKING = ENDLESS | {"inject": ["hang:step=5:replica=1"]}
FREEZERS = Path("/sys/fs/cgroup/freezer")


@pytest.fixture
def wedge():
    """Puts a process into the freezer of cgroup v1. It then sleeps in the kernel through SIGKILL.

    Name this fixture after `start`, so that the process is thawed before the job is cleaned up.
    """
    group = FREEZERS / f"titan-elastic-test-{uuid.uuid4().hex}"
    try:
        group.mkdir()
    except OSError:
        pytest.skip("a process that cannot be killed needs root and the freezer of cgroup v1")

    def wedge(pid):
        (group / "cgroup.procs").write_text(str(pid))
        (group / "freezer.state").write_text("FROZEN")

    yield wedge
    for pid in (group / "cgroup.procs").read_text().split():
        os.kill(int(pid), signal.SIGKILL)
    (group / "freezer.state").write_text("THAWED")
    wait_until(lambda: not (group / "tasks").read_text(), "the thawed process to die")
    group.rmdir()


def pid_of(job, service):
    return [e["pid"] for e in job.events("process_started") if e["process"] == service][-1]


def fork_server_of(job):
    """Returns the process that has forked the newest replica."""
    return psutil.Process(job.events("replica_started")[-1]["pids"][0]).parent()


def replace_replica(job, replica):
    """Kills a replica, and returns once it trains again."""
    back = len(job.events("rejoined"))
    os.kill(job.pids(replica)[0], signal.SIGKILL)
    wait_until(lambda: len(job.events("rejoined")) > back, "the replacement")


def warm_processes(job, server):
    started = {pid for event in job.events("replica_started") for pid in event["pids"]}
    started |= {event["pid"] for event in job.events("process_started")}
    return [child for child in server.children() if child.pid not in started]


def stop(job):
    subprocess.run([*COMMAND, "stop", job.folder, "--without-checkpoint"], check=True)
    assert job.wait().events("job_ended")[0]["outcome"] == "stopped"


def test_a_fork_server_that_is_killed_or_stopped_costs_nothing(start):
    job = start(ENDLESS)
    job.wait_for_replicas([0, 1])
    survivor, server = job.pids(0), fork_server_of(job)
    wait_until(lambda: warm_processes(job, server), "a warm process")
    server.kill()
    job.wait_for("warning", lambda event: "the fork server" in event["text"])
    job.wait_for_replicas([0, 1])
    assert job.faults() == []

    replace_replica(job, 1)  # Both it and its warm replacement have lost their parent.
    replace_replica(job, 1)
    server = fork_server_of(job)
    for process in *wait_until(lambda: warm_processes(job, server), "a warm process"), server:
        process.suspend()
    replace_replica(job, 1)
    assert job.faults() == [(1, "signal")] * 3

    fork_server_of(job).suspend()
    stop(job)
    assert job.pids(0) == survivor and job.events("rewind") == []
    assert len(job.events("process_started")) == 1
    wait_until(lambda: not job.processes(), "all processes to exit")


def test_stopped_helpers_cost_no_replica_and_trainers_save_with_no_helper_left(start):
    saving = {"checkpoint.enable": True, "checkpoint.interval": 100_000}
    job = start(ENDLESS | saving | {"metrics.enable_tensorboard": True})
    job.wait_for_step(3)
    [agent] = psutil.Process(job.process.pid).children()
    agent.suspend()
    for service in "lighthouse", "metrics writer":
        os.kill(pid_of(job, service), signal.SIGSTOP)
    step = job.events("step")[-1]["step"]
    wait_until(lambda: len(job.events("process_started")) == 4, "both services to be replaced")
    # Steps have gone on while the lighthouse was frozen, which was for the whole hang timeout.
    woken = min(each["time"] for each in job.events("fault") if each["process"] == "lighthouse")
    assert max(each["step"] for each in job.events("step") if each["time"] < woken) >= step + 10
    job.wait_for_replicas([0, 1])
    assert job.faults() == [(None, "hang")] * 2

    helpers = agent, fork_server_of(job)
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in helpers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    job.wait(code=1)
    wait_until(lambda: not job.processes(), "the trainers to save and exit")
    assert job.status()["checkpoint_step"] == max(entry["step"] for entry in job.audit())


def test_a_rank_that_cannot_be_killed_costs_its_devices_and_the_job_still_ends(start, wedge):
    job = start(STICKING, paced=True)
    job.wait_for("injected")
    [pid] = job.pids(1)
    wedge(pid)
    fault = job.wait_for("fault")
    job.wait_for_replicas([0])

    assert (fault["replica"], fault["kind"]) == (1, "hang")
    assert f"SIGKILL does not end process {pid}" in fault["cause"]
    status = job.status()
    assert (status["state"], *status["quarantined"]) == ("degraded", "localhost (from device 1)")
    stop(job)
    assert len(job.events("replica_started")) == 2
    others = {process.pid for process in psutil.Process(pid).children()} | {pid}
    wait_until(lambda: {each.pid for each in job.processes()} <= others, "all others to exit")


def test_on_a_cluster_such_a_rank_costs_its_host_and_a_stopped_agent_nothing(start, network, wedge):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host)
    job = net.start_job(STICKING)
    job.wait_for("injected")
    wedge(job.pids(1)[0])
    homes = {event["replica"]: event["hosts"][0] for event in job.events("replica_started")}
    [spare] = set(net.hosts) - set(homes.values())
    processes = net.workers[homes[0]].processes()
    [agent] = [each for each in processes if "titan_elastic.agent.resident" in each.cmdline()]
    agent.suspend()

    assert job.wait_for("quarantined")["host"] == homes[1]
    job.wait_for("rejoined")
    assert job.events("replica_started")[-1]["hosts"] == [spare]
    assert job.faults() == [(1, "hang")]
    stop(job)
    assert job.events("rewind") == []
    for host in homes[0], spare:
        wait_until(lambda host=host: len(net.workers[host].processes()) == 1, "an idle worker")

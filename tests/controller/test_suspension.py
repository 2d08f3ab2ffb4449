"""A job goes on after all its processes were stopped, as by a scheduler that suspends it."""

import contextlib
import os
import signal
import time

import psutil
import pytest

# Longer than Monarch's timeouts of 30 and 60 s. Set the variable to try hours.
SECONDS = float(os.environ.get("TITAN_ELASTIC_TEST_SUSPENSION", 62))
STEPS = 30


def signal_all(number, *jobs):
    for process in [each for job in jobs for each in job.processes()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.soak
def test_a_job_on_one_machine_and_one_on_a_cluster_go_on_after_a_suspension(start, network):
    """They share a test in order to share the wait."""
    net = network(hosts=2)
    for host in net.hosts:
        net.start_worker(host)
    # The suspension must outlast this timeout too.
    cluster = net.start_job({"training.steps": STEPS, "controller_timeout_seconds": 10})
    local = start({"training.steps": STEPS, "ranks_per_replica": 2}, name="local", hold_after=3)
    local.wait_for_step(3)
    cluster.wait_for_replicas([0, 1])
    local.hold_after(STEPS - 10)
    local.wait_for_step(5)

    # A scheduler does not reach all at once. So ranks wait in collectives, and agents for a poll.
    for replica in 0, 1:
        os.kill(local.pids(replica)[1], signal.SIGSTOP)
    signal_all(signal.SIGSTOP, cluster)
    time.sleep(1.5)
    signal_all(signal.SIGSTOP, *net.workers.values(), local)
    time.sleep(SECONDS)
    signal_all(signal.SIGCONT, *net.workers.values(), cluster, local)

    for job in local.release(), cluster.release():
        job.wait()
        assert [event["step"] for event in job.events("step")] == list(range(1, STEPS + 1))
        assert max(job.states())[0] == STEPS
        assert job.faults() == job.events("rewind") == job.events("restored") == []
    # The timeout of TorchTitan's own groups is longer than this test can wait.
    logs = "".join(each.read_text() for each in (local.folder / "logs").glob("replica*"))
    assert "timeout for all ProcessGroups to 24 days" in logs

"""Real jobs of one replica, which have their second copy in host memory."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
from harness import DETERMINISTIC, clean_run, wait_until

from titan_elastic.ipc import requests
from titan_elastic.ipc.operator_messages import Inject

ALONE = DETERMINISTIC | {"group_size": 1, "ranks_per_replica": 2, "training.steps": 100}


def next_snapshot(job):
    """Waits until the present incarnation has a snapshot, and returns its step."""
    seen = len(job.events("step"))
    loaded = max((each["step"] for each in job.events("restored")), default=1)

    def found():
        assert job.process.poll() is None, job.console
        steps = (each.get("snapshot_step", 0) for each in job.events("step")[seen:])
        return next((step for step in steps if step > loaded), None)

    return wait_until(found, "a snapshot")


@contextlib.contextmanager
def restoring(job):
    """Surrounds a fault. Gives a dict, which then gets the `restored` event that follows."""
    before, event = len(job.events("restored")), {}
    yield event
    wait_until(lambda: job.events("restored")[before:] or job.process.poll(), "a restore")
    event.update(job.events("restored")[before])


def assert_is_from_the_last_snapshot(job, restored):
    earlier = [each for each in job.events("step") if each["time"] < restored["time"]]
    last = max(each.get("snapshot_step", 0) for each in earlier)
    assert restored["from_snapshot"] and last <= restored["step"] <= earlier[-1]["step"]


def buffers(job):
    """Returns a path to each buffer that any of the job's processes has open."""
    found = {}
    for process in job.processes():
        for path in Path(f"/proc/{process.pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith("/memfd:snapshot"):
                    found.setdefault(path.stat().st_ino, path)
    return list(found.values())


@pytest.mark.long
def test_with_default_keys_a_kill_goes_back_to_a_snapshot_and_a_damaged_one_to_the_disk(start):
    job = start(ALONE, paced=True)
    next_snapshot(job)
    with restoring(job) as restored:
        os.kill(job.pids(0)[1], signal.SIGKILL)
    assert_is_from_the_last_snapshot(job, restored)
    assert job.status()["checkpoint_step"] == 1

    next_snapshot(job)
    with restoring(job) as restored:
        for pid in job.pids(0):
            os.kill(pid, signal.SIGSTOP)
        paths = buffers(job)
        assert len(paths) == 2 * 2
        for path in paths:
            with path.open("r+b") as file:
                file.write(b"damage")
        os.kill(job.pids(0)[0], signal.SIGKILL)
    assert (restored["step"], restored["from_snapshot"]) == (1, False)
    assert all("is passed over: it is damaged" in e["text"] for e in job.events("warning"))
    assert job.events("warning")

    assert job.release().wait().states() == clean_run(ALONE).states()
    wait_until(lambda: not job.processes(), "the end of all that could hold a buffer")


@pytest.mark.long
def test_a_job_that_ends_with_no_trainer_saves_its_snapshot_and_resumes_from_that(start):
    job = start(ALONE, paced=True)
    snapshot = next_snapshot(job)
    for pid in job.pids(0):
        os.kill(pid, signal.SIGSTOP)
    job.process.send_signal(signal.SIGTERM)
    job.wait_for("stopping")
    os.kill(job.pids(0)[0], signal.SIGKILL)

    [ended] = job.wait(code=128 + signal.SIGTERM).events("job_ended")
    assert ended["outcome"] == "stopped" and ended["saved_step"] == ended["step"] >= snapshot
    again = start(ALONE).wait()
    assert again.events("restored")[0]["step"] == ended["step"]
    assert again.states() == clean_run(ALONE).states()


@pytest.mark.long
def test_no_buffer_outlives_a_killed_controller(start):
    job = start(ALONE, paced=True)
    next_snapshot(job)
    assert {path.stat().st_nlink for path in buffers(job)} == {0}  # They have no name to stay by.
    job.process.kill()
    wait_until(lambda: not job.processes(), "the end of all that could hold a buffer")


@pytest.mark.soak
@pytest.mark.all_versions
def test_a_replica_on_two_hosts_loses_a_rank_a_host_and_a_rank_in_mid_snapshot(network):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host)
    settings = ALONE | {"ranks_per_replica": 4, "training.steps": 60}
    job = net.start_job(settings | {"hosts_per_replica": 2, "spare_hosts": 1})
    next_snapshot(job)
    first, second = job.events("replica_started")[-1]["hosts"]
    [spare] = set(net.hosts) - {first, second}
    wait_until(lambda: len(job.events("host_joined")) == 3, "the spare")

    for fault in (
        lambda: os.kill(job.pids(0)[2], signal.SIGKILL),
        net.workers[first].kill_all,
        lambda: requests.ask(job.folder, Inject("kill:rank=3:phase=snapshot")),
    ):
        with restoring(job) as restored:
            fault()
        assert_is_from_the_last_snapshot(job, restored)
        next_snapshot(job)

    assert job.release().wait().states() == clean_run(settings).states()
    assert [each["hosts"] for each in job.events("replica_started")[2:]] == [[spare, second]] * 2
    assert job.faults() == [(0, "signal"), (0, "host lost"), (0, "signal")]
    assert [each for each in job.events("warning") if "snapshot" in each["text"]] == []
    for host in spare, second:
        wait_until(lambda host=host: not buffers(net.workers[host]), "the buffers to be freed")


@pytest.mark.long
def test_a_ready_spare_takes_over_from_a_lost_host_with_that_hosts_snapshot(network):
    net = network(hosts=2)
    for host in net.hosts:
        net.start_worker(host)
    settings = ALONE | {"ranks_per_replica": 1}
    job = net.start_job(settings | {"spare_hosts": 1})
    [spare] = job.wait_for("spare_ready")["hosts"]
    [lost] = set(net.hosts) - {spare}
    running = {process.pid for process in net.workers[spare].processes()}
    next_snapshot(job)
    with restoring(job) as restored:
        net.workers[lost].kill_all()

    assert_is_from_the_last_snapshot(job, restored)
    assert set(job.pids(0)) <= running
    assert job.release().wait().states() == clean_run(settings).states()
    assert {entry["replica"] for entry in job.audit()} == {0}
    assert job.incidents() == [("host lost", [0])] and job.events("rejoined")
    assert "from_snapshot': True" in (job.folder / "logs" / "replica0_rank0.log").read_text()

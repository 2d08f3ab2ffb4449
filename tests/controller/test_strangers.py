"""Everything that a job listens on refuses another user, except the collectives."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import stranger
from harness import Run, wait_until

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(bool(os.geteuid()) or not shutil.which("ss"), reason="needs root and ss"),
]


@pytest.fixture(autouse=True)
def loosest_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def refusals(job, *others, inside=()):
    """Counts the listeners of these processes by the reason for which they refuse a stranger."""
    pids = [process.pid for each in (job, *others) for process in each.processes()]
    trainers = [pid for event in job.events("replica_started") for pid in event["pids"]]
    command = [*inside, sys.executable, stranger.__file__, json.dumps([pids, trainers])]
    found = Counter(json.loads(subprocess.check_output(command)))
    del found["collectives"]
    return found


@pytest.mark.all_versions
def test_a_job_on_one_machine(start):
    job = start({"ranks_per_replica": 2, "training.steps": 6}, hold_after=3)
    job.wait_for_step(3)

    # Monarch's host has two sockets and the agent one. Each replica has two stores.
    expected = {"other user": 2, "private folder": 1, "no key": 1 + 2 * 2, "no signature": 1}
    assert refusals(job) == expected
    assert (job.folder / ".requests").stat().st_mode & 0o777 == 0o700
    assert job.release().wait().faults() == []


def test_a_job_on_a_cluster_under_its_own_controller_and_an_interim_one(network):
    net = network(hosts=1)
    [host] = net.hosts
    net.start_worker(host)
    job, worker = net.start_job({"group_size": 1, "training.steps": 200}), net.workers[host]
    job.wait_for_step(1)

    controller = Counter({"no certificate": 1, "other user": 1, "no key": 1})
    lent = Counter({"no certificate": 2, "other user": 1, "private folder": 2, "no key": 2})
    lent["no signature"] = 1
    assert refusals(job, inside=net.inside("hub")) == controller + Counter({"private folder": 1})
    assert refusals(job, worker, inside=net.inside(host)) == lent

    job.kill_all()
    run = Run(job.folder)
    [adopted] = wait_until(lambda: run.events("adopted"), "an interim controller")
    wait_until(lambda: run.events("step")[-1]["time"] > adopted["time"], "a step under it")
    assert refusals(job, worker, inside=net.inside(host)) == lent + controller
    assert run.faults() == []

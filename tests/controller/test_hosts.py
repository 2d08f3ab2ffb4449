"""Several hosts, as network namespaces that share this machine's files."""

import os
import signal
import subprocess

import psutil
import pytest
from harness import COMMAND, DETERMINISTIC, clean_run, wait_until

BASE = DETERMINISTIC | {"training.steps": 100}


def wait_for_all_replicas(job, starts):
    """Returns each replica's hosts, once that many have started and both take part in a step."""
    wait_until(lambda: len(job.events("replica_started")) >= starts, f"{starts} starts")
    last = job.events("replica_started")[-1]["time"]
    job.wait_for("step", lambda event: event["time"] > last and event["replicas"] == [0, 1])
    return {event["replica"]: event["hosts"] for event in job.events("replica_started")}


@pytest.mark.long
def test_a_drain_a_restart_a_dead_host_and_a_partition_leave_no_trace(start, network):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host)
    job = net.start_job(BASE | {"spare_hosts": 1})
    homes = wait_for_all_replicas(job, starts=2)
    wait_until(lambda: len(job.events("host_joined")) == 3, "the spare")
    [[drained], [killed]] = homes[0], homes[1]
    [spare] = set(net.hosts) - {drained, killed}

    subprocess.run([*COMMAND, "drain", drained, job.folder], check=True)
    assert wait_for_all_replicas(job, starts=3)[0] == [spare]
    assert job.events("host_released")[0]["host"] == drained
    assert job.faults() == job.events("regroup") == []

    net.workers[drained].process.terminate()
    net.workers[drained].wait(code=-signal.SIGTERM)
    net.start_worker(drained)
    net.workers[killed].kill_all()
    assert wait_for_all_replicas(job, starts=4)[1] == [drained]

    trainers = [psutil.Process(pid) for pid in job.pids(0)]
    with net.cut_off(spare):
        lost = job.wait_for("host_lost", lambda event: event["host"] == spare)
        job.wait_for("step", lambda event: event["time"] > lost["time"])
        wait_until(
            lambda: not any(p.is_running() for p in trainers), "the host to end its trainers"
        )
    assert wait_for_all_replicas(job, starts=5)[0] == [spare]

    assert job.release().wait().states() == clean_run(BASE).states()
    assert job.faults() == [(1, "host lost"), (0, "host lost")]
    assert job.events("rewind") == []
    for host in drained, spare:
        wait_until(lambda host=host: len(net.workers[host].processes()) == 1, "an idle worker")


@pytest.mark.soak
def test_a_replica_across_two_hosts_survives_the_loss_of_one(start, network):
    net = network(hosts=4)
    for host in net.hosts:
        net.start_worker(host)
    settings = BASE | {"training.steps": 30, "ranks_per_replica": 2}
    job = net.start_job(settings | {"hosts_per_replica": 2})
    _, second_host = wait_for_all_replicas(job, starts=2)[1]

    for process in net.workers[second_host].processes():
        process.send_signal(signal.SIGSTOP)
    fault = job.wait_for("fault")
    net.workers[second_host].kill_all()
    net.start_worker(second_host)
    assert second_host in wait_for_all_replicas(job, starts=3)[1]

    assert job.release().wait().states() == clean_run(settings).states()
    assert (fault["kind"], fault["replica"], fault["rank"]) == ("host lost", 1, 1)
    assert len(job.faults()) == 1


@pytest.mark.soak
def test_a_slow_host_is_swapped_and_a_preempted_one_leaves(network):
    net = network(hosts=3)
    slow, steady, spare = net.hosts
    net.start_worker(slow, PROBE_SLOW_HOST="0.2")
    net.start_worker(steady)
    base = BASE | {"training.steps": 200}
    job = net.start_job(base | {"spare_hosts": 1})
    wait_for_all_replicas(job, starts=2)
    net.start_worker(spare)

    assert job.wait_for("quarantined")["host"] == slow
    assert [spare] in wait_for_all_replicas(job, starts=3).values()
    for process in net.workers[steady].processes():  # As a scheduler signals a whole job.
        process.terminate()
    net.workers[steady].wait(code=-signal.SIGTERM)
    assert [event["reason"] for event in job.events("host_released")] == [
        "quarantined",
        "preempted",
    ]
    assert job.faults() == job.events("regroup") == []

    net.start_worker(steady)
    assert job.release().wait().states() == clean_run(base).states()


@pytest.mark.soak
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

    [event] = job.release().wait().events("quarantined")
    assert event["host"] == bad and "3 faults" in event["reason"]


@pytest.mark.soak
def test_an_added_host_works_as_a_spare_and_stands_in_for_a_lost_one(network):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host)
    *listed, added = net.hosts
    base = BASE | {"training.global_batch_size": 8}
    job = net.start_job(base | {"hosts": listed, "spare_hosts": 1})
    [lost] = wait_for_all_replicas(job, starts=2)[0]

    assert "--host: write" in job.scale(2, "--host", "not a host", code=2)
    assert f"{added} joins once" in job.scale(2, "--host", added)
    job.wait_for("step", lambda event: event["replicas"] == [0, 1, 2] and all(event["units"]))
    net.workers[lost].kill_all()
    job.wait_for("resized", lambda event: event["replicas"] == [1, 2])
    job.wait_for_replicas([1, 2])
    assert (job.status()["state"], job.status()["replicas_alive"]) == ("training", 2)

    assert job.release().wait().states() == clean_run(base).states()
    assert job.incidents() == [("host lost", [0])]


@pytest.mark.soak
def test_a_spare_takes_over_another_slot_than_it_has_warmed_up_on_with_the_compiled_code(
    network, tmp_path
):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / host))
    settings = {"semi_sync_method": "local_sgd", "sync_steps": 2, "training.steps": 60}
    compiled = {"compile.enable": True, "compile.components": ["loss"]}
    job = net.start_job(settings | compiled | {"spare_hosts": 1})
    [spare] = job.wait_for("spare_ready")["hosts"]
    net.workers[wait_for_all_replicas(job, starts=2)[1][0]].kill_all()

    assert wait_for_all_replicas(job, starts=3)[1] == [spare]
    assert job.release().wait().events("step")[-1]["slots"] == [0, 1]
    assert job.faults() == [(1, "host lost")] and job.events("corrupt") == []
    assert [each.name for each in (job.folder / ".compiled").iterdir()] == ["stage0-device0"]


_SLOW_IMPORT = """
import os, sys, time
if "HYPERACTOR_MESH_BOOTSTRAP_MODE" in os.environ and not os.path.exists(os.environ["SLEPT"]):
    open(os.environ["SLEPT"], "w").close()
    time.sleep(35)
"""


@pytest.mark.soak
def test_hosts_may_import_slowly_at_first_and_train_on_a_network_that_the_controller_lacks(
    network, tmp_path
):
    net = network(hosts=2)
    net.link_directly("ib0", "10.214.0")
    net.run("hub", "ip route add default dev fabric")
    (tmp_path / "sitecustomize.py").write_text(_SLOW_IMPORT)
    for host in net.hosts:
        net.run(host, "ip route add default dev fabric")
    net.start_worker(net.hosts[0], PYTHONPATH=str(tmp_path), SLEPT=str(tmp_path / "slept"))
    net.start_worker(net.hosts[1])
    job = net.start_job(BASE | {"interface": "ib0"})
    wait_for_all_replicas(job, starts=2)
    sockets = subprocess.check_output([*net.inside(net.hosts[0]), "ss", "-Htn"], text=True)

    assert "10.214.0.2:" in sockets
    assert job.release().wait().states() == clean_run(BASE).states()
    assert (tmp_path / "slept").exists() and job.faults() == []
    assert "was lost" not in job.console

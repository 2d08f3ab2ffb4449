"""Jobs that outlive their controller, on hosts that are network namespaces."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from harness import COMMAND, DETERMINISTIC, Run, clean_run, scalars, wait_until
from namespaces import out_of_reach

from titan_elastic.job.checkpoint_index import newest_step

STEPS = 200
BASE = DETERMINISTIC | {"training.steps": STEPS, "group_size": 3}
WATCHED = BASE | {"metrics.enable_tensorboard": True}
SAVING = BASE | {"checkpoint.enable": True, "checkpoint.interval": 80}


def start_cluster(network, hosts, settings, **options):
    """Returns the network, the first controller, and the run, once all replicas train."""
    net = network(hosts)
    for host in net.hosts:
        net.start_worker(host)
    job = net.start_job(settings, **options)
    job.wait_for_replicas(list(range(hosts)))
    return net, job, Run(job.folder)


def wait_for_next(run, type, condition=lambda event: True, since=None):
    since = since or time.time()

    def found():
        return next((e for e in run.events(type) if e["time"] > since and condition(e)), None)

    return wait_until(found, f"another {type} event")


def wait_for_adoption(run, epoch, replicas):
    """Returns the event, once these replicas have committed a step under that controller."""
    event = wait_for_next(run, "adopted", lambda e: e["epoch"] == epoch, since=1)
    wait_for_next(run, "step", lambda e: e["replicas"] == replicas, since=event["time"])
    return event


def replica_on(run, host):
    return [e["replica"] for e in run.events("replica_started") if e["hosts"] == [host]][-1]


def signal_all(job, number):
    for process in job.processes():
        process.send_signal(number)


def wait_until_idle(net):
    workers = net.workers.values()
    wait_until(lambda: all(len(each.processes()) == 1 for each in workers), "idle workers")


def check_that_nothing_is_missing(run):
    assert run.states() == clean_run(BASE).states()
    assert [event["step"] for event in run.events("step")] == list(range(1, STEPS + 1))
    assert [event["outcome"] for event in run.events("job_ended")] == ["finished"]
    assert run.events("rewind") == run.events("restored") == []


@pytest.mark.soak
def test_the_controllers_host_is_killed_frozen_and_cut_off_in_turn(network):
    settings = WATCHED | {"replicas": 2}
    net, first, run = start_cluster(network, 2, settings)
    assert "a job is running in" in net.start_job(settings, on=net.hosts[0]).wait(code=2).console

    first.kill_all()
    assert wait_for_adoption(run, 2, [0, 1])["interim"]
    assert run.status()["interim_controller"] in net.hosts
    second = net.start_job(settings)
    assert not wait_for_adoption(run, 3, [0, 1])["interim"]

    signal_all(second, signal.SIGSTOP)
    wait_for_adoption(run, 4, [0, 1])
    third = net.start_job(settings)
    wait_for_adoption(run, 5, [0, 1])
    signal_all(second, signal.SIGCONT)
    assert "this controller is replaced" in second.wait(code=3).console

    with net.cut_off("hub"):
        wait_for_adoption(run, 6, [0, 1])
        assert "this controller is replaced" in third.wait(code=3).console
        last = net.start_job(settings, on=net.hosts[1])
        wait_for_adoption(run, 7, [0, 1])
    last.release().wait()

    check_that_nothing_is_missing(run)
    assert len(run.events("replica_started")) == 2 and run.faults() == []
    curve = scalars(run.folder, "loss_metrics/global_avg_loss")
    assert [step for step, _ in curve] == list(range(1, STEPS + 1))
    wait_until_idle(net)
    wait_until(lambda: not (second.processes() or third.processes()), "the old ones to be gone")


@pytest.mark.long
def test_a_job_loses_its_controller_with_one_replica_then_another_and_finishes_alone(network):
    net = network(hosts=3)
    for host in net.hosts:
        net.start_worker(host)
    lost, *others = net.hosts
    job = net.start_job(SAVING, on=lost)
    job.wait_for_replicas([0, 1, 2])
    run = Run(job.folder)
    survivors = sorted(replica_on(run, host) for host in others)

    with net.cut_off(lost):  # A host that loses power closes no connection.
        job.kill_all()
        net.workers[lost].kill_all()
        wait_for_adoption(run, 2, survivors)
        wait_until(run.faults, "the lost host to be given up")
        os.kill(job.pids(survivors[0])[0], signal.SIGKILL)
        wait_for_next(run, "rejoined")
    net.start_worker(lost)
    wait_for_next(run, "step", lambda event: event["replicas"] == [0, 1, 2])
    job.release()
    wait_until(lambda: run.events("job_ended"), "the end")

    check_that_nothing_is_missing(run)
    assert run.faults() == [(replica_on(run, lost), "host lost"), (survivors[0], "signal")]
    assert [event["step"] for event in run.events("checkpoint")] == [1, 80, 160, STEPS]
    wait_until_idle(net)


@pytest.mark.long
def test_only_one_side_of_a_partition_trains_and_the_sides_merge(network):
    net, job, run = start_cluster(network, 3, BASE)
    alone, *others = net.hosts
    [pid] = job.pids(replica_on(run, alone))
    [lighthouse] = [e["pid"] for e in run.events("process_started") if e["process"] == "lighthouse"]

    def last_step_alone():
        return max(entry["step"] for entry in run.audit() if entry["pid"] == pid)

    # With no sight of the run folder, that side cannot find out that it has been replaced.
    with net.cut_off("hub", alone), out_of_reach(run.folder, job, net.workers[alone]):
        adopted = wait_for_adoption(run, 2, sorted(replica_on(run, host) for host in others))
        wait_until(run.faults, "the other side to be given up")
        wait_for_next(run, "step", lambda event: event["step"] > adopted["step"] + 20)
        assert psutil.pid_exists(lighthouse) and psutil.pid_exists(pid)
        assert job.process.poll() is None
        first_without = next(e for e in run.events("step") if e["time"] > adopted["time"])
        assert last_step_alone() <= first_without["step"]
    assert "this controller is replaced" in job.wait(code=3).console
    wait_for_next(run, "step", lambda event: event["replicas"] == [0, 1, 2])
    job.release()
    wait_until(lambda: run.events("job_ended"), "the end")

    check_that_nothing_is_missing(run)


@pytest.mark.long
def test_a_job_waits_for_the_only_holder_and_stops_on_request_with_no_controller(network):
    settings = SAVING | {"replicas": 2}
    net, job, run = start_cluster(network, 2, settings)
    holder, other = (replica_on(run, host) for host in net.hosts)
    frozen = net.workers[net.hosts[0]]

    signal_all(frozen, signal.SIGSTOP)
    job.kill_all()
    os.kill(job.pids(other)[0], signal.SIGKILL)
    wait_for_next(run, "waiting", lambda e: f"no word from replica {holder}" in e["reason"])
    assert run.status()["state"] == "waiting"
    # A job that waits can be adopted too, and that controller can leave again.
    visitor = net.start_job(settings, flags=["--leave-on-sigterm"])
    visitor.wait_for("adopted", lambda event: not event["interim"])
    visitor.process.terminate()
    visitor.wait(code=3)
    signal_all(frozen, signal.SIGCONT)
    wait_for_next(run, "step", lambda event: event["replicas"] == [0, 1])

    subprocess.run([*COMMAND, "stop", run.folder], check=True)
    [ended] = run.events("job_ended")
    assert (ended["outcome"], ended["saved_step"]) == ("stopped", ended["step"])
    assert newest_step(run.folder / "checkpoint") == max(each["step"] for each in run.audit())
    assert run.states().items() <= clean_run(BASE).states().items()
    assert run.faults() == [(other, "signal")] and run.events("restored") == []

    late = net.start_job(settings, flags=["--leave-on-sigterm"]).wait()
    assert "the job has stopped while it had no controller" in late.console


@pytest.mark.soak
def test_hosts_that_can_neither_train_nor_reach_a_controller_save_and_exit(network):
    """Promise 7."""
    settings = SAVING | {"replicas": 2, "controller_timeout_seconds": 1}
    net, job, run = start_cluster(network, 2, settings)
    with out_of_reach(run.folder / ".controller", *net.workers.values()):
        job.kill_all()
        wait_until_idle(net)
    last = max(entry["step"] for entry in run.audit())
    assert newest_step(run.folder / "checkpoint") == last
    assert "no controller and no step for 1 s" in net.workers[net.hosts[0]].console

    job = net.start_job(settings)
    assert job.wait_for("restored")["step"] == last
    job.wait_for_step(last + 1)
    assert job.states().items() <= clean_run(BASE).states().items()

"""The SLURM launcher, on a real cluster of this test's own.

Its jobs start cold, because SLURM signals the descendants of what it started.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from harness import DETERMINISTIC, ROOT, USER_CODE, Run, clean_run, wait_until
from slurm_cluster import Cluster, why_not

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import LauncherError, Request, WorkerAddress
from titan_elastic.controller.launchers.slurm import (
    check_is_same_allocation,
    queue,
    slurm_launcher,
    workers,
)
from titan_elastic.ipc import tls

ODD = """it's "$HOME" `id` 100%j"""
SETTINGS = DETERMINISTIC | {"training.steps": 100}
ON_SLURM = SETTINGS | {"launcher": "slurm", "interface": "lo"}
SCRIPTS = ROOT / "configs" / "slurm"
PATH = {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if reason := why_not():
        pytest.skip(reason)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SBATCH_", "SALLOC_", "SRUN_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TITAN_ELASTIC_CREDENTIALS", str(tmp_path / "credentials"))
    tls.make_authority()
    cluster = Cluster(nodes=4)
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def one_host(tmp_path):
    return Request(
        run_dir=tmp_path / ODD,
        description="",
        count=1,
        hosts=[],
        controller_address="127.0.0.1",
        slurm_options=[],
        kubernetes_selector="",
        environment=os.environ,
    )


def step_with_both(job, after=0):
    return job.wait_for("step", lambda e: e["step"] > after and e["replicas"] == [0, 1])["step"]


def host_of(job, replica):
    [host] = [e["hosts"] for e in job.events("replica_started") if e["replica"] == replica][-1]
    return host


def wait_for_return(job, replica, starts):
    """Until the replica has been started this often, and trains again."""

    def started(_):
        return [e["replica"] for e in job.events("replica_started")].count(replica) >= starts

    job.wait_for("replica_started", started)
    step_with_both(job, after=job.events("step")[-1]["step"])


@pytest.mark.soak
def test_a_job_survives_scancel_and_a_node_set_down_and_leaves_the_queue_empty(
    cluster, start, tmp_path
):
    toml = tmp_path / "job.toml"
    options = ["--exclude", "node1", f"--comment={ODD}, and so on"]
    toml.write_text(
        (USER_CODE / "probe.toml").read_text() + f"slurm_options = {json.dumps(options)}\n"
    )
    command = [*cluster.enter, sys.executable, "-m", "titan_elastic", "run"]
    job = start(
        ON_SLURM | {"job.description": ODD},
        name=ODD,
        toml=toml,
        command=command,
        warm=False,
        paced=True,
    )

    step_with_both(job)
    assert cluster.queue("%j|%k") == [f"{ODD}|{ODD}, and so on"] * 2
    cluster.run("scancel", cluster.job_on(host_of(job, 0)))
    wait_for_return(job, replica=0, starts=2)
    down = host_of(job, 1)
    cluster.set_down(down)
    wait_for_return(job, replica=1, starts=2)
    assert "are cancelled" in job.scale(1)
    released = job.wait_for("host_released", lambda event: event["reason"] == "scaled down")
    wait_until(lambda: cluster.queue("%N", "pending,running") == [host_of(job, 0)], "one job")
    job.release().wait()

    assert released["host"] == host_of(job, 1) != down
    hosts = [event["host"] for event in job.events("host_joined")]
    assert len(hosts) == 4 and "node1" not in hosts
    assert len(list((job.folder / "slurm").glob("*.log"))) == 4
    assert job.states() == clean_run(SETTINGS).states()
    assert job.checksum() == clean_run(SETTINGS).checksum()
    assert cluster.queue(states="pending,running") == []
    wait_until(lambda: not cluster.queue(), "the cancelled jobs to end")


@pytest.mark.soak
def test_inside_an_allocation_lost_steps_are_replaced_and_nothing_is_submitted(cluster, start):
    salloc = ["salloc", "--nodes=3", "--exclusive", "--no-kill"]
    command = [*cluster.enter, *salloc, sys.executable, "-m", "titan_elastic", "run"]
    job = start(ON_SLURM | {"replicas": 1}, name=ODD, command=command, warm=False, paced=True)

    job.wait_for_step(1)
    assert "1 of the 2 hosts" in job.scale(2)
    step_with_both(job)
    steps = cluster.run("squeue", "--steps", "-h", "--format=%N %i").splitlines()
    cluster.run("scancel", "--signal=KILL", dict(map(str.split, steps))[host_of(job, 0)])
    wait_for_return(job, replica=0, starts=2)
    cluster.set_down(down := host_of(job, 1))
    wait_for_return(job, replica=1, starts=2)
    job.release().wait()

    assert host_of(job, 1) in {"node1", "node2", "node3"} - {down}
    assert job.states() == clean_run(SETTINGS).states()
    assert len(cluster.queue(states="all")) == 1


@pytest.mark.soak
def test_a_controller_that_is_killed_or_loses_its_node_is_requeued_and_adopts_the_job(
    cluster, start
):
    command = [*cluster.enter, "sbatch", "--parsable", SCRIPTS / "controller.sbatch"]
    job = start(ON_SLURM, name=ODD, command=command, env=PATH, warm=False, hold_after=5).wait()

    def wait_for_step(step):
        job.hold_after(step)
        wait_until(lambda: any(e["step"] >= step for e in job.events("step")), f"step {step}")

    def controllers():
        return [event for event in job.events("adopted") if not event["interim"]]

    wait_until(lambda: len(job.events("replica_started")) == 2, "both replicas")
    wait_for_step(5)
    os.kill(job.events("job_started")[0]["pid"], signal.SIGKILL)
    wait_until(controllers, "the first requeue")
    wait_for_step(10)
    cluster.set_down(cluster.run("squeue", "-h", "-j", job.console.strip(), "-o%N").strip())
    wait_until(lambda: len(controllers()) == 2, "the second requeue")
    job.release()
    wait_until(lambda: not cluster.queue(), "all SLURM jobs to end")

    assert job.checksum() == clean_run(SETTINGS).checksum()
    assert [event["step"] for event in job.events("step")] == list(range(1, 101))
    assert len(job.events("replica_started")) == 2 and len(cluster.queue(states="all")) == 3


def submit(cluster, start, *options, settings=SETTINGS, **keywords):
    """Submits the shipped script. Returns the harness's job, and all that its launches log."""
    command = [*cluster.enter, "sbatch", "--parsable", *options, SCRIPTS / "train.sbatch"]
    settings = settings | {"interface": "lo", "group_size": 2}
    job = start(settings, command=command, env=PATH, warm=False, paced=True, **keywords).wait()
    return job, Run(job.folder)


def wait_for_both(run, starts):
    """Returns the replicas' nodes, once there were that many starts and both train again."""

    def train():
        started, steps = run.events("replica_started"), run.events("step")
        is_later = len(started) >= starts and steps and steps[-1]["time"] > started[-1]["time"]
        return is_later and steps[-1]["replicas"] == [0, 1]

    wait_until(train, f"{starts} starts")
    return [host_of(run, replica) for replica in range(2)]


def check_no_step_is_done_twice(run):
    assert [event["step"] for event in run.events("step")] == list(range(1, 101))
    assert run.states() == clean_run(SETTINGS).states()
    assert run.events("job_ended")[-1]["checksum"] == clean_run(SETTINGS).checksum()


@pytest.mark.long
def test_one_sbatch_goes_through_a_dead_node_a_preemption_and_a_time_limit(cluster, start):
    job, run = submit(cluster, start, "--nodes=3", "--time=60", name=ODD)
    dead, _ = wait_for_both(run, starts=2)
    assert dead not in cluster.queue("%B")
    cluster.kill_node(dead)
    assert dead not in wait_for_both(run, starts=3)

    urgent = "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true"
    cluster.run("sbatch", *urgent)
    wait_for_both(run, starts=5)
    # The shorter limit would hold for the next launch too, so that waits until it is undone.
    update = "scontrol", "update", f"JobId={job.console.strip()}"
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    cluster.run(*update, "EndTime=now+45")
    wait_until(lambda: cluster.queue("%T") == ["PENDING"], "the time to run out")
    cluster.run(*update, "TimeLimit=60")
    cluster.run("scontrol", "update", "PartitionName=main", "State=UP")
    job.release()
    wait_until(lambda: len(run.events("job_ended")) == 3 and not cluster.queue(), "the end")

    assert [each["outcome"] for each in run.events("job_ended")] == [*2 * ["stopped"], "finished"]
    assert cluster.queue("%T", states="all") == ["COMPLETED"] * 2
    check_no_step_is_done_twice(run)


@pytest.mark.soak
def test_an_array_element_outlives_its_batch_node_uses_a_free_one_and_ends(cluster, start):
    settings = SETTINGS | {"job.description": "seed %a"}
    job, run = submit(cluster, start, "--nodes=4", "--array=7", settings=settings)
    first, _ = wait_for_both(run, starts=2)
    [batch_node] = cluster.queue("%B")
    cluster.kill_node(batch_node)
    wait_until(lambda: run.events("adopted"), "an interim controller")
    [interim] = [event["host"] for event in run.events("adopted")]
    [other] = set(wait_for_both(run, starts=2)) - {interim}
    cluster.kill_node(other)
    assert {batch_node, other}.isdisjoint(wait_for_both(run, starts=3)) and first != batch_node
    job.release()
    wait_until(lambda: not cluster.queue(), "the allocation to end")

    assert run.events("job_started")[0]["name"] == "seed 7"
    check_no_step_is_done_twice(run)


@pytest.mark.soak
def test_preempted_workers_train_on_until_their_replacements_have_come(cluster, start):
    command = [*cluster.enter, sys.executable, "-m", "titan_elastic", "run"]
    job = start(ON_SLURM, command=command, env={"SBATCH_TIMELIMIT": "60"}, warm=False, paced=True)
    nodes = wait_for_both(job, starts=2)
    urgent = "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true"
    cluster.run("sbatch", f"--nodelist={','.join(nodes)}", *urgent)
    assert set(nodes).isdisjoint(wait_for_both(job, starts=4))
    job.release().wait()

    assert job.faults() == job.events("restored")[1:] == []
    assert job.events("host_joined")[2]["time"] < job.events("host_released")[0]["time"]
    check_no_step_is_done_twice(job)


@pytest.mark.parametrize(
    ("script", "code", "again"),
    [
        ("train", 127, ""),
        ("train", 1, ""),
        ("train", 137, "run" * 4),
        ("controller", 127, ""),
        ("controller", 126, ""),
        ("controller", 137, "requeue"),
    ],
)
def test_the_scripts_try_again_only_after_an_error_that_may_pass(tmp_path, script, code, again):
    for name, status in ("titan-elastic", code), ("scontrol", 0), ("squeue", 0):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf %s "$1"\nexit {status}\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "1"}
    command = ["bash", SCRIPTS / f"{script}.sbatch", "job.toml"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, f"run{again}")


def in_allocation(cluster, request, *options):
    """Returns the request, as from the script of a job with these options."""
    kept = request.run_dir.parent / "environment"
    wrap = f"--wrap=env -0 >{kept}.new && mv {kept}.new {kept} && exec sleep 600"
    cluster.run("sbatch", "--output=/dev/null", wrap, "--no-kill", *options)
    wait_until(kept.exists, "the allocation")
    environment = dict(each.split("=", 1) for each in kept.read_text().split("\0")[:-1])
    return replace(request, environment=environment)


def workers_of(launcher, count):
    return wait_until(lambda: len(found := launcher.poll()) == count and found, f"{count} workers")


@pytest.fixture
def quick_queue(monkeypatch):
    for name in "SHORTEST_SECONDS", "LONGEST_SECONDS", "NODES_SECONDS":
        monkeypatch.setattr(queue, name, 0.1)


@pytest.mark.long
def test_steps_pass_over_a_dead_node_follow_a_drain_and_take_a_node_back(
    cluster, one_host, quick_queue
):
    with cluster.inside():
        launcher = slurm_launcher(in_allocation(cluster, one_host, "--nodes=4", "--array=3"))
        [lost] = workers_of(launcher, 1)
        launcher.discard(lost, avoid=False)
        [drained] = workers_of(launcher, 1)
        cluster.run("scontrol", "update", f"NodeName={drained.name}", "State=DRAIN", "Reason=test")
        [third] = set(workers_of(launcher, 2)) - {drained}
        assert len({lost.name, drained.name, third.name}) == 3
        assert list(launcher.notices) == [drained.key] and launcher.notices[drained.key].may_stay

        with pytest.raises(ConfigError, match="still running in SLURM job 1"):
            check_is_same_allocation(launcher.memory(), {"SLURM_JOB_ID": "2"})

        launcher.discard(third, avoid=True)
        launcher.resize(4, held=1)
        assert third.name not in [each.name for each in workers_of(launcher, 3)]
        with pytest.raises(ConfigError, match="only name one that was drained"):
            launcher.add([lost.name])
        launcher.add([third.name])
        assert len({each.name for each in workers_of(launcher, 4)}) == 4
        launcher.close()


@pytest.mark.long
def test_a_drained_node_is_no_spare_and_a_cancelled_job_is_not_requeued(
    cluster, one_host, quick_queue
):
    request = in_allocation(cluster, replace(one_host, count=2, spare_hosts=1), "-N2", "-t60")
    cluster.run("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=test")
    with cluster.inside():
        launcher = slurm_launcher(request)
        [worker] = workers_of(launcher, 1)
        assert worker.name == "node1" and "node2" not in launcher.memory()
        launcher.close()
        cluster.run("scancel", "1")
        launcher.finish(requeue=True, cancel=False)
    wait_until(lambda: cluster.queue("%T", states="all") == ["CANCELLED"], "the job to end")


@pytest.mark.soak
def test_a_heterogeneous_job_has_workers_in_all_its_components(cluster, one_host):
    """SLURM starts such a job only when it backfills, which is every 30 s."""
    request = in_allocation(cluster, replace(one_host, count=3), "--exclusive", ":", "--nodes=2")
    with cluster.inside():
        launcher = slurm_launcher(request)
        assert len({each.name for each in workers_of(launcher, 3)}) == 3
        launcher.close()


@pytest.mark.long
def test_a_wrapped_worker_has_no_mask_of_the_submitter_and_is_replaced_when_preempted(
    cluster, one_host, tmp_path, quick_queue
):
    seen, program = tmp_path / "seen", [sys.executable, "-m", "titan_elastic"]
    wrapper = ["--label", "sh", "-c", 'env >"$0"; exec "$@"', str(seen), *program]
    environment = dict(os.environ, HIP_VISIBLE_DEVICES="7", SLURM_CPUS_PER_TASK="99", OWN="kept")
    request = replace(one_host, worker_command=wrapper, environment=environment)
    with cluster.inside():
        launcher = slurm_launcher(replace(request, slurm_options=["--time=60"]))
        [worker] = workers_of(launcher, 1)
        variables = dict(line.partition("=")[::2] for line in seen.read_text().splitlines())
        assert variables["OWN"] == "kept" and "SLURM_STEP_ID" in variables
        assert variables.keys().isdisjoint(["HIP_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK"])
        launcher.close()

        launcher = slurm_launcher(replace(one_host, slurm_options=["--time=60"]))
        [worker] = workers_of(launcher, 1)
        urgent = "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true"
        cluster.run("sbatch", f"--nodelist={worker.name}", *urgent)
        assert worker in workers_of(launcher, 2)
        notice = launcher.notices[worker.key]
        assert notice.may_stay and 300 < notice.deadline - time.time() <= 600  # The GraceTime.
        launcher.close()


def test_a_job_that_can_never_start_says_why(cluster, one_host, quick_queue):
    with cluster.inside():
        launcher = slurm_launcher(replace(one_host, slurm_options=["-pshort", "--time=30"]))
        [problem] = wait_until(lambda: launcher.poll() or launcher.problems, "a reason")
        assert re.search("The reason is: Partition(Config|TimeLimit)$", problem)
        launcher.close()


def test_a_worker_that_keeps_failing_is_tried_ever_less_often(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(workers, "time", clock)
    backoff, pauses = workers.Backoff(), []
    for wait in 0, 0, 0, 10_000:
        clock.now = backoff.until + wait
        for _ in range(16):  # The workers of all hosts fail together.
            backoff.fail()
        pauses.append(backoff.pause)
    assert pauses == [5, 10, 20, 5]


def test_a_quiet_queue_is_read_ever_less_often(monkeypatch):
    clock, reads = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(queue, "time", clock)
    monkeypatch.setattr(queue, "run", lambda *_, **__: reads.append(clock.now) or "")
    ours = queue.Queue()
    for clock.now in range(60):
        ours.read()
    ours.hurry()
    clock.now = 60
    ours.read()
    assert reads == [0, 2, 6, 14, 29, 44, 59, 60]


def test_a_node_to_avoid_is_kept_from_waiting_jobs_and_later_ones(cluster, one_host):
    with cluster.inside():
        launcher = slurm_launcher(replace(one_host, slurm_options=["--hold", "--exclude=node1"]))
        launcher.discard(WorkerAddress("node2", "127.0.0.1", 1), avoid=True)
        [waiting] = cluster.queue()
        assert cluster.queue("%x") == ["node[1-2]"]
        cluster.run("scancel", waiting)
        with pytest.raises(LauncherError, match="CANCELLED"):
            wait_until(launcher.poll, "the job to be missed")
        wait_until(lambda: launcher.poll() or cluster.queue(), "another job")
        assert cluster.queue("%x") == ["node[1-2]"]
        launcher.close()
    assert cluster.queue() == []


def test_jobs_are_submitted_and_waiting_ones_cancelled_to_fit_a_new_size(cluster, one_host):
    with cluster.inside():
        launcher = slurm_launcher(replace(one_host, slurm_options=["--hold"]))
        oldest = cluster.queue()
        launcher.resize(3, held=0)
        launcher.poll()
        assert len(cluster.queue()) == 3
        launcher.resize(1, held=0)
        wait_until(lambda: launcher.poll() or cluster.queue() == oldest, "two jobs to go")
        launcher.close()


def test_jobs_that_die_early_are_reported_and_others_jobs_are_left_alone(cluster, one_host):
    # Python cannot start with this.
    broken = ["--export=ALL,PYTHONHOME=/nowhere", "-x", "node[1-2]", "--exclude=node3"]
    with cluster.inside():
        other = cluster.run("sbatch", "--parsable", "--hold", "-Jtitan-elastic", "--wrap=true")
        launcher = slurm_launcher(replace(one_host, slurm_options=broken))
        with pytest.raises(LauncherError, match=r"(?s)on node4 \(FAILED\).*Fatal Python error"):
            wait_until(launcher.poll, "the job to fail")
        assert launcher.poll() == []
        launcher.close()

    assert len(cluster.queue(states="all")) == 2
    assert cluster.queue() == other.split()


def test_options_that_sbatch_refuses_are_a_mistake_in_the_config(cluster, one_host):
    with cluster.inside(), pytest.raises(ConfigError, match=r"(?s)slurm_options: .*partition"):
        slurm_launcher(replace(one_host, slurm_options=["--partition=absent"]))
    with cluster.inside(), pytest.raises(ConfigError, match="slurm_options: remove --array"):
        slurm_launcher(replace(one_host, slurm_options=["--array=1-4"]))
    assert cluster.queue(states="all") == []


def test_without_slurm_the_launcher_is_refused(one_host, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(ConfigError, match=r"fault_tolerance\.launcher .* sbatch is not on PATH"):
        slurm_launcher(one_host)

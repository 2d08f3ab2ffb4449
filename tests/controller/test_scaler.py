"""Resizing and working spares, on fake hosts. Incarnation N is the Nth that was started."""

import signal

import pytest
from fake_hosts import CLUSTER
from fake_launch import KILLED, RAISED
from msgspec.structs import replace

from titan_elastic.config import ConfigError
from titan_elastic.controller.host import LeaseBroken, SignalReceived
from titan_elastic.ipc.agent_messages import (
    Exited,
    Forward,
    HealthChecked,
    Kill,
    SendSignal,
    Started,
    StartRanks,
)
from titan_elastic.ipc.child_messages import LIGHTHOUSE, PostDeathNotice
from titan_elastic.ipc.operator_messages import Drain, Inject, Scale
from titan_elastic.ipc.trainer_messages import Admit, Corrupt, Ended, InjectFaults, Resize
from titan_elastic.protocol.messages import MAX_REPLICAS, Roster

FIRST, SECOND, THIRD = "run.1", "run.2", "run.3"
HOSTS = replace(CLUSTER, launcher="hosts")
ONE_SPARE = replace(HOSTS, wanted_hosts=3)


@pytest.fixture
def training(launch):
    """A job on one machine with four work units, whose two replicas have committed step 1."""
    job = launch(units=4)
    job.admit(FIRST, SECOND)
    job.commit(1, FIRST, SECOND)
    return job


@pytest.fixture
def with_spare(launch):
    """A job that wants two replicas and has a third on its spare host, and those three hosts."""
    job = launch(on_cluster=True, units=4, cluster=ONE_SPARE)
    hosts = list(map(job.join, "abc"))
    job.admit(FIRST, SECOND, THIRD)
    job.commit(1, FIRST, SECOND, THIRD, replicas=(0, 1, 2))
    return job, hosts


def started(host):
    return [start.assignments[0].replica for start in host.sent(StartRanks)]


def asked_to_leave(host):
    return [command.name for command in host.sent(SendSignal)]


def leave(job, incarnation, host=None):
    job.deliver(incarnation, Ended(False, 1, 77, ""), Exited(None), host=host)
    job.deliver(None, HealthChecked(None), host=host)


def sizes(job):
    return [(event["wanted"], event["replicas"]) for event in job.logged("resized")]


def summary(job):
    status = job.status()
    return status["state"], [each["replica"] for each in status["replicas"]], status["faults"]


def test_a_new_number_has_a_death_notice_before_any_replica_hears_of_it(training):
    job, roster = training, Roster(revision=1, wanted=3, numbers=3)
    job.local.commands.clear()
    assert "set fault_tolerance.replicas = 3" in job.ask(Scale(3))

    *messages, start = job.local.commands
    assert messages == [
        Forward(LIGHTHOUSE, PostDeathNotice(2, 1, roster)),
        Forward(FIRST, Resize(roster)),
        Forward(SECOND, Resize(roster)),
    ]
    assert [(each.replica, each.device, each.roster) for each in start.assignments] == [
        (2, 2, roster)
    ]
    job.deliver(THIRD, Started((7,)))
    assert summary(job) == ("training", [0, 1, 2], 0)

    job.ask(Scale(4))
    job.admit(THIRD)
    assert job.local.forwarded(THIRD) == [Resize(Roster(2, 4, 4)), Admit(2, 1)]


def test_a_retired_number_keeps_its_notice_and_comes_back_as_a_new_replica(training):
    job = training
    job.deliver(SECOND, Started((7,)))
    assert "writes no checkpoints" in job.ask(Scale(1))
    assert job.local.sent(SendSignal) == [SendSignal(SECOND, signal.SIGTERM)]
    leave(job, SECOND)
    job.commit(2, FIRST, replicas=(0,))
    assert (started(job.local), summary(job)) == ([0, 1], ("training", [0], 0))
    assert "replicas 1/1" in job.console.getvalue()

    job.local.commands.clear()
    job.deliver(LIGHTHOUSE, Exited(KILLED))
    assert PostDeathNotice(1, 1, Roster(1, 1, 2)) in job.local.forwarded(LIGHTHOUSE)

    job.ask(Scale(2))
    job.deliver(THIRD, Started((8,)))
    job.admit(THIRD)
    job.commit(3, FIRST, THIRD)
    assert (started(job.local), job.logged("rejoined")) == ([1], [])
    assert job.state.restarts == job.status()["restarts"] == 0


@pytest.mark.parametrize("loss", [Exited(KILLED), Corrupt(1, majority=True)])
def test_the_last_holder_retires_only_once_one_that_stays_has_the_state(training, loss):
    job = training
    job.deliver(FIRST, loss)
    assert "only once" in job.ask(Scale(1))
    job.deliver(None, HealthChecked(None))
    job.admit(THIRD)
    job.commit(2, SECOND, replicas=(1,))
    job.tick()
    assert asked_to_leave(job.local) == []

    job.commit(3, FIRST, SECOND, THIRD)
    job.tick()
    assert asked_to_leave(job.local) == [SECOND]
    assert sizes(job) == [(1, [0, 1]), (1, [0])]


def test_surplus_holders_make_room_for_a_wanted_replica_whose_host_was_lost(launch):
    job = launch(on_cluster=True, units=4, cluster=HOSTS)
    job.ask(Scale(3))
    lost, second, third = (job.join(name, units=4) for name in "abc")
    job.admit(FIRST, SECOND, THIRD)
    job.commit(1, FIRST, SECOND, THIRD, replicas=(0, 1, 2))
    job.deliver(None, LeaseBroken("silence", age=4.0), host=lost)
    job.ask(Scale(1))
    assert (asked_to_leave(second), asked_to_leave(third)) == ([], [THIRD])

    leave(job, THIRD, third)
    assert started(third) == [2, 0]


def test_scaling_up_under_shrink_says_that_the_batch_is_smaller_meanwhile(launch):
    assert "leave out" in launch(units=4, shrink=True).ask(Scale(4))


def test_a_number_that_is_wanted_again_while_it_leaves_starts_after_its_exit(training):
    job = training
    job.ask(Scale(1))
    job.local.commands.clear()
    job.ask(Scale(3))
    assert started(job.local) == [2]
    # A notice for replica 1 would hide the state that it still holds.
    assert [notice.replica for notice in job.local.forwarded(LIGHTHOUSE)] == [2]

    leave(job, SECOND)
    job.commit(2, FIRST, replicas=(0,))
    assert [start.assignments[0].device for start in job.local.sent(StartRanks)] == [2, 1]
    assert sizes(job) == [(1, [0]), (3, [0, 2]), (3, [0, 1, 2])]
    assert job.status()["faults"] == 0


def test_a_replica_that_is_still_starting_is_killed_and_one_due_for_a_restart_stays_away(training):
    job = training
    job.ask(Scale(3))
    job.deliver(SECOND, Exited(KILLED))
    job.ask(Scale(1))
    assert job.local.sent(Kill)[-1] == Kill(THIRD)
    job.deliver(THIRD, Exited(None))
    job.deliver(None, HealthChecked(None))
    job.commit(2, FIRST, replicas=(0,))

    assert (started(job.local), summary(job)) == ([0, 1, 2], ("training", [0], 1))


def test_replicas_that_fail_as_they_retire_are_faults_but_do_not_end_the_job(launch):
    job = launch(units=4, replicas=3)
    job.admit(FIRST, SECOND, THIRD)
    job.commit(1, FIRST, SECOND, THIRD, replicas=(0, 1, 2))
    job.ask(Scale(1))
    for each in SECOND, THIRD:
        job.deliver(each, Exited(RAISED))
    job.deliver(None, HealthChecked(None))
    job.commit(2, FIRST, replicas=(0,))

    assert asked_to_leave(job.local) == [SECOND, THIRD]
    assert (started(job.local), summary(job)) == ([0, 1, 2], ("training", [0], 1))


@pytest.mark.parametrize(
    ("changes", "request_", "words"),
    [
        ({}, Scale(0), "at least 1"),
        ({"cluster": replace(CLUSTER, min_hosts=2)}, Scale(1), "min_replica_size, 2"),
        ({}, Scale(3), "only 2 work units"),
        ({"units": 9999}, Scale(MAX_REPLICAS + 1), f"at most {MAX_REPLICAS}"),
        ({"is_resizable": False}, Scale(1), "semi_sync_method"),
        ({"units": 4, "ranks": 2, "gpus": 5}, Scale(3), "need 6 GPUs, and this machine has 5"),
        ({}, Scale(2, hosts=("a",)), "--host needs"),
    ],
)
def test_a_size_that_cannot_work_is_refused(launch, changes, request_, words):
    job = launch(**changes)
    job.local.commands.clear()
    with pytest.raises(ConfigError, match=words):
        job.ask(request_)
    job.tick()
    assert sizes(job) == []
    assert (job.state.size.wanted, job.local.commands) == (2, [])


def test_a_job_may_grow_until_it_has_the_machines_last_gpu(launch):
    job = launch(units=4, ranks=2, gpus=6)
    with pytest.raises(ConfigError, match="need 8 GPUs, and this machine has 6"):
        job.ask(Scale(4))
    job.ask(Scale(3))
    devices = [each.device for start in job.local.sent(StartRanks) for each in start.assignments]
    assert devices == list(range(6))


def test_a_job_that_is_ending_is_not_scaled(training):
    training.deliver(None, SignalReceived(signal.SIGTERM))
    with pytest.raises(ConfigError, match="ending"):
        training.ask(Scale(1))


def test_a_wish_stands_until_hosts_come_and_as_far_as_they_have_work(launch):
    job = launch(on_cluster=True, units=8, cluster=HOSTS)
    assert "0 of the 5 hosts" in job.ask(Scale(5))
    hosts = [job.join(name, units=3) for name in "abcd"]

    assert (job.connector.count, list(map(started, hosts))) == (5, [[0], [1], [2], []])
    assert "only 3 replicas" in job.logged("warning")[0]["text"]


@pytest.mark.parametrize("gives_hosts_back", [False, True])
def test_a_freed_host_is_given_back_only_where_the_launcher_can(launch, gives_hosts_back):
    job = launch(on_cluster=True, cluster=HOSTS)
    job.connector.gives_hosts_back = gives_hosts_back
    _, second = map(job.join, "ab")
    job.admit(FIRST, SECOND)
    job.commit(1, FIRST, SECOND)
    job.ask(Scale(1))
    assert job.connector.released == []

    leave(job, SECOND, second)
    assert (job.connector.released, started(second)) == ([("b", False)] * gives_hosts_back, [1])
    with pytest.raises(ConfigError, match="only replica"):
        job.ask(Drain("a"))


@pytest.mark.parametrize(
    ("changes", "on_spares"),
    [
        ({"units": 4}, [[2], []]),
        ({"units": 2}, [[], []]),
        ({"units": 4, "shrink": True}, [[], []]),
        ({"units": 4, "is_resizable": False}, [[], []]),
    ],
)
def test_as_many_spares_work_as_were_asked_for_if_that_helps(launch, changes, on_spares):
    job = launch(on_cluster=True, cluster=ONE_SPARE, **changes)
    assert [started(job.join(name)) for name in "abcd"] == [[0], [1], *on_spares]


def test_a_working_spare_stands_in_for_a_lost_host_until_another_comes(with_spare):
    job, (_, lost, spare) = with_spare
    job.deliver(None, LeaseBroken("silence", age=4.0), host=lost)
    job.commit(2, FIRST, THIRD, replicas=(0, 2))
    assert (asked_to_leave(spare), summary(job)[:2]) == ([], ("training", [0, 2]))

    with pytest.raises(ConfigError, match="no replica 1"):
        job.ask(Inject("slow:replica=1"))
    job.ask(Inject("slow:replica=2"))
    assert isinstance(spare.forwarded(THIRD)[-1], InjectFaults)

    assert started(job.join("d")) == [1]
    assert sizes(job) == [(2, [0, 1, 2]), (2, [0, 2]), (2, [0, 1, 2])]


def test_a_spare_that_fails_gives_its_host_to_the_replica_that_it_stood_in_for(with_spare):
    job, (_, lost, spare) = with_spare
    job.deliver(None, LeaseBroken("silence", age=4.0), host=lost)
    job.deliver(THIRD, Exited(KILLED), host=spare)
    job.deliver(None, HealthChecked(None), host=spare)
    assert (started(spare), sizes(job)[-1]) == ([2, 1], (2, [0, 1]))


def test_scaling_down_keeps_a_working_spare_and_retires_the_highest_number(with_spare):
    job, hosts = with_spare
    job.ask(Scale(1))
    assert list(map(asked_to_leave, hosts)) == [[], [], [THIRD]]
    assert (job.connector.count, sizes(job)[-1]) == (2, (1, [0, 1]))


@pytest.mark.parametrize(("seconds", "quarantined"), [(1.25, set()), (2.0, {"a"})])
def test_only_a_very_slow_host_makes_way_for_a_working_spare(with_spare, seconds, quarantined):
    job, (slow, _, _) = with_spare
    for step in range(2, 22):
        job.commit(step, SECOND, THIRD, replicas=(0, 1, 2), seconds=1.0)
        job.commit(step, FIRST, replicas=(0, 1, 2), seconds=seconds)
    job.tick()

    assert job.logged("slow") == [{"replica": 0, "times": seconds}]
    assert job.state.quarantined == quarantined
    assert asked_to_leave(slow) == [FIRST] * len(quarantined)

"""Ready spares, keepers and the saving of a snapshot, on fake hosts."""

import signal

import pytest
from fake_hosts import CLUSTER
from fake_launch import KILLED, RAISED
from msgspec.structs import replace

from titan_elastic.controller import keepers
from titan_elastic.controller.host import Evicted, LeaseBroken, SignalReceived
from titan_elastic.ipc import journal
from titan_elastic.ipc.agent_messages import (
    ClearKeeper,
    Exited,
    HealthChecked,
    Heartbeats,
    KeeperChanged,
    Kill,
    Killed,
    KillHung,
    MoveLogs,
    Resumed,
    SendSignal,
    Started,
    StartRanks,
)
from titan_elastic.ipc.child_messages import LIGHTHOUSE, DeathNoticeWithdrawn
from titan_elastic.ipc.operator_messages import Drain, Stop
from titan_elastic.ipc.trainer_messages import (
    Admit,
    CheckpointSaved,
    Committed,
    Ready,
    Restored,
    UseKeepers,
    WentBack,
)
from titan_elastic.policy.hangs import Heartbeat, Phase

FIRST, SECOND, THIRD, FOURTH = (f"run.{number}" for number in range(1, 5))
HOSTS = replace(CLUSTER, launcher="hosts")


def names(host):
    return [each.name for each in host.sent(StartRanks)]


@pytest.fixture
def training(launch):
    """Two replicas that have committed a step, and a spare that has no work and is starting."""
    job = launch(on_cluster=True, cluster=replace(HOSTS, wanted_hosts=3))
    hosts = list(map(job.join, "abc"))
    job.admit(FIRST, SECOND)
    job.tick()
    assert names(hosts[2]) == []
    job.commit(1, FIRST, SECOND)
    job.tick()
    job.deliver(THIRD, Started((7,)), host=hosts[2])
    return job, hosts


@pytest.mark.parametrize("is_ready", [True, False])
def test_a_spare_takes_the_number_and_the_log_of_the_replica_whose_host_is_lost(training, is_ready):
    job, (_, lost, spare) = training
    job.deliver(THIRD, *[Ready(1.0)] * is_ready, host=spare)
    assert job.logged("spare_ready") == [{"hosts": ["c"]}] * is_ready
    assert "c" in job.status()["spare_hosts"] and job.logged("replica_started") == []

    job.deliver(None, LeaseBroken("gone", 0.0), host=lost)
    job.deliver(THIRD, *[Ready(1.0)] * (not is_ready), host=spare)
    job.deliver(LIGHTHOUSE, DeathNoticeWithdrawn(THIRD))
    assert names(spare) == [THIRD] and spare.forwarded(THIRD)[-1] == Admit(1, 1)
    assert spare.sent(MoveLogs)[0].logs[0].endswith("replica1_rank0.log")
    assert job.logged("replica_started") == [{"replica": 1, "pids": [7], "hosts": ["c"]}]


@pytest.mark.parametrize("has_a_peer", [True, False])
def test_a_replica_whose_host_lives_moves_to_the_spare_only_if_nobody_trains(training, has_a_peer):
    job, (failed, other, spare) = training
    job.deliver(SECOND, *[Killed()] * (not has_a_peer), host=other)
    job.deliver(FIRST, Exited(KILLED), host=failed)
    job.deliver(None, HealthChecked(None), host=failed)
    replica, next_spare = (FOURTH, THIRD) if has_a_peer else (THIRD, FOURTH)
    assert (job.state.incarnations[replica].replica, list(job.state.spares)) == (0, [next_spare])
    assert (names(failed), names(spare)) == ([FIRST, FOURTH], [THIRD])


def test_a_frozen_spare_is_killed(training):
    job, (*_, spare) = training
    job.supervisor._hangs._timeout = 1e-9
    silent = Heartbeats({0: Heartbeat(Phase.WAITING, silent_seconds=1e4)})
    job.deliver(THIRD, silent, silent, host=spare)
    assert [each.name for each in spare.sent(KillHung)] == [THIRD]


def test_snapshots_are_freed_once_two_replicas_have_held_the_state_for_a_while(
    training, monkeypatch
):
    job, (used, unused, _) = training
    job.deliver(None, KeeperChanged("a", is_in_use=True), host=used)
    job.tick()
    assert not used.sent(ClearKeeper)
    monkeypatch.setattr(keepers, "_KEPT_SECONDS", -1)
    job.tick()
    assert used.sent(ClearKeeper) and not unused.sent(ClearKeeper)


def test_a_spare_that_fails_is_no_fault_of_the_job_and_is_not_restarted_at_once(training):
    job, (_, lost, spare) = training
    job.deliver(THIRD, Exited(RAISED), host=spare)
    job.tick()
    assert job.logged("warning", "fault") == [{"text": "the spare on c has failed: Error"}]
    assert names(spare) == [THIRD]
    job.deliver(None, LeaseBroken("gone", 0.0), host=lost)
    assert job.state.incarnations[names(spare)[1]].replica == 1


@pytest.mark.parametrize("request_", [Drain("c"), Stop(without_checkpoint=True)])
def test_a_spare_holds_up_neither_a_drain_nor_an_ending(training, request_):
    job, (*_, spare) = training
    job.ask(request_)
    job.tick()
    assert job.state.spares == {} and (spare.sent(Kill) or job.connector.released)


@pytest.mark.parametrize("has_survived", [True, False])
def test_the_next_controller_keeps_a_spare(training, launch, tmp_path, has_survived):
    training[0].tick()
    state = journal.read(tmp_path, "run")
    state.adopt(epoch=2)
    job = launch(on_cluster=True, adopted=state)
    spare = job.connector.adopted[2]
    job.deliver(None, Resumed((THIRD,) * has_survived), host=spare)
    job.tick()
    assert list(job.state.spares) == [THIRD if has_survived else "run-2.1"]


@pytest.fixture
def alone(launch):
    """One replica on three hosts, with a spare host, a checkpoint and a later snapshot."""
    cluster = replace(HOSTS, hosts_per_replica=3, wanted_hosts=4, min_hosts=3)
    size = {"group_size": 1, "replicas": 1, "units": 1, "ranks": 3}
    job = launch(True, cluster=cluster, takes_snapshots=True, saves_checkpoints=True, **size)
    hosts = list(map(job.join, "abcd"))
    for host in hosts:
        job.deliver(None, KeeperChanged(host.name, host.name != "d"), host=host)
    job.admit(FIRST)
    commit = Committed(1, 9, 8, "ab", 2.5, 64, (0,), (0,), 0.1, snapshot_step=7)
    job.deliver(FIRST, CheckpointSaved(1, 0.1, False), commit)
    return job, hosts


def kill_replica(job, hosts):
    for host in hosts:
        job.deliver(FIRST, Exited(KILLED), host=host)


def test_a_hang_is_waited_out_only_for_the_training_since_the_snapshot(alone):
    job, _ = alone
    hangs, replica = job.supervisor._hangs, job.state.incarnations[FIRST]
    hangs._saved_at -= 1000
    assert hangs._seconds_at_stake(replica) > 999
    job.deliver(FIRST, Committed(1, 10, 9, "ab", 2.5, 64, (0,), (0,), 0.1, snapshot_step=9))
    assert hangs._seconds_at_stake(replica) == 0


def test_only_the_lost_host_is_replaced_and_the_others_keep_their_ranks(alone):
    job, (first, lost, third, spare) = alone
    assert third.forwarded(FIRST)[-2] == UseKeepers("c", "a", ("a", "b", "c"), 0)
    job.deliver(FIRST, WentBack(2, 1, spoiled_term=1))
    job.deliver(None, LeaseBroken("gone", 0.0), host=lost)
    kill_replica(job, [first, third])
    for host in first, third:
        job.deliver(None, HealthChecked(None), host=host)
    job.admit(SECOND)

    ranks = [host.sent(StartRanks)[-1].assignments[0].rank for host in (first, spare, third)]
    assert ranks == [0, 1, 2]
    assert spare.forwarded(SECOND)[-2] == UseKeepers("d", "c", ("a", "c"), spoiled_term=1)
    job.deliver(SECOND, Restored(7, False, from_snapshot=True))
    assert job.state.saves.step == job.status()["checkpoint_step"] == 1


def test_a_replica_that_starts_to_save_is_not_moved_off_an_evicted_host(alone):
    job, hosts = alone
    job.deliver(None, SignalReceived(signal.SIGTERM))
    for host in hosts[:2]:
        job.deliver(None, Evicted(journal.Retirement("preempted", False)), host=host)
    kill_replica(job, hosts[:3])
    job.tick()
    assert hosts[3].id in job.state.incarnations[SECOND].host_ids and not hosts[3].sent(Kill)


@pytest.mark.parametrize("hosts_lost", [0, 1, 2])
def test_an_ending_with_no_trainer_starts_one_to_save_if_there_are_the_hosts(alone, hosts_lost):
    job, hosts = alone
    job.deliver(None, SignalReceived(signal.SIGTERM))
    for host in hosts[:hosts_lost]:
        job.deliver(None, LeaseBroken("gone", 0.0), host=host)
    kill_replica(job, hosts[hosts_lost:3])
    if hosts_lost == 2:
        assert "step 9 is not saved" in job.running.result().reason
        return
    job.admit(SECOND)
    assert hosts[2].sent(StartRanks)[-1].assignments[0].rank == 2
    assert hosts[2].sent(SendSignal)[-1] == SendSignal(SECOND, signal.SIGTERM)
    for host in job.cluster.hosts_of(job.state.incarnations[SECOND]):
        job.deliver(SECOND, Exited(KILLED), host=host)
    assert job.running.done() and THIRD not in names(hosts[2])

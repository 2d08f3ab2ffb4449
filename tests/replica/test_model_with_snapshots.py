"""Fixed schedules for a replica that trains alone. The random ones have snapshots too."""

import pytest
from simulation.job import BrokenPromise, SimulatedJob
from simulation.process import install_stand_ins

from titan_elastic.ipc.trainer_messages import Restored
from titan_elastic.protocol.messages import Rollback
from titan_elastic.replica.snapshots import Snapshots


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    install_stand_ins(monkeypatch)


def alone(size=1, **settings):
    return SimulatedJob(size, ranks=2, has_snapshots=True, **{"checkpoint_interval": 50} | settings)


def restart(job):
    """Returns what a new replica 0 loads."""
    job.restart_the_dead()
    messages = job.alive[0].messages
    assert job.meet_until(lambda: any(isinstance(each, Restored) for each in messages), 12)
    [restored] = (each for each in messages if isinstance(each, Restored))
    return restored


@pytest.mark.parametrize("step", range(5, 9))
@pytest.mark.parametrize("lost_host", [None, 0, 1])
def test_a_death_at_any_step_costs_at_most_two_and_needs_no_checkpoint(step, lost_host):
    with alone(checkpoint_interval=0) as job:
        job.train_to(step)
        job.lose_a_host(0, lost_host)
        restored = restart(job)
        assert restored.from_snapshot and step - 2 <= restored.step < step
        job.train_to(step + 2)


def test_a_snapshot_stays_until_every_rank_has_sealed_the_next():
    with alone() as job:
        job.train_to(6)
        job.stuck_seals = {(0, 1)}
        job.train_to(20)
        kept = job.alive[0].messages[-1].snapshot_step
        job.lose_a_host(0, 0)
        assert restart(job) == Restored(kept, False, True) and 4 <= kept <= 6


def test_a_damaged_snapshot_gives_way_to_its_second_copy_and_then_to_the_disk():
    with alone(checkpoint_interval=4) as job:
        job.train_to(7)
        for buffer in job.keepers.buffers[(0, 1), 1]:
            buffer.content = None
        job.kill([0])
        assert restart(job).from_snapshot and job.reached["shard passed over"] == 1
        for buffer in job.keepers.buffers[(0, 0), 1]:
            buffer.content = None
        job.kill([0])
        assert restart(job) == Restored(4, False, False)


def test_a_keeper_that_is_silent_for_a_while_costs_no_snapshot():
    with alone() as job:
        job.train_to(7)
        job.lose_a_host(0, 0)
        job.keepers.silences = [True, True, False, True, True]
        assert restart(job).from_snapshot and not job.keepers.silences


def test_a_replica_that_began_from_the_disk_goes_back_to_its_own_snapshot():
    with alone(checkpoint_interval=8) as job:
        job.train_to(9)
        job.kill([0])
        assert not restart(job).from_snapshot
        job.train_to(14)
        job.flip_a_bit(0)
        job.train_to(15)
        assert job.reached["snapshot loaded"] == job.reached["Corrupt"] == 1


def test_a_newer_checkpoint_wins():
    with alone(checkpoint_interval=8) as job:
        job.train_to(8)
        assert job.meet_until(lambda: job.disk, 2)
        job.kill([0])
        assert restart(job) == Restored(8, False, False)


def test_a_snapshot_wins_over_a_peer_that_was_left_behind():
    with alone(size=2) as job:
        job.train_to(2)
        job.train_to(12, absent=[1])
        job.kill([0])
        assert job.meet_until(lambda: job.reached["snapshot loaded"], 6)
        assert job.alive[1].member.step >= 10


def test_two_holders_take_none():
    with alone(size=2) as job:
        job.train_to(10)
        assert job.keepers.buffers == {}


def test_replicas_that_are_leaving_load_a_snapshot_in_order_to_save_it():
    with alone() as job:
        job.train_to(9)
        job.kill([0])
        job.restart_the_dead()
        job.ask_to_leave([0])
        job.report_again([0])
        assert job.meet_until(lambda: not job.alive, 8)
        assert list(job.disk) in ([7], [8])


def test_a_safety_checkpoint_is_due_by_time_even_if_the_replica_keeps_dying():
    with alone(checkpoint_interval=0, max_unsaved_seconds=20) as job:
        for _ in range(8):
            job.train_to(job.committed_step + 8)
            job.kill([0])
            restart(job)
        assert job.disk and job.reached["snapshot loaded"] >= 6


@pytest.mark.parametrize("who_knows", ["the controller", "a peer"])
def test_a_snapshot_that_an_audit_may_have_spoiled_is_not_loaded(who_knows):
    with alone(checkpoint_interval=4) as job:
        job.train_to(7)
        term = job.alive[0].member.term
        job.kill([0])
        job.restart_the_dead()
        if who_knows == "a peer":
            for rank in job.alive[0].all_ranks:
                rank.member.rollback = Rollback(term, step=4)
        else:
            job.keepers.spoiled_term = term
        assert restart(job) == Restored(4, False, False)


def a_bit_flips_before_each_step_in_turn():
    for step in 5, 6:
        with alone(checkpoint_interval=2 * step - 6) as job:
            job.train_to(step + 2)
            job.flip_a_bit_after_the_vote(0)
            job.train_to(step + 8)
            [corrupt] = job.unnoticed_states
            assert not job.alive[0].history.includes(corrupt)


def test_a_corrupt_state_is_never_sealed(monkeypatch):
    a_bit_flips_before_each_step_in_turn()

    def seal_anyway(own, plan, unsaved_seconds):
        if version := own._copying:
            own._copying, own._sealing = None, version
            own._task = own._shards.seal(version, own.member.term, own.kept, 0.0)

    monkeypatch.setattr(Snapshots, "observe", seal_anyway)
    with pytest.raises(BrokenPromise, match="kept as a snapshot"):
        a_bit_flips_before_each_step_in_turn()

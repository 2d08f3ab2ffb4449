"""As `test_model.py`, with devices that compute wrong results and rows that are not finite."""

import itertools
import random

import pytest
from simulation.audited import AuditedJob
from simulation.data import Loader
from simulation.job import require
from simulation.process import install_stand_ins
from simulation.schedules import RandomFaults, explore, ranks_for

from titan_elastic.ipc.trainer_messages import Committed
from titan_elastic.protocol.messages import Rollback

STEPS = 40
# Those that cannot take the last state, or a verdict, out of reach.
OTHER_FAULTS = (
    *("kill", "recover", "recover", "restart_the_lighthouse", "partition", "lose_replies"),
    *("finish_a_transfer_in_part", "disturb_a_rejoin", "slow_down"),
)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    install_stand_ins(monkeypatch)


def audited_job(size=3, **settings):
    return AuditedJob(size, STEPS, **{"audit_interval": 4, "checkpoint_interval": 3} | settings)


def finish(job):
    for _ in range(40 * STEPS):
        if job.is_finished or job.failure:
            return
        job.restart_the_dead()
        job.meet()
    require(False, 5, "the job does not end")


def run_random_schedule(seed):
    dice = random.Random(seed)
    size, units = dice.choice([3, 3, 4, 6]), dice.choice([1, 1, 2, 4])
    bad_rows = {(dice.randrange(size), dice.randrange(STEPS * units)) for _ in range(8)}
    with audited_job(
        size,
        audit_interval=dice.choice([1, 4, 9]),
        ranks=ranks_for(seed),
        units_per_slot=units,
        overlaps=dice.random() < 0.3,
        read_ahead_steps=dice.choice([0, 6, 6]),
        heals_in_background=dice.random() < 0.5,
        saves_in_background=dice.random() < 0.5,
        bad_rows=bad_rows,
        max_skipped_batches=len(bad_rows),
    ) as job:
        faults = RandomFaults(job, dice)
        assert job.meet_until(lambda: job.alive[0].member.step >= 6, 100)
        for _ in range(20):
            # A last step that one replica takes alone cannot be audited.
            if max((each.member.step for each in job.alive.values()), default=0) > STEPS - 8:
                break
            if not job.faulty and dice.random() < 0.3:
                job.break_device(dice.randrange(size))
            getattr(faults, dice.choice(OTHER_FAULTS))()
        finish(job)
        assert job.is_finished, job.failure
        require(not job.result.is_spoiled, 4, "a wrong gradient is in the result")
        require(job.result.skipped == bad_rows, 4, "other rows are left out than the bad ones")
    return job.reached


@pytest.mark.long
def test_the_result_is_sound_in_random_schedules_with_faulty_devices_and_bad_rows():
    reached = explore(range(30), run_random_schedule)
    assert all(reached[case] for case in ("Audit", "Convict", "AuditFailed", "WentBack"))


@pytest.mark.long
def test_the_result_is_sound_in_many_more_schedules():
    explore(range(30, 110), run_random_schedule)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_all_are_audited_at_once_in_the_first_and_last_steps_and_at_the_interval(size):
    with audited_job(size, overlaps=True) as job:
        messages = job.alive[0].messages
        finish(job)
    audits = {m.step: m.audited for m in messages if isinstance(m, Committed) and m.audited}
    assert audits == dict.fromkeys([1, *range(4, STEPS + 1, 4)], tuple(range(size)))
    assert job.reached["Audit"] == size * len(audits)
    assert job.reached["overlapped sum"] >= size * STEPS // 2


def test_a_newcomer_is_not_audited_before_the_next_regular_audit():
    with audited_job(audit_interval=20) as job:
        job.train_to(3)
        before = job.reached["Audit"]
        job.kill([1])
        job.restart_the_dead()
        job.break_device(1)
        job.train_to(19)
        assert job.reached["Audit"] == before
        finish(job)
        assert job.convicted == [1] and not job.result.is_spoiled


def test_a_rollback_forgets_no_audit_that_has_passed_since_its_checkpoint():
    with audited_job(4) as job:
        job.train_to(5)
        job.break_device(1)
        assert job.meet_until(lambda: job.reached["Restored"], 40)
        restored = [each.member for each in job.alive.values() if each.member.state_version]
        assert [(each.step, each.ledger.unaudited) for each in restored] == [(3, {})]


def test_an_audit_needs_no_seek_in_a_stream_that_is_not_read_ahead(monkeypatch):
    monkeypatch.setattr(Loader, "load_state_dict", lambda *_: pytest.fail("a seek"))
    with audited_job(read_ahead_steps=0) as job:
        finish(job)
        assert job.is_finished and job.reached["Audit"] > STEPS / 4


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_a_device_that_turns_grossly_wrong_is_found_at_once_and_costs_no_step(size, overlaps):
    with audited_job(size, audit_interval=0, audit_tolerance=0.05, overlaps=overlaps) as job:
        job.train_to(10)
        job.break_device(0, error=1e6)
        finish(job)
        assert job.convicted == [0] and not (job.result.is_spoiled or job.reached["Restored"])


def test_a_replica_that_is_alone_for_now_does_not_commit_a_gross_spike():
    with audited_job(2) as job:
        job.train_to(8)
        job.kill([1])
        job.spike(0)
        job.train_to(12)
        job.break_device(0, error=1e6)
        job.meet_until(lambda: job.reached["Waiting"], 80)
        assert "far out of line. A second replica must confirm" in job.alive[0].plan.reason
        finish(job)
        assert job.convicted == [0] and not job.result.is_spoiled


def test_without_determinism_a_small_lasting_error_is_found_if_it_is_far_above_the_noise():
    with audited_job(audit_tolerance=0.005) as job:
        job.noise = 1e-4
        job.train_to(9)
        job.break_device(2, error=0.05)
        finish(job)
        assert job.convicted == [2] and not job.result.is_spoiled


@pytest.mark.parametrize("noise", [1e-7, 0.02, 0.5])
@pytest.mark.parametrize("size", [2, 3, 6])
def test_noise_convicts_nobody_and_hides_no_gross_error(size, noise):
    with audited_job(size, audit_tolerance=0.005) as job:
        job.noise = noise
        job.train_to(30)
        assert job.convicted == [] and not job.failure
        job.break_device(1, error=1e4)
        finish(job)
        assert job.convicted == [1] and not job.result.is_spoiled


def test_a_spike_is_caught_before_it_commits_even_with_two_replicas():
    with audited_job(2, audit_interval=1000, checkpoint_interval=0) as job:
        job.train_to(10)
        job.spike(1)
        job.meet_until(lambda: job.convicted, 8)
        job.restart_the_dead()
        job.train_to(14)
        assert job.convicted == [1] and not job.alive[0].history.is_spoiled


def test_a_spike_in_a_replacements_first_pass_is_caught():
    with audited_job(audit_interval=1000, units_per_slot=2) as job:
        job.train_to(10)
        job.kill([1])
        job.train_to(12)
        job.spike(1)
        finish(job)
        assert job.convicted == [1] and not job.result.is_spoiled


def test_two_replicas_that_keep_disagreeing_end_the_job_and_keep_no_spoiled_checkpoint():
    with audited_job(2) as job:
        job.train_to(8)
        job.break_device(1)
        finish(job)
        assert "not known which is wrong. The steps after 8 may be spoiled" in job.failure
        assert job.convicted == [] and max(job.disk) == 6
        assert [each.step for each in job.disputed] == [11]


def test_of_two_replicas_one_that_is_wrong_from_the_start_does_not_pass_for_noise():
    with audited_job(2, audit_tolerance=0.005) as job:
        job.break_device(1, error=0.4)
        finish(job)
        assert "step 1, and it is not known which is wrong" in job.failure


def test_a_replica_that_has_begun_alone_is_audited_when_the_next_one_comes():
    with audited_job(audit_interval=20, checkpoint_interval=100) as job:
        job.kill([1, 2])
        job.train_to(2)
        job.restart_the_dead()
        job.train_to(8)
        job.break_device(0)
        finish(job)
        assert job.convicted == [0] and not job.result.is_spoiled


@pytest.mark.parametrize(("size", "error"), [(3, 0.2), (2, 1e6), (3, 1e6)])
def test_a_faulty_replica_that_has_begun_alone_ends_the_job_and_leaves_no_checkpoint(size, error):
    with audited_job(size, audit_tolerance=0.005) as job:
        job.kill(range(1, size))
        job.break_device(0, error)
        job.train_to(6)
        finish(job)
        assert "The steps after 0 may be spoiled" in job.failure
        assert job.convicted == [] and not job.disk and job.disputed


def test_the_last_step_before_the_data_runs_out_is_audited():
    with audited_job(audit_interval=20, rows=35) as job:
        job.train_to(22)
        job.break_device(1)
        finish(job)
        assert job.convicted == [1] and job.result.step == 35 and not job.result.is_spoiled


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("errors", "is_faulty"),
    [([0, 0.3], False), ([1.5], True), (range(1, 99), True)],
    ids=["once in an audit", "one spike", "in every pass"],
)
def test_one_unsteady_device_does_not_widen_what_audits_let_pass(size, errors, is_faulty):
    with audited_job(size, audit_tolerance=0.005) as job:
        job.train_to(10)
        job.break_device(0)
        errors = iter(errors)

        def error_of(process):
            error = next(errors, 0) if process.replica in job.faulty else 0
            return error if isinstance(error, float) else (1 + error % 5) / 20 * bool(error)

        job.error_of = error_of
        job.meet_until(lambda: job.convicted or job.committed_step == 15, 60)
        assert job.convicted == [0] * is_faulty
        assert job.alive[1].member.ledger.noise == 0


@pytest.mark.parametrize("from_step", [4, 19])
@pytest.mark.parametrize("victims", [[1], [1, 2]])
def test_code_that_changes_the_weights_before_a_pass_is_no_fault(from_step, victims):
    with audited_job(checkpoint_interval=15, heals_in_background=True) as job:
        job.clamp_weights(from_step)
        job.train_to(20)
        job.kill(victims)
        job.train_to(24)
        finish(job)
        assert job.is_finished and not job.result.is_spoiled
        if from_step < 16 or len(victims) == 1:
            assert not job.reached["Restored"]


def test_two_that_disagree_wait_for_a_third_that_is_to_come():
    with audited_job() as job:
        job.train_to(8)
        job.kill([2])
        job.break_device(1)
        job.meet_until(lambda: job.reached["Waiting"], 80)
        assert "Another replica will decide" in job.alive[0].plan.reason
        finish(job)
        assert job.convicted == [1] and not job.result.is_spoiled


def test_a_dispute_leaves_no_spoiled_step_if_one_of_the_two_fails_during_the_wait():
    with audited_job() as job:
        job.train_to(8)
        job.kill([2])
        job.break_device(1)
        job.meet_until(lambda: job.reached["Waiting"], 80)
        job.kill([1])
        job.faulty.clear()
        finish(job)
        assert job.convicted == [] and not job.result.is_spoiled


@pytest.mark.parametrize("has_own_masks", [False, True])
def test_a_model_that_never_gives_the_same_result_gets_nobody_blamed(has_own_masks):
    with audited_job() as job:
        errors, messages = itertools.count(1), job.alive[0].messages
        job.error_of = lambda process: (process.replica if has_own_masks else next(errors)) / 1e3
        finish(job)
        assert job.convicted == [] and job.is_finished
        assert any(
            "audits find only much larger errors" in getattr(m, "text", "") for m in messages
        )


def test_a_replica_is_audited_before_it_is_scaled_away():
    with audited_job(4, audit_interval=100) as job:
        job.train_to(5)
        job.break_device(3)
        job.train_to(10)
        job.resize(3)
        finish(job)
        assert job.convicted == [3] and not job.result.is_spoiled


def test_an_old_rollback_leaves_the_later_checkpoints_alone_after_a_total_loss():
    with audited_job() as job:
        job.train_to(8)
        job.break_device(1)
        job.meet_until(lambda: job.convicted, 40)
        job.restart_the_dead()
        job.train_to(31)
        job.kill([2])
        job.meet()
        job.restart_the_dead()
        job.meet()
        assert job.alive[2].member.rollback
        job.kill([0, 1])
        job.meet_until(lambda: False, 4)
        assert max(job.disk) >= 30


def test_a_replica_that_has_missed_the_end_does_not_save_its_spoiled_state():
    with audited_job(2) as job:
        job.train_to(8)
        job.break_device(1)
        job.meet_until(lambda: len(job.alive[0].member.audit_results) == 2, 30)
        job.meet(deaf=[0])
        job.ask_to_leave([0])
        job.meet_until(lambda: not job.alive, 20)
        assert job.failure and job.reached["failed save"] and max(job.disk) == 6


def test_with_no_checkpoint_the_faulty_replica_goes_and_the_user_is_told_what_stays():
    with audited_job(checkpoint_interval=0) as job:
        job.train_to(8)
        job.break_device(0)
        messages = job.alive[0].messages
        finish(job)
        assert "steps 9 to 11, and THEY ARE KEPT" in messages[-1].text
        assert job.is_finished and not job.reached["Restored"]


def a_member_misses_the_verdict():
    """It still holds the spoiled state, and could heal the others with it."""
    with audited_job() as job:
        job.train_to(8)
        job.break_device(0)
        job.meet_until(lambda: all(each.member.audit_results for each in job.alive.values()), 20)
        job.meet(deaf=[1])
        assert job.convicted == [0] and job.alive[1].history.is_spoiled
        finish(job)
        return job.result


def test_a_rollback_reaches_a_member_that_has_missed_it(monkeypatch):
    assert not a_member_misses_the_verdict().is_spoiled
    monkeypatch.setattr(Rollback, "spoils", lambda rollback, version: False)
    assert a_member_misses_the_verdict().is_spoiled


def test_past_the_limit_of_skipped_batches_the_job_saves_and_stops_also_after_a_total_loss():
    rows = [(0, 1), (2, 3), (1, 7)]
    with audited_job(audit_interval=0, bad_rows=rows, max_skipped_batches=2) as job:
        job.meet_until(lambda: 6 in job.disk, 60)
        job.kill(job.replicas)
        finish(job)
        assert "step 8, slot 1" in job.failure and "max_skipped_batches above 2" in job.failure
        assert max(job.disk) == 7 and job.disk[7].history.skipped == set(rows[:2])


def test_a_replica_that_is_alone_for_now_leaves_nothing_out():
    with audited_job(2, audit_interval=0, bad_rows=[(0, 3)], max_skipped_batches=1) as job:
        job.train_to(2)
        job.kill([1])
        job.meet_until(lambda: job.reached["Waiting"], 80)
        assert "A second replica must confirm" in job.alive[0].plan.reason
        finish(job)
        assert job.result.skipped == {(0, 3)}


def test_a_requested_checkpoint_is_written_even_while_the_job_waits():
    with audited_job(2, audit_interval=0, checkpoint_interval=100, min_replicas=2) as job:
        job.train_to(5)
        job.kill([1])
        job.alive[0].agent.requested_save = 5
        job.meet_until(lambda: False, 6)
        assert list(job.disk) == [1, 5] and job.alive[0].member.step == 5

"""Drives real sessions through schedules of faults, and checks the promises after every round.

`support/simulation/job.py` has the checks. A random schedule depends on its seed alone, so one that
fails can be run again by itself with `run_random_schedule(seed)`.
"""

from typing import get_args

import pytest
from greenlet import getcurrent
from harness import long_or_soak
from simulation.controller import ControlledJob
from simulation.job import ENDLESS, BrokenPromise, SimulatedJob
from simulation.network import STAGES
from simulation.process import install_stand_ins
from simulation.ranks import RanksOutOfStep
from simulation.schedules import explore

from titan_elastic.policy.restarts import RestartPolicy
from titan_elastic.protocol import divergence, history, plans, saving
from titan_elastic.protocol.member import MOST_ROUNDS_IN_THE_GROUP, Member
from titan_elastic.protocol.messages import Ending
from titan_elastic.replica.checksums import Checksums
from titan_elastic.replica.saves import Saves
from titan_elastic.replica.transfers import Transfers
from titan_elastic.replica.work import Work

PLANS = [kind.__name__ for kind in get_args(plans.Plan)]
CASES = [
    *(plan for plan in PLANS if plan not in ("Audit", "Convict")),  # See test_model_with_audits.py.
    *(f"end: {ending}" for ending in Ending),
    *(f"failure in {stage}" for stage in STAGES),
    *(f"exception in {place}" for place in ("compute", "apply", "user code")),
    *("left", "heal in the background", "outvoted", "no majority", "NotFinite", "never finite"),
    *("end of the job", "end of the data", "Restored", "final checkpoint loaded", "state lost"),
    *("save", "fenced save", "failed save", "final save given up"),
    *("round after a false death notice", "shut out"),
    *("borrowed unit", "overlapped sum", "slow replica", "more replicas than slots"),
    *("stream on the move", "wait for a seek"),
    *("round in the group", "commit with no lighthouse"),
    *("overlapped sum of several passes", "garbled sum"),
    *("failure on one rank", "controller gives up"),
    *("snapshot", "snapshot loaded", "shard passed over"),
    *("gap in the data", "smaller step"),
]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    install_stand_ins(monkeypatch)


def test_the_promises_hold_in_random_schedules_that_reach_every_case():
    reached = explore(range(144))
    assert [case for case in CASES if not reached[case]] == []


@pytest.mark.parametrize("count", long_or_soak(500, 1400))
def test_the_promises_hold_in_many_more_schedules(count):
    explore(range(144, count))


@pytest.mark.parametrize("units_per_slot", [1, 3])
def test_nobody_waits_for_a_seek_at_losses_returns_and_resizes(units_per_slot):
    with SimulatedJob(
        3, read_ahead_steps=40, seek_seconds=10, units_per_slot=units_per_slot
    ) as job:

        def train(steps):
            job.train_to(max(each.member.step for each in job.alive.values()) + steps)

        train(3)
        for replica in 1, 2:
            job.kill([replica])
            train(3)
            job.restart_the_dead()
            train(15)
        for size in 1, 3, 2:
            job.resize(size)
            train(25)
        assert job.reached["stream on the move"] and not job.reached["wait for a seek"]


def test_without_faults_no_batch_is_read_twice():
    with SimulatedJob(3, units_per_slot=4) as job:
        job.slow_down([2], 2)
        job.train_to(30)
        assert set(job.steps_read.values()) == {1}
        assert job.alive[0].messages[-1].units == (5, 5, 2)


def two_replicas_commit_one_step_differently():
    """Each completes another attempt at step 2, so their states have the same step."""
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.meet(unlucky=[1])
        job.train_to(2, absent=[0])
        job.train_to(4)


def a_replacement_is_cut_off_from_the_holder():
    with SimulatedJob(2, checkpoint_interval=4) as job:
        job.train_to(7)
        job.kill([1])
        job.restart_the_dead()
        for _ in range(4):
            job.meet(absent=[0])
        job.train_to(8)


def both_sides_of_a_partition_meet_a_new_lighthouse():
    """Replica 1 gets the quorum id that follows its last, although it has missed quorums."""
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.train_to(4, absent=[1])
        job.restart_the_lighthouse()
        job.meet(absent=[1])
        for _ in range(4):
            job.meet(absent=[0])
        job.train_to(6)


def all_replicas_raise():
    with SimulatedJob(2, checkpoint_interval=50) as job:
        job.train_to(1)
        job.raise_in("user code", job.replicas)
        assert job.meet_until(lambda: not job.alive, 4)
        assert list(job.disk) == [2]


def a_stranger_comes():
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.meet_a_stranger(1)
        assert job.reached["Refuse"] == 1


def a_bit_flips():
    with SimulatedJob(3) as job:
        job.train_to(1)
        job.corrupt([1])
        job.train_to(3)
        assert job.reached["outvoted"] == 1


def a_sum_fails_half_way():
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.meet(unlucky=job.replicas, stage="sums")
        job.train_to(2)


def a_donor_dies_in_a_heal():
    """The joiner's own older state is then all that is left."""
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.train_to(3, absent=[1])
        job.meet(unlucky=[0], stage="weights", is_fatal=True)
        job.train_to(4)


def a_group_meets_by_itself_while_a_joiner_waits(announces_joiners):
    """Returns how many steps it commits before it comes to the lighthouse."""
    with SimulatedJob(3) as job:
        job.announces_joiners = announces_joiners
        job.train_to(1)
        job.kill([2])
        job.train_to(3)
        job.restart_the_dead()
        for _ in range(2 * MOST_ROUNDS_IN_THE_GROUP):
            job.meet_in_groups()
        steps = job.committed_step - 3
        job.train_to(job.committed_step + 2)
        return steps


def test_a_group_comes_to_the_lighthouse_for_a_joiner_and_else_after_a_while():
    assert a_group_meets_by_itself_while_a_joiner_waits(announces_joiners=True) == 1
    unannounced = a_group_meets_by_itself_while_a_joiner_waits(announces_joiners=False)
    assert MOST_ROUNDS_IN_THE_GROUP - 2 <= unannounced <= MOST_ROUNDS_IN_THE_GROUP


def test_a_group_stays_at_the_lighthouse_while_an_absent_replica_may_come_unannounced():
    with SimulatedJob(3) as job:
        job.train_to(2)
        assert job.in_groups == {0, 1, 2}
        job.train_to(5, absent=[2])
        assert job.in_groups == {2}


def test_commits_in_the_group_do_not_hide_a_quorum_that_it_has_missed():
    with SimulatedJob(3) as job:
        job.train_to(1)
        job.kill([2])
        job.train_to(3)
        job.meet(absent=[0, 1])
        job.meet_in_groups()
        for _ in range(4):
            job.meet(absent=[1])
        assert job.committed_step == 4 and "no word from replica 1" in job.alive[0].plan.reason


def an_overlapped_sum_leaves_garbage_on_one_replica():
    with SimulatedJob(2, overlaps=True) as job:
        job.train_to(2)
        job.garbled = {1}
        job.train_to(5)


def no_digest_of_the_sum(monkeypatch):
    record = Member.record_early_sum
    monkeypatch.setattr(Member, "record_early_sum", lambda own, count, _: record(own, count, 0))


def same_step(held, wanted):
    return bool(held and wanted) and held.step == wanted.step


def end_at_once(settings, quorum, ending):
    return plans.End(quorum, ending)


def always_same_lighthouse(monkeypatch):
    observe = Member.observe
    monkeypatch.setattr(
        Member, "observe", lambda own, round_, _, replace: observe(own, round_, True, replace)
    )


def without(owner, name, replacement=lambda *_: ()):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, replacement)


MUTATIONS = [
    (two_replicas_commit_one_step_differently, without(history, "is_same_state", same_step), 1),
    (a_replacement_is_cut_off_from_the_holder, without(history, "unaccounted_replicas"), 6),
    (both_sides_of_a_partition_meet_a_new_lighthouse, always_same_lighthouse, 6),
    (all_replicas_raise, without(saving, "save_if_no_holder_stays", end_at_once), 7),
    (a_stranger_comes, without(history, "admitted", tuple), 8),
    (a_bit_flips, without(divergence, "corrupt"), 1),
    (a_sum_fails_half_way, without(Member, "drop_contributions"), 1),
    (a_donor_dies_in_a_heal, without(Transfers, "_back_up"), 5),
    (an_overlapped_sum_leaves_garbage_on_one_replica, no_digest_of_the_sum, 4),
]


@pytest.mark.parametrize(
    ("schedule", "remove_the_check", "promise"),
    MUTATIONS,
    ids=[schedule.__name__ for schedule, *_ in MUTATIONS],
)
def test_a_schedule_passes_with_its_check_and_breaks_a_promise_without(
    monkeypatch, schedule, remove_the_check, promise
):
    schedule()
    remove_the_check(monkeypatch)
    with pytest.raises(BrokenPromise, match=f"promise {promise}"):
        schedule()


def a_job_loses_a_replica_and_then_all(ranks):
    with SimulatedJob(2, steps=8, checkpoint_interval=2, ranks=ranks) as job:
        for step, victims in (3, [1]), (6, job.replicas):
            job.train_to(step)
            job.kill(victims)
            job.restart_the_dead()
        assert job.meet_until(lambda: job.is_finished, 20)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Saves, "save"),
        (Saves, "load"),
        (Transfers, "end_heal"),
        (Checksums, "final"),
        (Work, "compute"),
    ],
)
def test_a_call_that_is_missing_on_one_rank_fails(monkeypatch, owner, name, rank):
    a_job_loses_a_replica_and_then_all(ranks=2)
    real = getattr(owner, name)

    def on_the_other_rank_only(*arguments, **options):
        return None if getcurrent().rank == rank else real(*arguments, **options)

    monkeypatch.setattr(owner, name, on_the_other_rank_only)
    with pytest.raises(RanksOutOfStep):
        a_job_loses_a_replica_and_then_all(ranks=2)


def raise_from_step_3_on(job):
    """Returns how many processes have failed when the controller gives up, or None."""
    for _ in range(100):
        job.restart_the_dead()
        job.raise_in("compute", [r for r, each in job.alive.items() if each.member.step >= 3])
        job.meet()
        if job.has_given_up and not job.alive:
            return job.reached["exception in compute"]
    return None


@pytest.mark.parametrize("size", [1, 3])
def test_the_controller_gives_up_on_a_bug_that_comes_back_and_the_state_is_saved(size):
    with ControlledJob(size, checkpoint_interval=50, ranks=2) as job:
        assert raise_from_step_3_on(job) == max(2, size)
        assert list(job.disk) == [job.committed_step]


def kills_with_progress_in_between():
    with ControlledJob(2) as job:
        for turn in range(20):
            job.train_to(job.committed_step + 2)
            job.kill([turn % 2])
            job.restart_the_dead()
        assert not (job.has_given_up or job.reached["restart put off"])


def test_the_controller_restarts_at_once_and_for_ever_while_the_job_gets_on(monkeypatch):
    kills_with_progress_in_between()
    monkeypatch.setattr(
        RestartPolicy, "committed", lambda policy, *_: policy._failures_in_a_row.clear()
    )
    with pytest.raises(BrokenPromise, match="the controller gives up"):
        kills_with_progress_in_between()


def test_training_goes_on_while_the_controller_backs_off_from_a_replica_that_keeps_dying():
    with ControlledJob(2) as job:
        job.train_to(2)
        rounds_out = []
        for _ in range(5):
            job.kill([1])
            before = job.reached["restart put off"]
            assert job.meet_until(lambda: job.restart_the_dead() or 1 in job.alive, 10)
            rounds_out.append(job.reached["restart put off"] - before)
        assert rounds_out == sorted(rounds_out) and rounds_out[0] == 0 < rounds_out[-1]
        assert job.committed_step > 2
        job.train_to(job.committed_step + 2)


def test_a_group_that_loads_a_second_checkpoint_heals_those_that_hold_the_first():
    with SimulatedJob(2, checkpoint_interval=2) as job:
        job.train_to(5)
        job.kill(job.replicas)
        later = job.disk.pop(4)
        job.restart_the_dead()
        job.meet()
        job.disk[4] = later  # As if a host that was cut off had only now published it.
        job.train_to(5)
        assert job.reached["Restored"] == 2
        assert all(process.history.includes(later.history) for process in job.alive.values())


def test_a_half_healed_replica_does_not_start_the_job_over_from_its_tensors():
    with SimulatedJob(2) as job:
        job.train_to(2)
        job.kill([0])
        job.committed_term = 0  # Under torchrun, nobody tells a replacement that training began.
        job.restart_the_dead()
        job.meet(unlucky=job.replicas, stage="weights")
        job.kill([1])
        job.restart_the_dead()
        job.meet()
        assert job.has_lost_its_state


def test_a_job_with_no_sound_state_waits_for_the_checkpoint_that_is_being_written():
    with SimulatedJob(2, checkpoint_interval=2, saves_in_background=True) as job:
        job.train_to(2)
        job.meet()
        job.alive[0].storage.rounds_left = 5
        job.alive[0].storage.save_disputed = lambda *_: None  # It would wait for the other save.
        job.corrupt([0, 1])
        job.train_to(3)
        assert job.reached["no majority"] and job.reached["Restored"]


@pytest.mark.parametrize("size", [1, 2])
def test_weights_that_change_between_two_steps_need_no_majority_to_be_found(size):
    with SimulatedJob(size, checkpoint_interval=2) as job:
        job.train_to(5)
        job.flip_a_bit(0)
        job.train_to(7)
        assert job.reached["Corrupt"] == 1
        assert job.reached["Restored"] == (size == 1)


@pytest.mark.parametrize("company", ["none", "a peer", "a peer that dies", "a joiner"])
def test_a_bit_that_flips_between_the_vote_and_the_optimizer_step_is_found(company):
    size = 1 if company == "none" else 2
    with SimulatedJob(size, checkpoint_interval=4, heals_in_background=True) as job:
        job.alive[0].session._prefers_background_heal = lambda: True
        job.train_to(4)
        job.kill([1] if company == "a joiner" else [])
        job.train_to(5)
        job.restart_the_dead()
        job.flip_a_bit_after_the_vote(0)
        assert job.meet_until(lambda: job.unnoticed_states, 4)
        job.kill([1] if company == "a peer that dies" else [])
        job.train_to(9)
        [corrupt] = job.unnoticed_states
        assert not any(each.history.includes(corrupt) for each in job.alive.values())
        assert job.reached["Restored"] == (company != "a peer")


def test_a_dispute_saves_each_side_and_binds_a_replica_that_has_missed_it():
    with SimulatedJob(2, checkpoint_interval=2) as job:
        job.train_to(5)
        job.flip_a_bit(0)
        job.flip_a_bit(1)
        sides = {each.model.history for each in job.alive.values()}
        job.meet(deaf=[1])
        job.train_to(7)
        assert set(job.disputed) == sides and job.reached["Restored"] == 1


@pytest.mark.parametrize("size", [2, 3])
def test_a_divergence_that_repeats_ends_the_job_saved(size):
    with SimulatedJob(size, checkpoint_interval=2) as job:
        job.train_to(5)
        job.diverge(1, from_step=7)
        failing = list(job.alive.values())
        assert job.meet_until(lambda: not job.alive, 60)
        assert "come apart 3 times" in failing[0].plan.reason
        assert "in weights" in failing[0].plan.reason
        assert max(job.disk) == (6 if size == 2 else 9)


@pytest.mark.parametrize("size", [3, 4, 5, 8])
def test_a_replica_that_is_cut_off_from_its_peers_is_the_only_one_to_exit(size):
    for replica in range(size):
        with SimulatedJob(size) as job:
            job.train_to(2)
            everybody = dict(job.alive)
            job.broken_links = [{replica, peer} for peer in job.replicas - {replica}]
            assert job.meet_until(lambda: len(job.alive) < size, 5)
            job.train_to(4)
            assert job.alive == {r: each for r, each in everybody.items() if r != replica}
            assert job.reached["LinkBroken"] == 1


@pytest.mark.parametrize("link", [{0, 1}, {0, 3}, {1, 3}, {0, 1, 2}])
def test_training_goes_on_if_only_some_links_are_broken(link):
    with SimulatedJob(4) as job:
        job.train_to(2)
        job.broken_links = [link]
        assert job.meet_until(lambda: len(job.alive) < 4 and job.committed_step > 4, 60)
        assert len(job.alive) >= 2


def test_of_two_replicas_the_one_that_reaches_no_new_host_either_saves_and_exits():
    with SimulatedJob(2, checkpoint_interval=100) as job:
        job.host_of = lambda process: process.incarnation_id
        job.train_to(2)
        job.broken_links, first = [{0, 1}], job.alive[0]
        assert job.meet_until(lambda: 1 not in job.alive, 4)
        job.train_to(4)
        job.restart_the_dead()
        assert job.meet_until(lambda: first.dead, 6)
        job.broken_links = []
        assert list(job.disk) == [first.member.step] and 1 in job.alive


def test_a_safety_checkpoint_is_due_by_time_even_if_the_replicas_fail_in_turn():
    with SimulatedJob(2, max_unsaved_seconds=20) as job:
        for turn in range(12):
            job.train_to(job.committed_step + 3)
            job.kill([turn % 2])
            job.restart_the_dead()
        assert len(job.disk) == 2


def test_a_checkpoint_counts_that_was_published_after_a_joiner_had_reported():
    with SimulatedJob(2, checkpoint_interval=2) as job:
        job.train_to(1)
        job.kill([1])
        job.train_to(2)
        job.restart_the_dead()
        assert job.meet_until(lambda: job.disk, 2, absent=[1])
        job.kill([0])
        job.train_to(3)
        assert job.reached["Restored"]


def test_two_leavers_that_disagree_do_not_cost_the_others_their_state():
    with SimulatedJob(4) as job:
        job.train_to(1)
        job.ask_to_leave([2, 3])
        job.report_again([2])
        job.flip_a_bit(3)
        job.train_to(3)
        assert (job.reached["outvoted"], job.reached["no majority"]) == (1, 0)


def test_a_job_that_finishes_early_compares_checksums_before_its_last_save():
    with SimulatedJob(3, checkpoint_interval=50) as job:
        job.train_to(1)
        for process in job.alive.values():
            process.session.finish_early()
        job.rows = 1  # The checks accept an early finish only at the end of the data.
        job.flip_a_bit(0)
        job.report_again([1, 2])
        assert job.meet_until(lambda: job.is_finished, 6)
        assert (job.reached["outvoted"], list(job.disk)) == (1, [1])


def test_a_job_that_fails_compares_checksums_before_its_last_save():
    with SimulatedJob(4, checkpoint_interval=50) as job:
        job.train_to(1)
        job.flip_a_bit(0)
        # Slot 0 has failed on two others, so only those have a reason to report a checksum.
        for replica in 1, 2:
            job.alive[replica].member.record_non_finite([0])
        job.alive[0].member.drop_contributions()
        job.report_again(job.replicas)
        assert job.meet_until(lambda: job.disk or job.reached["outvoted"], 4)
        assert (job.reached["outvoted"], job.disk) == (1, {})


def test_a_joiner_is_healed_at_the_end_if_no_holder_can_save():
    with SimulatedJob(2, steps=3, checkpoint_interval=50) as job:
        job.broken_disks = {0}
        job.train_to(1)
        job.kill([1])
        assert job.meet_until(lambda: job.reached["failed save"], 8)
        job.restart_the_dead()
        assert job.meet_until(lambda: job.is_finished, 10)
        assert job.reached["heal in order to save"] and list(job.disk) == [3]


def test_a_background_save_that_ends_late_does_not_hide_a_failed_final_save():
    with SimulatedJob(2, steps=3, checkpoint_interval=2, saves_in_background=True) as job:
        job.has_broken_export = True
        job.train_to(2)
        job.meet()
        job.alive[0].storage.rounds_left = ENDLESS
        processes = list(job.alive.values())
        assert job.meet_until(lambda: not job.alive, 10)
        assert list(job.disk) == [2]
        assert [each.plan.save_error for each in processes] == ["the export failed"] * 2

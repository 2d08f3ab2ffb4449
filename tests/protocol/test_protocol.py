"""Single decisions of the protocol."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from titan_elastic.policy.hangs import PATIENT_PHASES, SILENCE, HangDetector, Heartbeat, Past, Phase
from titan_elastic.policy.host_health import Stragglers, Strikes
from titan_elastic.policy.restarts import RestartPolicy, WarmUps
from titan_elastic.protocol import history
from titan_elastic.protocol.assignment import CATCH_UP_BLOCK, assign_slots, wanted_slots
from titan_elastic.protocol.decide import decide
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import (
    Action,
    Contribution,
    DeathNotice,
    Report,
    Round,
    SharedSettings,
    StateVersion,
)

RULES = SharedSettings(group_size=3, steps=100)
MARK = StateVersion(term=1, step=10, lineage="a", positions=(10, 10, 10))


def holder(replica, **changes):
    fields = {"term": 1, "cohort": ("0", "1", "2"), "committed_term": 1, "mark": MARK}
    done = {"shares": (Contribution((replica,)),)}
    return Report(replica, str(replica), round=1, **(fields | done | changes))


def plan_for(*reports, rules=RULES, vacant=()):
    return decide(rules, Round(1, reports, tuple(DeathNotice(replica, 1) for replica in vacant)))


def test_survivors_keep_their_gradients_and_compute_only_the_lost_slot():
    plan = plan_for(holder(0), holder(2), vacant=[1])
    assert (plan.action, plan.slots, list(plan.shares)) == (Action.COMPUTE, {0: (1,)}, [0, 2])


def test_shrink_commits_what_the_survivors_have():
    plan = plan_for(holder(0), holder(2), vacant=[1], rules=replace(RULES, shrink=True))
    assert (plan.action, plan.outcome.positions) == (Action.COMMIT, (11, 10, 11))


def test_fresh_replicas_wait_for_one_that_may_hold_the_state():
    plan = plan_for(Report(0, "x", 1), Report(1, "y", 1))
    assert plan.action is Action.WAIT and "replica 2" in plan.reason


def test_a_leaver_takes_part_in_its_last_step_and_gets_no_slot_of_the_next():
    plan = plan_for(holder(0), holder(1, leaving=True), holder(2))
    assert (plan.action, plan.slots) == (Action.COMMIT, {0: (0, 1), 2: (2,)})


def test_a_checkpoint_whose_writer_is_gone_is_written_by_another():
    rules = replace(RULES, checkpoint_interval=4)
    assert plan_for(holder(0, saving=8), holder(1), holder(2), rules=rules).action is Action.COMMIT
    plan = plan_for(holder(1), holder(2), vacant=[0], rules=rules)
    assert (plan.action, plan.actor) == (Action.SAVE, 1)


@pytest.mark.parametrize(
    ("sums", "corrupt"),
    [((1, 1, 1), ()), ((1, 2, 1), (1,)), ((1, 2, 3), (0, 1, 2)), ((1, None, 1), ())],
)
def test_checksums_need_a_strict_majority(sums, corrupt):
    assert plan_for(*(holder(r, checksum=s) for r, s in enumerate(sums))).corrupt == corrupt


SAVING = replace(RULES, steps=MARK.step, checkpoint_interval=100)
GAVE_UP = {"failed_saves": 1, "save_error": "out of memory", "closed": Action.FINISH}


def test_an_ending_gives_up_on_its_save_only_when_the_other_holders_have_tried():
    plan = plan_for(holder(0, **GAVE_UP), holder(1), vacant=[2], rules=SAVING)
    assert (plan.action, plan.actor) == (Action.SAVE, 1)
    plan = plan_for(holder(0, **GAVE_UP), holder(1, failed_saves=1), vacant=[2], rules=SAVING)
    assert (plan.action, plan.save_error) == (Action.FINISH, "out of memory")


def test_a_last_holder_that_cannot_save_hands_its_state_to_a_joiner():
    plan = plan_for(holder(0, failed_saves=1), Report(1, "new", 1), vacant=[2], rules=SAVING)
    assert (plan.action, plan.donors) == (Action.HEAL, {1: (0,)})


def test_at_a_launch_one_odd_replica_cannot_have_the_majority_refused():
    odd, *usual = (Member(RULES, r, str(r), settings="odd" * (r == 0)) for r in range(3))

    def actions(*members):
        round_ = Round(1, tuple(member.report() for member in members))
        return [member.observe(round_, same_lighthouse=True).action for member in members]

    assert actions(odd, usual[0]) == [Action.WAIT, Action.WAIT]
    assert actions(odd, *usual) == [Action.REFUSE, Action.WAIT, Action.WAIT]


def test_donors_serve_one_joiner_each_and_share_the_work():
    assert history.pick_donors([0], [1, 2]) == {1: (0,)}
    assert history.pick_donors([0, 1, 2], [3, 4]) == {3: (0, 2), 4: (1,)}


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.integers(0, 7), min_size=1))
def test_under_shrink_no_stream_falls_far_behind(alive):
    rules, workers, positions = SharedSettings(8, 1000, shrink=True), sorted(alive), [0] * 8
    for _ in range(100):
        assigned = assign_slots(wanted_slots(rules, workers, positions), workers)
        assert [len(assigned[worker]) for worker in workers] == [1] * len(workers)
        for (slot,) in assigned.values():
            positions[slot] += 1
        assert max(positions) - min(positions) <= 2 * CATCH_UP_BLOCK


def test_restarts_back_off_until_the_replica_commits():
    policy = RestartPolicy(group_size=2)
    delays = [policy.failed(0, "SIGKILL", is_exception=False) for _ in range(9)]
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    policy.committed(0, step=1)
    assert policy.failed(0, "SIGKILL", is_exception=False) == 0


def test_an_exception_on_every_replica_is_final_unless_the_job_got_further():
    policy = RestartPolicy(group_size=2)
    assert policy.failed(0, "OOM", is_exception=True) is not None
    policy.committed(1, step=50)
    assert policy.failed(1, "OOM", is_exception=True) is not None
    policy.committed(0, step=45)  # Redone after a checkpoint.
    assert policy.failed(0, "OOM", is_exception=True) is None


def first_hang(pulses, seconds, timeout=0, past=None, patience=1, at_stake=None):
    """A pulse of None is a rank that has fallen silent in a step."""
    detector = HangDetector(timeout, Past(past or {}), lambda place: patience)
    for now in range(seconds):
        silent = Heartbeat(Phase.COMPUTE, silence=now)
        detector.tick(1, {rank: pulse or silent for rank, pulse in enumerate(pulses)})
        if hang := detector.verdict(at_stake):
            return hang, now - 1
    return None, None


def watch(*args, **options):
    hang, _ = first_hang(*args, **options)
    return hang and hang.rank


def limit(pulse, **options):
    return first_hang([pulse], 10_000, **options)[1]


def test_the_hang_timeout_follows_the_step_time_unless_it_is_set():
    slow = Heartbeat(Phase.COMPUTE, usual=60)
    assert watch([slow], 290) is None
    assert watch([slow], 310) == 0
    assert watch([slow], 10, timeout=5) == 0
    assert [watch([Heartbeat(Phase.APPLY, cold=True)], seconds) for seconds in (50, 70)] == [
        None,
        0,
    ]


def test_ranks_that_wait_are_not_blamed():
    waiting, computing = Heartbeat(Phase.WAITING), Heartbeat(Phase.COMPUTE)
    assert watch([waiting, waiting], 10_000) is None
    assert watch([waiting, Heartbeat(Phase.LOAD)], 20) == 1
    assert watch([computing, None], 20) == 1
    assert watch([computing, Heartbeat(Phase.COMPILE, working=True)], 3000) is None
    assert watch([computing, Heartbeat(Phase.SEEK)], 1000) == 1


@pytest.mark.parametrize("phase", sorted(PATIENT_PHASES))
def test_a_phase_with_no_past_hangs_soon_only_if_it_shows_no_life(phase):
    assert limit(Heartbeat(phase)) == 300
    assert limit(Heartbeat(phase), timeout=2) == 12
    assert limit(Heartbeat(phase, working=True), timeout=2) == 3600
    assert first_hang([Heartbeat(phase)], 20, timeout=2)[0].place == phase


@pytest.mark.parametrize(
    ("phase", "past", "idle", "working"),
    [
        (Phase.CHECKPOINT, {Phase.CHECKPOINT: 5}, 60, 600),
        (Phase.CHECKPOINT, {Phase.CHECKPOINT: 200}, 400, 2000),
        (Phase.WARM_UP, {Phase.START: 100}, 200, 1000),
        (Phase.VALIDATE, {Phase.VALIDATE: 900}, 1800, 9000),
        # A cold cache, and a deeper seek, are honest work.
        (Phase.COMPILE, {Phase.START: 20}, 60, 3600),
        (Phase.SEEK, {Phase.SEEK: 0.1}, 60, 3600),
    ],
)
def test_a_phase_is_judged_by_how_long_it_took_before(phase, past, idle, working):
    assert limit(Heartbeat(phase), past=past) == idle
    assert limit(Heartbeat(phase, working=True), past=past) == working


def test_a_rank_that_works_while_it_holds_the_gil_is_not_frozen():
    assert limit(Heartbeat(Phase.START, silence=1000, working=True)) == 3600
    assert first_hang([Heartbeat(Phase.START, silence=1000)], 100)[0].place == SILENCE


def test_the_last_holder_gets_as_long_as_its_unsaved_work_took():
    loading, past = Heartbeat(Phase.LOAD), {Phase.CHECKPOINT: 5}
    assert [limit(loading, at_stake=at) for at in (None, 1, 900, 10**6)] == [10, 100, 900, 3600]
    assert limit(Heartbeat(Phase.CHECKPOINT, working=True), past=past, at_stake=1) == 3600


def test_a_save_behind_training_hangs_unless_its_writer_is_the_last_holder():
    training, past = Heartbeat(Phase.WAITING, saving=10), {Phase.CHECKPOINT: 90}
    hang, after = first_hang([training], 10_000, past=past)
    assert (hang.place, after) == (Phase.CHECKPOINT, 900)
    assert limit(training, past=past, at_stake=1) is None


def test_each_kill_doubles_the_limit_of_its_place_until_the_replica_gets_past_it():
    policy = RestartPolicy(group_size=2)
    for step in 1, 2:
        assert policy.hung(1, Phase.COMPILE) is not None
        policy.committed(0, step)
    assert (policy.patience(Phase.COMPILE), policy.patience(Phase.LOAD)) == (4, 1)
    assert limit(Heartbeat(Phase.COMPILE), patience=4) == 1200
    policy.committed(1, step=3)
    assert policy.patience(Phase.COMPILE) == 1


@pytest.mark.parametrize(
    ("place", "replicas", "progress", "gives_up"),
    [
        (Phase.WARM_UP, [0, 1, 0], False, True),
        (Phase.WARM_UP, [1, 1, 1], False, False),
        (SILENCE, [0, 1, 0], False, False),
        (Phase.LOAD, [0, 1, 0], True, False),
        (Phase.CHECKPOINT, [0, 1, 0], True, True),
    ],
)
def test_a_hang_is_final_if_replicas_keep_sticking_in_one_place(
    place, replicas, progress, gives_up
):
    policy, delays = RestartPolicy(group_size=2), []
    for step, replica in enumerate(replicas, 1):
        delays.append(policy.hung(replica, place))
        policy.committed(replica, step * progress)
    assert [delay is None for delay in delays] == [False, False, gives_up]


def test_a_published_checkpoint_clears_the_hangs_in_saving():
    policy = RestartPolicy(group_size=1)
    for _ in range(5):
        assert policy.hung(0, Phase.CHECKPOINT) is not None
        policy.saved()


def test_when_transfers_keep_failing_the_joiner_gives_up_before_the_holder():
    plan = plan_for(Report(0, "new", 1), holder(1), vacant=[2])

    def tries(replica):
        member = Member(RULES, replica, "token")
        return next(n for n in range(1, 100) if not member.transfer_failed(plan))

    assert 1 < tries(0) < tries(1)


def test_a_host_is_blamed_for_repeated_faults_only_while_the_job_goes_on():
    def last_verdict(*faults):
        strikes = Strikes()
        return [strikes.add("host", now, step) for now, step in faults][-1]

    assert "3 faults" in last_verdict((0, 1), (60, 2), (120, 3))
    assert last_verdict((0, 1), (60, 1), (120, 1)) is None
    assert last_verdict((0, 1), (60, 2), (9000, 3)) is None


def test_a_replica_is_slow_only_if_it_is_so_persistently():
    def verdicts(slot_seconds):
        stragglers, found = Stragglers(), set()
        for step in range(100):
            found |= {stragglers.add(0, 1.0), stragglers.add(1, slot_seconds(step))}
        return found - {None}

    assert verdicts(lambda step: 2.0) == {2.0}
    assert verdicts(lambda step: 9.0 if step % 3 == 0 else 1.2) == set()


@pytest.mark.parametrize(
    ("shrink", "cold", "skipped"), [(False, 1.5, True), (False, 3, False), (True, 1.5, False)]
)
def test_a_warm_up_is_skipped_only_where_it_costs_more_than_it_saves(shrink, cold, skipped):
    warm_ups = WarmUps(group_size=16, shrink=shrink)
    warm_ups.cold_slot(cold)
    assert not warm_ups.needless_at
    warm_ups.slot(1.0)
    assert warm_ups.needless_at == cold * skipped

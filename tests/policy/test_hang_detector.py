"""How long a replica may stay in one phase before it counts as hung."""

import pytest

from titan_elastic.policy.hangs import (
    OPEN_ENDED_PHASES,
    SILENCE,
    HangDetector,
    Heartbeat,
    Phase,
    PhaseDurations,
)
from titan_elastic.policy.restarts import RestartPolicy


def first_hang(heartbeats, seconds, timeout=0, past=None, limit_factor=1, at_stake=None):
    """A heartbeat of None is a rank that has fallen silent in a step."""
    detector = HangDetector(timeout, PhaseDurations(past or {}), lambda phase: limit_factor)
    for now in range(seconds):
        silent = Heartbeat(Phase.COMPUTE, silent_seconds=now)
        detector.tick(1, {rank: heartbeat or silent for rank, heartbeat in enumerate(heartbeats)})
        if hang := detector.verdict(at_stake):
            return hang, now - 1
    return None, None


def watch(*args, **options):
    hang, _ = first_hang(*args, **options)
    return hang and hang.rank


def limit(heartbeat, **options):
    return first_hang([heartbeat], 10_000, **options)[1]


def test_the_hang_timeout_follows_the_step_time_unless_it_is_set():
    slow = Heartbeat(Phase.COMPUTE, longest_recent_seconds=60)
    assert watch([slow], 290) is None
    assert watch([slow], 310) == 0
    assert watch([slow], 10, timeout=5) == 0
    assert [watch([Heartbeat(Phase.APPLY, is_cold=True)], seconds) for seconds in (50, 70)] == [
        None,
        0,
    ]


def test_ranks_that_wait_are_not_blamed():
    waiting, computing = Heartbeat(Phase.WAITING), Heartbeat(Phase.COMPUTE)
    assert watch([waiting, waiting], 10_000) is None
    assert watch([waiting, Heartbeat(Phase.LOAD)], 20) == 1
    assert watch([computing, None], 20) == 1
    assert watch([computing, Heartbeat(Phase.COMPILE, is_working=True)], 3000) is None
    assert watch([computing, Heartbeat(Phase.SEEK)], 1000) == 1


@pytest.mark.parametrize("phase", sorted(OPEN_ENDED_PHASES))
def test_a_phase_with_no_past_hangs_soon_only_if_it_shows_no_life(phase):
    assert limit(Heartbeat(phase)) == 300
    assert limit(Heartbeat(phase), timeout=2) == 12
    assert limit(Heartbeat(phase, is_working=True), timeout=2) == 3600
    assert first_hang([Heartbeat(phase)], 20, timeout=2)[0].stuck_in == phase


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
    assert limit(Heartbeat(phase, is_working=True), past=past) == working


def test_a_rank_that_works_while_it_holds_the_gil_is_not_frozen():
    assert limit(Heartbeat(Phase.START, silent_seconds=1000, is_working=True)) == 3600
    assert first_hang([Heartbeat(Phase.START, silent_seconds=1000)], 100)[0].stuck_in == SILENCE


def test_the_last_holder_gets_as_long_as_its_unsaved_work_took():
    loading, past = Heartbeat(Phase.LOAD), {Phase.CHECKPOINT: 5}
    assert [limit(loading, at_stake=at) for at in (None, 1, 900, 10**6)] == [10, 100, 900, 3600]
    assert limit(Heartbeat(Phase.CHECKPOINT, is_working=True), past=past, at_stake=1) == 3600


def test_a_save_behind_training_hangs_unless_its_writer_is_the_last_holder():
    training, past = Heartbeat(Phase.WAITING, saving_step=10), {Phase.CHECKPOINT: 90}
    hang, after = first_hang([training], 10_000, past=past)
    assert (hang.stuck_in, after) == (Phase.CHECKPOINT, 900)
    assert limit(training, past=past, at_stake=1) is None


def test_each_kill_doubles_the_limit_of_its_phase_until_the_replica_gets_past_it():
    policy = RestartPolicy(replicas=2)
    for step in 1, 2:
        assert policy.hung(1, Phase.COMPILE) is not None
        policy.committed(0, step)
    assert (policy.limit_factor(Phase.COMPILE), policy.limit_factor(Phase.LOAD)) == (4, 1)
    assert limit(Heartbeat(Phase.COMPILE), limit_factor=4) == 1200
    policy.committed(1, step=3)
    assert policy.limit_factor(Phase.COMPILE) == 1

"""When a failed replica is started again, and when the job gives up."""

import pytest

from titan_elastic.policy.hangs import SILENCE, Phase
from titan_elastic.policy.restarts import RestartPolicy, WarmUpPolicy


def test_restarts_back_off_until_the_replica_commits():
    policy = RestartPolicy(replicas=2)
    delays = [policy.failed(0, "SIGKILL", is_exception=False) for _ in range(9)]
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    policy.committed(0, step=1)
    assert policy.failed(0, "SIGKILL", is_exception=False) == 0


def test_an_exception_on_every_replica_is_final_unless_the_job_got_further():
    policy = RestartPolicy(replicas=2)
    assert policy.failed(0, "OOM", is_exception=True) is not None
    policy.committed(1, step=50)
    assert policy.failed(1, "OOM", is_exception=True) is not None
    policy.committed(0, step=45)  # Redone after a checkpoint.
    assert policy.failed(0, "OOM", is_exception=True) is None


@pytest.mark.parametrize(
    ("phase", "replicas", "progress", "gives_up"),
    [
        (Phase.WARM_UP, [0, 1, 0], False, True),
        (Phase.WARM_UP, [1, 1, 1], False, False),
        (SILENCE, [0, 1, 0], False, False),
        (Phase.LOAD, [0, 1, 0], True, False),
        (Phase.CHECKPOINT, [0, 1, 0], True, True),
    ],
)
def test_a_hang_is_final_if_replicas_keep_sticking_in_one_phase(
    phase, replicas, progress, gives_up
):
    policy, delays = RestartPolicy(replicas=2), []
    for step, replica in enumerate(replicas, 1):
        delays.append(policy.hung(replica, phase))
        policy.committed(replica, step * progress)
    assert [delay is None for delay in delays] == [False, False, gives_up]


def test_a_published_checkpoint_clears_the_hangs_in_saving():
    policy = RestartPolicy(replicas=1)
    for _ in range(5):
        assert policy.hung(0, Phase.CHECKPOINT) is not None
        policy.saved()


@pytest.mark.parametrize(
    ("units", "shrink", "cold", "skipped"),
    [
        (16, False, 1.5, True),
        (16, False, 3, False),
        (16, True, 1.5, False),
        (64, False, 1.5, False),  # Without one replica a step takes only a quarter longer.
        (64, False, 1.2, True),
    ],
)
def test_a_warm_up_is_skipped_only_where_it_costs_more_than_it_saves(units, shrink, cold, skipped):
    warm_ups = WarmUpPolicy(replicas=16, units=units, shrink=shrink)
    warm_ups.add_cold_slot(cold)
    assert not warm_ups.assumed_cold_seconds
    warm_ups.add_slot(1.0)
    assert warm_ups.assumed_cold_seconds == cold * skipped

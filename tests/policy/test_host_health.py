"""When a host is blamed for faults or for being slow."""

from titan_elastic.policy.host_health import HostFailures, Slowness, Stragglers


def test_a_host_is_blamed_for_repeated_faults_only_while_the_job_goes_on():
    def last_verdict(*faults):
        failures = HostFailures()
        return [failures.add("host", now, step) for now, step in faults][-1]

    assert "3 faults" in last_verdict((0, 1), (60, 2), (120, 3))
    assert last_verdict((0, 1), (60, 1), (120, 1)) is None
    assert last_verdict((0, 1), (60, 2), (9000, 3)) is None


def test_a_replica_is_slow_only_if_it_is_so_persistently():
    def verdicts(slot_seconds, usual=1.0):
        stragglers, found = Stragglers(), set()
        for step in range(100):
            found |= {stragglers.add(0, usual), stragglers.add(1, slot_seconds(step))}
        return found - {None}

    assert verdicts(lambda step: 2.0) == {Slowness(2.0, is_worth_moving=True)}
    assert verdicts(lambda step: 1.25) == {Slowness(1.25, is_worth_moving=False)}
    assert verdicts(lambda step: 0.04, usual=0.01) == set()
    assert verdicts(lambda step: 9.0 if step % 3 == 0 else 1.1) == set()

"""Where replicas are put, and when a host is given up."""

from pathlib import Path

from fake_hosts import CLUSTER, FakeConnector, FakeEpoch, FakeHost, FakeRecorder, job_state
from msgspec.structs import replace

from titan_elastic.controller.cluster import OneMachine, Workers
from titan_elastic.ipc.journal import DeviceRange, HostState, Retirement


def workers(names, state=None):
    connector, recorder = FakeConnector(), FakeRecorder()
    cluster = Workers(state or job_state(Path()), recorder, connector, FakeEpoch(Path()))
    hosts = list(map(FakeHost, names))
    for host in hosts:
        cluster.add(host)
    return cluster, hosts, connector, recorder


def needing(min_hosts, **changes):
    return job_state(Path(), cluster=replace(CLUSTER, min_hosts=min_hosts), **changes)


def fail_three_times(cluster, state, host):
    for state.step in 1, 2, 3:
        cluster.count_failure(host)


def test_one_machine_gives_each_replica_its_own_devices_and_is_never_given_up():
    state, recorder, host = needing(0, replicas=1, ranks=4), FakeRecorder(), FakeHost()
    cluster = OneMachine(state, recorder, host)
    for replicas in 2, 1:
        cluster.resize(replicas)
    fail_three_times(cluster, state, host)

    assert cluster.take(2) == [DeviceRange(host.id, 0), DeviceRange(host.id, 4)]
    assert cluster.take(1) is None
    assert (cluster.hosts, recorder.events) == ([host], [])


def test_a_replica_gets_all_its_hosts_or_none_and_restarts_on_its_own():
    cluster, (a, b, c), _, _ = workers("abc")
    assert cluster.take(4) is None
    taken = cluster.take(2)
    for devices in reversed(taken):
        cluster.give_back(devices)
    assert [devices.host_id for devices in cluster.take(3)] == [a.id, b.id, c.id]


def test_a_retiring_host_is_released_as_soon_as_it_is_free():
    cluster, (busy, idle, _), connector, recorder = workers("abc")
    [devices] = cluster.take(1)
    cluster.retire(busy, Retirement("drained", avoid=True))
    assert (connector.released, cluster.usable_hosts) == ([], 2)

    cluster.retire(idle, Retirement("preempted", avoid=False))
    cluster.give_back(devices)
    assert connector.released == [("b", False), ("a", True)]
    assert [event.reason for event in recorder.events] == ["preempted", "drained"]
    assert [host.name for host in cluster.hosts] == ["c"]


def test_a_lost_host_is_reported_once_and_not_handed_out_again():
    cluster, (lost, other), connector, recorder = workers("ab")
    [devices] = cluster.take(1)
    for _ in range(2):
        cluster.lose(lost, "silence")
    cluster.give_back(devices)

    assert (connector.released, len(recorder.events)) == ([("a", False)], 1)
    assert (cluster.take(1), cluster.take(1)) == ([DeviceRange(other.id)], None)


def test_a_host_that_keeps_failing_is_quarantined_only_if_enough_others_are_left():
    state = needing(2)
    cluster, hosts, connector, _ = workers("abc", state)
    for host in hosts:
        fail_three_times(cluster, state, host)
    assert (state.quarantined, connector.released) == ({"a"}, [("a", True)])


def test_a_worker_that_joins_again_is_not_freed_by_the_restart_of_its_old_replica():
    cluster, *_ = workers("")
    old, new = (FakeHost(state=HostState("a", "127.0.0.1", "instance")) for _ in range(2))
    cluster.add(old)
    [devices] = cluster.take(1)
    cluster.lose(old, "silence")
    cluster.add(new)
    cluster.give_back(devices)
    assert (cluster.take(1), cluster.take(1)) == ([DeviceRange(new.id)], None)

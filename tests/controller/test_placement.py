"""Where replicas are put, and when a host is given up."""

from fake_hosts import FakeConnector, FakeHost, FakeRecorder

from titan_elastic.controller.placement import DeviceRange, Placement


def cluster(names, min_hosts=1):
    connector, recorder = FakeConnector(), FakeRecorder()
    placement, hosts = Placement(connector, recorder, min_hosts), list(map(FakeHost, names))
    for host in hosts:
        placement.add(host)
    return placement, hosts, connector, recorder


def fail_three_times(placement, recorder, host):
    for recorder.step in 1, 2, 3:
        placement.count_failure(host)


def test_one_machine_gives_each_replica_its_own_devices_and_is_never_given_up():
    recorder, host = FakeRecorder(), FakeHost()
    placement = Placement(None, recorder, min_hosts=0)
    for replicas in 1, 2, 1:
        placement.divide(host, replicas, ranks=4)
    fail_three_times(placement, recorder, host)

    assert placement.take(2) == [DeviceRange(host, 0), DeviceRange(host, 4)]
    assert placement.take(1) is None
    assert (placement.hosts, recorder.events) == ([host], [])


def test_a_replica_gets_all_its_hosts_or_none_and_restarts_on_its_own():
    placement, (a, b, c), _, _ = cluster("abc")
    assert placement.take(4) is None
    taken = placement.take(2)
    for devices in reversed(taken):
        placement.give_back(devices)
    assert [devices.host for devices in placement.take(3)] == [a, b, c]


def test_a_retiring_host_is_released_as_soon_as_it_is_free():
    placement, (busy, idle, _), connector, recorder = cluster("abc")
    [devices] = placement.take(1)
    placement.retire(busy, "drained", avoid=True)
    assert (connector.released, placement.usable_hosts) == ([], 2)

    placement.retire(idle, "preempted", avoid=False)
    placement.give_back(devices)
    assert connector.released == [("b", False), ("a", True)]
    assert [event.reason for event in recorder.events] == ["preempted", "drained"]
    assert [host.name for host in placement.hosts] == ["c"]


def test_a_lost_host_is_reported_once_and_not_handed_out_again():
    placement, (lost, other), connector, recorder = cluster("ab")
    [devices] = placement.take(1)
    for _ in range(2):
        placement.lose(lost, "silence")
    placement.give_back(devices)

    assert (connector.released, len(recorder.events)) == ([("a", False)], 1)
    assert (placement.take(1), placement.take(1)) == ([DeviceRange(other)], None)


def test_a_host_that_keeps_failing_is_quarantined_only_if_enough_others_are_left():
    placement, hosts, connector, recorder = cluster("abc", min_hosts=2)
    for host in hosts:
        fail_three_times(placement, recorder, host)
    assert (connector.quarantined, connector.released) == ({"a"}, [("a", True)])

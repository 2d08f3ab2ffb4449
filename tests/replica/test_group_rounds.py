"""Rounds in the group, over a real store."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from plain_job import TIMEOUT

from titan_elastic.protocol.messages import Report, Round
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica import group_rounds
from titan_elastic.replica.comm.cross_replica import open_store
from titan_elastic.replica.group_rounds import GroupRounds

SIZE = 3


class Group:
    def __init__(self, threads):
        self.store, self.lost, self._threads = open_store("127.0.0.1"), set(), threads
        self.members = [GroupRounds("secret", self.lost) for _ in range(SIZE)]
        self.number = 1

    def reports(self, number):
        address = f"127.0.0.1:{self.store.port}"
        return tuple(
            Report(replica, f"p{replica}", number, address, save_error="/\udcff\n")
            for replica in range(SIZE)
        )

    @property
    def last(self):
        return Quorum(self.reports(self.number), term=1, group_name="group")

    @property
    def next_round(self):
        return Round(None, self.reports(self.number + 1))

    def key(self, part):
        return f"round/{group_rounds._name_after(self.last)}/{part}"

    def come(self, replica, is_overdue=lambda: False):
        report = self.next_round.reports[replica]
        return self._threads.submit(self.members[replica].meet, self.last, report, is_overdue)

    def meet(self):
        return results([self.come(replica) for replica in reversed(range(SIZE))])

    def wait_for_reports(self, count):
        while self.store.add(self.key("count"), 0) < count:
            time.sleep(0.01)


def results(answers):
    return [answer.result(TIMEOUT) for answer in answers]


@pytest.fixture
def group():
    with ThreadPoolExecutor(SIZE) as threads:
        yield Group(threads)


def test_all_get_the_same_round_and_the_store_does_not_grow(group):
    keys = []
    for group.number in range(1, 20):
        if group.number % 4:
            assert group.meet() == [group.next_round] * SIZE
            keys.append(group.store.num_keys())
        else:
            group.members[1].call_off(group.last)
            assert results([group.come(0), group.come(2)]) == [None, None]
    assert max(keys) == keys[0]


def test_a_member_that_comes_after_another_has_given_up_learns_that(group):
    waiting = group.come(0)
    assert results([group.come(1, is_overdue=lambda: True), waiting]) == [None, None]
    assert group.come(2).result(TIMEOUT) is None


def test_a_member_that_gives_up_too_late_gets_the_round(group, monkeypatch):
    monkeypatch.setattr(group_rounds, "_CALL_OFF_TIMEOUT", TIMEOUT)
    is_over = threading.Event()
    waiting = [group.come(0, is_overdue=lambda: is_over.wait(TIMEOUT)), group.come(1)]
    group.members[0].wake()
    group.wait_for_reports(2)
    assert group.come(2).result(TIMEOUT) == group.next_round
    is_over.set()
    assert results(waiting) == [group.next_round] * 2


def test_the_loss_of_a_peer_ends_the_wait(group):
    waiting = [group.come(0), group.come(1)]
    group.wait_for_reports(2)
    group.lost.add("p2")
    assert results(waiting) == [None, None]
    assert group.store.get(group.key("outcome")) == b"off"


def test_the_loss_of_the_store_ends_the_wait(group):
    waiting = [group.come(1), group.come(2)]
    group.wait_for_reports(2)
    del group.store
    assert results(waiting) == [None, None]


def test_a_report_with_another_secret_makes_no_round(group):
    group.members[1] = GroupRounds("another secret", set())
    assert group.meet() == [None] * SIZE


def test_a_report_of_another_incarnation_makes_no_round(group):
    waiting = [group.come(0), group.come(1)]
    stranger = replace(group.next_round.reports[2], incarnation_id="later")
    assert group.members[2].meet(group.last, stranger, lambda: False) is None
    assert results(waiting) == [None, None]

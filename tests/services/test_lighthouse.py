"""The behaviours of torchft's lighthouse that `replica/quorum_client.py` relies on."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import pytest
from plain_job import TIMEOUT, lighthouse
from torchft.coordination import LighthouseClient

LONG = timedelta(seconds=TIMEOUT)
HEARTBEAT_TIMEOUT = 0.8


class Participants:
    """Asks for quorums under several names, and sends heartbeats for those in `beating`."""

    def __init__(self, address, threads):
        self.beating = ()
        self._client, self._threads = LighthouseClient(address, LONG), threads
        self._closed = threading.Event()
        threads.submit(self._keep_beating)

    def ask(self, name, data=None):
        return self._threads.submit(self._client.quorum, name, LONG, data=data or {})

    def meet(self, names, data=lambda name: None):
        """Returns the answers to one request by each. All others fall silent."""
        self.beating = names
        self._beat()
        return [answer.result() for answer in [self.ask(name, data(name)) for name in names]]

    def close(self):
        self._closed.set()

    def _beat(self):
        for name in self.beating:
            self._client.heartbeat(name, LONG)

    def _keep_beating(self):
        while not self._closed.wait(HEARTBEAT_TIMEOUT / 20):
            self._beat()


@pytest.fixture
def participants():
    with (
        lighthouse(HEARTBEAT_TIMEOUT) as address,
        ThreadPoolExecutor(8) as threads,
        contextlib.closing(Participants(address, threads)) as made,
    ):
        yield made


def names_in(quorum):
    return "".join(sorted(member.replica_id for member in quorum.participants))


def test_all_members_get_the_same_answer_with_the_data_that_each_has_sent(participants):
    for number in range(3):
        sent = {name: {"is_replica": True, "sealed": f"{name}{number}+/=" * 999} for name in "abc"}
        answers = participants.meet("abc", sent.get)

        assert len({answer.quorum_id for answer in answers}) == 1
        for answer in answers:
            assert {member.replica_id: member.data for member in answer.participants} == sent


def test_the_quorum_id_goes_up_by_one_exactly_when_the_members_change(participants):
    quorums = [participants.meet(names)[0] for names in ("ab", "ab", "a", "a", "b", "b")]
    # A newcomer is in the first quorum that forms after its request has arrived.
    participants.beating = "ab"
    newcomer = participants.ask("a")
    while names_in(quorum := participants.ask("b").result()) == "b":
        assert quorum.quorum_id == quorums[-1].quorum_id
    quorums.append(newcomer.result())

    assert [names_in(quorum) for quorum in quorums] == ["ab", "ab", "a", "a", "b", "b", "ab"]
    assert [quorum.quorum_id - quorums[0].quorum_id for quorum in quorums] == [0, 0, 1, 1, 2, 2, 3]


def test_no_quorum_forms_without_a_member_whose_heartbeats_still_arrive(participants):
    """The two that ask are a majority, so nothing else holds the quorum back."""
    participants.meet("abc")
    asking = [participants.ask(name) for name in "ab"]
    assert not wait(asking, timeout=1.25 * HEARTBEAT_TIMEOUT).done

    asking.append(participants.ask("c"))
    assert [names_in(answer.result()) for answer in asking] == ["abc"] * 3

"""What a replica makes of the lighthouse's answers, here given by a script."""

import base64
import contextlib
import json
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from harness import wait_until
from plain_job import lighthouse

from titan_elastic.config import ConfigError
from titan_elastic.ipc.quorum_entries import QuorumEntry, pack
from titan_elastic.ipc.signing import sign
from titan_elastic.protocol.messages import Report, Roster, TermRecord
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica import quorum_client
from titan_elastic.replica.context import ReplicaIdentity

SECRET = "secret"


def own(round_number):
    return Report(0, "own", round_number)


def entry(report):
    return pack(SECRET, QuorumEntry(report=report))


@pytest.fixture
def meet(monkeypatch):
    """Returns a function that sends a report, and has the lighthouse answer with those entries."""
    answer = SimpleNamespace(quorum_id=1)
    lighthouse = SimpleNamespace(epoch=0, has_hung_up=False, heartbeat=lambda name: None)
    monkeypatch.setattr(quorum_client, "LighthouseConnection", lambda *_, **__: lighthouse)
    identity = ReplicaIdentity(0, "own", "", "127.0.0.1", Roster(0, 1, 1), SECRET)
    client = quorum_client.QuorumClient(identity, {}, ())

    def meet(report, *entries, has_restarted=False, step=0):
        answer.participants = [SimpleNamespace(data=each, step=step) for each in entries]
        lighthouse.quorum = lambda *_: (answer, not has_restarted)
        return client.meet(report, should_give_up=lambda: False)

    yield meet
    client.close()


def test_a_restart_is_not_forgotten_with_the_answer_to_an_older_request(meet):
    assert meet(own(2), entry(own(1)), has_restarted=True) is None
    assert not meet(own(3), entry(own(3))).is_same_lighthouse
    assert meet(own(4), entry(own(4))).is_same_lighthouse


@pytest.mark.parametrize("key", ["report", "renamed"])
def test_a_replica_beside_those_of_another_version_is_refused(meet, key):
    theirs = json.dumps({key: {"replica": 1, "other": "fields"}}).encode()
    data = {"is_replica": True, "sealed": base64.b64encode(sign(SECRET, "quorum", theirs)).decode()}
    assert meet(own(1), entry(own(1)), data), "one that has trained nothing is only ignored"
    with pytest.raises(ConfigError, match="another version"):
        meet(own(2), entry(own(2)), data, step=5)


def test_a_lighthouse_that_has_restarted_is_visited_once_it_answers():
    with lighthouse() as address:
        identity = ReplicaIdentity(0, "own", address, "127.0.0.1", Roster(0, 1, 1), SECRET)
        client = quorum_client.QuorumClient(identity, {}, set())
        last = Quorum(client.meet(own(1), lambda: False).round.reports)
    with contextlib.closing(client):
        wait_until(lambda: client._lighthouse.has_hung_up, "the connection to break")
        assert client.meet_in_group(last, own(2), lambda: False).round.reports == (own(2),)
        with lighthouse(port=urlsplit(address).port):
            wait_until(lambda: not client.meet_in_group(last, own(3), lambda: False), "a visit")
            assert not client.meet(own(3), lambda: False).is_same_lighthouse
            assert client.meet_in_group(last, own(4), lambda: False)


def test_a_run_folder_that_hangs_is_an_error_and_not_an_endless_wait(monkeypatch):
    has_failed = threading.Event()
    monkeypatch.setattr(quorum_client, "_RECORD_TIMEOUT", 0)
    monkeypatch.setattr(quorum_client.TermRecordFile, "replace", lambda *_: has_failed.wait())
    client = quorum_client.QuorumClient(
        ReplicaIdentity(0, "own", "http://127.0.0.1:1", "127.0.0.1", Roster(0, 1, 1)), {}, ()
    )
    with pytest.raises(OSError, match="no answer"):
        client.replace_record(TermRecord(), TermRecord(1))
    has_failed.set()

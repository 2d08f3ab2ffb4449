"""Slot streams, on loaders that count."""

import itertools
import pickle
import signal
import threading

import pytest

from titan_elastic.config import ConfigError
from titan_elastic.replica import streams as streams_module
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.streams import SlotStreams


class Counter:
    def __init__(self, slot):
        self.at = 100 * slot

    def __iter__(self):
        for self.at in itertools.count(self.at + 1):  # noqa: B020
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state_dict):
        self.at = state_dict["at"]


def streams(loader=Counter):
    return SlotStreams(2, loader, iter, HeartbeatSender(None))


def test_a_batch_is_kept_until_it_commits_and_another_replica_goes_on_after_it():
    first, second = streams(), streams()
    assert first.read(1, 2, list) == first.read(1, 2, list) == [101, 102]
    second.advance({1: first.cursor_after(1)}, keep=[])
    assert second.read(1, 2, list) == [103, 104]


def test_a_loader_that_records_no_position_is_refused():
    class Forgetful(Counter):
        def state_dict(self):
            return {}

    with pytest.raises(ConfigError, match="Forgetful does not change"):
        streams(Forgetful).read(0, 1, list)


def test_a_standby_follows_the_owner_so_that_a_takeover_needs_no_seek():
    class NoSeek(Counter):
        def load_state_dict(self, state_dict):
            pytest.fail("it sought")

    owner, standby = streams(), streams(NoSeek)
    for _ in range(3):
        owner.read(1, 2, list)
        standby.follow(1, 2, list, may_seek=True)
        for replica in owner, standby:
            replica.advance({1: owner.cursor_after(1)}, keep=[0])
    assert standby.read(1, 2, list) == [107, 108]


def test_a_standby_that_reads_otherwise_than_the_owner_is_given_up():
    standby = streams()
    standby.follow(1, 2, list, may_seek=True)
    standby.advance({1: pickle.dumps({"at": 150})}, keep=[0])
    standby.follow(1, 2, lambda: pytest.fail("it read on"), may_seek=True)
    assert standby.read(1, 1, list) == [151]


def test_a_standby_that_sticks_is_given_up_and_its_slot_can_still_be_taken_over(monkeypatch):
    monkeypatch.setattr(streams_module, "_MIN_STANDBY_TIMEOUT", 0.05)
    is_stuck, woken = True, []

    class Sticky(Counter):
        def __iter__(self):
            for _ in range(3 * is_stuck):
                try:
                    woken.append(threading.Event().wait(2))
                except Exception:  # As a loader that tries again after errors.
                    continue
            yield from super().__iter__()

    standby = streams(Sticky)
    standby.follow(1, 2, list, may_seek=True)
    standby.follow(1, 2, lambda: pytest.fail("it read on"), may_seek=True)
    is_stuck = False

    assert woken == []
    assert standby.read(1, 2, list) == [101, 102]
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL

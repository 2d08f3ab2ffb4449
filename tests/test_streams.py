"""Slot streams, on loaders that count."""

import itertools

import pytest

from titan_elastic.config import ConfigError
from titan_elastic.replica.activity import Activity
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
    return SlotStreams(2, loader, iter, Activity(None))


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

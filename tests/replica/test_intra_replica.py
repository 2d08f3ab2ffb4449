"""Broadcasts from rank 0 to another rank, with torch's collective replaced by a list."""

from types import SimpleNamespace

import pytest

from titan_elastic.protocol.messages import Report, Round
from titan_elastic.replica.comm import intra_replica
from titan_elastic.replica.heartbeat import HeartbeatSender

FIRST_PART = intra_replica._FIRST_PART_BYTES


@pytest.fixture
def broadcast(monkeypatch):
    """Returns a function that broadcasts a value on rank 0, and returns what rank 1 receives."""
    in_transit = []

    def on_rank(rank, *arguments):
        def collective(tensor, source, group):
            if rank == source:
                in_transit.append(tensor.clone())
            else:
                assert tensor.shape == in_transit[0].shape
                tensor.copy_(in_transit.pop(0))

        dist = SimpleNamespace(
            get_rank=lambda: rank,
            get_world_size=lambda: 2,
            new_group=lambda **_: None,
            broadcast=collective,
        )
        monkeypatch.setattr(intra_replica, "dist", dist)
        return intra_replica.IntraReplicaGroup(HeartbeatSender(None)).broadcast(*arguments)

    def broadcast(value, *expected):
        assert on_rank(0, value, *expected) is value
        received = on_rank(1, None, *expected)
        assert in_transit == []
        return received

    return broadcast


def test_a_value_of_any_length_arrives_whole(broadcast):
    for length in 0, *range(FIRST_PART - 16, FIRST_PART + 2), 10 * FIRST_PART:
        text = ("0123456789" * length)[:length]
        assert broadcast(text) == text


def test_a_round_arrives_with_its_types_and_with_text_that_is_not_utf_8(broadcast):
    round_ = Round(7, tuple(Report(r, str(r), 1, save_error="/\udcff") for r in range(64)))
    assert broadcast(round_, Round | None) == round_

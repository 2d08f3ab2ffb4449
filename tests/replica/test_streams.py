"""Slot streams and their reader processes, on loaders that count."""

import itertools
import os
import pickle
import random
import socket
import threading

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import wait_until

from titan_elastic.config import ConfigError
from titan_elastic.protocol.messages import ReaderState
from titan_elastic.protocol.plans import Shipment, Supply
from titan_elastic.replica.data import streams as streams_module
from titan_elastic.replica.data.loading import DataSource
from titan_elastic.replica.data.stream import ReadAhead
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.heartbeat import HeartbeatSender

SLOT, BATCHES, STEPS_AHEAD = 1, 2, 5
READ_HERE = Supply(readers={SLOT: 0})
SHIPMENT = Shipment(SLOT, sender=0, receiver=0, start=0, stop=None)

with_and_without_a_reader = pytest.mark.parametrize("steps_ahead", [0, STEPS_AHEAD])


class Counter:
    def __init__(self, slot):
        self.at = 100 * slot

    def __iter__(self):
        for self.at in itertools.count(self.at + 1):  # noqa: B020
            yield self.batch()

    def batch(self):
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state_dict):
        self.at = state_dict["at"]


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def streams(warnings):
    made = []

    def make(loader=Counter, steps_ahead=STEPS_AHEAD):
        source = DataSource(loader, iter, reseed=lambda slot, position: random.seed(position))
        read_ahead = ReadAhead(steps_ahead, BATCHES, warnings.append) if steps_ahead else None
        made.append(SlotStreams(2, source, HeartbeatSender(None), read_ahead))
        return made[-1]

    yield make
    for each in made:
        each.close()


def read(streams):
    streams.follow(READ_HERE, replica=0, steps_left=1000)
    return streams.read(SLOT, BATCHES)


def train(streams, steps):
    batches = []
    for _ in range(steps):
        batches += read(streams)
        streams.advance({SLOT: streams.cursor_after(SLOT)})
    return batches


def status(streams):
    [only] = streams.statuses([[figure] for figure in streams.own_figures()])
    return only


def fill(streams, steps=STEPS_AHEAD):
    read(streams)
    wait_until(lambda: status(streams).steps == steps, "the reader")
    return streams


def ship(sender, receiver):
    receiver.expect([SHIPMENT], replica=0)
    receiver.unpack(SHIPMENT, sender.pack(SHIPMENT))


@with_and_without_a_reader
def test_a_batch_is_kept_until_it_commits_and_another_replica_goes_on_after_it(
    streams, steps_ahead
):
    first, second = streams(steps_ahead=steps_ahead), streams(steps_ahead=steps_ahead)
    assert read(first) == read(first) == [101, 102]
    assert second.read(SLOT, BATCHES) is None
    second.advance({SLOT: first.cursor_after(SLOT)})
    assert read(second) == [103, 104]


@with_and_without_a_reader
def test_a_loader_that_records_no_position_is_refused(streams, steps_ahead):
    class Forgetful(Counter):
        def state_dict(self):
            return {}

    with pytest.raises(ConfigError, match="Forgetful does not change"):
        read(streams(Forgetful, steps_ahead))


def test_a_loader_draws_the_same_numbers_in_a_reader_and_in_the_trainer(streams):
    class Noisy(Counter):
        def batch(self):
            return random.random()

    assert train(streams(Noisy), 8) == train(streams(Noisy, steps_ahead=0), 8)


def test_a_backup_trains_on_shipped_batches_while_it_seeks_and_reads_none_again(streams, tmp_path):
    class Slow(Counter):
        def load_state_dict(self, state_dict):
            wait_until((tmp_path / "done").exists, "the end of the seek")
            assert state_dict["at"] == 100 + BATCHES * STEPS_AHEAD
            super().load_state_dict(state_dict)

    backup = streams(Slow)
    ship(fill(streams()), backup)
    batches = train(backup, STEPS_AHEAD - 1)
    assert status(backup).reader is ReaderState.SEEKING
    (tmp_path / "done").touch()
    assert batches + train(backup, 6) == list(range(101, 121))


def test_batches_that_do_not_follow_from_the_committed_cursor_are_dropped(streams):
    own = fill(streams())
    own.advance({SLOT: pickle.dumps({"at": 150})})
    assert read(own) == [151, 152]


def test_a_reader_that_is_killed_is_replaced(streams, warnings):
    class Pid(Counter):
        def batch(self):
            return self.at, os.getpid()

    own = fill(streams(Pid))
    [(_, reader), _] = read(own)
    psutil.Process(reader).kill()
    rows, pids = zip(*train(own, 10), strict=True)
    assert rows == tuple(range(101, 121)) and os.getpid() not in pids and warnings == []
    wait_until(lambda: not psutil.pid_exists(reader), "the reader to be reaped")


def test_a_bad_row_raises_in_the_trainer_and_only_when_its_step_comes(streams):
    class Broken(Counter):
        def batch(self):
            if self.at == 107:
                raise ValueError("a bad row")
            return self.at

    own = streams(Broken)
    assert train(own, 3) == list(range(101, 107))
    with pytest.raises(ValueError, match="a bad row"):
        read(own)


def test_a_loader_that_cannot_be_forked_is_read_in_the_trainer_with_a_warning(streams, warnings):
    class Locked(Counter):
        def batch(self):
            return self.at, lock  # It cannot be pickled.

    lock = threading.Lock()
    assert [row for row, _ in train(streams(Locked), 2)] == [101, 102, 103, 104]
    assert ["cannot be read in a process of its own" in each for each in warnings] == [True]


def test_a_loader_that_waits_for_the_other_ranks_is_read_in_the_trainer(streams, warnings):
    def build_after_a_barrier(slot):
        group.barrier().wait()
        return Counter(slot)

    store = dist.HashStore()
    group = dist.ProcessGroup(store, 0, 1)
    gloo = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, 0, 1))
    assert train(streams(build_after_a_barrier), 1) == [101, 102]
    assert len(warnings) == 1


def test_large_batches_are_read_fewer_steps_ahead(streams, monkeypatch):
    class Large(Counter):
        def batch(self):
            return torch.zeros(1 << 20, dtype=torch.uint8)[:50_000]

    monkeypatch.setattr(streams_module, "READ_AHEAD_BYTES", 350_000)
    own = fill(streams(Large, steps_ahead=1000), steps=3)
    assert len(own.pack(SHIPMENT)) < 350_000


def test_a_reader_keeps_none_of_the_trainers_connections_open(streams):
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            fill(streams())
        theirs.settimeout(60)
        assert theirs.recv(1) == b""

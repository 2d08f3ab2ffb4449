"""Sums over real gloo groups, with each replica on a thread."""

import itertools
import random
from unittest.mock import Mock

import pytest
import torch
from plain_engine import PlainEngine
from plain_job import options_for
from torchft.process_group import ProcessGroupGloo

from titan_elastic.protocol.messages import Contribution, SharedSettings
from titan_elastic.protocol.plans import Shipment
from titan_elastic.replica.algorithms.semi_sync import SemiSynchronous
from titan_elastic.replica.comm import payloads, reduce
from titan_elastic.replica.comm.cross_replica import PeersLost
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.options import SemiSyncOptions
from titan_elastic.replica.work import FinishedGradients

SHAPES = [(3,), (70, 91), (0,), (5, 7), (1,), (200, 31)]
UNREACHED, REACHED_BY_SLOT_1, BFLOAT16 = 0, 3, 5
TEMPLATES = [
    torch.empty(shape, dtype=torch.bfloat16 if index == BFLOAT16 else torch.float32)
    for index, shape in enumerate(SHAPES)
]


@pytest.fixture(autouse=True)
def many_buckets(monkeypatch):
    monkeypatch.setattr(reduce, "_MIN_BUFFER_BYTES", {"cpu": 20_000, "cuda": 20_000})


def gradient(slot):
    dice = torch.Generator().manual_seed(slot)
    tensors = [torch.randn(t.shape, generator=dice).to(t.dtype) for t in TEMPLATES]
    tensors[UNREACHED] = None
    if slot != 1:
        tensors[REACHED_BY_SLOT_1] = None
    return tensors


def added_in_order(slots):
    columns = zip(*map(gradient, slots), strict=True)
    present = [[t for t in column if t is not None] for column in columns]
    return [sum(t.float() for t in each).to(each[0].dtype) if each else None for each in present]


def sum_in_slot_order(peers, slots_by_replica):
    contributions = {r: [(slot,) for slot in own] for r, own in enumerate(slots_by_replica)}
    own = {(slot,): gradient(slot) for slot in slots_by_replica[peers.index]}
    return reduce.sum_in_unit_order(reduce.Sum(peers, TEMPLATES, own), contributions, 1).finish()


def sum_in_any_order(peers, slots_by_replica):
    finished = FinishedGradients(HeartbeatSender(None))
    slots = slots_by_replica[peers.index]
    for count, slot in enumerate(slots, 1):
        finished.move_to_host()
        finished.add(Contribution(tuple(slots[:count])), [slot], gradient(slot))
    return reduce.sum_in_any_order(reduce.Sum(peers, TEMPLATES, finished.tensors)).finish()


DEALS = [[[0], [1], [2, 3]], [[3, 0, 2], [], [1]], [[2, 1], [3, 0]], [[1, 3, 0, 2]]]
# More replicas than slots, and a first slot that arrives after more slots than there are replicas.
DEALS += [[[0], [], [1], [2], [3]], [[3, 2, 0], [1]]]


@pytest.mark.parametrize("deal", DEALS, ids=str)
def test_slot_order_gives_the_same_bits_whoever_computed_which_slot(connect, deal):
    peers, threads = connect(len(deal))
    for sums in threads.map(sum_in_slot_order, peers, itertools.repeat(deal)):
        torch.testing.assert_close(sums, added_in_order(range(4)), atol=0, rtol=0)


@pytest.mark.parametrize("deal", DEALS, ids=str)
def test_an_all_reduce_gives_every_replica_the_sum(connect, deal):
    peers, threads = connect(len(deal))
    first, *others = threads.map(sum_in_any_order, peers, itertools.repeat(deal))
    for sums in others:
        torch.testing.assert_close(sums, first, atol=0, rtol=0)
    expected = added_in_order(range(4))
    torch.testing.assert_close(first.pop(BFLOAT16), expected.pop(BFLOAT16), atol=0.05, rtol=0.02)
    torch.testing.assert_close(first, expected)


def accumulated(units):
    """Returns the units' gradient as autograd adds it up, in the tensors' own types."""
    columns = zip(*map(gradient, units), strict=True)
    present = [[t for t in column if t is not None] for column in columns]
    return [sum(each) if each else None for each in present]


@pytest.mark.parametrize(
    "deal",
    [
        [[(0, 1, 2)], [(3, 4, 5)]],
        [[(0, 1), (5,)], [(2,), (3, 4)]],
        [[(0,), (4,)], [], [(1,), (2,), (3,), (5,)]],
        [[(5,), (0, 1), (3, 4), (2,)]],
    ],
    ids=str,
)
def test_a_slot_that_is_split_has_the_bits_of_one_that_is_accumulated(connect, deal):
    def add_up(peers):
        own = {units: accumulated(units) for units in deal[peers.index]}
        return reduce.sum_in_unit_order(
            reduce.Sum(peers, TEMPLATES, own), dict(enumerate(deal)), 3
        ).finish()

    expected = [
        a if b is None else (a.float() + b.float()).to(a.dtype)
        for a, b in zip(accumulated(range(3)), accumulated(range(3, 6)), strict=True)
    ]
    peers, threads = connect(len(deal))
    for sums in threads.map(add_up, peers):
        torch.testing.assert_close(sums, expected, atol=0, rtol=0)


def test_the_sum_takes_the_memory_of_the_newest_contribution(connect):
    [peers], _ = connect(1)
    own = {(0,): gradient(0), (1,): gradient(1)}
    sums = reduce.sum_in_unit_order(reduce.Sum(peers, TEMPLATES, own), {0: list(own)}, 1).finish()
    assert [id(tensor) for tensor in sums] == [id(tensor) for tensor in own[1,]]


def fail_on_replica_1(monkeypatch, collective, fault, call=1):
    """Calls `fault` with what replica 1 got from that call of the collective, counted from 0."""
    real, calls = getattr(ProcessGroupGloo, collective), itertools.count()

    def faulty(group, outputs, *arguments):
        work = real(group, outputs, *arguments)
        if group._rank == 1 and next(calls) == call:
            work.wait()
            fault(outputs)
        return work

    monkeypatch.setattr(ProcessGroupGloo, collective, faulty)


@pytest.mark.parametrize(
    ("add_up", "collective", "call", "garble"),
    [
        (sum_in_any_order, "allreduce", 1, lambda outputs: outputs[0][7].add_(1)),
        # Two lanes take two turns each to collect their slices. The next call hands a sum round.
        (sum_in_slot_order, "alltoall_base", 4, lambda output: output[-9:].zero_()),
    ],
    ids=["all-reduce", "slot order"],
)
def test_garbage_on_one_replica_fails_the_exchange_on_all(
    connect, monkeypatch, add_up, collective, call, garble
):
    peers, threads = connect(3)
    fail_on_replica_1(monkeypatch, collective, garble, call)
    for result in [threads.submit(add_up, each, DEALS[0]) for each in peers]:
        with pytest.raises(PeersLost, match="different results"):
            result.result()


def test_running_out_of_memory_is_not_blamed_on_the_peers(connect, monkeypatch):
    peers, threads = connect(2)
    fail_on_replica_1(monkeypatch, "allreduce", lambda outputs: torch.empty(1 << 60))
    results = [threads.submit(sum_in_any_order, each, [[0], [1]]) for each in peers]
    with pytest.raises(torch.OutOfMemoryError, match="in a transfer between replicas"):
        results[1].result()
    peers[1].close()
    with pytest.raises(PeersLost):
        results[0].result()


def test_shipments_arrive_whole_though_they_travel_in_pieces(connect, monkeypatch):
    monkeypatch.setattr(payloads, "_PIECE_BYTES", 300)
    routes = [(0, 1), (0, 1), (2, 1), (1, 0)]
    planned = [Shipment(slot, *route, start=0, stop=None) for slot, route in enumerate(routes)]

    def pack(shipment):
        return random.Random(shipment.slot).randbytes(333 * shipment.slot)

    def receive(peer):
        arrived = {}
        payloads.ship(peer, planned, pack, arrived.__setitem__)
        return arrived

    peers, threads = connect(3)
    assert list(threads.map(receive, peers)) == [
        {each: pack(each) for each in planned if each.receiver == replica} for replica in range(3)
    ]


def test_a_pipeline_stage_with_nothing_to_sync_sums_nothing():
    options = options_for(SharedSettings(2, steps=1), semi_sync=SemiSyncOptions(False, [[]]))
    algorithm, peers = SemiSynchronous(PlainEngine(seed=0), options, streams=None), Mock()
    assert algorithm.exchange(peers, Mock(previous_step=0), {(0,): []}, None) == []
    assert peers.mock_calls == []

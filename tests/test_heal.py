"""Heals over real gloo groups, with each replica on a thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from titan_elastic.protocol.messages import Action, Plan, Report
from titan_elastic.replica import heal
from titan_elastic.replica.activity import Activity
from titan_elastic.replica.peers import Peers, PeersLost
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.store import open_store

SHAPES = [(3,), (700, 900), (0,), (5, 7), (200, 300)]


def trained(seed):
    torch.manual_seed(seed)
    weights = [torch.randn(shape) for shape in SHAPES]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    adam = torch.optim.Adam(weights)
    adam.step()
    return TrainingState(weights, [adam])


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = open_store("127.0.0.1")
    plan = Plan(Action.HEAL, members=tuple(Report(r, str(r), 1) for r in range(3)), group="g")
    peers = [Peers("gloo", torch.device("cpu"), 60, Activity(None)) for _ in plan.members]
    with ThreadPoolExecutor(3) as threads:
        list(
            threads.map(lambda r: peers[r].connect(plan, r, 0, f"127.0.0.1:{store.port}"), range(3))
        )
        yield peers, threads
    for each in peers:
        each.close(linger=60)


def test_two_donors_stripes_make_the_whole_state(group):
    peers, threads = group
    donor, joiner = trained(0), trained(1)
    sending = [threads.submit(heal.donate, peers[r], donor, 2, [0, 1], list) for r in (0, 1)]
    heal.receive(peers[2], joiner, [0, 1], list)()
    for sent in sending:
        sent.result()()
    assert all(map(torch.equal, joiner.tensors(), donor.tensors()))


def test_what_a_donor_sent_after_giving_up_is_not_trusted(group):
    """It has trained on meanwhile, so those bytes are of a later state (promise 5)."""
    peers, threads = group
    sending = threads.submit(heal.donate, peers[0], trained(0), 2, [0], list)

    def give_up():
        sending.result()
        peers[0].close()

    with pytest.raises(PeersLost):
        heal.receive(peers[2], trained(1), [0], give_up)()

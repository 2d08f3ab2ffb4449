"""What `Transfers` keeps and drops when the network fails. The network is a stand-in."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from plain_job import one_rank, options_for

from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import (
    Contribution,
    Report,
    Roster,
    SharedSettings,
    StateVersion,
)
from titan_elastic.protocol.plans import Commit, Heal, Quorum, Supply
from titan_elastic.replica import transfers
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.cross_replica import PeersLost
from titan_elastic.replica.context import ReplicaIdentity, SessionParts
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.main import connect_ranks
from titan_elastic.replica.state import TrainingState

OLD, CURRENT, NEXT = (StateVersion(1, step, f"lineage {step}") for step in (1, 2, 3))
JOINER = 1
QUORUM = Quorum(
    members=tuple(Report(replica, f"p{replica}", 1) for replica in range(3)),
    term=1,
    group_name="group",
    state_version=CURRENT,
    holders=(0, 2),
)
COMMIT = Commit(
    QUORUM, contributions={}, units={}, supply=Supply(), outcome=NEXT, donors={}, slots=()
)
HEAL = Heal(QUORUM, donors={JOINER: (0,)})
OWN_VALUE, DONORS_VALUE = 1.0, 2.0


@pytest.fixture(scope="module", autouse=True)
def default_group():
    with one_rank():
        yield


@pytest.fixture
def network(monkeypatch):
    """Has a mock for each call that can fail. `receive` overwrites the state before it does."""
    network = Mock(background_ended=0.0, transfers_ended=0)

    def receive(cross_replica, state, donors, midway, compute_digest):
        state.weights[0].fill_(DONORS_VALUE)
        network.receive_weights()
        return network.receive_the_rest

    def add_up(*arguments):
        network.first_bucket()
        network.transfers_ended += 1
        network.second_bucket()

    network.add_up = add_up
    monkeypatch.setattr(transfers, "exchange_cursors", network.exchange_cursors)
    monkeypatch.setattr(transfers.heal, "receive", receive)
    return network


def open_transfers(network, replica, state_version, sums_in_place=True):
    identity = ReplicaIdentity(replica, f"p{replica}", "", "", Roster(0, 3, 3))
    member = Member(SharedSettings(3, steps=10), replica, identity.incarnation_id, identity.roster)
    member.term, member.group_name = QUORUM.term, QUORUM.group_name
    member.adopt(state_version)
    member.add_contribution(Contribution((replica,)), merge=False)
    state = TrainingState([torch.tensor([OWN_VALUE])], optimizers=[])
    algorithm = SimpleNamespace(state=state, sums_in_place=sums_in_place, exchange=network.add_up)
    context = connect_ranks(identity, AgentLink(), HeartbeatSender(None))
    options = options_for(member.settings)
    parts = SessionParts(context, options, member, Mock(), algorithm, streams=Mock())
    return transfers.Transfers(parts, network, injector=Mock(), checksums=Mock())


def exchange(own):
    return own.exchange(COMMIT, {}, {})


def heal(own):
    """Returns the state version and the weight that the joiner has afterwards."""
    own.begin_heal(HEAL)
    own.end_heal()
    return own.member.state_version, own.algorithm.state.weights[0].item()


@pytest.mark.parametrize(
    ("failing_call", "sums_in_place", "is_kept"),
    [
        ("connect", True, True),
        ("first_bucket", True, True),
        ("second_bucket", True, False),
        ("exchange_cursors", True, False),
        ("second_bucket", False, True),
    ],
)
def test_a_failed_exchange_drops_only_contributions_that_it_has_overwritten(
    network, failing_call, sums_in_place, is_kept
):
    getattr(network, failing_call).side_effect = PeersLost
    own = open_transfers(network, 0, CURRENT, sums_in_place)

    assert exchange(own) is None
    assert own.member.contributions == ((Contribution((0,)),) if is_kept else ())
    assert (own.member.state_version, own.member.group_name) == (CURRENT, None)


def test_a_joiner_is_half_healed_until_all_of_the_state_has_arrived(network):
    own = open_transfers(network, JOINER, OLD)
    assert own.begin_heal(HEAL) and own.is_half_healed

    own.end_heal()
    assert not own.is_half_healed
    assert (own.member.state_version, own.algorithm.state.weights[0]) == (CURRENT, DONORS_VALUE)


@pytest.mark.parametrize("failing_call", ["connect", "receive_weights", "receive_the_rest"])
def test_a_failed_heal_puts_the_joiners_own_state_back(network, failing_call):
    getattr(network, failing_call).side_effect = PeersLost
    own = open_transfers(network, JOINER, OLD)
    assert [heal(own), heal(own)] == [(OLD, OWN_VALUE)] * 2


@pytest.mark.parametrize("failing_call", ["receive_weights", "receive_the_rest"])
def test_a_failed_heal_leaves_a_new_replica_with_no_state(network, failing_call):
    getattr(network, failing_call).side_effect = PeersLost
    assert heal(open_transfers(network, JOINER, None)) == (None, DONORS_VALUE)


def test_a_transfer_that_works_starts_the_count_of_failures_again(network):
    network.connect.side_effect = [PeersLost, PeersLost, None, PeersLost]
    own, counts = open_transfers(network, JOINER, CURRENT), []
    for _ in range(4):
        exchange(own)
        counts.append(own.member.failed_transfers)
    assert counts == [1, 2, 0, 1]

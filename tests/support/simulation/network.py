"""Stands in for the connections to other replicas and to the lighthouse."""

from dataclasses import dataclass

from titan_elastic.protocol.deal import passes
from titan_elastic.protocol.messages import Report
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica.comm.cross_replica import PeersLost
from titan_elastic.replica.data.cursor import Cursor
from titan_elastic.replica.overlap import EarlyOutcome
from titan_elastic.replica.surveys import Survey

# The points at which replicas wait for each other. The last two are the halves of a heal.
STAGES = (
    "connect",
    "shipments",
    "first bucket",
    "sums",
    "cursors",
    "early sums",
    "weights",
    "moments",
)


@dataclass(frozen=True)
class Transfer:
    """One replica's wait for the others. They meet if all but `payload` is equal."""

    stage: str
    # The name of the group, and the round that the transfer belongs to.
    key: tuple
    replicas: tuple[int, ...]
    payload: object = None


@dataclass(frozen=True)
class GroupRound:
    """A round in the store of a group, as its members have left it so far."""

    last: Quorum
    reports: dict[int, Report]


@dataclass(frozen=True)
class Delivery:
    """What comes of a transfer."""

    payloads: list | None = None
    # The ranks on which it fails.
    fails_on: tuple[int, ...] = (0, 1)


class Group:
    """Stands in for `CrossReplicaGroup`."""

    timeout = 10.0
    is_nccl = False
    background_ended = 0.0
    transfers_ended = 0

    def __init__(self, process, can_run_in_background):
        self.process, self.can_run_in_background = process, can_run_in_background
        self.name, self.lost_peers, self._timed_out_with = None, set(), None

    def connect(self, quorum, replica, rank):
        self.quorum, self.replicas = quorum, tuple(each.replica for each in quorum.members)
        if self.name != quorum.group_name:
            self.name = quorum.group_name
            self.transfer("connect", self.replicas)

    def transfer(self, stage, replicas, payload=None):
        """Returns the payloads of all those replicas, or raises PeersLost."""
        if len(replicas) == 1:
            return [payload]
        self.check_peers()
        key = self.name, tuple(each.round_number for each in self.quorum.members)
        delivery = self.process.ranks.together(
            (stage, key, replicas),
            lambda: self.process.wait_for(Transfer(stage, key, replicas, payload)) or Delivery(),
        )
        if delivery.fails_on:  # A rank for which this one has worked gets no further.
            self.name = None
        if self.process.rank in delivery.fails_on:
            self._timed_out_with = self.quorum.incarnation_ids
            raise PeersLost("no answer from the peers")
        return delivery.payloads

    def has_timed_out(self, quorum):
        return self._timed_out_with == quorum.incarnation_ids

    def probe(self, pair, replica, rank):
        try:
            self.connect(pair, replica, rank)
        except PeersLost:
            return False
        return True

    def check_peers(self):
        if self.name is None or self.lost_peers.intersection(self.quorum.incarnation_ids):
            raise PeersLost("a peer is gone")

    def lose_peer(self, incarnation_id):
        self.lost_peers.add(incarnation_id)

    def close(self, linger=0):
        self.name = None


class Overlap:
    """Stands in for `Overlap`, and for the `EarlySum` that it has begun."""

    def __init__(self, process):
        self._process = process

    def patience(self, slot_seconds):
        return Group.timeout / 2

    def add_exchange(self, seconds, latency):
        pass

    def add_outcome(self, has_worked):
        pass

    def begin(self, plan, earlier, cursor_after):
        process, settings = self._process, self._process.job.settings
        self._earlier = [unit for units in earlier for unit in units]
        units = plan.units[process.replica]
        self._last = passes(settings, units)[-1]
        self._cursors = _own_cursors(settings, units, cursor_after)
        self._is_intact, self._digest = True, 0
        return self

    def watch_gradients(self):
        pass

    def abandon(self):
        pass

    def finish(self, tensors):
        group, model = self._process.group, self._process.model
        group.check_peers()
        self._is_intact = False
        kept = [model.gradients[unit] for unit in self._earlier] if self._process.rank == 0 else []
        sent = [*kept, *model.overwrite(self._last)], self._cursors
        arrived = group.transfer("early sums", group.replicas, sent)
        model.early_sum = [gradient for gradients, _ in arrived for gradient in gradients]
        self._cursors = {slot: each for _, table in arrived for slot, each in table.items()}
        if self._process.replica in self._process.job.garbled and self._process.rank == 0:
            self._process.job.reached["garbled sum"] += 1
            model.early_sum, self._digest = model.early_sum[1:], 1 + self._process.replica

    def survey(self, tensors):
        def conclude(are_intact, digests):
            fits = self._process.member.step % 5 != 4
            return EarlyOutcome(all(are_intact), sum(digests), self._cursors if fits else None)

        return Survey(lambda: (self._is_intact, self._digest), conclude)

    def drop_earlier(self):
        self._process.job.reached["overlapped sum of several passes"] += bool(self._earlier)
        self._process.model.overwrite(self._earlier)


def _own_cursors(settings, units, cursor_after):
    slots = [settings.slot_of(unit) for unit in units if unit % settings.units_per_slot == 0]
    return {slot: cursor_after(slot) for slot in slots}


def exchange_cursors(group, plan, settings, cursor_after, digest_of_sum):
    units = (
        unit for each in plan.contributions.get(group.process.replica, ()) for unit in each.units
    )
    tables = group.transfer("cursors", group.replicas, _own_cursors(settings, units, cursor_after))
    return {slot: cursor for table in tables for slot, cursor in table.items()}


def differing_tensors(group, model, replicas):
    group.transfer("differences", group.replicas)
    return ["weights"]


def ship(group, shipments, pack, unpack):
    if not shipments:
        return
    replica = group.process.replica
    packed = {shipment: pack(shipment) for shipment in shipments if shipment.sender == replica}
    for payloads in group.transfer("shipments", group.replicas, packed):
        for shipment, payload in payloads.items():
            if shipment.receiver == replica:
                unpack(shipment, payload)


def donate(group, model, joiner, donors, midway, digest):
    group.transfer("weights", (joiner, *donors), model.snapshot())
    model.donated_digest = digest
    return lambda: group.transfer("moments", (joiner, *donors), model.snapshot())


def receive(group, model, donors, midway, compute_digest):
    def from_donors(stage):
        """Each donor sends a stripe, so the result is garbage unless all hold the same."""
        garbage = (Cursor(),) * len(model.process.streams.cursors)
        stripes = list(filter(None, group.transfer(stage, (group.process.replica, *donors))))
        are_alike = all(each[:-1] == stripes[0][:-1] for each in stripes)  # One sends the ledger.
        return stripes[0] if are_alike else (None, garbage, (0,) * len(garbage))

    def receive_the_rest():
        model.moments, *_ = from_donors("moments")
        if donor := model.process.job.alive.get(donors[0]):
            model.clamp = donor.model.clamp
            if donor.model.donated_digest == 0:  # It knows its state to be corrupt.
                raise PeersLost("the state was garbled")

    model.overwrite_in_part(group.quorum.state_version.step)
    weights, *streams = from_donors("weights")
    model.load(weights, *streams)
    if weights and weights.step:  # Before its first step an optimizer has no moments.
        model.moments = None
    return receive_the_rest


class Client:
    """Stands in for `QuorumClient`, and for its `GroupRounds`."""

    def __init__(self, process):
        self.process, self.last_contact, self.last_members = process, 0.0, ()
        self.store_address = f"{process.job.host_of(process)}:1"
        self.is_cut_off, self.epoch = False, process.job.epoch
        self.group_rounds = self

    def meet_in_group(self, last, report, should_give_up):
        self.process.ranks.let_the_second_catch_up()
        round_ = self.process.job.group_round_after(last)
        if round_ is None or self.process.group.lost_peers.intersection(last.incarnation_ids):
            return self.call_off(last)
        round_.reports[report.replica] = report
        return self.process.wait_for(round_)

    def call_off(self, last):
        self.process.job.call_off(last)

    def meet(self, report, should_give_up):
        self.process.ranks.let_the_second_catch_up()
        try:
            return self.process.wait_for(report)
        except RuntimeError:
            self.process.ranks.has_raised_alone = True
            raise

    def replace_record(self, old, new):
        return self.process.job.replace_record(self.process, old, new)

    def revoked(self):
        """Returns the incarnations that this replica's request shuts out of the round."""
        return self.process.group.lost_peers.intersection(self.last_members)

    def confirm_contact(self):
        if self.is_cut_off:
            raise OSError("this host cannot reach the lighthouse")

    def fetch_config_summary(self, store_address):
        return None

    def close(self):
        pass

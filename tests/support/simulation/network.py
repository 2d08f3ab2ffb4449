"""Stands in for the connections to other replicas and to the lighthouse."""

from dataclasses import dataclass

from titan_elastic.replica.comm.group_thread import PeersLost

# The points at which replicas wait for each other. The last two are the halves of a heal.
STAGES = "connect", "cursors", "sums", "weights", "moments"


@dataclass(frozen=True)
class Transfer:
    """One replica's wait for the others. They meet if all but `payload` is equal."""

    stage: str
    # The name of the group, and the round that the transfer belongs to.
    key: tuple
    replicas: tuple[int, ...]
    payload: object = None


class Group:
    """Stands in for `CrossReplicaGroup`."""

    timeout = 10.0
    background_ended = 0.0

    def __init__(self, process, can_overlap):
        self.process, self.can_overlap = process, can_overlap
        self.name, self.lost_peers = None, set()

    def connect(self, quorum, replica, rank):
        self.quorum, self.replicas = quorum, tuple(each.replica for each in quorum.members)
        if self.name != quorum.group_name:
            self.name = quorum.group_name
            self.transfer("connect", self.replicas)

    def transfer(self, stage, replicas, payload=None):
        """Returns the payloads of all those replicas, or raises PeersLost."""
        if len(replicas) == 1:
            return [payload]
        if self.name is None or self.lost_peers.intersection(self.quorum.incarnation_ids):
            raise PeersLost("a peer is gone")
        key = self.name, tuple(each.round_number for each in self.quorum.members)
        if (payloads := self.process.wait_for(Transfer(stage, key, replicas, payload))) is None:
            raise PeersLost("no answer from the peers")
        return payloads

    def lose_peer(self, incarnation_id):
        self.lost_peers.add(incarnation_id)

    def close(self, linger=0):
        self.name = None


def exchange_cursors(group, contributions, cursor_after):
    own = contributions.get(group.process.replica, ())
    cursors = {slot: cursor_after(slot) for each in own for slot in each.slots}
    tables = group.transfer("cursors", group.replicas, cursors)
    return {slot: cursor for table in tables for slot, cursor in table.items()}


def donate(group, model, joiner, donors, midway):
    group.transfer("weights", (joiner, *donors), model.snapshot())
    return lambda: group.transfer("moments", (joiner, *donors), model.snapshot())


def receive(group, model, donors, midway):
    def from_donors(stage):
        """Each donor sends a stripe, so the result is garbage unless all hold the same."""
        stripes = set(group.transfer(stage, (group.process.replica, *donors))) - {None}
        return stripes.pop() if len(stripes) == 1 else (None, ())

    def receive_the_rest():
        model.moments, _ = from_donors("moments")

    model.overwrite_in_part(group.quorum.state_version.step)
    weights, cursors = from_donors("weights")
    model.load(weights, cursors)
    if weights and weights.step:  # Before its first step an optimizer has no moments.
        model.moments = None
    return receive_the_rest


class Client:
    """Stands in for `QuorumClient`."""

    store_address = ""

    def __init__(self, process):
        self.process, self.last_contact, self.last_members = process, 0.0, ()
        self.is_cut_off = False

    def meet(self, report, should_give_up):
        return self.process.wait_for(report)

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

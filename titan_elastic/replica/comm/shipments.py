"""Carries batches from the replicas that have them to those that need them."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from titan_elastic.protocol.plans import Shipment
from titan_elastic.replica.comm.collectives import all_reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.group_thread import PeersLost


def ship(
    cross_replica: CrossReplicaGroup,
    shipments: Sequence[Shipment],
    pack: Callable[[Shipment], bytes],
    unpack: Callable[[Shipment, bytes], None],
) -> None:
    """Sends and receives this replica's shipments. All members of the group call it together."""
    if not shipments:
        return
    replica, device = cross_replica.replica, cross_replica.device
    payloads = {
        shipment: cross_replica.sign(shipment, pack(shipment))
        for shipment in shipments
        if shipment.sender == replica
    }
    # The last entry shows whether the sum has ended well, before its sizes are allocated.
    proof = cross_replica.proof("shipments")
    table = torch.tensor([*(len(payloads.get(each, b"")) for each in shipments), proof]).to(device)
    cross_replica.run(all_reduce(table))
    *sizes, proofs = table.tolist()
    if proofs != proof * len(cross_replica.replicas):
        raise PeersLost("the sizes of the shipments were garbled")

    # Each replica sends itself one byte, because NCCL has no work for an empty batch of messages.
    outgoing = {peer: bytearray(peer == replica) for peer in cross_replica.replicas}
    incoming_sizes = {peer: int(peer == replica) for peer in cross_replica.replicas}
    for shipment, size in zip(shipments, sizes, strict=True):
        if shipment.sender == replica:
            outgoing[shipment.receiver] += payloads[shipment]
        elif shipment.receiver == replica:
            incoming_sizes[shipment.sender] += size
    leaving, arriving = list(map(len, outgoing.values())), list(incoming_sizes.values())
    sent = torch.frombuffer(bytearray().join(outgoing.values()), dtype=torch.uint8).to(device)
    arrived = torch.empty(sum(arriving), dtype=torch.uint8, device=device)
    options = dist.AllToAllOptions()
    cross_replica.run(lambda group: group.alltoall_base(arrived, sent, arriving, leaving, options))

    unread = dict(zip(cross_replica.replicas, arrived.cpu().split(arriving), strict=True))
    for shipment, size in zip(shipments, sizes, strict=True):
        if shipment.receiver == replica:
            rest = unread[shipment.sender]
            signed, unread[shipment.sender] = rest[:size].numpy().tobytes(), rest[size:]
            unpack(shipment, cross_replica.verify(shipment, signed))

"""Carries batches from the replicas that have them to those that need them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from titan_elastic.protocol.plans import Shipment
from titan_elastic.replica.comm.collectives import all_reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.group_thread import PeersLost

# The most of a device's memory that shipments take at a time.
_PIECE_BYTES = 8 << 20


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

    outgoing = {peer: bytearray() for peer in cross_replica.replicas}
    incoming_sizes = dict.fromkeys(cross_replica.replicas, 0)
    traffic: Counter[int] = Counter()
    for shipment, size in zip(shipments, sizes, strict=True):
        traffic.update({shipment.sender: size, shipment.receiver: size})
        if shipment.sender == replica:
            outgoing[shipment.receiver] += payloads[shipment]
        elif shipment.receiver == replica:
            incoming_sizes[shipment.sender] += size

    pieces = math.ceil(max(traffic.values()) / _PIECE_BYTES)
    unread = _exchange_bytes(cross_replica, outgoing, incoming_sizes, pieces)
    for shipment, size in zip(shipments, sizes, strict=True):
        if shipment.receiver == replica:
            signed = bytes(unread[shipment.sender][:size])
            del unread[shipment.sender][:size]
            unpack(shipment, cross_replica.verify(shipment, signed))


def _exchange_bytes(
    cross_replica: CrossReplicaGroup,
    outgoing: Mapping[int, bytearray],
    incoming_sizes: Mapping[int, int],
    pieces: int,
) -> dict[int, bytearray]:
    """Returns what each peer has sent here. Every message travels in that many equal pieces."""
    replica, device = cross_replica.replica, cross_replica.device
    incoming = {peer: bytearray() for peer in incoming_sizes}

    def exchange_piece(piece: int) -> None:
        def part(size: int) -> slice:
            return slice(size * piece // pieces, size * (piece + 1) // pieces)

        leaving = {peer: data[part(len(data))] for peer, data in outgoing.items()}
        arriving = {peer: len(range(size)[part(size)]) for peer, size in incoming_sizes.items()}
        # Each replica sends itself a byte, because NCCL has no work for an empty batch of messages.
        leaving[replica], arriving[replica] = bytearray(1), 1
        sent = torch.frombuffer(bytearray().join(leaving.values()), dtype=torch.uint8).to(device)
        arrived = torch.empty(sum(arriving.values()), dtype=torch.uint8, device=device)
        splits = list(arriving.values()), list(map(len, leaving.values()))
        options = dist.AllToAllOptions()
        cross_replica.run(lambda group: group.alltoall_base(arrived, sent, *splits, options))
        for peer, data in zip(arriving, arrived.cpu().split(splits[0]), strict=True):
            incoming[peer] += data.numpy().tobytes()

    for piece in range(pieces):
        exchange_piece(piece)
    return incoming

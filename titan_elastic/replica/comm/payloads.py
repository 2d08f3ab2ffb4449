"""Carries the signed bytes that a step has besides its gradients: cursors, notes and batches."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

from titan_elastic.ipc.signing import SIGNATURE_BYTES
from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.protocol.plans import Commit, Shipment
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, PeersLost, all_reduce
from titan_elastic.replica.comm.reduce import RESULTS_DIFFER, confirm
from titan_elastic.replica.engine import Note

_LENGTH_BYTES = 8
# The most of a device's memory that shipments take at a time.
_PIECE_BYTES = 8 << 20


class CursorTable:
    """Carries the cursors of a step, in bytes with one entry for each slot.

    The replica that has computed the slot's first unit fills its entry in and the others leave it
    zero, so the sum has them all. An entry also stays zero if its cursor does not fit.
    """

    def __init__(
        self,
        cross_replica: CrossReplicaGroup,
        settings: SharedSettings,
        room: Iterable[tuple[int, Sequence[int], int]],
    ) -> None:
        """`room` has replicas, each with some of its units and the room for a cursor of those."""
        self._cross_replica, self._proof = cross_replica, cross_replica.proof("cursors")
        self._own_slots, self._sizes = set(), {}
        for replica, units, cursor_bytes in sorted(room):
            first_units = (unit for unit in units if unit % settings.units_per_slot == 0)
            for slot in map(settings.slot_of, first_units):
                self._sizes[slot] = _LENGTH_BYTES + SIGNATURE_BYTES + cursor_bytes
                if replica == cross_replica.replica:
                    self._own_slots.add(slot)

    def fill(self, cursor_after: Callable[[int], bytes]) -> torch.Tensor:
        table = bytearray()
        for slot, size in self._sizes.items():
            signed = b""
            if slot in self._own_slots:
                signed = self._cross_replica.sign((self._proof, slot), cursor_after(slot))
            entry = len(signed).to_bytes(_LENGTH_BYTES) + signed
            table += (entry if len(entry) <= size else b"").ljust(size, b"\0")
        return torch.frombuffer(table, dtype=torch.uint8)

    def read(self, total: torch.Tensor) -> dict[int, bytes]:
        """Takes the sum of all members' tables. Raises PeersLost if an entry is not sound."""
        cursors, data, start = {}, total.cpu().to(torch.uint8).numpy().tobytes(), 0
        for slot, size in self._sizes.items():
            entry, start = data[start : start + size], start + size
            signed = entry[_LENGTH_BYTES:][: int.from_bytes(entry[:_LENGTH_BYTES])]
            cursors[slot] = self._cross_replica.verify((self._proof, slot), signed)
        return cursors


def exchange_cursors(
    cross_replica: CrossReplicaGroup,
    plan: Commit,
    settings: SharedSettings,
    cursor_after: Callable[[int], bytes],
    digest_of_sum: int,
) -> dict[int, bytes]:
    """Returns the next cursor of every slot in the step. All members of the group call it together.

    The same collective does the work of `confirm`, so it also shows that all have seen this plan.
    """
    room = [
        (replica, each.units, each.cursor_bytes)
        for replica, own in plan.contributions.items()
        for each in own
    ]
    table = CursorTable(cross_replica, settings, room)
    proof = torch.tensor([cross_replica.proof("exchange", digest_of_sum)]).view(torch.uint8)
    proofs = torch.zeros(len(cross_replica.replicas), len(proof), dtype=torch.uint8)
    proofs[cross_replica.index] = proof
    total = torch.cat([proofs.view(-1), table.fill(cursor_after)]).to(cross_replica.device)
    cross_replica.run_unless_alone(all_reduce(total))
    total = total.cpu()
    if not (total[: proofs.numel()].view_as(proofs) == proof).all():
        raise PeersLost(RESULTS_DIFFER)
    return table.read(total[proofs.numel() :])


def exchange_notes(
    cross_replica: CrossReplicaGroup, plan: Commit, own: Mapping[int, Note]
) -> tuple[Note, ...]:
    """Returns the notes in the order of their units. All members of the group call it together.

    `own` has this replica's by unit. Each member fills in its entries of a table of zeros.
    """
    owners = {
        unit: replica
        for replica, contributions in plan.contributions.items()
        for each in contributions
        for unit in set(each.units).difference(each.skipped)
    }
    if not (units := sorted(owners)):
        return ()
    places = [*((unit, "of_each") for unit in units), (units[0], "of_first")]
    entries = [
        cross_replica.sign((unit, part), getattr(own[unit], part))
        if owners[unit] == cross_replica.replica
        else b""
        for unit, part in places
    ]
    sizes = torch.tensor([len(entry) for entry in entries], device=cross_replica.device)
    cross_replica.run_unless_alone(all_reduce(sizes))
    # An aborted collective may leave garbage, which must not decide how much is allocated.
    lengths = sizes.tolist()
    confirm(cross_replica, lengths)
    padded = (entry.ljust(length, b"\0") for entry, length in zip(entries, lengths, strict=True))
    table = torch.frombuffer(bytearray().join(padded), dtype=torch.uint8).to(cross_replica.device)
    cross_replica.run_unless_alone(all_reduce(table))
    *of_each, of_first = (
        cross_replica.verify(place, entry.numpy().tobytes())
        for place, entry in zip(places, table.cpu().split(lengths), strict=True)
    )
    return tuple(Note(each, b"" if index else of_first) for index, each in enumerate(of_each))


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

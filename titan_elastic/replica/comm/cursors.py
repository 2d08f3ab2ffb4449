"""Tells every replica where each data stream stands after a step (promise 3)."""

from collections.abc import Callable

import torch

from titan_elastic.ipc.signing import SIGNATURE_BYTES
from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.protocol.plans import Commit
from titan_elastic.replica.comm.collectives import all_reduce, run_unless_alone
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup

_LENGTH_BYTES = 8


def exchange_cursors(
    cross_replica: CrossReplicaGroup,
    plan: Commit,
    settings: SharedSettings,
    cursor_after: Callable[[int], bytes],
) -> dict[int, bytes]:
    """Returns the next cursor of every slot in the step. All members of the group call it together.

    The cursors travel in a table with one entry for each slot. The replica that has computed the
    slot's first unit fills its entry in and the others leave it zero, so the sum has them all.
    """
    own_slots, entry_sizes = set(), {}
    for replica, contributions in sorted(plan.contributions.items()):
        for each in contributions:
            first_units = (unit for unit in each.units if unit % settings.units_per_slot == 0)
            for slot in map(settings.slot_of, first_units):
                entry_sizes[slot] = _LENGTH_BYTES + SIGNATURE_BYTES + each.cursor_bytes
                if replica == cross_replica.replica:
                    own_slots.add(slot)
    table = bytearray()
    for slot, size in entry_sizes.items():
        signed = cross_replica.sign(slot, cursor_after(slot)) if slot in own_slots else b""
        table += (len(signed).to_bytes(_LENGTH_BYTES) + signed).ljust(size, b"\0")
    tensor = torch.frombuffer(table, dtype=torch.uint8).to(cross_replica.device)
    run_unless_alone(cross_replica, all_reduce(tensor))

    cursors = {}
    entries = tensor.cpu().split(list(entry_sizes.values()))
    for slot, entry in zip(entry_sizes, entries, strict=True):
        data = entry.numpy().tobytes()
        length = int.from_bytes(data[:_LENGTH_BYTES])
        cursors[slot] = cross_replica.verify(slot, data[_LENGTH_BYTES:][:length])
    return cursors

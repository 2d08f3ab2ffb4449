"""Which finished work counts, and who computes the rest (promises 3 and 4)."""

from collections.abc import Collection, Mapping, Sequence

from titan_elastic.protocol.messages import Contribution, Report, SharedSettings

# Under `shrink` a stream is picked up once it lags by a block of this many batches. Every switch
# of streams costs a seek, so switching at each step would be dear.
CATCH_UP_BLOCK = 8


def accept_shares(holders: Sequence[Report]) -> dict[int, tuple[Contribution, ...]]:
    """Picks finished shares so that no slot counts twice."""
    taken: set[int] = set()
    accepted: dict[int, tuple[Contribution, ...]] = {}
    for holder in holders:
        for share in holder.shares:
            if taken.isdisjoint(share.slots):
                taken.update(share.slots)
                accepted[holder.replica] = (*accepted.get(holder.replica, ()), share)
    return accepted


def wanted_slots(
    rules: SharedSettings, workers: Sequence[int], positions: Sequence[int]
) -> list[int]:
    """The slots of a step that `workers` begin."""
    if rules.own_slot_only:
        return list(workers)
    slots = range(rules.group_size)
    if not rules.shrink:
        return list(slots)
    by_lag = sorted(slots, key=lambda s: (positions[s] // CATCH_UP_BLOCK, s not in workers))
    return sorted(by_lag[: len(workers)])


def standby_slot(rules: SharedSettings, replica: int) -> int | None:
    """The slot that this replica is first in line to take over."""
    if rules.shrink or rules.own_slot_only or rules.group_size == 1:
        return None
    return (replica + 1) % rules.group_size


def assign_slots(
    slots: Collection[int],
    workers: Sequence[int],
    avoid: Mapping[int, Collection[int]] | None = None,
) -> dict[int, tuple[int, ...]]:
    """Gives each slot to its own replica, or else to the least busy one, its standby if it can.

    `avoid` lists, by replica, slots that should go to another if there is one.
    """
    avoid = avoid or {}
    assigned: dict[int, list[int]] = {worker: [] for worker in workers}
    for slot in sorted(slots, key=lambda s: (s not in assigned, s)):
        able = [w for w in workers if slot not in avoid.get(w, ())] or workers
        nearest = sorted(able, key=lambda w: (w > slot, -w))
        worker = slot if slot in able else min(nearest, key=lambda w: len(assigned[w]))
        assigned[worker].append(slot)
    return {worker: tuple(own) for worker, own in assigned.items() if own}

"""Decides which finished gradients count, and who computes the other slots (promises 3 and 4)."""

from collections.abc import Collection, Mapping, Sequence

from titan_elastic.protocol.messages import Contribution, Report, SharedSettings

# Under `shrink`, a stream that was left out gets a turn once it lags by this many batches. Every
# switch of streams costs a seek, so switching at each step would be slow.
CATCH_UP_BLOCK = 8


def accept_contributions(holders: Sequence[Report]) -> dict[int, tuple[Contribution, ...]]:
    """Returns, by replica, the contributions that count. No slot is in two of them."""
    taken: set[int] = set()
    accepted: dict[int, tuple[Contribution, ...]] = {}
    for holder in holders:
        for contribution in holder.contributions:
            if taken.isdisjoint(contribution.slots):
                taken.update(contribution.slots)
                accepted[holder.replica] = (*accepted.get(holder.replica, ()), contribution)
    return accepted


def wanted_slots(
    settings: SharedSettings, replicas: Sequence[int], positions: Sequence[int]
) -> list[int]:
    """Returns the slots that make up a step if these replicas begin it.

    Under `constant` they are all slots. Under `shrink` there is one for each replica, and the
    streams that lag furthest go first.
    """
    if settings.own_slot_only:
        return list(replicas)
    slots = range(settings.group_size)
    if not settings.shrink:
        return list(slots)
    by_lag = sorted(
        slots, key=lambda slot: (positions[slot] // CATCH_UP_BLOCK, slot not in replicas)
    )
    return sorted(by_lag[: len(replicas)])


def standby_slot(settings: SharedSettings, replica: int) -> int | None:
    """Returns the slot that this replica is first in line to take over, if slots are taken over."""
    if settings.shrink or settings.own_slot_only or settings.group_size == 1:
        return None
    return (replica + 1) % settings.group_size


def assign_slots(
    slots: Collection[int],
    replicas: Sequence[int],
    avoid: Mapping[int, Collection[int]] | None = None,
) -> dict[int, tuple[int, ...]]:
    """Returns, by replica, the slots that it is to compute.

    A slot goes to the replica of the same number if that is present. Otherwise it goes to the least
    busy replica, and among those to the nearest one below it, which has it as its standby slot.
    `avoid` lists, by replica, slots that should go to another replica if there is one.
    """
    avoid = avoid or {}
    assigned: dict[int, list[int]] = {replica: [] for replica in replicas}
    for slot in sorted(slots, key=lambda slot: (slot not in assigned, slot)):
        able = [replica for replica in replicas if slot not in avoid.get(replica, ())] or replicas
        if slot in able:
            assigned[slot].append(slot)
            continue
        nearest_first = sorted(able, key=lambda replica: (replica > slot, -replica))
        assigned[min(nearest_first, key=lambda replica: len(assigned[replica]))].append(slot)
    return {replica: tuple(own) for replica, own in assigned.items() if own}

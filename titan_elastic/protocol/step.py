"""Plans the step in hand: which gradients count, and who computes the rest (promises 3 and 4).

A unit that is not finite gets another try. Then it is left out, or the job ends.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from titan_elastic.protocol import divergence, history, saving
from titan_elastic.protocol.audits import IF_NONE_COMES, StepAudit
from titan_elastic.protocol.deal import MAX_BORROWED_UNITS, borrowed_units, deal, passes
from titan_elastic.protocol.messages import Contribution, Ending, Report, Roster, SharedSettings
from titan_elastic.protocol.plans import (
    Commit,
    Compare,
    Compute,
    Deal,
    Donors,
    Plan,
    Quorum,
    Save,
    Supply,
    Wait,
)
from titan_elastic.protocol.supply import Streams

# Under `shrink`, a stream that was left out gets a turn once it lags by this many batches.
CATCH_UP_BLOCK = 8

# By replica, its contributions.
Contributions = dict[int, tuple[Contribution, ...]]


def plan_step(settings: SharedSettings, roster: Roster, quorum: Quorum, donors: Donors) -> Plan:
    """Returns the next plan for the step in hand. `donors` are used only if that is a commit."""
    state, holders = quorum.state_version, quorum.holder_reports
    assert state
    step = state.step + 1
    contributions = _accept_contributions(holders)
    done = _units_in(contributions)

    not_finite = NotFiniteUnits(settings, roster, quorum, contributions)
    if obstacle := not_finite.obstacle():
        return obstacle

    slots = {settings.slot_of(unit) for unit in (*done, *not_finite.units)}
    if not (settings.shrink and done):  # Under `shrink`, a step makes do with the slots it began.
        slots.update(wanted_slots(settings, roster, quorum.holders, _positions(holders)))
    lacking = {unit for slot in slots for unit in settings.units_of(slot, step)} - done

    newest_save = max(quorum.saved_step, *(holder.saving_step for holder in holders))
    is_unsaved = saving.checkpoint_due(settings, state.step) > newest_save
    is_unsaved |= saving.is_requested(quorum)
    save_has_failed = is_unsaved and any(holder.failed_saves for holder in holders)
    # Another try waits for the start of a step, since a save may void the checkpointer's units.
    must_defer = save_has_failed and (done or any(holder.is_backing_off for holder in holders))
    is_save_due = is_unsaved and not must_defer
    if is_save_due and divergence.lacks_a_checksum(holders):  # A corrupt state must not be saved.
        return Compare(quorum)
    if lacking or is_save_due:
        deal_the_rest = partial(_deal_the_rest, settings, roster, holders, not_finite)
        units, supply = deal_the_rest(contributions, lacking)
        if _borrows_too_much(settings, contributions, units):
            contributions = _whole_slots_only(contributions, settings.units_in_a_slot(step))
            lacking |= done - _units_in(contributions)
            units, supply = deal_the_rest(contributions, lacking)
        if is_save_due:
            checkpointer = saving.pick_checkpointer(holders)
            return Save(quorum, contributions, units, supply, checkpointer, not_finite.skipped)
        return Compute(quorum, contributions, units, supply, not_finite.skipped)
    audit = StepAudit(settings, roster, quorum, contributions)
    if obstacle := audit.obstacle():
        return obstacle

    outcome = history.next_state_version(settings, quorum, slots)
    # The next step starts without another round, unless the outcome must first be saved.
    needs_round = (
        outcome.step >= settings.steps
        or saving.checkpoint_due(settings, outcome.step) > state.step
        or save_has_failed
    )
    streams = Streams(settings, roster, holders, committing=slots)
    units = {} if needs_round else _deal_next_step(settings, roster, quorum, donors, slots, streams)
    return Commit(
        quorum,
        contributions,
        units,
        streams.supply(units),
        outcome,
        donors,
        slots=tuple(sorted(slots)),
        overlaps=_can_overlap(settings, quorum, units, streams),
        audit=audit.outcome(),
    )


def wanted_slots(
    settings: SharedSettings, roster: Roster, replicas: Collection[int], positions: Sequence[int]
) -> list[int]:
    """Returns the slots that make up a step if these replicas begin it.

    Under `constant` they are all slots. Under `shrink` the absent replicas' share is left out, and
    the streams that lag furthest go first. `positions` is empty if the lags are not known.
    """
    if settings.own_slot_only:
        return sorted(replicas)
    slots = range(settings.group_size)
    if not settings.shrink:
        return list(slots)
    present = set(replicas)

    def priority(slot: int) -> tuple[int, bool]:
        lag = positions[slot] // CATCH_UP_BLOCK if positions else 0
        return lag, roster.home_of(slot) not in present

    count = max(1, settings.group_size * len(present) // roster.wanted)
    return sorted(sorted(slots, key=priority)[:count])


class NotFiniteUnits:
    """The units of the step in hand that have failed somewhere, and are not finished."""

    def __init__(
        self,
        settings: SharedSettings,
        roster: Roster,
        quorum: Quorum,
        contributions: Mapping[int, Sequence[Contribution]],
    ) -> None:
        self._settings, self._quorum = settings, quorum
        accepted = [each for own in contributions.values() for each in own]
        done = {unit for each in accepted for unit in each.units}
        # By unit, the replicas on which it has failed, once for each try.
        self._failed: dict[int, list[int]] = {}
        self._bad: dict[int, list[int]] = {}
        for holder in quorum.holder_reports:
            for found, units in (
                (self._failed, holder.non_finite_units),
                (self._bad, holder.bad_units),
            ):
                for unit in (unit for unit in units if unit not in done):
                    found.setdefault(unit, []).append(holder.replica)
        # One faulty device must not get a sound batch left out, unless the job has no other.
        confirmed = {
            unit
            for unit, replicas in self._bad.items()
            if len(set(replicas) if roster.wanted > 1 else replicas) > 1
        }
        self._unconfirmed = sorted(self._bad.keys() - confirmed)
        self.units = self._failed.keys() | self._bad.keys()
        # The units that the step leaves out, with those that its contributions lack already.
        self.skipped = tuple(sorted(confirmed.union(*(each.skipped for each in accepted))))

    def obstacle(self) -> Plan | None:
        """Returns the plan that ends the job or waits, or None if the step can go on."""
        settings, quorum = self._settings, self._quorum
        if failed_twice := [unit for unit, tries in self._failed.items() if len(tries) > 1]:
            return saving.save_then_end(settings, quorum, Ending.FAIL, self._why(min(failed_twice)))
        before = max(holder.skipped_batches for holder in quorum.holder_reports)
        if self.skipped and before + len(self.skipped) > settings.max_skipped_batches:
            reason = (
                f"{self._why(self.skipped[-1])}. To leave it out too, raise "
                f"fault_tolerance.max_skipped_batches above {settings.max_skipped_batches}"
            )
            return saving.save_then_end(settings, quorum, Ending.FAIL, reason)
        for unit in self._unconfirmed:
            if len(quorum.holders) == 1 < len(self._bad[unit]) and not saving.is_requested(quorum):
                reason = f"{self._why(unit)}. A second replica must confirm that. {IF_NONE_COMES}"
                return Wait(quorum, reason)
        return None

    def second_opinions(self, slots: Collection[int]) -> dict[int, int]:
        """Returns, for each slot that was not finite, a replica on which it has not failed."""
        settings, holders, chosen = self._settings, self._quorum.holders, {}
        tries = Counter(
            (settings.slot_of(unit), replica)
            for found in (self._failed, self._bad)
            for unit, replicas in found.items()
            for replica in replicas
        )
        for slot in {slot for slot, _ in tries if slot in slots and not settings.own_slot_only}:
            others = [replica for replica in holders if (slot, replica) not in tries]
            # If each has found another of the slot's units to be bad, they confirm them in turn.
            for unit in (unit for unit in self._unconfirmed if settings.slot_of(unit) == slot):
                others = others or [each for each in holders if each not in self._bad[unit]]
            if others:
                chosen[slot] = others[slot % len(others)]
        return chosen

    def _why(self, unit: int) -> str:
        assert self._quorum.state_version
        return (
            f"step {self._quorum.state_version.step + 1}, slot {self._settings.slot_of(unit)}: the "
            "loss or the gradient is not finite, and was not when computed again"
        )


def sums_differ(holders: Sequence[Report]) -> bool:
    """Returns whether an overlapped sum has given them different results, and no error."""
    return (
        len({each.sum_digest for own in holders for each in own.contributions if each.sum_of}) > 1
    )


def _accept_contributions(holders: Sequence[Report]) -> Contributions:
    """Returns the contributions that count. No unit is in two of them.

    A sum over several replicas counts only if all of them bring it, since only together do they
    have its figures and cursors. They must also have got the same result.
    """
    sums = {
        holder.replica: holder.contributions
        for holder in holders
        if any(each.sum_of for each in holder.contributions)
    }
    if {own[0].sum_of for own in sums.values()} == {len(sums)} and not sums_differ(holders):
        return sums
    taken: set[int] = set()
    accepted: Contributions = {}
    for holder in holders:
        for contribution in holder.contributions:
            if not contribution.sum_of and taken.isdisjoint(contribution.units):
                taken.update(contribution.units)
                accepted[holder.replica] = (*accepted.get(holder.replica, ()), contribution)
    return accepted


def _units_in(contributions: Contributions) -> set[int]:
    return {unit for own in contributions.values() for each in own for unit in each.units}


def _positions(holders: Sequence[Report]) -> Sequence[int]:
    return next((holder.positions for holder in holders if holder.positions), ())


def _deal_the_rest(
    settings: SharedSettings,
    roster: Roster,
    holders: Sequence[Report],
    not_finite: NotFiniteUnits,
    contributions: Contributions,
    lacking: Collection[int],
) -> tuple[Deal, Supply]:
    """Deals the units that the step in hand still lacks."""
    streams = Streams(settings, roster, holders)
    slowness = {holder.replica: holder.slowness for holder in holders}
    slots = set(map(settings.slot_of, lacking))
    owners, pinned = _owners(settings, roster, slots, slowness, streams)
    for slot, replica in not_finite.second_opinions(slots).items():
        if slot in pinned:  # Its batches cannot be shipped, so that replica reads them itself.
            streams.readers[slot] = replica
        owners[slot] = replica
        pinned.add(slot)
    borrowed = {
        replica: borrowed_units(settings, (each.units for each in own))
        for replica, own in contributions.items()
    }
    units = deal(settings, lacking, slowness, owners, pinned, borrowed)
    return units, streams.supply(units)


def _deal_next_step(
    settings: SharedSettings,
    roster: Roster,
    quorum: Quorum,
    donors: Donors,
    committing: Collection[int],
    streams: Streams,
) -> Deal:
    """Deals the whole step after a commit, to those who stay."""
    assert quorum.state_version
    holders, step = quorum.holder_reports, quorum.state_version.step + 2
    slowness = {holder.replica: holder.slowness for holder in holders if not holder.is_leaving}
    positions = [at + (slot in committing) for slot, at in enumerate(_positions(holders))]
    slots = wanted_slots(settings, roster, slowness, positions)
    if not settings.shrink:  # A joiner has the weights sooner than a holder could do its units.
        slowness |= dict.fromkeys(donors, 1.0)
    owners, pinned = _owners(settings, roster, slots, slowness, streams)
    units = [unit for slot in slots for unit in settings.units_of(slot, step)]
    return deal(settings, units, slowness, owners, pinned)


def _owners(
    settings: SharedSettings,
    roster: Roster,
    slots: Collection[int],
    workers: Collection[int],
    streams: Streams,
) -> tuple[dict[int, int], set[int]]:
    """Returns the replica that each slot begins with, and the slots that cannot leave it."""
    if settings.own_slot_only:
        return {slot: slot for slot in slots}, set(slots)
    pinned = {slot for slot in slots if not streams.can_ship(slot)}
    owners = {}
    for slot in slots:
        home = roster.home_of(slot)
        owners[slot] = home if home in workers and slot not in pinned else streams.readers[slot]
    return owners, pinned


def _borrows_too_much(
    settings: SharedSettings, contributions: Mapping[int, Sequence[Contribution]], units: Deal
) -> bool:
    """Returns whether a replica would have too many gradients to hold, as after several losses."""
    for replica, own in units.items():
        groups = [*(each.units for each in contributions.get(replica, ())), *passes(settings, own)]
        if borrowed_units(settings, groups) > MAX_BORROWED_UNITS:
            return True
    return False


def _whole_slots_only(contributions: Contributions, units_in_a_slot: int) -> Contributions:
    """Leaves out every part of a slot, so that those slots can be computed again in one piece."""
    whole = {
        replica: tuple(each for each in own if len(each.units) == units_in_a_slot)
        for replica, own in contributions.items()
    }
    return {replica: own for replica, own in whole.items() if own}


def _can_overlap(settings: SharedSettings, quorum: Quorum, units: Deal, streams: Streams) -> bool:
    """Returns whether all members have work, and will end it at about the same time.

    Those that end early wait in the sum, where a late peer looks like a broken link.
    """
    members = quorum.members
    patience = min(member.overlap_patience for member in members)
    if not (patience and len(members) == len(quorum.holders) == len(units) > 1):
        return False
    assert quorum.state_version
    if settings.batches.portion(quorum.state_version.step + 2).gaps:  # That read may take long.
        return False
    firsts = [group[0] for own in units.values() for group in passes(settings, own)]
    if any(streams.may_wait_for_a_seek(settings.slot_of(unit)) for unit in firsts):
        return False
    splits_a_slot = any(unit % settings.units_per_slot for unit in firsts)
    if splits_a_slot and any(member.replays_units for member in members):
        return False
    if not (slowest := max(member.unit_seconds for member in members)):
        return len(set(map(len, units.values()))) == 1
    ends = [len(units[each.replica]) * (each.unit_seconds or slowest) for each in members]
    return max(ends) - min(ends) < patience

"""Decides what follows if a unit is not finite: another try, leaving it out, or the job's end."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from titan_elastic.protocol import saving
from titan_elastic.protocol.audits import IF_NONE_COMES
from titan_elastic.protocol.messages import Contribution, Ending, Roster, SharedSettings
from titan_elastic.protocol.plans import Plan, Quorum, Wait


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

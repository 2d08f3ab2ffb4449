"""Decides which replicas compute units again before a commit, and what follows from the results.

Results that agree vouch for all their replicas. If they differ, more replicas are asked, and then
each is asked again. `verdicts.py` says which are wrong, and `ledger.py` when a pass is a spike.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from titan_elastic.protocol import saving, verdicts
from titan_elastic.protocol.messages import (
    AuditResult,
    Contribution,
    Ending,
    Rollback,
    Roster,
    SharedSettings,
)
from titan_elastic.protocol.plans import (
    Audit,
    AuditOutcome,
    Convict,
    Conviction,
    Deal,
    End,
    Plan,
    Quorum,
    Wait,
)
from titan_elastic.protocol.supply import Streams
from titan_elastic.protocol.verdicts import Votes

# From this `spike_height` on, a spike is too gross for one replica to vouch for it alone.
GROSS_SPIKE = 10.0
# With no majority among this many replicas, the fault is not one device's.
_MOST_VOTERS = 5
# Results agree within this many times the job's noise.
_TIMES_NOISE = 3.0
# What another order of addition in float32 changes, as on hosts with other links.
_ROUNDING = 1e-5
# What other kernels change, as on hosts with other devices.
_UNLIKE_HOSTS = 0.05
IF_NONE_COMES = "If none can start, scale the job down or stop it"

Units = tuple[int, ...]


class StepAudit:
    """The audits of the step in hand, all of whose units are finished."""

    def __init__(
        self,
        settings: SharedSettings,
        roster: Roster,
        quorum: Quorum,
        contributions: dict[int, tuple[Contribution, ...]],
    ) -> None:
        self._settings, self._roster, self._quorum = settings, roster, quorum
        self._contributions = contributions
        self._holders = holders = {each.replica: each for each in quorum.holder_reports}
        self._suspects = {replica for each in holders.values() for replica in each.suspects}
        noises = (each.noise for each in holders.values() if each.noise is not None)
        self._noise = max(noises, default=None)
        by_units: dict[Units, dict[int, list[AuditResult]]] = defaultdict(dict)
        for replica, holder in holders.items():
            for result in holder.audit_results:
                by_units[result.units].setdefault(replica, []).append(result)
        is_exact = not settings.audit_tolerance and (self._noise or 0.0) <= _ROUNDING
        is_past_sound = self._noise is not None or not self._suspects
        self._votes = {
            units: Votes(own, self._tolerance(own), is_exact, is_past_sound)
            for units, own in by_units.items()
        }

    def obstacle(self) -> Plan | None:
        """Returns what must happen before the step commits, or None if nothing must."""
        if not self._settings.has_audits:
            return None
        if len(self._holders) == 1:
            return self._wait_if_gross()
        for units, votes in self._votes.items():
            if errors := votes.errors():
                found = [self._conviction(replica, units, *errors[replica]) for replica in errors]
                return _convict(self._settings, self._quorum, found)

        checks: Deal = {}
        for units, votes in self._votes.items():
            if self._has_passed(votes) or (len(votes.by_replica) == 1 and not self._owner(units)):
                continue
            if not (asked := self._next_voters(votes)):
                voters = list(votes.by_replica)
                return _undecided(self._settings, self._roster, self._quorum, units, voters)
            checks = dict.fromkeys(asked, units) | checks
        if not checks and not self._is_due():
            return None
        streams = Streams(self._settings, self._roster, self._quorum.holder_reports)
        if not (checks := checks or self._checks_of_all(streams)):
            return None
        checks = _with_batches(self._settings, checks, streams)
        return Audit(self._quorum, self._contributions, {}, streams.supply(checks), checks)

    def outcome(self) -> AuditOutcome:
        """Returns what the audits have shown. Call it if there is no obstacle."""
        passed = [votes for votes in self._votes.values() if self._has_passed(votes)]
        # Neither what is within the settings' tolerance nor one device's lapse must widen it.
        spreads = [
            min(votes.spread, 1.0)
            * (votes.spread > self._settings.audit_tolerance and not votes.has_lapses)
            for votes in passed
            if not (votes.agree and self._noise)
        ]
        # With no usual to compare with, the job's first step counts as a spike.
        is_first_step = self._quorum.state_version and not self._quorum.state_version.step
        unchecked = (
            replica
            for votes in self._votes.values()
            if len(votes.by_replica) == 1
            for replica, own in votes.by_replica.items()
            if own[0].is_pass and (own[0].height is not None or is_first_step)
        )
        return AuditOutcome(
            passed=tuple(sorted(self._vouched_for())),
            unchecked=tuple(sorted(set(unchecked))),
            noise=max(self._noise or 0.0, *spreads) if spreads else self._noise,
        )

    def _tolerance(self, voters: Iterable[int]) -> float:
        is_first = not all(self._holders[replica].has_passed_audit for replica in voters)
        rounding = _ROUNDING if is_first or self._noise else 0.0
        return max(self._settings.audit_tolerance, _TIMES_NOISE * (self._noise or 0.0), rounding)

    def _has_passed(self, votes: Votes) -> bool:
        """Returns whether the results agree, or differ by a fault of the model and of no device."""
        if votes.agree or len(votes.by_replica) == 1 or self._next_voters(votes):
            return votes.agree
        # Replicas that have never agreed may each have a mask of their own, for example. But two
        # look the same if one of them has been faulty from the start.
        may_be_faulty = len(votes.by_replica) == 2 and self._settings.audit_interval
        limit = _UNLIKE_HOSTS if may_be_faulty else verdicts.GROSS_DISTANCE
        has_never_agreed = self._noise is None and votes.spread <= limit
        return votes.is_noise or votes.has_lapses or has_never_agreed

    def _vouched_for(self) -> set[int]:
        return {
            replica
            for votes in self._votes.values()
            if self._has_passed(votes)
            for replica, own in votes.by_replica.items()
            if own[-1].is_latest
        }

    def _next_voters(self, votes: Votes) -> list[int]:
        """Returns one more replica, or else those that have not been asked often enough."""
        if len(votes.by_replica) >= min(_MOST_VOTERS, len(self._holders)):
            return votes.yet_to_repeat
        # The next in a ring, since many may have a spike at once.
        first = min(votes.by_replica)
        others = (replica for replica in self._holders if replica not in votes.by_replica)
        return [min(others, key=lambda replica: (replica < first, replica))]

    def _owner(self, units: Units) -> list[int]:
        """Returns the replica whose pass of those units was a spike and is to count, if any."""
        return [
            replica
            for replica, own in self._votes[units].by_replica.items()
            if any(each.is_pass for each in own)
            and any(units[0] in each.units for each in self._contributions.get(replica, ()))
        ]

    def _is_due(self) -> bool:
        """Returns whether all replicas are audited in this step."""
        assert self._quorum.state_version
        settings, step = self._settings, self._quorum.state_version.step + 1
        if not self._suspects.isdisjoint(self._contributions):
            return True
        if not (interval := settings.audit_interval):
            return False
        # A replica that was out in a regular audit must not wait a whole interval more.
        is_overdue = any(
            holder.is_leaving or step > holder.unaudited_since + interval
            for holder in self._holders.values()
            if holder.unaudited_since is not None
        )
        runs_out = any(each.is_last for holder in self._holders.values() for each in holder.streams)
        return is_overdue or runs_out or step % interval == 0 or step >= settings.steps

    def _checks_of_all(self, streams: Streams) -> Deal:
        """Has all compute one unit. That takes no longer than for two, as the rest would wait."""
        if len(self._vouched_for()) == len(self._holders):
            return {}
        every = [each for own in self._contributions.values() for each in own]
        units = [unit for each in every for unit in each.units if unit not in each.skipped]
        if not units:
            return {}

        def precedence(unit: int) -> tuple[bool, bool, int]:
            return (
                (unit,) not in self._votes,
                not streams.can_ship(self._settings.slot_of(unit)),
                unit,
            )

        chosen = (min(units, key=precedence),)
        cast: Mapping[int, Sequence[AuditResult]] = {}
        if chosen in self._votes:
            cast = self._votes[chosen].by_replica
        return {r: chosen for r in self._holders if not (r in cast and cast[r][-1].is_latest)}

    def _wait_if_gross(self) -> Plan | None:
        """A replica that is alone for now cannot tell a gross spike in the data from its own."""
        [holder], quorum = self._holders.values(), self._quorum
        gross = [each for each in holder.audit_results if (each.height or 0) >= GROSS_SPIKE]
        gross = [each for each in gross if self._owner(each.units)]
        if not gross or self._roster.wanted == 1:
            return None
        assert quorum.state_version
        step, slot = quorum.state_version.step + 1, self._settings.slot_of(gross[0].units[0])
        reason = "the loss or the gradient is far out of line. A second replica must confirm that"
        return Wait(quorum, f"step {step}, slot {slot}: {reason}. {IF_NONE_COMES}")

    def _conviction(
        self, replica: int, units: Units, wrong: AuditResult, sound: AuditResult
    ) -> Conviction:
        tolerance = self._settings.audit_tolerance
        ranks = [
            rank
            for rank, (own, right) in enumerate(zip(wrong.losses, sound.losses, strict=True))
            if abs(own - right) > tolerance * abs(right)
        ]
        is_new = verdicts.is_gross(wrong, sound) and replica not in self._suspects
        # An overlapped step is judged by its sum, in which the others' gradients hide much.
        if any(holder.overlap_patience for holder in self._holders.values()):
            is_new &= (wrong.height or 0.0) > 2 * len(self._holders)
        since = None if is_new else self._holders[replica].unaudited_since
        return Conviction(replica, units, ranks[0] if len(ranks) == 1 else None, since, is_new)


def explain_conviction(settings: SharedSettings, plan: Convict, conviction: Conviction) -> str:
    """Returns to the user what the replica has done, and what follows from it."""
    assert plan.quorum.state_version
    step, since = plan.quorum.state_version.step, conviction.unaudited_since
    slot = settings.slot_of(conviction.units[0])
    text = f"its result for slot {slot} of step {step + 1} failed an audit"
    if conviction.is_new:
        return f"{text}. An error of that size would have been seen before, so no step is spoiled"
    if since is None:
        return f"{text}. No committed step has unaudited work of it"
    if plan.rollback:
        return f"{text}. It may have spoiled the steps after {since}, so the job goes back"
    return (
        f"{text}. It may have spoiled steps {since + 1} to {step}, and THEY ARE KEPT, because "
        "there is no checkpoint from before them"
    )


def _with_batches(settings: SharedSettings, checks: Deal, streams: Streams) -> Deal:
    """Keeps one check for each slot that cannot be shipped, and makes that replica its reader."""
    kept: Deal = {}
    taken: set[int] = set()
    for replica, units in checks.items():
        if not streams.can_ship(slot := settings.slot_of(units[0])):
            if slot in taken:
                continue
            taken.add(slot)
            streams.readers[slot] = replica
        kept[replica] = units
    return kept


def _convict(settings: SharedSettings, quorum: Quorum, convictions: Sequence[Conviction]) -> Plan:
    step = _earliest(each.unaudited_since for each in convictions)
    replicas = tuple(each.replica for each in convictions)
    if step is not None and settings.saves and not _has_checkpoint_up_to(quorum, step):
        reason = (
            f"replica {' and '.join(map(str, replicas))} failed an audit. The steps after {step} "
            "may be spoiled, and there is no checkpoint from before them. Test its devices"
        )
        return End(quorum, Ending.FAIL, reason, spoiled_after=step)
    if step is None or not _has_checkpoint_up_to(quorum, step):
        return Convict(quorum, tuple(convictions), rollback=None)
    return Convict(quorum, tuple(convictions), _rollback(quorum, step, replicas))


def _rollback(quorum: Quorum, step: int, replicas: tuple[int, ...]) -> Rollback:
    trusted_step = _earliest(each.trusted_step for each in quorum.holder_reports)
    return Rollback(quorum.term, step, replicas, trusted_step or 0)


def _undecided(
    settings: SharedSettings, roster: Roster, quorum: Quorum, units: Units, cast: Sequence[int]
) -> Plan:
    """Waits for another replica if one is to come, and otherwise ends the job."""
    assert quorum.state_version
    holders = quorum.holder_reports
    step = _earliest(each.unaudited_since for each in holders if each.replica in cast)
    reason = (
        f"replicas {' and '.join(map(str, sorted(cast)))} get different results for slot "
        f"{settings.slot_of(units[0])} of step {quorum.state_version.step + 1}, and it is not "
        "known which is wrong"
    )
    if step is not None:
        reason += f". The steps after {step} may be spoiled"
    if len(holders) < roster.wanted and len(cast) < _MOST_VOTERS:
        # It goes back first, since the evidence is lost if one of them fails during the wait.
        if step is not None and _has_checkpoint_up_to(quorum, step):
            return Convict(quorum, (), _rollback(quorum, step, tuple(sorted(cast))), reason)
        return Wait(quorum, f"{reason}. Another replica will decide. {IF_NONE_COMES}")
    reason += ". Test their devices"
    if all(each.noise is None for each in holders):
        reason += ". If the model has random numbers of its own, set audit_interval = 0"
    if step is not None:
        return End(quorum, Ending.FAIL, reason, spoiled_after=step)
    return saving.save_then_end(settings, quorum, Ending.FAIL, reason)


def _earliest(steps: Iterable[int | None]) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def _has_checkpoint_up_to(quorum: Quorum, step: int) -> bool:
    oldest = _earliest(member.oldest_checkpoint for member in quorum.members)
    return oldest is not None and oldest <= step

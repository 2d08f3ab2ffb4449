"""Decides which replicas compute a unit again before a commit, and who is wrong if they differ.

In a deterministic run, a unit gives the same bits on every sound replica. So two results that agree
vouch for both replicas, and a third result tells which of two that differ is wrong.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from titan_elastic.protocol import saving
from titan_elastic.protocol.messages import (
    AuditResult,
    Contribution,
    Ending,
    Report,
    Rollback,
    Roster,
    SharedSettings,
)
from titan_elastic.protocol.plans import Audit, Convict, Deal, End, Plan, Quorum, Verdict, Wait
from titan_elastic.protocol.supply import Streams

Units = tuple[int, ...]
# By replica, its results for the same units. It has several only if it was asked again.
_Votes = dict[int, list[AuditResult]]
# With no majority among this many replicas, the fault is not one device's.
_MOST_VOTERS = 5
IF_NONE_COMES = "If none can start, scale the job down or stop it"


def plan_audit(
    settings: SharedSettings,
    roster: Roster,
    quorum: Quorum,
    contributions: dict[int, tuple[Contribution, ...]],
) -> Plan | None:
    """Returns what must happen before these contributions commit, or None if nothing must."""
    holders = quorum.holder_reports
    if not settings.audit_interval or len(holders) < 2:
        return None
    # Whoever has gone longest without an audit is asked first, which makes the audits rotate.
    holders.sort(
        key=lambda each: math.inf if each.unaudited_since is None else each.unaudited_since
    )
    votes = _votes(holders)
    checks: Deal = {}
    for units, cast in votes.items():
        if verdicts := _verdicts(holders, units, cast):
            return _convict(quorum, verdicts)
    for units, cast in votes.items():
        if _is_clean(cast):
            continue
        others = [each.replica for each in holders if each.replica not in cast]
        # With nobody else to ask, a replica that does not repeat its own result is the faulty one.
        repeaters = [replica for replica, results in cast.items() if len(results) == 1]
        if others and len(cast) < _MOST_VOTERS:
            checks.setdefault(others[0], units)
        elif repeaters:
            checks = dict.fromkeys(repeaters, units) | checks
        else:
            return _undecided(settings, roster, quorum, units, cast)

    skipped = {unit for own in contributions.values() for each in own for unit in each.skipped}
    for replica, units in _first_checks(settings, quorum, holders, contributions, votes, skipped):
        checks.setdefault(replica, units)
    if not checks:
        return None
    streams = Streams(settings, roster, quorum.holder_reports)
    checks = _with_batches(settings, checks, streams)
    return Audit(quorum, contributions, {}, streams.supply(checks), checks, tuple(sorted(skipped)))


def audited(holders: Sequence[Report]) -> tuple[int, ...]:
    """Returns the replicas for all of whose work the results of this step vouch."""
    clean = [cast for cast in _votes(holders).values() if _is_clean(cast)]
    passed = {replica for cast in clean for replica in cast if cast[replica][-1].is_latest}
    return tuple(sorted(passed))


def _votes(holders: Iterable[Report]) -> dict[Units, _Votes]:
    votes: dict[Units, _Votes] = defaultdict(dict)
    for holder in holders:
        for result in holder.audit_results:
            votes[result.units].setdefault(holder.replica, []).append(result)
    return dict(votes)


def _value(result: AuditResult) -> tuple[int, tuple[int, ...]]:
    return result.gradient, result.losses


def _is_clean(cast: _Votes) -> bool:
    return len(cast) > 1 and len({_value(each) for own in cast.values() for each in own}) == 1


def _first_checks(
    settings: SharedSettings,
    quorum: Quorum,
    holders: Sequence[Report],
    contributions: Mapping[int, Sequence[Contribution]],
    votes: Mapping[Units, _Votes],
    skipped: Collection[int],
) -> list[tuple[int, Units]]:
    """Returns the replicas that owe a first result, each with its units, and their partners."""
    checks, ring = [], [each.replica for each in holders]
    partners = dict(zip(ring, [*ring[1:], ring[0]], strict=True))  # Many may have a spike at once.
    for owner, own in contributions.items():
        for spike in (each.units for each in own if each.is_spike):
            if owner not in votes.get(spike, {}):
                partner = partners[owner]
                checks += [(owner, spike)] + ([] if spike in votes else [(partner, spike)])

    assert quorum.state_version
    step = quorum.state_version.step + 1
    # A new incarnation's work is checked before it counts, and everybody's before it leaves.
    due = [
        each.replica
        for each in holders
        if (each.replica in contributions and not each.has_passed_audit)
        or (
            (step >= settings.steps or each.is_leaving)
            and (each.replica in contributions or each.unaudited_since is not None)
        )
        or (step % settings.audit_interval == 0 and each is holders[0])
    ]
    have_voted = {h.replica for h in holders if any(each.is_latest for each in h.audit_results)}
    if not (due := [replica for replica in due if replica not in have_voted]):
        return checks
    # The best unit is one that a replica has just computed alone, and so need not compute again.
    last_passes = [contributions[each][-1].units for each in due if each in contributions]
    every_unit = [unit for own in contributions.values() for each in own for unit in each.units]
    choices = [units for units in (*votes, *last_passes) if len(units) == 1]
    choices += [(unit,) for unit in every_unit]
    if units := next((each for each in choices if each[0] not in skipped), None):
        if len(due) == 1 and not votes.get(units, {}).keys() - set(due):
            due.append(next(each.replica for each in holders if each.replica != due[0]))
        checks += [(replica, units) for replica in due]
    return checks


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


def _verdicts(holders: Sequence[Report], units: Units, cast: _Votes) -> list[Verdict]:
    """Returns the replicas that contradict themselves, or else a majority of the others."""
    values = [_value(each) for own in cast.values() for each in own]
    if len(set(values)) == len(values):  # The model itself may never give the same bits twice.
        return []
    right = {replica: own[-1] for replica, own in cast.items() if _value(own[0]) != _value(own[-1])}
    [(commonest, count)] = Counter(_value(own[0]) for own in cast.values()).most_common(1)
    if not right and 2 * count > len(cast):
        agreed = next(own[0] for own in cast.values() if _value(own[0]) == commonest)
        right = {replica: agreed for replica, own in cast.items() if _value(own[0]) != commonest}
    verdicts = []
    for holder in (each for each in holders if each.replica in right):
        pairs = zip(cast[holder.replica][0].losses, right[holder.replica].losses, strict=True)
        ranks = [rank for rank, (wrong, sound) in enumerate(pairs) if wrong != sound]
        rank = ranks[0] if len(ranks) == 1 else None
        verdicts.append(Verdict(holder.replica, units, rank, holder.unaudited_since))
    return verdicts


def _convict(quorum: Quorum, verdicts: Sequence[Verdict]) -> Convict:
    step = _earliest(each.unaudited_since for each in verdicts)
    if step is None or not _has_checkpoint_up_to(quorum, step):
        return Convict(quorum, tuple(verdicts), rollback=None)
    replicas = tuple(each.replica for each in verdicts)
    return Convict(quorum, tuple(verdicts), Rollback(quorum.term, step, replicas))


def _undecided(
    settings: SharedSettings, roster: Roster, quorum: Quorum, units: Units, cast: _Votes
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
            return Convict(quorum, (), Rollback(quorum.term, step, tuple(sorted(cast))), reason)
        return Wait(quorum, f"{reason}. Another replica will decide. {IF_NONE_COMES}")
    reason += ". Test their devices, and that the model is deterministic"
    if step is not None and _has_checkpoint_up_to(quorum, step):
        return End(quorum, Ending.FAIL, reason, spoiled_after=step)
    return saving.save_then_end(settings, quorum, Ending.FAIL, reason)


def _earliest(steps: Iterable[int | None]) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def _has_checkpoint_up_to(quorum: Quorum, step: int) -> bool:
    oldest = _earliest(member.oldest_checkpoint for member in quorum.members)
    return oldest is not None and oldest <= step

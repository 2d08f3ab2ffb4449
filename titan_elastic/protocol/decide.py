"""The one function that turns a round into a plan. Every replica runs it on the same input."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from titan_elastic.protocol import history
from titan_elastic.protocol.assignment import accept_shares, assign_slots, wanted_slots
from titan_elastic.protocol.messages import (
    Action,
    Plan,
    Report,
    Round,
    SharedSettings,
    StateVersion,
)

# An ending gives up on its save only once this many holders have failed at it, or all have.
_WRITERS_TO_TRY = 3


def decide(rules: SharedSettings, round_: Round) -> Plan:
    reports = round_.reports
    plan = _with_state(Plan(Action.WAIT, members=reports), history.newest_mark(reports))
    all_leaving = all(report.leaving for report in reports)
    unbroken = history.cohort_is_present(reports)
    missing = history.unaccounted(rules, round_)
    if missing and not unbroken:  # Promise 6.
        if all_leaving:
            return _end(rules, plan, Action.STOP)
        reason = f"no word from {_names(missing)}, which may hold a later state"
        return _after_last_save(rules, replace(plan, reason=reason), Action.STOP)

    committed_term = max(
        [r.committed_term for r in reports] + [v.committed_term for v in round_.vacancies]
    )
    plan = _with_term(plan, committed_term, unbroken)
    if plan.corrupt:
        return replace(plan, action=Action.DISCARD)
    if any(report.failing for report in reports):
        return _after_last_save(rules, replace(plan, action=Action.CRASH), Action.CRASH)
    stored = max((r.stored for r in reports if r.stored is not None), default=None)
    if plan.mark is None or (stored is not None and stored > plan.mark.step):
        if all_leaving:
            return replace(plan, action=Action.STOP)
        return _restore(rules, plan, stored, begun=committed_term > 0)

    holders = _holders(plan)
    if plan.mark.step >= rules.steps or any(holder.exhausted for holder in holders):
        staying = [r.replica for r in reports if r.replica not in plan.holders and not r.leaving]
        if staying and all(holder.failed_saves and not holder.closed for holder in holders):
            donors = history.pick_donors(plan.holders, staying)  # Its host may be able to save.
            return replace(plan, action=Action.HEAL, donors=donors, ending=Action.FINISH)
        return _end(rules, plan, Action.FINISH)
    if all_leaving:
        return _end(rules, plan, Action.STOP)
    if joiners := [r.replica for r in reports if r.replica not in plan.holders]:
        plan = replace(plan, donors=history.pick_donors(plan.holders, joiners))
        return _commit_before_heal(rules, plan, holders) or replace(plan, action=Action.HEAL)
    if len(holders) < rules.min_replicas:
        reason = f"only {len(holders)} of the {rules.min_replicas} replicas"
        return replace(plan, reason=f"{reason} that min_replica_size asks for")
    return _train(rules, plan, holders)


def checkpoint_due(rules: SharedSettings, step: int) -> int:
    """The latest step up to `step` that should have a checkpoint, or zero."""
    if not rules.checkpoint_interval:
        return 0
    first = min(step, 1) if rules.checkpoint_first_step else 0
    return max(first, step - step % rules.checkpoint_interval)


def _names(replicas: Sequence[int]) -> str:
    return f"replica{'s' * (len(replicas) > 1)} {', '.join(map(str, replicas))}"


def _with_state(plan: Plan, mark: StateVersion | None) -> Plan:
    claimants = [report for report in plan.members if history.holds(report.mark, mark)]
    corrupt = history.outvoted(claimants)
    holders = [report for report in claimants if report.replica not in corrupt]
    return replace(
        plan,
        mark=mark,
        corrupt=corrupt,
        holders=tuple(holder.replica for holder in holders),
        saved=max((holder.saved for holder in holders), default=0),
    )


def _with_term(plan: Plan, committed_term: int, unbroken: bool) -> Plan:
    """Keeps the process group if all members still have it, or opens a term with a new one."""
    reports = plan.members
    members = history.digest([report.token for report in reports])
    term = max(report.term for report in reports)
    group = reports[0].group
    if unbroken and group and group.startswith(members) and all(r.group == group for r in reports):
        return replace(plan, term=term, group=group)
    # Quorum ids restart with the lighthouse, so the name is made from the members' own counters.
    attempt = history.digest([report.round for report in reports])
    return replace(plan, term=max(term, committed_term) + 1, group=f"{members}-{attempt}")


def _restore(rules: SharedSettings, plan: Plan, stored: int | None, begun: bool) -> Plan:
    if begun and stored is None:  # Promise 6.
        advice = (
            "Lower checkpoint.interval to save sooner"
            if rules.checkpoint_interval
            else "A job that writes checkpoints survives this"
        )
        reason = (
            "no replica holds a sound copy of the training state, and there is no checkpoint "
            f"to go back to. {advice}"
        )
        return replace(plan, action=Action.FAIL, reason=reason)
    # One replica starts the history and the rest heal from it, so all start from the same weights.
    origin = next(report.replica for report in plan.members if report.stored == stored)
    return replace(_with_state(plan, None), action=Action.RESTORE, actor=origin, stored=stored)


def _holders(plan: Plan) -> list[Report]:
    return [report for report in plan.members if report.replica in plan.holders]


def _end(rules: SharedSettings, plan: Plan, ending: Action) -> Plan:
    """The one way out of a job. The state is saved first, or given up on (promise 7)."""
    holders = _holders(plan)
    if not (rules.checkpoint_interval and holders):
        return replace(plan, action=ending)
    if errors := [holder.save_error for holder in holders if holder.closed == ending]:
        have_failed = sum(holder.failed_saves > 0 for holder in holders)
        if not all(errors) or have_failed >= min(len(holders), _WRITERS_TO_TRY):
            return replace(plan, action=ending, save_error=min(errors))
    elif errors := [holder.save_error for holder in holders if holder.pauses_saving]:
        return replace(plan, action=Action.HOLD, ending=ending, save_error=errors[0])
    return replace(plan, action=Action.SAVE, actor=_writer(holders), ending=ending)


def _after_last_save(rules: SharedSettings, plan: Plan, ending: Action) -> Plan:
    """Puts off a plan that lets replicas go until the state is saved, if no holder would stay."""
    if any(not (holder.leaving or holder.failing) for holder in _holders(plan)):
        return plan
    last = _end(rules, plan, ending)
    return replace(last, action=plan.action) if last.action is ending else last


def _writer(holders: Sequence[Report]) -> int:
    """Whoever is still writing also writes the next. After a failure, the holders take turns."""
    return min(holders, key=lambda holder: (not holder.saving, holder.failed_saves)).replica


def _commit_before_heal(
    rules: SharedSettings, plan: Plan, holders: Sequence[Report]
) -> Plan | None:
    """Hides the heal behind the next step, if one follows at once and it is worth doing."""
    if (
        rules.own_slot_only
        or len(holders) < rules.min_replicas
        or not any(holder.heals_behind for holder in holders)
        or any(member.leaving for member in plan.members)
    ):
        return None
    step = _train(rules, plan, holders)
    if step.action is Action.COMPUTE and step.shares:  # The step in hand lacks only lost slots.
        return replace(step, donors={})
    return step if step.action is Action.COMMIT and step.slots else None


def _train(rules: SharedSettings, plan: Plan, holders: Sequence[Report]) -> Plan:
    mark = plan.mark
    assert mark
    shares = accept_shares(holders)
    done = {slot for own in shares.values() for share in own for slot in share.slots}
    failures = Counter(slot for h in holders for slot in h.spoiled if slot not in done)
    for slot, count in sorted(failures.items()):
        if count > 1:
            reason = (
                f"step {mark.step + 1}, slot {slot}: the loss or the gradient is not finite, "
                "and was not when computed again"
            )
            return _end(rules, replace(plan, reason=reason), Action.FAIL)

    wanted = set(failures)
    if not (rules.shrink and done):
        wanted.update(wanted_slots(rules, plan.holders, mark.positions))
    avoid = {} if rules.own_slot_only else {holder.replica: holder.spoiled for holder in holders}
    plan = replace(plan, shares=shares, slots=assign_slots(wanted - done, plan.holders, avoid))

    is_unsaved = checkpoint_due(rules, mark.step) > max(plan.saved, *(h.saving for h in holders))
    is_retry = is_unsaved and any(holder.failed_saves for holder in holders)
    # Another try waits for the start of a step, since a save may void the writer's finished work.
    if is_unsaved and not (is_retry and (done or any(h.pauses_saving for h in holders))):
        return replace(plan, action=Action.SAVE, actor=_writer(holders))
    if plan.slots:
        return replace(plan, action=Action.COMPUTE)

    assert plan.group is not None
    outcome = history.next_mark(rules, mark, plan.term, plan.group, done)
    staying = [holder.replica for holder in holders if not holder.leaving]
    # The next step starts on this plan's word, unless the quorum must first look at its state.
    pause = (
        outcome.step >= rules.steps or checkpoint_due(rules, outcome.step) > mark.step or is_retry
    )
    ahead = [] if pause else wanted_slots(rules, staying, outcome.positions)
    if not rules.shrink:  # A joiner has the weights sooner than another could do a second slot.
        staying += plan.donors
    return replace(plan, action=Action.COMMIT, outcome=outcome, slots=assign_slots(ahead, staying))

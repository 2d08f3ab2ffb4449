"""Turns a round into a plan. All replicas run this on the same round, and get the same plan."""

from collections.abc import Sequence

from msgspec.structs import replace

from titan_elastic.protocol import divergence, history, links, saving
from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.messages import Ending, Roster, Round, SharedSettings
from titan_elastic.protocol.plans import (
    Commit,
    Compare,
    Compute,
    Convict,
    Donors,
    End,
    Heal,
    Plan,
    Quorum,
    Restore,
    Save,
    Search,
    Wait,
)
from titan_elastic.protocol.step import plan_step


def decide(settings: SharedSettings, round_: Round) -> Plan:
    """Returns what the replicas of the round do next. The first case that applies wins."""
    reports = round_.reports
    quorum = _find_holders(round_)
    all_are_leaving = all(report.is_leaving for report in reports)
    term_is_complete = history.term_is_complete(reports)

    # An absent replica may have trained on, and training here would drop its work (promise 6).
    unaccounted = history.unaccounted_replicas(round_)
    if unaccounted and not (term_is_complete or history.may_succeed(round_)):
        if all_are_leaving:
            return saving.save_then_end(settings, quorum, Ending.STOP)
        return _wait_for(settings, quorum, unaccounted)

    committed_term = round_.committed_term
    quorum = _with_term(quorum, round_, committed_term, term_is_complete)
    rollback = round_.rollback
    if rollback and rollback.spoils(history.newest_state_version(reports)):
        return Convict(quorum, convictions=(), rollback=rollback)
    if quorum.corrupt:
        return divergence.plan_discard(quorum, round_.divergence)
    if divergence.checksums_differ(quorum.holder_reports):  # Only some of them have voted.
        return Compare(quorum)
    if any(report.is_crashing for report in reports):
        return saving.save_if_no_holder_stays(settings, quorum, Ending.CRASH)

    state = quorum.state_version
    loadable = [report.loadable_step for report in reports if report.loadable_step is not None]
    loadable_step = max(loadable, default=None)
    is_of_use = settings.saves or not all_are_leaving
    if is_of_use and (plan_for_snapshot := _from_snapshot(round_, quorum, loadable_step)):
        return plan_for_snapshot
    if state is None or (loadable_step is not None and loadable_step > state.step):
        if all_are_leaving:
            return End(quorum, Ending.STOP)
        return _restore(settings, round_, quorum, loadable_step)
    if round_.divergence and divergence.keeps_recurring(round_.divergence):
        reason = divergence.explain(round_.divergence)
        return saving.save_then_end(settings, quorum, Ending.FAIL, reason)

    if state.step >= settings.steps or any(each.is_finished for each in quorum.holder_reports):
        return _finish(settings, quorum)
    if reason := max(each.cannot_train for each in quorum.holder_reports):
        return saving.save_then_end(settings, quorum, Ending.FAIL, reason)
    if all_are_leaving:
        return saving.save_then_end(settings, quorum, Ending.STOP)
    if plan_for_links := links.plan_probes(settings, quorum):
        return plan_for_links
    # Once a holder has left, there may be no majority to find a corrupt state among the rest.
    holders = quorum.holder_reports
    if any(each.is_leaving for each in holders) and divergence.lacks_a_checksum(holders):
        return Compare(quorum)
    if joiners := [report.replica for report in quorum.joiner_reports]:
        if divergence.lacks_a_checksum(
            quorum.holder_reports
        ):  # A corrupt state must not be copied.
            return Compare(quorum)
        donors = history.pick_donors(quorum.holders, joiners)
        return _train_beside_heal(settings, round_.roster, quorum, donors) or Heal(quorum, donors)
    if len(quorum.holders) < settings.min_replicas:
        if saving.is_requested(quorum):
            plan = plan_step(settings, round_.roster, quorum, donors={})
            if isinstance(plan, Compare | Save):
                return replace(plan, units={}) if isinstance(plan, Save) else plan
        count = f"only {len(quorum.holders)} of the {settings.min_replicas} replicas"
        return Wait(quorum, f"{count} that min_replica_size asks for")
    return plan_step(settings, round_.roster, quorum, donors={})


def _find_holders(round_: Round) -> Quorum:
    """Returns the quorum of the round, as yet without a term."""
    reports, rollback = round_.reports, round_.rollback
    unspoiled = [each for each in reports if not (rollback and rollback.spoils(each.state_version))]
    newest = history.newest_state_version(unspoiled)
    claimants = [each for each in reports if history.is_same_state(each.state_version, newest)]
    corrupt = divergence.corrupt(claimants, round_.divergence)
    holders = [report for report in claimants if report.replica not in corrupt]
    return Quorum(
        members=reports,
        state_version=newest,
        holders=tuple(holder.replica for holder in holders),
        corrupt=corrupt,
        saved_step=max((holder.saved_step for holder in holders), default=0),
    )


def _with_term(
    quorum: Quorum, round_: Round, committed_term: int, term_is_complete: bool
) -> Quorum:
    """Keeps the term if all members still have its process group, and otherwise opens a new one."""
    reports = quorum.members
    term = max(report.term for report in reports)
    members_digest = digest([report.incarnation_id for report in reports])
    name = reports[0].group_name or ""
    all_have_group = all(report.group_name == name for report in reports)
    record = round_.term_record
    began_here = record.epoch == round_.epoch
    if term_is_complete and all_have_group and began_here and name.startswith(members_digest):
        return replace(quorum, term=term, group_name=name)
    # Quorum ids restart with the lighthouse, so the members' own counters make the name unique.
    name = f"{members_digest}-{digest([report.round_number for report in reports])}"
    return replace(quorum, term=max(term, committed_term, record.term) + 1, group_name=name)


def _wait_for(settings: SharedSettings, quorum: Quorum, absent: Sequence[int]) -> Plan:
    """Returns a plan to wait. That lets leaving replicas go, so a final save may come first."""
    plan = saving.save_if_no_holder_stays(settings, quorum, Ending.STOP)
    if not isinstance(plan, End):
        return plan
    noun = "replica" if len(absent) == 1 else "replicas"
    reason = f"no word from {noun} {', '.join(map(str, absent))}, which may hold a later state"
    return Wait(quorum, reason, plan.save_error)


def _from_snapshot(round_: Round, quorum: Quorum, checkpoint_step: int | None) -> Plan | None:
    """Returns a plan that leads to a snapshot, if one may be newer than any other state."""
    state, rollback = quorum.state_version, round_.rollback
    if state and state.term >= round_.committed_term:
        return None
    searches = {each.replica: each.search for each in quorum.members if each.search}
    if any(search.term != quorum.term for search in searches.values()):
        return Search(quorum)
    best, plan = (state.term, state.step, True) if state else (0, 0, True), None
    for replica, search in searches.items():
        found = search.newest
        if (
            not found
            or found.step <= (checkpoint_step or 0)
            or (rollback and rollback.spoils(found))
        ):
            continue
        if (found.term, found.step, search.is_near) > best:
            best = found.term, found.step, search.is_near
            plan = Restore(_without_holders(quorum), replica, checkpoint_step, found)
    return plan


def _without_holders(quorum: Quorum) -> Quorum:
    """Any state in memory is older than the one to load, so nobody counts as a holder."""
    return Quorum(quorum.members, quorum.term, quorum.group_name)


def _restore(
    settings: SharedSettings, round_: Round, quorum: Quorum, checkpoint_step: int | None
) -> Plan:
    """Returns a plan to start a history, unless that would silently start training over."""
    if round_.committed_term and checkpoint_step is None:
        if saving_step := max(member.saving_step for member in quorum.members):
            return Wait(quorum, f"the checkpoint of step {saving_step} is still being written")
        reason = (
            "no replica holds a sound copy of the training state, and there is no checkpoint "
            "to go back to"
        )
        if round_.divergence and round_.divergence.is_dispute:
            reason = f"{divergence.explain(round_.divergence)}. So {reason}"
        if not settings.saves:
            reason += ". A job that writes checkpoints survives this"
        return End(quorum, Ending.FAIL, reason)
    loader = next(each for each in quorum.members if each.loadable_step == checkpoint_step)
    return Restore(_without_holders(quorum), loader.replica, checkpoint_step)


def _finish(settings: SharedSettings, quorum: Quorum) -> Plan:
    """Returns the way to finish. If no holder can save, a joiner is healed so that it can try."""
    joiners = [report.replica for report in quorum.joiner_reports if not report.is_leaving]
    no_holder_can_save = all(
        holder.failed_saves and not holder.final_save_done for holder in quorum.holder_reports
    )
    if joiners and no_holder_can_save:
        return Heal(quorum, history.pick_donors(quorum.holders, joiners), Ending.FINISH)
    return saving.save_then_end(settings, quorum, Ending.FINISH)


def _train_beside_heal(
    settings: SharedSettings, roster: Roster, quorum: Quorum, donors: Donors
) -> Plan | None:
    """Returns a plan that leads to a heal in the background, or None if training should pause.

    Such a heal begins right after a commit, and needs a next step that follows at once.
    """
    if (
        settings.own_slot_only
        or len(quorum.holders) < settings.min_replicas
        or not any(holder.prefers_background_heal for holder in quorum.holder_reports)
        or any(member.is_leaving for member in quorum.members)
    ):
        return None
    plan = plan_step(settings, roster, quorum, donors)
    if isinstance(plan, Compute) and plan.contributions:  # The step lacks only the lost units.
        return plan
    if isinstance(plan, Commit) and plan.units:
        return plan
    return None

"""Finds out which replicas and which state are the job's, and whether a quorum may train on.

These functions keep promises 1, 5, 6 and 8. A quorum may train if one of three things is true:

- There are no `unaccounted_replicas`: each is present or known to be dead.
- `term_is_complete`: all replicas that could have trained on from the newest term are present.
- `may_succeed`: the lighthouse has moved, and the newest term cannot go on at the old one.

The second lets the survivors go on when a host is cut off and nobody can know whether it is dead.
`Member.observe` explains why two sides of a partition cannot both use it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.messages import Members, Report, Round, SharedSettings, StateVersion
from titan_elastic.protocol.plans import Commit, Donors, Plan, Quorum

_MAX_DONORS = 4


def admitted(reports: Sequence[Report]) -> tuple[Report, ...]:
    """Returns the reports that have the job's config.

    That is the config with which the most replicas hold a state. A tie goes to the config with the
    latest step, then to the one with the most replicas, and then to that of the lowest replica.
    """
    by_config: dict[str, list[Report]] = defaultdict(list)
    for report in reports:
        by_config[report.config_digest].append(report)

    def precedence(group: list[Report]) -> tuple[int, int, int, int]:
        steps = [report.state_version.step for report in group if report.state_version]
        return len(steps), max(steps, default=0), len(group), -group[0].replica

    return tuple(max(by_config.values(), key=precedence))


def is_settled(round_: Round, members: Sequence[Report]) -> bool:
    """Returns whether the config of `members` stays the job's, whichever replicas come later."""
    has_begun = any(member.state_version for member in members)
    is_majority = 2 * len(members) > max(member.roster for member in members).numbers
    return has_begun or is_majority or not unaccounted_replicas(round_)


def next_state_version(
    settings: SharedSettings, quorum: Quorum, slots: Collection[int]
) -> StateVersion:
    """Returns the version that results if the quorum commits a step on these slots."""
    before = quorum.state_version
    assert before and quorum.group_name
    return StateVersion(
        term=quorum.term,
        step=min(before.step + settings.steps_per_commit, settings.steps),
        # The group's name counts because two attempts at one step may round differently.
        lineage=digest(before.lineage, quorum.group_name, sorted(slots)),
    )


def describe_members(incarnation_ids: Mapping[int, str]) -> Members:
    """Returns the short form of these incarnations, which are given by replica."""
    replicas = sorted(incarnation_ids)
    starts = [replica for replica in replicas if replica - 1 not in incarnation_ids]
    stops = [replica + 1 for replica in replicas if replica + 1 not in incarnation_ids]
    ids = [incarnation_ids[replica] for replica in replicas]
    return Members(tuple(zip(starts, stops, strict=True)), digest(ids))


def term_is_complete(reports: Sequence[Report]) -> bool:
    """Returns whether all who could have trained on from the newest term are here, so none has."""
    newest = max(report.term for report in reports)
    present = {report.replica: report.incarnation_id for report in reports}

    def are_present(members: Members) -> bool:
        ids = [present.get(replica) for run in members.ranges for replica in range(*run)]
        return digest(ids) == members.digest

    claims = {report.term_members for report in reports if report.term == newest}
    recorded = max(report.term_record.term for report in reports)
    return newest >= max(recorded, 1) and any(map(are_present, claims))


def may_succeed(round_: Round) -> bool:
    """Returns whether the replicas that have reached a new lighthouse may go on without the rest.

    They may if one of them has been in every term from its last commit up to the recorded one. None
    of those terms can train without it, and it never returns to the old lighthouse. The rest may
    try for a new term there, but only one side can replace the record.
    """
    record = round_.term_record
    return round_.epoch > record.epoch and any(
        report.was_in_every_term and report.term == record.term for report in round_.reports
    )


def unaccounted_replicas(round_: Round) -> list[int]:
    """Returns the replicas that are neither present nor known to be dead."""
    known = {report.replica for report in round_.reports}
    epoch = round_.term_record.epoch
    known.update(notice.replica for notice in round_.death_notices if notice.epoch >= epoch)
    return [replica for replica in range(round_.roster.numbers) if replica not in known]


def is_steady(round_: Round, plan: Plan) -> bool:
    """Returns whether the next round can do without the lighthouse.

    Nobody may be about to leave or to come. An absent replica with no death notice may come at any
    time, while the controller announces one that has had a notice.
    """
    if plan.quorum.joiner_reports or any(report.is_leaving for report in round_.reports):
        return False
    if not isinstance(plan, Commit):  # At the lighthouse, nothing shows that all have got it.
        return round_.quorum_id is None
    return bool(plan.units) and (round_.quorum_id is None or not unaccounted_replicas(round_))


def may_meet_in_group(last: Quorum, report: Report) -> bool:
    """Returns whether a member of a steady round may take its next report to the group.

    One that has moved to a new lighthouse must not, since `may_succeed` counts on that.
    """
    return (
        report.group_name == last.group_name
        and report.epoch == report.term_record.epoch
        and not (report.is_leaving or report.is_crashing)
    )


def newest_state_version(reports: Sequence[Report]) -> StateVersion | None:
    """Returns the state of the latest term, and within it that of the latest step."""
    versions = [report.state_version for report in reports if report.state_version]
    return max(versions, key=lambda version: (version.term, version.step), default=None)


def is_same_state(held: StateVersion | None, wanted: StateVersion | None) -> bool:
    """Compares two states by lineage. Equal steps would not do: a step can be committed twice."""
    return held is not None and wanted is not None and held.lineage == wanted.lineage


def pick_donors(holders: Sequence[int], joiners: Sequence[int]) -> Donors:
    """Deals the holders out to the joiners.

    A donor serves one joiner in a round. With more joiners than holders, the number of holders
    therefore doubles in each round until all are served.
    """
    served = joiners[: len(holders)]
    return {
        joiner: tuple(holders[index :: len(served)][:_MAX_DONORS])
        for index, joiner in enumerate(served)
    }

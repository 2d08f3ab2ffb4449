"""Which replicas of a round belong to the job (promise 8)."""

from collections import defaultdict
from collections.abc import Sequence

from titan_elastic.protocol.history import unaccounted
from titan_elastic.protocol.messages import Report, Round, SharedSettings


def admitted(reports: Sequence[Report]) -> tuple[Report, ...]:
    """Returns the reports that have the job's settings.

    Those are the settings of the replicas that hold a state. If several kinds do, or none, they
    are those of the largest such group, and then those of the lowest replica.
    """
    by_settings: dict[str, list[Report]] = defaultdict(list)
    for report in reports:
        by_settings[report.settings].append(report)

    def claim(group: list[Report]) -> tuple[int, int, int, int]:
        steps = [report.mark.step for report in group if report.mark]
        return len(steps), max(steps, default=0), len(group), -group[0].replica

    return tuple(max(by_settings.values(), key=claim))


def is_settled(rules: SharedSettings, round_: Round, members: Sequence[Report]) -> bool:
    """Returns whether the settings of `members` are the job's, whoever may yet come."""
    has_begun = any(member.mark for member in members)
    return has_begun or 2 * len(members) > rules.group_size or not unaccounted(rules, round_)

"""Decides which replicas of a round belong to the job, by their configs (promise 8)."""

from collections import defaultdict
from collections.abc import Sequence

from titan_elastic.protocol.history import unaccounted_replicas
from titan_elastic.protocol.messages import Report, Round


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

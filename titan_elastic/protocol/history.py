"""Which state is the job's, and whether a quorum may go on from it (promises 1, 5 and 6)."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence

from titan_elastic.protocol.messages import Report, Round, SharedSettings, StateVersion

_MAX_DONORS = 4


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def digest_number(*parts: object) -> int:
    """Returns 48 bits of the digest, few enough for a float64 to carry exactly."""
    return int(digest(*parts)[:12], 16)


def next_mark(
    rules: SharedSettings, mark: StateVersion, term: int, group: str, slots: Collection[int]
) -> StateVersion:
    # The group is hashed in because two attempts at one step may round differently.
    return StateVersion(
        term=term,
        step=min(mark.step + rules.stride, rules.steps),
        lineage=digest(mark.lineage, group, sorted(slots)),
        positions=tuple(at + (slot in slots) for slot, at in enumerate(mark.positions)),
    )


def cohort_is_present(reports: Sequence[Report]) -> bool:
    """True if all who could have gone on from the newest term are here, so none has."""
    newest = max(report.term for report in reports)
    present = {report.token for report in reports}
    return newest > 0 and any(r.term == newest and present.issuperset(r.cohort) for r in reports)


def unaccounted(rules: SharedSettings, round_: Round) -> list[int]:
    """Replicas that are neither here nor known to be dead, and so may hold a later state."""
    known = {r.replica for r in round_.reports} | {v.replica for v in round_.vacancies}
    return [replica for replica in range(rules.group_size) if replica not in known]


def newest_mark(reports: Sequence[Report]) -> StateVersion | None:
    marks = [report.mark for report in reports if report.mark]
    return max(marks, key=lambda mark: (mark.term, mark.step), default=None)


def holds(held: StateVersion | None, wanted: StateVersion | None) -> bool:
    """The lineage check. The step alone will not do: a step may have been committed twice."""
    return held is not None and wanted is not None and held.lineage == wanted.lineage


def outvoted(holders: Sequence[Report]) -> tuple[int, ...]:
    """Holders whose checksum is not that of a strict majority. All of them if there is none."""
    votes = Counter(holder.checksum for holder in holders if holder.checksum is not None)
    if len(votes) < 2:
        return ()
    [(winner, count)] = votes.most_common(1)
    if 2 * count <= votes.total():
        return tuple(holder.replica for holder in holders)
    return tuple(h.replica for h in holders if h.checksum not in (winner, None))


def pick_donors(holders: Sequence[int], joiners: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """A donor serves one joiner a round, so the holders double until all are served."""
    served = joiners[: len(holders)]
    return {
        joiner: tuple(holders[index :: len(served)][:_MAX_DONORS])
        for index, joiner in enumerate(served)
    }

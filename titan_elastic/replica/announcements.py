"""Tells the controller of a replica's commits and waits."""

from titan_elastic.ipc.trainer_messages import Committed, Waiting
from titan_elastic.protocol import plans
from titan_elastic.replica.algorithms.base import step_stats
from titan_elastic.replica.context import RankContext

# A wait is reported to the user once it has lasted this many rounds.
_ROUNDS_BEFORE_REPORTING_A_WAIT = 50


class Announcements:
    def __init__(self, context: RankContext, final_save_timeout: float) -> None:
        self._context = context
        self._final_save_timeout = final_save_timeout
        self._rounds_waited = 0

    def commit(self, plan: plans.Commit, slot_seconds: float) -> None:
        """Reports a step that has been applied."""
        stats, holders = step_stats(plan), plan.quorum.holders
        # One that is too slow to get work repeats its last time, so that it can still be moved.
        slow = [each.replica for each in plan.quorum.holder_reports if each.slowness > 1]
        is_timed = self._context.replica in (*plan.contributions, *slow)
        self._context.send_from_rank_0(
            Committed(
                term=plan.quorum.term,
                step=stats.step,
                previous_step=stats.previous_step,
                lineage=plan.outcome.lineage,
                loss=stats.loss,
                tokens=stats.tokens,
                replicas=holders,
                slots=plan.slots,
                slot_seconds=slot_seconds if is_timed else 0.0,
                units=tuple(
                    sum(len(each.units) for each in plan.contributions.get(holder, ()))
                    for holder in holders
                ),
            )
        )

    def wait(self, plan: plans.Plan, step: int) -> None:
        """Tells the user, once, why training stands still. Call it for every plan."""
        is_waiting = isinstance(plan, plans.Wait | plans.Hold)
        self._rounds_waited = self._rounds_waited + 1 if is_waiting else 0
        match plan:
            case plans.Hold() if self._rounds_waited == 1:
                reason = (
                    f"step {step} is not saved: {plan.save_error}. It stays in memory and is "
                    f"tried again, for {self._final_save_timeout:g} s in all"
                )
                self._context.send_from_rank_0(Waiting(reason))
            case plans.Wait() if self._rounds_waited == _ROUNDS_BEFORE_REPORTING_A_WAIT:
                self._context.send_from_rank_0(Waiting(plan.reason))

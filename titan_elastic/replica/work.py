"""Reads and computes the work units that a plan deals to this replica."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from titan_elastic.ipc.trainer_messages import NotFinite
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.deal import passes
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Contribution
from titan_elastic.protocol.plans import Commit, Train
from titan_elastic.replica.algorithms.base import Algorithm, PassResult
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import Batch
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.finished_gradients import FinishedGradients
from titan_elastic.replica.overlap import EarlySum, Overlap
from titan_elastic.replica.seeds import Seeder
from titan_elastic.replica.tensors import all_finite
from titan_elastic.replica.transfers import Transfers

# What a rank tells the others in place of its number of batches.
_READ_FAILED = -2
_NOT_SHIPPED = -1


@dataclass(eq=False)
class Work:
    """Computes units, keeps their tensors in `finished`, and tells the member of them.

    It computes consecutive units of one slot in one *pass*, which adds their gradients up.
    """

    context: RankContext
    member: Member
    streams: SlotStreams
    algorithm: Algorithm
    injector: FaultInjector
    seeder: Seeder
    transfers: Transfers
    overlap: Overlap | None
    # Takes the seconds that a pass has waited for its batches.
    count_loading_time: Callable[[float], None]

    def __post_init__(self) -> None:
        self.finished = FinishedGradients(self.context.heartbeat)
        # How long a whole slot takes, at the pace of the last pass.
        self.slot_seconds = 0.0

    def compute(self, plan: Train) -> None:
        """Computes this replica's units of the plan. Call it on all ranks.

        It leaves out those whose batches are not here. The next plan deals them again.
        """
        member, settings = self.member, self.member.settings
        overlapped = plan if isinstance(plan, Commit) and plan.overlaps else None
        is_retry = not isinstance(plan, Commit) and any(
            holder.non_finite_units for holder in plan.quorum.holder_reports
        )
        for units in passes(settings, plan.units.get(self.context.replica, ())):
            if batches := self._read(units):
                self._compute_pass(units, batches, overlapped, is_retry)
            elif overlapped:
                self.transfers.leave_group()  # Or the others would wait for this gradient.
            if member.is_finished and not batches:
                return

    def _read(self, units: tuple[int, ...]) -> list[Batch]:
        """Returns nothing if any rank lacks its batches. If one rank cannot read, all raise."""
        intra_replica, settings = self.context.intra_replica, self.member.settings
        count, started = self.algorithm.batch_count(self.member.step), time.monotonic()
        try:
            with self.context.heartbeat(Phase.LOAD):
                self.injector.inject_due("load", self.member.step + 1)
                batches = self.streams.read(settings.slot_of(units[0]), count)
        except Exception:
            intra_replica.gather(_READ_FAILED)
            raise
        self.count_loading_time(time.monotonic() - started)
        [counts] = intra_replica.gather(_NOT_SHIPPED if batches is None else len(batches))
        if _READ_FAILED in counts:
            raise dist.DistError(f"rank {counts.index(_READ_FAILED)} could not read its data")
        if batches is None or _NOT_SHIPPED in counts:
            return []
        if min(counts) < count:
            self.member.is_finished = True
            return []
        in_a_unit = count // settings.units_per_slot
        return batches[units[0] % settings.units_per_slot * in_a_unit :][: len(units) * in_a_unit]

    def _compute_pass(
        self,
        units: tuple[int, ...],
        batches: list[Batch],
        overlapped: Commit | None,
        is_retry: bool,
    ) -> None:
        member, step = self.member, self.member.step + 1
        self.finished.keep_only(member.contributions)
        self.finished.move_to_host()
        early_sum = self.overlap.begin(overlapped) if self.overlap and overlapped else None
        try:
            result = self._run_engine(units, batches, early_sum)
        except Exception:
            if early_sum:
                early_sum.abandon()
            raise
        sum_of = 0
        if self.overlap and early_sum and overlapped:
            has_worked = self.transfers.end_early_sum(overlapped, early_sum, result.tensors)
            self.overlap.add_outcome(has_worked)
            if has_worked:
                sum_of = len(overlapped.units)
            elif not self.context.intra_replica.all(early_sum.is_gradient_intact):
                return
        with self.context.heartbeat(Phase.EXCHANGE):
            may_spoil = not (is_retry or member.non_finite_units)
            self.injector.inject_due("compute", step, result.tensors if may_spoil else None)
            contribution = self._add_up_ranks(units, result, sum_of)
        if contribution:
            member.add_contribution(contribution, merge=self.algorithm.merges_passes)
            self.finished.add(member.contributions[-1], units, result.tensors)
        elif not sum_of:  # In a sum it may be anybody's fault. The next try has no overlap.
            member.non_finite_units += units
            self.context.send_from_rank_0(NotFinite(step, member.settings.slot_of(units[0])))

    def _run_engine(
        self, units: tuple[int, ...], batches: list[Batch], early_sum: EarlySum | None
    ) -> PassResult:
        """Runs the forward and backward passes, with a seed for each unit, and times them."""
        member, state = self.member, self.member.state_version
        assert state
        in_a_unit = len(batches) // len(units)

        def before_microbatch(index: int) -> None:
            # A pass may have many more units than those by which the hang timeout was set.
            self.context.heartbeat.note_progress()
            if index % in_a_unit == 0:
                self.seeder.seed_unit(state, units[index // in_a_unit])
            if early_sum and index == len(batches) - 1:
                early_sum.watch_gradients()

        started = time.monotonic()
        with self.context.heartbeat(Phase.COMPUTE):
            self.seeder.seed_unit(state, units[0])  # A user's `train_step` may draw numbers first.
            result = self.algorithm.compute(state.step, batches, before_microbatch)
            self.injector.inject_due("compute", state.step + 1)
        seconds = time.monotonic() - started
        self.slot_seconds = seconds * member.settings.units_per_slot / len(units)
        member.pace.add_pass(seconds, len(units))
        return result

    def _add_up_ranks(
        self, units: tuple[int, ...], result: PassResult, sum_of: int
    ) -> Contribution | None:
        """Returns the whole replica's contribution, or None if any rank's part is not finite."""
        totals, slot = result.totals, self.member.settings.slot_of(units[0])
        is_finite = all_finite(tensor for tensor in result.tensors if tensor is not None)
        by_rank = self.context.intra_replica.gather(
            is_finite and math.isfinite(totals.loss_sum),
            totals.tokens,
            totals.valid_tokens,
            totals.loss_sum,
            totals.mean_loss,
            len(self.streams.cursor_after(slot)),
        )
        are_finite, tokens, valid_tokens, loss_sums, mean_losses, cursor_sizes = by_rank
        if not all(are_finite):
            return None
        return Contribution(
            units=units,
            tokens=round(sum(tokens)),
            valid_tokens=round(sum(valid_tokens)),
            loss_sum=sum(loss_sums),
            max_loss=max(mean_losses),
            cursor_bytes=int(max(cursor_sizes)),
            sum_of=sum_of,
        )

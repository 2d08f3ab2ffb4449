"""Reads and computes the work units that a plan deals to this replica."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch.distributed as dist

from titan_elastic.ipc.trainer_messages import NotFinite
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.deal import passes
from titan_elastic.protocol.digest import digest_number
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import AuditResult, Contribution
from titan_elastic.protocol.plans import Audit, Commit, Compute, Save, Train
from titan_elastic.protocol.spikes import Spikes
from titan_elastic.replica.algorithms.base import Algorithm, PassResult
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import Batch
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.finished_gradients import FinishedGradients
from titan_elastic.replica.overlap import EarlySum, Overlap
from titan_elastic.replica.seeds import Seeder
from titan_elastic.replica.tensors import all_finite, positional_digest, squared_norm
from titan_elastic.replica.transfers import Transfers

# What a rank tells the others in place of its number of batches.
_READ_FAILED = -2
_NOT_SHIPPED = -1
# By unit, in order, the batches of one pass. A unit that is left out has none.
_Batches = dict[int, list[Batch]]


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
    # Takes the step, the unit and the batches of a unit that is left out.
    keep_skipped: Callable[[int, int, list[Batch]], None]

    def __post_init__(self) -> None:
        self.finished = FinishedGradients(self.context.heartbeat)
        # How long a whole slot takes, at the pace of the last pass.
        self.slot_seconds = 0.0
        self._spikes = Spikes()
        # This rank's loss in the last pass that had these units.
        self._own_loss_sums: dict[tuple[int, ...], float] = {}

    def compute(self, plan: Train) -> None:
        """Computes this replica's units of the plan. Call it on all ranks.

        It leaves out those whose batches are not here. The next plan deals them again.
        """
        member, settings = self.member, self.member.settings
        overlapped = plan if isinstance(plan, Commit) and plan.overlaps else None
        is_retry = not isinstance(plan, Commit) and any(
            holder.non_finite_units or holder.bad_units for holder in plan.quorum.holder_reports
        )
        skipped = plan.skipped if isinstance(plan, Compute | Save) else ()
        for units in passes(settings, plan.units.get(self.context.replica, ())):
            if batches := self._read(units):
                self._compute_pass(self._leave_out(batches, skipped), overlapped, is_retry)
            elif overlapped:
                self.transfers.leave_group()  # Or the others would wait for this gradient.
            if member.is_finished and not batches:
                return

    def audit(self, plan: Audit) -> None:
        """Adds this replica's result for the plan's check to its next report, if it has a check."""
        member, units = self.member, plan.checks.get(self.context.replica)
        if units is None:
            return
        own = next((each for each in member.contributions if each.units == units), None)
        is_latest = own is None or own is member.contributions[-1]
        is_first_result = all(each.units != units for each in member.audit_results)
        if own and is_first_result and (is_latest or own.is_spike):
            tensors, loss_sum = self.finished.tensors[units], self._own_loss_sums[units]
        elif batches := self._read(units):
            result = self._compute_apart(_without(batches, plan.skipped))
            tensors, loss_sum, is_latest = result.tensors, result.totals.loss_sum, True
        else:
            return
        with self.context.heartbeat(Phase.EXCHANGE):
            own_digest = positional_digest(tensor for tensor in tensors if tensor is not None)
        digests, losses = self.context.intra_replica.gather(own_digest, digest_number(loss_sum))
        gradient = digest_number([int(each) for each in digests])
        member.audit_results.append(
            AuditResult(units, gradient, tuple(map(int, losses)), is_latest)
        )

    def _read(self, units: tuple[int, ...]) -> _Batches:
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
            return {}
        if min(counts) < count:
            self.member.is_finished = True
            return {}
        size, first = (
            count // settings.units_per_slot,
            units[0] - units[0] % settings.units_per_slot,
        )
        return {unit: batches[(unit - first) * size :][:size] for unit in units}

    def _leave_out(self, batches: _Batches, skipped: Collection[int]) -> _Batches:
        """Empties the skipped units, and keeps their batches in a file for the user."""
        for unit in batches.keys() & set(skipped):
            self.keep_skipped(self.member.step + 1, unit, batches[unit])
        return _without(batches, skipped)

    def _compute_pass(self, batches: _Batches, overlapped: Commit | None, is_retry: bool) -> None:
        member, step, units = self.member, self.member.step + 1, tuple(batches)
        self.finished.keep_only(member.contributions)
        self.finished.move_to_host()
        early_sum = self.overlap.begin(overlapped) if self.overlap and overlapped else None
        try:
            result = self._run_engine(batches, early_sum)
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
            may_spoil = not (is_retry or member.non_finite_units or member.bad_units)
            self.injector.inject_due("compute", step, result.tensors if may_spoil else None)
            contribution = self._add_up_ranks(batches, result, sum_of)
        if contribution:
            member.add_contribution(contribution, merge=self.algorithm.merges_passes)
            self.finished.add(member.contributions[-1], units, result.tensors)
            self._own_loss_sums[units] = result.totals.loss_sum
        elif not sum_of:  # In a sum it may be anybody's fault. The next try has no overlap.
            del result  # The search for a bad batch needs its memory.
            self.context.send_from_rank_0(NotFinite(step, member.settings.slot_of(units[0])))
            computed = [unit for unit in units if batches[unit]]
            if member.settings.max_skipped_batches and (bad := self._bad_units(batches, computed)):
                member.bad_units += bad
            else:
                member.non_finite_units += computed

    def _bad_units(self, batches: _Batches, computed: list[int]) -> list[int]:
        """Returns those units of a failed pass that are not finite by themselves."""
        if len(computed) == 1:
            return computed
        on_all_ranks = self.context.intra_replica.all
        return [
            unit
            for unit in computed
            if not on_all_ranks(_is_finite(self._compute_apart({unit: batches[unit]})))
        ]

    def _compute_apart(self, batches: _Batches) -> PassResult:
        """Computes a pass whose gradient is only looked at."""
        self.finished.move_to_host()
        return self._run_engine(batches, early_sum=None)

    def _run_engine(self, by_unit: _Batches, early_sum: EarlySum | None) -> PassResult:
        """Runs the forward and backward passes, with a seed for each unit, and times them."""
        member, state = self.member, self.member.state_version
        assert state
        if not (units := [unit for unit, own in by_unit.items() if own]):
            return self.algorithm.compute(state.step, [], lambda index: None)
        batches = [batch for own in by_unit.values() for batch in own]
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
        return self.injector.falsify(state.step + 1, units, result)

    def _add_up_ranks(
        self, batches: _Batches, result: PassResult, sum_of: int
    ) -> Contribution | None:
        """Returns the whole replica's contribution, or None if any rank's part is not finite."""
        settings, totals, units = self.member.settings, result.totals, tuple(batches)
        slot, skipped = settings.slot_of(units[0]), tuple(u for u in units if not batches[u])
        tensors = [tensor for tensor in result.tensors if tensor is not None]
        *by_rank, squares = self.context.intra_replica.gather(
            _is_finite(result),
            totals.tokens,
            totals.valid_tokens,
            totals.loss_sum,
            totals.mean_loss,
            len(self.streams.cursor_after(slot)),
            squared_norm(tensors) if settings.audit_interval else 0.0,
        )
        are_finite, tokens, valid_tokens, loss_sums, mean_losses, cursor_sizes = by_rank
        if not all(are_finite):
            return None
        # An audit of a pass that has computed nothing would vouch for any device.
        computed, is_spike = len(units) - len(skipped), False
        if settings.audit_interval and computed and any(valid_tokens):
            mean_loss = sum(loss_sums) / sum(valid_tokens)
            is_spike = self._spikes.add(computed, mean_loss, math.sqrt(sum(squares)))
        return Contribution(
            units=units,
            tokens=round(sum(tokens)),
            valid_tokens=round(sum(valid_tokens)),
            loss_sum=sum(loss_sums),
            max_loss=max(mean_losses),
            cursor_bytes=int(max(cursor_sizes)),
            sum_of=sum_of,
            skipped=skipped,
            is_spike=is_spike,
        )


def _without(batches: _Batches, skipped: Collection[int]) -> _Batches:
    return {unit: [] if unit in skipped else own for unit, own in batches.items()}


def _is_finite(result: PassResult) -> bool:
    tensors = (tensor for tensor in result.tensors if tensor is not None)
    return all_finite(tensors) and math.isfinite(result.totals.loss_sum)

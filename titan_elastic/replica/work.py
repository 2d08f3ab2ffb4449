"""Reads and computes the work units that a plan deals to this replica."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from msgspec.structs import replace

from titan_elastic.ipc.trainer_messages import NotFinite
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.audits import GROSS_SPIKE
from titan_elastic.protocol.deal import passes
from titan_elastic.protocol.digest import digest_number
from titan_elastic.protocol.ledger import pass_size
from titan_elastic.protocol.messages import AuditResult, Contribution, StateVersion
from titan_elastic.protocol.plans import Audit, Commit, Compute, Save, Train
from titan_elastic.replica.algorithms.base import PassResult
from titan_elastic.replica.comm.reduce import buffer_budget
from titan_elastic.replica.context import SessionParts
from titan_elastic.replica.engine import Batch, CannotTrain, Note
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.generators import States
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.kept_rows import KeptRows
from titan_elastic.replica.overlap import EarlySum, Overlap
from titan_elastic.replica.seeds import Seeder
from titan_elastic.replica.surveys import Survey, run_surveys
from titan_elastic.replica.tensors import Digest, OptionalTensors, sketch, squared_norm, to_host
from titan_elastic.replica.transfers import Transfers

# What a rank tells the others in place of its number of batches.
_READ_FAILED = -2
_NOT_SHIPPED = -1
# By unit, in order, the batches of one pass. A unit that is left out has none.
_Batches = dict[int, list[Batch]]
# The square of a norm overflows float32 from 2e19 on. This leaves room for a step with few tokens.
_LARGEST_NORM = 1e15
_HUGE = 1e30
_PIECE_BYTES = 64 << 20


class _Outdated(BaseException):
    """Leaves a pass before its first microbatch, past a user's `except Exception`."""


class _Check(Enum):
    """Whether a pass looks at the trainer's steering when it comes to its first microbatch."""

    NONE, FIRST, ONLY = auto(), auto(), auto()


class _Totals(NamedTuple):
    """The figures of a pass, over all ranks."""

    tokens: float
    valid_tokens: float
    loss_sum: float
    max_loss: float
    # As in `PassSize`.
    unit_loss: float
    norm: float
    # Whether the loss is finite, and the norm of a whole step of such gradients would be.
    is_finite: bool
    cursor_bytes: int


class Work:
    """Computes units, keeps their tensors in `finished`, and tells the member of them.

    It computes consecutive units of one slot in one *pass*, which adds their gradients up.
    """

    def __init__(
        self,
        parts: SessionParts,
        transfers: Transfers,
        injector: FaultInjector,
        seeder: Seeder,
        overlap: Overlap | None,
        has_divisors: bool,
        round_surveys: Callable[[], list[Survey]],
    ) -> None:
        """The last pass before a round runs `round_surveys` together with its own."""
        self._round_surveys = round_surveys
        self.context, self.member, self.engine = parts.context, parts.member, parts.engine
        self.algorithm, self.streams = parts.algorithm, parts.streams
        self.transfers, self.injector = transfers, injector
        self.seeder, self.overlap = seeder, overlap
        self._has_divisors, self._kept_rows = has_divisors, KeptRows(parts)
        # The batches that this replica has read for the step in hand, and the state before that.
        self._batches: _Batches = {}
        self._batches_follow: StateVersion | None = None
        # By unit, the engine's note on this replica's last pass over it.
        self.notes: dict[int, Note] = {}
        # As in the `EarlyOutcome` of the last sum that was overlapped.
        self.early_cursors: dict[int, bytes] | None = None
        self.finished = FinishedGradients(self.context.heartbeat)
        # How long a whole slot of the largest step takes, at the pace of the last pass.
        self.slot_seconds = 0.0
        # Those of the first pass that the trainer's steering has outdated.
        self._outdated: _Batches = {}

    def compute(self, plan: Train) -> None:
        """Computes this replica's units of the plan. Call it on all ranks.

        It leaves out those whose batches are not here. The next plan deals them again.
        """
        member, settings = self.member, self.member.settings
        if self._outdated and plan.units.get(self.context.replica):
            # Learns the step's steering before the read, or each change would cost a seek.
            with self._noting_refusal(), suppress(_Outdated):
                self._run_engine(self._outdated, None, _Check.ONLY)
        if self._has_divisors and not self._learn_counts(plan):
            return self._count(plan)
        skipped = plan.skipped if isinstance(plan, Compute | Save) else ()
        groups = passes(settings, plan.units.get(self.context.replica, ()))
        for units in groups:
            is_over = member.is_finished or member.cannot_train
            if batches := {} if is_over else self._read(units):
                with self._noting_refusal():
                    self._compute_pass(self._leave_out(batches, skipped), plan, units == groups[-1])
            elif _overlapped(plan):
                self.transfers.leave_group()  # Or the others would wait for this gradient.
            if member.is_finished and not batches:
                return

    def audit(self, plan: Audit) -> None:
        """Adds this replica's result for the plan's check to its next report, if it has a check."""
        units = plan.checks.get(self.context.replica)
        if self._has_divisors:
            self._learn_counts(plan)
        if units and (batches := self._read(units)):
            with self._noting_refusal():
                result = self._compute_apart(batches)
                height = self._height(len(units), self._add_up_ranks(units, result))
                self.member.add_audit_result(self._audit_result(units, result, height))

    def end_step(self, plan: Commit, has_spike: bool) -> None:
        """Call once a commit is applied."""
        if has_spike and self._batches_follow == plan.quorum.state_version:
            self._kept_rows.keep_spike(plan, self._batches)
        self._batches, size = {}, self.member.settings.batches.size
        if (times := size(plan.outcome.step + 1) / size(plan.outcome.step)) > 1:
            self.context.heartbeat.expect_longer(times)

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except CannotTrain as error:
            self.member.refuse_step(str(error))
            if self.overlap:
                self.transfers.leave_group()  # Or the others would wait for this gradient.

    def _learn_counts(self, plan: Train) -> bool:
        """Tells the engine the token counts of the plan's step. Returns False if some are lacking.

        A loss's single divisor can be corrected after the sum. With several, their ratios must be
        known before the backward pass. So such a step has one round more, which shares the counts.
        """
        if isinstance(plan, Commit):  # Its reports are about the step before.
            return False
        member = self.member
        for holder in plan.quorum.holder_reports:
            member.add_token_counts(holder.token_counts)
        units = [unit for own in plan.units.values() for unit in own]
        units += [each.units[0] for own in plan.contributions.values() for each in own]
        if not member.token_counts.keys() >= set(map(member.settings.slot_of, units)):
            return False
        self.engine.step_counts = list(map(sum, zip(*member.token_counts.values(), strict=True)))
        return True

    def _count(self, plan: Train) -> None:
        """Counts the slots of this replica's units. The next plan deals the units again."""
        member, settings = self.member, self.member.settings
        slots = set(map(settings.slot_of, plan.units.get(self.context.replica, ())))
        for slot in sorted(slots - member.token_counts.keys()):
            if by_unit := self._read(tuple(settings.units_of(slot, member.step + 1))):
                batches = [each for own in by_unit.values() for each in own]
                by_rank = self.context.intra_replica.gather(*self.engine.count_divisors(batches))
                member.add_token_counts([(slot, tuple(round(sum(each)) for each in by_rank))])

    def _read(self, units: tuple[int, ...]) -> _Batches:
        """Returns nothing if any rank lacks its batches. If one rank cannot read, all raise."""
        intra_replica, settings = self.context.intra_replica, self.member.settings
        slot, step, started = settings.slot_of(units[0]), self.member.step + 1, time.monotonic()
        steps = min(settings.steps_per_commit, settings.steps + 1 - step)
        count = steps * settings.batches.size(step)
        try:
            with self.context.heartbeat(Phase.LOAD):
                self.injector.inject_due("load", step)
                batches = self.streams.read(slot, step, steps)
        except Exception:
            intra_replica.gather(_READ_FAILED)
            raise
        self.engine.count_loading_time(time.monotonic() - started)
        [counts] = intra_replica.gather(_NOT_SHIPPED if batches is None else len(batches))
        if _READ_FAILED in counts:
            raise dist.DistError(f"rank {counts.index(_READ_FAILED)} could not read its data")
        if batches is None or _NOT_SHIPPED in counts:
            return {}
        if min(counts) < count:
            self.member.finish()
            return {}
        size, first = count // settings.units_in_a_slot(step), settings.first_unit(slot)
        by_unit = {unit: batches[(unit - first) * size :][:size] for unit in units}
        if self._batches_follow != self.member.state_version:
            self._batches, self._batches_follow = {}, self.member.state_version
        self._batches |= by_unit
        return by_unit

    def _leave_out(self, batches: _Batches, skipped: Collection[int]) -> _Batches:
        """Empties the skipped units, and keeps their batches in a file for the user."""
        for unit in batches.keys() & set(skipped):
            self._kept_rows.keep_skipped(self.member.step + 1, unit, batches[unit])
        return {unit: [] if unit in skipped else own for unit, own in batches.items()}

    def _begin_early_sum(self, plan: Train) -> EarlySum | None:
        if not (self.overlap and (overlapped := _overlapped(plan)) and self.member.group_name):
            return None
        self.finished.move_to_host()
        return self.overlap.begin(overlapped, self.finished.tensors, self.streams.cursor_after)

    def _compute_pass(self, batches: _Batches, plan: Train, is_last: bool) -> None:
        member, step, units = self.member, self.member.step + 1, tuple(batches)
        self.finished.keep_only(member.contributions)
        early_sum = self._begin_early_sum(plan) if is_last else None
        try:
            check = _Check.FIRST if self.streams.can_be_outdated else _Check.NONE
            result = self._run_engine(batches, early_sum, check)
            # A heal in the background still changes what the round must know.
            is_healing = isinstance(plan, Commit) and plan.donors
            for_round = self._round_surveys() if is_last and not is_healing else []
        except _Outdated:  # The next plan deals the units again.
            self._outdated = self._outdated or batches
            self.streams.read_again(member.settings.slot_of(units[0]))
            return
        except Exception:
            if early_sum:
                early_sum.abandon()
            raise
        computed = tuple(unit for unit in units if batches[unit])
        of_sum = []
        if early_sum and (overlapped := _overlapped(plan)):
            of_sum = [self.transfers.end_early_sum(overlapped, early_sum, result.tensors)]
            of_sum.append(early_sum.survey(result.tensors))
        with self.context.heartbeat(Phase.EXCHANGE):
            may_spoil = not (_is_retry(plan) or member.non_finite_units or member.bad_units)
            self.injector.inject_due("compute", step, result.tensors if may_spoil else None)
        totals, *found = run_surveys(self.context, self._totals(units, result), *of_sum, *for_round)
        sum_of, size = 0, len(computed)
        if self.overlap and of_sum:
            has_worked, outcome = found[:2]
            of_sum.clear()  # They hold the gradient.
            self.overlap.add_outcome(has_worked)
            if has_worked:
                sum_of, size = len(plan.units), sum(map(len, plan.units.values()))
                done = sum(len(each.units) for each in member.contributions)
                if done + len(units) < len(plan.units[self.context.replica]):
                    return  # An earlier pass has failed. This voids the others' sums too.
            elif not outcome.is_gradient_intact:
                return
        height = self._height(size, totals)
        is_spike = height is not None and height > 1
        if sum_of and (is_spike or not totals.is_finite):
            return  # In a sum it may be anybody's fault. The next try has no overlap.
        if is_spike and len(plan.quorum.holders) == 1:  # Nobody can audit it. An error may pass.
            del result
            result = self._compute_apart(batches)
            totals = self._add_up_ranks(units, result)
            height = self._height(size, totals)
        if not totals.is_finite:
            del result  # The search for a bad batch needs its memory.
            self.context.send_from_rank_0(NotFinite(step, member.settings.slot_of(units[0])))
            if member.settings.max_skipped_batches and (bad := self._bad_units(batches, computed)):
                member.record_bad_units(bad)
            else:
                member.record_non_finite(computed)
            return
        contribution = Contribution(
            units=units,
            tokens=round(totals.tokens),
            valid_tokens=round(totals.valid_tokens),
            loss_sum=totals.loss_sum,
            max_loss=totals.max_loss,
            cursor_bytes=totals.cursor_bytes,
            skipped=tuple(unit for unit in units if not batches[unit]),
            size=pass_size(max(size, 1), totals.unit_loss, totals.norm),
        )
        member.add_contribution(contribution, merge=self.algorithm.merges_passes)
        if early_sum and sum_of:
            member.record_early_sum(sum_of, outcome.digest)
            early_sum.drop_earlier()
            self.early_cursors = outcome.cursors
        if note := result.totals.note:
            self.notes[units[0]] = note
        if not sum_of and (height is None or height > 1):  # Now, before it is added to others.
            own = self._audit_result(computed, result, height)
            member.add_audit_result(replace(own, is_pass=True))
        self.finished.add(member.contributions[-1], units, result.tensors)

    def _bad_units(self, batches: _Batches, computed: tuple[int, ...]) -> list[int]:
        """Returns those units of a failed pass that are not finite by themselves."""
        if len(computed) == 1:
            return list(computed)
        return [
            unit
            for unit in computed
            if not self._add_up_ranks((unit,), self._compute_apart({unit: batches[unit]})).is_finite
        ]

    def _compute_apart(self, batches: _Batches) -> PassResult:
        """Computes a pass whose gradient is only looked at."""
        return self._run_engine(batches, early_sum=None)

    def _run_engine(
        self, by_unit: _Batches, early_sum: EarlySum | None, check: _Check = _Check.NONE
    ) -> PassResult:
        """Runs a pass, with the user's own generators where plain training would have them."""
        generators, settings = self.seeder.own, self.member.settings
        slot = settings.slot_of(next(iter(by_unit), 0))
        starts: dict[int, States] = {}
        lacking = generators.lacking_starts([unit for unit, own in by_unit.items() if own])
        if lacking and not self.context.intra_replica.all(not generators.are_in_use):
            # Only the earlier units can tell how much they draw.
            earlier = self._read(tuple(range(settings.first_unit(slot), max(lacking))))
            with generators.in_a_pass(slot, {}) as ends:
                self._run_units(earlier, early_sum=None)
            starts = {unit: ends[unit - 1] for unit in lacking}
        with generators.in_a_pass(slot, starts):
            return self._run_units(by_unit, early_sum, check)

    def _run_units(
        self, by_unit: _Batches, early_sum: EarlySum | None, check: _Check = _Check.NONE
    ) -> PassResult:
        """Runs the forward and backward passes, with a seed for each unit, and times them."""
        member, state = self.member, self.member.state_version
        assert state
        started = time.monotonic()
        self.finished.move_to_host()
        if not (units := [unit for unit, own in by_unit.items() if own]):
            return self.algorithm.compute(state.step, [], lambda index: None)
        batches = [batch for own in by_unit.values() for batch in own]
        in_a_unit = len(batches) // len(units)

        def before_microbatch(index: int) -> None:
            # A pass may have many more units than those by which the hang timeout was set.
            self.context.heartbeat.note_progress()
            if index == 0 and check is not _Check.NONE:
                is_outdated = self.streams.is_outdated(member.settings.slot_of(units[0]))
                if check is _Check.ONLY or not self.context.intra_replica.all(not is_outdated):
                    raise _Outdated
            if index % in_a_unit == 0:
                self.seeder.seed_unit(state, units[index // in_a_unit])
            if early_sum and index == len(batches) - 1:
                early_sum.watch_gradients()

        with self.context.heartbeat(Phase.COMPUTE), self.streams.on_trial():
            self.seeder.seed_step(state)  # A user's `train_step` may draw numbers first.
            result = self.algorithm.compute(state.step, batches, before_microbatch)
            self.injector.inject_due("compute", state.step + 1)
        seconds, schedule = time.monotonic() - started, member.settings.batches
        if member.settings.units_per_slot == 1:  # Or a ramp would pass for a slow replica.
            seconds *= schedule.largest / schedule.size(state.step + 1)
        self.slot_seconds = seconds * member.settings.units_per_slot / len(units)
        member.record_pass(seconds, len(units))
        return self.injector.falsify(state.step + 1, units, result)

    def _add_up_ranks(self, units: tuple[int, ...], result: PassResult) -> _Totals:
        totals: _Totals = run_surveys(self.context, self._totals(units, result))[0]
        return totals

    def _totals(self, units: tuple[int, ...], result: PassResult) -> Survey:
        own, settings = result.totals, self.member.settings
        with self.context.heartbeat(Phase.EXCHANGE):
            square = squared_norm(each for each in result.gradients if each is not None)
        cursor_bytes = len(self.streams.cursor_after(settings.slot_of(units[0])))
        known = own.tokens, own.valid_tokens, own.loss_sum, own.mean_loss, cursor_bytes
        by_unit = own.by_microbatch if len(units) > 1 else ()
        of_units = list(chain.from_iterable(by_unit or [(own.loss_sum, own.valid_tokens)]))

        def conclude(*by_rank: Sequence[float]) -> _Totals:
            tokens, valid_tokens, loss_sums, mean_losses, cursor_sizes, squares, *rest = by_rank
            pairs = zip(rest[::2], rest[1::2], strict=True)
            norm, loss_sum = math.sqrt(sum(squares)), sum(loss_sums)
            is_finite = math.isfinite(loss_sum) and norm * settings.units < _LARGEST_NORM
            return _Totals(
                sum(tokens),
                sum(valid_tokens),
                loss_sum,
                max(mean_losses),
                max(abs(sum(losses)) / max(sum(counts), 1) for losses, counts in pairs),
                norm,
                is_finite,
                int(max(cursor_sizes)),
            )

        return Survey(lambda: (*known, square.value(), *of_units), conclude, [square])

    def _height(self, units: int, totals: _Totals) -> float | None:
        """Returns the pass's `Ledger.spike_height`, or zero if there is nothing to audit."""
        if not (self.member.settings.has_audits and units and totals.valid_tokens):
            return 0.0
        if not totals.is_finite:
            return GROSS_SPIKE
        return self.member.ledger.spike_height(units, totals.unit_loss, totals.norm)

    def _audit_result(
        self, units: tuple[int, ...], result: PassResult, height: float | None
    ) -> AuditResult:
        with self.context.heartbeat(Phase.EXCHANGE):
            own = result.totals.loss_sum, *sketch(result.gradients, seed=self.context.rank)
            digest = Digest(tensor for tensor in result.tensors if tensor is not None).value()
        # A report is JSON, which has no infinity.
        own = tuple(value if abs(value) < _HUGE else _HUGE for value in own)
        digests, losses, *projections = self.context.intra_replica.gather(digest, *own)
        digest = digest_number([int(each) for each in digests])
        return AuditResult(units, digest, tuple(map(sum, projections)), tuple(losses), height)


def _overlapped(plan: Train) -> Commit | None:
    return plan if isinstance(plan, Commit) and plan.overlaps else None


def _is_retry(plan: Train) -> bool:
    return not isinstance(plan, Commit) and any(
        holder.non_finite_units or holder.bad_units for holder in plan.quorum.holder_reports
    )


class FinishedGradients:
    """Keeps gradients until their exchange. At most one is on the device, as in plain training."""

    def __init__(self, heartbeat: HeartbeatSender) -> None:
        # The gradient of each contribution, by its units, oldest first.
        self.tensors: dict[tuple[int, ...], OptionalTensors] = {}
        self._heartbeat = heartbeat

    def keep_only(self, contributions: Sequence[Contribution]) -> None:
        """Frees the gradients of all other contributions."""
        self.tensors = {
            contribution.units: self.tensors[contribution.units] for contribution in contributions
        }

    def move_to_host(self) -> None:
        """Moves every gradient to host memory. Call it before another pass."""
        # They may be of FSDP's stream, which could reuse their memory during the copy.
        held = [each for own in self.tensors.values() for each in own if each is not None]
        for tensors in self.tensors.values():
            for index, tensor in enumerate(tensors):
                if tensor is not None:
                    # A phase for each tensor, since pinning all the memory can take many seconds.
                    with self._heartbeat(Phase.EXCHANGE):
                        tensors[index] = to_host(tensor)
        if any(tensor.is_cuda for tensor in held):
            with self._heartbeat(Phase.EXCHANGE):
                torch.cuda.current_stream().synchronize()

    def add(
        self, contribution: Contribution, units: Sequence[int], tensors: OptionalTensors
    ) -> None:
        """Stores the gradient of a contribution's last `units`, plus that of its earlier ones."""
        if earlier := contribution.units[: -len(units)]:
            budget = buffer_budget(sum(tensor.nbytes for tensor in tensors if tensor is not None))
            pairs = zip(tensors, self.tensors.pop(earlier), strict=True)
            tensors = [_added(new, old, min(budget, _PIECE_BYTES)) for new, old in pairs]
        self.tensors[contribution.units] = tensors


def _added(
    new: torch.Tensor | None, old: torch.Tensor | None, piece_bytes: int
) -> torch.Tensor | None:
    """Adds `old` to `new` in place, bringing it to the device a piece at a time."""
    if new is None or old is None:
        return old if new is None else new
    length = piece_bytes // new.itemsize
    for target, piece in zip(new.view(-1).split(length), old.view(-1).split(length), strict=True):
        target += piece.to(target.device, non_blocking=True)
    return new

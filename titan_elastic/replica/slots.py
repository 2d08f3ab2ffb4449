"""Reads and computes the slots that a plan gives this replica."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from titan_elastic.ipc.trainer_messages import NotFinite
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.assignment import standby_slot
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Contribution
from titan_elastic.replica.algorithms.base import Algorithm
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.engine import Batch, SlotTotals
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.finished_slots import FinishedSlots
from titan_elastic.replica.seeds import SlotSeeder
from titan_elastic.replica.streams import SlotStreams
from titan_elastic.replica.tensors import all_finite

# What a rank whose loader has raised tells the others, in place of its number of batches.
_READ_FAILED = -1


@dataclass(eq=False)
class Slots:
    """Computes slots, keeps their tensors in `finished`, and tells the member of them."""

    context: RankContext
    member: Member
    streams: SlotStreams
    algorithm: Algorithm
    injector: FaultInjector
    seeder: SlotSeeder

    def __post_init__(self) -> None:
        self.finished = FinishedSlots(self.context.heartbeat)
        # How long the last slot took to compute.
        self.last_seconds = 0.0

    def compute(self, slots: tuple[int, ...]) -> None:
        """Computes the slots, unless the data runs out. Call it on all ranks."""
        for slot in slots:
            assert self.member.state_version
            reseed = partial(self.seeder.reseed, self.member.state_version, slot)
            if (batches := self._read(slot, reseed)) is None:
                self.member.is_finished = True
                return
            self._compute_slot(slot, batches, reseed)
        if slots:
            self._follow_standby_stream()

    def _read(self, slot: int, reseed: Callable[[], None]) -> list[Batch] | None:
        """Returns None if any rank's data has run out. If one rank cannot read, all raise."""
        intra_replica = self.context.intra_replica
        count = self.algorithm.batch_count(self.member.step)
        try:
            with self.context.heartbeat(Phase.LOAD):
                self.injector.inject_due("load", self.member.step + 1)
                batches = self.streams.read(slot, count, reseed)
        except Exception:
            intra_replica.gather(_READ_FAILED)
            raise
        [counts] = intra_replica.gather(len(batches))
        if _READ_FAILED in counts:
            raise dist.DistError(f"rank {counts.index(_READ_FAILED)} could not read its data")
        return batches if min(counts) == count else None

    def _compute_slot(self, slot: int, batches: list[Batch], reseed: Callable[[], None]) -> None:
        member, step = self.member, self.member.step
        self.finished.keep_only(member.contributions)
        self.finished.move_to_host()
        started = time.monotonic()
        with self.context.heartbeat(Phase.COMPUTE):
            result = self.algorithm.compute(step, batches, reseed)
            is_first_try = slot == self.context.replica and not member.non_finite_slots
            self.injector.inject_due("compute", step + 1, result.tensors if is_first_try else None)
            is_finite = all_finite(tensor for tensor in result.tensors if tensor is not None)
        self.last_seconds = time.monotonic() - started
        if contribution := self._add_up_ranks(slot, result.totals, is_finite):
            member.add_contribution(contribution, merge=self.algorithm.merges_slots)
            self.finished.add(member.contributions[-1], result.tensors)
        else:
            member.non_finite_slots.append(slot)
            self.context.send_from_rank_0(NotFinite(step + 1, slot))

    def _add_up_ranks(self, slot: int, totals: SlotTotals, is_finite: bool) -> Contribution | None:
        """Returns the whole replica's contribution, or None if any rank's part is not finite."""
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
            slots=(slot,),
            tokens=round(sum(tokens)),
            valid_tokens=round(sum(valid_tokens)),
            loss_sum=sum(loss_sums),
            max_loss=max(mean_losses),
            cursor_bytes=int(max(cursor_sizes)),
        )

    def _follow_standby_stream(self) -> None:
        state = self.member.state_version
        slot = standby_slot(self.member.settings, self.context.replica)
        if state and slot is not None:
            # A replacement would hold the others up if it opened a second stream and sought in it.
            may_seek = self.context.identity.committed_term == 0
            count = self.algorithm.batch_count(state.step)
            self.streams.follow(slot, count, partial(self.seeder.reseed, state, slot), may_seek)

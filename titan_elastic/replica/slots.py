"""Reads and computes the slots that a plan gives this replica."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist

from titan_elastic.ipc.trainer_messages import NotFinite
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.assignment import standby_slot
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Contribution, StateVersion
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Learner
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.finished_slots import FinishedSlots
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.identity import ReplicaIdentity
from titan_elastic.replica.streams import SlotStreams
from titan_elastic.replica.tensors import all_finite


@dataclass(eq=False)
class Slots:
    member: Member
    identity: ReplicaIdentity
    agent: AgentLink
    activity: HeartbeatSender
    siblings: IntraReplicaGroup
    streams: SlotStreams
    learner: Learner
    drill: FaultInjector
    reseed: Callable[[StateVersion, int], None]

    def __post_init__(self) -> None:
        self.finished = FinishedSlots(self.activity)
        # How long the last slot took.
        self.seconds = 0.0

    def compute(self, slots: tuple[int, ...]) -> None:
        """Adds the slots to the member's finished work. Call it on all ranks."""
        member = self.member
        for slot in slots:
            assert member.mark
            step, reseed = member.mark.step, partial(self.reseed, member.mark, slot)
            if (batches := self._load(slot, step, reseed)) is None:
                member.exhausted = True
                return
            self.finished.keep(member.shares)
            self.finished.make_room()
            started = time.monotonic()
            with self.activity(Phase.COMPUTE):
                result = self.learner.compute(step, batches, reseed)
                is_first_try = slot == self.identity.replica and not member.spoiled
                self.drill.strike("compute", step + 1, result.tensors if is_first_try else None)
                finite = all_finite(t for t in result.tensors if t is not None)
            self.seconds = time.monotonic() - started
            finites, tokens, valid_tokens, loss_sums, mean_losses, sizes = self.siblings.gather(
                finite and math.isfinite(result.loss_sum),
                result.tokens,
                result.valid_tokens,
                result.loss_sum,
                result.mean_loss,
                len(self.streams.cursor_after(slot)),
            )
            if not all(finites):
                member.spoiled.append(slot)
                if self.siblings.rank == 0:
                    self.agent.send(NotFinite(step + 1, slot))
                del result
                continue
            share = Contribution(
                slots=(slot,),
                tokens=round(sum(tokens)),
                valid_tokens=round(sum(valid_tokens)),
                loss_sum=sum(loss_sums),
                max_loss=max(mean_losses),
                cursor_bytes=int(max(sizes)),
            )
            member.finish_slot(share, self.learner.merges_slots)
            self.finished.add(member.shares[-1], result.tensors)
            del result
        if slots:
            self._follow_standby()

    def _load(self, slot: int, step: int, reseed: Callable[[], None]) -> list[Any] | None:
        """Returns None if the data has run out. If one rank cannot read, all of them raise."""
        count = self.learner.batch_count(step)
        try:
            with self.activity(Phase.LOAD):
                self.drill.strike("load", step + 1)
                batches = self.streams.read(slot, count, reseed)
        except Exception:
            self.siblings.gather(-1)
            raise
        [counts] = self.siblings.gather(len(batches))
        if -1 in counts:
            raise dist.DistError(f"rank {counts.index(-1)} could not read its data")
        return batches if min(counts) == count else None

    def _follow_standby(self) -> None:
        mark, slot = self.member.mark, standby_slot(self.member.rules, self.identity.replica)
        if mark and slot is not None:
            # A replacement would hold the others up if it opened and sought a second stream.
            may_seek = self.identity.committed_term == 0
            count = self.learner.batch_count(mark.step)
            self.streams.follow(slot, count, partial(self.reseed, mark, slot), may_seek)

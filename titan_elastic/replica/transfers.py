"""Runs transfers for a whole replica: each works on all its ranks, or counts on none."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from titan_elastic.devices import rdma
from titan_elastic.ipc.trainer_messages import Healed, TransferFailed, Warned
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.messages import StateVersion
from titan_elastic.protocol.plans import Commit, Discard, Heal, Probe, Quorum, Train
from titan_elastic.replica.checksums import Checksums, differing_tensors
from titan_elastic.replica.comm import heal
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, PeersLost
from titan_elastic.replica.comm.payloads import exchange_cursors, exchange_notes, ship
from titan_elastic.replica.comm.reduce import RESULTS_DIFFER, TensorsByUnits
from titan_elastic.replica.context import SessionParts
from titan_elastic.replica.engine import Note
from titan_elastic.replica.fault_injector import FaultInjector
from titan_elastic.replica.overlap import EarlySum
from titan_elastic.replica.surveys import Survey, run_surveys
from titan_elastic.replica.tensors import OptionalTensors

_NAMES_SHOWN = 5
_NAME_BYTES = 400


@dataclass
class ExchangedStep:
    """A step that is ready to be applied."""

    plan: Commit
    # The sums over all work units of the step.
    sums: OptionalTensors
    # By slot, the position of its data stream after the step.
    cursors: dict[int, bytes]
    # How long the sum took.
    seconds: float
    # How long the cursors took, which is about what any small collective takes.
    latency: float
    notes: tuple[Note, ...]

    @property
    def gb_per_second(self) -> float | None:
        """Returns the rate of the sum, if that has crossed a link after the round."""
        if self.plan.is_summed or len(self.plan.quorum.members) == 1 or not self.seconds:
            return None
        size = sum(each.nbytes for each in self.sums if each is not None)
        return float(f"{size / 1e9 / self.seconds:.3g}")


@dataclass(frozen=True)
class _HealUnderWay:
    plan: Heal | Commit
    # Returns once this rank's part of the heal is complete, or raises PeersLost.
    wait: Callable[[], None]
    started: float


@dataclass(frozen=True)
class _Backup:
    """A copy in host memory of the state that a joiner had before its heal (promise 7)."""

    state_version: StateVersion
    restore: Callable[[], None]


class Transfers:
    """Call every method on all ranks of all members of the plan.

    A transfer that fails is not an error: the next round makes a new process group.
    """

    def __init__(
        self,
        parts: SessionParts,
        cross_replica: CrossReplicaGroup,
        injector: FaultInjector,
        checksums: Checksums,
    ) -> None:
        self.context, self.member = parts.context, parts.member
        self.algorithm, self.streams = parts.algorithm, parts.streams
        self.cross_replica, self.injector, self.checksums = cross_replica, injector, checksums
        self._has_notes = parts.options.has_notes
        self._heal: _HealUnderWay | None = None
        self._backup: _Backup | None = None
        # Whether this rank's own link has failed its last probe.
        self.is_link_broken = False
        self._has_crossed_hosts = False
        self._ports = rdma.active_ports() if cross_replica.is_nccl else []

    @property
    def is_half_healed(self) -> bool:
        """Returns whether a part of this replica's state has yet to arrive."""
        return self._heal is not None and self.context.replica in self._heal.plan.donors

    def ship(self, plan: Train) -> bool:
        """Carries out the plan's shipments of batches, and returns whether that worked."""
        if not plan.supply.shipments:
            return True
        self.streams.expect(plan.supply.shipments, self.context.replica)

        def transfer() -> None:
            self._connect(plan.quorum)
            self._ship(plan)

        return self._attempt(plan.quorum, Phase.EXCHANGE, transfer)

    def end_early_sum(self, plan: Commit, early_sum: EarlySum, tensors: OptionalTensors) -> Survey:
        """Waits for an overlapped exchange. The survey says whether `tensors` now has the sums."""
        return self._try(plan.quorum, Phase.EXCHANGE, partial(early_sum.finish, tensors))

    def note_garbled_sum(self, quorum: Quorum) -> None:
        """Call if a round shows that an overlapped sum has failed after all."""
        self.context.send_from_rank_0(TransferFailed(self.member.step + 1, RESULTS_DIFFER))
        self.member.record_failed_transfer(quorum, has_timed_out=False)

    def probe(self, plan: Probe) -> None:
        """Tries the link to this replica's partner in the plan, if it has one."""
        replica, quorum = self.context.replica, plan.quorum
        for pair in (pair for pair in plan.pairs if replica in pair):
            two = tuple(each for each in quorum.members if each.replica in pair)
            name = f"{quorum.group_name}-probe-{digest([(m.replica, m.round_number) for m in two])}"
            with self.context.heartbeat(Phase.EXCHANGE):
                has_worked = self.cross_replica.probe(
                    Quorum(two, group_name=name), replica, self.context.rank
                )
            self.is_link_broken = not has_worked
            [peer] = (each for each in two if each.replica != replica)
            self.member.record_probe(peer, self.context.intra_replica.all(has_worked))

    def name_differing_tensors(self, plan: Discard) -> None:
        """Tells the member where the states differ. Call it before any of them is overwritten."""
        quorum, names = plan.quorum, list[str]()

        def transfer() -> None:
            self._connect(quorum)
            claimants = *quorum.holders, *quorum.corrupt
            names.extend(
                differing_tensors(self.cross_replica, self.algorithm.shared_state, claimants)
            )

        self._attempt(quorum, Phase.EXCHANGE, transfer)
        text = ", ".join(names[:_NAMES_SHOWN])
        if len(names) > _NAMES_SHOWN:
            text += f" and {len(names) - _NAMES_SHOWN} more"
        # Any rank may have found them, and the ranks share only numbers of a fixed count.
        own = text.encode()[:_NAME_BYTES].ljust(_NAME_BYTES)
        by_rank = zip(*self.context.intra_replica.gather(*own), strict=True)
        texts = (bytes(map(int, each)).decode(errors="ignore").strip() for each in by_rank)
        self.member.record_differing_tensors(next(filter(None, texts), ""))

    def leave_group(self) -> None:
        """Makes the peers' transfers fail at once. The next plan makes a new process group."""
        self.cross_replica.close()
        self.member.leave_group()

    def exchange(
        self,
        plan: Commit,
        own: TensorsByUnits,
        own_notes: Mapping[int, Note],
        early_cursors: dict[int, bytes] | None = None,
    ) -> ExchangedStep | None:
        """Shares the step's cursors, ships batches and adds the gradients up. None is a failure.

        If the failure has left `own` half summed, the member's contributions are dropped.
        """
        cross_replica, settings = self.cross_replica, self.member.settings
        cursors: dict[int, bytes] = {}
        latency = 0.0

        def confirm(digest_of_sum: int) -> None:
            nonlocal cursors, latency
            started, cursor_after = time.monotonic(), self.streams.cursor_after
            cursors = exchange_cursors(cross_replica, plan, settings, cursor_after, digest_of_sum)
            latency = time.monotonic() - started

        # A commit at the lighthouse needs a transfer in any case, for `Member.commit`.
        is_done = plan.is_summed and self.member.rounds_in_group and not plan.supply.shipments
        if is_done and early_cursors:
            with self.context.heartbeat(Phase.EXCHANGE):
                self.injector.inject_due("exchange", plan.previous_step + 1)
                sums = self.algorithm.exchange(cross_replica, plan, own, confirm)
            return ExchangedStep(plan, sums, early_cursors, seconds=0, latency=0, notes=())
        exchanged, ended_before_the_sum = None, None
        self.streams.expect(plan.supply.shipments, self.context.replica)

        def transfer() -> None:
            nonlocal exchanged, ended_before_the_sum
            self._connect(plan.quorum)
            notes = exchange_notes(cross_replica, plan, own_notes) if self._has_notes else ()
            self._ship(plan)
            self.injector.inject_due("exchange", plan.previous_step + 1)
            ended_before_the_sum, started = cross_replica.transfers_ended, time.monotonic()
            sums = self.algorithm.exchange(cross_replica, plan, own, confirm)
            seconds = time.monotonic() - started - latency
            if not cursors:
                confirm(0)
            exchanged = ExchangedStep(plan, sums, cursors, seconds, latency, notes)

        if not self._attempt(plan.quorum, Phase.EXCHANGE, transfer):
            # A peer that has died since the round fails the first bucket, which ruins nothing.
            has_begun = ended_before_the_sum not in (None, cross_replica.transfers_ended)
            if not self.context.intra_replica.all(not (has_begun and self.algorithm.sums_in_place)):
                self.member.drop_contributions()
            return None
        if not plan.donors:  # Otherwise this success would hide a heal that keeps failing.
            self.member.record_transfer(plan.quorum)
        if self.context.replica in plan.quorum.holders:
            self._backup = None
        return exchanged

    def begin_heal(self, plan: Heal | Commit) -> bool:
        """Starts this replica's part of the plan's heals, if it has one. `end_heal` must follow.

        A joiner returns once its weights are in, while the optimizer's state may still be on its
        way. Returns whether this replica has weights to compute with.
        """
        version = plan.outcome if isinstance(plan, Commit) else plan.quorum.state_version
        assert version
        replica, state, started = self.context.replica, self.algorithm.state, time.monotonic()
        own_donors, wait, checksum = plan.donors.get(replica), None, 0
        if any(replica in donors for donors in plan.donors.values()):
            with self.context.heartbeat(Phase.HEAL):
                checksum = self.checksums.for_donation()

        def transfer() -> None:
            nonlocal wait
            self._connect(plan.quorum)
            if own_donors:
                midway = partial(self.injector.inject_due, "heal", version.step + 1)
                compute_digest = self.checksums.of_this_rank
                wait = heal.receive(self.cross_replica, state, own_donors, midway, compute_digest)
            for joiner, donors in plan.donors.items():
                if replica in donors:
                    midway = partial(self.injector.inject_due, "donate", version.step + 1)
                    wait = heal.donate(self.cross_replica, state, joiner, donors, midway, checksum)

        if own_donors:
            self._back_up()
            self.checksums.forget()
            self.member.adopt(None)
        if self._attempt(plan.quorum, Phase.HEAL, transfer) and wait:
            self._heal = _HealUnderWay(plan, wait, started)
            if own_donors:
                with self.context.heartbeat(Phase.HEAL):
                    state.refresh()
                self.member.adopt(version)
        elif own_donors:
            self._restore_backup()
            return False
        return self.member.state_version is not None

    def end_heal(self) -> None:
        """Waits for the heal under way, if any. Call before the state is reported or changed."""
        if (under_way := self._heal) is None:
            return
        has_worked = self._attempt(under_way.plan.quorum, Phase.HEAL, under_way.wait)
        self._heal = None  # Not sooner: if that call raised, this replica may be half healed.
        own_donors = under_way.plan.donors.get(self.context.replica)
        if has_worked:
            self.member.record_transfer(under_way.plan.quorum)
        if own_donors and has_worked:
            self._backup = None
            seconds = self.cross_replica.background_ended - under_way.started
            overlapped = isinstance(under_way.plan, Commit)
            self.context.send_from_rank_0(Healed(self.member.step, own_donors, seconds, overlapped))
        elif own_donors:
            self._restore_backup()

    def _back_up(self) -> None:
        """Copies an outdated but sound state to host memory, in case the donors die in the heal."""
        version, heartbeat = self.member.state_version, self.context.heartbeat
        if not (version and version.step):
            self._backup = None
        elif not (self._backup and self._backup.state_version == version):
            with heartbeat(Phase.HEAL):
                on_progress = partial(heartbeat.switch, Phase.HEAL)
                self._backup = _Backup(version, self.algorithm.state.back_up(on_progress))

    def _restore_backup(self) -> None:
        """Goes back to the state from before a failed heal, or to none if there was none."""
        self.member.adopt(None)
        if self._backup:
            with self.context.heartbeat(Phase.HEAL):
                self._backup.restore()
            self.member.adopt(self._backup.state_version)

    def _ship(self, plan: Train) -> None:
        ship(self.cross_replica, plan.supply.shipments, self.streams.pack, self.streams.unpack)

    def _connect(self, quorum: Quorum) -> None:
        self.cross_replica.connect(quorum, self.context.replica, self.context.rank)
        if self.cross_replica.is_nccl and not self._has_crossed_hosts:
            self._has_crossed_hosts = len({each.host for each in quorum.members}) > 1
            if self._has_crossed_hosts and (text := rdma.why_unused()):
                self.context.send_from_rank_0(Warned(text))

    def _attempt(self, quorum: Quorum, phase: Phase, transfer: Callable[[], None]) -> bool:
        """Runs the transfer, and returns whether it worked on all ranks of this replica."""
        has_worked: bool = run_surveys(self.context, self._try(quorum, phase, transfer))[0]
        return has_worked

    def _try(self, quorum: Quorum, phase: Phase, transfer: Callable[[], None]) -> Survey:
        """Runs the transfer on this rank. The survey must follow, and completes `_attempt`."""
        has_worked = True
        with self.context.heartbeat(phase):
            try:
                transfer()
            except PeersLost as error:
                has_worked = False
                cause = rdma.what_went_down(self._ports) or str(error)
                self.context.agent.send(TransferFailed(self.member.step + 1, cause))
                self.cross_replica.close()

        def conclude(worked: Sequence[float], timed_out: Sequence[float]) -> bool:
            if not all(worked):
                self.cross_replica.close()
                self.member.record_failed_transfer(quorum, any(timed_out))
            return all(worked)

        return Survey(lambda: (has_worked, self.cross_replica.has_timed_out(quorum)), conclude)

"""A job of simulated replicas. It plays the lighthouse, the controller and the network.

A schedule calls its methods to say who meets whom and what goes wrong. That covers every timing of
heartbeats and partitions (promise 5). The job checks the promises of docs/guarantees.md as it goes.
"""

import itertools
import random
from collections import Counter

from simulation.model import History
from simulation.network import Delivery, GroupRound, Transfer
from simulation.process import Injected, Process
from simulation.shards import Keepers
from titan_elastic.ipc import trainer_messages as messages
from titan_elastic.protocol import plans
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.deal import MAX_BORROWED_UNITS
from titan_elastic.protocol.messages import DeathNotice, Ending, Roster, Round, SharedSettings
from titan_elastic.replica.quorum_client import ReceivedRound

ENDLESS = 10**6
_ROUND_SECONDS = 1.0
_REQUEST_TIMEOUT = 3.0
_GO_TO_THE_LIGHTHOUSE = object()


class BrokenPromise(BaseException):
    """It is no `Exception`, so that a session cannot take it for a fault of its own."""


def require(condition, promise, what):
    if not condition:
        raise BrokenPromise(f"promise {promise}: {what}")


def _name_after(last):
    return last.group_name, *(each.round_number for each in last.members)


class SimulatedJob:
    """Use it in a `with` block. Between two calls, every live process is waiting for a round."""

    # The epoch of the controller, which is zero on one machine. `cluster.py` has later ones.
    epoch = 0
    announces_joiners = True

    def __init__(
        self,
        size,
        steps=ENDLESS,
        rows=ENDLESS,
        read_ahead_steps=8,
        seek_seconds=0,
        overlaps=False,
        heals_in_background=False,
        saves_in_background=False,
        checksum_interval=ENDLESS,
        ranks=1,
        has_snapshots=False,
        ramp=(),
        skipped=(),
        **settings,
    ):
        """The job has `size` slots, and at first as many replicas, of one or two `ranks`.

        Each data stream lasts for `rows` steps. `settings` are further `SharedSettings`.
        """
        batches = BatchSchedule(settings.pop("units_per_slot", 1), ramp, skipped)
        settings |= {"batches": batches, "units_per_slot": batches.largest}
        self.rows, self.settings = rows, SharedSettings(size, steps, **settings)
        self.read_ahead_steps, self.seek_seconds = read_ahead_steps, seek_seconds
        self.overlaps, self.ranks = overlaps, ranks
        self.heals_in_background = heals_in_background
        self.saves_in_background = saves_in_background
        self.checksum_interval = checksum_interval
        self.roster = Roster(revision=0, wanted=size, numbers=size)
        # By replica, the roster when its death notice was posted.
        self._notices = {}
        # How often a reader has read each step of each slot.
        self.steps_read = Counter()
        # By replica, the process that the controller knows of, and one that it has given up.
        self.alive, self.evicted = {}, {}
        # The checkpoints by step, and the replicas that cannot write one.
        self.disk, self.broken_disks = {}, frozenset()
        self.rollbacks_on_disk, self.disputed = [], []
        self.has_snapshots, self.keepers = has_snapshots, Keepers(ranks)
        # The replicas and ranks whose shards never get sealed.
        self.stuck_seals = frozenset()
        # The sets of replicas that cannot all reach each other. A single one reaches nobody.
        self.broken_links = []
        # The replicas that get garbage from an overlapped sum, and no error.
        self.garbled = frozenset()
        # Whether the final checkpoint of a finished job fails, for a reason other than the disk.
        self.has_broken_export = False
        # How many more times unit 0 gives a loss that is not finite.
        self.non_finite_tries = 0
        self.lighthouse = self.committed_term = self.committed_step = 0
        self.diverging = None, ENDLESS
        # From this step on, the job's own code changes the weights before each pass.
        self.clamps_from = ENDLESS
        # By what part each result varies, as without determinism.
        self.noise, self.dice = 0.0, random.Random(0)
        self.is_finished = self.has_lost_its_state = self.has_given_up = False
        # How often each kind of plan and each notable case has occurred.
        self.reached = Counter()
        self._quorum_id, self._names = 0, None
        # By the round before, each round in a group. It is None once it has been called off.
        self._group_rounds = {}
        self._serials = itertools.count()
        self._by_lineage, self._outcomes = {}, {}
        # Of the round in hand: its plan, who has exited, and whether a state was destroyed.
        self._plan, self._exited, self._was_state_destroyed = None, [], False
        # Whether one of its members holds a state, which settles whose config is the job's.
        self._is_job_in_round = False
        self._has_flipped_a_bit, self.unnoticed_states = False, set()

    @property
    def size(self):
        return self.roster.wanted

    @property
    def replicas(self):
        """The replicas that the job has had so far, with those that were scaled away."""
        return frozenset(range(self.roster.numbers))

    @property
    def in_groups(self):
        """The replicas that are waiting for a round in their group."""
        return {
            each.replica for each in self.alive.values() if isinstance(each.request, GroupRound)
        }

    def __enter__(self):
        self.restart_the_dead()
        return self

    def __exit__(self, *_):
        for process in self._processes():
            process.throw()

    # What a schedule can do.

    def meet(
        self,
        absent=(),
        *,
        absent_time_out=False,
        deaf=(),
        unlucky=(),
        stage="cursors",
        is_fatal=False,
        with_evicted=False,
    ):
        """Holds one round, and runs its members until they all wait for the next.

        The requests of the `absent` time out, or else stay on their way to a later round. The
        `deaf` are in the round and get no answer. At that `stage` of a transfer, the `unlucky` fail
        or die, while it works for the others. Evicted processes may take their names back.

        The round is in the group if just its members are there, and that gives a plan.
        """
        self._plan, self._was_state_destroyed = None, False
        by_name = self.alive | self.evicted if with_evicted else self.alive
        names, by_name = self._who_meets(sorted(self.replicas.difference(absent)), by_name)
        present = [by_name[name] for name in names if name in by_name]
        requests = [each.request for each in present]
        is_group = all(isinstance(each, GroupRound) and each is requests[0] for each in requests)
        # One that is back in touch with the lighthouse goes there, to learn what it has missed.
        is_group &= not any(p.client.is_cut_off or p.lighthouse != self.lighthouse for p in present)
        if is_group and present and len(present) == len(requests[0].last.members):
            self.meet_in_groups(deaf=deaf, unlucky=unlucky, stage=stage, is_fatal=is_fatal)
            if self._plan or any(each.dead for each in present):
                return
        for process in present:
            if isinstance(process.request, GroupRound):
                self.call_off(process.request.last)
                self._resume(process, _GO_TO_THE_LIGHTHOUSE)
        if names:
            self._quorum_id += names != self._names
            self._names = names
        revoked = {each for process in present for each in process.client.revoked()}
        round_ = Round(
            self._quorum_id,
            tuple(each.request for each in present if each.incarnation_id not in revoked),
            tuple(self._death_notice(name) for name in names if name not in by_name),
        )
        incarnation_ids = [process.incarnation_id for process in present]
        for process in self._processes():
            process.client.is_cut_off = process not in present
            process.storage.pass_a_round()
            if process in present:
                self._answer(process, round_, incarnation_ids, is_heard=process.replica not in deaf)
            elif absent_time_out:
                process.now += _REQUEST_TIMEOUT
                self._resume(process, None)
        self._carry_transfers(set(unlucky), stage, is_fatal)
        self._check_round()

    def meet_in_groups(self, *, deaf=(), unlucky=(), stage="cursors", is_fatal=False):
        """Holds each round in a group that has all its reports. No lighthouse hears of it.

        A report stays in the store after its replica has died. The `deaf` go to the lighthouse.
        """
        waiting = [each for each in self._processes() if isinstance(each.request, GroupRound)]
        for process in waiting:
            process.storage.pass_a_round()
        for round_ in {id(each.request): each.request for each in waiting}.values():
            last, self._plan = round_.last, None
            if not self.group_round_after(last) or len(round_.reports) < len(last.members):
                continue
            answer = ReceivedRound(Round(None, tuple(map(round_.reports.get, last.holders))))
            self._is_job_in_round = True
            for process in (each for each in waiting if each.request is round_):
                process.now += _ROUND_SECONDS / 2
                self._resume(process, _GO_TO_THE_LIGHTHOUSE if process.replica in deaf else answer)
            self.reached["round in the group"] += bool(self._plan)
        self._carry_transfers(set(unlucky), stage, is_fatal)
        self._check_round()

    def meet_until(self, condition, rounds, absent=()):
        """Holds up to that many rounds without faults, and returns whether the condition holds."""
        for _ in range(rounds):
            if condition():
                break
            self.meet(absent)
        return condition()

    def train_to(self, step, absent=()):
        """Holds rounds until all live replicas that are not absent hold that step or a later."""

        def is_there():
            steps = [process.member.step for process in self._among(self.replicas - set(absent))]
            return min(steps, default=-1) >= step

        require(self.meet_until(is_there, 4 * step + 8, absent), 5, f"step {step} is not reached")

    def kill(self, replicas):
        for process in self._among(replicas):
            self._kill(process)

    def lose_a_host(self, replica, rank):
        self.kill([replica])
        self.keepers.lose((replica, rank))

    def restart_the_dead(self):
        for replica in sorted(set(range(self.size)) - set(self.alive)):
            self._start(replica)

    def resize(self, wanted, unheard=()):
        """Scales the job. The news does not reach the `unheard`, except through their peers."""
        old = self.roster
        self.roster = Roster(old.revision + 1, wanted, max(old.numbers, wanted))
        self._notices |= dict.fromkeys(range(old.numbers, wanted), self.roster)
        for process in self._among(self.replicas.difference(unheard)):
            process.agent.roster = self.roster
        self._retire_surplus()
        self.restart_the_dead()

    def slow_down(self, replicas, factor):
        for process in self._among(replicas):
            process.unit_seconds *= factor

    def restart_the_lighthouse(self):
        self.lighthouse, self._quorum_id, self._names = self.lighthouse + 1, 0, None

    def evict(self, replica):
        """Gives a replica up as dead although it runs on, so its death notice is false."""
        if replica in self.evicted:
            self._kill(self.evicted[replica])
        if process := self.alive.pop(replica, None):
            self.evicted[replica], process.is_evicted = process, True
            self._notices[replica] = self.roster
            for peer in self.alive.values():
                peer.group.lose_peer(process.incarnation_id)

    def ask_to_leave(self, replicas):
        """The signal reaches one rank of each."""
        for process in self._among(replicas):
            process.all_ranks[process.replica % self.ranks].session.ask_to_leave()

    def raise_in(self, place, replicas):
        """Has the replicas raise when they next get to "compute", "apply" or "user code"."""
        for process in self._among(replicas):
            process.raises_in = place

    def meet_a_stranger(self, replica):
        """Holds one round in which a process with another config has that replica's number."""
        self.kill([replica])
        self._start(replica, is_stranger=True)
        self.meet()
        self.kill([replica])

    def corrupt(self, replicas):
        """Flips a bit in each of them that holds the newest state, and holds a round.

        It keeps within the promise: it does nothing unless two replicas hold that state.
        """
        versions = [p.member.state_version for p in self.alive.values() if p.history]
        newest = max(versions, key=lambda version: (version.term, version.step), default=None)
        staying = [p for p in self.alive.values() if p.history and not p.is_going]
        holders = [p for p in staying if p.member.state_version == newest]
        if len(holders) < 2:
            return
        for process in holders:
            if process.replica in replicas:
                self._has_flipped_a_bit = True
                process.model.flip_a_bit()
                self._resume(process, None)  # It reports again, with its new checksum.
        self.meet()
        self._has_flipped_a_bit = False

    def flip_a_bit(self, replica):
        """Flips a bit that may go unnoticed for some rounds, but not into a commit or a save."""
        model = self.alive[replica].model
        model.flip_a_bit()
        self._has_flipped_a_bit = True
        self.unnoticed_states.add(model.history)
        self.report_again([replica])

    def flip_a_bit_after_the_vote(self, replica):
        """Flips one just before its next optimizer step, which carries it into the next state."""
        process = self.alive[replica]
        injector, self._has_flipped_a_bit = process.session._injector, True

        def flip_once(phase, step, gradients=None):
            if phase == "apply":
                process.model.has_a_late_flip = True
                del injector.inject_due

        injector.inject_due = flip_once

    def diverge(self, replica, from_step):
        """Has each optimizer step of that replica give other weights than its peers'."""
        self._has_flipped_a_bit, self.diverging = True, (replica, from_step)

    def clamp_weights(self, from_step):
        self._has_flipped_a_bit, self.clamps_from = True, from_step

    def report_again(self, replicas):
        """Has their requests time out, so that the next round sees what has changed since."""
        for process in self._among(replicas):
            self._resume(process, None)

    # What the processes call.

    def group_round_after(self, last):
        return self._group_rounds.setdefault(_name_after(last), GroupRound(last, {}))

    def call_off(self, last):
        self._group_rounds[_name_after(last)] = None

    def host_of(self, process):
        return f"host of {process.replica}"

    def error_of(self, process):
        """Returns by how much the loss of the unit that this process computes now is wrong."""
        return 0

    def is_finite(self, unit, row):
        if unit or not self.non_finite_tries:
            return True
        self.non_finite_tries -= 1
        return False

    def see_plan(self, process, plan, version_before):
        process.plan = plan
        require(process.member.state_version in (version_before, None), 2, "a round moved a state")
        is_turned_away = isinstance(plan, plans.Refuse) or "settings differ" in getattr(
            plan, "reason", ""
        )
        if self._is_job_in_round:
            require(is_turned_away == process.is_stranger, 8, "the wrong replica is turned away")
        if not is_turned_away:
            self._plan = self._plan or plan
            require(plan == self._plan, 1, "the members of a round have different plans")
        self.reached[type(plan).__name__] += 1
        if isinstance(plan, plans.End):
            self.reached[f"end: {plan.ending}"] += 1
        if isinstance(plan, plans.Heal) and plan.ending:
            self.reached["heal in order to save"] += 1
        if isinstance(plan, plans.Restore) and not process.is_stranger:
            may_start = plan.snapshot or plan.checkpoint_step is not None or not self.committed_term
            require(may_start or self._has_evicted_member(plan), 6, "training starts over")

    def hear(self, process, message):
        """Takes a message as the controller would."""
        self.reached[type(message).__name__] += 1
        if process.is_stranger:
            return
        match message:
            case messages.Committed():
                self.committed_term = max(self.committed_term, message.term)
                self.committed_step = message.step
                if len(message.replicas) == self.size:
                    self.reached["commit by all"] += 1
                if len(message.replicas) > self.settings.group_size:
                    self.reached["more replicas than slots"] += 1
            case messages.Healed(overlapped=True):
                self.reached["heal in the background"] += 1
            case messages.Corrupt():
                require(self._has_flipped_a_bit, 1, "replicas have drifted apart")
                self.reached["outvoted" if message.majority else "no majority"] += 1
            case messages.Restored(from_snapshot=True):
                self.reached["snapshot loaded"] += 1
            case messages.WentBack():
                self.keepers.spoiled_term = max(self.keepers.spoiled_term, message.spoiled_term)
            case messages.Restored(finished=True):
                self.reached["final checkpoint loaded"] += 1
            case messages.TrainingFailed() if "come apart" in message.reason:
                self.has_lost_its_state = True
                self.reached["divergence"] += 1
            case messages.TrainingFailed() if "not finite" in message.reason:
                self.reached["never finite"] += 1
            case messages.TrainingFailed() if not self._has_evicted_member(process.plan):
                is_kept = self.disk or any(each.history for each in self.alive.values())
                require(not is_kept, 6, "the job gives up although a state is left")
                self.has_lost_its_state = True
                self.reached["state lost"] += 1
            case messages.Ended(finished=True):
                self._check_finish(process)

    def commit(self, process, plan, sums):
        """Checks a step that a process applies, and returns the state that results."""
        before = process.model.moments
        gradients = [gradient for own in sums for gradient in own]
        slots = {gradient.slot for gradient in gradients}
        settings, size = self.settings, self.settings.units_per_slot
        require(all(each.weights is before for each in gradients), 1, "a gradient is not sound")
        portion = settings.batches.portion(before.step + 1)
        offsets = [
            index + sum(length for at, length in portion.gaps if at <= index)
            for index in range(portion.microbatches)
        ]
        due = [(slot, before.next_rows[slot] + each) for slot in sorted(slots) for each in offsets]
        rows = sorted((each.slot, each.row) for each in gradients)
        require(slots and rows == due, 3, "a row is skipped or trained twice")
        is_seeded = (
            each.unit == each.slot * size + offsets.index(each.row - before.next_rows[each.slot])
            for each in gradients
        )
        require(all(is_seeded), 4, "a batch has the seed of another unit")
        self.reached["gap in the data"] += bool(portion.gaps)
        self.reached["smaller step"] += portion.microbatches < size
        require(settings.shrink or len(slots) == settings.group_size, 4, "a step lacks a slot")
        self._check_deal(plan)
        require(before.step < self.settings.steps, 3, "training goes past its last step")
        if not process.is_evicted:
            for other in self.alive.values():
                # A commit that only some completed is the one step that may be done over.
                if other is not process and self._must_be_kept(other):
                    require(before.includes(other.history.parent), 6, "a later state is dropped")
        # Two attempts at one step may round differently, so each has an outcome of its own.
        attempt = before, plan.quorum.group_name, *(m.round_number for m in plan.quorum.members)
        positions = tuple(at + (slot in slots) for slot, at in enumerate(before.positions))
        outcome = History.after(before, before.step + 1, positions, gradients)
        return self._outcomes.setdefault(attempt, outcome)

    def _must_be_kept(self, process):
        """Returns whether the job has to go on from this process's state, or from a later one."""
        return process.history and process.history.parent

    def _check_deal(self, plan):
        """In a fixed order, only a slot's leading units may have been added up early."""
        size = self.settings.units_per_slot
        self.reached["overlapped sum"] += plan.is_summed
        self.reached["stream on the move"] += bool(plan.supply.paused)
        self.reached["slow replica"] += any(each.slowness > 1 for each in plan.quorum.members)
        for own in plan.contributions.values() if self.settings.fixed_order else ():
            borrowed = [each.units for each in own if each.units[0] % size]
            leading = [each.units for each in own if each.units not in borrowed]
            is_in_order = all(len(units) == 1 for units in borrowed) and all(
                units == tuple(range(units[0], units[0] + size))[: len(units)] for units in leading
            )
            require(is_in_order, 4, "units are added up out of order")
            assert len(borrowed) <= MAX_BORROWED_UNITS
            self.reached["borrowed unit"] += len(borrowed)

    def check_snapshot(self, version, history):
        is_sound = self._by_lineage.get(version.lineage) is history
        require(is_sound, 1, "a state that is not sound is kept as a snapshot")
        self.reached["snapshot"] += 1

    def check_checkpoint(self, step, checkpoint):
        history = checkpoint.history
        is_known = history in self._by_lineage.values()
        require(is_known and history.step == step, 7, "a state that is not sound is saved")
        require(checkpoint.positions == history.positions, 3, "a checkpoint has other positions")

    # Running the processes.

    def _who_meets(self, names, by_name):
        """Returns the names in a round, and by name the processes that are not reported dead."""
        return names, by_name

    def _retire_surplus(self):
        self.ask_to_leave(range(self.size, self.roster.numbers))

    def _death_notice(self, replica):
        return DeathNotice(replica, self.committed_term, self._notices[replica], self.epoch)

    def _processes(self):
        return [*self.alive.values(), *self.evicted.values()]

    def _among(self, replicas):
        return [self.alive[replica] for replica in sorted(replicas) if replica in self.alive]

    def _has_final_checkpoint(self):
        return any(checkpoint.is_final for checkpoint in self.disk.values())

    def _has_evicted_member(self, plan):
        evicted = {process.incarnation_id for process in self.evicted.values()}
        return not evicted.isdisjoint(plan.quorum.incarnation_ids)

    def _start(self, replica, is_stranger=False):
        process = Process(self, replica, f"p{next(self._serials)}", is_stranger)
        for peer in self.alive.values():
            peer.agent.admitted_peers += self.announces_joiners
        self.alive[replica] = process
        process.switch()

    def _resume(self, process, value):
        """With None it reports again, even if it is waiting in its group."""
        if value is None and isinstance(process.request, GroupRound):
            self.call_off(process.request.last)
            process.switch(None)
        if isinstance(value, Exception):
            process.throw(value)
        else:
            process.switch(None if value is _GO_TO_THE_LIGHTHOUSE else value)
        if process.dead:
            self._forget(process)
            self._exited.append(process)

    def _kill(self, process):
        process.throw()
        self._forget(process)
        self._was_state_destroyed = True

    def _forget(self, process):
        del (self.evicted if process.is_evicted else self.alive)[process.replica]
        self._notices[process.replica] = self.roster

    def _answer(self, process, round_, incarnation_ids, is_heard):
        process.now += _ROUND_SECONDS
        process.client.last_contact = process.now
        if not is_heard:
            return self._resume(process, None)
        is_same_lighthouse = process.lighthouse == self.lighthouse
        process.lighthouse, process.client.last_members = self.lighthouse, incarnation_ids
        if process.is_evicted:
            self.reached["round after a false death notice"] += 1
        if all(report is not process.request for report in round_.reports):
            self.reached["shut out"] += 1
            return self._resume(process, RuntimeError("the controller has given this replica up"))
        self._is_job_in_round = any(report.state_version for report in round_.reports)
        return self._resume(process, ReceivedRound(round_, is_same_lighthouse))

    def _carry_transfers(self, unlucky, stage, is_fatal):
        """Completes each transfer whose replicas have all arrived. The rest time out in turn."""
        while waiting := [p for p in self._processes() if isinstance(p.request, Transfer)]:
            arrived = {}
            for process in waiting:
                transfer = process.request
                key = transfer.stage, transfer.key, transfer.replicas
                arrived.setdefault(key, []).append(process)
            complete = [
                each
                for (*_, replicas), each in arrived.items()
                if len(each) == len(replicas)
                and not any(link.issubset(replicas) for link in self.broken_links)
            ]
            if not complete:
                self._resume(waiting[0], None)
            for processes in complete:
                payloads = [process.request.payload for process in processes]
                for process in processes:
                    if process.request.stage != stage or process.replica not in unlucky:
                        self._resume(process, Delivery(payloads, fails_on=()))
                        continue
                    self.reached[f"failure in {stage}"] += 1
                    if is_fatal:
                        self._kill(process)
                    elif self.ranks == 2 and (rank := self.dice.choice([0, 1, None])) is not None:
                        self.reached["failure on one rank"] += 1
                        self._resume(process, Delivery(payloads, fails_on=(rank,)))
                    else:
                        self._resume(process, None)

    # Checking the promises between rounds.

    def _check_round(self):
        for process in self._processes():
            if version := process.member.state_version:
                history = process.model.history
                require(history, 2, "a half overwritten state passes for sound")
                if history in self.unnoticed_states:
                    continue
                known = self._by_lineage.setdefault(version.lineage, history)
                require(known is history, 1, "two different states have one lineage")
                require(version.step == history.step, 2, "the step count is not the state's")
                places = tuple(process.streams.positions), process.model.next_rows()
                require(places == (history.positions, history.next_rows), 3, "a cursor is wrong")
                for second in process.all_ranks[1:]:
                    require(second.member.state_version == version, 1, "the ranks' states differ")
                    is_alike = second.streams.cursors == process.streams.cursors
                    require(is_alike, 3, "the ranks' cursors differ")
        exited, self._exited = self._exited, []
        if any(each.is_evicted or (each.error and not each.history) for each in exited):
            self._was_state_destroyed = True
        for process in exited:
            self._check_exit(process)

    def _check_exit(self, process):
        """Checks that a process that has exited by itself took no progress with it."""
        if isinstance(process.error, Injected):
            self.reached[f"exception in {process.error}"] += 1
        elif not process.error and process.is_going:
            self.reached["left"] += 1
        history, plan = process.history, process.plan
        if process.is_evicted or not (history and self.settings.checkpoint_interval):
            return
        if process.replica not in plan.quorum.holders:  # Another has a state that replaces it.
            return
        if self._has_final_checkpoint():  # Nothing may displace the job's result.
            return
        # The others may have failed at the commit after which it left. They do that step again.
        has_left_at_commit = isinstance(plan, plans.Commit) and not process.error
        step = history.step - has_left_at_commit
        kept = [*self.disk, *(each.history.step for each in self._processes() if each.history)]
        if max(kept, default=0) >= step or self._was_state_destroyed:
            return
        endings = [each for each in process.messages if isinstance(each, messages.Ended)]
        is_known = any(getattr(each, "save_error", "") for each in (plan, *endings))
        # After an exception nothing sends `Ended`. The storage reports its own failure.
        is_known = is_known or (process.error and process.storage.has_failed)
        require(is_known and self.reached["failed save"], 7, f"step {step} is lost in silence")
        self.reached["final save given up"] += 1

    def _check_finish(self, process):
        plan, state = process.plan, process.plan.quorum.state_version
        assert plan.ending is Ending.FINISH
        positions = self._by_lineage[state.lineage].positions
        is_at_last_step = state.step == self.settings.steps
        require(is_at_last_step or self.rows in positions, 3, "the job finishes early")
        if self.settings.checkpoint_interval and not plan.save_error:
            require(self._has_final_checkpoint(), 7, "the job finishes without a final checkpoint")
        self.is_finished = True
        self.reached["end of the job" if is_at_last_step else "end of the data"] += 1

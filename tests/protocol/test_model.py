"""Drives the real protocol code through an adversary's schedule, with no processes or clock.

A training state is modelled as the tuple of all that went into it, so two states are equal
exactly when real weights would be. The adversary picks who meets whom, which covers every
timing of heartbeats and partitions (promise 5).
"""

import itertools
from dataclasses import dataclass, field

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as explore

from titan_elastic.protocol import admission, history, saving
from titan_elastic.protocol import plans as kinds
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Contribution, DeathNotice, Ending, Round, SharedSettings

SETTINGS = settings(
    max_examples=200, stateful_step_count=40, derandomize=True, database=None, deadline=None
)
REPLICAS = st.frozensets(st.integers(0, 7), max_size=3)


def samples_of(state):
    """The state's first entry stands for its initial weights."""
    return [sample for _, samples in state[1:] for sample in samples]


def position(state, slot):
    return sum(drawn == slot for drawn, _ in samples_of(state))


@dataclass
class Process:
    member: Member
    lighthouse: int
    state: tuple | None = None
    # For each finished slot, the state that its gradient was computed from.
    gradients: dict = field(default_factory=dict)
    leaving: bool = False
    failing: bool = False
    pauses_saving: bool = False

    @property
    def is_stranger(self):
        return bool(self.member.config_digest)


class Job(RuleBasedStateMachine):
    @initialize(size=st.integers(2, 8), shrink=st.booleans(), interval=st.sampled_from([0, 3]))
    def launch(self, size, shrink, interval):
        self.rules = SharedSettings(size, steps=10**6, shrink=shrink, checkpoint_interval=interval)
        self.merge, self.heals_behind = size % 2 == 0, size % 3 != 0 or shrink
        self.serial = itertools.count()
        self.lighthouse, self.quorum_id, self.seats = 0, 0, None
        self.committed_term, self.commits, self.failed = 0, 0, False
        self.disk, self.by_lineage, self.alive = {}, {}, {}
        self.broken_disks, self.is_poisoned, self.gave_up_saving = set(), False, False
        self.restart_the_dead()

    def among(self, numbers):
        return {number % self.rules.group_size for number in numbers}

    @rule(victims=REPLICAS)
    def crash(self, victims):
        for replica in self.among(victims):
            self.alive.pop(replica, None)

    @rule()
    def restart_the_dead(self):
        for replica in set(range(self.rules.group_size)) - set(self.alive):
            member = Member(self.rules, replica, f"p{next(self.serial)}", self.committed_term)
            self.alive[replica] = Process(member, self.lighthouse)

    @rule(number=st.integers(0, 7))
    def restart_with_other_settings(self, number):
        [replica] = self.among([number])
        stranger = Member(self.rules, replica, f"p{next(self.serial)}", config_digest="other")
        self.alive[replica] = Process(stranger, self.lighthouse)
        self.meet(set())

    @rule(replicas=REPLICAS, inverted=st.booleans())
    def break_disks(self, replicas, inverted):
        replicas = self.among(replicas)
        self.broken_disks = set(range(self.rules.group_size)) - replicas if inverted else replicas

    @rule(replicas=REPLICAS, inverted=st.booleans(), by_exception=st.booleans())
    def make_go(self, replicas, inverted, by_exception):
        """A signal, a drain or a controller that gives up; or else an exception."""
        for replica, process in self.alive.items():
            if (replica in self.among(replicas)) != inverted:
                process.failing |= by_exception
                process.leaving |= not by_exception
        for _ in range(3):
            self.meet(set())

    @rule()
    def meet_a_row_that_is_never_finite(self):
        self.is_poisoned = True
        for _ in range(5):
            self.meet(set())
        self.is_poisoned = False

    @rule()
    def restart_the_lighthouse(self):
        self.lighthouse, self.quorum_id, self.seats = self.lighthouse + 1, 0, None

    @rule(absent=REPLICAS, inverted=st.booleans(), rounds=st.integers(1, 7))
    def meet_undisturbed(self, absent, inverted, rounds):
        absent = self.among(absent)
        for _ in range(rounds):
            self.meet(set(range(self.rules.group_size)) - absent if inverted else absent)

    @rule(absent=REPLICAS, deaf=REPLICAS)
    def lose_replies(self, absent, deaf):
        self.meet(self.among(absent), deaf=self.among(deaf))

    @rule(lucky=REPLICAS, rounds=st.integers(0, 4))
    def finish_a_transfer_in_part(self, lucky, rounds):
        """Then those for whom it failed go on without the lucky ones."""
        lucky = self.among(lucky)
        self.meet(set(), unlucky=set(self.alive) - lucky)
        for _ in range(rounds):
            self.meet(lucky)

    def meet(self, absent, deaf=frozenset(), unlucky=frozenset()):
        seats = [seat for seat in range(self.rules.group_size) if seat not in absent]
        present = {seat: self.alive[seat] for seat in seats if seat in self.alive}
        if self.failed or not seats:
            return
        self.quorum_id += seats != self.seats
        self.seats = seats
        stored = max(self.disk, default=None)
        round_ = Round(
            self.quorum_id,
            tuple(
                p.member.report(
                    loadable_step=None if p.member.saw_every_quorum else stored,
                    prefers_background_heal=self.heals_behind,
                    is_leaving=p.leaving,
                    is_crashing=p.failing,
                    is_backing_off=p.pauses_saving,
                )
                for p in present.values()
            ),
            tuple(DeathNotice(seat, self.committed_term) for seat in seats if seat not in present),
        )
        plans = {}
        for replica, process in present.items():
            if replica not in deaf:
                before = process.member.state_version
                plans[replica] = process.member.observe(
                    round_, process.lighthouse == self.lighthouse
                )
                process.lighthouse = self.lighthouse
                assert process.member.state_version in (before, None), "promise 2"
                process.pauses_saving = False
        if any(process.is_stranger for process in present.values()):
            plans, present = self.without_strangers(plans, present)
        if plans:
            plan = next(iter(plans.values()))
            assert all(other == plan for other in plans.values())
            # A transfer needs every member to take part, and may still fail for some.
            succeeds = set(plans) - unlucky if len(plans) == len(present) else set()
            self.act(plan, {replica: present[replica] for replica in plans}, succeeds)

    def without_strangers(self, plans, present):
        """With no state in the round, nobody can tell whose settings are the job's."""
        ours = {replica: p for replica, p in present.items() if not p.is_stranger}
        refused = {replica for replica, plan in plans.items() if isinstance(plan, kinds.Refuse)}
        if any(process.member.state_version for process in ours.values()):
            assert refused == set(plans) - set(ours), "promise 8"
        for replica in refused | (set(present) - set(ours)):
            del self.alive[replica]
        admitted = {r: p for r, p in plans.items() if r in ours and r not in refused}
        return {
            r: plan for r, plan in admitted.items() if "differ" not in getattr(plan, "reason", "")
        }, ours

    def save(self, plan, process):
        member = process.member
        if member.replica in self.broken_disks:
            member.record_failed_save("the disk is full")
            process.pauses_saving = member.failed_saves == 2
            if (
                isinstance(plan, kinds.FinalSave) and member.failed_saves > 2
            ):  # Its time has run out.
                member.final_save_done, self.gave_up_saving = plan.ending, True
            return
        if (
            plan.quorum.term or plan.quorum.state_version.step not in self.disk
        ):  # A fenced save displaces nothing.
            self.disk[plan.quorum.state_version.step] = process.state
        member.record_saved(plan.quorum.state_version.step)
        if isinstance(plan, kinds.FinalSave):
            member.record_final_save(plan.ending)

    def let_go(self, plan, actors):
        """Ends the processes that the plan lets go, and checks that they take nothing with them."""
        goes = {
            kinds.Wait: lambda process: process.leaving or process.failing,
            Ending.CRASH: lambda process: process.failing,
            kinds.Commit: lambda process: (
                process.leaving and process.member.state_version == plan.outcome
            ),
            Ending.STOP: lambda process: True,
            Ending.FAIL: lambda process: True,
        }.get(plan.ending if isinstance(plan, kinds.End) else type(plan), lambda process: False)
        gone = [self.alive.pop(replica) for replica, process in actors.items() if goes(process)]
        if not (gone and plan.quorum.state_version and self.rules.checkpoint_interval):
            return
        stayers = [p for p in self.alive.values() if not (p.leaving or p.failing)]
        kept = [
            *self.disk,
            *(p.member.state_version.step for p in stayers if p.member.state_version),
        ]
        assert max(kept, default=-1) >= plan.quorum.state_version.step or self.gave_up_saving, (
            "promise 7"
        )
        if not stayers and plan.quorum.state_version.step > max(self.disk, default=-1):
            assert plan.save_error, "promise 7: an unsaved stop must be known as one"

    def act(self, plan, actors, succeeds):
        self.carry_out(plan, actors, succeeds)
        self.let_go(plan, actors)

    def carry_out(self, plan, actors, succeeds):
        if (
            isinstance(plan, kinds.End)
            and plan.ending is Ending.FAIL
            and not plan.quorum.state_version
        ):
            assert not self.disk and all(
                p.member.state_version is None for p in self.alive.values()
            )
            self.failed = True
        if isinstance(plan, kinds.Commit) and succeeds & set(plan.quorum.holders):
            outcome = self.check_commit(plan)
        for replica, process in actors.items():
            member = process.member
            if isinstance(plan, kinds.Restore) and plan.replica == replica:
                assert plan.checkpoint_step is not None or not self.commits, "promise 6"
                process.state = self.disk.get(plan.checkpoint_step) or (next(self.serial),)
                positions = tuple(position(process.state, s) for s in range(self.rules.group_size))
                member.start_history(plan.quorum, len(process.state) - 1, positions)
            elif isinstance(plan, kinds.Save | kinds.FinalSave) and plan.checkpointer == replica:
                self.save(plan, process)
            elif isinstance(plan, kinds.Heal) and replica in plan.donors:
                if replica in succeeds:  # Otherwise it puts its old state back.
                    [process.state] = {self.alive[donor].state for donor in plan.donors[replica]}
                    member.adopt(plan.quorum.state_version)
            elif isinstance(plan, kinds.Commit) and replica in succeeds - set(plan.quorum.holders):
                # Only a donor that has committed sends, and then it sends the outcome.
                if replica not in plan.donors or not succeeds.issuperset(plan.donors[replica]):
                    member.group_name = None
                    continue
                process.state = outcome
                member.adopt(plan.outcome)
            elif isinstance(plan, kinds.Commit) and replica in succeeds:
                process.state = outcome
                member.commit(plan)
            if isinstance(plan, kinds.Heal | kinds.Commit) and replica not in succeeds:
                # The exchange may have got far enough to spoil this replica's gradients.
                if isinstance(plan, kinds.Commit) and (replica + member.round_number) % 2:
                    member.drop_contributions()
                member.group_name = None
                continue
            for slot in getattr(plan, "slots", {}).get(replica, ()):
                if self.is_poisoned and slot == 0:
                    member.non_finite_slots.append(slot)
                    continue
                process.gradients[slot] = process.state
                member.add_contribution(Contribution((slot,)), self.merge)

    def check_commit(self, plan):
        states = {self.alive[holder].state for holder in plan.quorum.holders}
        assert len(states) == 1, "promise 1"
        [state] = states
        slots = []
        for replica, shares in plan.contributions.items():
            for slot in (slot for share in shares for slot in share.slots):
                assert self.alive[replica].gradients[slot] == state, "promise 1"
                slots.append(slot)
        assert slots and len(set(slots)) == len(slots), "promise 3"
        assert self.rules.shrink or len(slots) == self.rules.group_size, "promise 4"
        for other in self.alive.values():
            if other.member.state_version:
                # A commit that only some completed is the one step that may be done over.
                assert state[: len(other.state) - 1] == other.state[:-1], "promise 6"
        self.commits += 1
        self.committed_term = max(self.committed_term, plan.quorum.term)
        return (*state, (next(self.serial), tuple((s, position(state, s)) for s in sorted(slots))))

    @invariant()
    def marks_tell_the_truth(self):
        for process in self.alive.values():
            if mark := process.member.state_version:
                state = process.state
                assert self.by_lineage.setdefault(mark.lineage, state) == state, "promise 1"
                assert mark.step == len(state) - 1, "promise 2"
                for slot, at in enumerate(mark.positions):
                    drawn = [index for owner, index in samples_of(state) if owner == slot]
                    assert drawn == list(range(at)), "promise 3"

    def teardown(self):
        """Whatever happened cost time only: once it is over, all train together (promise 5).

        They do so beside a stranger, and with a disk that fails (promise 8). Then all crash.
        """
        if not hasattr(self, "alive"):
            return
        self.broken_disks = set()
        for _ in range(12):  # For those that were going.
            self.meet(set())
        self.restart_the_dead()
        self.broken_disks, commits = {0}, self.commits
        for _ in range(24):
            self.meet(set())
            self.restart_the_dead()
        assert self.failed or self.commits > commits, "promise 5"
        if self.failed:
            return
        commits, last = self.commits, self.rules.group_size - 1
        for _ in range(8):
            self.restart_with_other_settings(last)
        assert self.commits > commits, "promise 8"
        self.make_go(frozenset(), inverted=True, by_exception=True)


def test_the_promises_hold_under_crashes_lost_replies_partitions_and_restarts():
    explore(Job, settings=SETTINGS)


def same_step(held, wanted):
    return bool(held and wanted) and held.step == wanted.step


@pytest.mark.parametrize(
    ("module", "check", "replacement", "promises"),
    [
        (history, "is_same_state", same_step, "1"),
        (history, "unaccounted_replicas", lambda rules, round_: [], "16"),
        (
            saving,
            "save_if_no_holder_stays",
            lambda _, quorum, ending: kinds.End(quorum, ending),
            "7",
        ),
        (admission, "admitted", tuple, "8"),
    ],
    ids=["lineage", "absent replicas", "the last holder saves", "settings"],
)
def test_the_model_fails_without_a_check(monkeypatch, module, check, replacement, promises):
    monkeypatch.setattr(module, check, replacement)
    first_failure = settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=f"promise [{promises}]"):
        explore(Job, settings=first_failure)

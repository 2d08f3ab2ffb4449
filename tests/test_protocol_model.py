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

from titan_elastic.protocol import history
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Action, Round, Rules, Share, Vacancy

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


class Job(RuleBasedStateMachine):
    @initialize(size=st.integers(2, 8), shrink=st.booleans(), interval=st.sampled_from([0, 3]))
    def launch(self, size, shrink, interval):
        self.rules = Rules(size, steps=10**6, shrink=shrink, checkpoint_interval=interval)
        self.merge, self.heals_behind = size % 2 == 0, size % 3 != 0 or shrink
        self.serial = itertools.count()
        self.lighthouse, self.quorum_id, self.seats = 0, 0, None
        self.committed_term, self.commits, self.failed = 0, 0, False
        self.disk, self.by_lineage, self.alive = {}, {}, {}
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
                    stored=None if p.member.witness else stored, heals_behind=self.heals_behind
                )
                for p in present.values()
            ),
            tuple(Vacancy(seat, self.committed_term) for seat in seats if seat not in present),
        )
        plans = {}
        for replica, process in present.items():
            if replica not in deaf:
                before = process.member.mark
                plans[replica] = process.member.observe(
                    round_, process.lighthouse == self.lighthouse
                )
                process.lighthouse = self.lighthouse
                assert process.member.mark in (before, None), "promise 2"
        if plans:
            plan = next(iter(plans.values()))
            assert all(other == plan for other in plans.values())
            # A transfer needs every member to take part, and may still fail for some.
            succeeds = set(plans) - unlucky if len(plans) == len(present) else set()
            self.act(plan, {replica: present[replica] for replica in plans}, succeeds)

    def act(self, plan, actors, succeeds):
        if plan.action is Action.FAIL:
            assert not self.disk and all(p.member.mark is None for p in self.alive.values())
            self.failed = True
        if plan.action is Action.COMMIT and succeeds & set(plan.holders):
            outcome = self.check_commit(plan)
        for replica, process in actors.items():
            member = process.member
            if plan.action is Action.RESTORE and plan.actor == replica:
                assert plan.stored is not None or not self.commits, "promise 6"
                process.state = self.disk.get(plan.stored) or (next(self.serial),)
                positions = tuple(position(process.state, s) for s in range(self.rules.group_size))
                member.originate(plan, len(process.state) - 1, positions)
            elif plan.action is Action.SAVE and plan.actor == replica:
                self.disk[plan.mark.step], member.saved = process.state, plan.mark.step
            elif plan.action is Action.HEAL and replica in plan.donors:
                member.adopt(None)
                if replica in succeeds:
                    [process.state] = {self.alive[donor].state for donor in plan.donors[replica]}
                    member.adopt(plan.mark)
            elif plan.action is Action.COMMIT and replica in succeeds - set(plan.holders):
                member.adopt(None)
                # Only a donor that has committed sends, and then it sends the outcome.
                if replica not in plan.donors or not succeeds.issuperset(plan.donors[replica]):
                    member.group = None
                    continue
                process.state = outcome
                member.adopt(plan.outcome)
            elif plan.action is Action.COMMIT and replica in succeeds:
                process.state = outcome
                member.commit(plan)
            if plan.action in (Action.HEAL, Action.COMMIT) and replica not in succeeds:
                # The exchange may have got far enough to spoil this replica's gradients.
                if plan.action is Action.COMMIT and (replica + member.round) % 2:
                    member.drop_shares()
                member.group = None
                continue
            for slot in plan.slots.get(replica, ()):
                process.gradients[slot] = process.state
                member.finish_slot(Share((slot,)), self.merge)

    def check_commit(self, plan):
        states = {self.alive[holder].state for holder in plan.holders}
        assert len(states) == 1, "promise 1"
        [state] = states
        slots = []
        for replica, shares in plan.shares.items():
            for slot in (slot for share in shares for slot in share.slots):
                assert self.alive[replica].gradients[slot] == state, "promise 1"
                slots.append(slot)
        assert slots and len(set(slots)) == len(slots), "promise 3"
        assert self.rules.shrink or len(slots) == self.rules.group_size, "promise 4"
        for other in self.alive.values():
            if other.member.mark:
                # A commit that only some completed is the one step that may be done over.
                assert state[: len(other.state) - 1] == other.state[:-1], "promise 6"
        self.commits += 1
        self.committed_term = max(self.committed_term, plan.term)
        return (*state, (next(self.serial), tuple((s, position(state, s)) for s in sorted(slots))))

    @invariant()
    def marks_tell_the_truth(self):
        for process in self.alive.values():
            if mark := process.member.mark:
                state = process.state
                assert self.by_lineage.setdefault(mark.lineage, state) == state, "promise 1"
                assert mark.step == len(state) - 1, "promise 2"
                for slot, at in enumerate(mark.positions):
                    drawn = [index for owner, index in samples_of(state) if owner == slot]
                    assert drawn == list(range(at)), "promise 3"

    def teardown(self):
        """Whatever happened cost time only: once it is over, all train together (promise 5)."""
        if hasattr(self, "alive"):
            self.restart_the_dead()
            commits = self.commits
            for _ in range(12):
                self.meet(set())
            assert self.failed or self.commits > commits, "promise 5"


def test_the_promises_hold_under_crashes_lost_replies_partitions_and_restarts():
    explore(Job, settings=SETTINGS)


@pytest.mark.parametrize(
    ("check", "replacement", "promise"),
    [
        ("holds", lambda held, wanted: bool(held and wanted) and held.step == wanted.step, 1),
        ("unaccounted", lambda rules, round_: [], 6),
    ],
    ids=["lineage", "absent replicas"],
)
def test_the_model_fails_without_a_check(monkeypatch, check, replacement, promise):
    monkeypatch.setattr(history, check, replacement)
    first_failure = settings(SETTINGS, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=f"promise [1{promise}]"):
        explore(Job, settings=first_failure)

"""As `test_model.py`, with controllers that follow each other, each with its own lighthouse."""

import pytest
from simulation import schedules
from simulation.cluster import SimulatedCluster
from simulation.job import BrokenPromise
from simulation.process import install_stand_ins
from simulation.schedules import (
    FAULTS,
    RandomFaults,
    explore,
)

from titan_elastic.protocol import history

CASES = [
    "commit at the old lighthouse",
    "commit at the new lighthouse during a partition",
    "term refused: the other side was first",
    "run folder out of reach",
    "commit in the group while there are two lighthouses",
]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    install_stand_ins(monkeypatch)


def steps(job):
    return [job.alive[replica].member.step for replica in sorted(job.alive)]


class ClusterFaults(RandomFaults):
    def lose_the_controller(self):
        """Its host may take replicas with it, of which the next controller knows nothing yet."""
        job, lost = self._job, self._few()
        job.kill(lost)
        job.succeed()
        job.move(job.replicas)
        self._meet(4, lost)

    def split_in_two(self):
        """Each side has a controller and a lighthouse, and replicas may change sides."""
        job, dice, moved = self._job, self._dice, self._few_or_most()
        job.succeed()
        staying = [each.history for each in job.alive.values() if each.replica not in moved]
        # Otherwise it gives up the only holders, which loses progress with one controller too.
        has_the_newest = any(
            all(own.includes(each.history) for each in job.alive.values() if each.history)
            for own in filter(None, staying)
        )
        job.move(moved)
        if has_the_newest and dice.random() < 0.5:
            job.old_controller_gives_up(moved)
        for _ in range(dice.randint(2, 14)):
            commits = job.reached["Committed"]
            options = dice.choice([{}, {}, {}, {"deaf": self._few()}, {"unlucky": self._few()}])
            if dice.random() < 0.25:
                job.meet_in_groups(**options)
                job.reached[CASES[4]] += job.reached["Committed"] - commits
            elif dice.random() < 0.5:
                job.meet(**options)
                job.reached[CASES[1]] += job.reached["Committed"] - commits
            else:
                job.meet_at_the_old_lighthouse(**options)
            if dice.random() < 0.1:
                job.move([self._one()])
        job.move(job.replicas)

    def lose_the_run_folder(self):
        self._job.without_run_folder = self._few_or_most()
        self._dice.choice([self.partition, self.split_in_two, self.recover])()
        self._job.without_run_folder = frozenset()


def run_random_schedule(seed):
    names = FAULTS + ["lose_the_controller", "lose_the_run_folder"] * 2 + ["split_in_two"] * 6
    return schedules.run_random_schedule(seed, SimulatedCluster, ClusterFaults, names)


def test_the_promises_hold_with_two_controllers_and_two_lighthouses():
    reached = explore(range(48), run_random_schedule)
    assert [case for case in CASES if not reached[case]] == []


@pytest.mark.soak
def test_the_promises_hold_in_many_more_schedules_on_a_cluster():
    explore(range(48, 320), run_random_schedule)


def the_controllers_host_takes_a_replica_with_it():
    """Nobody can vouch for that replica's death."""
    with SimulatedCluster(2) as job:
        job.train_to(2)
        job.kill([0])
        job.succeed()
        job.move(job.replicas)
        job.train_to(4, absent=[0])


def both_sides_try_to_go_on():
    with SimulatedCluster(2) as job:
        job.train_to(2)
        job.succeed()
        job.move([1])
        job.old_controller_gives_up([1])
        for _ in range(8):
            job.meet()
            job.meet_at_the_old_lighthouse()
        assert steps(job)[0] == 2 < steps(job)[1]
        job.move(job.replicas)
        job.train_to(12)


def the_old_side_has_gone_on_before_the_adoption():
    with SimulatedCluster(2) as job:
        job.train_to(2)
        job.train_to(5, absent=[1])
        job.succeed()
        job.move([1])
        for _ in range(4):
            job.meet()
        assert "no word from replica 0" in job.alive[1].plan.reason
        job.move(job.replicas)
        job.train_to(6)


def everybody_may_record_a_term(monkeypatch):
    monkeypatch.setattr(SimulatedCluster, "replace_record", lambda job, process, old, new: new)


def nobody_takes_over(monkeypatch):
    monkeypatch.setattr(history, "may_succeed", lambda round_: False)


def anybody_takes_over(monkeypatch):
    monkeypatch.setattr(history, "may_succeed", lambda round_: round_.epoch > 1)


MUTATIONS = [
    (the_controllers_host_takes_a_replica_with_it, nobody_takes_over, 5),
    (both_sides_try_to_go_on, everybody_may_record_a_term, 6),
    (the_old_side_has_gone_on_before_the_adoption, anybody_takes_over, 6),
]


@pytest.mark.parametrize(("schedule", "remove_the_check", "promise"), MUTATIONS)
def test_a_schedule_passes_with_its_check_and_breaks_a_promise_without(
    monkeypatch, schedule, remove_the_check, promise
):
    schedule()
    remove_the_check(monkeypatch)
    with pytest.raises(BrokenPromise, match=f"promise {promise}"):
        schedule()


def test_a_replica_that_has_moved_to_a_new_lighthouse_meets_its_old_group_no_more():
    with SimulatedCluster(3) as job:
        job.train_to(2)
        job.succeed()
        job.meet_in_groups()
        assert steps(job) == [3, 3, 3]
        job.move([1])
        for _ in range(4):
            job.meet_in_groups()
            job.meet()
        assert steps(job)[0] == steps(job)[2] == 3 < steps(job)[1]


def test_a_minority_that_is_cut_off_with_the_lighthouse_leaves_the_training_to_the_rest():
    with SimulatedCluster(3) as job:
        job.train_to(2)
        for _ in range(4):
            job.meet(absent=[1, 2])
        job.succeed()
        job.move([1, 2])
        job.train_to(5, absent=[0])
        assert steps(job) == [2, 5, 5]

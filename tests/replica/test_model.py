"""Drives real sessions through schedules of faults, and checks the promises after every round.

`support/simulation/job.py` has the checks. A random schedule depends on its seed alone, so one that
fails can be run again by itself with `run_random_schedule(seed)`.
"""

import random
from collections import Counter

import pytest
from simulation.job import ENDLESS, BrokenPromise, SimulatedJob, require
from simulation.network import STAGES
from simulation.process import install_stand_ins

from titan_elastic.protocol import admission, history, plans, saving
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Ending
from titan_elastic.replica.transfers import Transfers

FAULTS_IN_A_SCHEDULE = 25
PLANS = [
    kind.__name__
    for kind in vars(plans).values()
    if isinstance(kind, type) and issubclass(kind, plans.Plan) and not kind.__subclasses__()
]
CASES = [
    *PLANS,
    *(f"end: {ending}" for ending in Ending),
    *(f"failure in {stage}" for stage in STAGES),
    *(f"exception in {place}" for place in ("compute", "apply", "user code")),
    *("left", "heal in the background", "outvoted", "no majority", "NotFinite", "never finite"),
    *("end of the job", "end of the data", "Restored", "final checkpoint loaded", "state lost"),
    *("save", "fenced save", "failed save", "final save given up", "heal in order to save"),
    *("round after a false death notice", "shut out"),
    *("borrowed unit", "overlapped sum", "slow replica", "more replicas than slots"),
    *("stream on the move", "wait for a seek"),
]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    install_stand_ins(monkeypatch)


def random_job(dice):
    size = dice.choice([2, 2, 3, 3, 3, 4, 4, 5, 8])
    steps, rows = dice.choice([(ENDLESS, ENDLESS)] * 3 + [(6, ENDLESS), (ENDLESS, 6)])
    return SimulatedJob(
        size,
        steps,
        rows,
        units_per_slot=dice.choice([1, 1, 2, 3, 7]),
        fixed_order=dice.random() < 0.5,
        read_ahead_steps=dice.choice([0, 1, 6, 6]),
        seek_seconds=dice.choice([0, 2, 20]),
        overlaps=dice.random() < 0.4,
        heals_in_background=dice.random() < 0.6,
        saves_in_background=dice.random() < 0.5,
        checksum_interval=dice.choice([1, 1, ENDLESS]),
        shrink=dice.random() < 0.4,
        min_replicas=dice.choice([1, 1, 1, min(2, size - 1)]),
        checkpoint_interval=dice.choice([0, 3, 3, 3, 50]),
    )


class RandomFaults:
    """Each public method does one thing to the job, with random replicas and for a random time."""

    def __init__(self, job, dice):
        self._job, self._dice = job, dice

    def _one(self):
        return self._dice.randrange(len(self._job.replicas))

    def _few(self):
        return frozenset(self._one() for _ in range(self._dice.choice([0, 1, 1, 1, 2, 3])))

    def _few_or_most(self):
        return self._job.replicas - self._few() if self._dice.random() < 0.4 else self._few()

    def _meet(self, most_rounds, absent=(), **options):
        for _ in range(self._dice.randint(1, most_rounds)):
            self._job.meet(absent, **options)

    def kill(self):
        self._job.kill(self._few())

    def restart_the_dead(self):
        self._job.restart_the_dead()

    def recover(self):
        self._job.restart_the_dead()
        self._meet(6)

    def restart_the_lighthouse(self):
        self._job.restart_the_lighthouse()

    def partition(self):
        self._meet(6, self._few_or_most(), absent_time_out=self._dice.random() < 0.5)

    def lose_replies(self):
        self._job.meet(self._few(), deaf=self._few())

    def finish_a_transfer_in_part(self):
        """Those for whom it failed may then go on without the others."""
        unlucky, is_fatal = self._few_or_most(), self._dice.random() < 0.25
        stage = self._dice.choice(["sums", "sums", "shipments"])
        self._job.meet(unlucky=unlucky, stage=stage, is_fatal=is_fatal)
        self._meet(4, self._dice.choice([(), self._job.replicas - unlucky]))

    def disturb_an_overlapped_sum(self):
        self.recover()
        self._meet(3, unlucky=self._few(), stage="early sums", is_fatal=self._dice.random() < 0.25)

    def disturb_a_rejoin(self):
        self._job.restart_the_dead()
        stage, is_fatal = self._dice.choice(STAGES), self._dice.random() < 0.25
        self._meet(3, unlucky=self._few(), stage=stage, is_fatal=is_fatal)

    def break_disks(self):
        self._job.broken_disks = self._few_or_most()

    def break_the_export(self):
        self._job.has_broken_export = self._dice.random() < 0.3

    def ask_to_leave(self):
        self._job.ask_to_leave(self._few_or_most())
        self._meet(4, self._few(), absent_time_out=True)

    def raise_an_exception(self):
        place = self._dice.choice(["compute", "compute", "user code", "apply"])
        self._job.raise_in(place, self._few() if place == "apply" else self._few_or_most())
        self._meet(4)

    def meet_a_stranger(self):
        self._job.meet_a_stranger(self._one())

    def flip_bits(self):
        self._job.corrupt(self._few())

    def compute_a_nan(self):
        self._job.non_finite_tries = self._dice.choice([1, 1, ENDLESS])
        self._meet(5)
        self._job.non_finite_tries = 0

    def resize(self):
        settings = self._job.settings
        wanted = self._dice.randint(settings.min_replicas, min(settings.units, 6))
        self._job.resize(wanted, unheard=self._few_or_most())
        self._meet(4, self._few())

    def slow_down(self):
        self._job.slow_down(self._few(), self._dice.choice([1.3, 2, 10]))
        self._meet(8)

    def evict_a_healthy_replica(self):
        self._job.evict(self._one())
        for _ in range(3):
            self._job.meet(self._few(), with_evicted=self._dice.random() < 0.5)


FAULTS = [name for name in vars(RandomFaults) if not name.startswith("_")] + ["recover"] * 2


def check_that_only_time_was_lost(job):
    """Once the faults are over, all train together, although one disk still fails (promise 5).

    They also train beside a stranger (promise 8). Then all raise or leave (promise 7).
    """

    def goes_on(counter, rounds, hold_a_round):
        before = job.reached[counter]
        for _ in range(rounds):
            if job.reached[counter] > before or job.is_finished or job.has_lost_its_state:
                return True
            hold_a_round()
        return False

    job.broken_disks = {0}
    is_live = goes_on("commit by all", 40, lambda: (job.restart_the_dead(), job.meet()))
    require(is_live, 5, "training does not go on after the faults")
    job.raise_in(None, job.replicas)
    if len(job.alive) == job.size > job.settings.min_replicas and not any(
        each.is_going for each in job.alive.values()
    ):
        is_live = goes_on("Committed", 8, lambda: job.meet_a_stranger(job.size - 1))
        require(is_live, 8, "a stranger holds training up")
    job.raise_in("compute", job.replicas)
    job.meet_until(lambda: not job.alive, 4)
    job.ask_to_leave(job.replicas)
    require(job.meet_until(lambda: not job.alive, 40), 5, "a replica cannot leave")


def run_random_schedule(seed):
    """Returns how often the schedule has reached each case."""
    dice = random.Random(seed)
    with random_job(dice) as job:
        faults = RandomFaults(job, dice)
        job.train_to(dice.randrange(3))
        for _ in range(FAULTS_IN_A_SCHEDULE):
            if job.has_lost_its_state:
                break
            getattr(faults, dice.choice(FAULTS))()
        check_that_only_time_was_lost(job)
    return job.reached


def explore(seeds):
    reached = Counter()
    for seed in seeds:
        try:
            reached += run_random_schedule(seed)
        except BaseException as error:
            error.add_note(f"The schedule's seed is {seed}.")
            raise
    return reached


def test_the_promises_hold_in_random_schedules_that_reach_every_case():
    reached = explore(range(200))
    assert [case for case in CASES if not reached[case]] == []


@pytest.mark.long
def test_the_promises_hold_in_many_more_schedules():
    explore(range(200, 1400))


@pytest.mark.parametrize("units_per_slot", [1, 3])
def test_nobody_waits_for_a_seek_at_losses_returns_and_resizes(units_per_slot):
    with SimulatedJob(
        3, read_ahead_steps=40, seek_seconds=10, units_per_slot=units_per_slot
    ) as job:

        def train(steps):
            job.train_to(max(each.member.step for each in job.alive.values()) + steps)

        train(3)
        for replica in 1, 2:
            job.kill([replica])
            train(3)
            job.restart_the_dead()
            train(15)
        for size in 1, 3, 2:
            job.resize(size)
            train(25)
        assert job.reached["stream on the move"] and not job.reached["wait for a seek"]


def test_without_faults_no_batch_is_read_twice():
    with SimulatedJob(3, units_per_slot=4) as job:
        job.slow_down([2], 2)
        job.train_to(30)
        assert set(job.steps_read.values()) == {1}
        assert job.alive[0].messages[-1].units == (5, 5, 2)


def two_replicas_commit_one_step_differently():
    """Each completes another attempt at step 2, so their states have the same step."""
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.meet(unlucky=[1])
        job.train_to(2, absent=[0])
        job.train_to(4)


def a_replacement_is_cut_off_from_the_holder():
    with SimulatedJob(2, checkpoint_interval=4) as job:
        job.train_to(7)
        job.kill([1])
        job.restart_the_dead()
        for _ in range(4):
            job.meet(absent=[0])
        job.train_to(8)


def both_sides_of_a_partition_meet_a_new_lighthouse():
    """Replica 1 gets the quorum id that follows its last, although it has missed quorums."""
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.train_to(4, absent=[1])
        job.restart_the_lighthouse()
        job.meet(absent=[1])
        for _ in range(4):
            job.meet(absent=[0])
        job.train_to(6)


def all_replicas_raise():
    with SimulatedJob(2, checkpoint_interval=50) as job:
        job.train_to(1)
        job.raise_in("user code", job.replicas)
        assert job.meet_until(lambda: not job.alive, 4)
        assert list(job.disk) == [2]


def a_stranger_comes():
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.meet_a_stranger(1)
        assert job.reached["Refuse"] == 1


def a_bit_flips():
    with SimulatedJob(3, checksum_interval=1) as job:
        job.train_to(1)
        job.corrupt([1])
        job.train_to(3)
        assert job.reached["outvoted"] == 1


def a_sum_fails_half_way():
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.meet(unlucky=job.replicas, stage="sums")
        job.train_to(2)


def a_donor_dies_in_a_heal():
    """The joiner's own older state is then all that is left."""
    with SimulatedJob(2) as job:
        job.train_to(1)
        job.train_to(3, absent=[1])
        job.meet(unlucky=[0], stage="weights", is_fatal=True)
        job.train_to(4)


def same_step(held, wanted):
    return bool(held and wanted) and held.step == wanted.step


def end_at_once(settings, quorum, ending):
    return plans.End(quorum, ending)


def always_same_lighthouse(monkeypatch):
    observe = Member.observe
    monkeypatch.setattr(Member, "observe", lambda member, round_, _: observe(member, round_, True))


def without(owner, name, replacement=lambda *_: ()):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, replacement)


MUTATIONS = [
    (two_replicas_commit_one_step_differently, without(history, "is_same_state", same_step), 1),
    (a_replacement_is_cut_off_from_the_holder, without(history, "unaccounted_replicas"), 6),
    (both_sides_of_a_partition_meet_a_new_lighthouse, always_same_lighthouse, 6),
    (all_replicas_raise, without(saving, "save_if_no_holder_stays", end_at_once), 7),
    (a_stranger_comes, without(admission, "admitted", tuple), 8),
    (a_bit_flips, without(history, "outvoted"), 1),
    (a_sum_fails_half_way, without(Member, "drop_contributions"), 1),
    (a_donor_dies_in_a_heal, without(Transfers, "_back_up"), 5),
]


@pytest.mark.parametrize(
    ("schedule", "remove_the_check", "promise"),
    MUTATIONS,
    ids=[schedule.__name__ for schedule, *_ in MUTATIONS],
)
def test_a_schedule_passes_with_its_check_and_breaks_a_promise_without(
    monkeypatch, schedule, remove_the_check, promise
):
    schedule()
    remove_the_check(monkeypatch)
    with pytest.raises(BrokenPromise, match=f"promise {promise}"):
        schedule()


def test_a_group_that_loads_a_second_checkpoint_heals_those_that_hold_the_first():
    with SimulatedJob(2, checkpoint_interval=2) as job:
        job.train_to(5)
        job.kill(job.replicas)
        later = job.disk.pop(4)
        job.restart_the_dead()
        job.meet()
        job.disk[4] = later  # As if a host that was cut off had only now published it.
        job.train_to(5)
        assert job.reached["Restored"] == 2
        assert all(process.history.includes(later.history) for process in job.alive.values())


def test_a_half_healed_replica_does_not_start_the_job_over_from_its_tensors():
    with SimulatedJob(2) as job:
        job.train_to(2)
        job.kill([0])
        job.committed_term = 0  # Under torchrun, nobody tells a replacement that training began.
        job.restart_the_dead()
        job.meet(unlucky=job.replicas, stage="weights")
        job.kill([1])
        job.restart_the_dead()
        job.meet()
        assert job.has_lost_its_state


def test_a_job_with_no_sound_state_waits_for_the_checkpoint_that_is_being_written():
    with SimulatedJob(
        2, checkpoint_interval=2, checksum_interval=1, saves_in_background=True
    ) as job:
        job.train_to(2)
        job.meet()
        job.alive[0].storage.rounds_left = 5
        job.corrupt([1])
        job.train_to(3)
        assert job.reached["no majority"] and job.reached["Restored"]


def test_a_checkpoint_counts_that_was_published_after_a_joiner_had_reported():
    with SimulatedJob(2, checkpoint_interval=2) as job:
        job.train_to(1)
        job.kill([1])
        job.train_to(2)
        job.restart_the_dead()
        assert job.meet_until(lambda: job.disk, 2, absent=[1])
        job.kill([0])
        job.train_to(3)
        assert job.reached["Restored"]


def test_two_leavers_that_disagree_do_not_cost_the_others_their_state():
    with SimulatedJob(4) as job:
        job.train_to(1)
        job.ask_to_leave([2, 3])
        job.report_again([2])
        job.flip_a_bit(3)
        job.train_to(3)
        assert (job.reached["outvoted"], job.reached["no majority"]) == (1, 0)


def test_a_job_that_finishes_early_compares_checksums_before_its_last_save():
    with SimulatedJob(3, checkpoint_interval=50) as job:
        job.train_to(1)
        for process in job.alive.values():
            process.session.finish_early()
        job.rows = 1  # The checks accept an early finish only at the end of the data.
        job.flip_a_bit(0)
        job.report_again([1, 2])
        assert job.meet_until(lambda: job.is_finished, 6)
        assert (job.reached["outvoted"], list(job.disk)) == (1, [1])


def test_a_job_that_fails_compares_checksums_before_its_last_save():
    with SimulatedJob(4, checkpoint_interval=50) as job:
        job.train_to(1)
        job.flip_a_bit(0)
        # Slot 0 has failed on two others, so only those have a reason to report a checksum.
        for replica in 1, 2:
            job.alive[replica].member.non_finite_units.append(0)
        job.alive[0].member.drop_contributions()
        job.report_again(job.replicas)
        assert job.meet_until(lambda: job.disk or job.reached["outvoted"], 4)
        assert (job.reached["outvoted"], job.disk) == (1, {})


def test_a_background_save_that_ends_late_does_not_hide_a_failed_final_save():
    with SimulatedJob(2, steps=3, checkpoint_interval=2, saves_in_background=True) as job:
        job.has_broken_export = True
        job.train_to(2)
        job.meet()
        job.alive[0].storage.rounds_left = ENDLESS
        processes = list(job.alive.values())
        assert job.meet_until(lambda: not job.alive, 10)
        assert list(job.disk) == [2]
        assert [each.plan.save_error for each in processes] == ["the export failed"] * 2

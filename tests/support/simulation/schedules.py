"""Random schedules of faults. Each depends on its seed alone."""

import random
from collections import Counter

from simulation.controller import ControlledJob
from simulation.job import ENDLESS, SimulatedJob, require
from simulation.network import STAGES

FAULTS_IN_A_SCHEDULE = 25


def ranks_for(seed):
    """Two ranks take longer, so only some schedules have them."""
    return 2 if seed % 3 == 0 else 1


def uneven_batches(seed):
    """Returns a ramp and some ranges to skip, for one seed in three."""
    if seed % 3 != seed // 3 % 3:
        return (), ()
    dice = random.Random(-seed)
    ramp = tuple((step, dice.randint(1, 6)) for step in sorted(dice.sample(range(1, 20), 5)))
    return ramp, tuple((step, step + dice.randrange(3)) for step in dice.sample(range(1, 20), 3))


def random_job(dice, kind, seed):
    size = dice.choice([2, 2, 3, 3, 3, 4, 4, 5, 8])
    steps, rows = dice.choice([(ENDLESS, ENDLESS)] * 3 + [(6, ENDLESS), (ENDLESS, 6)])
    ramp, skipped = uneven_batches(seed) if rows == ENDLESS else ((), ())
    return kind(
        size,
        steps,
        rows,
        ramp=ramp,
        skipped=skipped,
        ranks=ranks_for(seed),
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
        has_snapshots=dice.random() < 0.7,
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

    def lose_the_last_holder(self):
        job, dice, last = self._job, self._dice, self._one()
        job.kill(job.replicas - {last})
        job.stuck_seals = {(last, dice.randrange(4))}
        self._meet(4)
        job.stuck_seals = frozenset() if dice.random() < 0.7 else job.stuck_seals
        self._meet(8)
        job.stuck_seals = frozenset()
        buffers = [each for two in job.keepers.buffers.values() for each in two]
        for buffer in dice.sample(buffers, min(len(buffers), dice.choice([0, 0, 1, 3]))):
            buffer.content = None if buffer.label else buffer.content
        job.lose_a_host(last, dice.randrange(3))
        self.recover()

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

    def cut_the_group_off_from_the_lighthouse(self):
        """It trains on, while joiners and stand-ins meet there without it."""
        job, dice = self._job, self._dice
        job.meet_until(lambda: job.in_groups, 3)
        job.kill(dice.choice([(), (), (), self._few()]))
        job.restart_the_dead()
        for _ in range(dice.randint(1, 6)):
            options = dice.choice([{}, {}, {}, {"deaf": self._few()}, {"unlucky": self._few()}])
            commits = job.reached["Committed"]
            job.meet_in_groups(**options)
            job.reached["commit with no lighthouse"] += job.reached["Committed"] - commits
            if dice.random() < 0.5:
                job.meet(job.in_groups | self._few())

    def garble_an_overlapped_sum(self):
        self._job.garbled = self._few()
        self._meet(3)
        self._job.garbled = frozenset()

    def finish_a_transfer_in_part(self):
        """Those for whom it failed may then go on without the others."""
        unlucky, is_fatal = self._few_or_most(), self._dice.random() < 0.25
        stage = self._dice.choice(["cursors", "cursors", "sums", "shipments"])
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

    def break_a_link(self):
        self._job.broken_links = [{self._one(), self._one()}]
        self._meet(8)
        self._job.broken_links = []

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
            is_over = job.is_finished or job.has_lost_its_state or job.has_given_up
            if job.reached[counter] > before or is_over:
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
        final_saves = job.reached["FinalSave"]
        is_live = goes_on("Committed", 8, lambda: job.meet_a_stranger(job.size - 1))
        require(
            is_live or job.reached["FinalSave"] > final_saves, 8, "a stranger holds training up"
        )
    job.raise_in("compute", job.replicas)
    job.meet_until(lambda: not job.alive, 4)
    job.ask_to_leave(job.replicas)
    require(job.meet_until(lambda: not job.alive, 40), 5, "a replica cannot leave")


def run_random_schedule(seed, job_class=None, faults_class=RandomFaults, names=FAULTS):
    """Returns how often the schedule has reached each case."""
    dice = random.Random(seed)
    job_class = job_class or (ControlledJob if seed % 4 == 0 else SimulatedJob)
    with random_job(dice, job_class, seed) as job:
        faults = faults_class(job, dice)
        job.train_to(dice.randrange(3))
        for _ in range(FAULTS_IN_A_SCHEDULE):
            if job.has_lost_its_state or job.has_given_up:
                break
            getattr(faults, dice.choice(names))()
        check_that_only_time_was_lost(job)
    return job.reached


def explore(seeds, run_schedule=run_random_schedule):
    reached = Counter()
    for seed in seeds:
        try:
            reached += run_schedule(seed)
        except BaseException as error:
            error.add_note(f"The schedule's seed is {seed}.")
            raise
    return reached

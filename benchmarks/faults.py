"""Stall, rejoin and goodput under SIGKILL, for every system."""

import random
import statistics
import time
from itertools import pairwise

from benchmarks.systems import CONSTANT, PLAIN, SYSTEMS, Job, Run

CALM_STEPS = 10
KILLS = 3
STORM_KILLS = 4
STORM_INTERVAL = 15.0
# Young's optimum for a checkpoint of about a step's time and a kill every minute.
CHECKPOINTS = ["--checkpoint.enable", "--checkpoint.interval=10"]


def step_times(commits):
    return [b.time - a.time for a, b in pairwise(commits)]


def calm_step_times(run, since):
    """Of the steps with every replica, but for a new process's first two and the one before."""
    commits = [commit for commit in run.commits()[:-1] if commit.time > since]
    return [
        four[-1].time - four[-2].time
        for four in zip(commits, commits[1:], commits[2:], commits[3:], strict=False)
        if run.is_whole(four[0]) and all(commit.pids == four[0].pids for commit in four)
    ]


def kill_once(run, dice, usual, replica):
    """Returns the stall, and the time until a new process of that replica has committed."""
    known = {pid for _, pid, *_ in run.notes("ranks")}
    time.sleep(dice.random() * usual)
    killed = run.kill(replica, dice.randrange(run.job.ranks))
    back = run.wait_for(lambda: [c for c in run.commits() if set(c.pids.values()) - known])[0]
    # Through the steps after the rejoin, which a cold replica would hold up.
    end = run.calm_steps(3, since=back.time)[-1].time
    gaps = [b.time - a.time for a, b in pairwise(run.commits()) if killed < b.time <= end]
    return max(gaps) - usual, back.time - killed


def batches_between(run, start, end):
    """In full batches. A step counts evenly over the time since the one before."""
    total = 0.0
    for before, commit in pairwise(run.commits()):
        share = 1.0
        if run.system not in (PLAIN, CONSTANT):  # A replica's first step has none of its data.
            share = len(commit.pids.items() & before.pids.items()) / run.job.replicas
        overlap = min(end, commit.time) - max(start, before.time)
        total += share * max(0.0, overlap) / (commit.time - before.time)
    return total


def storm(run, dice):
    """One replica's host fails on the clock, whether or not it is back. Returns batches a second.

    Any replica would not do: with one still out, the peers would lose the only copy of the state.
    """
    start = time.time() + dice.random()
    end = start + STORM_KILLS * STORM_INTERVAL
    for number in range(STORM_KILLS):
        time.sleep(max(0.0, start + number * STORM_INTERVAL - time.time()))
        run.kill(run.job.replicas - 1, dice.randrange(run.job.ranks))
    run.wait_for(lambda: [commit for commit in run.commits()[:-1] if commit.time > end])
    return batches_between(run, start, end) / (end - start), end


def measure_one(system, seed):
    dice = random.Random(seed)
    with Run(system, Job(flags=CHECKPOINTS * (system == PLAIN))) as run:
        run.calm_steps(3)
        kills = []
        for _ in range(KILLS):
            usual = statistics.median(step_times(run.calm_steps(6, since=time.time())))
            kills.append(kill_once(run, dice, usual, dice.randrange(run.job.replicas)))
        since = run.calm_steps(CALM_STEPS, since=time.time())[0].time
        rate, end = storm(run, dice)
        run.calm_steps(CALM_STEPS, since=end)
        # The machine's speed drifts, so the fault-free rate is taken in and around the storm.
        calm = calm_step_times(run, since)
        return {
            "step": [statistics.median(calm)],
            "stall": [stall for stall, _ in kills],
            "rejoin": [rejoin for _, rejoin in kills],
            "goodput": [rate * statistics.mean(calm)],
        }


def measure(repeats):
    results = {system: {} for system in SYSTEMS}
    for seed in range(repeats):
        for system, figures in results.items():
            for name, values in measure_one(system, seed).items():
                figures.setdefault(name, []).extend(values)
    return results

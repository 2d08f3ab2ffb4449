"""What snapshots cost a job of one replica, and what they save beside plain TorchTitan's restarts.

The model is tiny, with 1.08 GB of state and a sleep in place of a GPU's compute.
"""

import math
import random
import time
from statistics import mean

from benchmarks.faults import batches_between, step_times
from benchmarks.heal import BALLAST_MB
from benchmarks.overhead import NO_HANG_TIMEOUT, time_steps_in_turns
from benchmarks.systems import CONSTANT, PLAIN, Job, Run
from titan_elastic.job.event_file import read_raw_events

SIZES = {"BALLAST_MB": str(BALLAST_MB), "ACCELERATOR_SECONDS": "1"}
# Freed memory is kept, as by a GPU's allocator. Page faults would make steps vary by half.
SIZES |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
KILL_INTERVAL = 60.0
WITHOUT = "--fault_tolerance.snapshot_budget_percent=0"


def job(*flags):
    return Job("tiny", replicas=1, ranks=1, flags=list(flags), environment=SIZES)


def overhead(steps):
    """A job that waits for its turn saves up its budget, so this errs on the high side."""
    counts = []

    def count_snapshots(run):
        events = read_raw_events(next(run.folder.rglob("events.jsonl")).parent)
        counts.append(sum("snapshot_step" in each for each in events))

    runs = [Run(CONSTANT, job(NO_HANG_TIMEOUT, *flags)) for flags in ([], [WITHOUT])]
    on, off = time_steps_in_turns(runs, steps, warm_steps=6, at_the_end=count_snapshots)
    return {
        "a step, s": on,
        "without snapshots, s": off,
        "percent more, of the means": [100 * (mean(on) / mean(off) - 1)],
        "steps for each snapshot": [(steps + 6) / counts[0]],
    }


def checkpoints(mode, interval):
    keep = "--checkpoint.keep_latest_k=2"
    return (
        "--checkpoint.enable",
        keep,
        f"--checkpoint.async_mode={mode}",
        f"--checkpoint.interval={interval}",
    )


def best_interval(mode, usual):
    """Returns Young's interval in steps, from what a checkpoint is measured to cost."""
    with Run(PLAIN, job(*checkpoints(mode, 5))) as run:
        run.calm_steps(5)
        seconds = sum(step_times(run.calm_steps(16)[-11:])) / 2 - 5 * usual
    return max(1, round(math.sqrt(2 * max(seconds, 0) * KILL_INTERVAL) / usual)), seconds


def lost_seconds(run, kills, usual, first_steps):
    """Returns the seconds lost for each kill, with those that saves take in between."""
    dice = random.Random(1)
    with run:
        start = run.calm_steps(first_steps)[-1].time
        end = start + kills * KILL_INTERVAL
        for number in range(kills):  # Off the beat, so that no interval of saves is lucky.
            time.sleep(
                max(0, start + (number + dice.uniform(0.1, 0.5)) * KILL_INTERVAL - time.time())
            )
            run.kill(0, 0)
        run.wait_for(lambda: [commit for commit in run.commits()[:-1] if commit.time > end])
        return (end - start - usual * batches_between(run, start, end)) / kills


def measure(repeats):
    results = {"no faults": overhead(20 * repeats)}
    with Run(PLAIN, job()) as run:
        usual = mean(step_times(run.calm_steps(14)[-11:]))
    kills = repeats + 1
    ours = lost_seconds(Run(CONSTANT, job()), kills, usual, first_steps=6)
    results["titan-elastic"] = {"a step, s": [usual], "lost for each kill, s": [ours]}
    for mode in "disabled", "async":
        interval, seconds = best_interval(mode, usual)
        run = Run(PLAIN, job(*checkpoints(mode, interval)))
        theirs = lost_seconds(run, kills, usual, first_steps=interval + 3)
        results[f"plain, async_mode {mode}"] = {
            "a checkpoint, s": [seconds],
            "interval, steps": [interval],
            "lost for each kill, s": [theirs],
            "ours over theirs": [ours / theirs],
        }
    return results

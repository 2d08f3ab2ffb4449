"""What a missing replica, a slow replica and a slow seek cost. A sleep stands in for compute."""

import random
import statistics
import time

from benchmarks.faults import kill_once, step_times
from benchmarks.memory import steps_alone
from benchmarks.overhead import DETERMINISTIC, NO_HANG_TIMEOUT
from benchmarks.systems import CONSTANT, GPUS, Job, Run

REPLICAS, ROWS = 4, 2
MICROBATCH_SECONDS = 0.4
SEEK_SECONDS = 15
TIMED_STEPS = 8
# A slow replica is noticed after 7 steps.
SETTLING_STEPS = 10


def start(microbatches, flags, **environment):
    rows = f"--training.global_batch_size={REPLICAS * microbatches * ROWS}"
    environment["ACCELERATOR_SECONDS"] = str(MICROBATCH_SECONDS)
    if GPUS:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    flags = [rows, NO_HANG_TIMEOUT, *flags]
    return Run(CONSTANT, Job("tiny", ROWS, REPLICAS, 1, flags, environment))


def settled_step_times(run):
    return step_times(run.calm_steps(SETTLING_STEPS + TIMED_STEPS)[SETTLING_STEPS:])


def compared(usual, times):
    median = statistics.median(usual)
    return {"usual step, s": usual, "step, s": times, "ratio": [each / median for each in times]}


def one_out(flags):
    with start(3, flags) as run:
        usual = settled_step_times(run)
        with run.replacements_kept_out():
            run.kill(REPLICAS - 1, 0)
            run.wait_for(lambda: steps_alone(run)[TIMED_STEPS:])
            return compared(usual, step_times(steps_alone(run)))


def one_at_half_speed(flags):
    with start(4, flags) as even, start(4, flags, HALF_SPEED_REPLICA="1") as uneven:
        return compared(settled_step_times(even), settled_step_times(uneven))


def slow_seeks():
    """Each kill follows the last return at once, while that replica is still seeking."""
    with start(3, [], SEEK_SECONDS=str(SEEK_SECONDS)) as run:
        usual, dice = settled_step_times(run), random.Random(0)
        median = statistics.median(usual)
        stalls = [kill_once(run, dice, median, replica)[0] for replica in (1, 2)]
        # The streams go back to their homes only later, and that must not stall training either.
        afterwards = run.calm_steps(round(3 * SEEK_SECONDS / median), since=time.time())
        return {"usual step, s": usual, "stall, s": [*stalls, max(step_times(afterwards)) - median]}


def measure(repeats):
    """Once only, since sleeps do not vary."""
    results = {}
    for suffix, flags in ("", []), (", deterministic", DETERMINISTIC):
        results[f"1 of 4 out, 3 microbatches{suffix}"] = one_out(flags)
        results[f"1 of 4 at half speed, 4 microbatches{suffix}"] = one_at_half_speed(flags)
    results[f"two kills and returns, with a seek of {SEEK_SECONDS} s"] = slow_seeks()
    return results

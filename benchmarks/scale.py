"""How the stall and each replica's data loading grow from 4 to 32 replicas of a tiny model."""

import random
import statistics
import time

from benchmarks.faults import kill_once, step_times
from benchmarks.systems import CONSTANT, GPUS, SHRINK, Job, Run

SIZES = 4, 32
# Replicas share the cores, so the model's compute is a sleep, and the protocol's cost is left.
ENVIRONMENT = {"ACCELERATOR_SECONDS": "0.5", "NOTE_READS": "1"} | (
    {"CUDA_VISIBLE_DEVICES": ""} if GPUS else {}
)


def wait_for_read_ahead(run):
    """Has the job stand still until its readers are full, since only its start reads so fast."""
    step = run.calm_steps(3)[-1].step + 4
    with run.closed_gate(step):
        run.wait_for(lambda: run.commit_time(step) and run.notes("reads")[-1][0] < time.time() - 2)


def measure_one(system, replicas, kills):
    dice = random.Random(replicas)
    with Run(system, Job("tiny", 2, replicas, ranks=1, environment=ENVIRONMENT)) as run:
        wait_for_read_ahead(run)
        calm = run.calm_steps(10, since=time.time())
        usual = statistics.median(step_times(calm))
        read = [0] * replicas
        for at, _, replica, characters in run.notes("reads"):
            read[replica] += characters * (calm[0].time < at <= calm[-1].time)
        return {
            "step": step_times(calm),
            "stall": [
                kill_once(run, dice, usual, dice.randrange(replicas))[0] for _ in range(kills)
            ],
            "kB read a step": [each / (len(calm) - 1) / 1000 for each in read],
        }


def measure(repeats):
    return {
        f"{system}, {size} replicas": measure_one(system, size, repeats + 1)
        for system in (SHRINK, CONSTANT)
        for size in SIZES
    }

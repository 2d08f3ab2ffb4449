"""The time of a step with no faults, over that of plain TorchTitan with HSDP.

The jobs take turns, step by step, so that a drift in the machine's speed hits them alike.
"""

import fcntl
import time
from contextlib import ExitStack

from benchmarks.systems import CONSTANT, PLAIN, Job, Run

WARM_STEPS = 2
DETERMINISTIC = ["--debug.deterministic"]
# The model, rows in a rank's batch, and timed steps in each repeat.
CASES = ("debug", 2, 15), ("100M", 1, 2)
# A job that waits for its turn is not hung.
PATIENT = "--fault_tolerance.hang_timeout_seconds=3600"


def has_committed(run, step):
    times = [at for at, _, _, _, count, _ in run.notes("commits") if count == step]
    return len(times) == run.job.replicas * run.job.ranks and max(times)


def step_times(flavor, rows, steps, flags):
    runs = {
        "plain": Run(PLAIN, Job(flavor, rows, flags=flags)),
        "ours": Run(CONSTANT, Job(flavor, rows, flags=[PATIENT, *flags])),
    }
    timed = range(WARM_STEPS, WARM_STEPS + steps)
    times = {name: [] for name in runs}
    with ExitStack() as stack:
        gates = {}
        for run in runs.values():
            for step in (
                *timed,
                timed.stop,
            ):  # After a step, the probe waits for its gate.
                gates[run, step] = stack.enter_context((run.folder / f"gate{step}").open("w"))
                fcntl.flock(gates[run, step], fcntl.LOCK_EX)
            stack.enter_context(run)
        for run in runs.values():
            run.wait_for(lambda run=run: has_committed(run, timed.start))
        for step in timed:
            for name, run in runs.items():
                opened = time.time()
                gates[run, step].close()
                ended = run.wait_for(lambda run=run, step=step: has_committed(run, step + 1))
                times[name].append(ended - opened)
    return times


def measure(repeats):
    results = {}
    for flavor, rows, steps in CASES:
        for flags in [], DETERMINISTIC:
            plain, ours = step_times(flavor, rows, steps * repeats, flags).values()
            results[flavor + ", deterministic" * bool(flags)] = {
                "plain HSDP's step": plain,
                "our step": ours,
                "ratio": [a / b for a, b in zip(ours, plain, strict=True)],
            }
    return results

"""What audits add to a deterministic job's time, with `audit_interval = 100`.

Two jobs take turns, step by step, so that a drift in the machine's speed hits them alike. One is
audited in every other step. That shows the cost of an audit, and that of a step between audits.
The latter is one norm of the gradient for each pass. That is less than two equal jobs differ by,
so it is also timed alone.
"""

import timeit
from statistics import median

import torch

from benchmarks.overhead import DETERMINISTIC, NO_HANG_TIMEOUT, time_steps_in_turns
from benchmarks.systems import CONSTANT, Job, Run
from titan_elastic.replica.tensors import squared_norm

INTERVAL = 100
STEPS = 60
ROWS = 2
PARAMETERS = 6_200_000  # Of the model "debug".


def time_a_norm():
    torch.set_num_threads(1)
    gradients = [each.clone() for each in torch.randn(PARAMETERS).chunk(60)]
    return timeit.repeat(lambda: squared_norm(gradients), number=1, repeat=50)


def measure(repeats):
    results = {}
    for microbatches in 1, 4:
        job = Job("debug", ROWS)
        rows = job.replicas * job.ranks * ROWS * microbatches
        flags = [NO_HANG_TIMEOUT, *DETERMINISTIC, f"--training.global_batch_size={rows}"]
        runs = [
            Run(CONSTANT, Job("debug", ROWS, flags=flags + more))
            for more in ([], ["--fault_tolerance.audit_interval=2"])
        ]
        plain, audited = time_steps_in_turns(runs, STEPS * repeats // microbatches)
        ratios = [a / b for a, b in zip(audited, plain, strict=True)]
        between, with_audit = ratios[0::2], ratios[1::2]  # The first is that of step 3.
        of_audits = (median(with_audit) / median(between) - 1) / INTERVAL
        of_norms = median(time_a_norm()) / median(plain)
        results[f"{microbatches} in a slot"] = {
            "step without audits": plain,
            "ratio between audits": between,
            "ratio of an audited step": with_audit,
            f"% for audits at an interval of {INTERVAL}": [100 * of_audits],
            "% for norms": [100 * of_norms],
        }
    return results

"""What the checks and the safety checkpoints add to a step of the 100M model, with default keys.

Each part is smaller than what two equal jobs differ by, so each is timed by itself. For an audit,
two jobs take turns, step by step, and one of them is audited in every step.
"""

import timeit
from statistics import median

import torch

from benchmarks.overhead import NO_HANG_TIMEOUT, time_steps_in_turns
from benchmarks.systems import CONSTANT, Job, Run
from titan_elastic.config import FaultTolerance
from titan_elastic.job.event_file import read_raw_events
from titan_elastic.replica.tensors import Digest, squared_norm

PARAMETERS = 103_000_000
# By default the optimizer's two moments are compared once in this many steps.
CHECKSUM_INTERVAL = 20


class SavingRun(Run):
    def __exit__(self, *error):
        events = read_raw_events(next(self.folder.rglob("events.jsonl")).parent)
        self.save_seconds = [each["seconds"] for each in events if each["type"] == "checkpoint"]
        super().__exit__(*error)


def time_alone(function):
    """The job has two replicas on two cores, so one core does this for one whole model."""
    torch.set_num_threads(1)
    tensors = [each.clone() for each in torch.randn(PARAMETERS).chunk(75)]
    return median(timeit.repeat(lambda: function(tensors), number=1, repeat=20))


def measure(repeats):
    runs = [
        SavingRun(CONSTANT, Job("100M", 1, flags=[NO_HANG_TIMEOUT, *more]))
        for more in ([], ["--fault_tolerance.audit_interval=1"])
    ]
    usual, audited = time_steps_in_turns(runs, 3 * repeats)
    step, digest = median(usual), time_alone(lambda tensors: Digest(tensors).value())
    audit = median(a - b for a, b in zip(audited, usual, strict=True))
    save = median(seconds for run in runs for seconds in run.save_seconds)
    # By part: the seconds that it takes, and how often a step has it.
    parts = {
        "the weights' checksum": (digest, 3),
        "the optimizer's checksum": (2 * digest, 1 / CHECKSUM_INTERVAL),
        "the gradient's norm": (time_alone(lambda each: squared_norm(each).value()), 1),
        "an audit": (audit, 1 / FaultTolerance.audit_interval),
        "a safety checkpoint": (save, step / 60 / FaultTolerance.max_unsaved_minutes),
    }
    results = {
        name: {"s": [seconds], "% of a step": [100 * seconds * times / step]}
        for name, (seconds, times) in parts.items()
    }
    total = sum(each["% of a step"][0] for each in results.values())
    return results | {"all of them": {"% of a step": [total]}, "a step": {"s": usual}}

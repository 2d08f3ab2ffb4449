"""Turns the global batch, `batch_ramp` and `skip_batches` into a `BatchSchedule`."""

import re
from itertools import pairwise

from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.config import ConfigError
from titan_elastic.protocol.batches import BatchSchedule

# A step's batches are all in memory at once, and every round lists its work units.
_MAX_MICROBATCHES = 1 << 16
_MOST_ENTRIES = 1000
_RAMP = "fault_tolerance.batch_ramp"
_RANGE = re.compile(r"\s*([0-9]{1,12})\s*(?:-\s*([0-9]{1,12})\s*)?")


def batch_schedule(job: TitanJob, group_size: int, data_ranks: int) -> BatchSchedule:
    """`data_ranks` are those of one replica. Raises ConfigError."""
    section, streams = job.fault_tolerance, group_size * data_ranks
    if not section.enable:
        return BatchSchedule(job.accumulation(streams))
    for key in "batch_ramp", "skip_batches":
        if len(getattr(section, key)) > _MOST_ENTRIES:
            raise ConfigError(f"fault_tolerance.{key} can have at most {_MOST_ENTRIES} entries")
    ranges = tuple(_range(text) for text in section.skip_batches if text.strip())
    if ranges and section.batch_policy == "shrink":
        raise ConfigError(
            'fault_tolerance.skip_batches does not work with batch_policy = "shrink", since faults '
            "then decide which batches a step has"
        )
    for before, step in pairwise([0, *(step for step, _ in section.batch_ramp)]):
        if step <= before:
            raise ConfigError(
                f"fault_tolerance.batch_ramp has step {step}, but its steps must rise from 1"
            )
    ramp = tuple(
        (step, job.microbatches_in(size, streams, f"the size at step {step} of {_RAMP}"))
        for step, size in section.batch_ramp
    )
    schedule = BatchSchedule(job.accumulation(streams), ramp, ranges)
    if (count := group_size * schedule.largest) > _MAX_MICROBATCHES:
        raise ConfigError(
            f"the global batch is {count:,} microbatches for each data rank of a replica, and a "
            f"step can have at most {_MAX_MICROBATCHES:,}. Make the global batch smaller, or the "
            "microbatches larger"
        )
    return schedule


def _range(text: str) -> tuple[int, int]:
    match = _RANGE.fullmatch(text)
    if not (match and 0 < int(match[1]) <= int(match[2] or match[1])):
        raise ConfigError(
            f"fault_tolerance.skip_batches has {text!r}, but each entry must be a step from 1 on, "
            'or a first and a last step as in "120-140"'
        )
    return int(match[1]), int(match[2] or match[1])

"""The time of a step outside compute and the sum, with many replicas, over an earlier commit's.

    python -m benchmarks.bookkeeping COMMIT

Replicas share the cores, so one's wait for another's compute is no cost of the protocol. What
counts is the time in which no replica computes, and in which not all have come to the sum.
"""

import argparse
import shutil
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from benchmarks.against_commit import paused
from benchmarks.overhead import NO_HANG_TIMEOUT
from benchmarks.scale import ENVIRONMENT, wait_for_read_ahead
from benchmarks.systems import CONSTANT, ROOT, Job, Run, checkout_of
from benchmarks.tables import table

_SUM = 1
_PROBE = Path("benchmarks", "phase_probe.py")
_FLAGS = [NO_HANG_TIMEOUT, "--experimental.custom_import=benchmarks.phase_probe"]


def seconds_outside(run, start, end):
    """Returns how much of the time between two commits is neither compute nor the sum."""
    phases = [(began / 1e6, at, phase) for at, _, phase, began in run.notes("phases")]
    busy = [(began, at) for began, at, phase in phases if phase != _SUM]
    sums = [(began, at) for began, at, phase in phases if phase == _SUM and start < began < end]
    busy.append(tuple(map(max, zip(*sums, strict=True))))
    outside, now = 0.0, start
    for began, ended in sorted(each for each in busy if each[0] < end):
        outside, now = outside + max(0.0, began - now), max(now, ended)
    return outside + max(0.0, end - now)


def measure(trees, replicas, turns):
    """Returns, for each tree, its steps' times and the part of them that is outside."""
    runs = [
        Run(CONSTANT, Job("tiny", 2, replicas, 1, _FLAGS, ENVIRONMENT | {"PYTHONPATH": str(tree)}))
        for tree in trees
    ]
    found = [{"step, s": [], "outside, s": []} for _ in runs]
    with ExitStack() as stack:
        first, second = runs
        wait_for_read_ahead(stack.enter_context(first))
        with paused(first):
            wait_for_read_ahead(stack.enter_context(second))
        for _ in range(turns):
            for run, other, figures in zip(runs, reversed(runs), found, strict=True):
                with paused(other):
                    commits = run.calm_steps(9, since=time.time())
                for before, after in pairwise(commits):
                    figures["step, s"].append(after.time - before.time)
                    figures["outside, s"].append(seconds_outside(run, before.time, after.time))
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bookkeeping")
    parser.add_argument("commit")
    parser.add_argument("--replicas", type=int, default=32)
    parser.add_argument("--turns", type=int, default=2, help="for each job, of 8 steps")
    options = parser.parse_args()
    with checkout_of(options.commit) as tree:
        shutil.copy(ROOT / _PROBE, tree / _PROBE)
        earlier, ours = measure([tree, ROOT], options.replicas, options.turns)
    print(table({options.commit: earlier, "this checkout": ours}))


if __name__ == "__main__":
    main()

"""A rank's peak tensor memory through a takeover and a heal, beside plain TorchTitan with HSDP.

The batch is as small as can be, so that activations hide little of what we add.
"""

import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.overhead import DETERMINISTIC, NO_HANG_TIMEOUT
from benchmarks.systems import CONSTANT, GPUS, PLAIN, Job, Run

FLAVOR = os.environ.get("MEMORY_FLAVOR", "100M")


def peaks(run, steps):
    """The most bytes that any rank had on the device, and on the host, in those steps."""
    notes = [(device, host) for _, _, step, device, host in run.notes("memory") if step in steps]
    return [max(column) for column in zip(*notes, strict=True)]


def plain_peak(job):
    with Run(PLAIN, job) as run:
        return peaks(run, [commit.step for commit in run.calm_steps(2)])[0]


def steps_alone(run):
    return [commit for commit in run.commits()[:-1] if not run.is_whole(commit)]


def our_peaks(job):
    with Run(CONSTANT, job) as run:
        calm = run.calm_steps(2)
        with run.replacements_kept_out():
            run.kill(1, 0)
            # The second, since the victim may have done its part of the first.
            alone = run.wait_for(lambda: steps_alone(run)[1:])[0]
        back = run.calm_steps(1, since=alone.time)[0]
        # A replacement's first note covers its start-up.
        return {
            "no fault": peaks(run, [commit.step for commit in calm]),
            "takeover": peaks(run, [alone.step]),
            "heal": peaks(run, range(alone.step + 1, back.step + 1)),
        }


def peaks_of_one_replica(job):
    """They cover a few steps with snapshots."""
    with Run(CONSTANT, job) as run:
        return peaks(run, [commit.step for commit in run.calm_steps(5)[1:]])


def row(plain, device, host):
    return {
        "plain, MB": [plain / 1e6],
        "ours on the device, MB": [device / 1e6],
        "percent more": [100 * (device / plain - 1)],
        "moved to the host, MB": [host / 1e6],
    }


def measure(repeats):
    """Once only, since the figures do not vary."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        environment = {"NOTE_MEMORY": "1"}
        if not GPUS:
            environment["LD_PRELOAD"] = library = f"{folder}/count_tensors.so"
            source = Path(__file__).with_name("count_tensors.c")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        alone = Job(FLAVOR, rows=1, replicas=1, environment=environment)
        plain, often = plain_peak(alone), "--fault_tolerance.snapshot_budget_percent=100"
        results["one replica"] = row(plain, *peaks_of_one_replica(replace(alone, flags=[often])))
        for flags in [], DETERMINISTIC:
            plain = plain_peak(Job(FLAVOR, rows=1, flags=flags, environment=environment))
            ours = our_peaks(
                Job(FLAVOR, rows=1, flags=[NO_HANG_TIMEOUT, *flags], environment=environment)
            )
            for case, figures in ours.items():
                results[case + ", deterministic" * bool(flags)] = row(plain, *figures)
    return results

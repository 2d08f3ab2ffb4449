"""How long training stands still when a cluster's controller is lost.

Three workers on loopback addresses stand in for hosts. The peer is the same job's launch, which is
the least that a restart from a checkpoint would take.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil

from titan_elastic.job.event_file import read_raw_events

JOB = Path(__file__).parents[1] / "configs" / "demo.toml"
COMMAND = [sys.executable, "-m", "titan_elastic"]
HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
# The signal, and whether a replica's host gets it too.
CASES = {
    "killed": (signal.SIGKILL, False),
    "frozen": (signal.SIGSTOP, False),
    "killed, with a replica": (signal.SIGKILL, True),
    "frozen, with a replica": (signal.SIGSTOP, True),
}


def family(process):
    return [process, *process.children(recursive=True)]


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def wait_for_steps(folder, count, replicas, since):
    """Returns the times of the first steps after `since` that have so many replicas."""
    while True:
        time.sleep(0.2)
        events = read_raw_events(folder) if (folder / "events.jsonl").exists() else []
        steps = [e for e in events if e["type"] == "step" and e["time"] > since]
        if len(times := [e["time"] for e in steps if len(e["replicas"]) == replicas]) >= count:
            return times[:count]


def wait_for(folder, kind):
    """Returns the first event of that kind."""
    while not (found := [event for event in read_raw_events(folder) if event["type"] == kind]):
        time.sleep(0.2)
    return found[0]


@contextlib.contextmanager
def on_workers(folder, settings, flags=(), variables=None):
    """Launches the demo on the three workers. Gives the controller, them, and when it began."""
    environment = os.environ | {
        "TITAN_ELASTIC_CREDENTIALS": str(folder / "credentials"),
        "OMP_NUM_THREADS": "1",
        **(variables or {}),
    }
    quietly = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    quietly["cwd"] = folder
    subprocess.run([*COMMAND, "credentials"], check=True, **quietly)
    workers = [psutil.Popen([*COMMAND, "worker", "--interface", host], **quietly) for host in HOSTS]
    cluster = {"launcher": "hosts", "hosts": ",".join(HOSTS), "interface": "127.0.0.1"}
    settings = cluster | {"inject": "", "ranks_per_replica": 1} | settings
    flags = [*flags, *(f"--fault_tolerance.{key}={value}" for key, value in settings.items())]
    flags += [f"--job.dump_folder={folder}", "--training.steps=100000"]
    launched = time.time()
    controller = psutil.Popen([*COMMAND, "run", JOB, *flags], **quietly)
    try:
        yield controller, workers, launched
    finally:
        victims = []
        for process in controller, *workers:
            with contextlib.suppress(psutil.Error):
                victims += family(process)
        signal_all(victims, signal.SIGKILL)
        psutil.wait_procs(victims, timeout=10)


def measure_one(folder, number, with_replica):
    with on_workers(folder, {"group_size": len(HOSTS)}) as (controller, workers, launched):
        times = wait_for_steps(folder, 10, len(HOSTS), launched)
        victims = family(controller) + (family(workers[0]) if with_replica else [])
        signal_all(victims, signal.SIGSTOP)
        signal_all(victims, number)
        lost = time.time()
        wait_for_steps(
            folder, 10, len(HOSTS) - with_replica, wait_for(folder, "adopted")["time"] + 1
        )
        # An agent keeps the time of each commit for the next controller.
        steps = [e["time"] for e in read_raw_events(folder) if e["type"] == "step"]
        return max(b - a for a, b in pairwise(steps) if b > lost), times[0] - launched


def measure(repeats):
    results = {}
    for name, case in CASES.items():
        figures = results[name] = {"longest gap between steps": [], "a launch": [], "ratio": []}
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as folder:
                stall, launch = measure_one(Path(folder), *case)
            for samples, value in zip(
                figures.values(), (stall, launch, stall / launch), strict=True
            ):
                samples.append(value)
    return results

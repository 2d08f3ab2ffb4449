"""How soon a replica is back after the loss of its host, if its model takes 20 s to build.

Two replicas train on workers on loopback. The third worker is a ready spare, or only a free host.
"""

import signal
import tempfile
from pathlib import Path

from benchmarks.adoption import HOSTS, family, on_workers, signal_all, wait_for, wait_for_steps
from benchmarks.systems import ROOT

MODEL = ["--experimental.custom_import=benchmarks.workload", "--model.name=benchmark"]
MODEL += ["--model.flavor=debug", "--training.local_batch_size=2", "--training.global_batch_size=4"]
VARIABLES = {"BUILD_SECONDS": "20", "PYTHONPATH": str(ROOT)}


def seconds_until_back(folder, spares):
    settings = {"group_size": 2, "spare_hosts": spares}
    with on_workers(folder, settings, MODEL, VARIABLES) as (_, workers, launched):
        wait_for_steps(folder, 5, 2, launched)
        if spares:
            wait_for(folder, "spare_ready")
        [host] = wait_for(folder, "replica_started")["hosts"]
        victims = family(workers[HOSTS.index(host)])
        signal_all(victims, signal.SIGSTOP)
        signal_all(victims, signal.SIGKILL)
        return wait_for(folder, "rejoined")["time"] - wait_for(folder, "host_lost")["time"]


def measure(repeats):
    ready, free = [], []
    for _ in range(repeats):
        for spares, samples in (1, ready), (0, free):
            with tempfile.TemporaryDirectory() as folder:
                samples.append(seconds_until_back(Path(folder), spares))
    ratios = [a / b for a, b in zip(ready, free, strict=True)]
    return {
        "until the first commit": {"a ready spare": ready, "a free host": free, "ratio": ratios}
    }

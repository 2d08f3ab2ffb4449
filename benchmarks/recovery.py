"""The survivors' stall and the time to rejoin after SIGKILL, under both batch policies.

The kill comes from outside, at a seeded moment within a step. Times are read from the event log.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from titan_elastic.events import FILE_NAME, Event, read_events

# TorchTitan's Llama 3 debug model, reading the demo's text.
MODULE = """
from dataclasses import replace
import titan_elastic.demo
from torchtitan.models.llama3 import llama3_args
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
register_train_spec("debug", replace(get_train_spec("demo_llama"), model_args=llama3_args))
"""
JOB = """
experimental.custom_import = "debug_llama"
model = { name = "debug", flavor = "debugmodel" }
activation_checkpoint.mode = "none"
[training]
dataset = "python_help"
local_batch_size = 2
seq_len = 128
steps = 1000000
mixed_precision_param = "float32"
"""
CALM_STEPS = 8


def of_type(folder: Path, type: str) -> list[Event]:
    events = read_events(folder) if (folder / FILE_NAME).exists() else []
    return [event for event in events if event["type"] == type]


def calm_step_time(job: subprocess.Popen[bytes], folder: Path, since: float, size: int) -> float:
    """Waits for a stretch of steps with every replica in them."""
    while job.poll() is None:
        steps = [e for e in of_type(folder, "step") if e["time"] > since][-CALM_STEPS:]
        if len(steps) == CALM_STEPS and all(len(step["replicas"]) == size for step in steps):
            return statistics.median(b["time"] - a["time"] for a, b in pairwise(steps))
        time.sleep(0.2)
    sys.exit(f"the job failed: see {folder}")


def measure(policy: str, options: argparse.Namespace) -> None:
    folder = Path(tempfile.mkdtemp(prefix="recovery-"))
    (folder / "debug_llama.py").write_text(MODULE)
    (folder / "job.toml").write_text(JOB)
    command = [
        *(sys.executable, "-m", "titan_elastic", "run", "job.toml", "--job.dump_folder", "."),
        *("--fault_tolerance.group_size", str(options.replicas)),
        *("--fault_tolerance.ranks_per_replica", str(options.ranks)),
        *("--fault_tolerance.batch_policy", policy),
    ]
    dice = random.Random(options.seed)
    results: dict[str, list[float]] = {"step": [], "stall": [], "rejoin": []}
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as job:
        try:
            usual = calm_step_time(job, folder, 0, options.replicas)
            for _ in range(options.kills):
                victim = dice.randrange(options.replicas)
                *_, life = (e for e in of_type(folder, "replica_started") if e["replica"] == victim)
                time.sleep(dice.random() * usual)
                killed = time.time()
                os.kill(dice.choice(life["pids"]), signal.SIGKILL)
                next_usual = calm_step_time(job, folder, killed, options.replicas)
                back = of_type(folder, "rejoined")[-1]["time"]
                times = [step["time"] for step in of_type(folder, "step")]
                # Through the steps after the rejoin, which a cold replica would hold up.
                gaps = [b - a for a, b in pairwise(times) if b > killed]
                results["step"].append(usual)
                results["stall"].append(max(gaps) - usual)
                results["rejoin"].append(back - killed)
                usual = next_usual
        finally:
            job.terminate()
    cells = (
        f"{name} {statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})"
        for name, values in results.items()
    )
    print(f"{policy}: {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kills", type=int, default=7)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for policy in "shrink", "constant":
        measure(policy, options)


if __name__ == "__main__":
    main()

"""`status` and `report` on a long log, and their goodput beside that measured from outside."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.faults import CALM_STEPS, batches_between, calm_step_times, storm
from benchmarks.long_log import write_log
from benchmarks.systems import CONSTANT, SHRINK, Job, Run
from titan_elastic.job.event_file import read_raw_events

STEPS, FAULTS, REPLICAS = 1_000_000, 1000, 16
# The peer: what merely parsing the log costs.
PARSE = "import json, sys; all(map(json.loads, open(sys.argv[1], 'rb')))"


def timed(*arguments):
    started = time.monotonic()
    output = subprocess.check_output([sys.executable, *map(str, arguments)])
    return time.monotonic() - started, output


def long_log(repeats):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_log(folder, REPLICAS, STEPS, FAULTS)
        commands = {
            "json.loads on each line": ("-c", PARSE, folder / "events.jsonl"),
            "status": ("-m", "titan_elastic", "status", folder),
            "report": ("-m", "titan_elastic", "report", folder),
        }
        rounds = [[timed(*command)[0] for command in commands.values()] for _ in range(repeats)]
        results = {
            name: {"seconds": [r[at] for r in rounds], "ratio": [r[at] / r[0] for r in rounds]}
            for at, name in enumerate(commands)
        }
        results["report"]["MB"] = [(folder / "report.html").stat().st_size / 1e6]
        return results


def goodputs(system):
    """From the launch to the end of a storm of kills, in per cent."""
    with Run(system, Job()) as run:
        run.calm_steps(CALM_STEPS)
        run.calm_steps(CALM_STEPS, since=storm(run, random.Random(0))[1])
        status = json.loads(timed("-m", "titan_elastic", "status", run.folder, "--json")[1])
        first, *_, last = run.commits()[:-1]
        # The controller's log begins once it has read the job, which takes some seconds.
        began = next(read_raw_events(run.folder))["time"]
        batches = 1 + batches_between(run, first.time, last.time)
        outside = batches * statistics.mean(calm_step_times(run, 0)) / (last.time - began)
    return {"goodput, logged": [100 * status["goodput"]], "goodput, outside": [100 * outside]}


def measure(repeats):
    return long_log(repeats + 1) | {system: goodputs(system) for system in (SHRINK, CONSTANT)}

"""Hundreds of random faults in one job, which must end on the weights of a clean run.

python benchmarks/soak.py           at least 300 faults, and resizes, watching for leaks
python benchmarks/soak.py --silent  wrong results, spikes and bad batches, each beside a kill
python benchmarks/soak.py --default no key set: bit flips, huge gradients and broken links too
python benchmarks/soak.py --busy    500 steps with every core kept busy; no replica may die
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from titan_elastic.config import ConfigError
from titan_elastic.ipc import requests
from titan_elastic.ipc.operator_messages import Checkpoint, Scale
from titan_elastic.job.event_file import read_raw_events
from titan_elastic.job.faults import parse_schedule
from titan_elastic.job.log_reserve import RawEvent

JOB = Path(__file__).parents[1] / "configs" / "demo.toml"
# The late part of the run may use this many times what the early part does.
FLAT = 1.15
# Two for `keep_latest_k`, two for audits, the newest from an ending, and one being written.
MOST_CHECKPOINTS = 6
MICROBATCHES = 2
# In each period of this many seconds, the job has another size for a quarter of the time.
RESIZE_PERIOD = 40
# The steps between two faults that crash nothing.
SILENT_EVERY = 40
EXACT = "--debug.deterministic"
# The kinds that cost a whole timeout are drawn less often.
DEFAULT_KINDS = [
    *3 * ["kill", "bit_flip", "spike"],
    *2 * ["segfault", "exception", "abort", "nan"],
    *("broken_link", "freeze", "slow", "lighthouse_kill"),
]
# By what part a loss may differ from the clean run's, when sums are added in another order.
ROUNDING = 1e-3


def start(folder: Path, steps: int, options: argparse.Namespace, *flags: str) -> psutil.Popen:
    folder.mkdir(parents=True)
    toml = folder / "job.toml"
    toml.write_text(JOB.read_text().partition("[fault_tolerance]")[0])
    command = [
        *(sys.executable, "-m", "titan_elastic", "run", str(toml)),
        *("--job.dump_folder", str(folder), "--training.steps", str(steps)),
        *("--training.local_batch_size", "1", "--debug.seed", "1"),
        *("--training.global_batch_size", str(options.replicas * options.ranks * MICROBATCHES)),
        *("--fault_tolerance.group_size", str(options.replicas)),
        *("--fault_tolerance.ranks_per_replica", str(options.ranks), *flags),
    ]
    with (folder / "console.txt").open("w") as console:
        return psutil.Popen(command, stdout=console, stderr=console)


def finish(job: psutil.Popen, folder: Path) -> list[RawEvent]:
    if job.wait():
        sys.exit(f"the job failed: see {folder / 'console.txt'}")
    return list(read_raw_events(folder))


def usage(job: psutil.Popen, folder: Path) -> Counter[str]:
    used: Counter[str] = Counter()
    with contextlib.suppress(psutil.Error):
        for process in job, *job.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                used["descriptors"] += process.num_fds()
                used["threads"] += process.num_threads()
                used["memory in MB"] += process.memory_info().rss >> 20
    with contextlib.suppress(OSError):  # The sides of a dispute are kept for good.
        names = os.listdir(folder / "checkpoint")
        used["checkpoints"] = sum(not name.startswith((".spoiled", "disputed")) for name in names)
    return used


def scale(folder: Path, replicas: int) -> int:
    with contextlib.suppress(ConfigError):  # The job has just ended, or has no work for so many.
        requests.ask(folder, Scale(replicas, ()))
    return replicas


def resize_until_the_end(
    job: psutil.Popen, folder: Path, options: argparse.Namespace, fewest: int
) -> list[Counter[str]]:
    """Returns what the job has used in each second at its usual size."""
    dice, size, samples = random.Random(options.seed), options.replicas, []
    other_sizes = [each for each in range(fewest, size + 3) if each != size]
    for second in itertools.takewhile(lambda _: job.poll() is None, itertools.count(1)):
        if second % RESIZE_PERIOD == 0:
            size = scale(folder, dice.choice(other_sizes))
        elif second % RESIZE_PERIOD == RESIZE_PERIOD // 4 and size != options.replicas:
            size = scale(folder, options.replicas)
        elif second % RESIZE_PERIOD == RESIZE_PERIOD // 2 and options.default:
            # Or each total loss would repeat up to half an hour of the soak.
            with contextlib.suppress(ConfigError):
                requests.ask(folder, Checkpoint())
        if size == options.replicas:
            samples.append(usage(job, folder))
        time.sleep(1)
    return samples


def soak(options: argparse.Namespace) -> bool:
    # A tenth more than asked for: faults that wait for a heal may never get one.
    count = options.faults * 5 // 4
    schedule = f"random:count={count}:seed={options.seed}:every={options.every}"
    steps = parse_schedule([schedule], options.replicas, options.ranks)[-1].step + 200
    folder = options.folder / "faulty"
    job = start(
        folder,
        steps,
        options,
        EXACT,
        *("--fault_tolerance.inject", schedule, "--fault_tolerance.hang_timeout_seconds", "2"),
        *("--checkpoint.enable", "--checkpoint.enable_first_step_checkpoint"),
        *("--checkpoint.interval", "25", "--checkpoint.keep_latest_k", "2"),
    )
    samples = resize_until_the_end(job, folder, options, fewest=1)
    events = finish(job, folder)
    clean = finish(start(options.folder / "clean", steps, options, EXACT), options.folder / "clean")

    injected = Counter(event["kind"] for event in events if event["type"] == "injected")
    overlapping, out = 0, set()
    for event in events:
        overlapping += event["type"] == "injected" and bool(out)
        if event["type"] == "fault" and event["replica"] is not None:
            out.add(event["replica"])
        elif event["type"] == "rejoined":
            out.discard(event["replica"])
    same = events[-1]["checksum"] == clean[-1]["checksum"]
    print(f"{injected.total()} faults in {steps} steps, {overlapping} while a replica was out")
    print(", ".join(f"{kind} {count}" for kind, count in sorted(injected.items())))
    print(f"returns to an earlier step: {sum(event['type'] == 'rewind' for event in events)}")
    heals = Counter(event["overlapped"] for event in events if event["type"] == "healed")
    print(f"heals: {heals.total()}, {heals[True]} of them behind a step")
    print(f"the final state equals the clean run's: {same}")
    print(f"resizes: {sum(event['type'] == 'resized' for event in events)}")
    last_tenth = [e for e in events if e["type"] == "step" and e["step"] > 0.9 * steps]
    presence = [
        statistics.mean(replica in step["replicas"] for step in last_tenth)
        for replica in range(options.replicas)
    ]
    print("each replica's part in the last tenth:", *(f"{part:.0%}" for part in presence))
    flat, fifth = True, len(samples) // 5
    for name in samples[fifth]:
        # The upper quartile, because usage dips whenever a replica is out.
        early, late = (
            statistics.quantiles((sample[name] for sample in part), n=4)[2]
            for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        flat &= late <= (MOST_CHECKPOINTS if name == "checkpoints" else FLAT * early)
        print(f"{name}: {early:.0f} in the second fifth of the run, {late:.0f} in the last")
    return same and flat and min(presence) > 0.5 and injected.total() >= options.faults


def default(options: argparse.Namespace) -> bool:
    """Every commit counts here, even one that was done again, and so does each gradient's norm."""
    count, kinds = options.faults * 5 // 4, "+".join(DEFAULT_KINDS)
    schedule = f"random:count={count}:seed={options.seed}:every={options.every}:kinds={kinds}"
    steps = parse_schedule([schedule], options.replicas, options.ranks)[-1].step + 50
    # A low rate keeps differences of rounding from growing over thousands of steps.
    calm, folder = ("--optimizer.lr", "1e-4"), options.folder / "faulty"
    job = start(folder, steps, options, *calm, "--fault_tolerance.inject", schedule)
    resize_until_the_end(job, folder, options, fewest=2)
    events, folder = finish(job, folder), options.folder / "clean"
    clean = finish(start(folder, steps, options, *calm), folder)

    expected = {event["step"]: event for event in clean if event["type"] == "step"}
    commits = [event for event in events if event["type"] == "step"]
    gaps = {
        key: max(abs(each[key] / expected[each["step"]][key] - 1) for each in commits)
        for key in ("loss", "grad_norm")
    }
    injected = Counter(event["kind"] for event in events if event["type"] == "injected")
    counts = Counter(event["type"] for event in events)
    print(f"{injected.total()} faults in {steps} steps, and {counts['resized']} resizes")
    print(", ".join(f"{kind} {count}" for kind, count in sorted(injected.items())))
    print(f"corrupt states: {counts['corrupt']}; returns to an earlier step: {counts['rewind']}")
    print(f"failed audits: {sum(event.get('kind') == 'wrong result' for event in events)}")
    for key, gap in gaps.items():
        print(f"{key} differs from the clean run's by at most {gap:.1e}, in {len(commits)} commits")
    is_whole = {each["step"] for each in commits} == set(expected)
    return is_whole and max(gaps.values()) < ROUNDING and injected.total() >= options.faults


def silent(options: argparse.Namespace) -> bool:
    """Only one device is faulty at a time, since two of three could outvote the truth."""
    dice, count = random.Random(options.seed), options.faults // 10
    faults, bad_batches = [], []
    for number in range(count):
        step, replica = (number + 1) * SILENT_EVERY, dice.randrange(options.replicas)
        kind = ("wrong_result", "spike", "bad_batch")[number % 3]
        fault = f"{kind}:step={step}:replica={replica}:rank={dice.randrange(options.ranks)}"
        (bad_batches if kind == "bad_batch" else faults).append(fault)
        victim = dice.randrange(options.replicas)
        faults.append(f"kill:step={step + dice.randrange(4)}:replica={victim}")
    steps = (count + 1) * SILENT_EVERY
    skipping = "--fault_tolerance.max_skipped_batches", str(len(bad_batches))
    audits = (
        *("--fault_tolerance.audit_interval", "4", "--checkpoint.enable"),
        *("--checkpoint.interval", "5", "--checkpoint.keep_latest_k", "2"),
    )

    def run(name: str, drills: list[str], *flags: str) -> list[RawEvent]:
        drill = "--fault_tolerance.inject", ",".join(drills)
        folder = options.folder / name
        return finish(start(folder, steps, options, EXACT, *skipping, *drill, *flags), folder)

    events, clean = run("faulty", faults + bad_batches, *audits), run("clean", bad_batches)
    injected = Counter(event["kind"] for event in events if event["type"] == "injected")
    convictions = sum(e["type"] == "fault" and e["kind"] == "wrong result" for e in events)
    same = events[-1]["checksum"] == clean[-1]["checksum"]
    print(f"{steps} steps:", ", ".join(f"{kind} {n}" for kind, n in sorted(injected.items())))
    print(f"failed audits: {convictions}")
    print(f"returns to an earlier step: {sum(event['type'] == 'rewind' for event in events)}")
    print(f"the final state equals that of a run with only the bad batches: {same}")
    return same and injected.total() == 2 * count


def busy(options: argparse.Namespace) -> bool:
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in range(2 * len(os.sched_getaffinity(0)))]
    try:
        events = finish(
            start(options.folder / "busy", 500, options, EXACT), options.folder / "busy"
        )
    finally:
        for spinner in spinners:
            spinner.kill()
    short = sum(e["type"] == "step" and len(e["replicas"]) < options.replicas for e in events)
    print(f"500 steps beside {len(spinners)} busy loops: {events[-1]['faults']} faults")
    print(f"steps with a replica missing: {short}")
    return bool(events[-1]["faults"] == 0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--silent", action="store_true")
    parser.add_argument("--default", action="store_true")
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--every", type=int, default=10, help="mean steps between faults")
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    options.folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"runs are kept in {options.folder}", flush=True)
    run = next((each for each in (busy, silent, default) if vars(options)[each.__name__]), soak)
    return 0 if run(options) else 1


if __name__ == "__main__":
    sys.exit(main())

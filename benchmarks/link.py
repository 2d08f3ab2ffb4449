"""The time of a step on a slow link between replicas, over that of plain HSDP. It needs root.

Each of two replicas has a network namespace, and `tc` limits the rate between the two. The rate is
chosen so that sending the gradient takes 40% of an unlimited step. That is about a third of a step
on the slow link.
"""

import os
import statistics
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch

from benchmarks.overhead import time_steps_in_turns
from benchmarks.systems import CONSTANT, PLAIN, Job, Run, checkout_of
from benchmarks.workload import FLAVORS, Llama

FLAVOR, ROWS = "debug", 8
# The last commit whose exchange always followed the backward pass, in one piece.
EARLIER = "4ace9ac"
ADDRESSES = "10.214.0.1", "10.214.0.2"
NAMESPACES = [f"benchmark{os.getpid()}-{replica}" for replica in range(2)]
_ports = count(29500)


def inside(replica):
    return ["ip", "netns", "exec", NAMESPACES[replica]]


def _run(command):
    subprocess.run(command.split(), check=True)


@contextmanager
def two_hosts():
    try:
        for name in NAMESPACES:
            _run(f"ip netns add {name}")
        _run(f"ip -n {NAMESPACES[0]} link add wire type veth peer name wire netns {NAMESPACES[1]}")
        for name, address in zip(NAMESPACES, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev wire")
            _run(f"ip -n {name} link set wire up")
            _run(f"ip -n {name} link set lo up")
        yield
    finally:
        for name in NAMESPACES:
            subprocess.run(["ip", "netns", "delete", name])


def limit_rate(bytes_a_second):
    for name in NAMESPACES:
        rate = f"rate {8 * bytes_a_second:.0f}bit burst 256kb latency 20ms"
        _run(f"tc -n {name} qdisc replace dev wire root tbf {rate}")


class RunOnTwoHosts(Run):
    """Starts a torchrun in each namespace."""

    def _launch(self):
        port = next(_ports)
        if self.system != PLAIN:
            lighthouse = str(Path(sys.executable).with_name("torchft_lighthouse"))
            flags = "--min_replicas", "2", "--quorum_tick_ms", "50", "--join_timeout_ms", "600000"
            self._start(lighthouse, "--bind", f"{ADDRESSES[0]}:{port}", *flags, prefix=inside(0))
        for replica in range(2):
            if self.system == PLAIN:
                place = ["--nnodes=2", f"--node_rank={replica}", f"--master_addr={ADDRESSES[0]}"]
                place += [f"--master_port={port}"]
                module = ["benchmarks.stock", "--parallelism.data_parallel_replicate_degree=2"]
            else:
                place = [f"--master_addr={ADDRESSES[replica]}", f"--master_port={next(_ports)}"]
                module = ["titan_elastic.train", f"--fault_tolerance.replica_id={replica}"]
                module += ["--fault_tolerance.group_size=2"]
            self._start(
                *("-m", "torch.distributed.run", f"--nproc_per_node={self.job.ranks}", *place),
                *("-m", *module, "--job.config_file=job.toml", *self.job.flags),
                prefix=inside(replica),
                TORCHFT_LIGHTHOUSE=f"http://{ADDRESSES[0]}:{port}",
                GLOO_SOCKET_IFNAME="wire",
                CUDA_VISIBLE_DEVICES="",
            )


def gradient_bytes():
    with torch.device("meta"):
        return sum(parameter.nbytes for parameter in Llama(FLAVORS[FLAVOR]).parameters())


def measure(repeats):
    with two_hosts(), checkout_of(EARLIER) as earlier:
        [unlimited] = time_steps_in_turns([RunOnTwoHosts(PLAIN, Job(FLAVOR, ROWS))], steps=4)
        # An all-reduce between two sends the whole gradient each way.
        seconds = statistics.median(unlimited) / 2.5
        limit_rate(gradient_bytes() / seconds)
        jobs = {
            "ours": Job(FLAVOR, ROWS),
            "ours, overlap off": Job(
                FLAVOR, ROWS, flags=["--fault_tolerance.overlap_exchange=off"]
            ),
            EARLIER: Job(FLAVOR, ROWS, environment={"PYTHONPATH": earlier}),
        }
        runs = [RunOnTwoHosts(PLAIN, Job(FLAVOR, ROWS))]
        runs += [RunOnTwoHosts(CONSTANT, job) for job in jobs.values()]
        # titan-elastic times three exchanges before it begins to overlap them.
        plain, *others = time_steps_in_turns(runs, 8 * repeats, warm_steps=5)
    results = {"plain HSDP": {"step, s": plain, "exchange alone": [seconds / t for t in plain]}}
    for name, times in zip(jobs, others, strict=True):
        ratios = [a / b for a, b in zip(times, plain, strict=True)]
        results[name] = {"step, s": times, "ratio": ratios}
    return results

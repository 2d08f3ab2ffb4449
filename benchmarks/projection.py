"""A projection, not a measurement: goodput of a 70B model on large clusters.

Failures arrive at random and independently. docs/performance.md explains the inputs.
"""

import math
from dataclasses import dataclass

import numpy

from titan_elastic.config import FaultTolerance
from titan_elastic.protocol.deal import units_of_the_busiest
from titan_elastic.protocol.messages import SharedSettings

# Published for Llama 3: 419 unexpected interruptions in 54 days on 16,384 GPUs, batches of 16M
# tokens in rows of 8,192, and about 400 TFLOP/s on each GPU.
FAILURES_PER_GPU_SECOND = 419 / (54 * 86400 * 16384)
BATCH_ROWS, ROW_TOKENS = 2048, 8192
GPU_FLOPS = 400e12

# Meta's report on FT-HSDP (arXiv 2602.00277) has 10 to 20 large replicas.
FEW_REPLICAS = 16

# Measured by `python -m benchmarks`.
STALL = 0.4
RESTART = 23.0
PART_OF_LINK = 0.93
# By the number of replicas, the seconds of a round in the group. Two cores played all of them.
ROUNDS = {16: 0.01, 256: 0.20, 1024: 8.4}

# Assumed.
PARAMETERS, HOST_GPUS = 70e9, 8
FEWEST_REPLICA_GPUS, MICROBATCH_ROWS = 64, 8
LINK = 50e9
# From a warm process to a model that is built and compiled, with its CUDA context and groups.
BUILD_MODEL = 60.0
NEW_COMMUNICATOR = 2.0
# The bytes a second that a GPU takes a checksum of.
CHECKSUM = 500e9
CHECKPOINT = 5.0
IN_MEMORY_RECOVERY = 40.0
# The bytes a second that a host sends of a snapshot's second copy, over TCP.
SNAPSHOT_LINK = 10e9
# The seconds for which a snapshot holds training up, and by what part its sending slows it.
SNAPSHOT_PAUSE, SLOWDOWN = 0.05, 0.05
NEED_A_NEW_HOST = 0.5
NEW_HOST = 1800.0

UNITS = BATCH_ROWS // MICROBATCH_ROWS


@dataclass(frozen=True)
class Cluster:
    gpus: int
    most_replicas: int = UNITS

    @property
    def rate(self):
        """Failures a second."""
        return self.gpus * FAILURES_PER_GPU_SECOND

    @property
    def replicas(self):
        """The batch limits their number. Beyond that they grow instead."""
        return min(self.most_replicas, self.gpus // FEWEST_REPLICA_GPUS)

    @property
    def step(self):
        return 6 * PARAMETERS * BATCH_ROWS * ROW_TOKENS / (self.gpus * GPU_FLOPS)

    @property
    def round(self):
        sizes, seconds = numpy.log(list(ROUNDS.items())).T
        return math.exp(numpy.interp(math.log(self.replicas), sizes, seconds))

    @property
    def working(self):
        """The part of the hosts that is not spare. Spares cover three standard deviations."""
        away = self.rate * NEED_A_NEW_HOST * NEW_HOST
        return self.gpus / (self.gpus + HOST_GPUS * math.ceil(away + 3 * math.sqrt(away)))

    @property
    def step_with_one_out(self):
        """As a multiple of the usual step."""
        microbatches = UNITS // self.replicas
        settings = SharedSettings(self.replicas, steps=1, units_per_slot=microbatches)
        return units_of_the_busiest(settings, self.replicas - 1) / microbatches


def restarting(cluster, *, has_spares):
    """With Young's checkpoint interval."""
    interval = math.sqrt(2 * CHECKPOINT / cluster.rate)
    down = RESTART + BUILD_MODEL + (0 if has_spares else NEED_A_NEW_HOST * NEW_HOST)
    lost = CHECKPOINT / interval + cluster.rate * (interval / 2 + down)
    return (cluster.working if has_spares else 1) / (1 + lost)


def in_memory(cluster):
    """A spare takes over from a checkpoint in host memory, which is taken to cost nothing."""
    return cluster.working / (1 + cluster.rate * IN_MEMORY_RECOVERY)


def one_replica(cluster):
    """With snapshots and spare hosts. Every rank builds its model again after a fault."""
    step, budget = cluster.step, FaultTolerance.snapshot_budget_percent / 100
    sending = 12 * PARAMETERS * HOST_GPUS / cluster.gpus / SNAPSHOT_LINK
    cost = SNAPSHOT_PAUSE + SLOWDOWN * sending
    interval = step * max(2, math.ceil(cost / budget / step))
    down = STALL + BUILD_MODEL + sending
    lost = cost / interval + cluster.rate * (interval / 2 + step + sending + down)
    checks = 3 * 4 * PARAMETERS / cluster.gpus / CHECKSUM
    lost += (checks + ROUNDS[16]) / step + CHECKPOINT / (60 * FaultTolerance.max_unsaved_minutes)
    return cluster.working / (1 + lost)


def elastic(cluster, *, shrink=False, has_spares=False, overlaps=True):
    """With the default keys' checksums, audits and safety checkpoints."""
    rate, step = cluster.rate, cluster.step
    shard = 4 * PARAMETERS * cluster.replicas / cluster.gpus
    exchange, heal = 2 * shard / LINK, 3 * shard / (PART_OF_LINK * LINK)
    # Fewer spare hosts than a replica has cannot build a model ahead of time.
    is_ready = (
        has_spares and cluster.gpus * (1 / cluster.working - 1) >= cluster.gpus / cluster.replicas
    )
    out = (
        step + (0 if is_ready else BUILD_MODEL) + (0 if has_spares else NEED_A_NEW_HOST * NEW_HOST)
    )
    if shrink:
        slowdown = rate * out / cluster.replicas
    else:
        slowdown = (1 - math.exp(-rate * out)) * (1 - 1 / cluster.step_with_one_out)
    # Over NCCL a heal pauses training, and a death in an overlapped exchange costs the step.
    paused = rate * (STALL + 2 * NEW_COMMUNICATOR + heal + step * overlaps)
    audit = step * cluster.replicas / UNITS + cluster.round + overlaps * exchange
    checks = (
        2 if cluster.replicas > 2 else 4
    ) * shard / CHECKSUM + audit / FaultTolerance.audit_interval
    calm = step / (step + cluster.round + checks + (0 if overlaps else exchange))
    calm /= 1 + CHECKPOINT / (60 * FaultTolerance.max_unsaved_minutes)
    return (1 - slowdown) * (1 - paused) * calm * (cluster.working if has_spares else 1)


def main():
    clusters = list(map(Cluster, (128, 256, 512, 2048, 8192, 16384, 65536)))
    rows = {
        "GPUs": lambda c: f"{c.gpus:,}",
        "---": lambda c: "---",
        "a failure every": lambda c: f"{1 / c.rate / 3600:.1f} h",
        "replicas x microbatches": lambda c: f"{c.replicas} x {UNITS // c.replicas}",
        "a step, s": lambda c: f"{c.step:.1f}",
        "a step with one replica out, as a multiple": lambda c: f"{c.step_with_one_out:.2f}",
        "restarts from disk, no spares": lambda c: f"{restarting(c, has_spares=False):.1%}",
        "restarts from disk, with spares": lambda c: f"{restarting(c, has_spares=True):.1%}",
        "in-memory checkpoints, with spares": lambda c: f"{in_memory(c):.1%}",
        "one replica with snapshots, with spares": lambda c: f"{one_replica(c):.1%}",
        "`constant`, with spares": lambda c: f"{elastic(c, has_spares=True):.1%}",
        "`constant`, no spares": lambda c: f"{elastic(c):.1%}",
        "`constant`, no spares, no overlap": lambda c: f"{elastic(c, overlaps=False):.1%}",
        f"`constant`, with spares, at most {FEW_REPLICAS} replicas": lambda c: (
            f"{elastic(Cluster(c.gpus, FEW_REPLICAS), has_spares=True):.1%}"
        ),
        "`shrink`, no spares": lambda c: f"{elastic(c, shrink=True):.1%}",
    }
    for name, cell in rows.items():
        print(f"| {name} | {' | '.join(map(cell, clusters))} |")


if __name__ == "__main__":
    main()

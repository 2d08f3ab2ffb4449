"""A projection, not a measurement: goodput of a 70B model on large clusters.

Failures arrive at random and independently. docs/performance.md explains the inputs.
"""

import math

# Published: Llama 3 had 419 unexpected interruptions in 54 days on 16,384 GPUs.
FAILURES_PER_GPU_SECOND = 419 / (54 * 86400 * 16384)

# Measured by `python -m benchmarks`.
STALL = 0.3
REJOIN = 1.5
RESTART = 29.0
PART_OF_LINK = 0.71

# Assumed.
PARAMETERS, REPLICA_GPUS, HOST_GPUS = 70e9, 64, 8
STEP = 10.0
LINK = 50e9
BUILD_MODEL = 60.0
NEW_COMMUNICATOR = 2.0
CHECKPOINT = 5.0
NEED_A_NEW_HOST = 0.5
NEW_HOST = 1800.0


def spare_hosts(rate):
    """Enough for three standard deviations more than are away on average."""
    away = rate * NEED_A_NEW_HOST * NEW_HOST
    return math.ceil(away + 3 * math.sqrt(away))


def restarting(rate):
    """With Young's checkpoint interval."""
    interval = math.sqrt(2 * CHECKPOINT / rate)
    return 1 / (1 + CHECKPOINT / interval + rate * (interval / 2 + RESTART + BUILD_MODEL))


def elastic(gpus, rate, shrink, has_spares):
    shard = 4 * PARAMETERS / REPLICA_GPUS
    exchange = 2 * shard / LINK  # Not overlapped with the backward pass.
    heal = 3 * shard / (PART_OF_LINK * LINK)
    out = REJOIN + BUILD_MODEL + heal + STEP + (0 if has_spares else NEED_A_NEW_HOST * NEW_HOST)
    # `shrink` loses the replicas that are out. `constant` takes twice as long while any is.
    slowdown = rate * out * REPLICA_GPUS / gpus if shrink else (1 - math.exp(-rate * out)) / 2
    paused = rate * (STALL + 2 * NEW_COMMUNICATOR)
    return (1 - slowdown) * (1 - paused) * STEP / (STEP + exchange)


def main():
    print("| GPUs | a failure every | spare hosts | restarts, spares | `constant` ", end="")
    print("| `constant`, spares | `shrink` |\n" + "| --- " * 7 + "|")
    for gpus in 128, 1024, 4096, 16384, 100_000:
        rate = gpus * FAILURES_PER_GPU_SECOND
        spares = spare_hosts(rate)
        working = gpus / (gpus + HOST_GPUS * spares)
        goodputs = (
            working * restarting(rate),
            elastic(gpus, rate, shrink=False, has_spares=False),
            working * elastic(gpus, rate, shrink=False, has_spares=True),
            elastic(gpus, rate, shrink=True, has_spares=False),
        )
        cells = " | ".join(f"{goodput:.1%}" for goodput in goodputs)
        print(f"| {gpus:,} | {1 / rate / 3600:.1f} h | {spares} | {cells} |")


if __name__ == "__main__":
    main()

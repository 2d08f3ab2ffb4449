"""What `test_nccl_faults.py` runs over the stand-in: scenarios.py NAME [ARGUMENT ...]"""

import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from standin_library import CUDA_ERROR, REMOTE_ERROR
from survivor import (
    DEVICE,
    TIMEOUT,
    Survivor,
    new_quorum,
    or_exit_if_stuck,
    standin,
    start_trainer,
    train,
    wait_until,
)
from torchft.process_group import ProcessGroupNCCL

from titan_elastic.replica.comm.cross_replica import PeersLost, all_gather, wait_for_work

SHORT_TIMEOUT = 2
# No test waits for this one, so a wait that ends was ended by something else.
ENDLESS_TIMEOUT = 10 * TIMEOUT


def _outlast_the_monitor():
    # It takes up to two periods to see a stuck watchdog, dumps, and waits one more before it kills.
    time.sleep(4 * int(os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"]))


def survive(store, fault):
    unaware = Survivor(store, SHORT_TIMEOUT)
    unaware.suffer(fault, told=False)
    unaware.regroup()

    survivor = Survivor(store, ENDLESS_TIMEOUT)
    # NCCL's own report of an error must be enough to end the wait.
    survivor.suffer(fault, told="error" not in fault)
    survivor.regroup()

    _outlast_the_monitor()
    with or_exit_if_stuck():
        survivor.exchange()
    train()
    assert not standin.has_context(0), "a context was made on GPU 0"


def survive_with_torchft_alone(store):
    group = ProcessGroupNCCL(timedelta(seconds=ENDLESS_TIMEOUT))
    group.configure(f"127.0.0.1:{store.port}/group", "0", 0, 2)
    standin.next_collective(stuck=True, error=REMOTE_ERROR)
    group.allreduce([torch.empty(1, device=DEVICE)], dist.AllreduceOptions())
    _outlast_the_monitor()


def _resources():
    process = psutil.Process()
    return {
        "threads": process.num_threads(),
        "files": process.num_fds(),
        "communicators": standin.open_communicators(),
        "device bytes": torch.cuda.memory_allocated(),
    }


def leak_nothing(store, fault, rounds):
    survivor = Survivor(store, 2 * SHORT_TIMEOUT)
    survivor.regroup()
    before = _resources()
    for _ in range(int(rounds)):
        survivor.suffer(fault, told=True)
        survivor.regroup()
    wait_until(
        lambda: all(count <= before[name] for name, count in _resources().items()),
        lambda: f"{before} has become {_resources()}",
    )


def use_every_collective(store):
    survivor = Survivor(store, TIMEOUT)
    survivor.regroup()
    peers, communicators = survivor.peers, standin.open_communicators()
    # Two communicators that run from two threads can deadlock.
    assert not peers.can_run_in_background
    own, rows = torch.tensor([5.0, 6.0]).to(DEVICE), torch.empty(2, 2, device=DEVICE)
    echo = torch.empty(2, device=DEVICE)

    def send_as_a_donor(group):
        wait_for_work(group, group.send([own], 1, 0))
        yield

    with or_exit_if_stuck():
        survivor.trade_slices()
        peers.run(all_gather(own, rows))
        peers.in_background(send_as_a_donor)  # Over NCCL it must be complete on return.
        peers.wait(peers.start(lambda group: group.recv([echo], 1, 0)))
    assert rows.tolist() == [[5.0, 6.0]] * 2
    assert echo.tolist() == [5.0, 6.0]
    assert standin.open_communicators() == communicators


def compute_beside_a_stuck_bucket(store):
    survivor, passes = Survivor(store, ENDLESS_TIMEOUT), []
    survivor.regroup()

    def compute():
        assert not torch.cuda.current_stream().query()
        torch.cuda.default_stream().synchronize()
        before = survivor.heartbeat._phase_changes
        wait_until(lambda: survivor.heartbeat._phase_changes > before, lambda: "it counts as hung")
        passes.append(None)
        if len(passes) == 2:
            survivor.peers.break_off("the peer is gone")

    standin.next_collective(stuck=True)
    with or_exit_if_stuck(), pytest.raises(PeersLost):
        survivor.queue_buckets(compute)
    assert len(passes) == 2
    train()


def compute_long_between_buckets(store):
    survivor = Survivor(store, SHORT_TIMEOUT)
    survivor.regroup()
    with or_exit_if_stuck():
        survivor.queue_buckets(lambda: time.sleep(2 * SHORT_TIMEOUT))


def connect_slowly(store):
    standin.next_init(seconds=2 * SHORT_TIMEOUT)
    Survivor(store, SHORT_TIMEOUT).regroup()
    assert standin.faults() == 1


def run_out_of_memory(store):
    survivor = Survivor(store, ENDLESS_TIMEOUT)
    # NCCL's words from a failed driver call, and from its own allocator.
    for words in ("Cuda failure 2 'out of memory'", "Failed to CUDA calloc 10485760 bytes"):
        standin.set_last_error(words)
        standin.next_init(seconds=0.01, result=CUDA_ERROR)
        with or_exit_if_stuck(), pytest.raises(torch.OutOfMemoryError, match=words):
            survivor.connect(new_quorum())
        survivor.regroup()
        standin.next_collective(seconds=0.01, result=CUDA_ERROR)
        with or_exit_if_stuck(), pytest.raises(torch.OutOfMemoryError, match=words):
            survivor.exchange()


def exchange_over_gloo(store):
    quorum = new_quorum()

    def replica(number):
        torch.cuda.set_device(DEVICE)
        survivor = Survivor(store, TIMEOUT, backend="gloo")
        survivor.connect(quorum, number)
        survivor.exchange()

        def send_from_the_device(group):
            tensor = torch.tensor([3.0]).to(DEVICE).cpu()
            group.allreduce([tensor], dist.AllreduceOptions()).wait()
            assert tensor.item() == 6.0
            yield

        survivor.peers.in_background(send_from_the_device)()
        return survivor

    with or_exit_if_stuck(), ThreadPoolExecutor() as pool:
        for survivor in list(pool.map(replica, (0, 1))):
            survivor.peers.close(linger=TIMEOUT)
    assert standin.has_context(1)
    assert not standin.has_context(0), "a context was made on GPU 0"


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    # An orderly exit would wait for the threads that a scenario has left in NCCL on purpose.
    try:
        globals()[name](start_trainer(), *arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

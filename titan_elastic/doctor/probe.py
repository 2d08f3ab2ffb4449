"""A process in which `doctor` tries torch and the collectives, as a replica with no model would."""

import contextlib
import os
import queue
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import torch

from titan_elastic.devices import detect, environment
from titan_elastic.protocol.messages import Report
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, PeersLost, open_store
from titan_elastic.replica.comm.reduce import Sum, sum_in_any_order
from titan_elastic.replica.heartbeat import HeartbeatSender

# The length of the tensor that the probes add up.
_ELEMENTS = 1 << 20


class ProbeServer:
    """Carries out the commands of a `ProbeProcess`.

    Each public method but `serve` is a command, and returns its answer. One more command, "lose",
    tells of a dead peer and has no answer.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._commands: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()

    def serve(self) -> None:
        """Runs commands on this thread, one at a time, until the process is ended."""
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            name, *arguments = self._commands.get()
            self._connection.send(getattr(self, name)(*arguments))

    def _listen(self) -> None:
        """Receives commands on a thread of its own, and ends the process if the doctor is gone."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                command = self._connection.recv()
                if command[0] == "lose":  # The main thread is inside the collective.
                    self._group.lose_peer(str(command[1]))
                else:
                    self._commands.put(command)
        os._exit(1)

    def inspect(self) -> dict[str, Any]:
        """Returns what torch finds on this machine, and opens the store at which probes meet."""
        hip, cuda = torch.version.hip, torch.version.cuda
        devices = []
        for index in range(detect.gpu_count()):
            gpu = torch.cuda.get_device_properties(index)
            architecture = gpu.gcnArchName if hip else f"sm_{gpu.major}{gpu.minor}"
            float8 = detect.float8_dtype(torch.device("cuda", index))
            description = f"{gpu.name} ({architecture}), {gpu.total_memory >> 30} GiB"
            devices.append((description, str(float8).removeprefix("torch.")))
        version = ".".join(map(str, torch.cuda.nccl.version())) if devices else ""
        backend, warning = detect.pick_backend("auto", shares_gpu=len(devices) == 1)
        self._store = open_store("127.0.0.1")
        return {
            "vendor": "amd" if hip else "nvidia" if cuda else None,
            "build": f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "the CPU",
            "devices": devices,
            "library": f"{'RCCL' if hip else 'NCCL'} {version}",
            "backend": backend,
            "warning": warning,
            "store": f"127.0.0.1:{self._store.port}",
        }

    def prepare(self, replica: int, backend: str, index: int, timeout: float) -> None:
        """Becomes that replica, on the GPU with that index if the backend needs one."""
        torch.set_num_threads(1)
        device = torch.device("cpu")
        if backend == "nccl":
            if detect.gpu_count() == 1:
                environment.pose_as_own_host()
                index = 0
            torch.cuda.set_device(device := torch.device("cuda", index))
        self._replica = replica
        self._group = CrossReplicaGroup(backend, device, timeout, HeartbeatSender(None))
        # Whole numbers that float32 adds exactly.
        self._values = (torch.arange(_ELEMENTS, device=device) % 1000 + 1).float()

    def reduce(self, store: str, group: str, replicas: list[int]) -> bool:
        """Joins a group of these replicas, and returns whether a sum over them comes out right."""
        members = tuple(Report(replica, str(replica), 0, store) for replica in replicas)
        self._group.connect(Quorum(members, group_name=group), self._replica, rank=0)
        # Powers of two, so that no other set of replicas has the same sum.
        return bool(self._sum().equal(self._values * sum(2**replica for replica in replicas)))

    def reduce_until_lost(self) -> None:
        """Repeats the sum until a peer is lost.

        It answers twice: once the first sum is done, and once a later one has been abandoned.
        """
        self._sum()
        self._connection.send(None)
        with contextlib.suppress(PeersLost):
            while True:
                self._sum()
        self._group.close()

    def _sum(self) -> Any:
        """Returns the sum over the group, in the way that replicas add up their gradients."""
        own = self._values * 2**self._replica
        return sum_in_any_order(Sum(self._group, [own], {(self._replica,): [own]})).finish()[0]


if __name__ == "__main__":
    ProbeServer(Connection(int(sys.argv[1]))).serve()

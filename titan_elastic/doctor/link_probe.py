"""The process in which a worker's host tries its links for `doctor`, as a replica would."""

import os
import socket
import sys
import time
from pathlib import Path

import torch

from titan_elastic.compat import socket_keys
from titan_elastic.compat.linux import die_with_parent
from titan_elastic.devices import detect
from titan_elastic.ipc import tls
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.ipc.doctor_messages import Diagnose, LinkTried, ProbeStarted, TryLink
from titan_elastic.ipc.network import find_interface
from titan_elastic.job import presence
from titan_elastic.protocol.messages import Report
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, PeersLost, open_store
from titan_elastic.replica.comm.reduce import Sum, sum_in_any_order
from titan_elastic.replica.heartbeat import HeartbeatSender

# The length of the tensor, for each backend.
_ELEMENTS = {"gloo": 1 << 24, "nccl": 1 << 28}
_TIMEOUT = 20.0


def _try_link(link: TryLink, secret: str) -> LinkTried:
    device = torch.device("cuda", 0) if link.backend == "nccl" else torch.device("cpu")
    group = CrossReplicaGroup(link.backend, device, _TIMEOUT, HeartbeatSender(None), secret)
    members = tuple(Report(replica, str(replica), 0, link.store) for replica in range(2))
    try:
        group.connect(Quorum(members, group_name=link.group), link.replica, rank=0)
        for _ in range(2):  # The first sum also connects and allocates.
            own = torch.full([_ELEMENTS[link.backend]], 1.0 + link.replica, device=device)
            started = time.monotonic()
            [total] = sum_in_any_order(Sum(group, [own], {(link.replica,): [own]})).finish()
            if total is None or not total.eq(3).all():
                return LinkTried(error="the sum is wrong")
        return LinkTried(own.nbytes / 1e9 / (time.monotonic() - started))
    except PeersLost as error:
        return LinkTried(error=str(error))
    finally:
        group.close()


def _serve(worker: socket.socket) -> None:
    lines = worker.makefile("rb")
    task: Diagnose = decode(lines.readline(), Diagnose)
    interface, secret = find_interface(task.interface), tls.launch_secret(task.name)
    os.environ.update(interface.for_collectives() | dict(os.environ))
    socket_keys.use_secret(secret)
    store, (backend, _) = open_store(interface.address), detect.pick_backend("auto", False)
    started = ProbeStarted(
        interface=f"{interface.name} ({interface.address})",
        store=f"{interface.address}:{store.port}",
        backend=backend,
        sees_folder=presence.is_seen_at_once(Path(task.folder)),
    )
    worker.sendall(encode(started))
    for line in lines:
        worker.sendall(encode(_try_link(decode(line, TryLink), secret)))


if __name__ == "__main__":
    die_with_parent()
    _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # A thread may be stuck in a collective.

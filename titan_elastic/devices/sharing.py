"""Lets several processes train on one GPU, so that a single card is enough to try a job."""

import os

# NCCL refuses two ranks of one host on one GPU. As ranks of different hosts they talk through
# sockets. Few thread blocks leave the card room for the others' kernels.
_NCCL_OVER_LOOPBACK = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}


def pose_as_own_host() -> None:
    """Makes NCCL take this process for a host of its own. Call it before NCCL's first init."""
    os.environ.update(_NCCL_OVER_LOOPBACK, NCCL_HOSTID=f"titan-elastic-{os.getpid()}")

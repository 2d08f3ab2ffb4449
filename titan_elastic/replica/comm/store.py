"""Opens the store through which the ranks of a process group find each other."""

import socket

import torch.distributed as dist


def open_store(host: str) -> dist.TCPStore:
    """Returns a store on a free port of this address. By itself it would listen on all."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )

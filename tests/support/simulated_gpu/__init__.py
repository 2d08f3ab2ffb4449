"""A GPU for the tests, on which the product's CUDA branches run without one.

Its tensors are in host memory, and only claim to be on `cuda:0`. Its kernels run at once. It keeps
the order that streams and events would give them, so it finds a race by logic and not by luck.

    with simulated_gpus():
        with Gpu().in_use() as gpu:
            ...  # Threads that start here use the same GPU.
    assert gpu.races == []
"""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import torch

from simulated_gpu import streams
from simulated_gpu.nccl import NcclGroup
from simulated_gpu.tensors import DEVICE, Devices, Kernels
from titan_elastic.replica.comm import cross_replica, reduce

__all__ = ["DEVICE", "Gpu", "simulated_gpus"]

# All host memory counts as pinned.
_RUNTIME = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda address: 0)


class Gpu(streams.Timeline):
    @contextlib.contextmanager
    def in_use(self):
        with streams.on(self), Devices(), Kernels():
            yield self


@contextlib.contextmanager
def simulated_gpus():
    """Replaces `torch.cuda` and the NCCL group between replicas."""
    start, run_backward = threading.Thread.start, torch.autograd._engine_run_backward

    def start_on_this_gpu(thread):
        if gpu := streams.current_gpu():
            thread.run = gpu.in_use()(thread.run)
        start(thread)

    def run_backward_with_devices(*args, **kwargs):
        with Devices():  # torch has left the mode for this call, but the hooks need it.
            return run_backward(*args, **kwargs)

    def new_buffer(length, device):  # No mode sees a bare storage being made.
        return torch.full((length,), torch.nan, device=device)

    with (
        mock.patch.multiple(
            torch.cuda,
            Event=streams.Event,
            Stream=streams.Stream,
            cudart=lambda: _RUNTIME,
            current_device=lambda: 0,
            stream=streams.using,
            current_stream=streams.current_stream,
            set_device=lambda device: None,
            manual_seed=lambda seed: None,
            get_rng_state=lambda device: None,
            set_rng_state=lambda state, device: None,
        ),
        mock.patch.object(threading.Thread, "start", start_on_this_gpu),
        mock.patch.object(torch.autograd, "_engine_run_backward", run_backward_with_devices),
        mock.patch.object(cross_replica, "NcclGroup", NcclGroup),
        mock.patch.object(reduce, "new_buffer", new_buffer),
    ):
        yield

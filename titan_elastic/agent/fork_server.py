"""The process that imports the large libraries once, and forks the agent's children from itself.

It is their parent, so it sees each exit at once, and it ends them in good order if the agent dies.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import pkgutil
import select
import signal
import socket
import sys
import time
from typing import NoReturn

import numpy
import torch

from titan_elastic import adapters
from titan_elastic.agent.child_main import run_task
from titan_elastic.compat.child_exits import ChildExits
from titan_elastic.compat.linux import (
    die_with_parent,
    ignore_preemption_signals,
    signal_main_thread,
)
from titan_elastic.devices.detect import may_have_gpu
from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.ipc.fork_messages import (
    MAX_BYTES,
    ChildExited,
    Fork,
    Forked,
    SignalChild,
    ToForkServer,
)

# How long trainers may take to save their last step after the agent is gone.
_ORPHAN_GRACE = 600.0


class _ForkServer:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._pids: set[int] = set()
        self._exits = ChildExits()

    def serve(self) -> None:
        """Forks and signals children, and reports their exits, until the agent is gone."""
        with contextlib.suppress(ConnectionError):
            while True:
                ready = select.select([self._agent.fileno(), self._exits.fileno()], [], [])[0]
                for pid in self._exits.among(self._pids):
                    self._agent.send(encode(self._reap(pid)))
                if self._agent.fileno() in ready:
                    packet, descriptors, _, _ = socket.recv_fds(self._agent, MAX_BYTES, 2)
                    if not packet:
                        return
                    self._handle(decode(packet, ToForkServer), descriptors)

    def end_children(self) -> None:
        """Asks all children to save and exit, and kills those that outlast the grace period."""
        for pid in self._pids:
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)
        deadline = time.monotonic() + _ORPHAN_GRACE
        while self._pids and (left := deadline - time.monotonic()) > 0:
            for pid in self._exits.among(self._pids):
                self._reap(pid)
            if self._pids:
                select.select([self._exits], [], [], left)
        for pid in list(self._pids):
            self._reap(pid)

    def _handle(self, request: ToForkServer, descriptors: list[int]) -> None:
        match request:
            case SignalChild(pid, number) if pid in self._pids:
                # To the main thread, so that a frozen child dumps its stack before it runs on.
                signal_main_thread(pid, number)
            case Fork(entry_point):
                server_pid = os.getpid()
                if not (pid := os.fork()):
                    self._become_child(server_pid, entry_point, *descriptors)
                os.setpgid(pid, pid)
                for descriptor in descriptors:
                    os.close(descriptor)
                self._pids.add(pid)
                self._agent.send(encode(Forked(pid)))

    def _become_child(
        self, server_pid: int, entry_point: str, channel: int, output: int
    ) -> NoReturn:
        die_with_parent()
        if os.getppid() != server_pid:  # The server died before the call above.
            os._exit(1)
        self._agent.close()
        self._exits.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(channel, False)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)  # Needs no GIL, so a hung rank can still answer.
        torch.default_generator.seed()
        numpy.random.seed()  # `random` does this by itself after a fork.
        run_task(entry_point, Channel(socket.socket(fileno=channel)))

    def _reap(self, pid: int) -> ChildExited:
        """Kills what is left of a child's process group, and collects the child's exit code."""
        self._pids.remove(pid)
        # Before the wait, while the id is still ours. Loader workers hold the rank's sockets open.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        return ChildExited(pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _preload() -> None:
    adapter, has_no_gpu = adapters.entry_points(), not may_have_gpu()
    gc.disable()
    for module in adapter.preloads:
        importlib.import_module(module)
    if has_no_gpu:
        for module in adapter.cpu_preloads:
            importlib.import_module(module)
        if adapter.cpu_warm_up:
            pkgutil.resolve_name(adapter.cpu_warm_up)()
    gc.freeze()  # Or each child's first collection would copy every page.
    gc.enable()


def _main() -> None:
    _preload()
    ignore_preemption_signals()
    server = _ForkServer(socket.socket(fileno=int(sys.argv[1])))
    sys.argv[0] = "titan-elastic run JOB.toml"  # TorchTitan's parser names it in its errors.
    try:
        server.serve()
    finally:
        server.end_children()
    os._exit(0)


if __name__ == "__main__":
    _main()

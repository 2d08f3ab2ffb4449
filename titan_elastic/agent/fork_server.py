"""Private. Imports the libraries once, and forks the agent's child processes from that image.

It is their parent, so it sees each exit at once and is the one to clean up if the agent dies.
"""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import numpy
import torch

from titan_elastic.agent.process_log import log_to
from titan_elastic.compat.linux import (
    die_with_parent,
    ignore_preemption_signals,
    signal_main_thread,
)
from titan_elastic.devices.detect import may_have_gpu
from titan_elastic.ipc.channel import Channel, Message, encode
from titan_elastic.replica.heartbeat import starting_up

# How long trainers may take to save their last step after the agent is gone.
_ORPHAN_GRACE = 600.0
# Errors that a rank gets because a sibling failed first.
_ECHOES = ("gloo/transport", "NCCL error", "Connection reset by peer", "Connection closed by peer")


def _preload() -> None:
    modules = [
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "datasets",
    ]
    if has_no_gpu := not may_have_gpu():
        # These query the GPUs at import, and a child forked after that cannot use them.
        modules += ["titan_elastic.adapters.titan_0_2.tasks", "torchtitan.models.llama3"]
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    if has_no_gpu:
        pkgutil.resolve_name("titan_elastic.adapters.titan_0_2.config:warm_parser")()
    gc.freeze()  # Or each child's first collection would copy every page.
    gc.enable()


def _run_task(task: str, link: Channel) -> NoReturn:
    code = 1
    try:
        with starting_up(link):
            function = pkgutil.resolve_name(task)
        order = link.receive()
        if "log" in order:
            log_to(Path(order["log"]), link.warn)
        function(link, order)
        link.send("done")
        code = 0
        atexit._run_exitfuncs()
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(bool(request.code))
    except BaseException as error:
        traceback.print_exc()
        last = traceback.extract_tb(error.__traceback__)[-1]
        link.send(
            "error",
            summary=traceback.format_exception_only(error)[0].strip().partition("\n")[0],
            origin=f"{type(error).__name__} at {last.filename}:{last.lineno}",
            traceback=traceback.format_exc()[-20_000:],
            echo=isinstance(error, torch.distributed.DistError)
            or any(words in str(error) for words in _ECHOES),
        )
    finally:
        # Never returns into the nursery's loop, nor waits for threads stuck in a collective.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


class _ForkServer:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._children: dict[int, int] = {}  # From pidfd to pid.

    def serve(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                for ready in select.select([self._agent.fileno(), *self._children], [], [])[0]:
                    if ready in self._children:
                        self._agent.send(encode(self._reap(ready)))
                        continue
                    text, descriptors, _, _ = socket.recv_fds(self._agent, 4096, 2)
                    if not text:
                        return
                    self._obey(json.loads(text), descriptors)

    def wind_up(self) -> None:
        for pidfd in self._children:
            signal.pidfd_send_signal(pidfd, signal.SIGTERM)
            signal.pidfd_send_signal(pidfd, signal.SIGCONT)
        deadline = time.monotonic() + _ORPHAN_GRACE
        while self._children and (left := deadline - time.monotonic()) > 0:
            for pidfd in select.select(list(self._children), [], [], left)[0]:
                self._reap(pidfd)
        for pidfd in list(self._children):
            self._reap(pidfd)

    def _obey(self, request: Message, descriptors: list[int]) -> None:
        if request["type"] == "signal":
            if request["pid"] in self._children.values():
                # To the main thread, so that a frozen one dumps its stack before it runs on.
                signal_main_thread(request["pid"], request["signal"])
            return
        nursery = os.getpid()
        if not (pid := os.fork()):
            self._become_child(nursery, request["task"], *descriptors)
        os.setpgid(pid, pid)
        for descriptor in descriptors:
            os.close(descriptor)
        self._children[os.pidfd_open(pid)] = pid
        self._agent.send(encode({"type": "forked", "pid": pid}))

    def _become_child(self, nursery: int, task: str, link: int, output: int) -> NoReturn:
        die_with_parent()
        if os.getppid() != nursery:
            os._exit(1)
        self._agent.close()
        for pidfd in self._children:
            os.close(pidfd)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(link, False)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)  # Needs no GIL, so a hung rank can still answer.
        torch.default_generator.seed()
        numpy.random.seed()  # `random` does this by itself after a fork.
        _run_task(task, Channel(socket.socket(fileno=link)))

    def _reap(self, pidfd: int) -> Message:
        pid = self._children.pop(pidfd)
        os.close(pidfd)
        # Before the wait, while the id is still ours. Loader workers hold the rank's sockets open.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return {"type": "exited", "pid": pid, "code": code}


def _main() -> None:
    _preload()
    ignore_preemption_signals()
    nursery = _ForkServer(socket.socket(fileno=int(sys.argv[1])))
    sys.argv[0] = "titan-elastic run JOB.toml"  # TorchTitan's parser names it in its complaints.
    try:
        nursery.serve()
    finally:
        nursery.wind_up()
    os._exit(0)


if __name__ == "__main__":
    _main()

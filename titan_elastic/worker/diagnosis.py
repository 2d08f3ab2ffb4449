"""Runs the doctor's probe on a worker's host, and passes the messages between the two."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

from titan_elastic.devices import masks
from titan_elastic.devices.environment import for_trainers
from titan_elastic.ipc.doctor_messages import Diagnose, LinkTried, ProbeStarted, TryLink
from titan_elastic.ipc.lease import Lease
from titan_elastic.ipc.worker_messages import Unfit

_PROBE = "titan_elastic.doctor.link_probe"
# It is longer than the doctor waits for the other hosts.
_DOCTOR_TIMEOUT = 1200.0


async def serve_doctor(doctor: Lease, task: Diagnose) -> None:
    """Returns once the doctor has gone or the probe has failed. Raises ConfigError."""
    ours, theirs = socket.socketpair()
    with contextlib.closing(Lease(*await asyncio.open_connection(sock=ours))) as probe:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", _PROBE, str(theirs.fileno())],
                env=for_trainers(dict(os.environ), masks.vendor()),
                pass_fds=[theirs.fileno()],
            )

        async def pass_answers_on() -> None:
            with contextlib.suppress(OSError):
                while True:
                    doctor.send(await probe.receive(ProbeStarted | LinkTried))
            doctor.send(Unfit("its probe has failed; see the worker's output"))
            doctor.close()

        answering = asyncio.create_task(pass_answers_on())
        try:
            with contextlib.suppress(OSError):
                probe.send(task)
                while True:
                    probe.send(await doctor.receive(TryLink, _DOCTOR_TIMEOUT))
        finally:
            answering.cancel()
            process.kill()
            await asyncio.to_thread(process.wait)

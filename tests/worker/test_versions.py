"""A worker and a controller of different versions refuse each other, over real TLS connections.

The other side is written out as JSON, the way that its release sends it.
"""

import asyncio
import contextlib
import json
import ssl
from pathlib import Path
from types import SimpleNamespace

from fake_hosts import LAUNCH, FakeHost, job_state
from real_worker import real_worker, run

from titan_elastic.controller.connector import Connector
from titan_elastic.controller.host import HostUnfit
from titan_elastic.controller.launchers.base import Launcher, WorkerAddress
from titan_elastic.ipc.network import LOOPBACK
from titan_elastic.version import __version__
from titan_elastic.worker import daemon

# Another release may send fields that this one does not know.
OTHER = {"version": "9.0.0", "new": 1}


class OneWorker(Launcher):
    """A launcher that lists one port of this machine."""

    def __init__(self, port):
        self.address = WorkerAddress("node", LOOPBACK.address, port)

    def poll(self):
        return [self.address]

    def resize(self, count, held):
        return ""


def line(**message):
    return json.dumps(message).encode() + b"\n"


async def refusal_by_real_controller(certificate, port):
    local, state = FakeHost(), job_state(Path())
    held = SimpleNamespace(epoch=SimpleNamespace(number=1), is_confirmed=lambda: True)
    connector = Connector(OneWorker(port), local, certificate, {}, LAUNCH, state, held)
    message = (await local.inbox.get()).message
    await connector.close()
    assert isinstance(message, HostUnfit) and state.quarantined == {"node"}
    return message.reason


def test_a_worker_refuses_a_controller_of_another_version(certificate, tmp_path, capsys):
    async def claim(port):
        context = certificate.context(ssl.Purpose.SERVER_AUTH)
        reader, writer = await asyncio.open_connection(LOOPBACK.address, port, ssl=context)
        with contextlib.closing(writer):
            writer.write(line(type="claim", launch_id="r", interface="", timeout=60, **OTHER))
            return [json.loads(text) async for text in reader]

    async def claim_twice():
        async with real_worker(certificate, tmp_path) as port:
            return await claim(port), await claim(port)

    first, second = run(claim_twice())
    greeting, answer = first
    assert (greeting["type"], greeting["version"]) == ("greeting", __version__)
    assert answer["type"] == "Unfit"
    for text in answer["reason"], capsys.readouterr().out:
        assert f"runs titan-elastic {__version__}, but the controller runs 9.0.0" in text
    assert second == first  # It stays, for a controller of its own version.


def test_a_controller_refuses_a_worker_of_another_version(certificate):
    async def meet():
        received = asyncio.Future()

        async def greet(reader, writer):
            with contextlib.closing(writer):
                writer.write(line(type="greeting", name="node", instance="i", **OTHER))
                received.set_result([json.loads(text) async for text in reader])

        context = certificate.context(ssl.Purpose.CLIENT_AUTH)
        async with await asyncio.start_server(greet, LOOPBACK.address, 0, ssl=context) as server:
            port = server.sockets[0].getsockname()[1]
            return await refusal_by_real_controller(certificate, port), await received

    reason, received = run(meet())
    assert f"runs titan-elastic 9.0.0, but the controller runs {__version__}" in reason
    # The worker needs the claim, to log why it is not used.
    claims = [(message["type"], message["launch_id"], message["version"]) for message in received]
    assert claims == [("claim", "run", __version__)]


def test_both_sides_give_the_same_reason(certificate, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(daemon, "__version__", "9.0.0")

    async def meet():
        async with real_worker(certificate, tmp_path) as port:
            reason, output = await refusal_by_real_controller(certificate, port), ""
            while "refused" not in (output := output + capsys.readouterr().out):
                await asyncio.sleep(0.01)
            return reason, output

    reason, output = run(meet())
    assert f"runs titan-elastic 9.0.0, but the controller runs {__version__}" in reason
    assert f"refused job run: {reason}" in output

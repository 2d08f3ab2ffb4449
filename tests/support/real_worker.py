"""A worker on the test's own event loop."""

import asyncio
import contextlib
import json
import ssl

from harness import TIMEOUT

from titan_elastic.ipc.network import LOOPBACK
from titan_elastic.worker import daemon


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT))


@contextlib.asynccontextmanager
async def real_worker(certificate, folder):
    """Runs a worker on this event loop, and gives its port."""
    options = daemon.WorkerOptions("lo", 0, "node", announce=folder / "worker.json", once=True)
    worker = daemon._Worker(options, LOOPBACK)
    serving = asyncio.create_task(worker.serve(certificate.context(ssl.Purpose.CLIENT_AUTH)))
    while not options.announce.exists():
        await asyncio.sleep(0.01)
    yield json.loads(options.announce.read_text())["port"]
    serving.cancel()

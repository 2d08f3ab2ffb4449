"""Keeps the run folder's lock, event log and folder for requests in place while a job runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from titan_elastic.controller.event_log import EventLog
from titan_elastic.ipc import requests
from titan_elastic.job import run_lock
from titan_elastic.job.run_folder import Warn


@asynccontextmanager
async def kept_up(
    run_dir: Path, lock: run_lock.Lock, log: EventLog | None, warn: Warn, oust: Callable[[], None]
) -> AsyncIterator[None]:
    """Calls `oust` if the folder turns out to be an older job's. A plain job has no `log`."""

    def is_ours() -> bool:
        if lock.keep():
            return True
        oust()
        if log:
            log.abandon()
        return False

    async def keep_up() -> None:
        while is_ours():
            if log:
                log.mend()
                requests.keep_folder(run_dir, warn)
            await asyncio.sleep(requests.POLL_INTERVAL)

    # An older job takes the lock back before it makes its log again, so `log` is not that one.
    if log and is_ours():
        requests.open_folder(run_dir, warn)
    keeping = asyncio.create_task(keep_up())
    try:
        yield
    finally:
        keeping.cancel()
        if log and lock.keep():
            log.close()

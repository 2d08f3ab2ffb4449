"""Keeps the run folder's lock, event log and folder for requests in place while a job runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.succession import HeldEpoch
from titan_elastic.ipc import requests
from titan_elastic.ipc.operator_messages import OperatorRequest
from titan_elastic.job import run_lock
from titan_elastic.job.run_folder import Warn


def _refuse(request: OperatorRequest) -> str:
    raise ConfigError(
        "this job is plain TorchTitan, since fault_tolerance.enable is off, and takes no commands"
    )


@asynccontextmanager
async def maintaining(
    run_dir: Path,
    holder: run_lock.Lock | HeldEpoch,
    log: EventLog | None,
    warn: Warn,
    on_lock_lost: Callable[[], None],
    is_adopting: bool = False,
) -> AsyncIterator[None]:
    """Makes those files again if they are deleted, for the length of the block.

    It calls `on_lock_lost` if the folder turns out to belong to an older job that still runs. A job
    without fault tolerance has no `log`, and its requests are refused here. On a cluster,
    nothing is touched once the holder's epoch is over.
    """

    def is_kept() -> bool:
        return not holder.is_over() if isinstance(holder, HeldEpoch) else holder.keep()

    def is_ours() -> bool:
        if is_kept():
            return True
        if not isinstance(holder, HeldEpoch):
            on_lock_lost()
        if log:
            log.abandon()
        return False

    async def maintain() -> None:
        while is_ours():
            if log:
                log.mend()
            else:
                with suppress(OSError, ValueError):
                    requests.serve(run_dir, _refuse)
            requests.make_folder(run_dir, warn)
            await asyncio.sleep(requests.POLL_INTERVAL)

    # Checked first, so that an older job's requests are left alone. That job takes its lock back
    # before it makes its log again, so `log` cannot be its file.
    if is_ours() and not is_adopting:
        requests.open_folder(run_dir, warn)
    task = asyncio.create_task(maintain())
    try:
        yield
    finally:
        task.cancel()
        if log and is_kept():
            log.close()

"""The commands that follow a job's event log: `status`, `checkpoint` and `stop`."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live

from titan_elastic.config import ConfigError
from titan_elastic.ipc import requests
from titan_elastic.ipc.operator_messages import Checkpoint, Stop
from titan_elastic.job import checkpoint_index, places, run_lock
from titan_elastic.job.places import Place
from titan_elastic.report.formatting import newest_checkpoint, printable
from titan_elastic.report.history import read_history
from titan_elastic.report.panel import panel
from titan_elastic.report.status import Status, status_of

_WATCH_INTERVAL = 2.0
_POLL_INTERVAL = 0.25
# Seconds between two readings of the event log while `stop` waits.
_READ_INTERVAL = 1.0
# Seconds that a job gets to make its lock and its log again, if they are deleted.
_MEND_TIMEOUT = 3.0
# After a failed save another replica tries, so `checkpoint` gives up only after this many seconds.
_FAILURE_TIMEOUT = 10.0


def show_status(run_dir: Path, as_json: bool, watch: bool) -> None:
    """Prints a job's status once, or with `watch` again and again until its controller is gone.

    Raises `ConfigError` if the event log cannot be read.
    """

    def statuses() -> Iterator[Status]:
        while True:
            history = read_history(run_dir)
            yield status_of(history)
            if not (watch and history.is_live):
                return
            time.sleep(_WATCH_INTERVAL)

    console = Console()
    if as_json:
        for status in statuses():
            print(json.dumps(status), flush=True)
    elif watch and console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            for status in statuses():
                live.update(panel(status), refresh=True)
    else:
        for status in statuses():
            console.print(panel(status, in_full=True))


def save(run_dir: Path) -> Place:
    """Has a job save, and returns the folder of a checkpoint of the present step or a later one.

    Raises ConfigError if the job refuses, cannot save, or ends without it.
    """
    first = read_history(run_dir)
    wanted, failing_since, was_live = max(1, first.current.step), None, first.is_live
    # Standard output has only the folder.
    print(requests.ask(run_dir, Checkpoint()), file=sys.stderr, flush=True)
    while True:
        history = read_history(run_dir)
        launch = history.current
        folder = places.at(launch.started.checkpoint_dir or "")
        if (launch.checkpoint_step or 0) >= wanted:
            entries = checkpoint_index.entries(folder) if isinstance(folder, Path) else []
            on_disk = [e.path for e in entries if e.step >= wanted and e.is_in_use()]
            published = folder / f"{checkpoint_index.PUBLISHED}-{launch.checkpoint_step}"
            return on_disk[-1] if on_disk else published  # This host may not see the folder yet.
        if launch.ended or (was_live and not history.is_live):
            raise ConfigError(f"the job has ended with no checkpoint of step {wanted}")
        failing_since = (failing_since or time.monotonic()) if launch.checkpoint_error else None
        if failing_since and time.monotonic() > failing_since + _FAILURE_TIMEOUT:
            raise ConfigError(
                f"the save fails, and the job keeps trying: {launch.checkpoint_error}"
            )
        time.sleep(_POLL_INTERVAL)


def stop(run_dir: Path, without_checkpoint: bool) -> int:
    """Has a job stop, waits until it has ended, prints how, and returns the exit code."""
    # If the lock is just being made again, only the log can tell that the job is over.
    sees_lock = run_lock.is_held(run_dir)
    print(requests.ask(run_dir, Stop(without_checkpoint)), flush=True)
    last_reason, next_read_at, seen_alive_at = "", 0.0, time.monotonic()
    while True:
        if is_alive := not sees_lock or run_lock.is_held(run_dir):
            seen_alive_at = time.monotonic()
        is_dead = time.monotonic() - seen_alive_at > _MEND_TIMEOUT
        if not is_alive or time.monotonic() >= next_read_at:
            next_read_at = time.monotonic() + _READ_INTERVAL
            try:
                history = read_history(run_dir)
            except ConfigError:
                if is_dead:
                    raise
            else:
                status = status_of(history)
                if is_dead or (history.current.ended and not (sees_lock and is_alive)):
                    break
                if status["reason"] not in (last_reason, "") and not history.current.ended:
                    last_reason = status["reason"]  # Such as a full disk.
                    print(printable(last_reason), flush=True)
        time.sleep(_POLL_INTERVAL)
    print(printable(f"{status['state']} at step {status['step']}. {status['reason']}".strip()))
    if folder := history.current.started.checkpoint_dir:
        print(printable(newest_checkpoint(status["checkpoint_step"], folder)))
    return 0 if status["state"] in ("stopped", "finished") else 1

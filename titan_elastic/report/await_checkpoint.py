"""`titan-elastic checkpoint`: asks a job to save, and follows its log until it has."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index
from titan_elastic.report.history import read_history

_READ_INTERVAL = 0.25
# After a failed save another replica tries, so the command gives up only after this many seconds.
_FAILURE_TIMEOUT = 10.0


def await_checkpoint(run_dir: Path, ask: Callable[[Path], object]) -> Path:
    """Returns the folder of a checkpoint of the present step or a later one.

    Raises ConfigError if the job refuses, cannot save, or ends without it.
    """
    first = read_history(run_dir)
    wanted, failing_since, was_live = max(1, first.current.step), None, first.is_live
    print(ask(run_dir), file=sys.stderr, flush=True)  # Standard output has only the folder.
    while True:
        history = read_history(run_dir)
        launch = history.current
        folder = Path(launch.started.checkpoint_dir or "")
        if (launch.checkpoint_step or 0) >= wanted:
            entries = checkpoint_index.entries(folder)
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
        time.sleep(_READ_INTERVAL)

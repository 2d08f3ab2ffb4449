"""Copies the logs of the ranks named in LOG_RANK to the console, as `run_train.sh` does."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from titan_elastic.config import ConfigError

_INTERVAL = 0.2


def log_path(run_dir: Path, replica: int, rank: int) -> Path:
    return run_dir / "logs" / f"replica{replica}_rank{rank}.log"


def ranks_to_show(default: str) -> list[int]:
    text = os.environ.get("LOG_RANK", default)
    ranks = text.replace(",", " ").split()
    if not all(map(str.isdecimal, ranks)):
        raise ConfigError(f"LOG_RANK is {text!r}, but must be ranks with commas between them")
    return list(map(int, ranks))


@asynccontextmanager
async def following(paths: Sequence[Path]) -> AsyncIterator[None]:
    with ExitStack() as stack:
        logs = [stack.enter_context(path.open("a+", errors="replace")) for path in paths]

        def copy() -> None:
            with suppress(OSError):  # A closed terminal must not end the job.
                for path, log in zip(paths, logs, strict=True):
                    for line in log.readlines():
                        print(f"[{path.stem}] {line.rstrip()}", flush=True)

        async def keep_copying() -> None:
            while logs:
                copy()
                await asyncio.sleep(_INTERVAL)

        copying = asyncio.create_task(keep_copying())
        try:
            yield
        finally:
            copying.cancel()
            copy()

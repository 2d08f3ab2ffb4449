"""Copies the logs of the ranks named in LOG_RANK to the console, as `run_train.sh` does."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from titan_elastic.config import ConfigError
from titan_elastic.job.run_folder import open_to_read

_INTERVAL = 0.2


def log_path(run_dir: Path, replica: int, rank: int) -> Path:
    """Returns the path of a rank's log, which all its incarnations append to."""
    return run_dir / "logs" / f"replica{replica}_rank{rank}.log"


def spare_log_path(run_dir: Path, host: str, rank: int) -> Path:
    """Returns the path of a rank's log for as long as it is a spare's."""
    return run_dir / "logs" / f"spare_{quote(host, safe='')}_rank{rank}.log"


def ranks_to_show(default: str) -> list[int]:
    """Returns the ranks in LOG_RANK, or those in `default` if it is not set."""
    text = os.environ.get("LOG_RANK", default)
    ranks = text.replace(",", " ").split()
    if not all(map(str.isdecimal, ranks)):
        raise ConfigError(f"LOG_RANK is {text!r}, but must be ranks with commas between them")
    return list(map(int, ranks))


class _Tail:
    """Follows whichever file has the name, from its present end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: os.stat_result | None = None
        with suppress(OSError):
            self._seen = path.stat()
        self._done = self._seen.st_size if self._seen else 0

    def copy(self) -> None:
        with suppress(OSError), open_to_read(self._path) as log:
            now = os.fstat(log.fileno())
            if not (self._seen and os.path.samestat(self._seen, now)) or now.st_size < self._done:
                self._done = 0
            log.seek(self._done)
            text = log.read()
            self._seen, self._done = now, log.tell()
            lines = text.decode(errors="replace").splitlines()
            print("".join(f"[{self._path.stem}] {line.rstrip()}\n" for line in lines), end="")


@asynccontextmanager
async def following(paths: Iterable[Path]) -> AsyncIterator[Callable[[Iterable[Path]], None]]:
    """Prints what is added to these files, for the length of the block.

    It yields a function that takes more files to follow.
    """
    tails = {path: _Tail(path) for path in paths}

    def follow(more: Iterable[Path]) -> None:
        tails.update({path: _Tail(path) for path in more if path not in tails})

    def copy() -> None:
        for tail in tails.values():
            tail.copy()

    async def keep_copying() -> None:
        while tails:
            copy()
            await asyncio.sleep(_INTERVAL)

    copying = asyncio.create_task(keep_copying())
    try:
        yield follow
    finally:
        copying.cancel()
        copy()

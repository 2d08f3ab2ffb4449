"""Finds the real cause of a failed save or load, behind torch's wrappers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

# What torch's serializer and safetensors say when a write fails.
_FAILED_WRITE = re.compile(r"unexpected pos|PytorchStreamWriter failed|\(os error \d+\)")
_PROBE_BYTES = 1 << 20


@dataclass(frozen=True)
class Failure:
    text: str
    is_the_disks: bool


def root_cause(error: BaseException, earlier: BaseException | None = None) -> BaseException:
    """Returns the exception to name. `earlier` was being handled already, and is no cause."""
    while isinstance(error, CheckpointException) and error.failures:
        causes = [root_cause(cause, earlier) for cause, _ in error.failures.values()]
        error = min(causes, key=lambda cause: not isinstance(cause, OSError))
    link: BaseException | None = error
    while link and link is not earlier:
        if isinstance(link, OSError | ImportError):
            return link
        link = link.__cause__ or link.__context__
    return error


def in_words(cause: BaseException) -> str:
    text = " ".join(str(cause).split())
    return text if text and isinstance(cause, OSError) else f"{type(cause).__name__}: {text}"


def save_failure(error: BaseException, earlier: BaseException | None, workspace: Path) -> Failure:
    """Says why a save failed. Call it while the half-written files are still there."""
    cause = root_cause(error, earlier)
    if not isinstance(cause, OSError) and _FAILED_WRITE.search(str(cause)):
        cause = _write_more(workspace) or OSError(
            f"a write in {workspace.parent} failed, as on a full disk ({in_words(cause)})"
        )
    return Failure(in_words(cause), isinstance(cause, OSError))


def _write_more(workspace: Path) -> OSError | None:
    """Has the disk repeat its complaint, which torch drops as it pickles the exception."""
    try:
        files = [path for path in workspace.rglob("*") if path.is_file()]
        largest = max(files, key=lambda file: file.stat().st_size, default=workspace / "probe")
        with largest.open("ab") as stream:
            stream.write(os.urandom(_PROBE_BYTES))  # Zeros may take no space.
            stream.flush()
            os.fsync(stream.fileno())
    except FileNotFoundError:
        return None
    except OSError as error:
        return OSError(error.errno, error.strerror, str(workspace.parent))
    return None

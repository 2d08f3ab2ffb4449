"""Finds the real cause of a failed save or load, behind torch's wrappers."""

import errno
import os
import re
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from titan_elastic.job.places import Place
from titan_elastic.replica.storage import SaveFailure

# What torch's serializer and safetensors say when a write fails.
_FAILED_WRITE = re.compile(r"unexpected pos|PytorchStreamWriter failed|\(os error \d+\)")
_TRIAL_WRITE_BYTES = 1 << 20
# What comes of the kind of file system, and not of how full it is.
_LASTING_ERRORS = errno.EROFS, errno.EFBIG, errno.ENOTSUP, errno.ENOSYS


def root_cause(error: BaseException, unrelated: BaseException | None = None) -> BaseException:
    """Returns the exception behind `error` that tells the user most.

    That is an `OSError` or an `ImportError` from any rank, if one led to it. `unrelated` is an
    exception that was already being handled. Python chains it to `error`, but it is not a cause.
    """
    while isinstance(error, CheckpointException) and error.failures:
        causes = [root_cause(cause, unrelated) for cause, _ in error.failures.values()]
        error = next((cause for cause in causes if isinstance(cause, OSError)), causes[0])
    link: BaseException | None = error
    while link and link is not unrelated:
        if isinstance(link, OSError | ImportError):
            return link
        link = link.__cause__ or link.__context__
    return error


def describe_error(error: BaseException) -> str:
    """Returns an exception as one line. An OSError's text is clear without its type."""
    text = " ".join(str(error).split())
    return text if text and isinstance(error, OSError) else f"{type(error).__name__}: {text}"


def explain_failed_save(
    error: BaseException, unrelated: BaseException | None, workspace: Place, is_unasked: bool
) -> SaveFailure:
    """Returns why a save failed. Call it while the half-written files are still in `workspace`.

    A job whose checkpoints are all unasked for has no operator who would move them elsewhere.
    """
    cause = root_cause(error, unrelated)
    if not isinstance(workspace, Path):
        return SaveFailure(describe_error(cause), is_disk_error=_may_be_the_stores(cause))
    if isinstance(cause, OSError) and is_unasked and not _can_be_mended(cause, workspace):
        return SaveFailure(describe_error(cause), is_disk_error=False)
    if not isinstance(cause, OSError) and _FAILED_WRITE.search(str(cause)):
        cause = _reproduce_write_error(workspace) or OSError(
            f"a write in {workspace.parent} failed, as on a full disk ({describe_error(cause)})"
        )
    return SaveFailure(describe_error(cause), is_disk_error=isinstance(cause, OSError))


def _may_be_the_stores(cause: BaseException) -> bool:
    """Returns whether an object store may have failed. Each library has exceptions of its own."""
    is_librarys = type(cause).__module__.partition(".")[0] not in ("builtins", "_pickle", "torch")
    return is_librarys or isinstance(cause, OSError) or bool(_FAILED_WRITE.search(str(cause)))


def _can_be_mended(error: OSError, workspace: Path) -> bool:
    """Returns whether the error is a passing one of the disk, and not one of the user's code."""
    if error.errno is None or error.errno in _LASTING_ERRORS:
        return False
    if not isinstance(error.filename, str | Path):
        return True
    path, folder = Path(error.filename).absolute(), workspace.parent.absolute()
    return path.is_relative_to(folder) or folder.is_relative_to(path)


def _reproduce_write_error(workspace: Path) -> OSError | None:
    """Appends to the largest half-written file, and returns the error that this gives, if any.

    torch loses the original OSError when it pickles its exception for the other ranks.
    """
    try:
        files = [path for path in workspace.rglob("*") if path.is_file()]
        largest = max(files, key=lambda file: file.stat().st_size, default=workspace / "probe")
        with largest.open("ab") as stream:
            stream.write(os.urandom(_TRIAL_WRITE_BYTES))  # Zeros may take no space.
            stream.flush()
            os.fsync(stream.fileno())
    except FileNotFoundError:
        return None
    except OSError as error:
        return OSError(error.errno, error.strerror, str(workspace.parent))
    return None

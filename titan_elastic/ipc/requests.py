"""Carries an operator's requests to a running job, as files in a folder that only its owner opens.

They are files because on a cluster the operator's shell is seldom on the controller's host. The
operator writes KEY.request, and the controller replaces it with KEY.answer.
"""

import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote_plus, unquote_plus

from titan_elastic.config import ConfigError
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.ipc.operator_messages import OperatorRequest, Reply
from titan_elastic.job import run_folder, run_lock
from titan_elastic.job.run_folder import Warn

POLL_INTERVAL = 0.25
# It leaves time for the hosts of a cluster to replace a lost controller.
_ANSWER_TIMEOUT = 30.0
# The timeout if no controller seems to run.
_UNLOCKED_TIMEOUT = 3.0
_MAX_MESSAGE_BYTES = 1 << 20
_MAX_NAME_BYTES = 255


def make_folder(run_dir: Path, warn: Warn) -> None:
    """Makes the folder for requests, if it is missing and can be made."""
    with suppress(OSError):
        run_folder.make_folder(_folder(run_dir), warn, mode=0o700)


def open_folder(run_dir: Path, warn: Warn) -> None:
    """Makes the folder this user's alone, and drops what was asked of an earlier launch."""
    for suffix in "request", "answer", "draft":
        with suppress(OSError):
            for stale in _folder(run_dir).glob(f"*.{suffix}"):
                with suppress(OSError):
                    stale.unlink()
    with suppress(OSError):
        _remove_unless_private(_folder(run_dir), warn)
    make_folder(run_dir, warn)


def serve(run_dir: Path, handle: Callable[[OperatorRequest], str]) -> None:
    """Answers the waiting requests. `handle` refuses one by raising ConfigError."""
    for path in sorted(_folder(run_dir).glob("*.request")):
        try:
            request = decode(_read_and_delete(path), OperatorRequest)
            answer = Reply(accepted=True, text=handle(request))
        except OSError:  # It was withdrawn, or is no file.
            continue
        except ConfigError as error:
            answer = Reply(accepted=False, text=str(error))
        except ValueError as error:
            answer = Reply(accepted=False, text=f"the job cannot read this request: {error}")
        with suppress(OSError):
            _write(path.parent, path.name.partition(".")[0], answer)


def ask(run_dir: Path, request: OperatorRequest) -> str:
    """Sends a request to the job in `run_dir`, and returns the text of its answer.

    Raises ConfigError if the job refuses, or if none answers.
    """
    folder, key = _folder(run_dir), uuid.uuid4().hex
    # It only shortens the wait if none seems to run: the job may be about to renew its sign.
    is_held = run_lock.is_held(run_dir)
    deadline = time.monotonic() + (_ANSWER_TIMEOUT if is_held else _UNLOCKED_TIMEOUT)
    while is_held and not folder.is_dir() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL)  # The job is about to make it again.
    try:
        _write(folder, key, request)
    except OSError as error:
        if is_held and os.access(folder, os.W_OK):
            raise ConfigError(
                f"cannot write to {folder}: {error.strerror}. SIGTERM also stops a job"
            ) from None
        raise ConfigError(
            f"{run_dir} is not the dump folder of a job of yours: {error.strerror}"
        ) from None
    try:
        while not (reply := next(folder.glob(f"{key}*.answer"), None)):
            if time.monotonic() > deadline:
                raise ConfigError(f"no job is running in {run_dir}, or its controller is stuck")
            time.sleep(POLL_INTERVAL)
        answer: Reply = decode(_read_and_delete(reply), Reply)
    finally:
        for path in folder.glob(f"{key}.*"):
            path.unlink(missing_ok=True)
    if not answer.accepted:
        raise ConfigError(answer.text)
    return answer.text


def _folder(run_dir: Path) -> Path:
    return run_dir / ".requests"


def _remove_unless_private(folder: Path, warn: Warn) -> None:
    """A folder that was there before may be another user's, or a copy that has lost its mode."""
    found = folder.stat()
    if folder.is_dir() and (found.st_uid != os.geteuid() or found.st_mode & 0o077):
        try:
            folder.rmdir()
        except OSError:
            run_folder.set_aside(folder, warn)


def _write(folder: Path, key: str, message: OperatorRequest | Reply) -> None:
    """Writes KEY.SUFFIX. On a full disk it makes the empty file KEY.MESSAGE.SUFFIX instead."""
    suffix = "answer" if isinstance(message, Reply) else "request"
    draft = folder / f"{uuid.uuid4().hex}.draft"
    try:
        draft.write_bytes(encode(message))
        draft.rename(folder / f"{key}.{suffix}")
    except OSError:
        with suppress(OSError):
            draft.unlink()
        while len(name := f"{key}.{_quoted(message)}.{suffix}") > _MAX_NAME_BYTES:
            if not (isinstance(message, Reply) and message.text):
                raise
            message = Reply(message.accepted, message.text[:-10])
        (folder / name).touch()


def _quoted(message: OperatorRequest | Reply) -> str:
    return quote_plus(encode(message).strip())


def _read_and_delete(path: Path) -> bytes | str:
    """Returns the message that `_write` put in a file or in its name."""
    try:
        with run_folder.open_to_read(path) as file:
            return file.read(_MAX_MESSAGE_BYTES) or unquote_plus(path.stem.partition(".")[2])
    finally:
        path.unlink()

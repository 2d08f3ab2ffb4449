"""Requests to a running job, as files in a folder that only its owner can open.

Files, because on a cluster the operator's shell is seldom on the controller's host.
"""

import json
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote_plus, unquote_plus

from titan_elastic.config import ConfigError
from titan_elastic.ipc.channel import Message
from titan_elastic.job import run_folder, run_lock
from titan_elastic.job.run_folder import Warn

POLL_INTERVAL = 0.25
_ANSWER_TIMEOUT = 15.0
_UNLOCKED_TIMEOUT = 3.0
_MESSAGE_BYTES = 1 << 20
_NAME_BYTES = 255


def _folder(run_dir: Path) -> Path:
    return run_dir / ".requests"


def _put(folder: Path, key: str, kind: str, message: Message) -> None:
    """Writes KEY.KIND, or on a full disk the empty file KEY.MESSAGE.KIND."""
    draft = folder / f"{uuid.uuid4().hex}.draft"
    try:
        draft.write_text(json.dumps(message))
        draft.rename(folder / f"{key}.{kind}")
    except OSError:
        with suppress(OSError):
            draft.unlink()
        while len(name := f"{key}.{quote_plus(json.dumps(message))}.{kind}") > _NAME_BYTES:
            if not message.get("text"):
                raise
            message = message | {"text": message["text"][:-10]}
        (folder / name).touch()


def _take(path: Path) -> Message:
    try:
        with run_folder.open_to_read(path) as file:
            text = file.read(_MESSAGE_BYTES) or unquote_plus(path.stem.partition(".")[2])
    finally:
        path.unlink()
    return dict(json.loads(text))


def keep_folder(run_dir: Path, warn: Warn) -> None:
    with suppress(OSError):
        run_folder.make_folder(_folder(run_dir), warn, mode=0o700)


def open_folder(run_dir: Path, warn: Warn) -> None:
    """Makes the folder, and drops what was asked of an earlier launch."""
    keep_folder(run_dir, warn)
    for kind in "request", "answer", "draft":
        with suppress(OSError):
            for stale in _folder(run_dir).glob(f"*.{kind}"):
                with suppress(OSError):
                    stale.unlink()


def serve(run_dir: Path, obey: Callable[[Message], str]) -> None:
    """Answers the waiting requests. `obey` refuses one by raising ConfigError."""
    for path in sorted(_folder(run_dir).glob("*.request")):
        try:
            answer = {"accepted": True, "text": obey(_take(path))}
        except OSError:  # It was withdrawn, or is no file.
            continue
        except ConfigError as error:
            answer = {"accepted": False, "text": str(error)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            answer = {"accepted": False, "text": f"the job cannot read this request: {error!r}"}
        with suppress(OSError):
            _put(path.parent, path.name.partition(".")[0], "answer", answer)


def ask(run_dir: Path, request: Message) -> str:
    folder, key = _folder(run_dir), uuid.uuid4().hex
    # Not refused outright: some shared file systems do not show one host's lock to another.
    is_held = run_lock.is_held(run_dir)
    deadline = time.monotonic() + (_ANSWER_TIMEOUT if is_held else _UNLOCKED_TIMEOUT)
    while is_held and not folder.is_dir() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL)  # The job is about to make it again.
    try:
        _put(folder, key, "request", request)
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
        result = _take(reply)
    finally:
        for path in folder.glob(f"{key}.*"):
            path.unlink(missing_ok=True)
    if not result["accepted"]:
        raise ConfigError(result["text"])
    return str(result["text"])

"""Requests to a running job, as files in a folder that only its owner can open.

Files, because on a cluster the operator's shell is seldom on the controller's host.
"""

import json
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from titan_elastic import run_lock
from titan_elastic.config import ConfigError
from titan_elastic.link import Message

POLL_INTERVAL = 0.25
_ANSWER_TIMEOUT = 15.0
_UNLOCKED_TIMEOUT = 3.0


def _folder(run_dir: Path) -> Path:
    return run_dir / ".requests"


def _put(path: Path, message: Message) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(message))
    draft.rename(path)


def open_folder(run_dir: Path) -> None:
    _folder(run_dir).mkdir(mode=0o700, exist_ok=True)
    for stale in _folder(run_dir).iterdir():
        stale.unlink(missing_ok=True)


def serve(run_dir: Path, obey: Callable[[Message], str]) -> None:
    """`obey` refuses a request by raising ConfigError."""
    for path in sorted(_folder(run_dir).glob("*.request")):
        request = json.loads(path.read_text())
        path.unlink()
        try:
            answer = {"accepted": True, "text": obey(request)}
        except ConfigError as error:
            answer = {"accepted": False, "text": str(error)}
        _put(path.with_suffix(".answer"), answer)


def ask(run_dir: Path, request: Message) -> str:
    path = _folder(run_dir) / f"{uuid.uuid4().hex}.request"
    reply = path.with_suffix(".answer")
    try:
        _put(path, request)
    except OSError as error:
        raise ConfigError(
            f"{run_dir} is not the dump folder of a job of yours: {error.strerror}"
        ) from None
    try:
        # Not refused outright: some shared file systems do not show one host's lock to another.
        patience = _ANSWER_TIMEOUT if run_lock.is_held(run_dir) else _UNLOCKED_TIMEOUT
        deadline = time.monotonic() + patience
        while not reply.exists():
            if time.monotonic() > deadline:
                raise ConfigError(f"no job is running in {run_dir}, or its controller is stuck")
            time.sleep(POLL_INTERVAL)
        result = json.loads(reply.read_text())
    finally:
        path.unlink(missing_ok=True)
        reply.unlink(missing_ok=True)
    if not result["accepted"]:
        raise ConfigError(result["text"])
    return str(result["text"])

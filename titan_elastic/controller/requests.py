"""Requests to a running job, as files in a folder that only its owner can open.

Files, because on a cluster the operator's shell is seldom on the controller's host.
"""

import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.link import Message

POLL_INTERVAL = 0.25
_ANSWER_TIMEOUT = 15.0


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


def pending(run_dir: Path) -> Iterator[tuple[Path, Message]]:
    for path in sorted(_folder(run_dir).glob("*.request")):
        yield path, json.loads(path.read_text())


def answer(request: Path, accepted: bool, text: str) -> None:
    request.unlink(missing_ok=True)
    _put(request.with_suffix(".answer"), {"accepted": accepted, "text": text})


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
        deadline = time.monotonic() + _ANSWER_TIMEOUT
        while not reply.exists():
            if time.monotonic() > deadline:
                raise ConfigError(f"no job is running in {run_dir}")
            time.sleep(POLL_INTERVAL)
        result = json.loads(reply.read_text())
    finally:
        path.unlink(missing_ok=True)
        reply.unlink(missing_ok=True)
    if not result["accepted"]:
        raise ConfigError(result["text"])
    return str(result["text"])

"""Shares what torch.compile has made with the replacements on other hosts, through a file."""

import contextlib
import uuid
from pathlib import Path

import torch

from titan_elastic.ipc.signing import sign, verify
from titan_elastic.job import run_folder

_PURPOSE = "compiled code"


def load(path: Path, secret: str) -> bool:
    """Fills this host's cache. Returns False if the file is not there, or not of this launch."""
    try:
        with run_folder.open_to_read(path) as file:
            artifacts = verify(secret, _PURPOSE, file.read())
    except OSError:
        return False
    return bool(artifacts and torch.compiler.load_cache_artifacts(artifacts))


def save(path: Path, secret: str) -> None:
    """Writes what this process has compiled, if anything. Without it, others only take longer."""
    if not (saved := torch.compiler.save_cache_artifacts()):
        return
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        try:
            draft.write_bytes(sign(secret, _PURPOSE, saved[0]))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

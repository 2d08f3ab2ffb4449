"""Takes the digests of a checkpoint's files and checks them, each rank its own share."""

import io
import re
import zipfile
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from torch.distributed.checkpoint import FileSystemReader

from titan_elastic.job.checkpoint_index import (
    MANIFEST,
    METADATA,
    Damaged,
    check_size,
    read_manifest,
)

_CHUNK_BYTES = 8 << 20


def take_digests(checkpoint: Path, rank: int, ranks: int) -> dict[str, tuple[int, str]]:
    """Returns the size and the digest of each file in this rank's share."""
    return {
        file.name: (file.stat().st_size, _digest(file))
        for file in checkpoint.iterdir()
        if _owner(file.name, ranks) == rank and file.is_file()
    }


def verify(checkpoint: Path, rank: int, ranks: int) -> None:
    """Raises `Damaged` if a file in this rank's share is not as it was written."""
    note = read_manifest(checkpoint)
    if note and note.digests:
        for name, digest in note.digests.items():
            if _owner(name, ranks) == rank:
                _check_file(checkpoint / name, note.sizes[name], digest)
    elif (checkpoint / METADATA).exists() or not any(checkpoint.glob("*.safetensors")):
        items = defaultdict(list)
        for item in _read_metadata(checkpoint).storage_data.values():
            items[item.relative_path].append(item)
        for name in sorted(items):
            if _owner(name, ranks) == rank:
                _check_items(checkpoint / name, items[name])
    elif rank == 0:
        for file in checkpoint.glob("*.safetensors"):
            _check_safetensors(file)


def saved_keys(checkpoint: Path) -> frozenset[str]:
    """Returns the names of all that a distributed checkpoint holds, or raises `Damaged`."""
    if not (checkpoint / METADATA).is_file():
        raise Damaged(f"{METADATA} is missing")
    found = (checkpoint / METADATA).stat()
    return _saved_keys(checkpoint, (found.st_ino, found.st_size, found.st_mtime_ns))


@lru_cache(maxsize=2)  # A replica that waits asks in every round.
def _saved_keys(checkpoint: Path, version: object) -> frozenset[str]:
    note = read_manifest(checkpoint)
    if note and METADATA in note.digests:
        _check_file(checkpoint / METADATA, note.sizes[METADATA], note.digests[METADATA])
    return frozenset(_read_metadata(checkpoint).state_dict_metadata)


def _owner(name: str, ranks: int) -> int:
    """Returns the rank that wrote a file, whose host still has it in memory after a save."""
    match = re.match(r"__([0-9]+)_", name)
    return int(match[1]) % ranks if match else 0


def _digest(file: Path) -> str:
    hashed = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            hashed.update(chunk)
    return hashed.hexdigest()


def _check_file(file: Path, size: int, digest: str) -> None:
    check_size(file, size)
    if _digest(file) != digest:
        raise Damaged(f"{file.name} does not match its digest in {MANIFEST}")


def _read_metadata(checkpoint: Path) -> Any:
    if not (checkpoint / METADATA).is_file():
        raise Damaged(f"{METADATA} is missing")
    try:
        return FileSystemReader(checkpoint).read_metadata()
    except OSError:  # That may be this host's fault, and not the checkpoint's.
        raise
    except Exception as error:
        raise Damaged(f"{METADATA} cannot be read") from error


def _check_items(file: Path, items: list[Any]) -> None:
    """Checks a file that has no digest. Its items are zip archives, which carry CRCs."""
    check_size(file, max(item.offset + item.length for item in items))
    with file.open("rb") as stream:
        for item in sorted(items, key=lambda item: item.offset):
            stream.seek(item.offset)
            is_encoded = getattr(item, "transform_descriptors", None)
            if not (is_encoded or _is_sound_archive(stream.read(item.length))):
                raise Damaged(f"{file.name} is corrupt after byte {item.offset}")


def _is_sound_archive(data: bytes) -> bool:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        # torch can be told to write no CRCs.
        has_crcs = any(member.CRC for member in archive.infolist())
        return bool(archive.infolist()) and not (has_crcs and archive.testzip())
    except MemoryError:
        raise
    except Exception:
        return False


def _check_safetensors(file: Path) -> None:
    """Checks the header, and the size against it. The format has no checksums."""
    from safetensors import SafetensorError, safe_open  # Only exports need it.

    try:
        safe_open(file, "pt")
    except SafetensorError as error:
        raise Damaged(f"{file.name} cannot be read") from error

"""Computes the digests of a checkpoint's files, and verifies the files before a load.

The ranks of a replica divide the files among themselves. Each takes those that it wrote.
"""

import io
import pickle
import re
import zipfile
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from titan_elastic.job.checkpoint_index import (
    MANIFEST,
    METADATA,
    Damaged,
    check_size,
    read_manifest,
)
from titan_elastic.job.places import Place

_CHUNK_BYTES = 8 << 20


class FileDigest(NamedTuple):
    """What a manifest records of one file."""

    # The file's name within its checkpoint.
    name: str
    # Its length in bytes.
    size: int
    # Its XXH3 128-bit digest, in hex.
    digest: str


def digest_files(checkpoint: Place, rank: int, ranks: int) -> list[FileDigest]:
    """Returns the sizes and digests of this rank's files."""
    return [
        FileDigest(file.name, file.stat().st_size, _digest(file))
        for file in checkpoint.iterdir()
        if _responsible_rank(file.name, ranks) == rank and file.is_file()
    ]


def verify(checkpoint: Place, rank: int, ranks: int) -> None:
    """Raises `Damaged` if one of this rank's files is not as it was written.

    A checkpoint with no digests in its manifest is checked as far as its own format allows.
    """
    manifest = read_manifest(checkpoint)
    if manifest and manifest.digests:
        for name, digest in manifest.digests.items():
            if _responsible_rank(name, ranks) == rank:
                _check_digest(checkpoint / name, manifest.sizes[name], digest)
    elif (checkpoint / METADATA).exists() or not any(checkpoint.glob("*.safetensors")):
        items_by_file = defaultdict(list)
        for item in read_metadata(checkpoint).storage_data.values():
            items_by_file[item.relative_path].append(item)
        for name in sorted(items_by_file):
            if _responsible_rank(name, ranks) == rank:
                _check_crcs(checkpoint / name, items_by_file[name])
    elif rank == 0:  # A Hugging Face export.
        for file in checkpoint.glob("*.safetensors"):
            _check_safetensors(file)


def saved_keys(checkpoint: Place) -> frozenset[str]:
    """Returns the names of all that a distributed checkpoint holds, or raises `Damaged`."""
    if not (checkpoint / METADATA).is_file():
        raise Damaged(f"{METADATA} is missing")
    stat = (checkpoint / METADATA).stat()
    return _cached_keys(checkpoint, (stat.st_ino, stat.st_size, stat.st_mtime_ns))


@lru_cache(maxsize=2)  # A replica that waits asks in every round.
def _cached_keys(checkpoint: Place, file_version: object) -> frozenset[str]:
    """Reads the keys. `file_version` only makes the cache miss once the file has changed."""
    manifest = read_manifest(checkpoint)
    if manifest and METADATA in manifest.digests:
        _check_digest(checkpoint / METADATA, manifest.sizes[METADATA], manifest.digests[METADATA])
    return frozenset(read_metadata(checkpoint).state_dict_metadata)


def _responsible_rank(name: str, ranks: int) -> int:
    """Returns the rank that wrote a file, because its host still has it cached after a save.

    torch names a rank's files like `__3_0.distcp`. Rank 0 takes all other files.
    """
    match = re.match(r"__([0-9]+)_", name)
    return int(match[1]) % ranks if match else 0


def _digest(file: Place) -> str:
    hashed = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            hashed.update(chunk)
    return hashed.hexdigest()


def _check_digest(file: Place, size: int, digest: str) -> None:
    check_size(file, size)
    if _digest(file) != digest:
        raise Damaged(f"{file.name} does not match its digest in {MANIFEST}")


def read_metadata(checkpoint: Place) -> Any:
    if not (checkpoint / METADATA).is_file():
        raise Damaged(f"{METADATA} is missing")
    try:
        with (checkpoint / METADATA).open("rb") as file:
            return pickle.load(file)
    except OSError:  # That may be this host's fault, and not the checkpoint's.
        raise
    except Exception as error:
        raise Damaged(f"{METADATA} cannot be read") from error


def _check_crcs(file: Place, items: list[Any]) -> None:
    """Checks a file that has no digest. Its items are zip archives, which carry CRCs."""
    check_size(file, max(item.offset + item.length for item in items))
    with file.open("rb") as stream:
        for item in sorted(items, key=lambda item: item.offset):
            stream.seek(item.offset)
            # An item that was compressed or encrypted is not an archive as it lies on disk.
            is_encoded = getattr(item, "transform_descriptors", None)
            if not (is_encoded or _is_intact_archive(stream.read(item.length))):
                raise Damaged(f"{file.name} is corrupt after byte {item.offset}")


def _is_intact_archive(data: bytes) -> bool:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        # torch can be told to write no CRCs.
        has_crcs = any(member.CRC for member in archive.infolist())
        return bool(archive.infolist()) and not (has_crcs and archive.testzip())
    except MemoryError:
        raise
    except Exception:
        return False


def _check_safetensors(file: Place) -> None:
    """Checks the header, and the size against it. The format has no checksums."""
    from safetensors import SafetensorError, safe_open  # Only exports need it.

    try:
        safe_open(str(file), "pt")
    except SafetensorError as error:
        raise Damaged(f"{file.name} cannot be read") from error

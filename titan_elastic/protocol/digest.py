"""Short digests that come out the same in every process, unlike Python's `hash`."""

import hashlib


def digest(*parts: object) -> str:
    """Returns a 64-bit digest of the parts' `repr`, in hexadecimal."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def digest_number(*parts: object) -> int:
    """Returns 48 bits of the digest, few enough for a float64 to carry exactly."""
    return int(digest(*parts)[:12], 16)

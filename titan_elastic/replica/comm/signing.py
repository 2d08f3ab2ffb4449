"""Proves that a message comes from a process that has the run's secret."""

import hmac

SEAL_BYTES = 32


def sign(secret: str, context: object, payload: bytes) -> bytes:
    """`context` ties the seal to one use, so that it cannot be played again in another."""
    return hmac.digest(secret.encode(), repr(context).encode() + payload, "sha256") + payload


def verify(secret: str, context: object, sealed: bytes) -> bytes | None:
    payload = sealed[SEAL_BYTES:]
    return payload if hmac.compare_digest(sign(secret, context, payload), sealed) else None

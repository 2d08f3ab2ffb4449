"""Signs messages, to prove that they come from a process that has the launch's secret."""

import hmac

SIGNATURE_BYTES = 32


def sign(secret: str, purpose: object, payload: bytes) -> bytes:
    """Returns the payload with its signature in front.

    The signature covers `purpose`, so a recorded message cannot be played again for another one.
    """
    return hmac.digest(secret.encode(), repr(purpose).encode() + payload, "sha256") + payload


def verify(secret: str, purpose: object, signed: bytes) -> bytes | None:
    """Returns the payload, or None unless it was signed with this secret and for this purpose."""
    payload = signed[SIGNATURE_BYTES:]
    return payload if hmac.compare_digest(sign(secret, purpose, payload), signed) else None

"""The base class of every message, and its conversion to and from one line of JSON.

msgspec checks the types, but the standard library writes the text. msgspec's own JSON turns NaN
and infinity into null, and refuses lone surrogates. A loss can be NaN, and a path, an argument or
a traceback holds a surrogate for each byte that is not UTF-8.
"""

import json
from decimal import Decimal
from typing import Any

import msgspec


class Message(msgspec.Struct, frozen=True, tag=True):
    """An immutable message. Its JSON names its class, or its own `tag`, in the field "type"."""


def encode(message: msgspec.Struct) -> bytes:
    """Returns the message as one line of ASCII, with its newline."""
    # msgspec would write a Decimal, which a metric may be, as a string.
    fields = msgspec.to_builtins(message, enc_hook=_to_scalar, builtin_types=(Decimal,))
    return json.dumps(fields, default=float).encode() + b"\n"


def decode(line: bytes | str, expected: Any) -> Any:
    """Returns the message in a line, as the class or one of the union of classes `expected`.

    Fields that the class does not have are ignored. Raises ValueError for anything else.
    """
    try:
        return msgspec.convert(json.loads(line), expected, str_keys=True)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _to_scalar(value: Any) -> Any:
    """Converts a NumPy or torch scalar, as metrics often are, without importing either."""
    scalar = value.item() if hasattr(value, "item") else value
    return scalar if isinstance(scalar, int | str) else float(scalar)

"""Forgives the letter case of a name in a config, and suggests a fix for a misspelt one."""

import difflib
from collections.abc import Iterable
from typing import Any


def known_spelling(value: Any, known: Iterable[Any]) -> Any:
    """Returns the known value that `value` is in another letter case, or else `value` itself."""
    known = list(known)
    if isinstance(value, str) and value not in known:
        return next((each for each in known if str(each).lower() == value.strip().lower()), value)
    return value


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the known word closest to `word`, or else lists them all."""
    known = sorted(known)
    by_lower_case = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]}?"
    return f"Choose from: {', '.join(known)}"

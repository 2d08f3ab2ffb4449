"""Numbers and names as every view spells them."""

import re
import time
from typing import Any

# An exception's message must not be able to move the cursor or recolour the terminal. Lone
# surrogates, as from a file name that is not UTF-8, could not be written at all.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("?", text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def progress(status: dict[str, Any]) -> str:
    return f"{status['step']:,}" + (f" of {status['steps']:,}" if status["steps"] else "")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 0}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def moment(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))


def culprit(fault: dict[str, Any]) -> str:
    """Where a fault of `status.describe` began."""
    place = [f"replica {number}" for number in fault["replicas"][:1]]
    place += [f"rank {fault['rank']}"] * (fault["rank"] is not None)
    return " on ".join(filter(None, [", ".join(place), fault["host"]]))


def on_disk(step: int | None, folder: str) -> str:
    if step is None:
        return f"there is no checkpoint in {folder}"
    return f"the newest checkpoint is of step {step}, in {folder}"

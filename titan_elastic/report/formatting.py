"""Formats numbers and names, so that every view of a job spells them alike."""

import re
import time
from typing import Any

# An exception's message must not be able to move the cursor or recolour the terminal. Lone
# surrogates, as from a file name that is not UTF-8, could not be written at all.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

# The plain words for those causes of lost time, and kinds of fault, whose names in `status --json`
# say too little.
_LABELS = {
    "absent": "replica paused or cut off",
    "bad numbers": "NaN or infinite numbers",
    "checkpoints": "saving checkpoints",
    "communicator": "broken connection",
    "corruption": "corrupted weights",
    "exit": "process exited early",
    "hang": "process hung",
    "signal": "process killed or crashed",
    "user code": "error in the job's code",
    "waiting": "waiting for replicas or storage",
    "wrong result": "device computed wrongly",
}


def label(cause: str) -> str:
    return _LABELS.get(cause, cause)


def printable(text: str) -> str:
    """Returns the text with "?" for each control character, except tabs and newlines."""
    return _UNPRINTABLE.sub("?", text)


def plural(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 fault" or "1,200 faults"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def progress(status: dict[str, Any]) -> str:
    """Returns a status's step as "21 of 1,000", or as "21" if the last step is unknown."""
    return f"{status['step']:,}" + (f" of {status['steps']:,}" if status["steps"] else "")


def duration(seconds: float | None) -> str:
    """Returns a length of time in at most two units, such as "0.25 s" or "3 h 20 min"."""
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
    """Returns a Unix time as a local date and time, without the year."""
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))


def origin(fault: dict[str, Any]) -> str:
    """Returns where a fault of the status began, such as "replica 1, rank 3 on node7"."""
    parts = [f"replica {number}" for number in fault["replicas"][:1]]
    if fault["rank"] is not None:
        parts.append(f"rank {fault['rank']}")
    return " on ".join(filter(None, [", ".join(parts), fault["host"]]))


def newest_checkpoint(step: int | None, folder: str) -> str:
    """Returns the sentence that tells the user which checkpoint a job has left."""
    if step is None:
        return f"there is no checkpoint in {folder}"
    return f"the newest checkpoint is of step {step}, in {folder}"


def figure(value: float | None, layout: str) -> str:
    """Returns a number in that layout of `format`, or a dash if it is not known."""
    return "-" if value is None else format(value, layout)

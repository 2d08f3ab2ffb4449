"""Reads a long log quickly, by leaving out the steps in which nothing changes."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from titan_elastic.job.event_file import FILE_NAME, RawEvent, overflow_of, parse_event
from titan_elastic.job.log_reserve import read_overflow
from titan_elastic.job.run_folder import open_to_read
from titan_elastic.report.fields import is_readable
from titan_elastic.report.goodput import STALL

# It begins at the rarest letter, which is what the search looks for first.
_NOT_A_STEP = re.compile(rb'ype": ?"(?!step")')
# Steps that are kept after each other event, and at the end of the log.
STEPS_AFTER_EVENT = 3
LATEST_STEPS = 20


def skim(run_dir: Path) -> Iterator[RawEvent]:
    """Yields every event but for steps between two of one term, replicas and pace."""
    try:
        file = open_to_read(run_dir / FILE_NAME)
    except OSError:
        if not (events := overflow_of(run_dir).events):
            raise
        yield from events
        return
    with file:
        size = os.fstat(file.fileno()).st_size
        later = read_overflow(run_dir, size).events
        if size:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            yield from _skim(mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ))
    yield from later


def thinned(events: list[RawEvent], latest: int) -> list[RawEvent]:
    """Returns the `latest` events, and those before them that a reader cannot do without."""

    def is_plain(at: int) -> bool:
        around = events[at - STEPS_AFTER_EVENT : at + 2]
        return around[-1]["time"] - around[-3]["time"] < STALL and all(
            each["type"] == "step" and _are_alike(each, around[0]) for each in around
        )

    may_go = range(STEPS_AFTER_EVENT, len(events) - latest)
    return [event for at, event in enumerate(events) if not (at in may_go and is_plain(at))]


def _are_alike(one: RawEvent, other: RawEvent) -> bool:
    return all(one[key] == other[key] for key in ("term", "replicas"))


def _skim(log: mmap.mmap) -> Iterator[RawEvent]:
    done = 0
    while match := _NOT_A_STEP.search(log, done):
        start, end = _line_around(log, match.start())
        yield from _steps(log, done, start, keep_last=1)
        if (event := parse_event(log[start:end])) and is_readable(event):
            yield event
        done = end
    yield from _steps(log, done, len(log), LATEST_STEPS)


def _parse_step(line: bytes) -> RawEvent | None:
    event = parse_event(line)
    return event if event and event["type"] == "step" and is_readable(event) else None


def _line_around(log: mmap.mmap, at: int) -> tuple[int, int]:
    return log.rfind(b"\n", 0, at) + 1, log.find(b"\n", at) + 1 or len(log)


def _steps(log: mmap.mmap, start: int, end: int, keep_last: int) -> Iterator[RawEvent]:
    first: list[RawEvent] = []
    last: list[RawEvent] = []
    while start < end and len(first) < STEPS_AFTER_EVENT:
        line, start = start, _line_around(log, start)[1]
        first += filter(None, [_parse_step(log[line:start])])
    while start < end and len(last) < keep_last:
        line, end = end, _line_around(log, end - 1)[0]
        last += filter(None, [_parse_step(log[end:line])])
    yield from first
    if last:
        pace = _pace(first[-2], first[-1])
        yield from _changes(log, start, end, first[-1], last[-1], pace)
    yield from reversed(last)


def _pace(before: RawEvent, after: RawEvent) -> float:
    return float(after["time"] - before["time"]) / max(1, after["step"] - before["step"])


def _changes(
    log: mmap.mmap, start: int, end: int, before: RawEvent, after: RawEvent, pace: float
) -> Iterator[RawEvent]:
    """Bisects down to the steps on both sides of each change and each stall. Terms only rise.

    `pace` is the fewest seconds a step seen so far. A stall shows as time beyond that.
    """
    spare = (_pace(before, after) - pace) * (after["step"] - before["step"])
    if start >= end or (_are_alike(before, after) and spare < STALL):
        return
    left, right = _line_around(log, (start + end) // 2)
    if middle := _parse_step(log[left:right]):
        pace = min(pace, _pace(before, middle), _pace(middle, after))
    yield from _changes(log, start, left, before, middle or after, pace)
    if middle:
        yield middle
    yield from _changes(log, right, end, middle or before, after, pace)

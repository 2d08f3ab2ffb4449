"""Reads a long log quickly, by leaving out the steps in which nothing changes."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from titan_elastic.events import FILE_NAME, Event, parse_event

# It begins at the rarest letter, which is what the search looks for first.
_NOT_A_STEP = re.compile(rb'ype": ?"(?!step")')
# Steps that are kept after each other event, and at the end of the log.
STEPS_AFTER_EVENT = 3
LATEST_STEPS = 20


def skim(run_dir: Path) -> Iterator[Event]:
    """Yields every event but for steps between two that have the same term and replicas."""
    with (run_dir / FILE_NAME).open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return
        log = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    done = 0
    while match := _NOT_A_STEP.search(log, done):
        start, end = _line_around(log, match.start())
        yield from _steps(log, done, start, keep_last=1)
        if event := parse_event(log[start:end]):
            yield event
        done = end
    yield from _steps(log, done, len(log), LATEST_STEPS)


def _line_around(log: mmap.mmap, at: int) -> tuple[int, int]:
    return log.rfind(b"\n", 0, at) + 1, log.find(b"\n", at) + 1 or len(log)


def _steps(log: mmap.mmap, start: int, end: int, keep_last: int) -> Iterator[Event]:
    first: list[Event] = []
    last: list[Event] = []
    while start < end and len(first) < STEPS_AFTER_EVENT:
        line, start = start, _line_around(log, start)[1]
        first += filter(None, [parse_event(log[line:start])])
    while start < end and len(last) < keep_last:
        line, end = end, _line_around(log, end - 1)[0]
        last += filter(None, [parse_event(log[end:line])])
    yield from first
    if last:
        yield from _changes(log, start, end, first[-1], last[-1])
    yield from reversed(last)


def _changes(log: mmap.mmap, start: int, end: int, before: Event, after: Event) -> Iterator[Event]:
    """Bisects down to the steps on both sides of each change. Terms only rise."""
    if start >= end or all(before[key] == after[key] for key in ("term", "replicas")):
        return
    left, right = _line_around(log, (start + end) // 2)
    middle = parse_event(log[left:right])
    yield from _changes(log, start, left, before, middle or after)
    if middle:
        yield middle
    yield from _changes(log, right, end, middle or before, after)

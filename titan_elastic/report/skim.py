"""Reads a long log quickly, by leaving out the steps in which nothing changes.

Nearly every line of a log is a step. A regular expression finds the other lines without parsing
any. In each run of steps between two of them, only the first few and the last are parsed, and a
bisection finds where the term or the replicas changed or the job stalled. The job history comes
out the same, since it only needs the time and the number of steps between two events.
"""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from titan_elastic.job.event_file import FILE_NAME, known_events, overflow_of, parse_line
from titan_elastic.job.events import Event, Step
from titan_elastic.job.log_reserve import read_overflow
from titan_elastic.job.run_folder import open_to_read
from titan_elastic.report.goodput import STALL_SECONDS

# Matches `"type": "X"` for any X but step. It begins at "y" because the search looks for its first
# letter first, and that one is the rarest.
_NOT_A_STEP = re.compile(rb'ype": ?"(?!step")')
# How many steps are always kept after each other event, and at the end of the log.
STEPS_AFTER_EVENT = 3
LATEST_STEPS = 20


def skim(run_dir: Path) -> Iterator[Event]:
    """Yields a run's events, less the steps between two of the same term, replicas and pace.

    Raises OSError if there is neither a log nor a reserve with events, and ValueError if the log
    is of a later format version.
    """
    try:
        file = open_to_read(run_dir / FILE_NAME)
    except OSError:
        if not (overflow := overflow_of(run_dir).events):
            raise
        yield from known_events(overflow)
        return
    with file:
        size = os.fstat(file.fileno()).st_size
        overflow = read_overflow(run_dir, size).events
        if size:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            yield from _skim(mmap.mmap(file.fileno(), size, flags, mmap.PROT_READ))
    yield from known_events(overflow)


def thinned(events: list[Event], latest: int) -> list[Event]:
    """Returns a list of events without the steps that `skim` could leave out.

    The `latest` events are all kept.
    """

    def is_uneventful(index: int) -> bool:
        around = events[index - STEPS_AFTER_EVENT : index + 2]
        first = around[0]
        return (
            events[index + 1].time - events[index - 1].time < STALL_SECONDS
            and isinstance(first, Step)
            and all(isinstance(each, Step) and _are_alike(each, first) for each in around)
        )

    may_go = range(STEPS_AFTER_EVENT, len(events) - latest)
    return [event for i, event in enumerate(events) if not (i in may_go and is_uneventful(i))]


def _are_alike(one: Step, other: Step) -> bool:
    return one.term == other.term and one.replicas == other.replicas


def _skim(log: mmap.mmap) -> Iterator[Event]:
    position = 0
    while match := _NOT_A_STEP.search(log, position):
        start, end = _line_around(log, match.start())
        yield from _skim_steps(log, position, start, keep_last=1)
        if event := parse_line(log[start:end]):
            yield event
        position = end
    yield from _skim_steps(log, position, len(log), keep_last=LATEST_STEPS)


def _parse_step(line: bytes) -> Step | None:
    event = parse_line(line)
    return event if isinstance(event, Step) else None


def _line_around(log: mmap.mmap, position: int) -> tuple[int, int]:
    """Returns the offsets at which the line with this byte starts and the next line starts."""
    return log.rfind(b"\n", 0, position) + 1, log.find(b"\n", position) + 1 or len(log)


def _skim_steps(log: mmap.mmap, start: int, end: int, keep_last: int) -> Iterator[Step]:
    """Yields the steps that matter from `log[start:end]`, which holds only steps and junk."""
    first: list[Step] = []
    while start < end and len(first) < STEPS_AFTER_EVENT:
        _, line_end = _line_around(log, start)
        if step := _parse_step(log[start:line_end]):
            first.append(step)
        start = line_end
    last: list[Step] = []
    while start < end and len(last) < keep_last:
        line_start, _ = _line_around(log, end - 1)
        if step := _parse_step(log[line_start:end]):
            last.insert(0, step)
        end = line_start
    yield from first
    if last:
        pace = _seconds_per_step(first[-2], first[-1])
        yield from _bisect_changes(log, start, end, first[-1], last[0], pace)
    yield from last


def _seconds_per_step(before: Step, after: Step) -> float:
    return (after.time - before.time) / max(1, after.step - before.step)


def _bisect_changes(
    log: mmap.mmap, start: int, end: int, before: Step, after: Step, pace: float
) -> Iterator[Step]:
    """Yields steps of `log[start:end]`, among them those on both sides of each change and stall.

    `before` and `after` are the steps around that range. Terms only rise, so if these two are
    alike then all between them are. `pace` is the fewest seconds a step seen so far, and a stall
    shows as time beyond it.
    """
    excess_seconds = (_seconds_per_step(before, after) - pace) * (after.step - before.step)
    if start >= end or (_are_alike(before, after) and excess_seconds < STALL_SECONDS):
        return
    left, right = _line_around(log, (start + end) // 2)
    if middle := _parse_step(log[left:right]):
        pace = min(pace, _seconds_per_step(before, middle), _seconds_per_step(middle, after))
    yield from _bisect_changes(log, start, left, before, middle or after, pace)
    if middle:
        yield middle
    yield from _bisect_changes(log, right, end, middle or before, after, pace)

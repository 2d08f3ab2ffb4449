"""A job over all its launches."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise, takewhile
from pathlib import Path

from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index, run_folder, run_lock
from titan_elastic.job.event_file import FILE_NAME, RawEvent, overflow_of
from titan_elastic.report.goodput import BETWEEN_LAUNCHES, TRAINING
from titan_elastic.report.incidents import Incident
from titan_elastic.report.launch import Launch
from titan_elastic.report.skim import skim

_MOST_REPLICAS = 1 << 16
_FULL = "the run folder's disk is full"


class JobHistory:
    """A launch that trains from step 0 begins a new job, and what came before is left out."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.is_live = True
        # What is wrong with the run folder.
        self.trouble = ""
        # The newest checkpoint, by each witness that is better than the `checkpoint` events.
        self.on_disk: list[int | None] = []
        self._hearing: Launch | None = None

    @property
    def current(self) -> Launch:
        return self.launches[-1]

    @property
    def end(self) -> float:
        launch = self.current
        return (
            max(launch.latest, time.time()) if self.is_live and not launch.ended else launch.latest
        )

    @property
    def incidents(self) -> list[tuple[Incident, float]]:
        """Each with the seconds of training that it has cost."""
        return [
            (incident, launch.accounts.lost(incident.account))
            for launch in self.launches
            for incident in launch.incidents.all
        ]

    def add(self, event: RawEvent) -> None:
        if event["type"] == "job_started":
            self._hearing = Launch(event)
            self.launches.append(self._hearing)
        elif launch := self._hearing:
            if not launch.recent and launch is self.current:
                self._before_first_step(launch, event)
            launch.add(event)

    def seconds_by_cause(self, end: float) -> dict[str, float]:
        """Training first, and then the losses from the largest down."""
        parts: dict[str, float] = defaultdict(float)
        for launch in self.launches:
            until = end if launch is self.current else launch.latest
            for cause, seconds in launch.seconds_by_cause(until).items():
                parts[cause] += seconds
        for earlier, later in pairwise(self.launches):
            parts[BETWEEN_LAUNCHES] += max(0.0, later.started["time"] - earlier.latest)
        training = parts.pop(TRAINING)
        lost = sorted(parts.items(), key=lambda part: -part[1])
        return {TRAINING: training} | {cause: seconds for cause, seconds in lost if seconds > 0}

    def _before_first_step(self, launch: Launch, event: RawEvent) -> None:
        earlier = [each for each in self.launches[:-1] if each.recent]
        if event["type"] == "step" and not launch.resumed:
            self.launches = [launch]
        elif event["type"] == "restored" and earlier:
            last = earlier[-1]
            if event["finished"] and last.ended:  # It has nothing to do, and so nothing to add.
                self.launches.pop()
            elif event["step"] < last.step:
                last.accounts.steps_undone += last.step - event["step"]
                last.step = event["step"]


def history_of(events: list[RawEvent], run_dir: Path = Path()) -> JobHistory:
    """Tells the story of a log's events, and passes over those that make no sense in it."""
    story = JobHistory()
    headless = list(takewhile(lambda event: event["type"] != "job_started", events))
    for event in chain(_lost_start(headless, run_dir), events):
        with suppress(LookupError, TypeError, ValueError, ArithmeticError):
            story.add(event)
    return story


def _lost_start(events: list[RawEvent], run_dir: Path) -> Iterator[RawEvent]:
    """Yields a `job_started` for a log whose beginning is gone, from what the rest tells."""
    steps = [event for event in events if event["type"] == "step"]
    replicas = [event["replica"] for event in events if event["type"] == "replica_started"]
    replicas += (number for step in steps for number in step["replicas"] + step["slots"])
    if not (replicas := [number for number in replicas if number in range(_MOST_REPLICAS)]):
        return
    stride = max(1, steps[1]["step"] - steps[0]["step"]) if len(steps) > 1 else 1
    has_finished = steps and events[-1].get("outcome") == "finished"
    yield {
        "type": "job_started",
        "time": events[0]["time"],
        "run_dir": str(run_dir),
        "group_size": max(replicas) + 1,
        "steps": steps[-1]["step"] if has_finished else None,
        "from_step": steps[0]["step"] - stride if steps else 0,
    }


def read_history(run_dir: Path) -> JobHistory:
    # Before the log is read, or a job that ends in between would seem to have died.
    is_live = run_lock.is_held(run_dir)
    path = run_dir / FILE_NAME
    try:
        events, cause = list(skim(run_dir)), overflow_of(run_dir).error
    except OSError as error:
        advice = _FULL if run_folder.is_full(run_dir) else "Name the job's dump_folder"
        raise ConfigError(f"{path}: {error.strerror}. {advice}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    story = history_of(events, run_dir)
    story.is_live = is_live
    if cause:
        story.trouble = f"the event log cannot be written: {cause}"
    elif run_folder.is_full(run_dir) and not (story.launches and story.current.ended):
        story.trouble = f"{_FULL}, so this may be out of date"
    if not story.launches:
        is_foreign = not events and not story.trouble and path.stat().st_size
        what = "is not an event log of titan-elastic" if is_foreign else "tells of no job yet"
        raise ConfigError(". ".join(filter(None, [f"{path} {what}", story.trouble])))
    _look_at_the_disk(story)
    return story


def _look_at_the_disk(story: JobHistory) -> None:
    """Trainers save without a controller too, and a checkpoint may have been deleted."""
    started, ended = story.current.started, story.current.ended or {}
    # A log may be read on a host that does not see the job's folders.
    if (folder := started.get("checkpoint_dir")) and os.path.isdir(os.path.dirname(folder)):
        with suppress(OSError):
            story.on_disk = [checkpoint_index.newest_step(Path(folder))]
    if folder and "saved_step" in ended:  # A network disk may lag.
        story.on_disk.append(ended["saved_step"])

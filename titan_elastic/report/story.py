"""A job over all its launches."""

import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from titan_elastic import run_lock
from titan_elastic.config import ConfigError
from titan_elastic.events import FILE_NAME, Event
from titan_elastic.report.accounts import BETWEEN_LAUNCHES, TRAINING
from titan_elastic.report.incidents import Incident
from titan_elastic.report.launch import Launch
from titan_elastic.report.skim import skim


class Story:
    """A launch that trains from step 0 begins a new job, and what came before is left out."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.is_live = True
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

    def add(self, event: Event) -> None:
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

    def _before_first_step(self, launch: Launch, event: Event) -> None:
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


def read_story(run_dir: Path) -> Story:
    story = Story()
    # Before the log is read, or a job that ends in between would seem to have died.
    story.is_live = run_lock.is_held(run_dir)
    path = run_dir / FILE_NAME
    try:
        for event in skim(run_dir):
            story.add(event)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Name the job's dump_folder") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (LookupError, TypeError) as error:
        raise ConfigError(f"{path} is not an event log of titan-elastic: {error!r}") from None
    if not story.launches:
        raise ConfigError(f"{path} tells of no job yet")
    return story

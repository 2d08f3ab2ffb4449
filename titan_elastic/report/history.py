"""The history of a job over all its launches, from which every view of the job is made."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path

from msgspec import UNSET

from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index, places, presence, run_folder
from titan_elastic.job.event_file import FILE_NAME, overflow_of, read_events
from titan_elastic.job.events import Event, JobEnded, JobStarted, ReplicaStarted, Restored, Step
from titan_elastic.report.goodput import BETWEEN_LAUNCHES, TRAINING
from titan_elastic.report.incidents import Incident
from titan_elastic.report.launch_history import MOST_REPLICAS, LaunchHistory

_DISK_IS_FULL = "the run folder's disk is full"


class JobHistory:
    """The launches of the job in a run folder.

    A launch that trains from step 0 begins a new job, and the launches before it are dropped.
    """

    def __init__(self) -> None:
        self.launches: list[LaunchHistory] = []
        self.is_live = True
        """Whether a controller is running in the run folder."""
        self.is_silent = False
        """Whether that controller stands still, so that the log may be out of date."""
        self.folder_problem = ""
        """What is wrong with the run folder, such as a full disk. Usually it is empty."""
        self.newest_checkpoints: list[int | None] = []
        """The newest checkpoint's step according to the checkpoint folder and to the launch's
        ending, as far as these are known. Either is more reliable than the `Checkpoint` events."""
        # The launch that new events belong to. It may have been dropped from `launches`.
        self._open_launch: LaunchHistory | None = None

    @property
    def current(self) -> LaunchHistory:
        """The latest launch. Raises IndexError if there is none yet."""
        return self.launches[-1]

    @property
    def end(self) -> float:
        """The time up to which the history is known: now if the job runs, else its last event."""
        launch = self.current
        if self.is_live and not launch.ended:
            return max(launch.last_event_at, time.time())
        return launch.last_event_at

    @property
    def incidents(self) -> list[tuple[Incident, float]]:
        """Every incident, from old to new, with the seconds of training that it has cost."""
        return [
            (incident, launch.accounts.lost_seconds(incident.account))
            for launch in self.launches
            for incident in launch.incidents.all
        ]

    def add(self, event: Event) -> None:
        """Takes the log's next event. Raises LookupError if it names a replica that is not one."""
        if isinstance(event, JobStarted):
            self.begin(LaunchHistory(event))
        elif launch := self._open_launch:
            if not launch.recent_steps and launch is self.current:
                self._relate_to_earlier_launches(launch, event)
            launch.add(event)

    def begin(self, launch: LaunchHistory) -> None:
        """Adds a launch, to which the following events belong."""
        self._open_launch = launch
        self.launches.append(launch)

    def seconds_by_cause(self, end: float) -> dict[str, float]:
        """Returns the job's time until `end`: `TRAINING`, then the losses from the largest down."""
        parts: dict[str, float] = defaultdict(float)
        for launch in self.launches:
            until = end if launch is self.current else launch.last_event_at
            for cause, seconds in launch.seconds_by_cause(until).items():
                parts[cause] += seconds
        for earlier, later in pairwise(self.launches):
            parts[BETWEEN_LAUNCHES] += max(0.0, later.started.time - earlier.last_event_at)
        training = parts.pop(TRAINING)
        lost = sorted(parts.items(), key=lambda part: -part[1])
        return {TRAINING: training} | {cause: seconds for cause, seconds in lost if seconds > 0}

    def _relate_to_earlier_launches(self, launch: LaunchHistory, event: Event) -> None:
        """Learns from an event up to the first commit whether `launch` continues the job."""
        have_trained = [each for each in self.launches[:-1] if each.recent_steps]
        if isinstance(event, Step) and not launch.has_resumed:
            self.launches = [launch]
        elif isinstance(event, Restored) and have_trained:
            previous = have_trained[-1]
            if event.finished and previous.ended:  # The launch has nothing left to do.
                self.launches.pop()
            elif event.step < previous.step:
                previous.accounts.work_undone += previous.work(event.step, previous.step)
                previous.step = event.step


def history_of(events: list[Event], run_dir: Path = Path()) -> JobHistory:
    """Returns the history that these events tell, passing over those that make no sense in it."""
    history = JobHistory()
    before_any_start = list(takewhile(lambda event: not isinstance(event, JobStarted), events))
    if launch := _infer_launch(before_any_start, run_dir):
        history.begin(launch)
    for event in events:
        with suppress(LookupError, ArithmeticError):
            history.add(event)
    return history


def read_history(run_dir: Path) -> JobHistory:
    """Returns the history of the job in a run folder, running or not. It has at least one launch.

    Raises `ConfigError` if the event log cannot be read or holds no launch.
    """
    # Ask before reading the log, or a job that ends in between would seem to have died.
    liveness = presence.liveness(run_dir)
    path = run_dir / FILE_NAME
    try:
        events, write_error = list(read_events(run_dir, skimmed=True)), overflow_of(run_dir).error
    except OSError as error:
        advice = _DISK_IS_FULL if run_folder.is_full(run_dir) else "Name the job's dump_folder"
        raise ConfigError(f"{path}: {error.strerror}. {advice}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    history = history_of(events, run_dir)
    history.is_live = liveness is not presence.Liveness.GONE
    if write_error:
        history.folder_problem = f"the event log cannot be written: {write_error}"
    elif run_folder.is_full(run_dir) and not (history.launches and history.current.ended):
        history.folder_problem = f"{_DISK_IS_FULL}, so this may be out of date"
    if not history.launches:
        is_foreign = not events and not history.folder_problem and path.stat().st_size
        what = "is not an event log of titan-elastic" if is_foreign else "tells of no job yet"
        raise ConfigError(". ".join(filter(None, [f"{path} {what}", history.folder_problem])))
    history.is_silent = liveness is presence.Liveness.SILENT and not history.current.ended
    history.newest_checkpoints = _newest_checkpoints(history.current, history.is_live)
    return history


def _infer_launch(events: list[Event], run_dir: Path) -> LaunchHistory | None:
    """Returns an empty launch that fits events whose `JobStarted` is lost, if one can be told."""
    steps = [event for event in events if isinstance(event, Step)]
    numbers = [event.replica for event in events if isinstance(event, ReplicaStarted)]
    numbers += (number for step in steps for number in step.replicas)
    slots = [slot for step in steps for slot in step.slots]
    if not any(step.units for step in steps):  # Before there were work units, the two were equal.
        numbers = slots = numbers + slots
    replicas, group_size = (
        max((number + 1 for number in each if number in range(MOST_REPLICAS)), default=0)
        for each in (numbers, slots)
    )
    if not (replicas and group_size):
        return None
    started = JobStarted(
        time=events[0].time,
        pid=0,
        ranks=None,
        run_dir=str(run_dir),
        group_size=group_size,
        replicas=replicas,
        steps=0,
        description=[],
    )
    launch = LaunchHistory(started)
    launch.total_steps = None
    if steps:
        steps_per_commit = max(1, steps[1].step - steps[0].step) if len(steps) > 1 else 1
        launch.step = steps[0].step - steps_per_commit
        if isinstance(last := events[-1], JobEnded) and last.outcome == "finished":
            launch.total_steps = steps[-1].step
    return launch


def _newest_checkpoints(launch: LaunchHistory, is_live: bool) -> list[int | None]:
    """Returns the newest checkpoint's step by the folder and by the ending, where those tell.

    The `Checkpoint` events may be wrong: trainers also save after they have lost the controller,
    and a checkpoint may have been deleted.
    """
    if not (folder := launch.started.checkpoint_dir):
        return []
    steps = []
    # The log may be read on a host that does not see the job's folders.
    if os.path.isdir(os.path.dirname(folder)):
        with suppress(OSError):
            steps.append(checkpoint_index.newest_step(Path(folder)))
    # A store is asked only if the log cannot tell, since `stop` and others poll a live job.
    elif places.is_url(folder) and not (is_live or launch.ended):
        with suppress(ConfigError):
            steps += filter(None, [checkpoint_index.newest_step(places.at(folder))])
    if launch.ended and launch.ended.saved_step is not UNSET:  # A network disk may lag.
        steps.append(launch.ended.saved_step)
    return steps

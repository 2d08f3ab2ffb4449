"""The job's one story, made from many replicas' copies of the same news."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from titan_elastic.controller.event_log import EventLog
from titan_elastic.ipc.channel import Message
from titan_elastic.report.console import Console
from titan_elastic.report.history import history_of
from titan_elastic.report.prometheus import Exporter
from titan_elastic.report.status import Status, status_of

_DETAIL_CHARACTERS = 20_000


class Recorder:
    def __init__(self, log: EventLog, console: Console, exporter: Exporter | None) -> None:
        self.term = self.step = self.faults = 0
        # When the news in hand happened, by `time.monotonic`. None is now.
        self.news_of: float | None = None
        # Is told the step that the job has gone back to.
        self.on_rewind: Callable[[int], None] = lambda step: None
        self._log = log
        self._story = history_of(log.events)
        self._console = console
        self._exporter = exporter
        self._view_has_failed = False
        self._out_since: dict[int, float] = {}
        self._waiting_for: str | None = None
        self._metrics_step: dict[str, int] = {}

    @property
    def _then(self) -> float:
        return self.news_of or time.monotonic()

    def write(self, type: str, **fields: Any) -> None:
        event = self._log.write(type, max(0.0, time.monotonic() - self._then), **fields)
        with self._only_a_view():
            self._story.add(event)
        with self._only_a_view():
            self._console.show(event, self._status)

    def refresh(self) -> None:
        with self._only_a_view():
            self._console.refresh(self._status)
            if self._exporter:
                self._exporter.status = self._status()

    def with_own_metrics(self, values: Message) -> Message:
        """Adds to a training step's metrics those that only the controller knows."""
        if "fault_tolerance/replicas_alive" in values:
            with self._only_a_view():
                status = self._status()
                values |= {f"fault_tolerance/{key}": status[key] for key in ("restarts", "goodput")}
        return values

    @contextmanager
    def _only_a_view(self) -> Iterator[None]:
        """A fault in showing a job is reported, once, and does not end it."""
        try:
            yield
        except Exception:
            if not self._view_has_failed:
                self._view_has_failed = True
                self.write("warning", text=f"the status may be wrong: {traceback.format_exc()}")

    def _status(self) -> Status:
        return status_of(self._story)

    def fault(self, type: str, replica: int | None, is_out: bool, **fields: Any) -> None:
        self.faults += 1
        if is_out and replica is not None:
            self._out_since.setdefault(replica, self._then)
        self.write(type, replica=replica, **fields)

    def process_fault(
        self, process: str, replica: int | None, cause: Message, host: str | None = None
    ) -> None:
        self.fault(
            "fault",
            replica,
            is_out=True,
            process=process,
            host=host,
            rank=cause["rank"],
            step=self.step,
            kind=cause["kind"],
            cause=cause["summary"],
            detect_seconds=round(cause["age"], 3),
            detail=cause["detail"][-_DETAIL_CHARACTERS:],
        )

    def moving(self, replica: int) -> None:
        self._out_since.setdefault(replica, self._then)

    def commit(self, replica: int, commit: Message) -> None:
        self._waiting_for = None
        # Anything older is a second copy, or the last commit of a replica that was left behind.
        if (commit["term"], commit["step"]) > (self.term, self.step):
            self.go_back_to(commit["previous_step"])
            self.term, self.step = commit["term"], commit["step"]
            keys = "step", "term", "lineage", "loss", "tokens", "replicas", "slots"
            self.write("step", **{key: commit[key] for key in keys})
        if since := self._out_since.pop(replica, None):
            seconds = round(max(0.0, self._then - since), 3)
            self.write("rejoined", replica=replica, step=commit["step"], seconds=seconds)

    def go_back_to(self, step: int) -> None:
        if step < self.step:  # Promise 6: never silently.
            self.write("rewind", from_step=self.step, to_step=step)
            self._metrics_step = {kind: min(at, step) for kind, at in self._metrics_step.items()}
            self.on_rewind(step)
        self.step = step

    def waiting(self, reason: str) -> None:
        if reason != self._waiting_for:
            self._waiting_for = reason
            self.write("waiting", reason=reason)

    def is_new(self, metrics: Message) -> bool:
        """Whether these metrics carry their curves further. Training and validation count apart."""
        kind = next(iter(metrics["values"]), "")
        if metrics["step"] <= self._metrics_step.get(kind, 0):
            return False
        self._metrics_step[kind] = metrics["step"]
        return True

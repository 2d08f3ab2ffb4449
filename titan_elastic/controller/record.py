"""The job's one story, made from many replicas' copies of the same news."""

import time
from typing import Any

from titan_elastic.controller.console import Console
from titan_elastic.events import EventLog
from titan_elastic.link import Message

_DETAIL_CHARACTERS = 20_000


class Record:
    def __init__(self, log: EventLog, console: Console) -> None:
        self.term = self.step = self.faults = 0
        self._log = log
        self._console = console
        self._out_since: dict[int, float] = {}
        self._waiting_for: str | None = None
        self._metrics_step: dict[str, int] = {}

    def write(self, type: str, **fields: Any) -> None:
        self._console.show(self._log.write(type, **fields))

    def fault(self, type: str, replica: int | None, is_out: bool, **fields: Any) -> None:
        self.faults += 1
        if is_out and replica is not None:
            self._out_since.setdefault(replica, time.monotonic())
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
            detail=cause["detail"][-_DETAIL_CHARACTERS:],
        )

    def moving(self, replica: int) -> None:
        self._out_since.setdefault(replica, time.monotonic())

    def commit(self, replica: int, commit: Message) -> None:
        self._waiting_for = None
        # Anything older is a second copy, or the last commit of a replica that was left behind.
        if (commit["term"], commit["step"]) > (self.term, self.step):
            self.go_back_to(commit["previous_step"])
            self.term, self.step = commit["term"], commit["step"]
            keys = "step", "term", "lineage", "loss", "tokens", "replicas", "slots"
            self.write("step", **{key: commit[key] for key in keys})
        if since := self._out_since.pop(replica, None):
            seconds = round(time.monotonic() - since, 3)
            self.write("rejoined", replica=replica, step=commit["step"], seconds=seconds)

    def go_back_to(self, step: int) -> None:
        if step < self.step:  # Promise 6: never silently.
            self.write("rewind", from_step=self.step, to_step=step)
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

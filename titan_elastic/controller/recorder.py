"""Turns what the replicas report into events, and keeps the console and Prometheus up to date."""

import math
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict

from titan_elastic.controller.alerts import Alerts
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.stalls import StallMonitor
from titan_elastic.ipc import trainer_messages as messages
from titan_elastic.ipc.agent_messages import ExitCause
from titan_elastic.ipc.codec import Message
from titan_elastic.ipc.journal import JobState
from titan_elastic.job import events
from titan_elastic.job.faults import ScheduledFault
from titan_elastic.job.run_folder import SKIPPED_FOLDER, rows_name, spike_folder
from titan_elastic.report.console import Console
from titan_elastic.report.event_text import describe
from titan_elastic.report.history import history_of
from titan_elastic.report.prometheus import Exporter
from titan_elastic.report.status import Status, status_of

_DETAIL_CHARACTERS = 20_000
# The messages that are logged as they are. Each event has its message's fields, and `replica`.
_EVENT_OF: dict[type[Message], type[events.Event]] = {
    messages.Healed: events.Healed,
    messages.Restored: events.Restored,
    messages.Corrupt: events.Corrupt,
    messages.NotFinite: events.NotFinite,
    messages.TransferFailed: events.Regroup,
    messages.CheckpointSaved: events.Checkpoint,
    messages.CheckpointFailed: events.CheckpointFailed,
}


class Recorder:
    """Logs each thing that happens to a launch once, however many replicas report it.

    Call it on the controller's event loop. Its methods do not raise.
    """

    def __init__(
        self,
        state: JobState,
        log: EventLog,
        console: Console,
        exporter: Exporter | None,
        alerts: Alerts | None = None,
    ) -> None:
        self.happened_at: float | None = None
        """When the thing now being recorded happened, by `time.monotonic`. None means now."""
        self.stalls = StallMonitor(state)
        self._state = state
        self._log = log
        self._history = history_of(log.events)
        self._console = console
        self._exporter = exporter
        self._alerts = alerts
        self._validated_step = 0
        self._display_has_failed = False
        # The last step that was passed on for each kind of metrics.
        self._metrics_step: dict[str, int] = {}

    def replay_log(self) -> None:
        """Brings an adopted state up to the end of the log, which has the steps."""
        state = self._state
        for event in self._log.events:
            self._console.follow(event)
            match event:
                case events.JobStarted():
                    state.term = state.step = state.snapshot_step = self._validated_step = 0
                case events.Validation():
                    self._validated_step = event.step
                case events.Step():
                    state.term, state.step, state.waiting_for = event.term, event.step, None
                    state.snapshot_step = event.snapshot_step or state.snapshot_step
                case events.Restored(step=step) | events.Rewind(to_step=step):
                    state.step, self._validated_step = step, min(self._validated_step, step)
                case events.Waiting():
                    state.waiting_for = event.reason
                case events.Rejoined(replica=replica):  # The journal may be a moment older.
                    if event.time >= state.out_since.get(replica, math.inf):
                        del state.out_since[replica]

    def write(self, event: events.Event) -> None:
        """Logs an event and shows it. Rewinds and validations have their own methods."""
        if isinstance(event, events.Fault | events.NotFinite | events.Corrupt):
            self._state.faults += 1
        if isinstance(event, events.Fault | events.Corrupt) and event.replica is not None:
            self.went_out(event.replica)
        self.stalls.follow(event)
        logged = self._log.write(event, age=max(0.0, time.monotonic() - self._event_time()))
        with self._tolerate_display_errors():
            self._history.add(logged)
        with self._tolerate_display_errors():
            self._console.show(logged, self._status)
        if self._alerts:
            with self._tolerate_display_errors():
                self._alerts.send(logged, describe(logged) or "")

    def process_fault(
        self,
        process: str,
        replica: int | None,
        cause: ExitCause,
        log: Path,
        host: str | None = None,
    ) -> None:
        """Logs the failure of a replica or, with no `replica` and `host`, of a service."""
        self.write(
            events.Fault(
                replica=replica,
                process=process,
                host=host,
                rank=cause.rank,
                step=self._state.step,
                kind=cause.kind.value,
                cause=cause.summary,
                detect_seconds=round(cause.age, 3),
                detail=cause.detail[-_DETAIL_CHARACTERS:],
                location=cause.location or UNSET,
                log=str(log),
            )
        )

    def reported(self, replica: int, message: Message) -> None:
        """Logs one of the messages in `_EVENT_OF`."""
        fields: dict[str, Any] = {"replica": replica}
        for name, value in asdict(message).items():
            fields[name] = list(value) if isinstance(value, tuple) else value
        self.write(_EVENT_OF[type(message)](**fields))

    def injected(self, fault: ScheduledFault, step: int) -> None:
        """Logs a fault of a drill that is carried out at `step`."""
        self.write(
            events.Injected(
                number=fault.number,
                kind=fault.kind,
                step=step,
                replica=fault.replica,
                rank=fault.rank,
                phase=fault.phase,
                seconds=fault.seconds,
            )
        )

    def committed(self, commit: messages.Committed) -> None:
        """Logs a new step, after its spike and the units that it has left out."""
        step, run_dir = commit.step, self._state.job.run_dir
        has_new_snapshot = commit.snapshot_step not in (0, self._state.snapshot_step)
        self._state.snapshot_step = commit.snapshot_step or self._state.snapshot_step
        for slot, unit, position in commit.skipped:
            files = f"{run_dir}/{SKIPPED_FOLDER}/{rows_name(step, slot, unit, '*')}"
            self.write(
                events.BatchSkipped(step=step, slot=slot, unit=unit, position=position, files=files)
            )
        if spike := commit.spike:
            self.write(
                events.Spike(
                    step=step,
                    loss=spike.loss,
                    usual_loss=spike.usual_loss,
                    grad_norm=spike.norm,
                    usual_grad_norm=spike.usual_norm,
                    audited=list(commit.audited),
                    skipped=commit.is_left_out,
                    files=f"{run_dir}/{spike_folder(step, commit.lineage)}/*.pt",
                )
            )
        self.write(
            events.Step(
                step=commit.step,
                term=commit.term,
                lineage=commit.lineage,
                loss=commit.loss,
                tokens=commit.tokens,
                replicas=list(commit.replicas),
                slots=list(commit.slots),
                units=list(commit.units) or UNSET,
                learning_rate=UNSET if commit.learning_rate is None else commit.learning_rate,
                grad_norm=UNSET if commit.grad_norm is None else commit.grad_norm,
                audited=list(commit.audited) or UNSET,
                exchange_gb_per_second=commit.exchange_gb_per_second or UNSET,
                snapshot_step=commit.snapshot_step if has_new_snapshot else UNSET,
            )
        )

    def went_out(self, replica: int) -> None:
        """Notes that a replica has failed or is moving, so that its return is logged."""
        self._state.out_since.setdefault(replica, self._event_unix_time())

    def took_part(self, replica: int, step: int) -> None:
        """Logs the return of a replica that was out, now that it has committed a step."""
        since = self._state.out_since.get(replica)
        # An agent repeats to a new controller the commits from before the replica went out.
        if since and self._event_unix_time() >= since:
            del self._state.out_since[replica]
            seconds = round(self._event_unix_time() - since, 3)
            self.write(events.Rejoined(replica=replica, step=step, seconds=seconds))

    def validated(self, step: int, loss: float) -> None:
        """Logs a validation, unless another replica has reported it."""
        if step > self._validated_step:
            self._validated_step = step
            self.write(events.Validation(step=step, loss=loss))

    def rewound(self, step: int) -> None:
        """Logs that the job goes back to `step`, so that what follows it is new again."""
        self.write(events.Rewind(from_step=self._state.step, to_step=step))
        self._metrics_step = {kind: min(at, step) for kind, at in self._metrics_step.items()}
        self._validated_step = min(self._validated_step, step)

    def is_new(self, step: int, values: dict[str, float]) -> bool:
        """Returns whether these metrics are the first copy for their step, and notes them if so.

        Training and validation metrics are counted apart. The first key tells which they are.
        """
        kind = next(iter(values), "")
        if step <= self._metrics_step.get(kind, 0):
            return False
        self._metrics_step[kind] = step
        return True

    def with_own_metrics(self, values: dict[str, float]) -> dict[str, float]:
        """Adds to a training step's metrics those that only the controller knows."""
        if "fault_tolerance/replicas_alive" in values:
            with self._tolerate_display_errors():
                status = self._status()
                values |= {f"fault_tolerance/{key}": status[key] for key in ("restarts", "goodput")}
        return values

    def refresh(self) -> None:
        """Redraws the live panel and renews the Prometheus metrics. Call it often."""
        with self._tolerate_display_errors():
            self._console.refresh(self._status)
            if self._exporter:
                self._exporter.status = self._status()

    def _event_time(self) -> float:
        return self.happened_at or time.monotonic()

    def _event_unix_time(self) -> float:
        return time.time() - (time.monotonic() - self._event_time())

    def _status(self) -> Status:
        return status_of(self._history)

    @contextmanager
    def _tolerate_display_errors(self) -> Iterator[None]:
        """Keeps a bug in showing the job from ending it. The first one is logged as a warning."""
        try:
            yield
        except Exception:
            if not self._display_has_failed:
                self._display_has_failed = True
                text = f"the status may be wrong: {traceback.format_exc()}"
                self.write(events.Warning(text=text))

"""Tells the story of a job: a line for each event that matters, and on a terminal a live panel."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import TextIO

import rich.console
from rich.live import Live

from titan_elastic.controller.nonblocking_output import Outlet
from titan_elastic.job.event_file import RawEvent
from titan_elastic.report.formatting import duration, on_disk, plural, printable
from titan_elastic.report.panel import panel
from titan_elastic.report.status import Status

_REDRAW_INTERVAL = 0.5


class Console:
    """A closed terminal must not end the job, so errors in writing are passed over."""

    def __init__(self, stream: TextIO, log_interval: int) -> None:
        self._stream = stream
        self._log_interval = log_interval
        self._job: RawEvent = {}
        self._shown: RawEvent | None = None
        self._tokens = 0
        self._drawn = 0.0
        self._live = None
        terminal = rich.console.Console(file=stream)
        if stream.isatty() and terminal.is_interactive and "SLURM_JOB_ID" not in os.environ:
            self._live = Live(console=terminal, auto_refresh=False)

    def show(self, event: RawEvent, status: Callable[[], Status]) -> None:
        if event["type"] == "job_ended":
            self._drawn = 0
            self.refresh(status)
            self.close()
        if event["type"] == "step":
            text = None if self._live else self._progress(event, status)
        elif event["type"] == "job_ended":
            text = self._summary(event, status)
        else:
            text = self._describe(event)
        if text:
            clock = time.strftime("%H:%M:%S", time.localtime(event["time"]))
            line = f"{clock}  " + printable(text).replace("\n", "\n" + " " * 10)
            with contextlib.suppress(OSError):
                if self._live:
                    self._live.console.out(line, highlight=False)
                else:
                    print(line, file=self._stream, flush=True)

    def refresh(self, status: Callable[[], Status]) -> None:
        if self._drawn and isinstance(self._stream, Outlet) and self._stream.is_behind:
            return  # Old pictures would push out the lines that wait with them.
        if self._live and time.monotonic() - self._drawn > _REDRAW_INTERVAL:
            self._drawn = time.monotonic()
            with contextlib.suppress(OSError):
                self._live.start()
                self._live.update(panel(status()), refresh=True)

    def close(self) -> None:
        live, self._live = self._live, None
        if live:
            with contextlib.suppress(OSError):
                live.stop()

    def _describe(self, event: RawEvent) -> str | None:
        who = f"replica {event.get('replica')}"
        match event["type"]:
            case "job_started":
                self._job = event
                return "\n".join([*event["description"], f"logs and events: {event['run_dir']}"])
            case "layout":
                return "\n".join(event["description"])
            case "host_joined":
                return f"host {event['host']} has joined"
            case "host_lost":
                return f"host {event['host']} is lost: {event['cause']}"
            case "host_released":
                return f"host {event['host']} is free: {event['reason']}"
            case "quarantined":
                return f"WARNING host {event['host']} is quarantined: {event['reason']}"
            case "slow":
                return f"WARNING {who} takes {event['times']:.1f} times as long as its peers"
            case "injected":
                return f"drill: {event['kind']} at step {event['step']}"
            case "fault" if event["replica"] is None:
                return f"FAULT the {event['process']}: {event['cause']}"
            case "fault":
                after = f"after step {event['step']}" if event["step"] else "at start-up"
                return f"FAULT {who}, rank {event['rank']}, {after}: {event['cause']}"
            case "not_finite":
                where = f"slot {event['slot']} of step {event['step']}"
                return f"FAULT {who}: {where} is not finite and will be computed again"
            case "corrupt":
                return f"FAULT {who}: its state at step {event['step']} fails the checksum vote"
            case "rejoined":
                took = f"{event['seconds']:.1f} s after it went out"
                return f"{who} is back at step {event['step']}, {took}"
            case "restored" if event["finished"]:
                return f"the checkpoint of step {event['step']} already finishes this job"
            case "restored":
                return f"loaded the checkpoint of step {event['step']}"
            case "rewind":
                return f"going back from step {event['from_step']} to step {event['to_step']}"
            case "checkpoint":
                return f"saved the checkpoint of step {event['step']}"
            case "checkpoint_failed":
                return f"WARNING no checkpoint of step {event['step']}: {event['cause']}"
            case "waiting":
                return f"waiting: {event['reason']}"
            case "warning":
                return f"WARNING {event['text']}"
            case "stopping" if not event["signal"]:
                return "stopping after this step, as asked"
            case "stopping":
                return f"{event['signal']}: stopping after this step; once more to stop at once"
        return None

    def _progress(self, event: RawEvent, status: Callable[[], Status]) -> str | None:
        step, steps, shown = event["step"], self._job["steps"], self._shown
        self._tokens += event["tokens"]
        if (
            shown
            and step // self._log_interval == shown["step"] // self._log_interval
            and step != steps
            and event["replicas"] == shown["replicas"]
        ):
            return None
        loss = math.nan if event["loss"] is None else event["loss"]
        line = (
            f"step {step:>{len(str(steps))}}/{steps}  loss {loss:7.4f}  "
            f"replicas {len(event['replicas'])}/{self._job['group_size']}"
        )
        if shown and event["time"] > shown["time"]:
            line += f"  {self._tokens / (event['time'] - shown['time']):,.0f} tokens/s"
            if step != steps:  # The summary has the job's goodput, which counts its shutdown.
                now = status()
                line += f"  goodput {now['goodput']:.1%}  ETA {duration(now['eta_seconds'])}"
        self._shown, self._tokens = event, 0
        return line

    def _summary(self, event: RawEvent, status: Callable[[], Status]) -> str:
        line = (
            f"{event['outcome']} at step {event['step']} of {self._job['steps']} after "
            f"{event['time'] - self._job['time']:.0f} s, with {plural(event['faults'], 'fault')} "
            f"and {plural(event['restarts'], 'restart')}"
        )
        with contextlib.suppress(Exception):  # The rest must be said whatever the status does.
            line += f"; goodput {status()['goodput']:.1%}"
        lines = [line, event["reason"], event["detail"].rstrip()]
        if folder := self._job.get("checkpoint_dir"):
            lines.append(on_disk(event["saved_step"], folder))
        return "\n".join(filter(None, lines))

"""The controller's output: a line for each event that matters, and on a terminal a live panel."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import TextIO

import rich.console
from msgspec import UNSET
from rich.live import Live

from titan_elastic.job import events
from titan_elastic.report.event_text import describe
from titan_elastic.report.formatting import duration, figure, newest_checkpoint, plural, printable
from titan_elastic.report.nonblocking_output import Outlet
from titan_elastic.report.panel import panel
from titan_elastic.report.status import Status

_REDRAW_INTERVAL = 0.5


class Console:
    """Shows one launch as it runs. Errors in writing are passed over, so a closed terminal is safe.

    The status takes time to compute, so the methods take a function that returns it.
    """

    def __init__(self, stream: TextIO, log_interval: int) -> None:
        """Without a live panel, a line of progress is printed every `log_interval` steps."""
        self._stream = stream
        self._log_interval = log_interval
        self._started: events.JobStarted | None = None
        # The replicas that the job counts on.
        self._expected: set[int] = set()
        self._last_printed_step: events.Step | None = None
        self._tokens_since_printed = 0
        # When the panel was last drawn, by `time.monotonic`. 0 forces the next drawing.
        self._drawn_at = 0.0
        self._live = None
        terminal = rich.console.Console(file=stream)
        if stream.isatty() and terminal.is_interactive and "SLURM_JOB_ID" not in os.environ:
            self._live = Live(console=terminal, auto_refresh=False)

    def follow(self, event: events.Event) -> None:
        """Takes note of an event without showing it, as of one from before an adoption."""
        if isinstance(event, events.JobStarted):
            self._started = event
            self._expected = set(range(event.replicas or event.group_size))
        if isinstance(event, events.Resized):
            self._expected = set(event.replicas)

    def show(self, event: events.Event, status: Callable[[], Status]) -> None:
        """Prints the event's line, if it has one. The launch's `JobStarted` must come first."""
        self.follow(event)
        if isinstance(event, events.Step):
            text = None if self._live else self._progress(event, status)
        elif isinstance(event, events.JobEnded):
            self._drawn_at = 0.0
            self.refresh(status)
            self.close()
            text = self._summary(event, status)
        else:
            text = describe(event)
        if text:
            self._print(event.time, text)

    def refresh(self, status: Callable[[], Status]) -> None:
        """Draws the live panel again, if there is one and it is due."""
        if self._drawn_at and isinstance(self._stream, Outlet) and self._stream.is_behind:
            return  # Outdated panels would push the waiting lines out of the stream's buffer.
        if self._live and time.monotonic() - self._drawn_at > _REDRAW_INTERVAL:
            self._drawn_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._live.start()
                self._live.update(panel(status()), refresh=True)

    def close(self) -> None:
        """Ends the live panel. Lines can still be printed."""
        live, self._live = self._live, None
        if live:
            with contextlib.suppress(OSError):
                live.stop()

    def _print(self, at: float, text: str) -> None:
        prefix = time.strftime("%H:%M:%S  ", time.localtime(at))
        line = prefix + printable(text).replace("\n", "\n" + " " * len(prefix))
        with contextlib.suppress(OSError):
            if self._live:
                self._live.console.out(line, highlight=False)
            else:
                print(line, file=self._stream, flush=True)

    def _progress(self, commit: events.Step, status: Callable[[], Status]) -> str | None:
        """Returns a line for the first and last step, each interval and each change of replicas."""
        assert self._started
        step, steps, printed = commit.step, self._started.steps, self._last_printed_step
        self._tokens_since_printed += commit.tokens
        if (
            printed
            and step // self._log_interval == printed.step // self._log_interval
            and step != steps
            and commit.replicas == printed.replicas
        ):
            return None
        loss = math.nan if commit.loss is None else commit.loss
        line = (
            f"step {step:>{len(str(steps))}}/{steps}  loss {loss:7.4f}  "
            f"replicas {len(commit.replicas)}/{len(self._expected.union(commit.replicas))}"
        )
        if commit.grad_norm is not UNSET:
            line += f"  grad norm {figure(commit.grad_norm, '.4g')}"
        if commit.learning_rate is not UNSET:
            line += f"  lr {figure(commit.learning_rate, '.3g')}"
        if printed and commit.time > printed.time:
            line += f"  {self._tokens_since_printed / (commit.time - printed.time):,.0f} tokens/s"
            if step != steps:  # The summary has the job's goodput, which counts its shutdown.
                now = status()
                line += f"  goodput {now['goodput']:.1%}  ETA {duration(now['eta_seconds'])}"
        self._last_printed_step, self._tokens_since_printed = commit, 0
        return line

    def _summary(self, ended: events.JobEnded, status: Callable[[], Status]) -> str:
        assert self._started
        line = (
            f"{ended.outcome} at step {ended.step} of {self._started.steps} after "
            f"{ended.time - self._started.time:.0f} s, with {plural(ended.faults, 'fault')} "
            f"and {plural(ended.restarts, 'restart')}"
        )
        with contextlib.suppress(Exception):  # The rest must be printed even if the status fails.
            line += f"; goodput {status()['goodput']:.1%}"
        lines = [line, ended.reason, ended.detail.rstrip()]
        if (folder := self._started.checkpoint_dir) and ended.saved_step is not UNSET:
            lines.append(newest_checkpoint(ended.saved_step, folder))
        return "\n".join(filter(None, lines))

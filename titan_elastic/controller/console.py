"""Tells the story of a job in plain lines, one for each event that matters."""

import contextlib
import re
import time
from typing import TextIO

from titan_elastic.events import Event

# An exception's message must not be able to move the cursor or recolour the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class Console:
    def __init__(self, stream: TextIO, log_interval: int) -> None:
        self._stream = stream
        self._log_interval = log_interval
        self._job: Event = {}
        self._shown: Event | None = None
        self._tokens = 0

    def show(self, event: Event) -> None:
        if text := self._describe(event):
            clock = time.strftime("%H:%M:%S", time.localtime(event["time"]))
            text = _CONTROL_CHARACTERS.sub("?", text).replace("\n", "\n" + " " * 10)
            with contextlib.suppress(OSError):  # A closed terminal must not end the job.
                print(f"{clock}  {text}", file=self._stream, flush=True)

    def _describe(self, event: Event) -> str | None:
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
            case "step":
                return self._progress(event)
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
            case "stopping":
                return f"{event['signal']}: stopping after this step; once more to stop at once"
            case "job_ended":
                return self._summary(event)
        return None

    def _progress(self, event: Event) -> str | None:
        step, steps, shown = event["step"], self._job["steps"], self._shown
        self._tokens += event["tokens"]
        if (
            shown
            and step // self._log_interval == shown["step"] // self._log_interval
            and step != steps
            and event["replicas"] == shown["replicas"]
        ):
            return None
        line = (
            f"step {step:>{len(str(steps))}}/{steps}  loss {event['loss']:7.4f}  "
            f"replicas {len(event['replicas'])}/{self._job['group_size']}"
        )
        if shown and event["time"] > shown["time"]:
            line += f"  {self._tokens / (event['time'] - shown['time']):,.0f} tokens/s"
        self._shown, self._tokens = event, 0
        return line

    def _summary(self, event: Event) -> str:
        line = (
            f"{event['outcome']} at step {event['step']} of {self._job['steps']} after "
            f"{event['time'] - self._job['time']:.0f} s, with {_plural(event['faults'], 'fault')} "
            f"and {_plural(event['restarts'], 'restart')}"
        )
        return "\n".join(filter(None, [line, event["reason"], event["detail"].rstrip()]))

"""Draws a job's status on a terminal, for the controller and for `titan-elastic status`.

All text goes through rich's `Text`, so that none of the user's is read as markup.
"""

import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from titan_elastic.report.formatting import (
    duration,
    label,
    moment,
    origin,
    plural,
    printable,
    progress,
)
from titan_elastic.report.status import CONTROLLER_DEAD, CONTROLLER_SILENT, Status

# With more replicas than this a live panel draws a symbol for each, and lists the troubled ones.
_MOST_ROWS = 4
_SYMBOLS = {"training": "●", "down": "✕", "starting": "○", "healing": "◐"}
_STYLES = {
    **dict.fromkeys(["training", "finished"], "green"),
    **dict.fromkeys(["starting", "healing", "degraded", "busy", "waiting", "stopping"], "yellow"),
    **dict.fromkeys(["down", "failed", CONTROLLER_DEAD, CONTROLLER_SILENT], "red"),
}


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)).replace("\n", " "), style)


def _state(state: str) -> Text:
    return _text(state, f"bold {_STYLES.get(state, 'default')}")


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False, header_style="dim")


def _figures(status: Status) -> Iterator[RenderableType]:
    loss, rate, last = status["loss"], status["tokens_per_second"], status["last_step_time"]
    saved = status["checkpoint_step"]
    headline = [f"  step {progress(status)}"]
    if last:
        headline.append(f"{duration(max(0, time.time() - last))} ago")
    yield Text.assemble(_state(status["state"]), ", ".join(headline))
    figures = {
        "loss": "-" if loss is None else f"{loss:.4f}",
        "tokens/s": "-" if rate is None else f"{rate:,.0f}",
        "goodput": f"{status['goodput']:.1%}",
        "ETA": duration(status["eta_seconds"]),
        "checkpoint": "none" if saved is None else f"step {saved:,}",
    }
    table = _table(*figures)
    table.add_row(*figures.values())
    # A bare bar does not end its line.
    yield Padding(ProgressBar(status["steps"], status["step"], complete_style="blue"), 0)
    yield table
    if watched := _optimizer_figures(status):
        yield _text(watched)
    if status["reason"]:
        yield _text(status["reason"], "yellow")
    if status["checkpoint_error"]:
        yield _text(f"the last checkpoint failed: {status['checkpoint_error']}", "red")
    if host := status["interim_controller"]:
        text = f"An interim controller runs on {host}. Launch the same command to adopt the job."
        yield _text(text, "yellow")
    if status["state"] == CONTROLLER_DEAD:
        yield Text("The log ends without an ending. Launch the same command to resume.", "red")
    if lost := list(status["lost_seconds"].items())[:3]:
        yield _text(
            "lost: " + ", ".join(f"{label(cause)} {duration(s)}" for cause, s in lost), "dim"
        )


def _optimizer_figures(status: Status) -> str:
    names = {
        "learning_rate": "lr {learning_rate:.3g}",
        "grad_norm": "grad norm {grad_norm:.4g}",
        "validation_loss": "validation loss {validation_loss:.4f} at step {validation_step:,}",
    }
    parts = [text.format(**status) for key, text in names.items() if status[key] is not None]
    if skipped := status["skipped_batches"]:
        parts.append(f"skipped batches {skipped}")
    if spikes := status["spikes"]:
        parts.append(f"spikes {spikes}")
    return ", ".join(parts)


def _replicas(status: Status, in_full: bool) -> Iterator[RenderableType]:
    replicas = status["replicas"]
    alive = f"{status['replicas_alive']} of {plural(len(replicas), 'replica')} training"
    if status["replicas_wanted"] != len(replicas):
        alive += f", {status['replicas_wanted']} wanted"
    yield Text(f"\n{alive}, {plural(status['restarts'], 'restart')}", "bold")
    if len(replicas) > _MOST_ROWS and not in_full:
        symbols = Text()
        for replica in replicas:
            symbols.append(_SYMBOLS.get(replica["state"], "·"), _STYLES.get(replica["state"]))
            if replica["replica"] % 8 == 7:
                symbols.append(" ")
        yield symbols
        troubled = [r for r in replicas if r["restarts"] or r["state"] != "training"]
        troubled.sort(key=lambda r: (r["state"] == "training", -r["restarts"]))
        replicas = troubled[:_MOST_ROWS]
    table = _table("replica", "state", "restarts", "hosts")
    for replica in replicas:
        number, restarts, hosts = replica["replica"], replica["restarts"], replica["hosts"]
        table.add_row(str(number), _state(replica["state"]), str(restarts), _text(" ".join(hosts)))
    if replicas:
        yield table
    if status["spare_hosts"]:
        yield _text(f"spare hosts: {' '.join(status['spare_hosts'])}")
    quarantined = list(status["quarantined"].items())
    for host, reason in quarantined if in_full else quarantined[-3:]:
        yield _text(f"quarantined: {host}: {reason}", "yellow")


def _faults(status: Status, in_full: bool) -> Iterator[RenderableType]:
    yield Text(f"\n{plural(status['faults'], 'fault')}", "bold")
    for fault in status["latest_faults"][0 if in_full else -3 :]:
        kind = label(fault["kind"]) + (" (drill)" if fault["drill"] else "")
        yield Text.assemble(
            _text(f"{moment(fault['time'])}  ", "dim"),
            _text(kind, "red"),
            _text(f"  {origin(fault)}  cost {duration(fault['lost_seconds'])}"),
        )
        cause = _text(f"  {fault['cause']}")
        cause.no_wrap, cause.overflow = not in_full, "ellipsis"
        yield cause
        if in_full and (places := ", ".join(filter(None, [fault["location"], fault["log"]]))):
            yield _text(f"  {places}", "dim")


def panel(status: Status, in_full: bool = False) -> Panel:
    """Returns the status as a panel. Unless `in_full`, it is cut down to fit on one screen."""
    parts = Group(*_figures(status), *_replicas(status, in_full), *_faults(status, in_full))
    return Panel(parts, title=_text(status["name"], "bold"), title_align="left")

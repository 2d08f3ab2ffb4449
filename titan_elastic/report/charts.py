"""Draws the report's charts as inline SVG. The page does not escape them, so they must hold no
text of the user's.
"""

import io
from array import array
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from titan_elastic.job.event_file import read_events
from titan_elastic.job.events import Step, Validation
from titan_elastic.report.formatting import duration, label
from titan_elastic.report.goodput import TRAINING
from titan_elastic.report.history import JobHistory
from titan_elastic.report.launch_history import ReplicaState

_WIDTH_INCHES = 10
_MOST_POINTS = 1500
_BLUE, _ORANGE, _RED, _GREY, _GREEN = "#2a78d6", "#e08a00", "#d03b3b", "#8a8a85", "#1a8a5a"
_PURPLE = "#8a4fc7"
# In the order of drawing, so that what is short and bad ends up on top.
_STATE_COLOURS = {
    ReplicaState.TRAINING: "#bcd6f5",
    ReplicaState.STARTING: _ORANGE,
    ReplicaState.HEALING: _GREEN,
    ReplicaState.DOWN: _RED,
}
_UNITS = ("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)


@dataclass
class Curve:
    """Steps in rising order, and a figure for each, which may be NaN."""

    steps: np.ndarray
    values: np.ndarray


@dataclass
class Curves:
    """A run's figures by step. Those of steps that were undone are left out."""

    loss: Curve
    validation: Curve
    learning_rate: Curve
    grad_norm: Curve


def read_curves(run_dir: Path) -> Curves:
    steps, columns = array("q"), (array("d"), array("d"), array("d"))
    validations: dict[int, float] = {}
    for event in read_events(run_dir):
        if isinstance(event, Step):
            if steps and steps[-1] >= event.step:  # The job has gone back.
                kept = bisect_left(steps, event.step)
                for column in steps, *columns:
                    del column[kept:]
                validations = {at: loss for at, loss in validations.items() if at < event.step}
            steps.append(event.step)
            figures = event.loss, event.learning_rate, event.grad_norm
            for values, value in zip(columns, figures, strict=True):
                values.append(value if isinstance(value, float) else np.nan)
        elif isinstance(event, Validation):
            validations[event.step] = np.nan if event.loss is None else event.loss
    loss, rate, norm = (Curve(np.array(steps), np.array(values)) for values in columns)
    validation = Curve(np.array(list(validations)), np.array(list(validations.values())))
    return Curves(loss, validation, rate, norm)


def _axes(height: float) -> Axes:
    axes = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        axes.figure.figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _draw(axes: Axes, curve: Curve, name: str, colour: str, style: str) -> None:
    """Draws a curve. A long one is cut into stretches, each drawn as its mean and its range."""
    if len(curve.steps) <= _MOST_POINTS:
        axes.plot(curve.steps, curve.values, style, color=colour, label=name)
        return
    starts = np.linspace(0, len(curve.steps), _MOST_POINTS, endpoint=False, dtype=int)
    low, high = np.fmin.reduceat(curve.values, starts), np.fmax.reduceat(curve.values, starts)
    mean = np.add.reduceat(curve.values, starts) / np.diff([*starts, len(curve.steps)])
    axes.fill_between(curve.steps[starts], low, high, color=colour, alpha=0.2, linewidth=0)
    axes.plot(curve.steps[starts], mean, style, color=colour, label=name)


def step_chart(curves: Curves, other: Curve | None, faults: list[int], spikes: list[int]) -> str:
    """Returns the loss, with another run's if given, above each other figure that the log has."""
    known = {"gradient norm": curves.grad_norm, "learning rate": curves.learning_rate}
    known = {name: curve for name, curve in known.items() if not np.isnan(curve.values).all()}
    heights = [3, *[1.2] * len(known)]
    figure = Figure(figsize=(_WIDTH_INCHES, sum(heights)), layout="constrained")
    rows = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    _draw(rows[0], curves.loss, "this run", _BLUE, "-")
    if len(curves.validation.steps):
        _draw(rows[0], curves.validation, "validation", _GREEN, ".-")
    if other:
        _draw(rows[0], other, "the other run", _ORANGE, "--")
    for axes, curve in zip(rows[1:], known.values(), strict=True):
        _draw(axes, curve, "", _BLUE, "-")
    for axes, name in zip(rows, ["loss", *known], strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(ylabel=name, gid=name.replace(" ", "-"))
        for steps, colour, what in (faults, _RED, "fault"), (spikes, _PURPLE, "spike"):
            if steps:
                height, along_x = 1 if len(steps) <= 30 else 0.05, axes.get_xaxis_transform()
                axes.vlines(steps, 0, height, colour, linewidth=0.8, transform=along_x, label=what)
    figure.align_ylabels()
    rows[-1].set(xlabel="step")
    rows[-1].xaxis.set_major_formatter("{x:,.0f}")
    rows[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(rows[0])


def timeline_chart(history: JobHistory, end: float) -> str:
    """Returns the chart of each replica's states, from the first launch until `end`."""
    start = history.launches[0].started.time
    unit, unit_seconds = next((u for u in _UNITS if end - start > 3 * u[1]), _UNITS[-1])
    boxes = defaultdict(list)
    for launch in history.launches:
        until = end if launch is history.current else launch.last_event_at
        for row, replica in enumerate(launch.replicas):
            ends = [*(at for at, _ in replica.states[1:]), until]
            for (begin, state), finish in zip(replica.states, ends, strict=True):
                left, right = (begin - start) / unit_seconds, (finish - start) / unit_seconds
                top, bottom = row - 0.4, row + 0.4
                # Every replica is down for a moment at the launch, which is not worth a box.
                if begin > launch.started.time or finish - begin > 1:
                    boxes[state].append(
                        [(left, top), (right, top), (right, bottom), (left, bottom)]
                    )
    rows = max(len(launch.replicas) for launch in history.launches)
    axes = _axes(min(1.1 + 0.3 * rows, 2.5 + 0.07 * rows, 12))
    for state, colour in _STATE_COLOURS.items():
        # The edge keeps a second visible in a month.
        edge = 0 if state is ReplicaState.TRAINING else 0.7
        axes.add_collection(PolyCollection(boxes[state], color=colour, linewidth=edge, label=state))
    axes.set(xlim=(0, max(end - start, 1) / unit_seconds), ylim=(rows - 0.5, -0.5))
    axes.set(xlabel=f"{unit} since the launch", ylabel="replica")
    axes.yaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    return _svg(axes)


def time_chart(seconds_by_cause: dict[str, float]) -> str:
    """Returns the bar chart of where the time went."""
    wall = sum(seconds_by_cause.values()) or 1
    axes = _axes(0.3 + 0.28 * len(seconds_by_cause))
    colours = [_BLUE if cause == TRAINING else _GREY for cause in seconds_by_cause]
    causes = list(map(label, seconds_by_cause))
    bars = axes.barh(causes, list(seconds_by_cause.values()), 0.65, color=colours)
    labels = [f"{duration(s)}, {s / wall:.1%}" for s in seconds_by_cause.values()]
    axes.bar_label(bars, labels, padding=4)
    axes.margins(x=0.2)
    axes.invert_yaxis()
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
    return _svg(axes)

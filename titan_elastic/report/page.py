"""The run report: one HTML file with no scripts, and nothing to fetch."""

from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from titan_elastic.config import ConfigError
from titan_elastic.job.event_file import FILE_NAME
from titan_elastic.report import charts, formatting
from titan_elastic.report.history import JobHistory, read_history
from titan_elastic.report.status import describe, status_of

# These keep the page under 10 MB.
_LISTED_FAULTS = 2000
_DETAIL_BYTES = 5_000_000
_CAUSE_CHARACTERS = 500


def write_page(run_dir: Path, output: Path, other_dir: Path | None = None) -> None:
    if output.name == FILE_NAME:
        raise ConfigError(f"--output {output} would overwrite an event log")
    story, curve = read_history(run_dir), charts.read_curve(run_dir)
    other_curve = comparison = None
    if other_dir:
        other, other_curve = read_history(other_dir), charts.read_curve(other_dir)
        comparison = _compare(story, other, curve, other_curve)
    status, incidents = status_of(story), story.incidents
    listed = incidents[-_LISTED_FAULTS:]
    room = _DETAIL_BYTES // max(1, sum(bool(incident.detail) for incident, _ in listed))
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters.update(
        duration=formatting.duration, moment=formatting.moment, culprit=formatting.culprit
    )
    environment.filters["progress"] = formatting.progress
    page = environment.get_template("page.html").render(
        status=status,
        launch=story.current,
        first_number=len(incidents) - len(listed) + 1,
        faults=[
            describe(incident, cost)
            | {"cause": incident.cause[:_CAUSE_CHARACTERS], "detail": _fit(incident.detail, room)}
            for incident, cost in listed
        ],
        comparison=comparison,
        loss_chart=charts.loss_chart(curve, other_curve, [each.step for each, _ in incidents]),
        timeline_chart=charts.timeline_chart(story, story.end),
        time_chart=charts.time_chart(
            {"training": status["training_seconds"], **status["lost_seconds"]}
        ),
    )
    try:
        output.write_text(formatting.printable(page), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}") from None


def _fit(detail: str, room: int) -> str:
    """Cuts the middle out: a traceback has its news at the end, and a stack dump at the start."""
    size = len(escape(detail).encode(errors="replace"))
    if size <= room:
        return detail
    half = len(detail) * room // size // 2
    return f"{detail[:half]}\n[cut; the rest is in {FILE_NAME}]\n{detail[len(detail) - half :]}"


def _compare(
    story: JobHistory, other: JobHistory, curve: charts.Curve, other_curve: charts.Curve
) -> dict[str, object]:
    ours, theirs = ((each.current.ended or {}).get("checksum") for each in (story, other))
    if ours is None or theirs is None:
        verdict = "cannot be compared: a run has not finished"
    elif ours == theirs:
        verdict = "match"
    elif story.current.ranks != other.current.ranks:
        verdict = "cannot be compared: the replicas are of different sizes"
    else:
        verdict = "differ"
    _, here, there = np.intersect1d(curve.steps, other_curve.steps, return_indices=True)
    gaps = np.abs(curve.losses[here] - other_curve.losses[there])
    return {
        "run_dir": other.current.started["run_dir"],
        "verdict": verdict,
        "steps": len(gaps),
        "largest_gap": float(np.fmax.reduce(gaps, initial=0)),
    }

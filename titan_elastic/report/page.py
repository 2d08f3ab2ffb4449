"""Writes the report on a run: one HTML file that has no scripts and fetches nothing."""

from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from titan_elastic.config import ConfigError
from titan_elastic.job.event_file import FILE_NAME
from titan_elastic.report import charts, formatting, tables
from titan_elastic.report.history import JobHistory, read_history
from titan_elastic.report.status import describe_incident, status_of

# These keep the page under 10 MB.
_LISTED_FAULTS = 2000
_DETAIL_BYTES = 5_000_000
_CAUSE_CHARACTERS = 500


def write_page(run_dir: Path, output: Path, other_dir: Path | None = None) -> None:
    """Writes the report to `output`, with a comparison to the run in `other_dir` if given.

    Raises `ConfigError` if a log cannot be read or the page cannot be written.
    """
    if output.name == FILE_NAME:
        raise ConfigError(f"--output {output} would overwrite an event log")
    history, curves = read_history(run_dir), charts.read_curves(run_dir)
    other_curve = comparison = None
    if other_dir:
        other, other_curve = read_history(other_dir), charts.read_curves(other_dir).loss
        comparison = _compare(history, other, curves.loss, other_curve)
    status, incidents = status_of(history), history.incidents
    listed = incidents[-_LISTED_FAULTS:]
    most_bytes = _DETAIL_BYTES // max(1, sum(bool(incident.detail) for incident, _ in listed))
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters.update(
        duration=formatting.duration, moment=formatting.moment, origin=formatting.origin
    )
    environment.filters.update(progress=formatting.progress, label=formatting.label)
    page = environment.get_template("page.html").render(
        status=status,
        launch=history.current,
        first_number=len(incidents) - len(listed) + 1,
        faults=[
            describe_incident(incident, cost)
            | {
                "cause": incident.cause[:_CAUSE_CHARACTERS],
                "detail": _shorten(incident.detail, most_bytes),
            }
            for incident, cost in listed
        ],
        comparison=comparison,
        checkpoints=tables.checkpoints(history),
        warnings=tables.warnings(history),
        launches=tables.launches(history),
        step_chart=charts.step_chart(
            curves,
            other_curve,
            faults=[each.step for each, _ in incidents],
            spikes=[step for each in history.launches for step in each.spikes],
        ),
        timeline_chart=charts.timeline_chart(history, history.end),
        time_chart=charts.time_chart(
            {"training": status["training_seconds"], **status["lost_seconds"]}
        ),
    )
    try:
        output.write_text(formatting.printable(page), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}") from None


def _shorten(detail: str, most_bytes: int) -> str:
    """Returns the text cut to about `most_bytes` of HTML.

    The middle goes, since a traceback matters most at its end and a stack dump at its start.
    """
    size = len(escape(detail).encode(errors="replace"))
    if size <= most_bytes:
        return detail
    half = len(detail) * most_bytes // size // 2
    return f"{detail[:half]}\n[cut; the rest is in {FILE_NAME}]\n{detail[len(detail) - half :]}"


def _compare(
    history: JobHistory, other: JobHistory, curve: charts.Curve, other_curve: charts.Curve
) -> dict[str, object]:
    """Returns what the page says of two runs' final weights and losses."""
    endings = history.current.ended, other.current.ended
    ours, theirs = (ended.checksum if ended else None for ended in endings)
    if ours is None or theirs is None:
        verdict = "cannot be compared: a run has not finished"
    elif len({ended.checksum_version for ended in endings if ended}) > 1:
        verdict = "cannot be compared: the runs' releases have different checksums"
    elif ours == theirs:
        verdict = "match"
    elif history.current.ranks != other.current.ranks:
        verdict = "cannot be compared: the replicas are of different sizes"
    else:
        verdict = "differ"
    _, here, there = np.intersect1d(curve.steps, other_curve.steps, return_indices=True)
    gaps = np.abs(curve.values[here] - other_curve.values[there])
    return {
        "run_dir": other.current.started.run_dir,
        "verdict": verdict,
        "steps": len(gaps),
        "largest_gap": float(np.fmax.reduce(gaps, initial=0)),
    }

"""The logs that releases wrote give the status that those releases gave, and a report."""

import html
import json
import runpy
import sys

import pytest
from pinned_runs import PINS, read_lines

from titan_elastic.job.event_file import read_events

LOGS = [pin / scenario for pin in PINS for scenario in ("local", "cluster")]
each_log = pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.parent.name} {log.name}")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a `titan-elastic` command in this process, and returns its output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["titan-elastic", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            runpy.run_module("titan_elastic", run_name="__main__")
        assert exit.value.code == 0
        return capsys.readouterr().out

    return run


def assert_includes(new, old, where):
    """Objects may have gained keys. Everything else is equal, and numbers up to rounding."""
    if isinstance(old, dict):
        assert new.keys() >= old.keys(), where
        for key in old:
            assert_includes(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_includes(*pair, f"{where}[{index}]")
    elif isinstance(old, float):
        assert new == pytest.approx(old, rel=0, abs=1e-5), where
    else:
        assert (type(new), new) == (type(old), old), where


@each_log
def test_no_event_is_passed_over(log):
    """The reader drops what it cannot decode in silence, and no command shows that."""
    written = read_lines(log / "events.jsonl")
    assert [event.time for event in read_events(log)] == [event["time"] for event in written]


@each_log
def test_the_status_is_what_the_release_gave(log, command, tmp_path):
    lines = (log / "events.jsonl").read_text().splitlines(keepends=True)
    statuses = json.loads((log / "status_by_line_count.json").read_text())
    assert str(len(lines)) in statuses
    for count, released in statuses.items():
        (tmp_path / "events.jsonl").write_text("".join(lines[: int(count)]))
        status = json.loads(command("status", tmp_path, "--json", "--watch"))
        assert_includes(status, released, f"status of {count} lines")
        assert released["state"] in command("status", tmp_path)


@each_log
def test_the_report_shows_every_fault(log, command, tmp_path):
    command("report", log, "--output", tmp_path / "page.html", "--compare", LOGS[0])
    page = html.unescape((tmp_path / "page.html").read_text())
    causes = {e["cause"] for e in read_lines(log / "events.jsonl") if e["type"] == "fault"}
    assert causes
    assert [cause for cause in causes if cause not in page] == []

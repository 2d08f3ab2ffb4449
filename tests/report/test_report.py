"""The readers of the event log, on logs that are written here. Real runs are read elsewhere."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from rich.console import Console

from benchmarks.long_log import write_log
from titan_elastic.config import ConfigError
from titan_elastic.job.checkpoint_index import MANIFEST, CheckpointManifest
from titan_elastic.job.event_file import read_events
from titan_elastic.report.history import JobHistory, history_of, read_history
from titan_elastic.report.page import write_page
from titan_elastic.report.panel import panel
from titan_elastic.report.prometheus import Exporter
from titan_elastic.report.status import status_of

MARKUP = "<script>document.title='x'</script><img src=http://127.0.0.1:9/> [bold red]$^$[/x] {{1}}"


class Log:
    """Two replicas whose steps take a second."""

    def __init__(self, folder):
        self.folder, self.now, self.term = folder, 0.0, 1
        self.launch()

    def write(self, type, after=0.0, **fields):
        self.now += after
        with (self.folder / "events.jsonl").open("a") as file:
            print(json.dumps({"v": 1, "time": self.now, "type": type, **fields}), file=file)

    def launch(self, after=0.0, **more):
        self.step, self.present = 0, [0, 1]
        job = {"pid": 1, "ranks": 1, "run_dir": "r", "description": [], "name": MARKUP}
        self.write("job_started", after, group_size=2, steps=1000, **job, **more)
        for replica in 0, 1:
            self.write("replica_started", replica=replica, pids=[1], hosts=[f"h{replica}"])

    def steps(self, count, seconds=1.0, replicas=(0, 1), slots=(0, 1), **more):
        self.term += list(replicas) != self.present
        self.present = list(replicas)
        for self.step in range(self.step + 1, self.step + 1 + count):  # noqa: B020
            fields = {"term": self.term, "loss": 1.0, "tokens": 50 * len(slots), "slots": slots}
            fields |= more
            self.write("step", seconds, step=self.step, lineage="", replicas=replicas, **fields)

    def fault(self, replica, kind, cause="why", after=0.0, **more):
        fields = {"process": "trainer", "host": f"h{replica}", "rank": 3, "detail": "", **more}
        self.write(
            "fault", after, replica=replica, step=self.step, kind=kind, cause=cause, **fields
        )
        self.write("replica_started", replica=replica, pids=[2], hosts=[f"h{replica}"])

    def heal(self, replica):
        self.write("healed", replica=replica, step=self.step, donors=[0], seconds=0.0)

    def status(self):
        return status_of(read_history(self.folder))


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path)
    log.steps(1, seconds=5)
    log.steps(20)
    return log


def test_a_kill_and_its_echoes_are_one_incident_with_its_times_and_its_cost(log):
    log.write("regroup", 0.5, replica=0, step=22, cause="Connection reset by peer")
    log.fault(1, "signal", after=0.1, detect_seconds=0.1)
    log.steps(1, seconds=1.4, replicas=[0])
    log.steps(3, replicas=[0], slots=[0])
    log.heal(1)
    log.steps(30)

    status = log.status()
    [fault] = status["latest_faults"]
    assert (fault["kind"], fault["replicas"], fault["rank"], fault["host"]) == (
        "signal",
        [1],
        3,
        "h1",
    )
    times = [fault[f"{key}_seconds"] for key in ("detect", "regroup", "rejoin", "lost")]
    assert times == pytest.approx([0.1, 1.5, 5.5, 2.5])
    assert status["lost_seconds"] == pytest.approx({"start-up": 4, "signal": 2.5})
    assert (status["restarts"], status["tokens_per_second"]) == (1, pytest.approx(100))


def test_a_freeze_is_charged_from_when_the_others_went_on_without_it(log):
    log.steps(1, seconds=3, replicas=[1])
    log.steps(4, seconds=2, replicas=[1])
    log.fault(0, "hang", detect_seconds=10.5)
    log.heal(0)
    log.steps(9)

    [fault] = log.status()["latest_faults"]
    assert (fault["kind"], fault["lost_seconds"]) == ("hang", pytest.approx(6))
    assert (fault["detect_seconds"], fault["regroup_seconds"]) == pytest.approx((10.5, 2.5))


def test_an_error_that_repeats_is_one_incident_and_a_lone_failed_transfer_is_another(log):
    log.write("regroup", replica=1, step=22, cause="timed out")
    log.steps(5)
    for replica in 1, 0, 1:
        log.fault(replica, "exception", "ValueError: bad row")

    faults = [(f["kind"], f["replicas"], f["echoes"]) for f in log.status()["latest_faults"]]
    assert faults == [("communicator", [1], 0), ("user code", [1, 0], 2)]


def test_the_series_of_faults_add_up_to_their_number(log):
    log.fault(0, "signal")
    log.fault(1, "hang")
    with contextlib.closing(Exporter("127.0.0.1", 0)) as exporter:
        exporter.status = log.status()
        samples = [sample for metric in exporter.collect() for sample in metric.samples]

    faults = {s.labels["cause"]: s.value for s in samples if s.name == "titan_elastic_faults_total"}
    assert (faults["signal"], faults["hang"], faults["exit"], sum(faults.values())) == (1, 1, 0, 2)


def test_a_resumed_job_counts_the_wait_and_the_steps_done_again_but_a_new_one_does_not(log):
    log.launch(after=100)
    log.write("restored", replica=0, step=15, finished=False)
    log.step = 15
    log.steps(10)
    lost = {"between launches": 100, "steps done again": 6, "start-up": 4}
    assert log.status()["lost_seconds"] == pytest.approx(lost)

    log.launch(after=100)
    log.steps(10)
    assert (log.status()["wall_seconds"], log.status()["goodput"]) == pytest.approx((10, 1))


def test_a_larger_batch_is_no_loss_of_time_and_the_eta_allows_for_the_next(tmp_path):
    log = Log(tmp_path)
    log.launch(batch_ramp=[[1, 2], [11, 200], [901, 400]])
    log.steps(10, tokens=100)
    log.steps(10, seconds=100, tokens=10_000)
    log.fault(1, "signal")
    log.steps(1, seconds=103, replicas=[0], tokens=10_000)
    log.heal(1)
    log.steps(4, seconds=100, tokens=10_000)
    history = history_of(list(read_events(tmp_path)))
    with mock.patch("time.time", lambda: log.now):
        status = status_of(history)

    assert status["lost_seconds"] == pytest.approx({"signal": 3})
    assert status["tokens_per_second"] == pytest.approx(100, rel=0.01)
    assert status["eta_seconds"] == pytest.approx(875 * 100 + 100 * 200, rel=0.01)


def test_a_fault_in_the_last_steps_is_not_blamed_for_the_shutdown(log):
    log.fault(1, "signal")
    log.steps(1, seconds=2, replicas=[0])
    ending = {"faults": 1, "restarts": 1, "checksum": 1, "reason": "", "detail": ""}
    log.write("job_ended", 30, outcome="finished", step=22, **ending)
    lost = {"shutting down": 30, "start-up": 4, "signal": 1}
    assert log.status()["lost_seconds"] == pytest.approx(lost)


def test_a_silent_host_is_one_incident_and_never_a_spare(log):
    for host in "h0", "h1":
        log.write("host_joined", host=host)
    log.steps(2, seconds=2, replicas=[0])
    assert read_history(log.folder).current.spare_hosts == []
    log.write("host_lost", host="h1", cause="silence")
    log.fault(1, "host lost", detect_seconds=4)
    assert [(f["kind"], f["replicas"]) for f in log.status()["latest_faults"]] == [
        ("host lost", [1])
    ]


def test_a_wait_with_no_fault_is_not_training_and_a_failed_checkpoint_shows(log):
    log.write("checkpoint", replica=0, step=20, seconds=0)
    log.write("waiting", reason="only 1 of the 2 replicas")
    log.steps(1, seconds=601)
    log.write("checkpoint_failed", replica=0, step=22, cause="disk full", final=False)

    status = log.status()
    assert status["lost_seconds"]["waiting"] == pytest.approx(600)
    assert (status["checkpoint_step"], status["checkpoint_error"]) == (20, "disk full")


def test_an_hour_between_two_steps_is_not_training(log):
    for _ in range(2):
        log.steps(500)
        log.steps(1, seconds=3601)
    log.steps(500)
    assert log.status()["lost_seconds"] == pytest.approx({"start-up": 4, "no progress": 7200})


def test_steps_that_a_paused_controller_logs_late_keep_their_pace(log):
    log.write("stopping", after=15, signal=None)
    log.now -= 15
    log.steps(20)
    assert log.status()["tokens_per_second"] == pytest.approx(100)


def test_a_checkpoint_that_was_saved_without_the_controller_shows(log, tmp_path):
    log.launch(checkpoint_dir=str(tmp_path / "saved"))
    log.steps(12)
    log.write("checkpoint", replica=0, step=10, seconds=0)
    assert log.status()["checkpoint_step"] is None  # It has been deleted since.
    (tmp_path / "saved" / "step-13").mkdir(parents=True)
    (tmp_path / "saved" / "step-13" / ".metadata").write_text("metadata")
    assert log.status()["checkpoint_step"] == 13
    counts = {"step": 14, "faults": 0, "restarts": 0, "checksum": None}
    log.write("job_ended", outcome="stopped", reason="", detail="", saved_step=14, **counts)
    assert log.status()["checkpoint_step"] == 14


@pytest.mark.parametrize("lines", [1, 10])
def test_a_log_whose_beginning_is_gone_tells_the_rest(log, lines):
    log.fault(1, "signal")
    path = log.folder / "events.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[lines:]))

    status = log.status()
    assert (status["step"], status["steps"], status["faults"]) == (21, None, 1)
    assert (len(status["replicas"]), status["tokens_per_second"]) == (2, pytest.approx(100))
    Console().print(panel(status))
    write_page(log.folder, log.folder / "page.html")
    assert "<dd>21</dd>" in (log.folder / "page.html").read_text()


def test_junk_between_the_events_changes_nothing(log):
    path, event = log.folder / "events.jsonl", b'{"v": 1, "time": 5, "type": %s}'
    before = log.status()
    junk = [b"42", b"null", b"[]", b"{}", b"\xff\0", b"[" * 9999, b'{"v": "x", "type": "y"}']
    junk += [b'{"v": 1, "time": NaN, "type": "x"}', event % b"[]", event % b'"x", "replica": 7']
    junk += [event % b'"resized", "wanted": 1, "replicas": %s' % n for n in (b"[]", b"[-1]")]
    junk += [event % f'"{kind}"'.encode() for kind in ("step", "fault", "job_started", "job_ended")]
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join(each for line in lines for each in (*junk, line)))

    assert log.status() == before
    write_page(log.folder, log.folder / "page.html")
    assert "21 of 1,000" in (log.folder / "page.html").read_text()


def test_a_smaller_job_loses_no_time_and_a_resize_is_no_fault(log):
    log.write("resized", wanted=1, replicas=[0])
    log.steps(1)  # The retiring replica's last.
    log.steps(1, seconds=2.5, replicas=[0])
    log.steps(30, seconds=2, replicas=[0])
    log.write("resized", wanted=4, replicas=[0, 1, 2, 3])
    for replica in 1, 2, 3:
        log.write("replica_started", replica=replica, pids=[3], hosts=[f"h{replica}"])
    log.steps(5, seconds=2, replicas=[0])
    log.heal(1)
    log.steps(1, seconds=3, replicas=[0, 1, 2, 3])
    log.steps(30, seconds=0.5, replicas=[0, 1, 2, 3])
    log.fault(3, "signal")
    log.steps(4, replicas=[0, 1, 2])
    log.heal(3)
    log.steps(9, seconds=0.5, replicas=[0, 1, 2, 3])

    status = log.status()
    assert status["lost_seconds"] == pytest.approx({"start-up": 4, "resizing": 3, "signal": 2})
    assert (status["faults"], status["restarts"], status["replicas_wanted"]) == (1, 1, 4)
    write_page(log.folder, log.folder / "page.html")
    assert '<dd id="replicas">4</dd>' in (log.folder / "page.html").read_text()


def test_a_fault_costs_nothing_more_once_a_spare_does_the_replicas_work(log):
    log.write("resized", wanted=2, replicas=[0, 1, 2])
    log.steps(20, seconds=0.75, replicas=[0, 1, 2])
    log.fault(1, "host lost")
    log.write("resized", wanted=2, replicas=[0, 2])
    log.steps(1, seconds=4, replicas=[0, 2])
    log.steps(500, replicas=[0, 2])

    assert log.status()["lost_seconds"] == pytest.approx({"start-up": 4, "host lost": 3})


def test_spares_and_quarantined_hosts_are_listed(log):
    for host in "h0", "h1", "h2", "h3", "h4":
        log.write("host_joined", host=host)
    log.write("quarantined", host="h3", reason="ECC errors")
    log.write("host_lost", host="h4", cause="silence")
    history = read_history(log.folder)
    history.is_live = True

    status = status_of(history)
    assert (status["spare_hosts"], status["quarantined"]) == (["h2"], {"h3": "ECC errors"})
    assert [(f["kind"], f["host"]) for f in status["latest_faults"]] == [("host lost", "h4")]
    assert (status["state"], log.status()["state"]) == ("training", "controller dead")


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("ckprx"), st.integers(1, 40)), max_size=12))
def test_the_times_add_up_and_skimming_changes_none(tmp_path_factory, happenings):
    log = Log(tmp_path_factory.mktemp("log"))
    log.steps(3)
    for what, count in happenings:
        if what == "c":
            log.write("checkpoint", 2.0, replica=0, step=log.step, seconds=2)
        elif what == "r":
            log.write("rewind", from_step=log.step, to_step=log.step // 2)
            log.step, log.term = log.step // 2, log.term + 1
        elif what == "x":
            with (log.folder / "events.jsonl").open("a") as file:
                file.write('{"v": 1, "time": 3.0, "type": "st\n\n')
        else:
            if what == "k":
                log.fault(1, "signal")
            log.steps(count, seconds=1.5, replicas=[0], slots=[0])
            log.heal(1)
        log.steps(count, seconds=1 + count / 100)

    whole = JobHistory()
    for event in read_events(log.folder):
        whole.add(event)
    status = log.status()
    parts = {"training": status["training_seconds"], **status["lost_seconds"]}
    assert sum(parts.values()) == pytest.approx(log.now)
    for cause, seconds in whole.seconds_by_cause(log.now).items():
        assert parts.get(cause, 0) == pytest.approx(seconds, abs=1e-6)


@pytest.mark.processes
def test_the_commands_import_no_torch_and_open_a_log_that_was_cut_off(tmp_path):
    training, wall = write_log(tmp_path, replicas=3, steps=500, faults=4)
    path = tmp_path / "events.jsonl"
    path.write_bytes(path.read_bytes() + b'{"v": 1, "time": 18')
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")

    def command(*arguments):
        python = [sys.executable, "-m", "titan_elastic"]
        return subprocess.check_output([*python, *arguments, "."], cwd=tmp_path, text=True)

    status = json.loads(command("status", "--json", "--watch"))
    assert (status["state"], status["faults"]) == ("finished", 4)
    assert status["goodput"] == pytest.approx(training / wall)
    assert command("report") == "the report is in report.html\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "dump_folder"), ("", "no job yet"), ('{"v": 2}', "upgrade"), ("[1]", "not an event")],
)
def test_what_is_not_a_log_is_refused_by_name(tmp_path, text, words):
    if text is not None:
        (tmp_path / "events.jsonl").write_text(text)
    with pytest.raises(ConfigError, match=words):
        read_history(tmp_path)


def test_the_panel_shows_markup_as_text_and_fits_64_replicas_on_a_screen(log, tmp_path):
    def drawn(status):
        console = Console(width=140, record=True, force_terminal=True)
        console.print(panel(status))
        return console.export_text()

    log.fault(1, "exception", MARKUP + "\x1b[2J")
    assert "tokens/s" in drawn(log.status())
    assert drawn(log.status()).count(MARKUP) == 2
    assert MARKUP + "?[2J" in drawn(log.status())
    write_log(tmp_path / "large", replicas=64, steps=2000, faults=100)
    assert len(drawn(status_of(read_history(tmp_path / "large"))).splitlines()) <= 24


@pytest.fixture(scope="module")
def browser():
    if not (chromium := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        no_names = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=no_names)


@pytest.fixture
def open_report(browser, tmp_path):
    page, requests = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_report(folder, other=None):
        write_page(folder, tmp_path / "page.html", other)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_report
    assert set(requests) == {(tmp_path / "page.html").as_uri()}


@pytest.mark.parametrize("replicas", [3, 64])
def test_the_page_draws_a_run_and_compares_it(open_report, tmp_path, replicas):
    training, wall = write_log(tmp_path / "run", replicas, steps=3000, faults=7)
    write_log(tmp_path / "same", replicas, steps=3000, faults=0)
    write_log(tmp_path / "other", replicas, steps=100, faults=0)

    page = open_report(tmp_path / "run", tmp_path / "same")
    assert page.inner_text("#goodput") == f"{training / wall:.1%}"
    assert "the final weights match" in page.inner_text("#comparison")
    assert page.locator("#faults tbody").count() == 7
    loss, timeline, times = page.locator("svg").all()
    for chart, word in (loss, "the other run"), (timeline, "healing"), (times, "start-up"):
        assert chart.get_by_text(word).is_visible()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert "weights differ" in open_report(tmp_path / "run", tmp_path / "other").inner_text("body")


def test_the_page_shows_markup_as_text(open_report, log):
    log.fault(1, "exception", MARKUP, detail=f"</pre>{MARKUP}\ud800", host=MARKUP)
    page = open_report(log.folder, log.folder)

    assert page.title() == page.inner_text("h1") == page.inner_text("summary") == MARKUP
    assert not page.locator("#faults pre").is_visible()
    page.click("summary")
    assert page.inner_text("#faults pre") == f"</pre>{MARKUP}?"
    assert page.locator("script, img").count() == 0
    assert "has not finished" in page.inner_text("#comparison")


def test_the_page_tells_what_is_saved_what_was_warned_of_and_what_has_changed(
    open_report, tmp_path
):
    log, folder = Log(tmp_path), tmp_path / "checkpoint"
    for name, size in ("step-10", 4), ("step-20", 5), ("abandoned-30", 4):
        (folder / name).mkdir(parents=True)
        (folder / name / "data").write_text("four")
        manifest = CheckpointManifest(10, sizes={"data": size}, digests={"data": ""})
        (folder / name / MANIFEST).write_text(manifest.as_json())
    for keys in {"optimizer.lr": "0.003", "same": "1"}, {"optimizer.lr": MARKUP, "same": "1"}:
        log.launch(checkpoint_dir=str(folder), settings=keys)
        if log.now:
            log.write("restored", replica=0, step=10, finished=False)
            log.step = 10
        log.steps(20, learning_rate=1e-3, grad_norm=12345.0)
        log.write("warning", text=MARKUP)
    figures = {"loss": 9, "usual_loss": 2, "grad_norm": None, "usual_grad_norm": None}
    log.write("spike", step=25, audited=[0, 1], skipped=True, files="rows", **figures)
    log.fault(1, "signal")
    log.steps(1, seconds=5, replicas=[0])
    page = open_report(tmp_path)

    def rows(section):
        return [
            " ".join(each.split())
            for each in page.locator(f"#{section} tbody tr").all_inner_texts()
        ]

    assert page.inner_text("#checkpoint") == "step 10"
    aside, damaged, sound = rows("checkpoints")
    assert aside.startswith("abandoned-30 set aside") and sound.startswith("step-10 whole training")
    assert damaged == "step-20 damaged: data has 4 bytes, not 5"
    spike, repeated = rows("warnings")
    assert "step 25 has a spike" in spike and f"{MARKUP} 2 times since" in repeated
    assert rows("launches")[0].endswith(f"10 to 31 broke off optimizer.lr: 0.003 → {MARKUP}")
    assert page.locator("script, img").count() == 0

    frames = [
        page.locator(f"#{name} > g >> nth=0").bounding_box()
        for name in ("loss", "gradient-norm", "learning-rate")
    ]
    assert len({(round(each["x"]), round(each["width"])) for each in frames}) == 1
    assert page.locator("svg").get_by_text("step", exact=True).count() == 1
    assert page.locator("svg").get_by_text("process killed or crashed").is_visible()
    assert "signal" not in page.content()


def test_checksums_of_two_releases_are_not_compared(tmp_path):
    for name in "old", "new":
        write_log(tmp_path / name, 3, steps=10, faults=0)
    log = tmp_path / "new" / "events.jsonl"
    *lines, ended = log.read_text().splitlines()
    log.write_text("\n".join([*lines, json.dumps(json.loads(ended) | {"checksum_version": 2}), ""]))

    write_page(tmp_path / "new", tmp_path / "page.html", tmp_path / "old")

    assert "releases have different checksums" in (tmp_path / "page.html").read_text()

"""`on_event`, `titan-elastic checkpoint`, and the figures that an operator watches."""

import json
import shlex
import subprocess
import urllib.request

import psutil
import pytest
from harness import COMMAND, DETERMINISTIC, wait_until
from kube_cluster import free_ports

from titan_elastic.controller import alerts
from titan_elastic.job import events, holds

HOSTILE = "$(touch hit); `touch hit` \"; touch hit; \" '; touch hit; ' | > hit \udcff"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def send_all(command, *sent):
    """Returns the warnings, once the commands have ended."""
    warnings = []
    own = alerts.Alerts(command, {"job": "a job", "run_dir": "."}, warnings.append)
    for event in sent:
        own.send(event, "a line")
    own.close()
    return warnings


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_notable_events_arrive_in_order_and_their_text_stays_text(tmp_path):
    lost, step = events.HostLost(host=HOSTILE, cause=HOSTILE), events.Warning(text="not notable")
    assert send_all("cat >> got", lost, step, events.Waiting(reason="x")) == []

    first, second = read_lines(tmp_path / "got")
    assert (first["cause"], first["job"], first["text"]) == (HOSTILE, "a job", "a line")
    assert second["type"] == "waiting" and not (tmp_path / "hit").exists()


def test_a_command_that_fails_gives_one_warning():
    wait = events.Waiting(reason="x")
    assert send_all("echo no luck >&2; exit 7", wait, wait) == [
        "the on_event command exited with code 7: no luck"
    ]


def test_a_command_that_hangs_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "_CLOSE_TIMEOUT", 1)
    large = events.Waiting(reason="x" * 1_000_000)
    assert "was killed" in send_all("sleep 1000 & echo $! > pid; wait", large)[0]

    def is_gone(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"

    wait_until(lambda: all(map(is_gone, map(int, (tmp_path / "pid").read_text().split()))), "it")


def test_checkpoints_are_held_and_taken_in_turn_and_the_oldest_gives_way(tmp_path):
    warnings = []
    command = "cat >> got; until [ -e go ]; do sleep 0.02; done"
    own = alerts.Alerts(command, {"run_dir": str(tmp_path)}, warnings.append)
    for step in range(1, 11):
        holds.hold_for_the_controller(tmp_path, step)
        own.send(events.Checkpoint(replica=0, step=step, seconds=1), "")
        wait_until((tmp_path / "got").exists, "the first command")
    kept = [1, *range(3, 11)]
    wait_until(lambda: holds.held_steps(tmp_path) == {*kept}, "the oldest to be released")
    assert own.has_checkpoints_left
    (tmp_path / "go").touch()
    wait_until(lambda: not own.has_checkpoints_left, "the commands")
    own.close()

    assert [event["step"] for event in read_lines(tmp_path / "got")] == kept
    assert warnings == [
        "the on_event command cannot keep up, so it misses the checkpoint of step 2"
    ]
    assert holds.held_steps(tmp_path) == set()


@pytest.mark.long
def test_the_command_for_a_checkpoint_may_stop_the_job_and_hears_of_the_last(start, tmp_path):
    hook = "tee -a got | grep -q '\"step\": 1,' && titan-elastic stop run > stopped; :"
    job = start({"on_event": hook}, paced=True).wait()
    [ended] = job.events("job_ended")
    assert f"stopped at step {ended['step']}" in (tmp_path / "stopped").read_text()
    heard = [each["step"] for each in read_lines(tmp_path / "got") if each["type"] == "checkpoint"]
    assert heard == [1, ended["step"]]


@pytest.mark.long
@pytest.mark.all_versions
def test_a_job_alerts_through_a_hanging_command_saves_on_request_and_shows_its_figures(
    start, tmp_path
):
    [port], got = free_ports(1), tmp_path / "got"
    settings = DETERMINISTIC | {
        "training.steps": 16,
        "checkpoint.enable": True,
        "checkpoint.interval": 1000,
        "validation.enable": True,
        "validation.dataset": "numbered",
        "validation.seq_len": 32,
        "validation.steps": 1,
        "validation.freq": 5,
        "prometheus_port": port,
        "on_event": f'tee -a {shlex.quote(str(got))} | grep -q \'"type": "fault\' && sleep 1000; :',
        "probe.raises_at_step": 3,
        "probe.exception_text": HOSTILE[:-2],
    }
    job = start(settings, hold_after=11)
    job.wait_for_step(11)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    asking = subprocess.Popen([*COMMAND, "checkpoint", job.folder], **pipes)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        return opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()

    metrics = wait_until(lambda: "titan_elastic_step 11" in (text := scrape()) and text, "step 11")
    assert asking.stderr.readline() == b"saving at the next step boundary\n"
    job.hold_after(14)
    saved = asking.communicate()[0].decode().strip()
    job.release().wait()

    step = job.events("checkpoint")[1]["step"]
    assert 11 <= step <= 14 and saved == str(job.folder / "checkpoint" / f"step-{step}")
    fault, ended = (event for event in read_lines(got) if event["type"] in ("fault", "job_ended"))
    assert saved in [event["path"] for event in read_lines(got) if event["type"] == "checkpoint"]
    assert HOSTILE[:-2] in fault["cause"] and ended["text"] == "finished at step 16"
    assert not (tmp_path / "hit").exists()
    wait_until(lambda: not job.processes(), "the commands to be gone")

    assert "probe_parts.py:" in fault["location"] and fault["log"].endswith("replica1_rank0.log")
    assert f"(at {fault['location']}; log: {fault['log']})" in job.console
    assert [event["step"] for event in job.events("validation")] == [1, 5, 10, 15]
    first, status = job.events("step")[0], job.status()
    assert first["learning_rate"] == pytest.approx(3e-3 / 15)
    assert (
        f"grad_norm: {first['grad_norm']:7.4f}"
        in (job.folder / "logs/replica0_rank0.log").read_text()
    )
    assert status["validation_loss"] == job.events("validation")[-1]["loss"]
    assert "grad norm" in job.console and "validation at step 15" in job.console
    for line in (
        "learning_rate ",
        "grad_norm ",
        "validation_loss ",
        'faults_total{cause="user code"} 1',
    ):
        assert f"\ntitan_elastic_{line}" in metrics
    subprocess.run([*COMMAND, "report", job.folder], check=True)
    page = (job.folder / "report.html").read_text()
    assert all(text in page for text in ("gradient norm", "learning rate", "validation loss"))

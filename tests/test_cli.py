"""The `titan-elastic` command itself."""

import shutil
import subprocess

import pytest
from harness import COMMAND
from run_folders import job_ended, job_started, serving, train

from titan_elastic.controller.event_log import EventLog
from titan_elastic.ipc import requests
from titan_elastic.job import events, run_lock


@pytest.mark.parametrize(
    ("outcome", "saved", "code"), [("stopped", 7, 0), ("failed", 7, 1), ("failed", None, 1)]
)
def test_stop_goes_by_the_outcome_and_waits_out_a_deleted_lock(tmp_path, outcome, saved, code):
    lock, log = run_lock.claim(tmp_path, print), EventLog(tmp_path, print)
    log.write(job_started(checkpoint_dir="/absent/saved"))
    train(log, 1, 7)
    requests.open_folder(tmp_path, print)
    with subprocess.Popen([*COMMAND, "stop", tmp_path], stdout=subprocess.PIPE, text=True) as stop:
        with serving(tmp_path, lambda request: "stopping"):
            assert stop.stdout.readline() == "stopping\n"
        shutil.rmtree(tmp_path / ".controller")
        log.write(events.Waiting(reason="for room"))
        assert stop.stdout.readline() == "for room\n"
        lock.keep()
        log.write(job_ended(outcome, step=7, saved_step=saved))
        lock.close()
        first, last = stop.stdout.read().splitlines()
    assert (stop.returncode, first) == (code, f"{outcome} at step 7.")
    assert ("of step 7" if saved else "no checkpoint") in last


@pytest.mark.long
def test_a_stray_argument_is_blamed_on_the_command_that_was_typed(start):
    console = start(arguments=["stray"]).wait(code=2).console
    assert "titan-elastic run JOB.toml --help" in console

"""However a job ends, its newest step is on disk, or it fails and says which is (promise 7).

`test_lifecycle.py` adds Ctrl-C, a killed launcher and a killed agent; `test_hosts.py` a partition.
"""

import os
import signal
import subprocess
import sys

import pytest
from harness import DETERMINISTIC, TIMEOUT, broken_disk, clean_run

from titan_elastic.job.checkpoint_index import newest_step

pytestmark = pytest.mark.long

SAVING = {"checkpoint.enable": True, "checkpoint.interval": 100_000}
GIVING_UP_SOON = {"final_save_timeout_seconds": 1}
SHARDED = {"ranks_per_replica": 2}


def is_held(event):
    return "is not saved" in event["reason"]


def operate(job, verb, *flags):
    command = [sys.executable, "-m", "titan_elastic", verb, job.folder, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


def let_it_run(job):
    job.release()


def stop_it(job):
    job.wait_for_step(2)
    assert operate(job, "stop").returncode == 0


def stop_it_without_a_checkpoint(job):
    job.wait_for_step(2)
    assert operate(job, "stop", "--without-checkpoint").returncode == 0


def interrupt_it(job):
    job.wait_for_step(2)
    job.signal_group(signal.SIGINT)


def let_it_finish_on_a_broken_disk(job):
    job.wait_for_step(2)
    with broken_disk(job):
        job.release().process.wait(TIMEOUT)


def stop_it_on_a_broken_disk(job):
    job.wait_for_step(2)
    with broken_disk(job):
        stopped = operate(job, "stop")
    assert stopped.returncode == 1
    assert "failed at step" in stopped.stdout and "is not saved" in stopped.stdout


def interrupt_it_twice_on_a_broken_disk(job):
    job.wait_for_step(2)
    with broken_disk(job):
        job.signal_group(signal.SIGINT)
        job.wait_for("waiting", is_held)
        job.signal_group(signal.SIGINT)
        job.process.wait(TIMEOUT)


def warn_it_of_its_time_limit(job):
    job.wait_for_step(2)
    job.process.send_signal(signal.SIGUSR1)


def terminate_it_with_a_frozen_lighthouse(job):
    job.wait_for_step(2)
    os.kill(job.events("process_started")[0]["pid"], signal.SIGSTOP)
    job.process.terminate()


# The settings, what is done to the job, its exit code, and whether its newest step can be saved.
# None has a [checkpoint] section.
ENDINGS = {
    "the last step": ({}, let_it_run, 0, True),
    "the data runs out": ({"probe.finite": True, "probe.rows": 20}, let_it_run, 0, True),
    "stop": ({}, stop_it, 0, True),
    "Ctrl-C": ({}, interrupt_it, 130, True),
    "a scheduler's warning": ({}, warn_it_of_its_time_limit, 138, True),
    "a row is never finite": ({"probe.poisoned_row": 2408}, let_it_run, 1, True),
    "a row raises on one rank": (SHARDED | {"probe.failing_row": 9}, let_it_run, 1, True),
    "the last step, on a broken disk": (GIVING_UP_SOON, let_it_finish_on_a_broken_disk, 1, False),
    "stop, on a broken disk": (GIVING_UP_SOON, stop_it_on_a_broken_disk, 1, False),
    "stop, without a checkpoint": ({}, stop_it_without_a_checkpoint, 0, False),
    "a second Ctrl-C": ({}, interrupt_it_twice_on_a_broken_disk, 1, False),
    "SIGTERM, with no lighthouse": (
        {"hang_timeout_seconds": 600},
        terminate_it_with_a_frozen_lighthouse,
        143,
        True,
    ),
}
ON_ALL_VERSIONS = "stop", "Ctrl-C"


def check_ending(job, code, is_saved):
    """Returns the newest step, having checked that the disk and all that the job says agree.

    A job that cannot save that step still has the checkpoint of its first.
    """
    last_line = job.wait(code).console.splitlines()[-1]
    newest, status = max(entry["step"] for entry in job.audit()), job.status()
    on_disk = newest if is_saved else 1
    assert newest_step(job.checkpoints) == status["checkpoint_step"] == on_disk
    assert f"the newest checkpoint is of step {on_disk}," in last_line
    assert (status["state"] == "failed") == (code == 1)
    assert "checkpoint.enable" not in job.console
    assert job.processes() == []
    return newest


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.all_versions] * (n in ON_ALL_VERSIONS)) for n in ENDINGS],
)
def test_the_newest_step_is_on_disk_or_the_job_says_so_and_the_same_command_goes_on(start, name):
    settings, act, code, is_saved = ENDINGS[name]
    settings = settings | {"training.steps": 8}
    job = start(settings, hold_after=2)
    act(job)
    newest, has_finished = check_ending(job, code, is_saved), job.status()["state"] == "finished"
    assert newest >= 2

    again = start(settings)
    if has_finished:
        assert again.wait_for("step")["step"] == 1
        assert (job.checkpoints / f"previous-{newest}").is_dir()
        return
    resumed = newest if is_saved else 1
    assert again.wait_for("restored")["step"] == resumed
    if not name.startswith("a row"):  # That row is still in the data.
        assert again.wait_for("step")["step"] == resumed + 1


@pytest.mark.all_versions
def test_by_default_a_job_saves_by_time_and_on_request_and_survives_losing_every_replica(start):
    settings = DETERMINISTIC | {"training.steps": 12}
    job = start(settings, hold_after=4, paced=True)
    job.wait_for_step(2)
    job.hold_after(6)
    saved = operate(job, "checkpoint")
    step = newest_step(job.checkpoints)
    assert step >= 2 and saved.stdout.strip() == str(job.checkpoints / f"step-{step}")
    job.kill_all()

    faults = {"inject": [f"kill:step=10:replica={replica}" for replica in (0, 1)]}
    job = start(settings | faults | {"max_unsaved_minutes": 1e-6}).wait()
    first, second = (event["step"] for event in job.events("restored"))
    assert first == step < second < 10
    unsaved = clean_run(settings | {"max_unsaved_minutes": 0})
    assert job.states() == unsaved.states()
    assert not (unsaved.folder / "safety_checkpoint").exists()


def test_a_state_that_one_rank_cannot_save_is_trained_to_the_end_and_not_waited_for(start):
    settings = SHARDED | {"training.steps": 6, "experimental.custom_import": "unsavable"}
    job = start(settings | {"final_save_timeout_seconds": 1e6}).wait(code=1)
    assert (job.events("step")[-1]["step"], job.faults()) == (6, [])
    assert "step 6 is not saved: TypeError: this cannot be saved" in job.console


def test_what_is_saved_after_an_exception_in_every_forward_pass_is_sound(start):
    settings = DETERMINISTIC | SHARDED | {"training.steps": 10}
    settings |= {"experimental.custom_import": "raising"}
    job = start(settings)

    assert check_ending(job, code=1, is_saved=True) == 6
    assert "a bug in the model" in job.console
    clean = clean_run(DETERMINISTIC | SHARDED | {"training.steps": 10})
    assert start(settings, env={"BUG_IS_FIXED": "1"}).wait().states() == clean.states()


def test_one_rank_that_raises_alone_is_replaced_and_a_last_holder_saves_the_right_step(start):
    faults = ["exception:step=3:replica=1:rank=1:phase=quorum"]
    faults += [
        f"exception:step=10:replica={r}:rank={k}:phase=apply" for r in (0, 1) for k in (0, 1)
    ]
    settings = SAVING | SHARDED | {"checkpoint.last_save_model_only": False, "training.steps": 12}
    job = start(settings | {"inject": faults})

    assert check_ending(job, code=1, is_saved=True) == 9
    assert job.faults()[0] == (1, "exception")
    assert start(settings).wait().events("restored")[0]["step"] == 9


def test_a_failed_save_is_tried_again_and_the_last_waits_for_the_operator(start):
    # Only the first step is due to be saved, so any later checkpoint is another try.
    endless = {"training.steps": 99_999, "probe.step_seconds": 0.05}
    job = start(SAVING | endless | {"checkpoint.enable_first_step_checkpoint": True}, hold_after=0)
    job.wait_for("job_started")
    with broken_disk(job):
        assert job.release().wait_for("checkpoint_failed")["step"] == 1
    retried = job.wait_for("checkpoint")

    job.wait_for_step(retried["step"] + 1)
    with broken_disk(job):
        job.process.terminate()
        held = job.wait_for("waiting", is_held)
        assert "for up to 600 s" in held["reason"] and job.status()["reason"] == held["reason"]
    check_ending(job, code=143, is_saved=True)

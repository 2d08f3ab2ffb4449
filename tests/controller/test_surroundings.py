"""The run folder, its disk and the console can cost a real job a warning, and no more."""

import fcntl
import json
import os
import signal
import subprocess
import time

import psutil
import pytest
from harness import COMMAND, wait_until
from run_folders import FULL, fill, points

from titan_elastic.job import run_lock


def operate(job, command, *arguments):
    done = subprocess.run([*COMMAND, command, job.folder, *arguments], capture_output=True)
    assert done.returncode == 0, done
    return done.stdout.decode()


ENDLESS = {
    "training.steps": 100_000,
    "probe.step_seconds": 0.1,
    "checkpoint.enable": True,
    "metrics.enable_tensorboard": True,
}


@pytest.mark.long
def test_a_job_in_a_littered_folder_heals_and_stops_with_a_full_disk_and_an_unread_console(
    start, small_disk, tmp_path
):
    folder, pipe = small_disk / "run", tmp_path / "pipe"
    folder.mkdir()
    for name in "logs", ".requests", "tb", "comm_traces":
        (folder / name).write_text("not a folder")
    (folder / ".lighthouse").touch()
    os.mkfifo(folder / "events.jsonl")
    os.mkfifo(pipe)
    console = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    os.write(console, b"\n" * fcntl.fcntl(console, fcntl.F_GETPIPE_SZ))
    # The model's own record is not ours to protect.
    (tmp_path / "audit").mkdir()
    (folder / "audit").symlink_to(tmp_path / "audit")
    job = start(
        ENDLESS
        | {"checkpoint.folder": tmp_path / "saved", "checkpoint.interval": 100_000}
        | {"job.dump_folder": folder},
        command=["sh", "-c", 'exec "$@" >pipe 2>&1', "sh", *COMMAND, "run"],
        env={"LOG_RANK": "0"},
    )
    job.folder = folder
    job.wait_for_step(3)
    fill(small_disk)
    job.wait_for("warning", lambda event: "Events wait in memory" in event["text"])
    operate(job, "inject", "kill:replica=1")
    job.wait_for("rejoined")
    now = json.loads(operate(job, "status", "--json"))
    assert (now["state"], now["restarts"], FULL in now["reason"]) == ("training", 1, True)

    stopped = operate(job, "stop")
    now = job.wait().status()
    on_disk = f"the newest checkpoint is of step {now['step']}, in {tmp_path / 'saved'}\n"
    assert (now["state"], now["checkpoint_step"]) == ("stopped", now["step"])
    assert job.faults() == [(1, "signal")]
    text = os.read(console, 1 << 20).decode()
    os.close(console)
    assert stopped.endswith(on_disk) and text.endswith(on_disk)
    assert f"goodput {now['goodput']:.1%}\n" in text


@pytest.mark.long
def test_a_job_outlives_a_pause_and_the_loss_of_its_folder(start, tmp_path):
    job = start(ENDLESS | {"checkpoint.interval": 10, "checkpoint.keep_latest_k": 0})
    job.wait_for_step(3)

    # The trainers go on while the controller is paused, and each step keeps its own time.
    job.signal_group(signal.SIGSTOP)
    paused = max(entry["step"] for entry in job.audit())
    wait_until(lambda: max(entry["step"] for entry in job.audit()) > paused + 6, "more steps")
    resumed = time.time()
    job.signal_group(signal.SIGCONT)
    job.wait_for_step(paused + 7)
    assert job.wait_for_step(paused + 5)["time"] < resumed

    job.signal_group(signal.SIGSTOP)
    job.folder.rename(tmp_path / "gone")
    second = start(ENDLESS)
    wait_until(lambda: run_lock.is_held(job.folder), "the second job")
    job.signal_group(signal.SIGCONT)
    assert "a job is running in" in second.wait(code=1).console
    assert "loaded the checkpoint" not in second.console
    job.wait_for("warning", lambda event: "the log begins again" in event["text"])
    assert [event["pid"] for event in job.events("job_started")] == [job.process.pid]

    wait_until(job.audit, "a step in the new folder")
    job.hold_after(0)
    past_a_checkpoint = (max(entry["step"] for entry in job.audit()) + 2) // 10 * 10 + 13
    job.hold_after(past_a_checkpoint)
    job.wait_for_step(past_a_checkpoint)
    for pid in job.pids(0) + job.pids(1):
        psutil.Process(pid).kill()
    rewind = job.release().wait_for("rewind")
    job.wait_for("rejoined")
    assert "stopped at step" in operate(job, "stop")
    [run] = (job.wait().folder / "tb").glob("*-*")
    later = [p for p in points(run, "loss_metrics/global_avg_loss") if p.step > rewind["to_step"]]
    assert later and all(point.wall_time > rewind["time"] for point in later)
    assert job.faults() in ([(0, "signal"), (1, "signal")], [(1, "signal"), (0, "signal")])
    assert (job.folder / "logs" / "lighthouse.log").exists()

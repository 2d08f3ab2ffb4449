"""The run folder, its disk and the console can cost a job a warning, and no more."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import PATIENCE, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from titan_elastic.adapters.titan_0_2.tensorboard_run import Board, run_name
from titan_elastic.config import ConfigError
from titan_elastic.controller import event_log
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.log_tail import following
from titan_elastic.controller.upkeep import kept_up
from titan_elastic.ipc import requests
from titan_elastic.job import run_lock
from titan_elastic.job.events import read_events
from titan_elastic.report.history import read_history
from titan_elastic.report.status import status_of

COMMAND = [sys.executable, "-m", "titan_elastic"]
FULL = "No space left on device"
STOP = {"type": "stop", "without_checkpoint": False}
OBSTACLES = {
    "folder": os.mkdir,
    "fifo": os.mkfifo,
    "link to itself": lambda path: os.symlink(path, path),
    "device": lambda path: os.symlink("/dev/full", path),
}
each_obstacle = pytest.mark.parametrize("obstruct", OBSTACLES.values(), ids=OBSTACLES)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    assert not os.statvfs(disk).f_bavail


def status(folder):
    return status_of(read_history(folder))


def begin(folder, warn):
    log = EventLog(folder, warn)
    log.write("job_started", run_dir=str(folder), group_size=2, ranks=1, steps=1000)
    return log


def train(log, first, last):
    for step in range(first, last + 1):
        log.write("step", step=step, term=1, loss=1.0, tokens=9, replicas=[0, 1], slots=[0, 1])


def logged_steps(folder):
    return [event["step"] for event in read_events(folder) if event["type"] == "step"]


def python(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **options)


def test_a_full_disk_shows_in_the_status_and_loses_no_event(small_disk):
    warnings = []
    log = begin(small_disk, warnings.append)
    fill(small_disk)
    with contextlib.closing(run_lock.claim(small_disk, warnings.append)):
        assert "disk is full" in status(small_disk)["reason"]
        train(log, 1, 200)
        log.mend()
        now = status(small_disk)
    assert (now["state"], now["step"], FULL in now["reason"]) == ("training", 200, True)

    (small_disk / "filler").unlink()
    log.mend()
    assert logged_steps(small_disk) == list(range(1, 201))
    assert status(small_disk)["reason"] == ""
    [warning] = warnings
    assert FULL in warning


def test_an_ending_on_a_full_disk_is_seen_and_the_next_launch_logs_it(small_disk):
    log = begin(small_disk, print)
    fill(small_disk)
    for step in range(1, 201):
        train(log, step, step)
        for _ in range(3):  # More than the reserve has room for.
            log.write("warning", text=os.urandom(1000).hex())
    log.write("job_ended", outcome="stopped", step=200, reason="")
    log.close()
    assert (status(small_disk)["state"], status(small_disk)["step"]) == ("stopped", 200)

    (small_disk / "filler").unlink()
    EventLog(small_disk, print).close()
    assert [event["type"] for event in read_events(small_disk)].count("job_ended") == 1
    assert '"job_ended"' in (small_disk / "events.jsonl").read_text()


@contextlib.contextmanager
def serving(folder, obey):
    done = threading.Event()

    def serve():
        while not done.wait(0.01):
            requests.serve(folder, obey)

    with ThreadPoolExecutor(1) as threads:
        server = threads.submit(serve)
        try:
            yield
        finally:
            done.set()
        server.result()


def test_requests_and_answers_pass_on_a_full_disk(small_disk):
    def obey(request):
        if request != STOP:
            raise ConfigError("no such host/" + "é" * 500)
        return "stopping"

    requests.open_folder(small_disk, print)
    fill(small_disk)
    with serving(small_disk, obey):
        assert requests.ask(small_disk, STOP) == "stopping"
        with pytest.raises(ConfigError, match="no such host/é"):
            requests.ask(small_disk, {"type": "drain", "host": "a.b/c"})
    assert list((small_disk / ".requests").iterdir()) == []


def test_junk_among_the_requests_keeps_none_from_being_answered(tmp_path):
    folder = tmp_path / ".requests"
    folder.write_text("not a folder")
    requests.open_folder(tmp_path, print)
    for name, obstruct in OBSTACLES.items():
        obstruct(folder / f"!{name}.request")
    for index, text in enumerate([b"", b"42", b"{}", b"\xff", b"[" * 99_999, b'{"type": 1}']):
        (folder / f"!{index}.request").write_bytes(text)

    with serving(tmp_path, lambda request: request["type"].upper()):
        assert requests.ask(tmp_path, STOP) == "STOP"
    requests.open_folder(tmp_path, print)
    assert [path.name for path in folder.iterdir()] == ["!folder.request"]


@each_obstacle
def test_what_is_in_the_place_of_the_lock_or_the_log_is_set_aside(tmp_path, obstruct):
    names, warnings = [".controller.lock", ".events.reserve", "events.jsonl"], []
    for name in names:
        obstruct(tmp_path / name)
    with pytest.raises(ConfigError, match=r"events\.jsonl"):
        read_history(tmp_path)

    with contextlib.closing(run_lock.claim(tmp_path, warnings.append)):
        train(begin(tmp_path, warnings.append), 1, 3)
        assert (status(tmp_path)["state"], status(tmp_path)["step"]) == ("training", 3)
    assert sorted(path.stem for path in tmp_path.glob("*.aside-*")) == names
    assert len(warnings) == len(names)


def behead(path):
    lines = path.read_text().splitlines(keepends=True)
    path.unlink()
    path.write_text("".join(lines[1:]))


@pytest.mark.parametrize("harm", [os.unlink, behead, lambda path: os.truncate(path, 0)])
def test_a_log_that_is_harmed_is_written_again_from_memory(tmp_path, monkeypatch, harm):
    monkeypatch.setattr(event_log, "_REMEMBERED", 30)
    train(begin(tmp_path, print), 1, 50)
    warnings = []
    log = begin(tmp_path, warnings.append)
    log.write("restored", replica=0, step=40, finished=False)
    train(log, 41, 500)
    before = status(tmp_path)
    harm(tmp_path / "events.jsonl")
    log.mend()

    after = status(tmp_path)
    for key in "step", "steps", "wall_seconds", "training_seconds", "lost_seconds":
        assert after[key] == pytest.approx(before[key])
    assert "written again from memory" in warnings[0]
    assert len(log.events) < 100


def test_a_job_that_slips_into_a_deleted_folder_gives_way_to_the_older_one(tmp_path):
    folder = tmp_path / "run"
    older = run_lock.claim(folder, print)
    folder.rename(tmp_path / "gone")
    newer = run_lock.claim(folder, print)

    assert [newer.keep(), older.keep(), newer.keep(), older.keep()] == [True, True, False, True]
    newer.close()
    with pytest.raises(ConfigError, match="a job is running"):
        run_lock.claim(folder, print)
    older.close()
    assert not run_lock.is_held(folder)


def test_a_job_that_gives_way_writes_nothing_into_the_older_ones_log(tmp_path):
    older, ousted = run_lock.claim(tmp_path, print), []
    (tmp_path / ".controller.lock").unlink()
    newer = run_lock.claim(tmp_path, print)
    older.keep()
    begin(tmp_path, print)

    async def launch():
        log = EventLog(tmp_path, print)
        async with kept_up(tmp_path, newer, log, print, lambda: ousted.append(True)):
            log.write("job_started")

    asyncio.run(launch())
    assert ousted
    assert len(list(read_events(tmp_path))) == 1


LOGGING = """
import pathlib, sys
from titan_elastic.agent.process_log import log_to
log_to(pathlib.Path(sys.argv[1]), print)
for line in sys.stdin:
    print(line * 9000, flush=True)
    print(line, file=sys.stderr)
"""


def test_a_process_prints_on_a_full_disk_and_makes_its_deleted_log_again(small_disk):
    log = small_disk / "logs" / "rank.log"
    log.parent.write_text("not a folder")
    fill(small_disk)
    with python(LOGGING, log, stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"lost\n" * 20_000)  # Longer than a pipe, so some has been printed.
        log.parent.rename(small_disk / "gone")
        wait_until(log.exists, "a new log")
        (small_disk / "filler").unlink()
    assert process.returncode == 0


@each_obstacle
def test_a_ranks_log_is_copied_once_it_is_a_file(tmp_path, capsys, obstruct):
    log = tmp_path / "rank.log"
    obstruct(log)

    async def follow():
        async with following([log]):
            await asyncio.sleep(0)
            log.rename(tmp_path / "gone")
            log.write_text("hello\n")

    asyncio.run(follow())
    assert capsys.readouterr().out == "[rank] hello\n"


def points(run, tag):
    return EventAccumulator(str(run)).Reload().Scalars(tag)


def test_tensorboard_hides_the_steps_that_a_rewind_undid(tmp_path):
    board = Board(tmp_path / "run", print)
    for step in range(1, 6):
        board.log({"loss": 1.0}, step)
    board.go_back_to(2)
    board.log({"loss": 2.0}, 3)
    board.close()
    assert [(p.step, p.value) for p in points(tmp_path / "run", "loss")] == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_tensorboard_warns_once_of_a_full_disk(small_disk):
    warnings = []
    (small_disk / "tb").mkdir()
    os.mkfifo(small_disk / "tb" / "run_name")
    board = Board(small_disk / "tb" / run_name(small_disk / "tb", True, print), warnings.append)
    board.log({"loss": 1.0}, 1)
    fill(small_disk)
    for step in range(2, 2000):
        board.log({"loss": 1.0}, step)
    board.close()
    [warning] = warnings
    assert FULL in warning


PRINTING = """
import sys
from titan_elastic.controller import nonblocking_output
outlet._CATCH_UP, outlet._PATIENCE = 0.1, float(sys.argv[1])
with outlet.outlets():
    for number in range(10_000):
        print(number, "." * 1000)
    print("the summary", file=sys.stderr)
    open(sys.argv[2], "w").close()
"""


def test_a_pipe_that_is_read_only_after_the_exit_has_the_last_lines(tmp_path):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with python(PRINTING, PATIENCE, tmp_path / "printed", **streams) as process:
        assert process.wait(PATIENCE) == 0
        text = process.stdout.read().decode()
    assert "left out" in text
    assert text.endswith(f"9999 {'.' * 1000}\nthe summary\n")


@pytest.mark.parametrize("reader", ["late", "absent", "gone"])
def test_a_terminal_is_waited_for_only_while_it_is_read(tmp_path, reader):
    screen, terminal = os.openpty()
    patience = PATIENCE if reader != "absent" else 0.1
    process = python(PRINTING, patience, tmp_path / "printed", stdout=terminal, stderr=terminal)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as screen:
        wait_until((tmp_path / "printed").exists, "all to be printed")
        if reader == "gone":
            screen.close()
        elif reader == "late":
            text = b""
            with contextlib.suppress(OSError):
                while data := screen.read(100):
                    text = text[-100:] + data
            assert text.endswith(b"the summary\r\n")
        assert process.wait(PATIENCE) == 0


def test_closed_standard_streams_are_not_handed_to_another_file(tmp_path):
    code = """if True:
        import os, sys
        from titan_elastic.controller.nonblocking_output import outlets
        with outlets(), open(sys.argv[1], "w"):
            print("lost", flush=True)
            os.write(2, b"lost")
    """
    closing = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", sys.executable, "-c", code]
    subprocess.run([*closing, tmp_path / "file"], check=True)
    assert (tmp_path / "file").read_text() == ""


def operate(job, command, *arguments):
    done = subprocess.run([*COMMAND, command, job.folder, *arguments], capture_output=True)
    assert done.returncode == 0, done
    return done.stdout.decode()


@pytest.mark.parametrize(
    ("outcome", "saved", "code"), [("stopped", 7, 0), ("failed", 7, 1), ("failed", None, 1)]
)
def test_stop_goes_by_the_outcome_and_waits_out_a_deleted_lock(tmp_path, outcome, saved, code):
    lock, log = run_lock.claim(tmp_path, print), EventLog(tmp_path, print)
    log.write("job_started", run_dir="r", group_size=2, steps=9, checkpoint_dir="/absent/saved")
    train(log, 1, 7)
    requests.open_folder(tmp_path, print)
    with subprocess.Popen([*COMMAND, "stop", tmp_path], stdout=subprocess.PIPE, text=True) as stop:
        with serving(tmp_path, lambda request: "stopping"):
            assert stop.stdout.readline() == "stopping\n"
        (tmp_path / ".controller.lock").unlink()
        log.write("waiting", reason="for room")
        assert stop.stdout.readline() == "for room\n"
        lock.keep()
        log.write("job_ended", outcome=outcome, reason="", saved_step=saved)
        lock.close()
        first, last = stop.stdout.read().splitlines()
    assert (stop.returncode, first) == (code, f"{outcome} at step 7.")
    assert ("of step 7" if saved else "no checkpoint") in last


ENDLESS = {
    "training.steps": 100_000,
    "probe.step_seconds": 0.1,
    "checkpoint.enable": True,
    "metrics.enable_tensorboard": True,
}


@pytest.mark.slow
def test_a_job_in_a_littered_folder_heals_and_stops_with_a_full_disk_and_an_unread_console(
    start, small_disk, tmp_path
):
    folder, pipe = small_disk / "run", tmp_path / "pipe"
    folder.mkdir()
    for name in "logs", ".requests", "tb", "comm_traces":
        (folder / name).write_text("not a folder")
    (folder / ".lighthouse.lock").mkdir()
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


@pytest.mark.slow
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
    job.wait_for("warning", lambda event: "written again from memory" in event["text"])
    assert [event["pid"] for event in job.events("job_started")] == [job.process.pid]

    gone = job.events("step")[-1]["step"]
    job.wait_for_step(job.wait_for("checkpoint", lambda event: event["step"] > gone)["step"] + 3)
    for pid in job.pids(0) + job.pids(1):
        psutil.Process(pid).kill()
    rewind = job.wait_for("rewind")
    job.wait_for("rejoined")
    assert "stopped at step" in operate(job, "stop")
    [run] = (job.wait().folder / "tb").glob("*-*")
    later = [p for p in points(run, "loss_metrics/global_avg_loss") if p.step > rewind["to_step"]]
    assert later and all(point.wall_time > rewind["time"] for point in later)
    assert job.faults() in ([(0, "signal"), (1, "signal")], [(1, "signal"), (0, "signal")])
    assert (job.folder / "logs" / "lighthouse.log").exists()


@pytest.mark.slow
def test_a_stray_argument_is_blamed_on_the_command_that_was_typed(start):
    console = start(arguments=["stray"]).wait(code=2).console
    assert "titan-elastic run JOB.toml --help" in console

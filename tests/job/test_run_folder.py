"""The event log and the lock, in a run folder that is full, littered or deleted."""

import asyncio
import contextlib
import os
import shutil

import pytest
from run_folders import FULL, each_obstacle, fill, job_ended, job_started, train

from titan_elastic.config import ConfigError
from titan_elastic.controller import event_log
from titan_elastic.controller.event_log import EventLog
from titan_elastic.controller.upkeep import maintaining
from titan_elastic.job import events, run_lock
from titan_elastic.job.event_file import read_raw_events
from titan_elastic.report.history import read_history
from titan_elastic.report.status import status_of


def status(folder):
    return status_of(read_history(folder))


def begin(folder, warn):
    log = EventLog(folder, warn)
    log.write(job_started(run_dir=str(folder)))
    return log


def logged_steps(folder):
    return [event["step"] for event in read_raw_events(folder) if event["type"] == "step"]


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


def test_a_disk_that_stays_full_costs_only_older_steps(small_disk, monkeypatch):
    monkeypatch.setattr(event_log, "_WAITING_BYTES", 20_000)
    log = begin(small_disk, print)
    fill(small_disk)
    train(log, 1, 1000)
    log.write(events.Warning(text="half way"))
    train(log, 1001, 2000)
    (small_disk / "filler").unlink()
    log.mend()

    steps = logged_steps(small_disk)
    assert len(steps) < 500 and steps == sorted(set(steps))
    assert {1, 1000, 1001, *range(1900, 2001)} <= set(steps)
    assert "half way" in (small_disk / "events.jsonl").read_text()


def test_a_log_that_is_deleted_on_a_full_disk_is_read_from_the_reserve(small_disk):
    log = begin(small_disk, print)
    train(log, 1, 5)
    (small_disk / "events.jsonl").rename(small_disk / "gone")
    fill(small_disk)
    log.mend()
    assert (status(small_disk)["step"], status(small_disk)["steps"]) == (5, 1000)


def test_an_ending_on_a_full_disk_is_seen_and_the_next_launch_logs_it(small_disk):
    log = begin(small_disk, print)
    fill(small_disk)
    for step in range(1, 201):
        train(log, step, step)
        for _ in range(3):  # More than the reserve has room for.
            log.write(events.Warning(text=os.urandom(1000).hex()))
    log.write(job_ended("stopped", step=200))
    log.close()
    assert (status(small_disk)["state"], status(small_disk)["step"]) == ("stopped", 200)

    (small_disk / "filler").unlink()
    EventLog(small_disk, print).close()
    assert [event["type"] for event in read_raw_events(small_disk)].count("job_ended") == 1
    assert '"job_ended"' in (small_disk / "events.jsonl").read_text()


@each_obstacle
def test_what_is_in_the_place_of_the_lock_or_the_log_is_set_aside(tmp_path, obstruct):
    names, warnings = [".controller", ".events.reserve", "events.jsonl"], []
    if obstruct is os.mkdir:  # That is what should be there.
        names.remove(".controller")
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
def test_a_log_that_is_harmed_begins_again_with_how_the_launch_stands(tmp_path, harm):
    train(begin(tmp_path, print), 1, 50)
    log = begin(tmp_path, print)
    log.write(events.Restored(replica=0, step=40, finished=False))
    log.write(events.Resized(wanted=3, replicas=[0, 1, 2]))
    train(log, 41, 300)
    log.close()
    warnings = []
    log = EventLog(tmp_path, warnings.append)  # That of a controller that adopts the launch.
    log.write(events.Quarantined(host="b", reason="a faulty GPU"))
    train(log, 301, 500)
    before = status(tmp_path)
    harm(tmp_path / "events.jsonl")
    log.mend()

    after = status(tmp_path)
    assert (after["step"], after["steps"], after["replicas_wanted"]) == (500, 1000, 3)
    assert after["quarantined"] == before["quarantined"] and after["quarantined"]
    assert "the log begins again" in warnings[0]
    train(log, 501, 510)
    assert logged_steps(tmp_path) == list(range(500, 511))
    assert read_history(tmp_path).current.steps_per_commit == 1

    log.write(job_ended("stopped", step=510))
    harm(tmp_path / "events.jsonl")
    log.close()
    assert (status(tmp_path)["state"], status(tmp_path)["step"]) == ("stopped", 510)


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
    shutil.rmtree(tmp_path / ".controller")
    newer = run_lock.claim(tmp_path, print)
    older.keep()
    begin(tmp_path, print)

    async def launch():
        log = EventLog(tmp_path, print)
        async with maintaining(tmp_path, newer, log, print, lambda: ousted.append(True)):
            log.write(job_started())

    asyncio.run(launch())
    assert ousted
    assert len(list(read_raw_events(tmp_path))) == 1


def test_a_log_is_not_written_again_into_the_empty_file_that_a_newer_job_has_open(tmp_path):
    older = begin(tmp_path, print)
    (tmp_path / "events.jsonl").unlink()
    newer = EventLog(tmp_path, print)
    older.mend()
    newer.write(job_started())

    assert len(list(read_raw_events(tmp_path))) == 1

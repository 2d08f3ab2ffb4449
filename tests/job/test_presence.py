"""Whether a job lives is told by its sign, also from another machine and over a caching mount."""

import contextlib
import threading
import time

import pytest
from fake_hosts import job_state

from titan_elastic.config import ConfigError
from titan_elastic.ipc import journal
from titan_elastic.job import presence, run_folder, run_lock
from titan_elastic.job.presence import Liveness, Presence


@pytest.fixture(autouse=True)
def short_watches(monkeypatch):
    monkeypatch.setattr(presence, "_WATCH_SECONDS", 0.2)
    monkeypatch.setattr(run_lock, "_WATCH_SECONDS", 0.2)


def elsewhere(run_dir, hours_ahead=0):
    """Returns the sign of a controller on another machine, whose clock may differ."""
    other = Presence(presence.folder_of(run_dir), print)
    ahead = other.sign.began + hours_ahead * 3600 * 10**6
    other.sign = other.sign._replace(machine="other", renewed=ahead)
    other.renew()
    return other


@contextlib.contextmanager
def renewing(other, monkeypatch):
    for module in presence, run_lock:
        monkeypatch.setattr(module, "_WATCH_SECONDS", 400)
    done = threading.Event()

    def renew():
        while not done.wait(0.02):
            other.renew()

    thread = threading.Thread(target=renew)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_job_on_another_machine_keeps_its_folder_whatever_its_clock_says(tmp_path, monkeypatch):
    with renewing(elsewhere(tmp_path, hours_ahead=1), monkeypatch):
        assert presence.liveness(tmp_path) is Liveness.ALIVE
        with pytest.raises(ConfigError, match="a job is running"):
            run_lock.claim(tmp_path, print)


def test_the_sign_of_a_dead_machine_blocks_nothing(tmp_path):
    elsewhere(tmp_path, hours_ahead=1)
    assert presence.liveness(tmp_path) is Liveness.GONE
    lock = run_lock.claim(tmp_path, print)
    assert lock.keep() and len(presence.read(presence.folder_of(tmp_path))) == 1


def test_a_job_that_was_only_frozen_elsewhere_gets_its_folder_back(tmp_path):
    frozen = elsewhere(tmp_path)
    newer = run_lock.claim(tmp_path, print)
    frozen.renew()
    assert not newer.keep()


def test_on_its_own_machine_the_kernel_tells_a_frozen_controller_from_a_dead_one(tmp_path):
    folder = presence.folder_of(tmp_path)
    folder.mkdir()
    own = Presence(folder, print).sign
    (folder / own.name).touch()
    assert presence.liveness(tmp_path) is Liveness.SILENT
    with pytest.raises(ConfigError, match="a job is running"):
        run_lock.claim(tmp_path, print)

    dead = own._replace(start_ticks=own.start_ticks - 1, renewed=time.time_ns() // 1000)
    (folder / own.name).rename(folder / dead.name)
    assert presence.liveness(tmp_path) is Liveness.GONE
    lock = run_lock.claim(tmp_path, print)
    (folder / dead.name).touch()  # As from a backup.
    assert lock.keep()


def test_a_caching_mount_shows_the_newest_journal_and_the_whole_log(tmp_path, mount):
    folder, seen = tmp_path / "folder", tmp_path / "seen"
    mount(folder, seen)
    state = job_state(tmp_path)
    for state.faults in 1, 2:
        journal.write(folder, state)
        with (folder / "log").open("a") as log:
            log.write("x")
        assert journal.read(seen, "run").faults == state.faults
        with run_folder.open_to_read(seen / "log") as log:
            assert len(log.read()) == state.faults


def test_a_folder_without_rename_is_refused(tmp_path, mount):
    mount(tmp_path / "folder", tmp_path / "seen", "--rename-deny")
    with pytest.raises(ConfigError, match="cannot rename a file"):
        run_lock.claim(tmp_path / "seen", print)
    assert list((tmp_path / "folder").iterdir()) == []

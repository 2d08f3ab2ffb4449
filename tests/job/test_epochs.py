"""The files through which controllers, and the two sides of a partition, exclude each other."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from titan_elastic.job import epochs, presence, run_lock
from titan_elastic.job.epochs import TermRecordFile
from titan_elastic.protocol.messages import TermRecord


def epoch(number, host="a"):
    return epochs.Epoch(
        number=number, launch_id="x", version="1", command_digest="", host=host, lighthouse=""
    )


def test_of_many_hosts_that_take_one_epoch_at_once_one_gets_it(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        for number in range(1, 30):
            takers = [epoch(number, host) for host in "abcdefgh"]
            has_it = list(threads.map(lambda each: epochs.take(tmp_path, each), takers))
            assert sum(has_it) == 1
            assert epochs.look(tmp_path).epoch == takers[has_it.index(True)]


def test_a_host_that_wakes_late_cannot_take_an_epoch_whose_file_is_gone(tmp_path):
    assert all(epochs.take(tmp_path, epoch(number)) for number in (1, 2, 3))
    assert not epochs.take(tmp_path, epoch(2, "late"))
    assert epochs.look(tmp_path).epoch == epoch(3)


def test_an_epoch_is_alive_until_it_is_ended(tmp_path):
    folder = presence.folder_of(tmp_path)
    epochs.take(folder, epoch(1))
    own = presence.Presence(folder, print, epoch=1)
    own.renew()
    first = epochs.look(folder)
    assert run_lock.is_held(tmp_path) and not first.has_ended and epochs.look(folder) == first
    own.renew()
    assert epochs.look(folder) != first
    epochs.end(folder, 1)
    assert not run_lock.is_held(tmp_path) and epochs.look(folder).has_ended


def test_of_many_terms_that_follow_one_record_all_hosts_learn_the_same(tmp_path):
    file, old = TermRecordFile(tmp_path, "x"), TermRecord()
    file.create(old)
    with ThreadPoolExecutor(8) as threads:
        for term in range(1, 30):
            wanted = [TermRecord(term, side, "a-b") for side in range(8)]
            [old] = set(threads.map(file.replace, [old] * 8, wanted))
            assert old in wanted


def test_a_record_that_was_deleted_is_made_again(tmp_path):
    file = TermRecordFile(tmp_path / "folder", "x")
    file.create(TermRecord(4, 1, "a"))
    shutil.rmtree(tmp_path / "folder")
    assert file.replace(TermRecord(4, 1, "a"), TermRecord(5, 1, "b")) == TermRecord(5, 1, "b")

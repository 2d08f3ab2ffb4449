"""The formats of what users store, spelt out so that later releases must go on reading it."""

import io
import json
from types import SimpleNamespace

import pytest

from titan_elastic.adapters.titan.checkpoints.options import checkpoint_options
from titan_elastic.adapters.titan_0_2.config import ElasticJobConfig
from titan_elastic.adapters.titan_0_2.job import TomlJob
from titan_elastic.config import ConfigError
from titan_elastic.controller.event_log import EventLog
from titan_elastic.job import events
from titan_elastic.job.checkpoint_index import CheckpointManifest, Damaged, read_manifest
from titan_elastic.job.event_file import read_raw_events
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.messages import Rollback
from titan_elastic.replica.checkpoints.cleanup import remove_obsolete
from titan_elastic.replica.checkpoints.folder import CheckpointFolder
from titan_elastic.replica.checkpoints.integrity import verify
from titan_elastic.report.console import Console


def test_a_log_that_was_cut_off_in_mid_line_opens_and_goes_on(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"v": 1, "time": 1.0, "type": "step"}\n{"v": 1, "ti')
    EventLog(tmp_path, print).write(events.Slow(replica=1, times=float("inf")))
    first, second = read_raw_events(tmp_path)
    assert (first["type"], second["replica"], second["times"]) == ("step", 1, None)


def test_a_log_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"v": 2, "type": "step"}\n')
    with pytest.raises(ValueError, match="upgrade"):
        list(read_raw_events(tmp_path))


def test_users_text_cannot_steer_the_terminal():
    shown = io.StringIO()
    Console(shown, 1).show(events.Warning(time=0, text="a\x1b[2Jb\rc"), dict)
    assert shown.getvalue().endswith("WARNING a?[2Jb?c\n")


@pytest.fixture
def disk(tmp_path):
    config = ElasticJobConfig()
    config.job.dump_folder, config.training.steps = str(tmp_path), 100
    config.checkpoint.enable = True

    def add(step, complete=True, **manifest):
        path = tmp_path / "checkpoint" / f"step-{step}"
        path.mkdir(parents=True)
        if complete:
            (path / ".metadata").touch()
        if manifest:
            fields = {"version": 1, "step": step, "run": "old", "positions": [step, step]}
            fields |= {"weights_only": False, "finished_steps": None}
            (path / "titan_elastic.json").write_text(json.dumps(fields | manifest))

    def folder():
        return CheckpointFolder(checkpoint_options(TomlJob(config), 2, BatchSchedule(), "new"))

    return SimpleNamespace(add=add, config=config, folder=folder)


def test_a_rollback_keeps_only_those_from_saving_whose_state_is_from_before_it(disk):
    disk.add(4)
    cut_off, survivor = disk.folder(), disk.folder()
    cut_off.ignore_past_rollbacks()
    survivor.abandon(Rollback(term=3, step=4))

    assert cut_off.is_spoiled(3, 5)
    assert not (cut_off.is_spoiled(3, 4) or cut_off.is_spoiled(4, 5))
    survivor.ignore_past_rollbacks()
    assert not (survivor.is_spoiled(3, 5) or disk.folder().is_spoiled(3, 5))


def test_a_half_written_checkpoint_is_not_loaded_and_displaces_no_good_one(disk):
    disk.config.checkpoint.keep_latest_k = 2
    disk.add(10)
    disk.add(20, run="old")
    disk.add(30, complete=False)
    remove_obsolete(disk.folder(), step=40, incarnation_id="a1")
    assert disk.folder().choose().manifest == CheckpointManifest(20, "old", [20, 20])
    assert disk.folder().published_path(10).exists()


def test_load_step_holds_until_this_launch_has_a_checkpoint_of_its_own(disk):
    disk.config.checkpoint.load_step = 10
    disk.add(10, run="old")
    disk.add(50, run="old")
    assert disk.folder().choose().step == 10
    disk.folder().make_newest(disk.folder().choose())
    disk.add(20, run="new")
    assert disk.folder().choose().step == 20


def test_a_longer_job_does_not_silently_start_over_from_a_weights_only_result(disk):
    disk.add(50, weights_only=True, finished_steps=50)
    with pytest.raises(ConfigError, match="holds weights only"):
        disk.folder().choose()


def test_a_checkpoint_of_version_2_is_verified_by_its_digests(disk):
    empty = "99aa06d3014798d86001c324468d497f"
    files = {"sizes": {".metadata": 0}, "digests": {".metadata": empty}}
    disk.add(10, version=2, request=None, **files)
    choice = disk.folder().choose()
    assert choice.manifest == CheckpointManifest(10, "old", [10, 10], **files)
    verify(choice.entry.path, rank=0, ranks=1)
    (choice.entry.path / ".metadata").write_text("x")
    with pytest.raises(Damaged, match="has 1 bytes, not 0"):
        verify(choice.entry.path, rank=0, ranks=1)


def test_a_checkpoint_from_a_later_release_is_refused(disk):
    disk.add(10, version=4)
    with pytest.raises(ConfigError, match="Upgrade"):
        disk.folder().choose()


@pytest.mark.parametrize(
    "fields", [{"positions": [10, "10"]}, {"posit1ons": []}, {"sizes": {"a": 1}}, {"version": "2"}]
)
def test_a_malformed_manifest_is_damage(disk, fields):
    disk.add(10, **fields)
    with pytest.raises(Damaged, match="cannot be read"):
        read_manifest(disk.folder().published_path(10))

"""Which checkpoint a job resumes from, and what becomes of saves that fail."""

import contextlib
import dataclasses
import json
import random
import resource
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import DETERMINISTIC, flags
from msgspec.structs import asdict
from small_trainer import WIDTH, SameNames, SmallTrainer
from torchtitan.models import llama3
from torchtitan.protocols import train_spec
from torchtitan.train import Trainer

from titan_elastic.adapters.titan import layout, tasks, torchrun
from titan_elastic.adapters.titan_0_2.config import ElasticJobConfig
from titan_elastic.adapters.titan_0_2.job import TomlJob
from titan_elastic.config import ConfigError
from titan_elastic.ipc.child_messages import CheckJob, JobChecked
from titan_elastic.job.checkpoint_index import newest_step
from titan_elastic.job.spec import JobSource, LaunchSpec
from titan_elastic.protocol.messages import Ending, Rollback

pytestmark = pytest.mark.usefixtures("one_rank")
MANIFEST = "titan_elastic.json"
HIGHER_RATE = {"optimizer.lr": 8e-3}
ASYNC_MODES = pytest.mark.parametrize("mode", ["disabled", "async"])


@pytest.fixture
def new_trainer(tmp_path):
    """Makes a new incarnation of a replica. All those of one test have the same run folder."""
    return partial(SmallTrainer, tmp_path)


@pytest.fixture(scope="module")
def clean(one_rank, tmp_path_factory):
    """A run with no faults, and so with the checkpoints 10 to 40 and the export of 40."""
    return SmallTrainer(tmp_path_factory.mktemp("clean")).train()


@pytest.fixture
def folder(clean, tmp_path):
    """The checkpoints of a run that was cut off after step 30."""
    ignore = shutil.ignore_patterns("*-40")
    return shutil.copytree(clean.folder, tmp_path / "checkpoint", ignore=ignore)


def damage(file, how, generator):
    """Damages a file at a random offset, and returns whether that has changed it."""
    data = file.read_bytes()
    at = generator.randrange(len(data) - 1)
    if how == "remove":
        file.unlink()
    elif how == "zero":
        length = min(generator.choice([64, 4096, 65536]), len(data) - at)
        file.write_bytes(data[:at] + bytes(length) + data[at + length :])
    else:
        file.write_bytes(data[: at if how == "cut" else 0])
    return not file.exists() or file.read_bytes() != data


def convert_to(checkpoint, format):
    """Turns a checkpoint into one of format 1, or into one of plain TorchTitan."""
    manifest = json.loads((checkpoint / MANIFEST).read_text())
    if format == "plain":
        (checkpoint / MANIFEST).unlink()
    elif format == "version 1":
        names = "step", "run", "positions", "weights_only", "finished_steps"
        (checkpoint / MANIFEST).write_text(
            json.dumps({"version": 1} | {n: manifest[n] for n in names})
        )


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def weights_in(checkpoint):
    weights = {"weight": torch.zeros(WIDTH, WIDTH)}
    dcp.load(weights, checkpoint_id=checkpoint)
    return weights["weight"]


# Damage


@pytest.mark.parametrize("how", ["cut", "zero", "empty", "remove"])
@pytest.mark.parametrize(
    ("format", "name"),
    [
        (format, name)
        for format in ("current", "version 1", "plain")
        for name in ("__0_0.distcp", ".metadata", MANIFEST)
        if (format, name) != ("plain", MANIFEST)
    ],
)
def test_after_any_damage_to_a_file_the_job_ends_on_the_clean_weights_or_is_refused(
    clean, tmp_path, format, name, how
):
    generator = random.Random(f"{format} {name} {how}")
    for victim, others in (30, [20]), (40, [30]), (30, []):
        root = tmp_path / f"{victim}-{len(others)}"
        for step in victim, *others:
            copy = root / "checkpoint" / f"step-{step}"
            convert_to(shutil.copytree(clean.folder / copy.name, copy), format)
        file = root / "checkpoint" / f"step-{victim}" / name
        is_damaged = damage(file, how, generator)
        kept = {path.name: path.read_bytes() for path in file.parent.iterdir()}
        try:
            trainer = SmallTrainer(root).resume()
        except ConfigError as refusal:
            if victim == 40 and "did not record its settings" in str(refusal):
                assert format != "current" or not file.exists()
                continue
            assert is_damaged and not others
            assert "is damaged or set aside" in str(refusal)
            continue
        assert trainer.step in (victim, *others)
        if is_damaged and format == "current" and (name, how) != (MANIFEST, "remove"):
            assert f"step-{victim} is damaged: {name}" in trainer.warnings()
            aside = trainer.folder / f"damaged-{victim}"
            assert {path.name: path.read_bytes() for path in aside.iterdir()} == kept
        trainer.train()
        assert weights_in(trainer.folder / "step-40").equal(clean.model.weight)
        assert trainer.finished or trainer.digest() == clean.digest()


@pytest.mark.parametrize("format", ["current", "version 1", "plain"])
def test_an_intact_checkpoint_of_any_format_resumes_bit_for_bit(new_trainer, folder, clean, format):
    convert_to(folder / "step-30", format)
    trainer = new_trainer().resume()
    assert (trainer.step, trainer.warnings()) == (30, "")
    assert trainer.train().digest() == clean.digest()


@pytest.mark.parametrize("format", ["current", "version 1", "plain"])
def test_one_flipped_bit_in_a_weight_is_noticed(new_trainer, folder, format):
    convert_to(folder / "step-30", format)
    file = folder / "step-30" / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.index(weights_in(file.parent).numpy().tobytes()) + 100] ^= 1
    file.write_bytes(data)
    assert new_trainer().resume().step == 20


@pytest.mark.parametrize(("old", "new"), [("[30]", "[31]"), ('"version": 3', '"version": 2')])
def test_a_manifest_that_is_changed_but_still_readable_is_noticed(new_trainer, folder, old, new):
    manifest = folder / "step-30" / MANIFEST
    manifest.write_text(manifest.read_text().replace(old, new))
    trainer = new_trainer().resume()
    assert trainer.step == 20 and "does not match its own digest" in trainer.warnings()


def test_a_job_whose_checkpoints_are_all_damaged_is_refused_every_time(new_trainer, folder, check):
    for file in folder.glob("*/*.distcp"):
        file.write_bytes(b"")
    for _ in range(2):
        trainer = new_trainer()
        with pytest.raises(ConfigError, match="damaged-10, damaged-20, damaged-30"):
            trainer.resume()
        assert "is damaged or set aside" in trainer.sent("failed")[0]["reason"]
    assert "is damaged or set aside" in check()["reason"]
    assert newest_step(folder) is None


def test_a_job_that_only_loads_renames_nothing(new_trainer, folder):
    (folder / "step-30" / "__0_0.distcp").unlink()
    settings = {"checkpoint.load_only": True}
    assert new_trainer(settings).resume().step == 20
    trainer = new_trainer(settings | {"checkpoint.load_step": 10}).resume()
    assert (trainer.step, names_in(folder)) == (10, ["step-10", "step-20", "step-30"])


def test_a_checkpoint_that_appears_after_the_decision_is_not_loaded_in_its_place(
    new_trainer, folder
):
    (folder / "step-30").rename(folder / "unpublished")
    trainer = new_trainer()
    step = trainer.storage.loadable_step()
    (folder / "unpublished").rename(folder / "step-30")
    assert (step, trainer.storage.load(step), trainer.step) == (20, None, 0)
    assert trainer.resume().step == 30


def test_stray_files_in_the_folder_stop_neither_a_resume_nor_a_save(new_trainer, folder, clean):
    for name in "step-35", "step-40", "step-x", ".partial-x", "fenced-99-a":
        (folder / name).write_text("a file")
    (folder / "step-36").symlink_to("step-36")
    (folder / "step-37").mkdir()
    (folder / "step-37" / MANIFEST).write_text("42")
    assert newest_step(folder) == 30
    trainer = new_trainer().resume().train()
    assert (trainer.saves[-1], trainer.digest()) == ((40, None), clean.digest())
    assert (folder / "damaged-40").read_text() == "a file"


def test_asking_for_the_newest_never_raises(new_trainer, folder):
    (folder / "step-30" / MANIFEST).write_text('{"version": 99}')
    trainer = new_trainer()
    assert trainer.storage.loadable_step() == 0
    with pytest.raises(ConfigError, match="Upgrade"):
        trainer.storage.load(0)
    assert newest_step(folder / "step-30" / MANIFEST) is None


# First-load options, and a config that has changed


def test_a_load_step_that_is_not_there_is_refused(new_trainer, check):
    with pytest.raises(ConfigError, match=r"no checkpoint at .*step-20"):
        new_trainer({"checkpoint.load_step": 20}).resume()
    assert "no checkpoint at" in check({"checkpoint.load_step": 20})["reason"]


def test_no_other_checkpoint_stands_in_for_a_damaged_load_step(new_trainer, folder):
    (folder / "step-20" / ".metadata").write_bytes(b"")
    with pytest.raises(ConfigError, match="That folder has step-10, damaged-20, step-30"):
        new_trainer({"checkpoint.load_step": 20}).resume()


@pytest.mark.parametrize("launch_id", ["launch", None])
def test_what_is_left_out_of_the_first_load_is_not_left_out_after_a_loss(
    new_trainer, folder, launch_id
):
    again = partial(new_trainer, {"checkpoint.exclude_from_loading": ["train_state"]}, launch_id)
    first = again().resume()
    assert (first.step, newest_step(folder)) == (0, None)
    start = first.digest()
    first.train(5)

    second = again().resume()
    assert (second.step, second.digest()) == (0, start)
    second.train(15)

    third = again().resume()
    assert third.step == 10
    assert third.train(15).digest() == second.digest()
    assert third.names() == ["abandoned-10", "abandoned-20", "origin-30", "step-10"]


def test_a_rollback_stays_rolled_back(new_trainer, folder):
    rollback = HIGHER_RATE | {"checkpoint.load_step": 10}
    first = new_trainer(rollback).resume()
    assert first.names() == ["abandoned-20", "abandoned-30", "step-10"]
    assert "step-30 belongs to training that was abandoned" in first.warnings()
    assert (newest_step(folder), new_trainer().resume().step) == (10, 10)
    first.train(24)

    for settings in HIGHER_RATE, rollback:
        relaunch = new_trainer(settings).resume()
        assert relaunch.step == 20
        assert relaunch.train(24).digest() == first.digest()
    assert new_trainer(rollback | {"training.steps": 50}).resume().step == 20

    another = new_trainer(rollback | {"optimizer.lr": 1e-4}).resume()
    assert another.names() == ["abandoned-20", "abandoned-20-2", "abandoned-30", "step-10"]


def test_a_load_that_fails_rolls_nothing_back_and_names_its_cause(new_trainer, folder):
    trainer = new_trainer({"checkpoint.load_step": 10}, unused_parameter=True)
    with pytest.raises(ConfigError, match=r"cannot load .*step-10: .*Missing key.*unused"):
        trainer.resume()
    assert trainer.names() == ["step-10", "step-20", "step-30"]


def test_a_parameter_that_never_has_a_gradient_resumes(new_trainer):
    first = new_trainer(unused_parameter=True).train(15)
    second = new_trainer(unused_parameter=True).resume().train(15)
    assert second.digest() == first.digest()
    second.train(25)
    assert new_trainer(unused_parameter=True).resume().train(25).digest() == second.digest()


@pytest.mark.parametrize("excluded", [[], ["optimizer"], ["lr_scheduler"]])
def test_a_changed_learning_rate_takes_effect(new_trainer, folder, excluded):
    trainer = new_trainer(HIGHER_RATE | {"checkpoint.exclude_from_loading": excluded}).resume()
    assert "is now the config's 0.008; the checkpoint had 0.0008" in trainer.warnings()
    fresh = new_trainer(HIGHER_RATE | {"checkpoint.load_only": True})
    if "lr_scheduler" not in excluded:
        fresh.train(30)
    assert trainer.learning_rate() == fresh.learning_rate()
    assert trainer.train(31).learning_rate() == fresh.train(fresh.step + 1).learning_rate()


def test_a_weight_decay_that_the_user_has_changed_takes_effect(new_trainer, folder):
    trainer = new_trainer({"optimizer.weight_decay": 0.5}).resume()
    assert trainer.optimizers.optimizers[0].param_groups[0]["weight_decay"] == 0.5
    assert "is now the config's 0.5; the checkpoint had 0.1" in trainer.warnings()


def test_a_weight_decay_that_may_follow_a_schedule_stays_with_a_warning(new_trainer, folder):
    convert_to(folder / "step-30", "version 1")
    warnings = new_trainer({"optimizer.weight_decay": 0.5}).resume().warnings()
    assert "optimizer.weight_decay is 0.5 in the config, but the checkpoint's 0.1 stays" in warnings


@pytest.mark.processes
def test_another_number_of_loader_workers_is_refused_by_name(new_trainer):
    new_trainer({"training.dataloader.num_workers": 1}).train(10)
    assert new_trainer({"training.dataloader.num_workers": 1}).resume().step == 10
    with pytest.raises(ConfigError, match=r"num_workers is 0, but the checkpoint has .* for 1"):
        new_trainer().resume()
    assert (
        new_trainer({"checkpoint.exclude_from_loading": ["dataloader"]}).resume().train(11).step
        == 11
    )


@pytest.mark.parametrize("format", ["current", "plain"])
def test_an_earlier_export_is_kept_when_the_job_is_trained_further(new_trainer, format):
    settings = {"checkpoint.export_dtype": "bfloat16", "checkpoint.keep_latest_k": 2}
    first = new_trainer(settings | {"training.steps": 20}).train()
    convert_to(first.folder / "step-20", format)
    second = new_trainer(settings).resume().train()
    assert "step-20 is an earlier final export, and is kept as export-20" in second.warnings()
    assert second.names() == ["export-20", "full-40", "step-20", "step-30", "step-40"]
    assert weights_in(second.folder / "export-20").equal(first.model.weight.bfloat16().float())


def test_the_initial_path_is_verified_and_gives_way_to_the_jobs_own_checkpoints(
    new_trainer, clean, tmp_path
):
    source = shutil.copytree(clean.folder / "step-40", tmp_path / "source")
    settings = {"checkpoint.initial_load_path": str(source)}
    first = new_trainer(settings).resume()
    assert first.step == 0 and first.model.weight.equal(clean.model.weight)
    damage(source / "__0_0.distcp", "cut", random.Random(0))
    with pytest.raises(ConfigError, match=r"initial_load_path: .* is damaged: __0_0.distcp"):
        new_trainer(settings).resume()
    first.train(10)
    assert new_trainer(settings).resume().step == 10


def test_a_hugging_face_export_is_verified_and_can_start_a_job(new_trainer, tmp_path):
    settings = {"checkpoint.last_save_in_hf": True, "training.steps": 12}
    first = new_trainer(settings).train()
    export = first.folder / "step-12"
    (export / "config.json").write_text("{}")
    assert new_trainer(settings).resume().finished
    initial = {"checkpoint.initial_load_in_hf": True, "checkpoint.initial_load_path": str(export)}
    assert SmallTrainer(tmp_path / "next", initial).resume().model.weight.equal(first.model.weight)
    [file] = export.glob("*.safetensors")
    assert damage(file, "zero", random.Random(0))
    resumed = new_trainer(settings).resume()
    assert (resumed.finished, resumed.digest()) == (False, first.digest())
    assert "step-12 is damaged" in resumed.warnings()


# Saves


def test_a_fenced_save_is_used_only_if_nothing_later_exists(new_trainer, folder, clean):
    for trainer, step in (
        (new_trainer(incarnation_id="a1").resume(), 33),
        (new_trainer(incarnation_id="1.b2").resume(), 35),
    ):
        trainer.request_fields["before_publishing"] = lambda _: pytest.fail("it has no lighthouse")
        assert trainer.train(step).save(Ending.STOP, fenced=True).saves[-1] == (step, None)
    assert trainer.names()[:2] == ["fenced-33-a1", "fenced-35-1.b2"]
    assert (newest_step(folder), trainer.manager._find_load_step(str(folder))) == (35, 30)

    trainer = new_trainer().resume()
    assert (trainer.step, trainer.names()[-1]) == (35, "step-35")
    assert trainer.train().digest() == clean.digest()
    assert trainer.names() == ["full-40", "step-10", "step-20", "step-30", "step-35", "step-40"]


def test_a_fenced_replica_that_is_behind_the_disk_writes_nothing(new_trainer, folder):
    trainer = new_trainer().train(5).save(Ending.STOP, fenced=True)
    assert (trainer.saves, trainer.names()) == ([(5, None)], ["step-10", "step-20", "step-30"])


@ASYNC_MODES
def test_a_disputed_state_is_kept_and_loaded_only_once_it_is_renamed(new_trainer, mode):
    settings = {"checkpoint.async_mode": mode, "checkpoint.keep_latest_k": 2}
    trainer = new_trainer(settings).train(15)
    storage, digest = trainer.storage, trainer.digest()
    with full_disk():
        assert storage.save_disputed(15, (15,)) == ""
    assert "at step 15 could not be saved" in trainer.warnings()
    names = ["disputed-15-replica0", "disputed-15-replica0-2"]
    for name in names:
        assert storage.save_disputed(15, (15,)) == str(trainer.folder / name)
        assert f"is kept as {trainer.folder / name}." in trainer.warnings()
    assert (len(trainer.sent("checkpoint")), trainer.sent("checkpoint_failed")) == (1, [])
    assert new_trainer().resume().step == newest_step(trainer.folder) == 10

    assert trainer.train(30).names() == [*names, "step-20", "step-30"]
    for step in 20, 30:
        shutil.rmtree(trainer.folder / f"step-{step}")
    (trainer.folder / names[0]).rename(trainer.folder / "step-15")
    assert new_trainer().resume().digest() == digest


def test_without_a_lighthouse_only_an_ending_is_published(new_trainer):
    def cut_off(step):
        raise OSError("no lighthouse")

    trainer = new_trainer()
    trainer.request_fields["before_publishing"] = cut_off
    assert (trainer.train(12).failure.reason, trainer.names()) == ("no lighthouse", [])
    assert (trainer.save(Ending.STOP).failure, trainer.names()) == (None, ["fenced-12-a1"])
    assert trainer.sent("checkpoint")[0]["fenced"]


@contextlib.contextmanager
def full_disk(limit=10_000):
    """Has the kernel refuse to let a file grow, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@ASYNC_MODES
def test_a_save_that_fails_on_a_full_disk_says_so_and_can_be_repeated(new_trainer, mode):
    trainer = new_trainer({"checkpoint.async_mode": mode}).train(5)
    with full_disk():
        failure = trainer.save().failure
    assert "File too large" in failure.reason and "unexpected pos" not in failure.reason
    assert (len(trainer.sent("checkpoint_failed")), failure.is_disk_error) == (1, True)
    assert trainer.names() == []
    assert trainer.save().saves[-1] == (5, None)
    assert new_trainer().resume().digest() == trainer.digest()


@ASYNC_MODES
def test_a_bug_in_a_save_is_not_blamed_on_the_exception_being_handled(new_trainer, mode):
    trainer = new_trainer({"checkpoint.async_mode": mode}).train(5)
    trainer.state_dict = lambda: 1 / 0
    try:
        raise FileNotFoundError("the data is gone")
    except OSError:
        failure = trainer.save(Ending.CRASH).failure
    assert failure.reason == "ZeroDivisionError: division by zero"
    assert (len(trainer.sent("checkpoint_failed")), failure.is_disk_error) == (1, False)


@ASYNC_MODES
def test_a_full_checkpoint_stands_in_for_an_export_that_fails(
    new_trainer, mode, clean, monkeypatch
):
    settings = {"checkpoint.last_save_in_hf": True, "checkpoint.async_mode": mode}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "safetensors.torch", None)
        first = new_trainer(settings).train()
    [failure] = first.sent("checkpoint_failed")
    assert "ModuleNotFoundError: import of safetensors.torch" in failure["cause"]
    assert (first.failure.is_disk_error, newest_step(first.folder)) == (False, 40)

    second = new_trainer(settings).resume()
    assert (second.finished, second.digest()) == (False, clean.digest())
    assert any((second.train().folder / "step-40").glob("*.safetensors"))
    assert new_trainer(settings).resume().finished
    assert new_trainer({"training.steps": 50}).resume().digest() == clean.digest()


def test_only_finishing_writes_the_export(new_trainer, clean):
    new_trainer().train(40).save(Ending.STOP)
    assert new_trainer().resume().digest() == clean.digest()


def test_an_export_that_leaves_tensors_out_is_not_the_only_copy(new_trainer, clean, monkeypatch):
    monkeypatch.setattr(SameNames, "to_hf", lambda _, state: {"bias": state["bias"]})
    settings = IN_HF | {"checkpoint.interval": 500, "fault_tolerance.max_unsaved_minutes": 0}
    trainer = new_trainer(settings).train()
    assert (trainer.names(), len(trainer.sent("checkpoint"))) == (["full-40", "step-40"], 1)
    assert weights_in(trainer.folder / "full-40").equal(clean.model.weight)


def test_an_export_is_written_where_the_full_checkpoint_does_not_fit_yet(new_trainer):
    trainer = new_trainer({"checkpoint.interval": 500}).train(40)
    with full_disk(WIDTH * WIDTH * 8):
        trainer.save(Ending.FINISH)
    assert (trainer.failure.is_disk_error, trainer.names()) == (True, ["step-40"])
    trainer.save(Ending.FINISH)
    assert (trainer.failure, trainer.names()) == (None, ["full-40", "step-40"])
    assert new_trainer().resume().finished


def test_an_export_without_its_full_checkpoint_does_not_finish_the_job(new_trainer, clean):
    trainer = new_trainer().train(40)
    with full_disk(WIDTH * WIDTH * 8):
        trainer.save(Ending.FINISH).save(Ending.FINISH)
    again = new_trainer().resume()
    assert (again.step, again.finished) == (30, False)
    assert again.train().names()[:2] == ["export-40", "full-40"]
    assert (again.digest(), new_trainer().resume().finished) == (clean.digest(), True)


def test_a_fenced_export_does_not_replace_its_full_checkpoint(new_trainer, clean):
    new_trainer().train(40).save(Ending.FINISH, fenced=True)
    assert new_trainer().resume().finished
    assert new_trainer({"training.steps": 50}).resume().digest() == clean.digest()


# A finished job's folder

OTHER_JOBS = pytest.mark.parametrize(
    ("key", "value"),
    [
        ("training.dataset_path", "other"),
        ("optimizer.lr", 8e-3),
        ("debug.seed", 1),
        ("experimental.custom_import", "json"),
    ],
)


@pytest.fixture
def finished(clean, tmp_path):
    return shutil.copytree(clean.folder, tmp_path / "checkpoint")


@OTHER_JOBS
def test_another_job_is_not_reported_as_finished(new_trainer, finished, check, key, value):
    names = names_in(finished)
    with pytest.raises(ConfigError, match=f"leaves nothing to train, .* differs in {key}\\."):
        new_trainer({key: value}).resume()
    assert key in check({key: value, "training.steps": 40})["reason"]
    assert new_trainer({"metrics.log_freq": 3}).resume().finished
    assert names_in(finished) == names


def test_a_section_that_only_one_launch_has_makes_another_job(new_trainer, monkeypatch):
    lora = dataclasses.make_dataclass("Lora", [("rank", int, 8)], frozen=True)
    config = dataclasses.make_dataclass("Job", [("lora", lora, lora())], bases=(ElasticJobConfig,))
    new_trainer(OFF).train(3).save(Ending.STOP)
    with monkeypatch.context() as patch:
        patch.setattr("small_trainer.ElasticJobConfig", config)
        other = new_trainer(OFF).resume()
    assert other.step == 0 and "differs in the keys that the config adds" in other.warnings()
    other.train(5).save(Ending.STOP)
    assert new_trainer(OFF).resume().step == 3


def test_a_launch_script_counts_by_its_name_alone(new_trainer, monkeypatch):
    def launch(script):
        monkeypatch.setattr(TomlJob, "script", script)
        return new_trainer(OFF).resume()

    launch("/a/lora.py").train(3).save(Ending.STOP)
    assert [launch(each).step for each in ("/b/lora.py", "b.lora", "/a/full.py")] == [3, 3, 0]
    launch("").train(2).save(Ending.STOP)
    assert launch("titan_elastic.train").step == 2


def test_a_job_with_fewer_steps_than_are_trained_is_refused(new_trainer, folder):
    with pytest.raises(ConfigError, match="has trained beyond this one's 25 steps"):
        new_trainer({"training.steps": 25}).resume()


def test_a_rollback_that_has_finished_is_done_again(new_trainer, finished):
    rollback = {"checkpoint.load_step": 30}
    new_trainer(rollback, "first").resume().train()
    assert new_trainer(rollback, "first").resume().finished
    with pytest.raises(ConfigError, match="has already gone back to step 30"):
        new_trainer(rollback, launch_id=None).resume()
    again = new_trainer(rollback, "second").resume()
    assert (again.step, again.finished) == (30, False)
    assert "export-40-2" in again.names()


# Safety checkpoints

OFF = {"checkpoint.enable": False}


def test_without_checkpoints_the_newest_is_kept_and_those_that_an_audit_may_need(new_trainer):
    trainer = new_trainer(OFF).train(1).save().train(3).save()
    assert (trainer.folder.name, trainer.names()) == ("safety_checkpoint", ["step-3"])
    trainer.request_fields["trusted_step"] = 4
    assert trainer.train(5).save().train(6).save().train(7).save().names() == [
        f"step-{step}" for step in (3, 5, 7)
    ]


def test_the_same_command_goes_on_and_the_keys_of_a_disabled_section_do_nothing(
    new_trainer, clean, folder
):
    settings = OFF | {"checkpoint.export_dtype": "bfloat16", "checkpoint.load_only": True}
    settings |= {"checkpoint.initial_load_path": str(folder / "step-30")}
    settings |= {"checkpoint.exclude_from_loading": ["optimizer"], "checkpoint.folder": "x"}
    new_trainer(settings).resume().train(7).save(Ending.STOP)
    same = {"metrics.log_freq": 3, "fault_tolerance.replicas": 3, "training.gc_freq": 5}
    assert new_trainer(settings | same | {"training.steps": 99}).resume().step == 7
    trainer = new_trainer(settings).resume().train()
    assert (trainer.digest(), trainer.warnings()) == (clean.digest(), "")
    assert weights_in(trainer.folder / "step-40").equal(clean.model.weight)
    assert names_in(folder) == ["step-10", "step-20", "step-30"]


@OTHER_JOBS
def test_another_command_starts_anew_and_the_first_can_still_go_on(new_trainer, key, value):
    first = new_trainer(OFF).train(7).save(Ending.STOP)
    other = new_trainer(OFF | {key: value}).resume()
    assert (other.step, other.names()) == (0, ["previous-7"])
    assert f"differs in {key}. It is kept as previous-7" in other.warnings()
    other.train(9).save(Ending.STOP)
    again = new_trainer(OFF).resume()
    assert (again.digest(), again.names()) == (first.digest(), ["previous-9", "step-7"])


def test_a_finished_job_starts_anew_and_its_results_do_not_pile_up(new_trainer):
    new_trainer(OFF | {"training.steps": 9}, "long").train()
    assert new_trainer(OFF | {"training.steps": 9}, "long").resume().finished
    for launch in "abc":
        trainer = new_trainer(OFF | {"training.steps": 2}, launch).resume()
        assert (trainer.step, trainer.finished) == (0, False)
        trainer.train()
    assert trainer.names() == ["previous-2", "previous-9", "step-2"]
    assert "That takes the place of previous-2" in trainer.warnings()


def test_a_short_trial_does_not_take_the_place_of_the_run(new_trainer):
    first = new_trainer(OFF, "a").train(30).save(Ending.STOP)
    new_trainer(OFF | {"training.steps": 10}, "b").resume().train(3).save(Ending.STOP)
    again = new_trainer(OFF, "c").resume()
    assert (again.digest(), again.names()) == (first.digest(), ["previous-3", "step-30"])
    again.storage.abandon(Rollback(term=1, step=2))
    assert again.storage.loadable_step() is None


def test_the_furthest_unfinished_run_outlasts_wrong_launches(new_trainer):
    new_trainer(OFF | {"training.steps": 35, "debug.seed": 5}).train()
    new_trainer(OFF).resume().train(30).save(Ending.STOP)
    for seed in 1, 2, 3:
        trainer = new_trainer(OFF | {"debug.seed": seed}).resume().train(1).save()
    assert trainer.names() == ["previous-1", "previous-30", "previous-35", "step-1"]
    assert new_trainer(OFF).resume().step == 30


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("relaunch", [OFF, {}])
def test_a_wrong_launch_costs_none_of_the_older_checkpoints(new_trainer, relaunch, is_damaged):
    first = new_trainer(OFF).train(1).save()
    first.request_fields["trusted_step"] = 4
    first.train(5).save().train(30).save(Ending.STOP)
    if is_damaged:
        (first.folder / "step-30" / "__0_0.distcp").unlink()
    assert new_trainer(OFF | {"debug.seed": 1}).resume().names() == ["previous-30"]
    again = new_trainer(relaunch).resume()
    assert (again.step, again.storage.oldest_step()) == (5 if is_damaged else 30, 1)


def test_two_jobs_at_once_remove_nothing_of_each_others(new_trainer):
    one, other = new_trainer(OFF), new_trainer(OFF | {"debug.seed": 1})
    one.train(20).save()
    assert other.train(3).save().train(25).save().names() == ["step-20", "step-25"]
    assert one.train(25).save().names() == ["previous-25", "step-25"]
    assert new_trainer(OFF | {"debug.seed": 1}).resume().digest() == other.digest()


def test_a_folder_that_cannot_be_changed_still_gives_the_jobs_own_run(new_trainer, monkeypatch):
    new_trainer(OFF).train(7).save()
    new_trainer(OFF | {"debug.seed": 1}).resume().train(9).save()

    def refuse(*_):
        raise PermissionError("read-only")

    monkeypatch.setattr("pathlib.Path.rename", refuse)
    trainer = new_trainer(OFF).resume()
    assert trainer.step == 7 and "cannot be renamed" in trainer.warnings()


RARELY = {"checkpoint.interval": 500}


def test_with_checkpoints_on_a_safety_checkpoint_does_not_hide_new_initial_weights(
    new_trainer, clean
):
    wrong, right = (
        RARELY | {"checkpoint.initial_load_path": str(clean.folder / name)}
        for name in ("step-10", "step-40")
    )
    first = new_trainer(wrong).resume().train(5).save()
    second = new_trainer(right).resume()
    assert second.step == 0 and second.model.weight.equal(clean.model.weight)
    assert "differs in the initial weights. It is kept as previous-5" in second.warnings()
    second.train(3).save(Ending.STOP)
    again = new_trainer(wrong).resume()
    assert (again.digest(), again.names()) == (first.digest(), ["previous-3", "step-5"])
    assert new_trainer(RARELY | {"checkpoint.load_step": 5}).resume().step == 5


@pytest.mark.parametrize("step", [1, 7])
def test_after_a_stop_a_job_with_checkpoints_goes_on_with_another_rate(new_trainer, step):
    new_trainer(RARELY).train(1).save().train(step).save(Ending.STOP)
    trainer = new_trainer(RARELY | HIGHER_RATE).resume()
    assert trainer.step == step and "whose job differs in optimizer.lr." in trainer.warnings()


def test_a_job_that_keeps_all_keeps_those_of_requests_and_endings(new_trainer):
    trainer = new_trainer(RARELY | {"checkpoint.keep_latest_k": 0}).train(1).save()
    for step in 2, 3:
        trainer.agent.requested_save = step
        trainer.train(step).save()
    trainer.train(4).save(Ending.STOP).train(5).save(Ending.STOP)
    assert trainer.names() == [f"step-{step}" for step in (2, 3, 4, 5)]


def test_a_job_whose_checkpoints_are_turned_on_goes_on(new_trainer, clean):
    off = new_trainer(OFF).train(7).save(Ending.STOP)
    other = new_trainer(HIGHER_RATE).resume()
    assert (other.step, off.names()) == (0, ["previous-7"])
    assert "differs in optimizer.lr. It is kept as previous-7" in other.warnings()
    on = new_trainer().resume()
    assert (on.step, on.names(), off.names()) == (7, ["step-7"], [])
    assert on.train().digest() == clean.digest()


def test_a_job_that_only_loads_saves_elsewhere_and_goes_on_from_there(new_trainer, folder, clean):
    settings = {"checkpoint.load_only": True, "checkpoint.load_step": 20}
    first = new_trainer(settings).resume().train(33).save(Ending.STOP)
    assert first.storage.oldest_step() == 20
    second = new_trainer(settings).resume()
    assert (second.step, second.train().digest()) == (33, clean.digest())
    assert new_trainer(settings).resume().step == 20
    assert names_in(folder) == ["step-10", "step-20", "step-30"]


def test_what_the_config_did_not_ask_for_neither_piles_up_nor_pushes_out(new_trainer):
    trainer = new_trainer({"checkpoint.keep_latest_k": 2}).train(1).save()
    trainer.agent.requested_save = 21
    trainer.train(21).save().train(22).save(Ending.STOP).train(23).save(Ending.STOP)
    trainer.train(24).save().train(25).save()
    assert trainer.names() == [f"step-{step}" for step in (10, 20, 21, 23, 25)]
    with full_disk():
        trainer.train(30)
    trainer.train(31).save().train(32).save()  # The first is the try after the failure.
    assert trainer.names() == [f"step-{step}" for step in (20, 21, 23, 31, 32)]


def test_a_save_leaves_an_optimizer_that_has_no_state_as_it_was(new_trainer, folder):
    settings = {"checkpoint.load_only": True, "checkpoint.exclude_from_loading": ["optimizer"]}
    trainer, steps = new_trainer(settings).resume(), []
    [optimizer] = trainer.optimizers
    optimizer.state.clear()
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    trainer.save(Ending.STOP)
    assert (trainer.names(), optimizer.state, steps) == (["step-30"], {}, [])
    assert new_trainer(settings).resume().train(32).digest() == trainer.train(32).digest()
    assert steps == [1, 1]


def test_nobody_is_waited_for_if_no_operator_could_mend_a_safety_checkpoint(new_trainer):
    trainer = new_trainer(OFF).train(2)
    trainer.folder.touch()
    assert trainer.save().failure.is_disk_error
    trainer.folder.unlink()
    with full_disk():  # A limit on a file's size, which no free space lifts.
        assert not trainer.save().failure.is_disk_error
    trainer.state_dict = lambda: open("/absent/vocabulary")  # noqa: SIM115
    assert "vocabulary" in trainer.save().failure.reason and not trainer.failure.is_disk_error


# The launch


@pytest.fixture
def assets(tmp_path_factory):
    assets = tmp_path_factory.mktemp("assets")
    (assets / "tokenizer.json").touch()
    return assets


@pytest.fixture
def job_with(tmp_path, assets):
    def job_with(settings=None):
        common = {"job.dump_folder": tmp_path, "checkpoint.enable": True, "enable": True}
        common |= {"group_size": 1, "model.hf_assets_path": assets}
        return JobSource("job.toml", "", flags(common | (settings or {})))

    return job_with


@pytest.fixture
def check(job_with):
    """Runs a job's check, and returns the fields of its answer to the controller."""

    def check(settings=None):
        source, sent = job_with(settings), []
        launch = LaunchSpec(source=source, trainer="torchtitan.train:Trainer", script="", ranks=1)
        tasks.check(SimpleNamespace(send=sent.append), CheckJob(launch, on_worker=True))
        [answer] = sent
        return asdict(answer.job if isinstance(answer, JobChecked) else answer)

    return check


IN_HF = {"checkpoint.last_save_in_hf": True}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (IN_HF, "last_save_in_hf needs safetensors"),
        (IN_HF | {"model.name": "no_adapter"}, "needs a state dict adapter"),
        (IN_HF | {"checkpoint.last_save_model_only": False}, "needs checkpoint.last_save_model_"),
        ({"checkpoint.initial_load_path": "absent"}, "there is no folder at absent"),
        ({"checkpoint.initial_load_path": "."}, "has no .metadata"),
        ({"checkpoint.folder": "file/checkpoint"}, "cannot write in"),
        ({"checkpoint.load_step": 5, "checkpoint.enable": False}, "needs checkpoint.enable"),
        ({"training.global_batch_size": 4 * 10**9}, "a step can have at most 65,536"),
    ],
)
def test_what_the_first_load_or_the_last_save_lacks_is_refused_at_launch(
    check, job_with, tmp_path, monkeypatch, settings, message
):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    spec = dataclasses.replace(llama3.get_train_spec(), state_dict_adapter=None)
    monkeypatch.setitem(train_spec._extra_train_specs, "no_adapter", spec)
    answer = check(settings)
    assert message in (answer.get("reason") or "".join(answer["problems"]))

    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", "http://127.0.0.1:1")
    monkeypatch.setattr(TomlJob, "start_logging", lambda job: None)
    monkeypatch.setattr(torchrun, "train_rank", lambda *_: pytest.fail("it would train"))
    with pytest.raises(ConfigError, match=message):
        torchrun.run(job_with(settings), Trainer)


def test_the_data_starts_over_once_for_each_number_of_streams(new_trainer, folder, check, assets):
    settings = {"checkpoint.exclude_from_loading": ["dataloader"], "training.steps": 50}
    settings |= {"model.hf_assets_path": str(assets)}
    new_trainer(settings).resume().train(40)
    settings |= {"lr_scheduler.warmup_steps": 15}
    assert "took effect when this command first ran" in "".join(check(settings)["warnings"])
    assert check(settings | {"group_size": 2})["warnings"] == []
    assert "has cursors for 1 data streams" in check({"group_size": 2})["reason"]


def test_a_whole_initial_checkpoint_needs_the_same_number_of_streams(clean, check):
    settings = {"checkpoint.initial_load_path": clean.folder / "step-30", "group_size": 2}
    assert check(settings)["problems"] == []
    settings |= {"checkpoint.initial_load_model_only": False}
    assert "has cursors for 1 data streams" in check(settings)["reason"]
    assert check(settings | {"group_size": 1})["problems"] == []
    assert check(settings | {"checkpoint.exclude_from_loading": ["dataloader"]})["problems"] == []


def test_the_launch_says_what_snapshots_take_and_if_this_host_lacks_that(check):
    assert "snapshots: 148 MB of each host's memory" in check(OFF)["description"]
    assert not any("snapshots" in each for each in check(OFF)["warnings"])
    too_large = check(OFF | {"model.name": "llama3", "model.flavor": "405B"})
    assert any("will use the disk in place of snapshots" in each for each in too_large["warnings"])


def test_the_launch_says_what_is_saved_where_and_how_large_it_is(check, tmp_path):
    assert check(OFF)["description"][-1] == (
        "safety checkpoint: the whole training state (about 74 MB), after 30 unsaved minutes and "
        f"at any ending, in {tmp_path}/safety_checkpoint"
    )
    assert "every 500 steps, after 30 unsaved minutes" in check()["description"][-1]
    answer = check(OFF | {"max_unsaved_minutes": 0})
    assert "checkpoints: none" in answer["description"][-1] and not answer["saves_checkpoints"]


@pytest.mark.parametrize(("gpus", "expected"), [(4, 4), (1, 0)])
def test_the_controller_learns_of_the_gpus_unless_ranks_share_one(
    check, monkeypatch, gpus, expected
):
    for module in tasks, layout:
        monkeypatch.setattr(module, "gpu_count", lambda: gpus)
    assert check({"group_size": 2})["gpus"] == expected


def test_the_check_of_a_valid_job_leaves_nothing_behind(check, tmp_path):
    assert check(IN_HF)["problems"] == []
    assert list(tmp_path.iterdir()) == []


# Whole jobs


@pytest.mark.soak
def test_all_ranks_go_back_to_one_step_and_skip_what_one_finds_damaged(start):
    settings = DETERMINISTIC | {
        "ranks_per_replica": 2,
        "checkpoint.enable": True,
        "checkpoint.interval": 10,
        "checkpoint.async_mode": "async",
        "probe.unused_parameter": True,
    }
    # The checkpoint of step 20 appears while the replicas find that they disagree.
    faults = ["slow:step=20:replica=0:phase=checkpoint:seconds=5", "bit_flip:step=22:phase=apply"]
    faults.append("bit_flip:step=22:replica=0:phase=apply")
    job = start(settings | {"inject": faults}).wait()
    states = job.states(but=22)
    assert [event["step"] for event in job.events("restored")] in ([10], [20])
    assert {step for step, _ in states} == set(range(1, 31)) - {22}

    for name in "step-20", "full-30", "step-30":
        file = job.folder / "checkpoint" / name / "__1_0.distcp"
        assert damage(file, "zero", random.Random(name))
    job = start(settings).wait()
    assert [event["step"] for event in job.events("restored")] == [10]
    assert job.console.count("is damaged: __1_0.distcp does not match its digest") == 3
    assert job.states(but=22) == states


@pytest.mark.long
def test_a_rollback_survives_total_losses_and_the_same_command(start):
    settings = DETERMINISTIC | {"group_size": 1, "checkpoint.enable": True}
    settings |= {"checkpoint.interval": 5, "training.steps": 18, "audit_interval": 0}
    settings |= {"snapshot_budget_percent": 0}
    old = start(settings).wait()
    shutil.rmtree(old.folder / "audit")

    settings |= HIGHER_RATE | {"checkpoint.load_step": 5, "checkpoint.keep_latest_k": 2}
    job = start(settings | {"inject": ["kill:step=8:replica=0", "kill:step=12:replica=0"]}).wait()
    assert [event["step"] for event in job.events("restored")] == [5, 5, 10]
    assert "the learning rate is now the config's 0.008" in job.console
    assert set(job.states()) == {(step, 0) for step in range(6, 19)}
    names = sorted(path.name for path in (job.folder / "checkpoint").iterdir())
    aside = ["abandoned-10", "abandoned-15", "abandoned-18", "export-18"]
    assert names == [*aside, "full-18", "step-15", "step-18"]

    # The check at launch cannot see this damage, and no other checkpoint is left to load.
    for file in (job.folder / "checkpoint").glob("[fs]*/*.distcp"):
        assert damage(file, "zero", random.Random(0))
    del settings["checkpoint.load_step"]
    job = start(settings).wait(code=1)
    assert "damaged-15" in job.events("job_ended")[0]["reason"]
    assert job.events("step") == []


# Ramps and gaps


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_ramp_or_a_gap_in_the_steps_to_come_is_the_same_command(new_trainer, has_checkpoints):
    settings = {"checkpoint.enable": has_checkpoints, "fault_tolerance.skip_batches": ["5"]}
    new_trainer(settings).train(until=20).save(Ending.STOP)
    later = {
        "fault_tolerance.skip_batches": ["5", "21-30"],
        "fault_tolerance.batch_ramp": [(21, 16)],
    }
    resumed = new_trainer(settings | later).resume()
    assert (resumed.step, resumed.warnings()) == (20, "")


def test_a_gap_in_the_trained_steps_needs_a_rollback_and_each_new_one_rolls_back_again(
    new_trainer, folder
):
    def skipping(*ranges, **more):
        more = {f"checkpoint.{key}": value for key, value in more.items()}
        return new_trainer({"fault_tolerance.skip_batches": list(ranges), **more}).resume()

    with pytest.raises(ConfigError, match=r"checkpoint\.load_step below 25"):
        skipping("25-26")
    assert skipping("25-26", load_step=20).train(until=30).step == 30
    assert skipping("25-26", load_step=20).step == 30
    with pytest.raises(ConfigError, match="has trained on that batch"):
        skipping("25-26", "25-26")
    branch = {"folder": "branch", "initial_load_model_only": False}
    with pytest.raises(ConfigError, match="has trained on that batch"):
        skipping("15", initial_load_path=str(folder / "step-20"), **branch)
    assert skipping("25-26", "28", load_step=20).step == 20

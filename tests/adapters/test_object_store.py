"""A checkpoint folder in an object store, against one on a disk. fsspec's memory is the store."""

import random
import uuid

import fsspec
import pytest
from small_trainer import SmallTrainer

from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job import places
from titan_elastic.job.holds import Hold
from titan_elastic.job.object_store import client
from titan_elastic.protocol.messages import Ending, Rollback
from titan_elastic.replica.checkpoints import loader

pytestmark = pytest.mark.usefixtures("one_rank")
MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def url():
    yield f"memory://{uuid.uuid4().hex}/checkpoint"
    MEMORY.store.clear()


def in_use(folder):
    return [each.path.name for each in index.entries(folder) if each.is_in_use()]


def flip_a_bit(checkpoint):
    with fsspec.open(file := f"{places.files_of(checkpoint)}/__0_0.distcp") as stream:
        data = bytearray(stream.read())
    data[len(data) // 2] ^= 1
    with fsspec.open(file, "wb") as stream:
        stream.write(data)


def live_through(seed, run_dir, folder):
    """Returns what a user would see after each of some random launches."""
    dice, seen = random.Random(seed), []
    for launch in range(7):
        settings = {"checkpoint.folder": folder, "checkpoint.keep_latest_k": dice.choice([0, 2])}
        settings["optimizer.lr"] = dice.choice([1e-3, 1e-3, 2e-3])
        if dice.random() < 0.25:
            settings["checkpoint.load_step"] = dice.choice([10, 20])
        trainer = SmallTrainer(run_dir, settings, f"launch{launch}", f"a.{launch}")
        try:
            trainer.resume()
        except ConfigError as error:
            seen.append(str(error).replace(str(trainer.folder), ""))
            continue
        if not trainer.finished:
            trainer.train(until=min(39, trainer.step + dice.randint(1, 15)))
            match dice.choice(["stop", "fenced", "rollback", "damage", "finish", "kill"]):
                case "stop":
                    trainer.save(Ending.STOP)
                case "fenced":
                    trainer.save(Ending.STOP, fenced=True)
                case "rollback":
                    trainer.storage.abandon(Rollback(term=1, step=trainer.step - 8))
                case "damage" if names := in_use(trainer.folder):
                    flip_a_bit(trainer.folder / names[-1])
                case "finish":
                    trainer.train()
        names = [each.path.name for each in index.entries(trainer.folder)]
        warnings = trainer.warnings().replace(str(trainer.folder), "")
        seen.append((trainer.digest(), trainer.saves, names, warnings))
    return seen


@pytest.mark.parametrize("seed", range(10))
def test_launches_see_the_same_in_a_store_as_on_a_disk(tmp_path, url, seed):
    assert live_through(seed, tmp_path / "a", url) == live_through(seed, tmp_path / "b", "saved")


@pytest.mark.long
def test_wherever_a_writer_stops_only_whole_checkpoints_load_and_nothing_leaks(
    tmp_path, url, monkeypatch
):
    """It stops before each of the changes that a save and its clean-up make."""
    settings = {"checkpoint.folder": url, "checkpoint.keep_latest_k": 2}
    first = SmallTrainer(tmp_path, settings).train(until=20)
    before, states = dict(MEMORY.store), {20: first.digest()}
    states[30] = first.train(until=30).digest()

    def stopping(name):
        def change(self, *args, **named):
            changes.append(name)
            if len(changes) > allowed:
                raise PermissionError("the writer is gone")
            return getattr(MEMORY, name)(*args, **named)

        return change

    class Mortal(type(MEMORY)):
        pipe_file, cp_file, rm_file, rm = map(stopping, ["pipe_file", "cp_file", "rm_file", "rm"])

    resumed_at = []
    for allowed in range(100):
        MEMORY.store.clear()
        MEMORY.store.update(before)
        changes, trainer = [], SmallTrainer(tmp_path, settings, incarnation_id="b2").resume()
        with monkeypatch.context() as patch:
            patch.setattr(client.client_for(url), "_fs", Mortal())
            trainer.train(until=30)
        after = SmallTrainer(tmp_path, settings, incarnation_id="c3").resume()
        assert (after.digest(), after.warnings()) == (states[after.step], "")
        resumed_at.append(after.step)
        after.train()
        locations = {each.location for each in after.folder.iterdir()}
        assert after.names() == ["full-40", "step-30", "step-40"]
        keys = [key.partition("/checkpoint/")[2] for key in MEMORY.find(url)]
        assert {key.rpartition("/")[0] for key in keys if key.count("/") == 2} == locations
        if len(changes) <= allowed:
            break
    assert resumed_at == sorted(resumed_at) and {*resumed_at} == {20, 30}


def test_two_replicas_that_publish_one_step_at_once_both_keep_a_whole_checkpoint(tmp_path, url):
    trainer = SmallTrainer(tmp_path, {"checkpoint.folder": url}).train(until=10)
    first = dict(MEMORY.store)
    MEMORY.store.clear()
    SmallTrainer(tmp_path, {"checkpoint.folder": url}, incarnation_id="b2").train(until=10)
    MEMORY.store.update(first)

    assert in_use(trainer.folder) == ["fenced-10-a1_0", "step-10"]
    later = SmallTrainer(tmp_path, {"checkpoint.folder": url}, incarnation_id="c3").resume()
    assert later.digest() == trainer.digest()
    assert later.train(until=20).names() == ["step-10", "step-20"]


def test_checkpoints_that_were_uploaded_or_deleted_by_hand_count_as_on_a_disk(tmp_path, url):
    local = SmallTrainer(tmp_path / "local").train(until=30)
    (local.folder / "step-30" / index.MANIFEST).unlink()
    MEMORY.put(str(local.folder), url, recursive=True)
    settings = {"checkpoint.folder": url}
    assert SmallTrainer(tmp_path, settings).resume().digest() == local.digest()

    back = SmallTrainer(tmp_path, settings | {"checkpoint.load_step": 10}).resume().train(until=20)
    assert back.names() == ["abandoned-20", "abandoned-30", "step-10", "step-20"]
    origin = {"checkpoint.initial_load_path": f"{url}/abandoned-30"}
    origin["checkpoint.initial_load_model_only"] = False
    assert SmallTrainer(tmp_path / "branch", origin).resume().digest() == local.digest()

    MEMORY.rm(f"{url}/step-20", recursive=True)
    again = SmallTrainer(tmp_path, settings, incarnation_id="b2").resume()
    assert again.step == 10
    assert again.train(until=20).names() == ["abandoned-30", "step-10", "step-20"]
    assert again.warnings() == ""


def test_a_copy_of_a_published_prefix_loads_and_can_be_set_aside(tmp_path, url):
    source = SmallTrainer(tmp_path / "a", {"checkpoint.folder": f"{url}-first"}).train(until=20)
    for name in "step-10", "step-20":
        MEMORY.copy(f"{url}-first/{name}", f"{url}/{name}", recursive=True)
    resumed = SmallTrainer(tmp_path, {"checkpoint.folder": url}).resume()
    assert (resumed.digest(), resumed.warnings()) == (source.digest(), "")
    SmallTrainer(tmp_path, {"checkpoint.folder": url, "checkpoint.load_step": 10}).resume()
    assert resumed.names() == ["abandoned-20", "step-10"]
    assert index.checked_manifest(resumed.folder / "abandoned-20").step == 20


def test_a_name_whose_files_were_deleted_is_damaged(tmp_path, url):
    trainer = SmallTrainer(tmp_path, {"checkpoint.folder": url}).train(until=20)
    MEMORY.rm(places.files_of(trainer.folder / "step-20"), recursive=True)
    assert index.newest_step(trainer.folder) == 10
    resumed = SmallTrainer(tmp_path, {"checkpoint.folder": url}).resume()
    assert (resumed.step, resumed.names()) == (10, ["damaged-20", "step-10"])


def test_a_rollback_waits_for_a_store_that_is_out(tmp_path, url, monkeypatch):
    trainer = SmallTrainer(tmp_path, {"checkpoint.folder": url}).train(until=30)
    store = trainer.folder.client
    store._outage = "it is out"
    monkeypatch.setattr(loader.time, "sleep", lambda _: setattr(store, "_outage", ""))
    assert trainer.storage.oldest_step() == 0
    trainer.storage.abandon(Rollback(term=1, step=15))
    assert in_use(trainer.folder) == ["step-10"] and trainer.sent("waiting")


def test_a_publish_whose_answer_is_lost_is_announced_by_the_next_try(tmp_path, url, monkeypatch):
    trainer = SmallTrainer(tmp_path, {"checkpoint.folder": url}, "launch").train(until=40)
    trainer.save(Ending.STOP).messages.clear()
    put = trainer.folder.client.put

    def put_and_fail(key, *data):
        put(key, *data)
        if key.endswith(".step-40") and "partial" not in key:
            raise client.Outage("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(trainer.folder.client, "put", put_and_fail)
        assert trainer.train().failure
    assert trainer.save(Ending.FINISH).failure is None
    assert [each["step"] for each in trainer.sent("checkpoint")] == [40]
    assert MEMORY.exists(f"{url}/step-40/.metadata")


@pytest.mark.parametrize("is_in_store", [False, True])
def test_a_held_checkpoint_outlasts_the_clean_up_until_it_is_released(tmp_path, url, is_in_store):
    settings = {"checkpoint.folder": url if is_in_store else "saved", "checkpoint.interval": 5}
    trainer = SmallTrainer(tmp_path, settings | {"checkpoint.keep_latest_k": 2})
    with Hold(tmp_path, 5):
        assert in_use(trainer.train(until=20).folder) == ["step-5", "step-15", "step-20"]
    (tmp_path / "holds" / "15-1000-killed").touch()
    assert in_use(trainer.train(until=25).folder) == ["step-20", "step-25"]
    assert list((tmp_path / "holds").iterdir()) == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sftp://me:hunter2@host/folder", "cannot have a password"),
        ("simplecache::s3://bucket/folder", "must be one protocol"),
        ("s3://", "with a bucket"),
        ("nonesuch://bucket/folder", "Protocol not known"),
    ],
)
def test_a_url_that_cannot_serve_is_refused(text, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        index.entries(places.at(text))
    assert "hunter2" not in str(refusal.value)

"""Slot streams and their reader processes, on loaders that count."""

import contextlib
import glob
import io
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from types import ModuleType, SimpleNamespace

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import wait_until

from titan_elastic.config import ConfigError
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.messages import ReaderState
from titan_elastic.protocol.plans import Shipment, Supply
from titan_elastic.replica.data import generators
from titan_elastic.replica.data import streams as streams_module
from titan_elastic.replica.data.cursor import CHECKED_BATCHES, Cursor, DataError
from titan_elastic.replica.data.files import DataFiles
from titan_elastic.replica.data.generators import global_states, set_global_states
from titan_elastic.replica.data.reader import start_reader_server
from titan_elastic.replica.data.source import DataSource
from titan_elastic.replica.data.stream import ReadAhead
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.heartbeat import HeartbeatSender

SLOT, BATCHES, STEPS_AHEAD = 1, 2, 5
EVEN = BatchSchedule(BATCHES)
READ_HERE = Supply(readers={SLOT: 0})
SHIPMENT = Shipment(SLOT, sender=0, receiver=0, start=0, stop=None)

with_and_without_a_reader = pytest.mark.parametrize("steps_ahead", [0, STEPS_AHEAD])


class Counter:
    def __init__(self, slot):
        self.at = 100 * slot

    def __iter__(self):
        for self.at in itertools.count(self.at + 1):  # noqa: B020
            yield self.batch()

    def batch(self):
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state_dict):
        self.at = state_dict["at"]


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def streams(warnings):
    made, before = [], global_states()

    def make(loader=Counter, steps_ahead=STEPS_AHEAD, own=False, schedule=EVEN, **options):
        source = DataSource(loader, show_warning=warnings.append, **options)
        server = start_reader_server(source) if steps_ahead else None
        own_loader = own and source.build_own(SLOT)
        source.settle()
        read_ahead = ReadAhead(steps_ahead, server) if server else None
        made.append(SlotStreams(2, source, schedule, HeartbeatSender(None), read_ahead))
        made[-1].loader = own_loader
        return made[-1]

    yield make
    for each in made:
        each.close()
    set_global_states(before)


def read(streams, step=None):
    step = step or streams.positions[SLOT] + 1
    streams.follow(READ_HERE, 0, step, last_step=1000)
    return streams.read(SLOT, step)


def train(streams, steps):
    batches = []
    for _ in range(steps):
        batches += read(streams)
        streams.advance({SLOT: streams.cursor_after(SLOT)})
    return batches


def status(streams):
    [only] = streams.statuses([[figure] for figure in streams.own_figures()])
    return only


def fill(streams, steps=STEPS_AHEAD):
    read(streams)
    wait_until(lambda: status(streams).steps == steps, "the reader")
    return streams


def taking_over(old, new):
    new.load_state_dict(pickle.loads(pickle.dumps(old.state_dict())))
    return new


def ship(sender, receiver):
    receiver.expect([SHIPMENT], replica=0)
    receiver.unpack(SHIPMENT, sender.pack(SHIPMENT))


@with_and_without_a_reader
def test_a_stream_follows_a_ramp_and_its_gaps_also_after_a_takeover(streams, steps_ahead):
    schedule = BatchSchedule(1, ramp=((3, 2),), skipped=((2, 2), (4, 9)))
    first, second = (streams(steps_ahead=steps_ahead, schedule=schedule) for _ in range(2))
    assert train(first, 4) == [101, 103, 104, 105, 118, 119]
    assert train(taking_over(first, second), 1) == [120, 121]


@with_and_without_a_reader
def test_batches_that_were_read_for_another_step_are_read_again(streams, steps_ahead):
    own = streams(steps_ahead=steps_ahead, schedule=BatchSchedule(1, ramp=((50, 3),)))
    assert read(own, step=1) == [101]
    assert read(own, step=50) == [101, 102, 103]


@with_and_without_a_reader
def test_a_batch_is_kept_until_it_commits_and_another_replica_goes_on_after_it(
    streams, steps_ahead
):
    first, second = streams(steps_ahead=steps_ahead), streams(steps_ahead=steps_ahead)
    assert read(first) == read(first) == [101, 102]
    assert second.read(SLOT, 1) is None
    second.advance({SLOT: first.cursor_after(SLOT)})
    assert read(second) == [103, 104]


@with_and_without_a_reader
def test_a_loader_that_records_no_position_is_refused(streams, steps_ahead):
    class Forgetful(Counter):
        def state_dict(self):
            return {}

    with pytest.raises(ConfigError, match="Forgetful does not change"):
        read(streams(Forgetful, steps_ahead))


def test_a_loader_draws_the_same_numbers_in_a_reader_and_in_the_trainer(streams):
    class Noisy(Counter):
        def batch(self):
            return random.random()

    assert train(streams(Noisy), 8) == train(streams(Noisy, steps_ahead=0), 8)


def test_a_backup_trains_on_shipped_batches_while_it_seeks(streams, tmp_path):
    class Slow(Counter):
        def load_state_dict(self, state_dict):
            wait_until((tmp_path / "done").exists, "the end of the seek")
            assert state_dict["at"] == 100 + BATCHES * (6 + STEPS_AHEAD) - CHECKED_BATCHES - 6
            super().load_state_dict(state_dict)

    train(first := streams(), 6)
    backup = taking_over(first, streams(Slow))
    ship(fill(first), backup)
    batches = train(backup, STEPS_AHEAD - 1)
    assert status(backup).reader is ReaderState.SEEKING
    (tmp_path / "done").touch()
    assert batches + train(backup, 6) == list(range(113, 133))


def test_batches_that_do_not_follow_from_the_committed_cursor_are_dropped(streams):
    own = fill(streams())
    elsewhere = Cursor.saved(pickle.dumps({"at": 150}), trail=None)
    own.load_state_dict({"cursors": [elsewhere] * 2, "positions": [1, 1]})
    assert read(own) == [151, 152]


def test_a_reader_that_is_killed_is_replaced(streams, warnings):
    class Pid(Counter):
        def batch(self):
            return numpy.array(self.at), os.getpid()

    own = fill(streams(Pid))
    [(_, reader), _] = read(own)
    psutil.Process(reader).kill()
    rows, pids = zip(*train(own, 10), strict=True)
    assert rows == tuple(range(101, 121)) and os.getpid() not in pids and warnings == []
    wait_until(lambda: not psutil.pid_exists(reader), "the reader to be reaped")


def test_a_bad_row_raises_in_the_trainer_and_only_when_its_step_comes(streams):
    class Broken(Counter):
        def batch(self):
            if self.at == 107:
                raise ValueError("a bad row")
            return self.at

    own = streams(Broken)
    assert train(own, 3) == list(range(101, 107))
    with pytest.raises(ValueError, match="a bad row"):
        read(own)


def test_a_loader_that_cannot_be_forked_is_read_in_the_trainer_with_a_warning(streams, warnings):
    class Locked(Counter):
        def batch(self):
            return self.at, lock  # It cannot be pickled.

    lock = threading.Lock()
    assert [row for row, _ in train(streams(Locked), 2)] == [101, 102, 103, 104]
    assert ["cannot be read in a process of its own" in each for each in warnings] == [True]


def test_a_loader_that_waits_for_the_other_ranks_is_read_in_the_trainer(streams, warnings):
    def build_after_a_barrier(slot):
        group.barrier().wait()
        return Counter(slot)

    store = dist.HashStore()
    group = dist.ProcessGroup(store, 0, 1)
    gloo = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, 0, 1))
    assert train(streams(build_after_a_barrier), 1) == [101, 102]
    assert len(warnings) == 1


def test_large_batches_are_read_fewer_steps_ahead(streams, monkeypatch):
    class Large(Counter):
        def batch(self):
            return torch.zeros(1 << 20, dtype=torch.uint8)[:50_000]

    monkeypatch.setattr(streams_module, "READ_AHEAD_BYTES", 350_000)
    own = fill(streams(Large, steps_ahead=1000), steps=3)
    assert len(own.pack(SHIPMENT)) < 350_000


def test_a_reader_keeps_none_of_the_trainers_connections_open(streams):
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            fill(streams())
        theirs.settimeout(60)
        assert theirs.recv(1) == b""


class Shuffled(Counter):
    """Its state lacks its buffer."""

    def __iter__(self):
        dice, rows = random.Random(0), super().__iter__()
        buffer = list(itertools.islice(rows, 10))
        for row in rows:
            at = dice.randrange(10)
            yield buffer[at]
            buffer[at] = row


class Global(Counter):
    def batch(self):
        return random.random(), numpy.random.random(), torch.rand(()).item()


class Unseeded(Counter):
    def __init__(self, slot):
        super().__init__(slot)
        self.dice = random.Random(), numpy.random.default_rng()

    def batch(self):
        return [each.random() for each in self.dice]


@pytest.mark.parametrize(
    "loader, steps_ahead, is_replayed",
    [(Shuffled, 2, True), (Global, 2, False), (Unseeded, 0, True)],
)
def test_a_stream_is_reopened_exactly_whatever_its_state_lacks(
    streams, warnings, loader, steps_ahead, is_replayed
):
    train(first := streams(loader, 0, seed=1), 12)
    second = taking_over(first, streams(loader, steps_ahead, seed=2))
    assert train(second, 3) == train(first, 3)
    assert ["reading it from its start" in each for each in warnings] == [True] * is_replayed


def test_a_loader_that_seeds_a_global_generator_draws_what_it_would_alone(streams):
    class Seeding(Counter):
        def __init__(self, slot):
            super().__init__(slot)
            random.seed(slot)

        def batch(self):
            return random.random()

    own, rows = streams(Seeding, 0), []
    for step in range(3):
        rows += train(own, 1)
        random.seed(step)
    assert rows == list(itertools.islice(Seeding(SLOT), 6))


def test_only_a_generator_that_the_user_has_seeded_is_kept(monkeypatch):
    monkeypatch.setattr(generators, "_unseeded", {})
    numpy.random.seed()
    generators.note_unseeded()
    random.sample(range(5000), 2000)
    numpy.random.seed(3)
    assert generators.seeded_by_user().keys() == {"numpy"}


@with_and_without_a_reader
def test_a_stream_that_cannot_be_repeated_is_refused(streams, steps_ahead):
    class Timed(Counter):
        def batch(self):
            return time.time_ns()

    train(first := streams(Timed, 0), 12)
    with pytest.raises(DataError, match="slot 1 is not what was trained on, in its first 2 "):
        read(taking_over(first, streams(Timed, steps_ahead)))


def test_a_cursor_fits_moved_data_and_other_batch_sizes_but_no_other_data(streams):
    train(first := streams(steps_ahead=0, name="web", shape="2"), 12)

    def resumed(loader, **options):
        return train(taking_over(first, streams(loader, 0, **options)), 1)

    class Other(Counter):
        def batch(self):
            return -self.at

    assert resumed(Counter, name="copy", shape="2") == [125, 126]
    assert resumed(Other, name="web", shape="4") == [-125, -126]
    for shape in "2", "4":
        with pytest.raises(DataError, match="The data was web, and is books"):
            resumed(Other, name="books", shape=shape)


def test_a_batch_that_the_trainers_generator_holds_is_not_lost(streams):
    def one_ahead(rows):
        return (row for row, _ in itertools.pairwise(rows))

    train(first := streams(steps_ahead=0, iterate=one_ahead), 12)
    second = taking_over(first, streams(steps_ahead=0, iterate=one_ahead))
    assert train(second, 1) == [125, 126]
    assert train(taking_over(second, streams(steps_ahead=0, iterate=one_ahead)), 1) == [127, 128]


@pytest.fixture
def shards(tmp_path, streams):
    """Makes the streams of a launch, which read the lines of `data/*.txt`."""
    folder = tmp_path / "data"
    folder.mkdir()
    for name in "bc":
        (folder / f"{name}.txt").write_text("".join(f"{name}{n:099}\n" for n in range(30)))
    time.sleep(0.02)  # A newer file passes for the loader's own work.

    class Lines(Counter):
        def __init__(self, slot):
            self.at, self.files = 0, sorted(glob.glob(f"{folder}/*.txt"))

        def batch(self):
            with open(self.files[self.at // 30]) as file:
                return file.readlines()[self.at % 30]

    records = tmp_path / "run" / "files"
    return folder, lambda launch: streams(Lines, 0, folder=records, launch_id=launch)


def test_a_file_that_appears_is_left_out_until_the_next_launch(shards, warnings):
    folder, launch = shards
    train(first := launch("one"), 10)
    (folder / "a.txt").write_text("new\n" * 30)
    time.sleep(0.02)
    with pytest.raises(DataError, match="Files have been changed, added or removed"):
        read(taking_over(first, launch(None)))
    assert train(taking_over(first, launch("one")), 10) == train(first, 10)
    assert ["a.txt has appeared" in each for each in warnings] == [True]


def test_a_file_that_changes_stops_its_stream_and_a_resume_takes_the_new_one(shards, warnings):
    folder, launch = shards
    train(first := launch("one"), 10)
    (folder / "c.txt").write_text("mended\n" * 30)
    with pytest.raises(DataError, match=r"c\.txt has changed since the launch"):
        train(first, 10)
    time.sleep(0.02)
    assert train(taking_over(first, launch("two")), 1)[-1] == "mended\n"
    assert ["not those of the last launch" in each for each in warnings] == [True]
    (folder / "c.txt").unlink()
    with pytest.raises(DataError, match=r"c\.txt has been removed"):
        read(taking_over(first, launch("two")))


def test_a_file_that_is_touched_is_kept_and_one_of_the_same_size_is_not(shards, warnings):
    folder, launch = shards
    train(first := launch("one"), 10)
    (folder / "c.txt").touch()
    assert train(taking_over(first, launch("one")), 10)[-1].startswith("c")
    assert ["have other times" in each for each in warnings] == [True]
    (folder / "c.txt").write_text((folder / "b.txt").read_text())
    with pytest.raises(DataError, match=r"c\.txt has changed since the launch"):
        train(first, 10)


def test_a_shard_that_is_being_written_is_left_out(shards):
    folder, _ = shards

    def listing():
        with DataFiles(folder.parent / "run" / "files" / "0", "one", print).building():
            if later:
                subprocess.run(["touch", folder / "d.txt"], check=True)
            return sorted(os.listdir(folder))

    later = False
    first, later = listing(), True
    assert listing() == first


def test_a_loader_may_empty_a_cache_that_has_an_index(shards):
    folder, launch = shards
    (folder / "index.json").write_text("{}")
    train(first := launch("one"), 5)
    (folder / "c.txt").unlink()
    assert train(taking_over(first, launch("one")), 5) == train(first, 5)


def test_a_change_is_found_in_a_file_that_is_opened_natively_through_a_link(shards):
    folder, _ = shards
    (link := folder.with_name("link")).symlink_to(folder)
    with (files := DataFiles(None, None, print)).building():
        os.listdir(link)
    (folder / "new").write_text("other\n" * 300)
    (folder / "new").replace(folder / "c.txt")
    with io.FileIO(link / "c.txt"), pytest.raises(DataError, match=r"c\.txt has changed"):
        files.check_open_files()


def test_a_record_that_crashes_its_reader_is_named_and_never_read_in_the_trainer(streams):
    class Crashing(Counter):
        def batch(self):
            if self.at == 107:
                assert os.getpid() != trainer
                os.kill(os.getpid(), signal.SIGKILL)
            return self.at

    trainer = os.getpid()
    own = streams(Crashing)
    assert train(own, 3) == list(range(101, 107))
    with pytest.raises(DataError, match="slot 1 was killed by SIGKILL again and again, after 6"):
        read(own)


def test_a_loader_can_terminate_its_pool(streams):
    class Pooled(Counter):
        def batch(self):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply_async(time.sleep, [1000])
                time.sleep(0.01)
            return self.at

    assert train(streams(Pooled, steps_ahead=1), 1) == [101, 102]


def test_a_reader_has_nothing_that_the_trainer_made_after_the_server_began(streams):
    class Looking(Counter):
        def __init__(self, slot):
            super().__init__(slot)
            self.found = len(model)

        def batch(self):
            return numpy.array(self.at), self.found, os.getppid()

    model = []
    own = streams(Looking)
    model.append("weights")
    [(_, found, server), _] = read(own)
    assert found == 0

    [reader] = psutil.Process(server).children()
    psutil.Process(server).kill()
    wait_until(lambda: not reader.is_running() or reader.status() == "zombie", "the reader's end")
    rows, _, parents = zip(*train(own, 8), strict=True)
    assert rows == tuple(range(101, 117)) and parents[-1] not in (server, os.getppid())


curriculum = SimpleNamespace(level=0, unrelated=0)


class Steered(Counter):
    def __init__(self, slot):
        super().__init__(slot)
        self.weights, self.files = [0], {Counter: ["a key may be any object"]}

    def batch(self):
        assert self.files
        return self.at, curriculum.level, self.weights[0]


def test_the_trainers_steering_reaches_the_next_batch_and_whoever_takes_over(
    streams, warnings, monkeypatch
):
    monkeypatch.setattr(curriculum, "level", 0)
    first = fill(streams(Steered, own=True))
    curriculum.unrelated += 1
    train(first, 2)
    assert warnings == []
    first.loader.weights[0] = 7
    for step in range(2, 12):
        curriculum.level = step
        assert train(first, 1)[0] == (101 + 2 * step, step, 7)
    assert ["the trainer changes weights" in each or "level" in each for each in warnings] == [True]

    first.loader.weights[0] = 8
    state = pickle.dumps(first.state_dict())
    curriculum.level = 0
    second = streams(Steered, own=True)
    second.load_state_dict(pickle.loads(state))
    assert train(second, 1)[0] == (125, 11, 8)
    curriculum.level = 0  # What it was in this process before the load.
    assert train(second, 1)[0] == (127, 0, 8)


@pytest.mark.parametrize("is_undone_by_the_trial", [False, True])
def test_steering_in_a_pass_counts_once_however_many_there_are(streams, is_undone_by_the_trial):
    own = streams(Steered, own=True, is_steered_after_reads=True)
    read(own)
    for _ in range(3):
        with own.on_trial():
            own.loader.weights[0] += 1
            if own.is_outdated(SLOT):
                own.read_again(SLOT)
            own.loader.weights[0] -= is_undone_by_the_trial
        assert own.loader.weights == [0]
        assert read(own)[0] == (101, 0, 1)


def test_steering_that_a_step_takes_back_reaches_that_step_only(streams):
    own = streams(Steered, own=True, is_steered_after_reads=True)
    with own.on_trial():
        own.loader.weights = [1]
        own.is_outdated(SLOT)
    assert [weight for *_, weight in train(own, 2)] == [1, 1, 0, 0]


def test_steering_between_the_read_and_the_pass_has_the_step_read_again(streams):
    own = streams(Steered, own=True)
    read(own)
    assert not own.is_outdated(SLOT)
    own.loader.weights = [3]
    assert own.is_outdated(SLOT)
    own.read_again(SLOT)
    assert read(own)[0] == (101, 0, 3)


def test_the_globals_of_an_editable_torchtitan_are_watched(streams, monkeypatch):
    module = ModuleType("torchtitan.experiments.mine")
    module.__file__ = __file__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("LEVEL = 0\ndef batch(self): return self.at, LEVEL", vars(module))
    own = fill(streams(type("Fork", (Counter,), {"batch": module.batch}), own=True))
    module.LEVEL = 1
    assert train(own, 1)[0] == (101, 1)


def test_what_the_trainers_constructor_sets_in_its_loader_is_set_in_all(warnings):
    source = DataSource(Steered, show_warning=warnings.append)
    read_ahead = ReadAhead(STEPS_AHEAD, start_reader_server(source))
    source.build_own(0).weights = [5]
    source.settle()
    with contextlib.closing(SlotStreams(2, source, EVEN, HeartbeatSender(None), read_ahead)) as own:
        assert read(fill(own))[0] == (101, 0, 5) and warnings == []


def test_steering_that_cannot_be_carried_to_another_loader_is_named(streams):
    own = streams(Steered, own=True)
    train(own, 1)
    own.loader.weights = [threading.Lock()]
    with pytest.raises(DataError, match="has changed weights in its data loader"):
        read(taking_over(own, streams(Steered, 0, own=True)))

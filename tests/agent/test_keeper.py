"""Real keepers and the real `Shards` of a small model, over loopback."""

import contextlib
import gc
import os
import socket

import pytest
import torch
from harness import wait_until
from plain_engine import PlainEngine, batch_at
from plain_job import SECRET, shards_of

from titan_elastic.agent.keeper import Keeper
from titan_elastic.devices import host_memory
from titan_elastic.ipc import keeper as wire
from titan_elastic.ipc.keeper import Get, Link, ListShards
from titan_elastic.protocol.messages import StateVersion


@pytest.fixture
def keepers():
    with contextlib.ExitStack() as stack:
        made = [Keeper("127.0.0.1", SECRET, lambda: None) for _ in range(3)]
        yield [stack.enter_context(contextlib.closing(each)).address for each in made]


class Average:
    def __init__(self):
        self.tensors = {"odd": torch.zeros(3, dtype=torch.bfloat16), "empty": torch.zeros(0)}

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state_dict):
        self.tensors = state_dict


class Rank:
    def __init__(self, keepers, own, partner="", rank=0, term=1):
        self.engine, self.average, self.term, self.kept = PlainEngine(own), Average(), term, None
        self.engine.state.objects["average"] = self.average
        large = torch.arange(1 << 18) + own
        self.engine.state.averages = lambda: [large]
        self.shards = shards_of(self.engine.state, keepers, own, partner, rank)

    def step_and_copy(self, step):
        self.engine.local_step(step, [batch_at(0, step)])
        self.average.tensors["grows"] = torch.arange(5000.0 * step).view(100, -1).T
        self.shards.reserve(self.term, self.kept).result()
        self.shards.copy(midway=lambda: None)
        self.shards.wait_for_copy()

    def take(self, step):
        self.step_and_copy(step)
        version = StateVersion(self.term, step, str(step))
        self.warning = self.shards.seal(version, self.term, self.kept, 0.0).result()
        self.kept = version
        return version

    def load(self, version, address):
        self.shards.fetch(version, address, self.term)
        self.shards.load()
        return self.state()

    def state(self):
        tensors = [*self.engine.state.tensors(), *self.average.tensors.values()]
        return [(each.tolist(), each.stride()) for each in tensors], self.engine.schedule.last_epoch

    def steps_at(self, address):
        return sorted(each.version.step for each in self.shards.survey_keepers()[address] or ())


def test_either_copy_gives_the_state_and_only_a_lacking_one_crosses_the_network(
    keepers, monkeypatch
):
    writer = Rank(keepers, 0, partner=keepers[1])
    *_, version = map(writer.take, (1, 2, 3))
    expected = writer.state()
    writer.step_and_copy(4)  # It dies before that one is sealed.
    assert writer.steps_at(keepers[0]) == writer.steps_at(keepers[1]) == [2, 3]

    sent, send = [], Link.send_bytes
    monkeypatch.setattr(Link, "send_bytes", lambda *own: sent.append(own) or send(*own))
    for own in 0, 1:
        assert Rank(keepers, own, term=2).load(version, keepers[own]) == expected and not sent
    assert Rank(keepers, 2, term=2).load(version, keepers[1]) == expected and len(sent) == 1
    assert writer.steps_at(keepers[2]) == [3]


@pytest.mark.parametrize("damage", ["tensor", "description", "cut short"])
def test_a_damaged_shard_is_found_before_the_state_changes_and_is_dropped(keepers, damage):
    version = Rank(keepers, 0).take(1)
    with wire.asking(keepers[0], SECRET, 60, Get(0, version, sends_bytes=False)) as link:
        answer = link.answer()
    with open(answer.path, "r+b") as file:
        if damage == "cut short":
            file.truncate(10)
        else:
            os.pwrite(file.fileno(), b"?", 0 if damage == "tensor" else answer.labels[0].size - 1)
    reader = Rank(keepers, 0)
    with pytest.raises(OSError, match="damaged"):
        reader.load(version, keepers[0])
    assert reader.state() == Rank(keepers, 0).state() and reader.steps_at(keepers[0]) == []


def test_a_partner_that_is_gone_costs_only_the_second_copy(keepers):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
    writer = Rank([*keepers, address], 0, partner=address)
    writer.take(1)
    assert "does not take a second copy" in writer.warning
    assert (writer.steps_at(keepers[0]), writer.steps_at(address)) == ([1], [])


def test_a_later_term_shuts_an_earlier_out_and_frees_the_ranks_that_have_moved(keepers):
    old, new = Rank(keepers, 0, rank=0), Rank(keepers, 0, rank=1, term=2)
    old.take(1)
    new.take(5)
    assert new.steps_at(keepers[0]) == [1, 5]  # Only its own rank has sealed the new one.
    new.take(6)
    assert new.steps_at(keepers[0]) == [5, 6]
    with pytest.raises(OSError, match="a later term"):
        old.take(2)


def test_a_cleared_keeper_and_its_rank_hold_no_memory():
    def buffers():
        links = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
        return sum("memfd:snapshot" in each for each in links)

    gc.collect()
    before = buffers()
    with contextlib.closing(Keeper("127.0.0.1", SECRET, lambda: None)) as keeper:
        writer = Rank([keeper.address], 0)
        writer.take(1)
        assert keeper.is_in_use and buffers() > before
        keeper.clear()
        writer.shards.free()
        wait_until(lambda: buffers() <= before, "the buffers to be freed")
        writer.take(2)
        assert writer.steps_at(keeper.address) == [2]


def test_only_the_secret_opens_a_keeper(keepers):
    Rank(keepers, 0).take(1)
    with pytest.raises(ConnectionError), wire.asking(keepers[0], "", 60, ListShards()) as link:
        link.answer()


@pytest.mark.parametrize(
    ("line", "limit", "use", "cache"),
    [
        ("0::/job/step", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/job/step",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
        ),
    ],
)
def test_a_host_whose_cgroup_lacks_the_memory_refuses(
    keepers, tmp_path, monkeypatch, line, limit, use, cache
):
    (tmp_path / "own").write_text(f"5:cpu:/\n{line}\n")
    job = tmp_path / line.split(":")[1] / "job"
    (job / "step").mkdir(parents=True)
    for folder, most in (job, "9000"), (job / "step", "max"):
        for name, text in (limit, most), (use, "8500"), ("memory.stat", f"{cache} 500\nshmem 9"):
            (folder / name).write_text(text)
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_ALL_GROUPS", tmp_path)

    assert not host_memory.why_no_room(500) and host_memory.why_no_room(501)
    assert not host_memory.why_no_room(600, held=200)
    with pytest.raises(OSError, match="over half"):
        Rank(keepers, 0).take(1)

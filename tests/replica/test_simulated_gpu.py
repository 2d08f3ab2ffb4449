"""Whole replicas of `PlainEngine` on a simulated GPU each, and checks of that simulation."""

import itertools
from collections import Counter
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace
from plain_engine import PlainEngine
from plain_job import MICROBATCHES, Lost, Replica, lighthouse, one_rank, options_for, train
from simulated_gpu import DEVICE, Gpu, simulated_gpus, streams
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from titan_elastic.agent.keeper import Keeper
from titan_elastic.compat.dtensor import local
from titan_elastic.ipc.trainer_messages import (
    Committed,
    Healed,
    NotFinite,
    Restored,
    TransferFailed,
    UseKeepers,
    Warned,
)
from titan_elastic.job.faults import parse_schedule
from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.replica import overlap, tensors, work
from titan_elastic.replica.comm import reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.comm.payloads import CursorTable
from titan_elastic.replica.group_rounds import GroupRounds
from titan_elastic.replica.options import SemiSyncOptions
from titan_elastic.replica.overlap import EarlySum
from titan_elastic.replica.quorum_client import QuorumClient
from titan_elastic.replica.shards import Shards

pytestmark = pytest.mark.long

COLLECTIVES = {"allreduce", "alltoall_base"}


@pytest.fixture(scope="module", autouse=True)
def gpus():
    with one_rank(), simulated_gpus():
        yield


class LoggingEngine(PlainEngine):
    """Marks its passes, its gradients and its steps in the GPU's log."""

    def __init__(self, seed, shard=None):
        super().__init__(seed, DEVICE, shard)
        self.marks = streams.current_gpu().log
        for name, parameter in zip(self.parameter_names, self.parameters, strict=True):
            parameter.register_post_accumulate_grad_hook(lambda _, n=name: self.marks.append(n))

    def _backward(self, batches, normaliser):
        self.marks.append("microbatch")
        return super()._backward(batches, normaliser)

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.marks.append("step")


class OnGpu(Replica):
    def __init__(self, *arguments, **options):
        with Gpu().in_use() as self.gpu:
            super().__init__(*arguments, **options)

    def make_engine(self, seed):
        return LoggingEngine(seed)

    def start(self, *arguments):
        with self.gpu.in_use():
            return super().start(*arguments)

    def steps(self):
        """Returns the log of each step but the first, which also connects and is not overlapped."""
        parts = itertools.groupby(self.gpu.log, lambda entry: entry == "step")
        return [list(entries) for is_step, entries in parts if not is_step][1:-1]


class UnderFsdp(OnGpu):
    """With one rank, FSDP has its hooks, streams and copies, but no collective."""

    def make_engine(self, seed):
        def shard(model):
            mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
            for module in model[0], model[2], model:
                fully_shard(module, mesh=mesh)

        return LoggingEngine(seed, shard)


def train_on_gpus(settings, backend="nccl", size=0, kind=OnGpu, **options):
    return train(options_for(settings, backend, **options), size=size, kind=kind)


def assert_sound(replicas, expected):
    for replica in replicas:
        torch.testing.assert_close([*map(local, replica.weights())], expected, atol=0, rtol=0)
        assert replica.gpu.races == replica.messages(Warned) == []


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("overlap", ["off", "on"])
@pytest.mark.parametrize("fixed_order", [False, True])
def test_gpus_end_on_the_bits_of_cpus(fixed_order, overlap, backend):
    audits = {"has_audits": True, "audit_interval": 3, "checkpoint_interval": 2}
    settings = SharedSettings(2, steps=5, fixed_order=fixed_order, **audits)
    replicas = train_on_gpus(settings, backend, overlap=overlap)

    plain = SharedSettings(2, steps=5, fixed_order=fixed_order)
    assert_sound(replicas, train(options_for(plain))[0].weights())
    assert replicas[0].messages(Committed)[0].audited == (0, 1)


@pytest.fixture
def small_buckets(monkeypatch):
    """The last layer fills two. The cursors get no room, being larger than the whole model."""

    def with_no_room(cross_replica, settings, room):
        return CursorTable(cross_replica, settings, [(*each[:2], 0) for each in room])

    monkeypatch.setattr(reduce, "FEWEST_OVERLAPPED_BUCKETS", 48)
    monkeypatch.setattr(overlap, "CursorTable", with_no_room)


def last_backward_pass(step):
    last_microbatch = step[len(step) - step[::-1].index("microbatch") :]
    return last_microbatch[: last_microbatch.index("wait")]


@pytest.mark.parametrize("kind", [OnGpu, UnderFsdp])
@pytest.mark.parametrize("fixed_order", [False, True])
def test_by_default_buckets_are_launched_in_the_backward_pass_in_one_order(
    fixed_order, kind, small_buckets
):
    settings = SharedSettings(2, steps=4, units_per_slot=MICROBATCHES, fixed_order=fixed_order)
    first, second = train_on_gpus(settings, kind=kind, overlap="auto")

    for step, others in zip(first.steps(), second.steps(), strict=True):
        assert step == others
        backward = last_backward_pass(step)
        assert COLLECTIVES & set(backward[: min(map(backward.index, ("0.weight", "0.bias")))])
        left = sum(each in COLLECTIVES for each in step)
        assert sum(each in COLLECTIVES for each in backward) > 0.8 * left
    assert_sound([first, second], train(options_for(settings))[0].weights())
    rates = [each.exchange_gb_per_second for each in first.messages(Committed)]
    assert rates[0] > 0 and rates[1:] == [None] * 3


@pytest.mark.parametrize("kind", [OnGpu, UnderFsdp])
@pytest.mark.parametrize("fixed_order", [False, True])
def test_a_steady_step_adds_little_to_the_passes_and_the_sum(fixed_order, kind, monkeypatch):
    def log_calls(owner, name, entry):
        def logged(*arguments, real=getattr(owner, name)):  # noqa: B008
            if gpu := streams.current_gpu():
                gpu.log.append(entry)
            return real(*arguments)

        monkeypatch.setattr(owner, name, logged)

    for name in "gather", "broadcast":
        log_calls(IntraReplicaGroup, name, name)
    log_calls(GroupRounds, "meet", "round in the group")
    log_calls(QuorumClient, "meet", "round at the lighthouse")
    log_calls(reduce.Sum, "write", "bucket")
    settings = SharedSettings(2, steps=4, units_per_slot=MICROBATCHES, fixed_order=fixed_order)
    first, _ = train_on_gpus(settings, kind=kind, overlap="auto")

    for step in first.steps():
        counts = Counter(step)
        assert sum(counts[each] for each in COLLECTIVES) == (1 + fixed_order) * counts["bucket"]
        assert (counts["round in the group"], counts["round at the lighthouse"]) == (1, 0)
        # The first gather is where TorchTitan would count the tokens.
        inside = [each for each in step if each in ("gather", "broadcast", "microbatch")]
        assert inside == ["gather", *["microbatch"] * MICROBATCHES, "gather", "broadcast"]
        # The engine itself reads the loss of each microbatch.
        assert counts["wait"] == MICROBATCHES + 2


@pytest.mark.parametrize("fixed_order", [False, True])
def test_the_sum_is_overlapped_while_a_replica_is_out(fixed_order, small_buckets):
    class WithOneNan(OnGpu):
        """It is in an earlier pass, which must cost neither the group nor the result."""

        def start(self):
            self._agent.faults += parse_schedule(["nan:step=2"], 1, 1)[
                self.session.context.replica :
            ]
            return super().start()

    settings = SharedSettings(3, steps=3, units_per_slot=MICROBATCHES, fixed_order=fixed_order)
    options = options_for(settings, "nccl", overlap="auto", read_ahead_steps=4)
    replicas = train(options, size=2, kind=WithOneNan)

    assert [each.step for each in replicas[0].messages(NotFinite)] == [2]
    for replica in replicas:
        assert replica.messages(Committed)[-1].units == (3, 3)
        step = replica.steps()[-1]
        backward = last_backward_pass(step)
        assert COLLECTIVES & set(backward) and not COLLECTIVES & set(step[: step.index("0.bias")])
        assert replica.gpu.races == replica.messages(TransferFailed) == []
    exactly = {"atol": 0, "rtol": 0} if fixed_order else {}
    expected = train(options_for(settings))[0].weights()
    torch.testing.assert_close(replicas[0].weights(), expected, **exactly)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("fixed_order", [False, True])
def test_a_replica_that_computes_several_slots_waits_once_for_each(fixed_order, backend):
    settings = SharedSettings(3, steps=3, fixed_order=fixed_order)
    [replica] = train_on_gpus(settings, backend, size=1)
    [one_slot] = train_on_gpus(replace(settings, group_size=1), backend)

    assert_sound([replica], train(options_for(settings), size=1)[0].weights())
    if backend == "nccl":  # A further slot adds its losses, its norm, and the move to the host.
        more = replica.steps()[0].count("wait") - one_slot.steps()[0].count("wait")
        assert more == 2 * (MICROBATCHES + 2) + fixed_order  # Only then is there a sum to do.


@pytest.mark.parametrize("quantize", [False, True])
def test_diloco_ends_on_the_bits_of_cpus(quantize):
    settings = SharedSettings(2, steps=4, steps_per_commit=2, own_slot_only=True)
    semi_sync = SemiSyncOptions(is_diloco=True, fragments=[range(4)], quantize=quantize)

    expected = train(options_for(settings, semi_sync=semi_sync))[0].weights()
    assert_sound(train_on_gpus(settings, semi_sync=semi_sync), expected)


def test_a_loss_in_the_overlapped_sum_and_a_heal_change_no_bit(small_buckets):
    settings = SharedSettings(3, steps=10**6, units_per_slot=MICROBATCHES, fixed_order=True)
    options = options_for(settings, "nccl", overlap="auto", seed=1)

    def get_lost(gradient):
        if lost.session.step == 2 and "alltoall_base" in lost.gpu.log[-4:]:
            raise Lost

    def start_the_replacement(session):
        if session.step == 4:
            replacement.start(finish_after_two_steps)

    def finish_after_two_steps(session):
        if len(replacement.engine.log) == 2:
            session.finish_early()

    with lighthouse(heartbeat_timeout=1) as address:
        replacement = OnGpu(address, 1, options, committed_term=1)
        first, lost, last = (OnGpu(address, number, options) for number in range(3))
        lost.engine.parameters[0].register_hook(get_lost)
        first.start(start_the_replacement), lost.start(), last.start()
        with pytest.raises(Lost):
            lost.weights()
        for replica in first, replacement, last:
            replica.weights()

    assert first.messages(TransferFailed)[0].step == 3
    assert replacement.messages(Healed)[0].step >= 4
    clean = train(options_for(replace(settings, steps=first.session.step), seed=1))
    assert_sound([first, replacement, last], clean[0].weights())


LATE_USES = {
    "an edit": lambda first, last, kept: last.grad.mul_(0.5),
    "an edit of the data": lambda first, last, kept: local(last.grad).data.mul_(0.5),
    "an edit of a kept tensor": lambda first, last, kept: kept[-1].mul_(0.5),
    "a read": lambda first, last, kept: local(first.grad).add_(local(last.grad)),
}


@pytest.mark.parametrize("use", LATE_USES)
@pytest.mark.parametrize("kind", [OnGpu, UnderFsdp])
def test_a_model_that_uses_a_gradient_late_gets_its_own_and_no_sum(kind, use):
    class Editing(kind):
        def make_engine(self, seed):
            engine, kept = super().make_engine(seed), []
            first, *_, last = engine.parameters
            last.register_post_accumulate_grad_hook(lambda own: kept.append(own.grad))
            first.register_post_accumulate_grad_hook(lambda _: use_late(first, last, kept))
            return engine

    def use_late(*arguments):
        LATE_USES[use](*arguments)

    settings = SharedSettings(2, steps=5)
    first, _ = train_on_gpus(settings, kind=Editing, overlap="auto")
    expected, _ = train_on_gpus(settings, kind=Editing, overlap="off")

    assert all(map(torch.equal, map(local, first.weights()), map(local, expected.weights())))
    assert "no longer overlaps" in first.messages(Warned)[0].text
    assert not any(vars(type(each)).get("grad") for each in first.engine.parameters)


def train_through_the_loss_of_the_only_replica(kind):
    """Returns both incarnations. There is no checkpoint."""

    def start(address, committed_term, after_step):
        replica = kind(address, 0, options, committed_term=committed_term)
        replica._agent.keepers = UseKeepers(keeper.address, "", (keeper.address,), 0)
        return replica.start(after_step)

    def die_after_two_snapshots(session):
        if task := session._snapshots._task:
            task.result()  # Or the steps would outrun its thread.
        if session.step == 7:
            raise Lost

    options = options_for(SharedSettings(1, steps=9), "nccl", snapshot_budget=1e9)
    with closing(Keeper("127.0.0.1", "", lambda: None)) as keeper:
        with lighthouse() as address, pytest.raises(Lost):
            (first := start(address, 0, die_after_two_snapshots)).weights()
        with lighthouse() as address:
            (second := start(address, 1, lambda session: None)).weights()
    return first, second


@pytest.mark.parametrize("kind", [OnGpu, UnderFsdp])
def test_a_snapshot_is_copied_beside_the_pass_and_gives_the_same_bits(kind):
    first, second = train_through_the_loss_of_the_only_replica(kind)

    [restored] = second.messages(Restored)
    assert restored.from_snapshot and restored.step >= 4
    assert_sound([second], train(options_for(SharedSettings(1, steps=9)))[0].weights())
    assert first.gpu.races == first.messages(Warned) == []
    waits = {step.count("wait") for step in first.steps()}
    assert waits == {min(waits), min(waits) + 2}  # One is the thread's, which takes the digest.


def test_a_snapshot_that_the_next_step_does_not_wait_for_is_found(monkeypatch):
    finish = Shards._finish_copy
    monkeypatch.setattr(Shards, "_finish_copy", lambda self, buffer, _: finish(self, buffer, None))
    monkeypatch.setattr(Shards, "wait_for_copy", lambda self: None)
    first, _ = train_through_the_loss_of_the_only_replica(OnGpu)
    assert "aten._foreach_add_ races with aten.copy_" in first.gpu.races


def test_a_norm_is_taken_of_an_aligned_copy(monkeypatch):
    seen, foreach_norm = [], torch._foreach_norm
    monkeypatch.setattr(
        torch, "_foreach_norm", lambda x, **k: seen.append(x) or foreach_norm(x, **k)
    )
    with Gpu().in_use() as gpu:
        shards = [*torch.ones(18, device=DEVICE).split([1, 4, 0, 3, 9, 1])]
        found = tensors.norms([*shards, torch.ones(4, dtype=torch.bfloat16, device=DEVICE)])
        found = found.value()

    assert found == pytest.approx([1, 2, 0, 3**0.5, 3, 1, 2])
    assert all(each.numel() and each.data_ptr() % 16 == 0 for own in seen for each in own)
    assert all(len({each.dtype for each in own}) == 1 for own in seen)
    assert gpu.log == ["wait"]


@pytest.mark.parametrize(
    ("owner", "name", "planted", "race"),
    [
        (CrossReplicaGroup, "follow", lambda self, work: None, "races with allreduce"),
        (streams.Stream, "synchronize", lambda self: None, "the host's"),
    ],
    ids=["a bucket is used too soon", "the host reads too soon"],
)
def test_a_planted_race_is_found(monkeypatch, owner, name, planted, race):
    monkeypatch.setattr(owner, name, planted)
    first, _ = train_on_gpus(SharedSettings(2, steps=2), overlap="on")
    assert any(race in each for each in first.gpu.races)


def test_a_sum_that_does_not_wait_for_its_gradient_is_found(monkeypatch):
    set_final = EarlySum._set_final

    def with_no_event(self, index, tensor):
        with streams.using(streams.Stream()):
            set_final(self, index, tensor)

    monkeypatch.setattr(EarlySum, "_set_final", with_no_event)
    first, _ = train_on_gpus(SharedSettings(2, steps=2), overlap="on")
    assert any("aten._foreach_copy_ races with" in each for each in first.gpu.races)


def test_a_planted_mix_of_devices_is_refused(monkeypatch):
    monkeypatch.setattr(work, "_added", lambda new, old, piece_bytes: new + old)
    with pytest.raises(RuntimeError, match="on two devices"):
        train_on_gpus(SharedSettings(2, steps=1), size=1)


def test_memory_that_is_freed_under_another_streams_kernel_is_found():
    with Gpu().in_use() as gpu:
        tensor, side = torch.ones(4, device=DEVICE), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tensor.add_(1)
        del tensor
        torch.empty(4, device=DEVICE)
    assert set(gpu.races) == {"reused memory races with aten.add_"}

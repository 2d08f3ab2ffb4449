"""`replica/` trains an engine that has nothing to do with TorchTitan."""

import os
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace
from plain_engine import batch_at, build, summed_loss, valid_rows
from plain_job import MICROBATCHES, Lost, Replica, lighthouse, one_rank, options_for, train

from titan_elastic.ipc.trainer_messages import Committed, Healed, Restored
from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.replica.options import SemiSyncOptions


@pytest.fixture(scope="module", autouse=True)
def default_group():
    with one_rank():
        yield


def take_step(model, optimizer, schedule, step, slots):
    """Trains on the mean loss of those slots' batches for a step, from 0. Returns that loss."""
    positions = range(step * MICROBATCHES, (step + 1) * MICROBATCHES)
    batches = [batch_at(slot, position) for slot in slots for position in positions]
    loss = sum(summed_loss(model, batch) for batch in batches) / valid_rows(batches)
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    return loss.item()


def train_in_one_process(size, steps):
    """Returns the weights and the losses of an ordinary loop over the global batch."""
    model, *rest = build(seed=0)
    losses = [take_step(model, *rest, step, range(size)) for step in range(steps)]
    return list(model.parameters()), losses


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("overlap", ["off", "on"])
@pytest.mark.parametrize("fixed_order", [False, True])
def test_two_replicas_end_on_the_weights_of_one_process(fixed_order, overlap):
    settings = SharedSettings(2, steps=5, fixed_order=fixed_order)
    first, second = train(options_for(settings, overlap=overlap))

    weights, losses = train_in_one_process(2, steps=5)
    torch.testing.assert_close(first.weights(), weights)
    assert_same_bits(second.weights(), first.weights())
    assert [stats.loss for stats in second.engine.log] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("size", "overlap"), [(1, "off"), (2, "off"), (5, "off"), (3, "on"), (6, "on")]
)
def test_any_number_of_replicas_ends_on_the_same_bits(size, overlap):
    settings = SharedSettings(3, steps=6, units_per_slot=MICROBATCHES, fixed_order=True)
    replicas = train(options_for(settings, read_ahead_steps=4, overlap=overlap), size=size)

    [usual, *_] = train(options_for(replace(settings, units_per_slot=1)))
    assert_same_bits([replica.weights() for replica in replicas], [usual.weights()] * size)
    assert [each.loss for each in replicas[0].engine.log] == [
        each.loss for each in usual.engine.log
    ]
    assert min(replicas[0].messages(Committed)[-1].units) == settings.units // size


def test_a_job_goes_on_from_its_checkpoint():
    checkpoints, options = {}, options_for(SharedSettings(2, steps=3, checkpoint_interval=2))
    uninterrupted, _ = train(options, checkpoints)
    del checkpoints[3]
    first, second = train(options, checkpoints)

    assert first.messages(Restored) == [Restored(step=2, finished=False)]
    assert_same_bits(second.weights(), uninterrupted.weights())


def test_a_loss_and_a_heal_change_no_bit_in_deterministic_mode():
    options = options_for(SharedSettings(3, steps=10**6, fixed_order=True), seed=1)

    def get_lost(session):
        if session.step == 2:
            raise Lost

    def start_the_replacement(session):
        if session.step == 4:
            replacement.start(finish_after_two_steps)

    def finish_after_two_steps(session):
        if len(replacement.engine.log) == 2:
            session.finish_early()

    with lighthouse(heartbeat_timeout=1) as address:
        replacement = Replica(address, 1, options, committed_term=1)
        first, lost, last = (
            Replica(address, 0, options).start(start_the_replacement),
            Replica(address, 1, options).start(get_lost),
            Replica(address, 2, options).start(),
        )
        with pytest.raises(Lost):
            lost.weights()
        weights = [replica.weights() for replica in (first, replacement, last)]

    assert [1 in commit.replicas for commit in first.messages(Committed)[2:4]] == [False] * 2
    assert replacement.messages(Healed)[0].step >= 4
    settings = SharedSettings(3, steps=first.session.step, fixed_order=True)
    without_faults = train(options_for(settings, seed=1))
    assert_same_bits(weights, [replica.weights() for replica in without_faults])


@pytest.mark.parametrize(
    ("is_diloco", "outer_settings"),
    [(False, {"lr": 1}), (True, {"lr": 0.7, "momentum": 0.9, "nesterov": True})],
    ids=["LocalSGD", "DiLoCo"],
)
def test_semi_synchronous_training_ends_on_the_weights_of_its_textbook_form(
    is_diloco, outer_settings
):
    settings = SharedSettings(2, steps=6, steps_per_commit=3, own_slot_only=True)
    replicas = train(options_for(settings, semi_sync=SemiSyncOptions(is_diloco, [range(4)])))

    outer, *_ = build(seed=0)
    outer_optimizer = torch.optim.SGD(outer.parameters(), **outer_settings)
    trainers = [build(seed=0) for _ in replicas]
    for window in range(3), range(3, 6):
        for slot, (model, *rest) in enumerate(trainers):
            model.load_state_dict(outer.state_dict())
            for step in window:
                take_step(model, *rest, step, [slot])
        for name, parameter in outer.named_parameters():
            mean = sum(model.get_parameter(name) for model, *_ in trainers) / len(trainers)
            parameter.grad = (parameter - mean).detach()
        outer_optimizer.step()
    for replica in replicas:
        torch.testing.assert_close(replica.weights(), list(outer.parameters()))


@pytest.mark.processes
def test_training_imports_neither_torchtitan_nor_an_adapter():
    code = """
import sys
from plain_job import one_rank, options_for, train
from titan_elastic.protocol.messages import SharedSettings

with one_rank():
    replicas = train(options_for(SharedSettings(2, steps=2, checkpoint_interval=1)))
print([replica.session.step for replica in replicas])
print([name for name in sys.modules if name.startswith(("torchtitan", "titan_elastic.adapters."))])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.splitlines()[-2:] == ["[2, 2]", "[]"]

"""A Trainer subclass sees and does what it would in plain TorchTitan, or the job stops, saved."""

import json
from collections import defaultdict

import pytest
from differential import (
    LOSS,
    VALIDATES,
    VALIDATION,
    assert_matches_plain,
    assert_stops_saved,
    launch,
)
from harness import HAS_RECIPES, USER_CODE, scalars

pytestmark = pytest.mark.long
on_0_4 = pytest.mark.skipif(not HAS_RECIPES, reason="needs TorchTitan 0.4")

# Each audit is a further pass on every replica.
AUDITED = {"audit_interval": 5}
ACCUMULATES = {"training.global_batch_size": 8}


def trainer(name):
    return {"script": USER_CODE / "subclasses.py", "env": {"TRAINER": name}}


def observations(run):
    """Returns, by name and step, the values that any process has noted."""
    seen = defaultdict(lambda: defaultdict(list))
    for file in (run.folder / "observed").glob("*.jsonl"):
        for name, step, value in map(json.loads, file.read_text().splitlines()):
            seen[name][step].append(value)
    return seen


def assert_each_sees_the_same(ours, plain, names):
    """Every replica's subclass has seen, in every step, what plain's first rank has."""
    ours, plain = observations(ours), observations(plain)
    for name in names:
        assert plain[name] and ours[name].keys() == plain[name].keys(), name
        for step, [expected] in plain[name].items():
            for value in ours[name][step]:
                assert value == pytest.approx(expected, rel=1e-4), f"{name} in step {step}"


def test_subclasses_that_wrap_the_step(start):
    runs = assert_matches_plain(start, AUDITED | ACCUMULATES, **trainer("Wrappers"))

    names = [
        "SkipsSpikes",
        "ShrinksWeights",
        "CountsMicrobatches",
        "RateByTokens",
        "TightensClipping",
        "SwapsLoss",
        "FreezesLayer",
        "ThawsLayer",
        "WarmsUpLength",
        "ThrowsDice",
        "ClampsGradients",
        "KeepsAverages",
        "StopsAtBudget",
        "close",
    ]
    assert_each_sees_the_same(runs.resumed, runs.plain, names)
    assert [step for step, loss in runs.curve("loss").items() if loss > 20] == [6]
    assert {entry["step"] for entry in runs.resumed.audit()} == set(range(1, 17)) - {6}


def test_subclasses_that_copy_the_step_and_the_loop(start):
    # Plain TorchTitan's resume begins the validation data anew, so none follows the stop.
    settings = AUDITED | VALIDATES | {"validation.freq": 6, "checkpoint.enable": True}
    runs = assert_matches_plain(start, settings, ranks=2, **trainer("Copies"))

    names = [
        "CopiedStep",
        "CopiedMicrobatch",
        "MasksByStep",
        "CorruptsInputs",
        "AddsToCheckpoints",
        "OwnLoop",
    ]
    assert_each_sees_the_same(runs.resumed, runs.plain, names)
    assert {entry["step"] for entry in runs.resumed.audit()} == set(range(1, 18)) - {6}


def test_a_ramp_of_the_batch_stops_the_job_before_its_first_larger_step(start):
    cause = "step 4 cannot be trained: the trainer's own train_step asks for more batches"
    job = assert_stops_saved(start, cause=cause, step=3, **trainer("RampsBatch"))

    assert job.faults() == job.events("corrupt") == []
    assert max(entry["step"] for entry in job.audit()) == 3
    assert observations(job)["close"] == {3: [3 * 64] * 2}


def test_a_decision_by_one_slots_figure_stops_the_job_before_the_update(start):
    cause = "own train_step and forward_backward_step reads z_loss before the optimizer step"
    job = assert_stops_saved(start, cause=cause, step=3, **trainer("DecidesByOneSlot"))

    assert max(entry["step"] for entry in job.audit()) == 3
    saved = saved_tensor(job.checkpoints / "step-3", "norm.weight")
    assert observations(job)["ShrinksWeights"][3] == pytest.approx([float(saved.sum())] * 2)


def saved_tensor(folder, name):
    import torch
    import torch.distributed.checkpoint as dcp

    size = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata[name].size
    dcp.load(tensors := {name: torch.empty(size)}, checkpoint_id=folder, no_dist=True)
    return tensors[name]


def test_validation_and_mid_run_changes_outlast_a_death_in_it_and_the_loss_of_all(start):
    settings = VALIDATES | {"group_size": 3, "training.steps": 12, "probe.streaming": True}
    settings |= {"checkpoint.enable": True, "checkpoint.interval": 8, "snapshot_budget_percent": 0}
    plain = launch(start, settings | {"enable": False}, **trainer("DiesTwice"))
    job = launch(start, settings, **trainer("DiesTwice")).wait()
    plain.wait()

    assert sorted(job.faults()) == [(0, "signal"), (0, "signal"), (1, "signal"), (2, "signal")]
    assert [event["step"] for event in job.events("restored")][-1] == 8
    for type, tag in ("step", LOSS), ("validation", VALIDATION):
        ours = {event["step"]: event["loss"] for event in job.events(type)}
        assert ours == pytest.approx(dict(scalars(plain.folder, tag)), abs=1e-4)
    # Three slots of two batches each.
    assert sorted(observations(job)["validated"][1]) == [0, 0, 1, 1, 2, 2]


@on_0_4
@pytest.mark.torchtitan_0_4
def test_subclasses_of_the_trainer_and_the_engine(start):
    settings = AUDITED | ACCUMULATES | VALIDATES
    runs = assert_matches_plain(start, settings, recipe="subclasses_0_4:mixed")

    names = ["CountsMicrobatches", "RateByLoss", "ShrinksWeights", "TightensClipping", "StopsEarly"]
    assert_each_sees_the_same(runs.resumed, runs.plain, names)


@on_0_4
@pytest.mark.torchtitan_0_4
def test_a_ramp_of_the_batch_stops_a_recipe(start):
    cause = "step 4 cannot be trained: the trainer's own train_step asks for more batches"
    assert_stops_saved(start, cause=cause, step=3, recipe="subclasses_0_4:ramps_batch")

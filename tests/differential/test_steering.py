"""`skip_spikes`, `skip_batches` and `batch_ramp`, against a plain loop that does the same."""

import glob
import json
import signal

import pytest
import torch
from differential import LOSS, launch, rows_by_step
from harness import DETERMINISTIC, HAS_RECIPES, USER_CODE, scalars
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.long

STEPS = 47
JOB = DETERMINISTIC | {
    "training.steps": STEPS,
    "optimizer.lr": 2e-2,
    "lr_scheduler.warmup_steps": 2,
    "probe.garbled_rows": ["198-204"],
}
if HAS_RECIPES:
    del JOB["optimizer.lr"]
    JOB |= {
        "optim.lr_scheduler.warmup_steps": JOB.pop("lr_scheduler.warmup_steps"),
        "recipe.lr": 2e-2,
    }
ROW = 32 if HAS_RECIPES else 1
KEYS = {
    "skip_spikes": True,
    "skip_batches": ["18-21"],
    "batch_ramp": [(8, 12 * ROW), (20, 8 * ROW)],
}


@pytest.mark.all_versions
def test_faults_change_no_bit_and_a_plain_loop_gets_the_same(start, tmp_path):
    plain = launch(start, JOB | {"enable": False}, module="by_hand", recipe="by_hand:edit")
    clean = launch(start, JOB | KEYS | {"on_event": "cat >> heard"}, name="clean").wait()
    spikes = clean.events("spike")
    assert spikes and all(each["skipped"] and each["audited"] for each in spikes)
    kills = ["kill:step=7:replica=1", f"kill:step={spikes[0]['step']}:replica=0"]
    first = launch(start, JOB | KEYS | {"inject": kills[:1]}, hold_after=13)
    first.wait_for_step(13)
    first.scale(3)
    first.hold_after(19)
    first.wait_for("step", lambda event: len(event["replicas"]) == 3)
    first.wait_for_step(19)
    first.process.terminate()
    first.wait(128 + signal.SIGTERM)
    resumed = launch(start, JOB | KEYS | {"inject": kills[1:]}).wait()

    assert first.faults() == [(1, "signal"), (0, "signal")] and resumed.events("restored")
    assert resumed.checksum() == clean.checksum() and resumed.states() == clean.states()
    assert [each["step"] for each in first.events("spike")] == [each["step"] for each in spikes]

    theirs, steps = dict(scalars(plain.wait().folder, LOSS)), clean.events("step")
    # 0.4 attends in bfloat16, and this high rate magnifies any other rounding.
    allowed = {"rel": 1e-2} if HAS_RECIPES else {"abs": 1e-3}
    assert {each["step"]: each["loss"] for each in steps} == pytest.approx(theirs, **allowed)
    rows, plain_rows = rows_by_step(clean), rows_by_step(plain)
    assert rows.pop(1) >= plain_rows.pop(1) and rows == plain_rows and len(rows) == STEPS - 1
    assert [each["tokens"] for each in steps] == [128] * 7 + [384] * 12 + [256] * (STEPS - 19)

    heard = [json.loads(line) for line in (tmp_path / "heard").read_text().splitlines()]
    assert [each["files"] for each in heard if each["type"] == "spike"] == [
        each["files"] for each in spikes
    ]
    kept = [torch.load(file, weights_only=False) for file in glob.glob(spikes[0]["files"])]
    tensors = [getattr(leaf, "labels", leaf) for leaf in tree_leaves(kept)]
    assert any((each == 1).any() for each in tensors)


def test_a_step_of_the_users_own_follows_the_ramp_and_leaves_spikes_out(start):
    trainer = {"script": USER_CODE / "subclasses.py", "env": {"TRAINER": "LogsOwnFigure"}}
    job = launch(start, JOB | KEYS | {"inject": ["kill:step=8:replica=1"]}, **trainer).wait()
    assert [each["step"] for each in job.events("spike")] == [43]  # Its units are whole slots.
    assert {step for step, _ in job.states()} == {*range(1, STEPS + 1)} - {43}
    assert [each["tokens"] for each in job.events("step")][6:8] == [128, 384]

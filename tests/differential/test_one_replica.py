"""A job of one replica gives plain TorchTitan's result through a kill, from a snapshot."""

import os
import signal

import pytest
from differential import LOSS, NORM, VALIDATES, launch, rows_by_step
from harness import USER_CODE, scalars

TENSOR = {"parallelism.tensor_parallel_degree": 2}
PIPELINE = {
    "parallelism.pipeline_parallel_degree": 2,
    "parallelism.pipeline_parallel_schedule": "1F1B",
}
ACCUMULATES = {"training.global_batch_size": 8}
long, soak = pytest.mark.long, pytest.mark.soak


def trainer(name):
    return {"script": USER_CODE / "subclasses.py", "env": {"TRAINER": name}}


@pytest.mark.parametrize(
    ("settings", "case"),
    [
        pytest.param(ACCUMULATES | {"probe.streaming": True}, {"ranks": 2}, id="FSDP", marks=long),
        pytest.param(TENSOR, {"ranks": 2}, id="TP", marks=soak),
        pytest.param(PIPELINE, {"ranks": 2}, id="PP", marks=soak),
        pytest.param(ACCUMULATES, trainer("Wrappers"), id="a wrapped step", marks=long),
        pytest.param(
            VALIDATES | {"training.steps": 20},
            {"ranks": 2} | trainer("Copies"),
            id="a copied loop",
            marks=soak,
        ),
    ],
)
def test_it_matches_plain_torchtitan(start, settings, case):
    settings = {"group_size": 1, "training.steps": 40, "checkpoint.enable": True} | settings
    plain = launch(start, settings | {"enable": False}, **case)
    job = launch(start, settings | {"snapshot_budget_percent": 100}, paced=True, **case)
    job.wait_for("step", lambda event: "snapshot_step" in event)
    os.kill(job.pids(0)[-1], signal.SIGKILL)
    job.release().wait()
    plain.wait()

    [restored] = job.events("restored")
    assert restored["from_snapshot"] and job.events("warning") == job.events("corrupt") == []
    for field, tag in ("loss", LOSS), ("grad_norm", NORM):
        theirs = dict(scalars(plain.folder, tag))
        ours = {event["step"]: event[field] for event in job.events("step")}
        assert {step: ours[step] for step in theirs} == pytest.approx(theirs, rel=1e-3), field
    rows = rows_by_step(job)
    # A pipeline that starts also runs a batch of zeros.
    assert all(rows[step] >= own for step, own in rows_by_step(plain).items() if step > 1)

"""Faults inside real NCCL or RCCL collectives. The cases of `test_features.py` add to these."""

import subprocess

import pytest
import torch
from harness import COMMAND, DETERMINISTIC, ROOT, TIMEOUT, clean_run, needs_gpus

pytestmark = needs_gpus(3)


def test_the_doctor_regroups_on_the_gpus():
    doctor = subprocess.run([*COMMAND, "doctor"], capture_output=True, text=True, timeout=TIMEOUT)
    print(doctor.stdout, doctor.stderr)

    assert doctor.returncode == 0
    if not torch.version.hip:
        assert "ok   regroup   over NCCL" in doctor.stdout


def test_the_demo_shows_a_replica_die_and_return(start):
    demo = start(toml=ROOT / "configs" / "demo.toml").wait()

    assert demo.faults() == [(1, "signal")]
    assert "replica 1 is back at step" in demo.console
    losses = [event["loss"] for event in demo.events("step")]
    assert min(losses[-10:]) < losses[0] / 2


@pytest.mark.parametrize(
    "faults",
    [
        ["kill:step=4:replica=0:phase=exchange", "kill:step=4:replica=0:phase=heal"],
        ["abort:step=3:replica=2", "freeze:step=6:replica=1:phase=exchange"],
    ],
    ids=["kills", "an abort and a freeze"],
)
def test_a_peer_that_fails_while_the_others_wait_on_the_device_leaves_no_trace(start, faults):
    settings = DETERMINISTIC | {"group_size": 3, "training.steps": 36, "probe.ballast": True}
    job = start(settings | {"inject": faults}).wait()

    assert len(job.events("injected")) == len(faults)
    victims = {replica for replica, _ in job.faults()}
    assert victims == {0 if "kill" in faults[0] else 1}
    assert job.events("regroup")
    assert job.events("step")[-1]["replicas"] == [0, 1, 2]
    assert job.states() == clean_run(settings).states()

"""What the user is told while no step commits."""

import asyncio
import json
import signal
from types import SimpleNamespace

import pytest
from fake_hosts import LAUNCH, FakeHost
from fake_launch import KILLED
from harness import wait_until
from msgspec.structs import replace

from titan_elastic.controller import hangs, preflight, stalls
from titan_elastic.ipc.agent_messages import (
    AgentLost,
    Exited,
    HealthChecked,
    Heartbeats,
    Started,
    StartRanks,
)
from titan_elastic.ipc.child_messages import LIGHTHOUSE, CheckJob
from titan_elastic.ipc.trainer_messages import TransferFailed
from titan_elastic.policy.hangs import Heartbeat, Phase

FIRST, SECOND = "run.1", "run.2"
WAITING = Heartbeat(Phase.WAITING)


@pytest.fixture
def training(launch, monkeypatch):
    """A job that has committed step 1. Its `idle` lets seconds pass, with these heartbeats."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for module in hangs, stalls:
        monkeypatch.setattr(module, "time", clock)
    job = launch()
    job.admit(FIRST, SECOND)
    job.commit(1, FIRST, SECOND)

    def idle(seconds, heartbeat=WAITING, names=(FIRST, SECOND, LIGHTHOUSE)):
        for _ in range(seconds):
            clock.now += 1
            for name in names:
                job.deliver(name, Heartbeats({0: WAITING if name == LIGHTHOUSE else heartbeat}))
            job.tick()
        return job.status()["state"], job.status()["reason"]

    job.idle = idle
    return job


def test_failing_transfers_are_told_once_and_until_the_next_step(training):
    training.deliver(FIRST, TransferFailed(2, "no answer"))
    assert training.idle(10) == ("training", "")
    state, reason = training.idle(30)
    assert state == "waiting" and "has failed: no answer" in reason
    assert training.console.getvalue().count(reason) == len(training.logged("waiting")) == 1
    training.commit(2, FIRST, SECOND)
    assert training.idle(1) == ("training", "")


def test_a_lighthouse_that_does_not_come_back_is_named(training):
    training.deliver(LIGHTHOUSE, Exited(KILLED))
    state, reason = training.idle(20, names=(FIRST, SECOND))
    assert state == "waiting" and reason.startswith("the lighthouse is down")


def test_a_long_validation_is_named_and_is_no_wait(training):
    validating = Heartbeat(Phase.VALIDATE, is_working=True)
    assert training.idle(40, validating) == ("busy", "replicas 0 and 1 are busy with validation")
    assert "busy with validation" in training.console.getvalue()
    assert training.logged("waiting") == []


def test_a_job_fails_once_all_its_devices_have_a_rank_that_cannot_be_killed(training):
    for name in SECOND, FIRST:
        assert not training.running.done()
        training.deliver(name, Exited(replace(KILLED, unkillable_pid=7)))
        training.deliver(None, HealthChecked(None))
        training.tick()
    assert "devices are quarantined" in training.running.result().reason
    assert len(training.local.sent(StartRanks)) == len(training.logged("quarantined")) == 2


def test_a_check_that_hangs_is_told_with_what_it_hangs_in(monkeypatch):
    monkeypatch.setattr(preflight, "_SLOW_SECONDS", 0.01)
    host, told = FakeHost("node"), []

    def warn(text):
        told.append(text.partition(", ")[2])
        host.post(Started((7,)) if len(told) == 1 else AgentLost("gone"))

    with pytest.raises(ConnectionError):
        asyncio.run(preflight.check_job(host, CheckJob(LAUNCH), warn))
    assert told[0] == "node is still importing torch"
    assert told[-1] == "node is still checking the job, in process 7"


@pytest.mark.long
def test_a_hang_within_its_limit_and_a_frozen_controller_are_told(start, tmp_path):
    """The only replica is the last holder, so it is not killed for 100 s."""
    job = start({"group_size": 1, "inject": ["hang:step=5"], "on_event": "cat >> got"})
    job.wait_for("injected")
    reason = job.wait_for("waiting", lambda event: "forward and backward" in event["reason"])[
        "reason"
    ]
    assert reason.startswith("replica 0 is stuck in forward and backward")
    assert (job.status()["state"], job.status()["reason"]) == ("waiting", reason)
    got = tmp_path / "got"
    wait_until(lambda: got.exists() and reason in got.read_text(), "the alert")
    assert json.loads(got.read_text().splitlines()[-1])["text"] in job.console

    job.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: job.status()["state"] == "controller silent", "the status to say so")
    job.process.send_signal(signal.SIGCONT)
    wait_until(lambda: job.status()["state"] != "controller silent", "the controller to be back")

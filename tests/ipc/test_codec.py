"""Messages arrive as they were sent, whatever their numbers and their text."""

import math
import os
import pickle
import socket
from decimal import Decimal

import numpy
import pytest
import torch
from fake_hosts import LAUNCH, job_spec
from msgspec.structs import replace

from titan_elastic.devices.health import Health
from titan_elastic.ipc.agent_messages import StartProcess
from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.child_messages import (
    CheckJob,
    FromChild,
    JobChecked,
    RankHeartbeat,
    StoreAddress,
    TaskRaised,
    Timestamped,
    ToChild,
)
from titan_elastic.ipc.codec import decode, encode
from titan_elastic.ipc.trainer_messages import Admit, Committed, Metrics, Waiting
from titan_elastic.job.faults import parse_schedule
from titan_elastic.job.spec import JobSource
from titan_elastic.policy.hangs import Heartbeat, Phase

NOT_UTF_8 = os.fsdecode(b"caf\xe9")


def commit(loss):
    return Committed(1, 2, 1, "ab", loss, 64, (0, 1), (0, 1), 0.5)


def sent(message, expected=FromChild):
    line = encode(message)
    assert line.isascii() and line.index(b"\n") == len(line) - 1
    return decode(line, expected)


def test_nested_values_keep_their_types(tmp_path):
    job = job_spec(tmp_path, faults=parse_schedule(["kill:step=3"], 2, 1))
    checked = JobChecked(job, Health(["GPU 0 is lost"], {"1": 3}))
    assert sent(checked) == checked
    assert sent(RankHeartbeat(Heartbeat(Phase.SEEK))).heartbeat.phase is Phase.SEEK


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 0.1])
def test_a_loss_or_a_metric_need_not_be_finite(number):
    assert repr(sent(commit(number)).loss) == repr(number)
    assert repr(sent(Metrics(1, {"loss": number})).values["loss"]) == repr(number)


def test_numpy_and_torch_scalars_arrive_as_python_numbers():
    values = [
        numpy.float32(0.5),
        numpy.float64("inf"),
        numpy.int64(3),
        torch.tensor(1.5).bfloat16(),
        Decimal("2.5"),
    ]
    arrived = sent(Metrics(numpy.int32(7), dict(zip("abcde", values, strict=True))))
    assert repr(arrived) == repr(Metrics(7, {"a": 0.5, "b": math.inf, "c": 3, "d": 1.5, "e": 2.5}))
    assert math.isnan(sent(commit(torch.tensor(math.nan))).loss)


def test_text_need_not_be_utf_8():
    raised = TaskRaised(NOT_UTF_8, NOT_UTF_8, f"two\nlines {NOT_UTF_8}", False)
    task = CheckJob(replace(LAUNCH, source=JobSource(NOT_UTF_8, "", [f"--a={NOT_UTF_8}"])))
    assert sent(raised) == raised
    assert sent(Metrics(1, {NOT_UTF_8: 1})) == Metrics(1, {NOT_UTF_8: 1})
    assert sent(task, ToChild) == task
    # That is how Monarch carries it.
    assert pickle.loads(pickle.dumps(StartProcess("check", task))).task == task


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"\xff",
        b"42",
        b"[" * 99_999,
        b"{}",
        b'{"type": "admit"}',
        b'{"type": "waiting"}',
        b'{"type": "waiting", "reason": 3}',
    ],
    ids=lambda line: repr(line[:40]),
)
def test_anything_but_an_expected_message_raises_value_error(line):
    with pytest.raises(ValueError):
        decode(line, FromChild)


def test_a_channel_dates_what_it_sends_and_outlives_its_agent():
    agent, child = socket.socketpair()
    with child:
        channel = Channel(child)
        with agent:
            agent.sendall(encode(StoreAddress("127.0.0.1", 1)) + encode(Admit(0, 0)))
            channel.send(Waiting("for room"))
            envelope = decode(agent.recv(1000), Timestamped)
        assert envelope.message == Waiting("for room") and envelope.at > 0
        assert channel.receive(StoreAddress).port == 1
        assert list(channel) == [Admit(0, 0)]
        channel.send(Waiting("for nobody"))
        with pytest.raises(SystemExit):
            channel.receive(Admit)

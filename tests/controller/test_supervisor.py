"""The supervisor, fed the messages that agents would send. No process is started."""

import math
import signal
from types import SimpleNamespace

import pytest
from fake_hosts import CLUSTER
from fake_launch import KILLED, RAISED
from msgspec.structs import replace

from titan_elastic.controller import hangs
from titan_elastic.controller.host import HostUnfit, LeaseBroken, SignalReceived
from titan_elastic.ipc.agent_messages import (
    AgentLost,
    CheckHealth,
    CloseChannel,
    ExitCause,
    Exited,
    FailureKind,
    HealthChecked,
    Heartbeats,
    Killed,
    KillHung,
    SendSignal,
    StartProcess,
    StartRanks,
)
from titan_elastic.ipc.child_messages import (
    LIGHTHOUSE,
    METRICS_WRITER,
    DeathNoticeWithdrawn,
    LogMetrics,
    PostDeathNotice,
    RewindMetrics,
    WithdrawDeathNotice,
)
from titan_elastic.ipc.trainer_messages import (
    Admit,
    CheckpointFailed,
    CheckpointSaved,
    Corrupt,
    Ended,
    FaultInjected,
    Healed,
    InjectFaults,
    Metrics,
    NotFinite,
    PeerAdmitted,
    PeerLost,
    Ready,
    Restored,
    TransferFailed,
)
from titan_elastic.job.event_file import from_raw, to_raw
from titan_elastic.job.faults import parse_schedule
from titan_elastic.policy.hangs import Heartbeat, Phase
from titan_elastic.protocol.messages import Roster
from titan_elastic.report.console import Console

# The ids of the first three incarnations that the supervisor starts.
FIRST, SECOND, THIRD = "run.1", "run.2", "run.3"
ROSTER = Roster(revision=0, wanted=2, numbers=2)


@pytest.fixture
def training(launch):
    """Starts a job on one machine whose two replicas have committed step 1."""

    def training(**changes):
        job = launch(**changes)
        job.admit(FIRST, SECOND)
        job.commit(1, FIRST, SECOND)
        return job

    return training


def test_a_replica_is_admitted_only_once_its_death_notice_is_withdrawn(launch):
    job = launch(ranks=2)
    starts = job.local.sent(StartRanks)
    places = [(a.replica, a.rank, a.device) for start in starts for a in start.assignments]
    assert places == [(0, 0, 0), (0, 1, 1), (1, 0, 2), (1, 1, 3)]

    job.deliver(FIRST, Ready(1.0), rank=1)
    assert job.local.forwarded(LIGHTHOUSE) == []
    job.deliver(FIRST, Ready(1.0), rank=0)
    assert job.local.forwarded(LIGHTHOUSE) == [WithdrawDeathNotice(0, FIRST)]
    assert job.local.forwarded(FIRST) == []
    job.deliver(LIGHTHOUSE, DeathNoticeWithdrawn(FIRST))
    assert job.local.forwarded(FIRST) == [Admit(0, 0)]


def test_peers_hear_of_a_death_at_once_and_the_restart_follows_a_health_check(training):
    job = training()
    job.deliver(SECOND, Killed())
    assert job.local.forwarded(FIRST)[-1] == PeerLost(SECOND)
    assert job.local.forwarded(LIGHTHOUSE)[-1] == PostDeathNotice(1, 1, ROSTER)

    job.deliver(SECOND, Exited(KILLED))
    assert job.local.commands[-1] == CheckHealth()
    job.deliver(None, HealthChecked(None))
    [restart] = job.local.sent(StartRanks)[-1].assignments
    assert (restart.incarnation_id, restart.replica, restart.committed_term) == (THIRD, 1, 1)
    assert [(e["replica"], e["kind"], e["step"]) for e in job.logged("fault")] == [(1, "signal", 1)]

    job.commit(2, SECOND)  # It is gone, so nothing that comes under its name counts.
    assert [event["step"] for event in job.logged("step")] == [1]


@pytest.mark.parametrize(
    ("message", "type", "fields"),
    [
        (
            Healed(3, (1,), 0.5, True),
            "healed",
            {"step": 3, "donors": [1], "seconds": 0.5, "overlapped": True},
        ),
        (Restored(3, False), "restored", {"step": 3, "finished": False, "from_snapshot": False}),
        (Corrupt(3, True), "corrupt", {"step": 3, "majority": True}),
        (NotFinite(3, 1), "not_finite", {"step": 3, "slot": 1}),
        (TransferFailed(3, "reset"), "regroup", {"step": 3, "cause": "reset"}),
        (
            CheckpointSaved(3, 0.5, True, "p"),
            "checkpoint",
            {"step": 3, "seconds": 0.5, "fenced": True, "path": "p"},
        ),
        (
            CheckpointFailed(3, "full", False),
            "checkpoint_failed",
            {"step": 3, "cause": "full", "final": False},
        ),
    ],
)
def test_a_message_is_logged_with_the_fields_of_format_1(
    training, monkeypatch, message, type, fields
):
    job, shown = training(), []
    monkeypatch.setattr(Console, "show", lambda self, event, status: shown.append(event))
    job.deliver(FIRST, message)
    assert job.logged(type) == [{"replica": 0, **fields}]
    # What `status` reads from the file is what the console was shown.
    [event] = shown
    assert from_raw(to_raw(event)) == event
    is_fault = isinstance(message, Corrupt | NotFinite)
    assert job.state.faults == job.status()["faults"] == is_fault


def test_a_step_is_logged_once_and_without_what_is_only_for_the_controller(training):
    job = training()
    job.commit(2, SECOND, FIRST, loss=math.nan)
    same = {"term": 1, "lineage": "ab", "tokens": 64, "replicas": [0, 1], "slots": [0, 1]}
    assert job.logged("step") == [
        {"step": 1, "loss": 2.5, **same},
        {"step": 2, "loss": None, **same},
    ]


def test_a_fault_of_a_drill_goes_to_its_replica_until_it_is_carried_out(training):
    [fault] = parse_schedule(["kill:step=2:replica=1"], 2, 1)
    job = training(faults=[fault])
    assert job.local.forwarded(FIRST) == [Admit(0, 0), PeerAdmitted()]
    assert job.local.forwarded(SECOND) == [InjectFaults((fault,)), Admit(1, 0)]

    job.deliver(SECOND, FaultInjected(0, step=3), Exited(KILLED))
    job.deliver(None, HealthChecked(None))
    job.admit(THIRD)
    assert job.local.forwarded(THIRD) == [Admit(1, 1)]
    assert [(event["kind"], event["step"]) for event in job.logged("injected")] == [("kill", 3)]


def test_a_finished_job_waits_for_its_metrics_writer(training):
    job = training(writes_metrics=True)
    job.commit(2, FIRST)
    for each in FIRST, SECOND:
        job.deliver(each, Metrics(2, {"loss": 1.0}))
    job.deliver(FIRST, Restored(1, False))
    expected = [LogMetrics(2, {"loss": 1.0}, resumed=False), RewindMetrics(1)]
    assert job.local.forwarded(METRICS_WRITER) == expected

    for each in FIRST, SECOND:
        job.deliver(each, Ended(True, 10, checksum=77, save_error=""), Exited(None))
    assert job.local.commands[-1] == CloseChannel(METRICS_WRITER) and not job.running.done()
    job.deliver(METRICS_WRITER, Exited(None))
    outcome = job.running.result()
    assert (outcome.name, outcome.code, outcome.checksum) == ("finished", 0, 77)


def test_the_same_exception_on_every_replica_fails_the_job(training):
    job = training()
    for each in FIRST, SECOND:
        job.deliver(each, Exited(RAISED))
    outcome = job.running.result()
    assert (outcome.name, outcome.code, outcome.detail) == ("failed", 1, "Traceback")


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (CheckpointSaved(1, 0.5, False), ("stopped", 143, "")),
        (CheckpointFailed(1, "full", False), ("failed", 1, "step 1 is not saved: full")),
    ],
)
def test_a_signal_stops_the_job_which_is_a_success_only_if_it_saves(training, report, expected):
    job = training(saves_checkpoints=True)
    job.deliver(None, SignalReceived(signal.SIGTERM))
    assert job.local.sent(SendSignal) == [SendSignal(n, signal.SIGTERM) for n in (FIRST, SECOND)]

    for each in FIRST, SECOND:
        job.deliver(each, report, Ended(False, 1, 77, ""), Exited(None))
    outcome = job.running.result()
    assert (outcome.name, outcome.code, outcome.reason) == expected
    assert len(job.logged("checkpoint_failed")) == isinstance(report, CheckpointFailed)


@pytest.mark.parametrize(
    ("messages", "code", "has_orphans"),
    [([SignalReceived(signal.SIGINT)] * 2, 130, False), ([AgentLost("gone")], 1, True)],
)
def test_a_second_signal_or_a_lost_agent_ends_the_wait(training, messages, code, has_orphans):
    job = training()
    job.deliver(None, *messages)
    outcome = job.running.result()
    assert (outcome.code, outcome.has_orphans) == (code, has_orphans)


def test_a_save_that_is_killed_as_hung_during_a_stop_gives_the_next_one_longer(
    training, monkeypatch
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(hangs, "time", clock)
    job = training(saves_checkpoints=True)
    job.deliver(FIRST, CheckpointSaved(1, 0.5, False))  # So that neither is a last holder.
    job.deliver(None, SignalReceived(signal.SIGTERM))

    def seconds_until_killed(name):
        job.local.commands.clear()
        for seconds in range(3000):
            if job.local.sent(KillHung):
                return seconds
            clock.now += 1
            job.deliver(name, Heartbeats({0: Heartbeat(Phase.CHECKPOINT)}))
        pytest.fail(f"{name} is never killed")

    first = seconds_until_killed(FIRST)
    hung = ExitCause(rank=0, kind=FailureKind.HANG, summary="stuck", signature=Phase.CHECKPOINT)
    job.deliver(FIRST, Exited(hung))
    assert job.supervisor._replicas.restart_policy.limit_factor(Phase.CHECKPOINT) == 2
    assert first > 10 and seconds_until_killed(SECOND) == pytest.approx(2 * first, abs=3)


def test_a_new_lighthouse_is_told_again_who_is_dead(training):
    job = training()
    job.deliver(SECOND, Killed())
    job.local.commands.clear()
    job.deliver(LIGHTHOUSE, Exited(KILLED))
    assert [command.name for command in job.local.sent(StartProcess)] == [LIGHTHOUSE]
    assert job.local.forwarded(LIGHTHOUSE) == [
        WithdrawDeathNotice(0, FIRST),
        PostDeathNotice(1, 1, ROSTER),
    ]


def test_a_lost_hosts_replica_moves_to_a_spare_with_the_jobs_versions(launch):
    job = launch(on_cluster=True)
    _, lost, unlike = job.join("a"), job.join("b"), job.join("c", host_traits="nccl")
    spare = job.join("d")
    assert job.state.quarantined == {"c"}

    job.deliver(None, LeaseBroken("silence", age=4.0), host=lost)
    assert [start.name for start in spare.sent(StartRanks)] == [THIRD]
    assert unlike.commands == []
    [fault] = job.logged("fault")
    assert (fault["host"], fault["kind"], fault["detect_seconds"]) == ("b", "host lost", 4.0)


def test_a_job_that_no_host_can_run_fails_with_the_reason(launch):
    job = launch(on_cluster=True, cluster=replace(CLUSTER, wanted_hosts=2))
    for name in "ab":
        assert not job.running.done()
        job.state.quarantined.add(name)
        job.deliver(None, HostUnfit(name, "another version"))
    assert job.running.result().reason == "no host can run this job: another version"

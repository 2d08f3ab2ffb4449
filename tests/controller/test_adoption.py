"""What a controller that adopts a job hears from its hosts, and when it gives one up."""

import asyncio
import signal
import time

import pytest
from fake_hosts import FakeHost
from fake_launch import KILLED

from titan_elastic.agent.notifications import Notifications
from titan_elastic.controller.connector import AwaitedHosts, hand_over
from titan_elastic.controller.host import LeaseBroken, SignalReceived
from titan_elastic.controller.succession import HeldEpoch, SteppedDown
from titan_elastic.ipc import journal
from titan_elastic.ipc.agent_messages import (
    Exited,
    Kill,
    Notification,
    Resumed,
    SendSignal,
    StartProcess,
    StartRanks,
)
from titan_elastic.ipc.child_messages import LIGHTHOUSE, PostDeathNotice
from titan_elastic.ipc.trainer_messages import Admit, Committed, Resize, Warned
from titan_elastic.job.epochs import Epoch
from titan_elastic.protocol.messages import Roster

FIRST, SECOND = "run.1", "run.2"
ROSTER = Roster(revision=0, wanted=2, numbers=2)


def commit(step, term=1):
    return Committed(term, step, step - 1, "ab", 2.5, 64, (0, 1), (0, 1), 0.1)


def test_an_agent_repeats_the_latest_steps_and_what_the_journal_lacks():
    async def resume():
        kept = Notifications()
        for at, message in enumerate([commit(1), Warned("old"), commit(2), Warned("new")]):
            kept.add(Notification(message, 100.0 * at, "replica"))
        await kept.take()
        kept.add(Notification(commit(3), 310.0, "replica"))
        await kept.take()
        kept.resume_after(1, running=["replica"], admitted=())
        return [each.message for each in (await kept.take()).notifications]

    assert asyncio.run(resume()) == [Resumed(("replica",)), commit(2), Warned("new"), commit(3)]


def test_no_step_is_passed_over_for_a_later_one_from_another_host():
    was_out, stayed, inbox = FakeHost(), FakeHost(), asyncio.Queue()
    for message in commit(1), commit(4, term=3):
        was_out.post(message)
    for message in commit(1), commit(2, term=2), commit(3, term=2), commit(4, term=3):
        stayed.post(message)
    hand_over([was_out, stayed], inbox)

    assert [inbox.get_nowait().message.step for _ in range(6)] == [1, 1, 2, 3, 4, 4]
    assert was_out.inbox is stayed.inbox is inbox


def test_an_adopted_host_is_given_up_only_after_several_tries_and_later_if_it_trains():
    awaited, hosts = AwaitedHosts(), {name: FakeHost(name) for name in ("idle", "training")}
    for name, host in hosts.items():
        awaited.add(name, host)

    def fail_once():
        for name in hosts:
            awaited.note_failed_try(name, started=time.monotonic() - 10)
        awaited.lose_overdue(4, training=[hosts["training"]])
        return list(awaited)

    assert [fail_once() for _ in range(3)] == [list(hosts), list(hosts), ["training"]]
    assert isinstance(hosts["idle"].inbox.get_nowait().message, LeaseBroken)


def test_a_controller_that_cannot_read_the_run_folder_is_not_sure_of_its_epoch(tmp_path):
    epoch = Epoch(number=1, launch_id="x", version="1", command_digest="", host="", lighthouse="")
    (tmp_path / "file").touch()
    blind, seeing = HeldEpoch(tmp_path / "file" / "x", epoch), HeldEpoch(tmp_path / "folder", epoch)
    assert (blind.is_over(look_now=True), blind.is_confirmed()) == (False, False)
    assert seeing.is_confirmed()
    for each in blind, seeing:
        each.close(has_ended=True)


@pytest.fixture
def training(launch):
    """A job whose two replicas have committed step 1, and their hosts."""
    job = launch(on_cluster=True)
    hosts = list(map(job.join, "ab"))
    job.admit(FIRST, SECOND)
    job.commit(1, FIRST, SECOND)
    return job, hosts


@pytest.fixture
def succeed(launch, tmp_path):
    """Ends a controller after its next tick, and returns one that has adopted its journal."""

    def succeed(job):
        job.tick()
        job.running.cancel()
        job.log.close()
        state = journal.read(tmp_path, "run")
        state.adopt(epoch=2)
        return launch(on_cluster=True, adopted=state)

    return succeed


def test_a_replica_is_in_the_journal_and_the_epoch_is_checked_before_it_may_train(launch, tmp_path):
    job = launch(on_cluster=True)
    host = job.join("a")
    job.held.is_over = True
    with pytest.raises(SteppedDown):
        job.admit(FIRST)
    assert [each.id for each in journal.read(tmp_path, "run").admitted] == [FIRST]
    assert host.forwarded(FIRST) == []


def test_steps_do_not_write_the_journal(training, monkeypatch):
    job, _ = training
    job.tick()
    monkeypatch.setattr(journal, "write", lambda *_: pytest.fail("it is written"))
    job.commit(2, FIRST, SECOND)
    job.tick()
    assert job.state.step == 2


def test_a_successor_goes_on_with_a_restart_that_was_pending(training, succeed):
    job, (_, failed) = training
    job.deliver(SECOND, Exited(KILLED), host=failed)
    job = succeed(job)
    a, b = job.connector.adopted
    [lighthouse] = job.local.sent(StartProcess)
    assert (lighthouse.task.epoch, lighthouse.task.expected) == (2, (0,))
    assert job.local.forwarded(LIGHTHOUSE) == [PostDeathNotice(1, 1, ROSTER)]
    assert (a.forwarded(FIRST), b.commands) == ([Resize(ROSTER), Admit(0, 1)], [])

    job.deliver(None, Resumed(("unknown",)), host=b)
    job.tick()
    assert b.commands[0] == Kill("unknown")
    assert [start.name for start in b.sent(StartRanks)] == ["run-2.1"]
    assert (job.state.step, job.state.faults, job.state.restarts) == (1, 1, 1)

    job.admit("run-2.1")
    job.commit(2, "run-2.1")
    assert [event["replica"] for event in job.logged("rejoined")] == [1]


def test_a_successor_goes_on_with_a_stop(training, succeed):
    job, _ = training
    job.deliver(None, SignalReceived(signal.SIGTERM))
    job = succeed(job)
    for name, host in zip((FIRST, SECOND), job.connector.adopted, strict=True):
        assert SendSignal(name, signal.SIGTERM) in host.commands
        job.deliver(None, Resumed(()), host=host)
    outcome = job.running.result()
    assert (outcome.name, outcome.code, len(job.logged("stopping"))) == ("stopped", 143, 1)

"""When a replica leaves a host that the scheduler wants back, and when the whole job stops."""

import asyncio
import signal
import time

import pytest

from titan_elastic.controller.host import Evicted, SignalReceived
from titan_elastic.ipc.agent_messages import Exited, SendSignal
from titan_elastic.ipc.journal import Outcome, Retirement
from titan_elastic.ipc.operator_messages import Stop
from titan_elastic.ipc.trainer_messages import CheckpointSaved

FIRST, SECOND = "run.1", "run.2"


def evicted(seconds, **more):
    return Evicted(Retirement("preempted", False, time.time() + seconds, **more))


def is_leaving(host):
    return [each.number for each in host.sent(SendSignal)][:1] == [signal.SIGTERM]


@pytest.fixture
def training(launch):
    job = launch(on_cluster=True, saves_checkpoints=True)
    hosts = list(map(job.join, "ab"))
    job.admit(FIRST, SECOND)
    return job, *hosts


def test_the_last_holder_stays_until_another_has_the_state(training):
    job, host, _ = training
    job.commit(1, FIRST)
    job.deliver(None, evicted(3000), host=host)
    assert not is_leaving(host)

    job.commit(2, FIRST, SECOND)
    job.tick()
    assert is_leaving(host)


def test_the_last_holder_leaves_in_time_to_save_by_the_schedulers_own_deadline(training):
    job, host, _ = training
    job.commit(1, FIRST)
    job.deliver(None, evicted(3000), evicted(0, is_guess=True), host=host)
    assert not is_leaving(host)

    job.state.saves.seconds = 2000
    job.tick()
    assert is_leaving(host)


def test_a_last_holder_allows_for_computing_every_slot(launch):
    job = launch(on_cluster=True, group_size=16)
    host, _ = job.join("a"), job.join("b")
    job.admit(FIRST, SECOND)
    job.commit(1, FIRST, seconds=100)
    job.deliver(None, evicted(3000), host=host)
    assert is_leaving(host)


def test_a_save_that_was_never_timed_is_taken_to_be_long(training):
    job, host, _ = training
    job.commit(2, FIRST)
    job.deliver(None, evicted(120), host=host)
    assert is_leaving(host)


def test_a_stop_during_the_last_save_prevents_the_requeue(training):
    job, *_ = training
    job.commit(1, FIRST, SECOND)
    job.state.requeues = True
    job.deliver(None, SignalReceived(signal.SIGUSR1))
    job.ask(Stop(without_checkpoint=False))
    asyncio.run(job.cluster.leave_scheduler(job.state.outcome))
    assert job.connector.is_requeued is False


def test_a_save_is_remembered_for_its_length(training):
    job, *_ = training
    job.deliver(FIRST, CheckpointSaved(step=1, seconds=70.0, fenced=False))
    assert job.state.saves.seconds == 70


def test_replicas_that_may_stay_leave_one_by_one_as_hosts_come(training):
    job, first, second = training
    job.commit(1, FIRST, SECOND)
    for host in first, second:
        job.deliver(None, evicted(3000, may_stay=True), host=host)
    assert not is_leaving(first) and not is_leaving(second)

    job.join("c")
    job.tick()
    assert is_leaving(first) and not is_leaving(second)
    job.join("d")
    job.tick()
    assert not is_leaving(second)  # It is the last holder.


def test_a_host_is_ready_once_it_holds_the_state_and_a_spare_while_none_is_missing(training):
    job, first, second = training
    spare = job.join("c")
    job.commit(1, FIRST)
    job.tick()
    assert job.connector.ready == {first.id}
    job.commit(2, FIRST, SECOND)
    job.tick()
    assert job.connector.ready == {first.id, second.id, spare.id}
    job.deliver(None, evicted(3000), host=first)
    job.tick()
    assert job.connector.ready == {second.id}


def test_the_job_stops_before_its_allocation_ends(training):
    job, first, second = training
    job.connector.ends_at = time.time() + 3000
    job.tick()
    assert job.state.outcome is None
    job.connector.ends_at = time.time() + 5
    job.tick()
    assert job.state.outcome.is_out_of_time and is_leaving(first) and is_leaving(second)


def test_the_sigterm_after_a_warning_still_waits_for_the_save(training):
    job, first, second = training
    job.deliver(None, SignalReceived(signal.SIGUSR1), SignalReceived(signal.SIGTERM))
    assert not job.running.done()
    for name, host in (FIRST, first), (SECOND, second):
        job.deliver(name, Exited(None), host=host)
    assert job.running.result() == Outcome("stopped", 138)


@pytest.mark.parametrize(
    ("outcome", "has_trained", "is_preempted", "is_requeued"),
    [
        (Outcome("stopped", 138), True, False, True),
        (Outcome("stopped", 138), False, True, True),
        (Outcome("stopped", 138), False, False, False),
        (Outcome("stopped", 143), True, False, False),
        (Outcome("stopped", 0), True, False, False),
        (Outcome("failed", 1), True, True, False),
        (Outcome("finished", 0), True, False, False),
    ],
)
def test_only_a_job_that_can_go_further_is_requeued(
    training, outcome, has_trained, is_preempted, is_requeued
):
    job, *_ = training
    if has_trained:
        job.commit(1, FIRST, SECOND)
    job.state.requeues, job.connector.is_preempted = True, is_preempted
    asyncio.run(job.cluster.leave_scheduler(outcome))
    assert job.connector.is_requeued == is_requeued

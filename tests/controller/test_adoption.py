"""What a controller that adopts a job hears from its hosts, and when it gives one up."""

import asyncio
import time

from fake_hosts import FakeHost

from titan_elastic.agent.notifications import Notifications
from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.awaited_hosts import AwaitedHosts
from titan_elastic.controller.backlog import hand_over
from titan_elastic.controller.held_epoch import HeldEpoch
from titan_elastic.controller.inbox import HostLost
from titan_elastic.ipc.agent_messages import Notification, Resumed
from titan_elastic.ipc.trainer_messages import Committed, Warned
from titan_elastic.job.epochs import Epoch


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
    awaited, hosts = AwaitedHosts(), {name: AgentClient(name, "") for name in ("idle", "training")}
    for name, host in hosts.items():
        awaited.add(name, host)

    def fail_once():
        for name in hosts:
            awaited.note_failed_try(name, started=time.monotonic() - 10)
        awaited.lose_overdue(4, training=[hosts["training"]])
        return list(awaited)

    assert [fail_once() for _ in range(3)] == [list(hosts), list(hosts), ["training"]]
    assert isinstance(hosts["idle"].inbox.get_nowait().message, HostLost)


def test_a_controller_that_cannot_read_the_run_folder_is_not_sure_of_its_epoch(tmp_path):
    epoch = Epoch(number=1, launch_id="x", version="1", command_digest="", host="", lighthouse="")
    (tmp_path / "file").touch()
    blind, seeing = HeldEpoch(tmp_path / "file", epoch), HeldEpoch(tmp_path / "folder", epoch)
    assert (blind.is_over(look_now=True), blind.is_confirmed()) == (False, False)
    assert seeing.is_confirmed()
    for each in blind, seeing:
        each.close(has_ended=True)

"""What a rank tells its agent."""

import threading
from types import SimpleNamespace

from harness import wait_until

from titan_elastic.policy.hangs import Phase
from titan_elastic.replica.heartbeat import HeartbeatSender


def test_the_agent_hears_at_once_when_a_phase_with_no_deadline_begins_or_ends():
    heard = []
    activity = HeartbeatSender(SimpleNamespace(send=lambda type, phase, **_: heard.append(phase)))
    for phase in Phase.COMPUTE, Phase.BETWEEN_STEPS, Phase.LOAD:
        activity.switch(phase)
        assert heard[-1] is phase


def test_a_first_optimizer_step_stays_cold_after_it_has_waited_for_other_ranks():
    heard = []
    activity = HeartbeatSender(SimpleNamespace(send=lambda type, cold, **_: heard.append(cold)))
    for is_first in True, False:
        with activity(Phase.APPLY):
            with activity(Phase.WAITING):
                pass
            activity._pulse()
            assert heard[-1] is is_first


def test_a_long_compilation_is_no_progress_and_the_pulse_thread_no_sign_of_life():
    heard = []
    activity = HeartbeatSender(SimpleNamespace(send=lambda type, **pulse: heard.append(pulse)))
    activity.switch(Phase.COMPUTE)
    activity.set_compiling(True)
    first = heard[-1]
    count = len(heard)
    wait_until(lambda: len(heard) > count + 1, "two more pulses")

    assert (heard[-1]["phase"], heard[-1]["serial"]) == (Phase.COMPILE, first["serial"])
    pulsing = {thread.native_id for thread in threading.enumerate() if thread.name == "pulse"}
    assert threading.get_native_id() in first["threads"] and pulsing.isdisjoint(first["threads"])

"""What a rank tells its agent."""

from types import SimpleNamespace

from titan_elastic.protocol.hangs import Phase
from titan_elastic.replica.activity import Activity


def test_the_agent_hears_at_once_when_a_phase_with_no_deadline_begins_or_ends():
    heard = []
    activity = Activity(SimpleNamespace(send=lambda type, phase, **_: heard.append(phase)))
    for phase in Phase.COMPUTE, Phase.BETWEEN_STEPS, Phase.LOAD:
        activity.switch(phase)
        assert heard[-1] is phase


def test_a_first_optimizer_step_stays_cold_after_it_has_waited_for_other_ranks():
    heard = []
    activity = Activity(SimpleNamespace(send=lambda type, cold, **_: heard.append(cold)))
    for is_first in True, False:
        with activity(Phase.APPLY):
            with activity(Phase.WAITING):
                pass
            activity._pulse()
            assert heard[-1] is is_first

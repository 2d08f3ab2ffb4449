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

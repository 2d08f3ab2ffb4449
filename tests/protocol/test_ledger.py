"""Which committed steps are spikes."""

from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.ledger import MOST_SPIKES_IN_A_ROW, Ledger, pass_size
from titan_elastic.protocol.messages import Contribution, Roster, SharedSettings, StateVersion
from titan_elastic.protocol.plans import Commit, Quorum, Supply

USUAL = [(2.0, 1.0)]


def spikes(figures, ramp=()):
    """Takes the loss and the norm of each step, and returns the steps that are spikes."""
    settings, found = SharedSettings(1, 100, batches=BatchSchedule(8, ramp)), []
    saved = Ledger().state_dict()
    for step, (loss, norm) in enumerate(figures, 1):
        (ledger := Ledger()).load_state_dict(saved)
        work = {0: (Contribution((0,), size=pass_size(1, loss, 1.0)),)}
        quorum = Quorum(state_version=StateVersion(1, step - 1, ""), holders=(0,))
        plan = Commit(quorum, work, {}, Supply(), StateVersion(1, step, ""), {}, (0,))
        found += [step] if ledger.spike(plan, norm) else []
        ledger.add(plan, norm, settings, Roster(0, 1, 1))
        saved = ledger.state_dict()
    return found


def test_either_the_loss_or_the_norm_makes_a_spike():
    assert spikes(USUAL * 4 + [(2.9, 2.9), (3.1, 1.0), (2.0, 3.1), (3.1, None)]) == [6, 7, 8]


def test_the_first_steps_are_no_spikes():
    assert spikes([(2.0, 1.0), (9.0, 9.0), (9.0, 30.0), (9.0, 99.0)]) == []


def test_spikes_that_come_often_do_not_hide_each_other():
    assert spikes(USUAL * 4 + [(9.0, 9.0), *USUAL] * 12) == list(range(5, 29, 2))


def test_what_lasts_is_the_new_usual():
    found = spikes(USUAL * 10 + [(9.0, 9.0)] * 20 + [(20.0, 9.0)])
    assert found == [*range(11, 11 + MOST_SPIKES_IN_A_ROW), 31]


def test_a_change_of_the_batch_is_no_spike():
    figures = USUAL * 6 + [(2.0, 4.0)] * 6
    assert spikes(figures) and spikes(figures, ((7, 2),)) == spikes(figures, ((7, 32),)) == []

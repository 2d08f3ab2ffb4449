"""How work units are dealt, and when a replica counts as slow."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from titan_elastic.protocol.deal import MAX_BORROWED_UNITS, Pace, borrowed_units, deal, passes
from titan_elastic.protocol.messages import SharedSettings


def deal_a_step(shared, slowness):
    replicas = sorted(slowness)
    owners = {slot: replicas[slot % len(replicas)] for slot in range(shared.group_size)}
    return deal(shared, range(shared.units), slowness, owners)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    slots=st.integers(1, 9),
    units_per_slot=st.integers(1, 12),
    fixed_order=st.booleans(),
    slowness=st.dictionaries(st.integers(0, 11), st.sampled_from([1, 1, 1.3, 2, 9]), min_size=1),
)
def test_each_unit_is_dealt_once_and_the_last_is_done_as_early_as_can_be(
    slots, units_per_slot, fixed_order, slowness
):
    shared = SharedSettings(slots, 1, units_per_slot=units_per_slot, fixed_order=fixed_order)
    dealt = deal_a_step(shared, slowness)

    assert sorted(unit for own in dealt.values() for unit in own) == list(range(shared.units))
    borrowed = [borrowed_units(shared, passes(shared, own)) for own in dealt.values()]
    assert max(borrowed) <= MAX_BORROWED_UNITS
    if max(borrowed) < MAX_BORROWED_UNITS:
        ends = sorted(
            n * factor for factor in slowness.values() for n in range(1, shared.units + 1)
        )
        assert max(len(own) * slowness[r] for r, own in dealt.items()) == ends[shared.units - 1]


@pytest.mark.parametrize("fixed_order", [False, True])
@pytest.mark.parametrize(("size", "units_per_slot"), [(2, 1), (2, 4), (4, 3), (8, 7), (64, 8)])
def test_the_survivors_share_a_missing_replicas_units(size, units_per_slot, fixed_order):
    shared = SharedSettings(size, 1, units_per_slot=units_per_slot, fixed_order=fixed_order)
    whole = deal_a_step(shared, dict.fromkeys(range(size), 1))
    assert whole == {slot: tuple(shared.units_of(slot, 1)) for slot in range(size)}

    longest = max(map(len, deal_a_step(shared, dict.fromkeys(range(size - 1), 1)).values()))
    assert longest == units_per_slot + math.ceil(units_per_slot / (size - 1))


def slowness_over(seconds_of_each_step):
    pace, history = Pace(), []
    for seconds in seconds_of_each_step:
        pace.add_pass(seconds, units=1)
        pace.end_step([1.0, 1.0, pace.unit_seconds], units=12)
        history.append(pace.slowness)
    return history


def noisy(mean, count):
    dice = random.Random(0)
    return [mean * dice.uniform(0.96, 1.04) for _ in range(count)]


def test_single_slow_steps_move_no_work():
    assert set(slowness_over([1, 1, 1, 5, 1, 9] * 20)) == {1}


@pytest.mark.parametrize("factor", [1.15, 1.3, 2])
def test_a_slow_replica_gets_one_figure_and_keeps_it_until_it_recovers(factor):
    history = slowness_over(noisy(1, 20) + noisy(factor, 300) + noisy(1, 20))
    [figure] = set(history[60:320])
    assert figure == pytest.approx(factor, rel=0.05) and history[-1] == 1


def test_a_very_slow_replica_keeps_a_unit_until_the_controller_could_judge_it():
    settings, pace, worked = SharedSettings(2, steps=1), Pace(), []
    for _ in range(60):
        dealt = deal(settings, range(2), {0: 1.0, 1: pace.slowness}, owners={0: 0, 1: 1})
        worked.append(1 in dealt)
        if 1 in dealt:
            pace.add_pass(10.0, units=1)
        pace.end_step([1.0, pace.unit_seconds], units=2)
    assert worked == [True] * 27 + [False] * 33

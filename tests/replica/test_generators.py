"""The generator objects of a user's own code."""

import random
from types import SimpleNamespace

import numpy
import pytest
import torch

from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.replica.generators import OwnGenerators, find_generators

SETTINGS = SharedSettings(group_size=2, steps=1)
SEEDED = {
    "torch": lambda: torch.Generator().manual_seed(1),
    "PCG64": lambda: numpy.random.default_rng(1),
    "Philox": lambda: numpy.random.Generator(numpy.random.Philox(1)),
    "RandomState": lambda: numpy.random.RandomState(1),
    "random": lambda: random.Random(1),
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return float(torch.rand((), generator=generator))
    return generator.random()


def compute(generators, generator, slot, seed=0):
    """Slot 1 draws twice as much as slot 0."""
    with generators.in_a_pass(slot, {}):
        generators.begin_unit(slot, seed, seed + slot)
        return [draw(generator) for _ in range(slot + 1)], generators.table(1)


@pytest.mark.parametrize("kind", SEEDED)
def test_each_slot_draws_what_its_plain_rank_would_also_after_a_heal(kind):
    plain, state = [SEEDED[kind]() for _ in range(2)], None
    for _ in range(3):
        model = SimpleNamespace(generators={"noise": SEEDED[kind]()})
        generators = OwnGenerators(lambda model=model: find_generators([model]), SETTINGS, True)
        if state:
            generators.load_state_dict(state)
        results = [compute(generators, model.generators["noise"], slot) for slot in (1, 0)]
        assert [drawn for drawn, _ in results] == [
            [draw(plain[1]), draw(plain[1])],
            [draw(plain[0])],
        ]
        generators.commit(sum(table for _, table in results))
        state = generators.state_dict()


@pytest.mark.parametrize("make", [numpy.random.default_rng, numpy.random.RandomState])
def test_one_without_a_seed_draws_the_same_for_a_unit_on_any_replica(make):
    def on_a_new_replica(slot, seed):
        generator = make()
        return compute(OwnGenerators(lambda: [generator], SETTINGS, True), generator, slot, seed)[0]

    assert on_a_new_replica(0, 5) == on_a_new_replica(0, 5) != on_a_new_replica(0, 7)
    assert on_a_new_replica(0, 5)[0] != on_a_new_replica(1, 5)[0]


def test_one_that_the_first_pass_makes_is_seeded_from_then_on():
    found = []
    generators = OwnGenerators(lambda: found, SETTINGS, True)
    with generators.in_a_pass(0, {}):
        found.append(torch.Generator())
    first, second, again = (compute(generators, found[0], 0, seed)[0] for seed in (1, 2, 1))
    assert first == again != second


def test_a_draw_before_the_first_microbatch_is_not_drawn_again():
    generator, plain = random.Random(1), random.Random(1)
    generators = OwnGenerators(lambda: [generator], SETTINGS, True)
    with generators.in_a_pass(1, {}):
        assert draw(generator) == draw(plain)
        generators.begin_unit(1, 0, 0)
        assert draw(generator) == draw(plain)


def test_a_commit_that_is_refused_moves_no_generator():
    generator = random.Random(1)
    generators = OwnGenerators(lambda: [generator], SETTINGS, True)
    drawn, table = compute(generators, generator, 1)
    with pytest.raises(RuntimeError), generators.unless_it_raises():
        generators.commit(table)
        raise RuntimeError
    assert compute(generators, generator, 1)[0] == drawn


def test_what_only_train_step_draws_is_left_for_the_commit_to_draw():
    generator = random.Random(1)
    generators = OwnGenerators(lambda: [generator], SETTINGS, True)
    with generators.in_a_pass(0, {}):
        first = draw(generator)
        generators.begin_unit(0, 0, 0)
        table = generators.table(1)
    generators.commit(table)
    assert draw(generator) == first

"""The random generators that are seeded for each slot."""

import random

import numpy
import torch

from titan_elastic.replica.seeds import seed_generators, temporary_seed


def test_numpys_and_pythons_generators_are_seeded_with_torchs():
    def draws(seed):
        seed_generators(seed, torch.device("cpu"))
        return random.random(), numpy.random.random()

    first, again, other = map(draws, (1 << 62, 1 << 62, 1 << 61))
    assert first == again and set(first).isdisjoint(other)


def test_a_temporary_seed_leaves_no_trace():
    def draws():
        return random.random(), numpy.random.random(), torch.rand(()).item()

    cpu = torch.device("cpu")
    seed_generators(0, cpu)
    of_seed_0 = draws()
    seed_generators(1, cpu)
    of_seed_1 = draws()
    seed_generators(1, cpu)
    with temporary_seed(0, cpu):
        assert draws() == of_seed_0
    assert draws() == of_seed_1

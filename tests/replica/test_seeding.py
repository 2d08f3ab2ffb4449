"""The random generators that are seeded for each slot."""

import random

import numpy
import torch

from titan_elastic.replica.seeds import seed_generators


def test_numpys_and_pythons_generators_are_seeded_with_torchs():
    def draws(seed):
        seed_generators(seed, torch.device("cpu"))
        return random.random(), numpy.random.random()

    first, again, other = map(draws, (1 << 62, 1 << 62, 1 << 61))
    assert first == again and set(first).isdisjoint(other)

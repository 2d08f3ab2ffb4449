"""Seeds the random generators so that a slot draws the same numbers on any replica (promise 4)."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy
import torch

from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.messages import StateVersion
from titan_elastic.replica.engine import Engine


def seed_generators(seed: int, device: torch.device) -> None:
    """Seeds the global generators of `random`, NumPy, torch's CPU and the device."""
    random.seed(seed)
    numpy.random.seed(divmod(seed, 1 << 32))  # It takes 32 bits at a time.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def temporary_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators for a block, and afterwards puts them back as they were."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_generators(seed, device)
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@dataclass(frozen=True)
class SlotSeeder:
    """Derives a seed from the step, the slot and the rank, and from nothing that came before."""

    engine: Engine
    # The user's seed. Without one the lineage takes its place, which differs from run to run.
    seed: int | None

    def reseed(self, state: StateVersion, slot: int) -> None:
        """Seeds the generators for a slot of the step after `state`."""
        base = state.lineage if self.seed is None else self.seed
        mixed = digest(base, state.step, self.engine.seed_key(slot))
        seed_generators(int(mixed, 16) >> 1, self.engine.device)

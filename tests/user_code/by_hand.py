"""Makes plain TorchTitan's loop do by hand what `tests/differential/test_steering.py` asks of keys.

It knows a bad batch by its tokens, and not by its loss.
"""

from importlib.metadata import version
from unittest import mock

import torch
import torch.distributed as dist
from probe_parts import GARBAGE

HAS_RECIPES = version("torchtitan").startswith("0.4")
if HAS_RECIPES:
    from torchtitan.trainer import Trainer
else:
    import probe  # noqa: F401
    from torchtitan.train import Trainer


def microbatches(step):
    return 1 if step < 8 else 3 if step < 20 else 2


def train_step(trainer, data, titans=Trainer.train_step):
    step = trainer.engine.num_completed_steps + 1 if HAS_RECIPES else trainer.step
    if step == 18:
        for _ in range(sum(map(microbatches, range(18, 22)))):
            next(data)
    trainer.gradient_accumulation_steps = microbatches(step)
    bad_tokens = torch.zeros(())

    def watched():
        for batch in data:
            labels = batch.labels if HAS_RECIPES else batch[1]
            bad_tokens.add_(torch.isin(labels, torch.tensor(list(GARBAGE))).sum())
            yield batch

    optimizers = (trainer.engine.optim if HAS_RECIPES else trainer).optimizers

    def step_unless_bad(update=optimizers.step):
        dist.all_reduce(bad_tokens)
        if not bad_tokens:
            update()

    with mock.patch.object(optimizers, "step", step_unless_bad):
        titans(trainer, watched())


def edit(config):
    """A recipe has this imported by naming it."""


Trainer.train_step = train_step

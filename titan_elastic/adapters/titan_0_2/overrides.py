"""Tells which of TorchTitan's trainer methods a user's class replaces."""

from typing import Any

from torchtitan.train import Trainer


def has_own_step(trainer_class: Any) -> bool:
    """Returns whether the class may count microbatches, or change gradients after them."""
    return _replaces(trainer_class, "train_step") or _replaces(
        trainer_class, "forward_backward_step"
    )


def has_own_batch_generator(trainer_class: Any) -> bool:
    return _replaces(trainer_class, "batch_generator")


def _replaces(trainer_class: Any, method: str) -> bool:
    return bool(getattr(trainer_class, method).__module__ != Trainer.__module__)

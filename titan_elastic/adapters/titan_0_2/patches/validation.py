"""Lets TorchTitan's validator read a whole data set that is spread unevenly over the ranks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

import torch
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.components.validate import Validator

from titan_elastic.config import ConfigError


def even_out_ranks(
    validator: Any, any_batch: Callable[[], Any], on_all_ranks: Callable[[bool], bool]
) -> None:
    """Has the validator read through `evened_out`, unless it has a `validate` of the user's."""
    validate = validator.validate

    def validate_evenly(*args: Any, **kwargs: Any) -> Any:
        loader = validator.validation_dataloader
        validator.validation_dataloader = evened_out(loader, any_batch(), on_all_ranks)
        try:
            return validate(*args, **kwargs)
        finally:
            validator.validation_dataloader = loader

    if getattr(validate, "__func__", None) is Validator.validate:
        validator.validate = validate_evenly


def evened_out(
    loader: Iterable[Any], any_batch: Any, on_all_ranks: Callable[[bool], bool]
) -> Iterator[Any]:
    """Yields the loader's batches, and then ones that count for nothing until all ranks are done.

    A rank that stopped early would leave the others alone in their collectives. The padding has
    the shape of `any_batch`, or of the last real batch. `on_all_ranks` is a collective that
    returns whether every rank passed True.
    """
    batches, (inputs, labels) = iter(loader), any_batch
    for yielded in count():
        batch = next(batches, None)
        if on_all_ranks(batch is None):
            if yielded:
                return
            raise ConfigError("validation.dataset is too short for one row of validation.seq_len")
        if batch is not None:
            inputs, labels = batch
        yield batch or (dict(inputs), torch.full_like(labels, IGNORE_INDEX))

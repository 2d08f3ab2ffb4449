"""Fits TorchTitan's validator into a job of replicas."""

import contextlib
from typing import Any

from torchtitan.components.validate import Validator

from titan_elastic.adapters.titan_0_2.layout import Layout
from titan_elastic.adapters.titan_0_2.patches.validation import evened_out
from titan_elastic.policy.hangs import Phase
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.engine import Batch


def adapt_validator(
    validator: Any, config: Any, layout: Layout, context: RankContext, any_batch: Batch
) -> None:
    """Has validation run in a phase of its own for the hang detector, and only after commits."""
    validate, is_due = validator.validate, validator.should_validate
    may_be_uneven = (
        getattr(validate, "__func__", None) is Validator.validate
        and config.validation.steps == -1
        and layout.data_ranks > 1
    )

    def validate_in_phase(*args: Any, **kwargs: Any) -> Any:
        with context.heartbeat(Phase.VALIDATE), contextlib.ExitStack() as afterwards:
            if may_be_uneven:
                loader = validator.validation_dataloader
                afterwards.callback(setattr, validator, "validation_dataloader", loader)
                on_all_ranks = context.intra_replica.all
                validator.validation_dataloader = evened_out(loader, any_batch, on_all_ranks)
            return validate(*args, **kwargs)

    def was_due_in_commit(step: int) -> bool:
        first = max(1, step - layout.settings.steps_per_commit + 1)
        return any(map(is_due, range(first, step + 1)))

    validator.validate = validate_in_phase
    if layout.settings.steps_per_commit > 1:
        validator.should_validate = was_due_in_commit

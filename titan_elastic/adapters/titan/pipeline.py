"""Lets the engine undo what a pipeline's search for its tensor shapes does to the model."""

from collections.abc import Callable
from typing import Any


def after_shape_inference(schedule: Any, undo: Callable[[], None]) -> None:
    """Has each stage of the schedule call `undo` once it has found its shapes.

    A stage finds them by a real forward pass, before its first step and again after a validation.
    An MoE layer would count that pass's tokens as if they had been trained on.
    """
    for stage in getattr(schedule, "_stages", None) or [schedule._stage]:
        clean_up = getattr(stage, "_post_metadata_inference_cleanup", lambda: None)

        def clean_up_and_undo(clean_up: Callable[[], None] = clean_up) -> None:
            clean_up()
            undo()

        stage._post_metadata_inference_cleanup = clean_up_and_undo

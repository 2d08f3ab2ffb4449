"""Notices code that looks at a parameter's gradient in the middle of a backward pass.

torch has no hook for that, and an edit through `.data` leaves no trace. So the parameter gets a
subclass for a while, whose `grad` is a property.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_GRAD: Any = torch.Tensor.grad


def watch_access(parameter: Any, on_access: Callable[[], None]) -> Callable[[], None]:
    """Has each read or write of `grad` in a backward pass call `on_access`. Returns the undoing."""
    kind: type = type(parameter)
    parameter._on_gradient_access, parameter.__class__ = on_access, _watched(kind)

    def undo() -> None:
        parameter.__class__ = kind
        del parameter._on_gradient_access

    return undo


@cache
def _watched(kind: type) -> type:
    def noting(access: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_access(parameter: Any, *value: Any) -> Any:
            if torch._C._current_graph_task_id() != -1:
                parameter._on_gradient_access()
            return access(parameter, *value)

        return note_and_access

    grad = property(noting(_GRAD.__get__), noting(_GRAD.__set__))
    return type(kind.__name__, (kind,), {"__slots__": (), "grad": grad})

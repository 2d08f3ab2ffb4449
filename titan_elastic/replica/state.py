"""Everything that a heal must carry, as a small description and a list of tensors."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from titan_elastic.replica.tensors import local


@dataclass(frozen=True)
class _Blank:
    """Describes an optimizer tensor, which a replica that has never stepped does not have yet."""

    dtype: torch.dtype
    # None if it is sharded like its parameter.
    shape: tuple[int, ...] | None
    on_cpu: bool

    def allocate(self, parameter: torch.Tensor, spare: Any) -> torch.Tensor:
        if isinstance(spare, torch.Tensor) and _blank(spare, parameter) == self:
            return spare
        if self.shape is None:
            return torch.empty_like(parameter, dtype=self.dtype)
        device = "cpu" if self.on_cpu else parameter.device
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def _blank(value: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, DTensor) and value.shape != parameter.shape:
        raise NotImplementedError("sharded optimizer state must have the shape of its parameter")
    shape = None if isinstance(value, DTensor) else tuple(value.shape)
    return _Blank(value.dtype, shape, value.device.type == "cpu")


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@dataclass
class TrainingState:
    """Reads tensors in place and never calls a module's `state_dict`, which reshards FSDP."""

    weights: Sequence[torch.Tensor]
    optimizers: Sequence[torch.optim.Optimizer]
    objects: Mapping[str, Stateful] = field(default_factory=dict)
    # Rebuilds what is derived from the weights.
    refresh: Callable[[], None] = lambda: None
    # Moments of no worth but their memory, by parameter. The first heal takes them over.
    spare: dict[torch.Tensor, dict[str, Any]] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        return {
            "objects": {name: item.state_dict() for name, item in self.objects.items()},
            "optimizers": [
                {
                    "groups": [
                        {key: value for key, value in group.items() if key != "params"}
                        for group in optimizer.param_groups
                    ],
                    "state": [
                        {key: _blank(value, p) for key, value in optimizer.state.get(p, {}).items()}
                        for p in _parameters(optimizer)
                    ],
                }
                for optimizer in self.optimizers
            ],
        }

    def prepare(self, description: dict[str, Any]) -> None:
        """Loads all but the tensors' values, so that `tensors` matches the donor's."""
        for name, state in description["objects"].items():
            self.objects[name].load_state_dict(state)
        for optimizer, described in zip(self.optimizers, description["optimizers"], strict=True):
            for group, settings in zip(optimizer.param_groups, described["groups"], strict=True):
                group.update(settings)
            optimizer.state.clear()
            for parameter, entries in zip(_parameters(optimizer), described["state"], strict=True):
                spare = self.spare.pop(parameter, {})
                for key, value in entries.items():
                    is_blank = isinstance(value, _Blank)
                    optimizer.state[parameter][key] = (
                        value.allocate(parameter, spare.get(key)) if is_blank else value
                    )

    def back_up(self, progress: Callable[[], None]) -> Callable[[], None]:
        """Copies the state to host memory, and returns the way to put it back.

        Both call `progress` for each tensor, since all of them can take many seconds.
        """
        description, copies = copy.deepcopy(self.describe()), []
        for tensor in self.tensors():
            progress()
            copies.append(tensor.to("cpu", copy=True))

        def put_back() -> None:
            self.prepare(copy.deepcopy(description))
            for tensor, values in zip(self.tensors(), copies, strict=True):
                progress()
                tensor.copy_(values)
            self.refresh()

        return put_back

    def tensors(self) -> list[torch.Tensor]:
        moments = [
            value
            for optimizer in self.optimizers
            for parameter in _parameters(optimizer)
            for _, value in sorted(optimizer.state.get(parameter, {}).items())
            if isinstance(value, torch.Tensor)
        ]
        return [local(tensor) for tensor in (*self.weights, *moments)]

"""Each rank's file in a checkpoint, with what a load by TorchTitan would lose.

That load fills only what a new trainer has after one step, casts the moments to their parameter's
type, and takes every plain tensor to be the same on all ranks. So a supplement has the state's
description, as a heal sends it, and the bytes of each tensor that TorchTitan's files do not hold
exactly. It fits only the rank that wrote it, in a job of the same form.
"""

import io
import pickle
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.tensor import DTensor

from titan_elastic.adapters.titan.other_state import MODULES, SCHEDULE, TRAINER
from titan_elastic.compat.dtensor import plain_parts
from titan_elastic.job import places
from titan_elastic.job.places import Place
from titan_elastic.protocol.digest import digest
from titan_elastic.replica.checkpoints.options import OPTIMIZER
from titan_elastic.replica.optimizers import parameters_of
from titan_elastic.replica.outline import TensorSpec
from titan_elastic.replica.state import Description, TrainingState

_OBJECTS = (TRAINER, SCHEDULE, MODULES, "generators")
# These are always in the supplement. torchao's `copy_`, for one, leaves out its table of values.
_SMALL_BYTES = 4096

Header = dict[str, Any]


def _path(checkpoint: Place, rank: int) -> Place:
    return checkpoint / f"__{rank}_state.titan_elastic"


class Supplements:
    """Make it before the first step. Call its methods on all ranks."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        # A file for an object store, which training must not wait for.
        self.staged: tuple[Place, bytes] | None = None
        self._first_groups = self._groups()
        weights = [
            (w.shape, w.dtype, w.device.type, getattr(w, "placements", None), self._shapes(w))
            for w in state.weights
        ]
        optimizers = [type(each).__name__ for each in state.optimizer_states.all]
        self._form = digest(
            dist.get_world_size(), list(state.names), weights, optimizers, self._first_groups
        )
        self._has_shards = any(isinstance(weight, DTensor) for weight in state.weights)

    def write(self, checkpoint: Place, titans: Mapping[str, Any], notes: Any) -> None:
        """`titans` is what TorchTitan writes of the same state. `notes` go into the header."""
        state = self._state
        description, moments = state.take_apart([n for n in _OBJECTS if n in state.objects])
        parts = [*description.values, *moments]
        numbers = {id(part): number for number, part in enumerate(parts)}
        held, taken = {}, set[int]()
        for key, value in flatten_state_dict(dict(titans))[0].items():
            if isinstance(value, torch.Tensor) and self._is_held_exactly(key, value):
                own = {id(part) for part in state.outliner.take_apart(value)[1]}
                if own <= numbers.keys() and not own <= taken:
                    held[key] = value
                    taken |= own
        outline, held_parts = state.outliner.take_apart(held)
        added = [
            number
            for number, part in enumerate(parts)
            if id(part) not in taken or part.nbytes <= _SMALL_BYTES
        ]
        header = {
            "form": self._form,
            "notes": notes,
            "has_titans_optimizer": OPTIMIZER in titans,
            "needed_for": self._why_it_is_needed(OPTIMIZER in titans),
        }
        body = {
            "settings": description.settings,
            "value_specs": list(map(tuple, description.value_specs)),
            "moments": description.moments,
            "moment_specs": list(map(tuple, description.moment_specs)),
            "held": (outline, [numbers[id(part)] for part in held_parts]),
            "added": added,
        }

        def dump(file: IO[bytes]) -> None:
            pickle.dump(header, file)
            pickle.dump(body, file)
            for number in added:
                file.write(_bytes_of(parts[number].detach().cpu().contiguous()))

        if isinstance(path := _path(checkpoint, dist.get_rank()), Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                dump(file)
            places.flush(path)
        else:
            dump(buffer := io.BytesIO())
            self.staged = path, buffer.getvalue()

    def upload(self) -> None:
        """Sends what `write` has left in memory. Any thread may call this."""
        if staged := self.staged:
            self.staged = None
            places.write(*staged)

    def find(self, checkpoint: Place) -> tuple[Header | None, str]:
        """Returns this rank's header if all supplements fit, or else why they are needed."""
        header: Header = {"form": None, "needed_for": ""}
        if (path := _path(checkpoint, dist.get_rank())).exists():
            with path.open("rb") as file:
                header = pickle.load(file)
        by_rank: list[Any] = [(header["form"] == self._form, header["needed_for"])]
        if dist.get_world_size() > 1:
            own, by_rank = by_rank[0], by_rank * dist.get_world_size()
            dist.all_gather_object(by_rank, own)
        if all(fits for fits, _ in by_rank):
            return header, ""
        return None, max(reason for _, reason in by_rank)

    def read(self, checkpoint: Place, except_for: Collection[str]) -> None:
        """Replaces the optimizers' state, and that of the objects. Call it if `find` has."""
        state = self._state
        with _path(checkpoint, dist.get_rank()).open("rb") as file:
            _, body = pickle.load(file), pickle.load(file)
            value_specs, moment_specs = (
                [TensorSpec(*each) for each in body[name]]
                for name in ("value_specs", "moment_specs")
            )
            described = Description(
                body["settings"], value_specs, (), body["moments"], moment_specs, {}
            )
            moments = state.allocate_moments(described)
            values = [spec.allocate() for spec in value_specs]
            parts = [*values, *moments]
            for part in (parts[number] for number in body["added"]):
                arrived = torch.empty(part.shape, dtype=part.dtype, device="cpu")
                if file.readinto(_bytes_of(arrived)) != arrived.nbytes:
                    raise OSError(f"{file.name} is cut off")
                part.copy_(arrived)
        outline, numbers = body["held"]
        if held := state.outliner.put_together(outline, [parts[number] for number in numbers]):
            dcp.load(held, checkpoint_id=places.files_of(checkpoint), no_dist=True)
        state.put_together(replace(described, values=values), moments, except_for)

    def _is_held_exactly(self, key: str, tensor: torch.Tensor) -> bool:
        """Returns whether it is worth reading from TorchTitan's files, and will come back whole."""
        if all(part.nbytes <= _SMALL_BYTES for part in plain_parts(tensor)):
            return False
        kind = type(getattr(tensor, "_local_tensor", tensor))
        if kind is not torch.Tensor and kind not in torch.serialization.get_safe_globals():
            return False
        if isinstance(tensor, DTensor):
            return True
        is_replicated = key.startswith(OPTIMIZER) and not self._has_shards
        return is_replicated or dist.get_world_size() == 1

    def _why_it_is_needed(self, has_titans_optimizer: bool) -> str:
        """Returns what would be lost without the supplement, if a job cannot do without that."""
        if not has_titans_optimizer:
            return "an optimizer state that TorchTitan cannot save"
        if self._groups() != self._first_groups:
            return "parameters that were frozen, unfrozen or regrouped in mid-run"
        for optimizer in self._state.optimizer_states.all:
            for parameter, entry in optimizer.state.items():
                if isinstance(parameter, DTensor) and isinstance(entry, dict):
                    shard = parameter._local_tensor.shape
                    shapes = (v.shape for v in entry.values() if type(v) is torch.Tensor)
                    if shard != parameter.shape and shard in shapes:
                        return "an optimizer state that each rank keeps for itself"
        return ""

    def _groups(self) -> Any:
        """Returns which weights are trained, and which each group of each optimizer has."""
        state = self._state
        members = [
            (
                [state.outliner.numbers.get(id(each)) for each in parameters_of(optimizer)],
                [len(group["params"]) for group in optimizer.param_groups],
            )
            for optimizer in state.optimizer_states.all
        ]
        return [weight.requires_grad for weight in state.weights], members

    @staticmethod
    def _shapes(weight: torch.Tensor) -> list[tuple[int, ...]]:
        return [tuple(part.shape) for part in plain_parts(weight)]


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else bytearray()

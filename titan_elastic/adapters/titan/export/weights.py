"""Converts a checkpoint's weights to safetensors, a few layers at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from titan_elastic.adapters.titan.export.conversion import Conversion, Tensors
from titan_elastic.config import ConfigError
from titan_elastic.job import places
from titan_elastic.job.places import Place
from titan_elastic.job.run_folder import Warn
from titan_elastic.replica.checkpoints.integrity import read_metadata

_LAYER = re.compile(r".*?\.[0-9]+\.")
# A file has whole layers, and is ended once it has this many parameters.
_PARAMETERS_IN_A_FILE = 1 << 30
_NAMES_SHOWN = 3


def write_weights(
    checkpoint: Place, conversion: Conversion, dtype: torch.dtype, folder: Path, warn: Warn
) -> dict[str, torch.Size]:
    """Returns the shape of each tensor that it has written. Raises ConfigError."""
    saved = read_metadata(checkpoint).state_dict_metadata
    wanted = conversion.model.state_dict()
    _check_fits(checkpoint, wanted, saved)
    groups = list(_groups(wanted))
    shapes, files, size, left_out = {}, {}, 0, []
    for number, keys in enumerate(groups, 1):
        tensors = {k: torch.empty(saved[k].size, dtype=saved[k].properties.dtype) for k in keys}
        dcp.load(tensors, checkpoint_id=places.files_of(checkpoint), no_dist=True)
        conversion.merge(tensors)
        converted, buffers = _convert(tensors, conversion)
        left_out += buffers
        for key, tensor in converted.items():  # The copy ends any sharing of memory.
            own = dtype if tensor.is_floating_point() else tensor.dtype
            converted[key] = tensor.to(own, copy=True, memory_format=torch.contiguous_format)
        name = f"model-{number:05}-of-{len(groups):05}" if len(groups) > 1 else "model"
        save_file(converted, folder / (file := f"{name}.safetensors"), {"format": "pt"})
        for key, tensor in converted.items():
            shapes[key], files[key] = tensor.shape, file
            size += tensor.nbytes
    if len(groups) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    if left_out:
        warn(f"Hugging Face's model has no place for the buffers {_some(left_out)}")
    return shapes


def _check_fits(checkpoint: Place, wanted: Tensors, saved: Mapping[str, Any]) -> None:
    if odd := [k for k, v in wanted.items() if getattr(saved.get(k), "size", None) != v.shape]:
        raise ConfigError(f"{checkpoint} lacks the model's {_some(odd)}, or has other shapes")
    parts = {key.partition(".")[0] for key in wanted}
    if added := [key for key in saved if key not in wanted and key.partition(".")[0] in parts]:
        raise ConfigError(
            f"{checkpoint} has {_some(added)}, which the job's config does not build. An export "
            "cannot see what a trainer adds to its model"
        )


def _groups(tensors: Tensors) -> Iterator[list[str]]:
    """All that is outside the layers stays together, since it may be tied."""
    layers = defaultdict(list)
    for key in tensors:
        layers[match[0] if (match := _LAYER.match(key)) else ""].append(key)
    group: list[str] = []
    for keys in layers.values():
        if sum(tensors[key].numel() for key in group) >= _PARAMETERS_IN_A_FILE:
            yield group
            group = []
        group += keys
    yield group


def _convert(tensors: Tensors, conversion: Conversion) -> tuple[Tensors, list[str]]:
    """Returns the converted tensors, and the names of the buffers that were left out.

    A state dict adapter may pass over what it does not know, and the export would then be wrong.
    """

    def to_hf(part: Tensors) -> Tensors:
        try:
            return conversion.to_hf(dict(part))
        except KeyError as error:
            raise ConfigError(f"the model's state dict adapter does not know {error}") from None

    converted = to_hf(tensors)
    if sum(map(torch.numel, converted.values())) == sum(map(torch.numel, tensors.values())):
        return converted, []
    lost = [
        key
        for key, tensor in tensors.items()
        if not to_hf({key: tensor})
        if not any(tensor.equal(tied) for tied in converted.values() if tied.dtype == tensor.dtype)
    ]
    buffers = dict(conversion.model.named_buffers(remove_duplicate=False))
    if parameters := [key for key in lost if key not in buffers]:
        raise ConfigError(f"the model's state dict adapter leaves out {_some(parameters)}")
    return converted, [key for key in lost if tensors[key].any()]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more

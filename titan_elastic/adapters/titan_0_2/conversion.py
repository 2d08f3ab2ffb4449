"""Describes a model of TorchTitan 0.2.2 for an export. LoRA is a converter of the user's there."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torchao.float8  # noqa: F401  It lets torch load weights that are gathered in FP8.
from torch import nn
from torchtitan.distributed import ParallelDims
from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter
from torchtitan.models.qwen3.model.state_dict_adapter import Qwen3StateDictAdapter
from torchtitan.protocols import model_converter
from torchtitan.protocols.train_spec import get_train_spec

from titan_elastic.adapters.titan.export.conversion import (
    Conversion,
    Decoder,
    Tensors,
    has_own_forward,
    llama_scaling,
)
from titan_elastic.config import ConfigError


def conversion_of(model: nn.Module, arguments: Any, config: Any) -> Conversion:
    """`model` is on the meta device, and has not been converted."""
    linears = {
        name: (part.in_features, part.bias is not None, set(part.state_dict()))
        for name, part in model.named_modules()
        if isinstance(part, nn.Linear)
    }
    is_own = has_own_forward(model)
    one_rank = ParallelDims(1, 1, 1, 1, 1, 1, 1, world_size=1)
    for name in config.model.converters:
        converter = model_converter._registry_model_converter_cls.get(name)
        # TorchTitan's own change only how the same weights are multiplied, and need a GPU.
        if converter and not converter.__module__.startswith("torchtitan."):
            with torch.device("meta"):
                converter(config, one_rank).convert(model)
    parts = dict(model.named_modules())
    adapted = {
        name: (parts[name], width, has_bias)
        for name, (width, has_bias, keys) in linears.items()
        if name in parts and set(parts[name].state_dict()) != keys
    }
    adapter_class: Any = get_train_spec(config.model.name).state_dict_adapter
    adapter, decoder = adapter_class(arguments, None), None
    if isinstance(adapter, Llama3StateDictAdapter | Qwen3StateDictAdapter):
        decoder = Decoder(
            arguments.n_heads,
            arguments.norm_eps,
            arguments.rope_theta,
            llama_scaling(getattr(arguments, "rope_scaling_args", None)),
            arguments.max_seq_len,
            is_own,
        )
    return Conversion(model, partial(_merge, adapted), adapter.to_hf, decoder)


@torch.no_grad()
def _merge(adapted: Mapping[str, tuple[nn.Module, int, bool]], tensors: Tensors) -> None:
    """Reads each adapted layer's matrix off its outputs, so it need not know the adapter's form."""
    for name, (template, width, has_bias) in adapted.items():
        keys = list(template.state_dict())
        if f"{name}.{keys[0]}" not in tensors:
            continue
        layer = copy.deepcopy(template).eval()
        layer.load_state_dict({k: tensors.pop(f"{name}.{k}") for k in keys}, assign=True)
        if any(buffer.is_meta for buffer in layer.buffers()):
            raise ConfigError(f"{name} cannot be merged, since it has a buffer that is not saved")
        layer.float()
        [bias] = layer(torch.zeros(1, width))
        weight = (layer(torch.eye(width)) - bias).T
        trial = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
        expected, merged = layer(trial), trial @ weight.T + bias * has_bias
        if not (merged - expected).norm() <= 1e-3 * expected.norm():
            raise ConfigError(f"{name} cannot be merged, since its adapter is not linear")
        tensors[f"{name}.weight"] = weight
        if has_bias:
            tensors[f"{name}.bias"] = bias

"""Describes a model of TorchTitan 0.4 for an export."""

from functools import partial
from typing import Any

import torch
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE
from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter
from torchtitan.models.qwen3.state_dict_adapter import Qwen3StateDictAdapter

from titan_elastic.adapters.titan.export.conversion import (
    Conversion,
    Decoder,
    Tensors,
    has_own_forward,
    llama_scaling,
)
from titan_elastic.config import ConfigError

# The kind of rotation that each adapter takes for granted.
_ROPES = {Llama3StateDictAdapter: ComplexRoPE.Config, Qwen3StateDictAdapter: CosSinRoPE.Config}
_NO_WINDOW = -1, 0


def conversion_of(model: torch.nn.Module, model_config: Any) -> Conversion:
    """`model` is on the meta device."""
    adapter = model_config._owner.state_dict_adapter_cls(model_config, None)
    scalings = {
        name: scaling
        for name, part in model.named_modules()
        if (scaling := getattr(part, "_lora_scaling", None)) is not None
    }
    return Conversion(model, partial(_merge, scalings), adapter.to_hf, _decoder(adapter, model))


def _merge(scalings: dict[str, float], tensors: Tensors) -> None:
    """Fused projections and experts have more dimensions, of which only the experts' is in A."""
    for name, scaling in scalings.items():
        if (weight := tensors.get(f"{name}.weight")) is not None:
            a, b = (tensors.pop(f"{name}.lora_{each}.weight").float() for each in "ab")
            change = b.flatten(a.ndim - 2, -2) @ a
            tensors[f"{name}.weight"] = weight.float() + scaling * change.view_as(weight)


def _decoder(adapter: Any, model: torch.nn.Module) -> Decoder | None:
    kind = next((rope for each, rope in _ROPES.items() if isinstance(adapter, each)), None)
    if kind is None:
        return None
    config = adapter.model_config
    attention = config.layers[0].attention
    rope = attention.rope
    if not all(isinstance(each.attention.rope, kind) for each in config.layers):
        raise ConfigError(f"{type(adapter).__name__} needs {kind.__qualname__} in every layer")
    for layer in config.layers:
        window = getattr(layer.attention.inner_attention, "window_size", _NO_WINDOW)
        is_usual = isinstance(getattr(layer.feed_forward, "activation_fn", None), SwiGLU.Config)
        if window != _NO_WINDOW or not is_usual or layer.attention.rope.theta != rope.theta:
            return None
    return Decoder(
        attention.n_heads,
        config.norm.eps,
        rope.theta,
        _rope_scaling(rope),
        rope.max_context_length,
        has_own_forward(model),
    )


def _rope_scaling(rope: Any) -> dict[str, Any] | None:
    if rope.scaling != "yarn" or rope.rope_factor <= 1:
        return llama_scaling(rope if rope.scaling == "llama" else None)
    return {
        "rope_type": "yarn",
        "factor": float(rope.rope_factor),
        "attention_factor": 1.0,  # TorchTitan changes only the frequencies.
        "beta_fast": float(rope.beta_fast),
        "beta_slow": float(rope.beta_slow),
        "original_max_position_embeddings": rope.original_seq_len,
        "truncate": rope.truncate,
    }

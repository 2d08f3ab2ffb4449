"""What an export must know of a job's model. Each TorchTitan's adapter fills it in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Decoder:
    """What the shapes of its tensors do not tell of a model that is built like Llama or Qwen3."""

    heads: int
    norm_eps: float
    rope_theta: float
    # As in Hugging Face's config.
    rope_scaling: dict[str, Any] | None
    context_length: int
    # Whether the user's code computes some of it, and so perhaps something else.
    has_own_forward: bool


def llama_scaling(fields: Any) -> dict[str, Any] | None:
    """Returns the `rope_scaling` for an object that has TorchTitan's fields for Llama 3's."""
    if fields is None or fields.scaling_factor == 1:
        return None
    return {
        "rope_type": "llama3",
        "factor": float(fields.scaling_factor),
        "low_freq_factor": float(fields.low_freq_factor),
        "high_freq_factor": float(fields.high_freq_factor),
        "original_max_position_embeddings": fields.original_max_position_embeddings,
    }


def has_own_forward(model: torch.nn.Module) -> bool:
    packages = {type(part).forward.__module__.partition(".")[0] for part in model.modules()}
    return not packages <= {"torch", "torchao", "torchtitan", "titan_elastic"}


@dataclass(frozen=True)
class Conversion:
    # The model as it is trained, on the meta device.
    model: torch.nn.Module
    # Folds adapters such as LoRA into their weights, in place. It gets whole layers.
    merge: Callable[[Tensors], None]
    # TorchTitan's state dict adapter for the model.
    to_hf: Callable[[Tensors], Tensors]
    # None for any other kind of model.
    decoder: Decoder | None

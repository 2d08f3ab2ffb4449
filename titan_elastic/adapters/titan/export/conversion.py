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
    # An object with the fields that TorchTitan has for Llama 3's scaling, or None for no scaling.
    rope_scaling: Any
    context_length: int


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

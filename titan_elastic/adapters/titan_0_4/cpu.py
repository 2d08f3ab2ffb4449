"""Workarounds that let TorchTitan 0.4 train on a CPU, besides those for every version."""

import functools
from itertools import pairwise
from typing import Any

import torch
from torchtitan.models.common.attention import attention
from torchtitan.trainer import Trainer

from titan_elastic.adapters.titan.cpu import building_on_cpu, use_plain_sums
from titan_elastic.devices.detect import gpu_count


def attend_by_document(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    *_: Any,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    return_aux: Any = None,
    **options: Any,
) -> Any:
    """Stands in for torch's `varlen_attn`, which has no CPU kernel. Shapes are [token, head, *]."""
    repeats, (before, after) = query.shape[1] // key.shape[1], window_size
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    outputs, log_sums = [], []
    for start, end in pairwise(offsets.unique_consecutive().tolist()):
        q, k, v = (each[start:end].transpose(0, 1).float() for each in (query, key, value))
        is_seen = torch.ones(end - start, end - start, dtype=torch.bool)
        is_seen = is_seen.tril(after if after >= 0 else end).triu(-before if before >= 0 else -end)
        output = torch.nn.functional.scaled_dot_product_attention(
            q[None], k[None], v[None], is_seen, scale=scale
        )
        outputs.append(output[0].transpose(0, 1))
        if return_aux:
            scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
            log_sums.append(scores.masked_fill(~is_seen, -torch.inf).logsumexp(-1))
    attended = torch.cat(outputs).to(query.dtype)
    return (attended, torch.cat(log_sums, 1)) if return_aux else attended


def _mm(left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
    return left.to(out_dtype) @ right.to(out_dtype)


def _addmm(
    added: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    out_dtype: torch.dtype,
    **options: Any,
) -> torch.Tensor:
    return torch.addmm(added.to(out_dtype), left.to(out_dtype), right.to(out_dtype), **options)


@functools.cache  # The kernels last as long as the library does.
def add_kernels() -> torch.library.Library:
    """Gives the CPU the products with an `out_dtype`, which TorchTitan's linear layers use."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in ("mm.dtype", _mm), ("addmm.dtype", _addmm), ("addmm.dtype_out", _addmm):
        library.impl(name, kernel, "CPU")
    return library


class _OnCpu(Trainer):
    """Goes in front of a trainer class, and applies the workarounds to the whole process."""

    # Whether a heal or a checkpoint will replace the first weights.
    weights_will_be_replaced = False

    def __init__(self, config: Any) -> None:
        add_kernels()
        attention._varlen_attn = attend_by_document
        config.model.local_compile_regions = []  # Each process would need a C++ compiler for them.
        with building_on_cpu(weights_matter=not self.weights_will_be_replaced):
            super().__init__(config)
        use_plain_sums(self.engine.model_parts)


def for_this_machine(trainer_class: type) -> Any:
    """Returns the class itself if there is a GPU, and otherwise a subclass that runs on a CPU."""
    return (
        trainer_class if gpu_count() else type(trainer_class.__name__, (_OnCpu, trainer_class), {})
    )

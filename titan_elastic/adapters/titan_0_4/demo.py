"""The demo as a recipe: a small Llama that learns the text of Python's `help()`."""

from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    SingleDatasetConfig,
)
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.override import derive
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.models.llama3.model import Llama3Model
from torchtitan.trainer import Trainer

from titan_elastic.adapters.titan import demo as common
from titan_elastic.adapters.titan_0_4.recipe import fault_tolerant

_LENGTH, _ROWS, _LAYERS = 128, 2, 2


class PacedLlama(Llama3Model):
    """A Llama that pauses in each forward pass on a GPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(Llama3Model.Config):
        pass

    def forward(self, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        common.pause_on_a_gpu(tokens)
        return super().forward(tokens, *args, **kwargs)


class ByteTokenizer(common.ByteTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(common.ByteTokenizer.Config):  # type: ignore[name-defined]
        pass


@dataclass(frozen=True)
class _PythonHelp:
    """The config of a source of rows."""

    def build(self) -> list[dict[str, str]]:
        return [{"text": text} for text in common.paragraphs()]


def demo() -> Any:
    model = build_model_config("debugmodel", seq_len=_LENGTH, parallelism=ParallelismConfig())
    rows = SingleDatasetConfig(source=_PythonHelp(), processor=TextProcessor.Config())
    config = Trainer.Config(
        dump_folder="./outputs/demo",
        model=derive(model, PacedLlama.Config, layers=model.layers[:_LAYERS]),
        hf_assets_path=".",
        tokenizer=ByteTokenizer.Config(),
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=rows)),
        loss=CrossEntropyLoss.Config(),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=20),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=_ROWS * _LENGTH,
            max_context_length=_LENGTH,
            steps=150,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        activation_remat=None,
    )
    return fault_tolerant(config, group_size=2, inject=["kill:step=65:replica=1"])

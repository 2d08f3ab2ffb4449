"""Registers a small Llama that reads the topics of Python's own `help()`, byte by byte."""

from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec

from titan_elastic.adapters.titan.demo import ByteTokenizer, paragraphs, pause_on_a_gpu


class PacedLlama(llama3.Transformer):
    """A Llama that pauses in each forward pass on a GPU."""

    def forward(self, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        pause_on_a_gpu(tokens)
        return super().forward(tokens, *args, **kwargs)


def register() -> None:
    """Makes the data set `python_help` and the model `demo_llama` known to TorchTitan."""
    DATASETS["python_help"] = DatasetConfig(
        path="pydoc_data.topics",
        loader=lambda path: Dataset.from_dict({"text": paragraphs()}),
        sample_processor=lambda sample: sample["text"],
    )
    small = llama3.TransformerModelArgs(
        dim=128, n_layers=3, n_heads=4, vocab_size=256, multiple_of=32
    )
    spec = replace(
        llama3.get_train_spec(),
        model_cls=PacedLlama,
        model_args={"small": small},
        build_tokenizer_fn=lambda config: ByteTokenizer(),
    )
    register_train_spec("demo_llama", spec)

"""Registers a small Llama that reads the topics of Python's own `help()`, byte by byte."""

import time
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any

import torch
from datasets import Dataset
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec

# A GPU would otherwise finish the demo in seconds, before the killed replica is back.
_GPU_PAUSE_SECONDS = 0.15


class PacedLlama(llama3.Transformer):
    """A Llama that pauses in each forward pass on a GPU."""

    def forward(self, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if tokens.is_cuda:
            time.sleep(_GPU_PAUSE_SECONDS)
        return super().forward(tokens, *args, **kwargs)


class ByteTokenizer(BaseTokenizer):
    """Makes a token of each UTF-8 byte, so that the demo needs no download."""

    def __init__(self) -> None:
        super().__init__()
        self.eos_id = 0

    def encode(self, text: str, add_eos: bool = False, **_: Any) -> list[int]:
        tokens = list(text.encode())
        if add_eos:
            tokens.append(self.eos_id)
        return tokens

    def decode(self, tokens: list[int], **_: Any) -> str:
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 256


def paragraphs() -> list[str]:
    """Returns the demo's documents, in a fixed order."""
    return [text for name in sorted(topics) for text in topics[name].split("\n\n") if text.strip()]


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

"""What the demo has in every version: the topics of Python's own `help()`, read byte by byte."""

import time
from pydoc_data.topics import topics
from typing import Any

import torch
from torchtitan.components.tokenizer import BaseTokenizer

# A GPU would otherwise finish the demo in seconds, before the killed replica is back.
_GPU_PAUSE_SECONDS = 0.15


class ByteTokenizer(BaseTokenizer):
    """Makes a token of each UTF-8 byte, so that the demo needs no download."""

    def __init__(self, **_: Any) -> None:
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


def pause_on_a_gpu(tokens: torch.Tensor) -> None:
    if tokens.is_cuda:
        time.sleep(_GPU_PAUSE_SECONDS)

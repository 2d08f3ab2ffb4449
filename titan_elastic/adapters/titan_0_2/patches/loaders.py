"""Workarounds that make TorchTitan's data loaders resume exactly (promise 3)."""

import copy
from typing import Any

from torchdata.stateful_dataloader import worker
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset

_original_load_state_dict = HuggingFaceTextDataset.load_state_dict
_original_make_state_dict = worker._make_state_dict


def _load_with_epoch(dataset: HuggingFaceTextDataset, state_dict: dict[str, Any]) -> None:
    """Sets the data set's epoch, and then loads its state.

    `datasets` ignores a state from another epoch than its own, and TorchTitan never sets that.
    """
    if "epoch" in state_dict.get("data", {}):
        dataset._data.set_epoch(state_dict["data"]["epoch"])
    _original_load_state_dict(dataset, state_dict)


def _copied_state(*arguments: Any) -> Any:
    """Returns a copy of a loader worker's state.

    Its queue pickles the state later, on another thread. By then TorchTitan's data set may have
    added the next row to the token buffer in that state, and the row would be trained twice.
    """
    return copy.deepcopy(_original_make_state_dict(*arguments))


def make_cursors_exact() -> None:
    """Applies the workarounds to the whole process. Call it before any loader is built."""
    HuggingFaceTextDataset.load_state_dict = _load_with_epoch
    worker._make_state_dict = _copied_state

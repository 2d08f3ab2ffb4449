"""Makes TorchTitan's streaming data sets resume exactly, in every epoch (promise 3)."""

from typing import Any

from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset

_load_state_dict = HuggingFaceTextDataset.load_state_dict


def _load_with_epoch(dataset: HuggingFaceTextDataset, state_dict: dict[str, Any]) -> None:
    # `datasets` ignores a state from another epoch than its own, and TorchTitan never sets that.
    if "epoch" in state_dict.get("data", {}):
        dataset._data.set_epoch(state_dict["data"]["epoch"])
    _load_state_dict(dataset, state_dict)


def restore_epochs() -> None:
    HuggingFaceTextDataset.load_state_dict = _load_with_epoch

"""Folders for TorchTitan's profiles, memory snapshots and comm traces."""

from pathlib import Path
from typing import Any

from titan_elastic.job.run_folder import Warn, make_folder

# The section, the key of the folder, and the key that turns it on.
_KINDS = (
    ("profiling", "save_traces_folder", "enable_profiling"),
    ("profiling", "save_memory_snapshot_folder", "enable_memory_snapshot"),
    ("comm", "save_traces_folder", "trace_buf_size"),
)


def place_traces(config: Any, replica: int, warn: Warn) -> None:
    """Gives a replica folders of its own, and turns off what can have none."""
    for name, folder_key, switch in _KINDS:
        section = getattr(config, name)
        shared = Path(config.job.dump_folder, getattr(section, folder_key))
        setattr(section, folder_key, f"{getattr(section, folder_key)}/replica_{replica}")
        if is_on := getattr(section, switch):
            try:
                make_folder(shared, warn)
                make_folder(shared / f"replica_{replica}", warn)
            except OSError as error:
                setattr(section, switch, type(is_on)())
                warn(f"cannot write to {shared}: {error.strerror}. {name}.{switch} is turned off")

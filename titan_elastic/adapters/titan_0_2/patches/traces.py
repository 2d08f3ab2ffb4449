"""Keeps replicas from overwriting each other's profiles, memory snapshots and comm traces."""

from pathlib import Path
from typing import Any

from titan_elastic.job.run_folder import Warn, make_folder

# For each kind of trace: its section, the key of its folder, and the key that turns it on.
_KINDS = (
    ("profiling", "save_traces_folder", "enable_profiling"),
    ("profiling", "save_memory_snapshot_folder", "enable_memory_snapshot"),
    ("comm", "save_traces_folder", "trace_buf_size"),
)


def place_traces(config: Any, replica: int, warn: Warn) -> None:
    """Points `config` at a subfolder of this replica's own for each kind of trace, and makes it.

    A kind whose folder cannot be made is turned off, with a warning.
    """
    for name, folder_key, switch in _KINDS:
        section = getattr(config, name)
        shared = Path(config.job.dump_folder, getattr(section, folder_key))
        setattr(section, folder_key, f"{getattr(section, folder_key)}/replica_{replica}")
        if is_on := getattr(section, switch):
            try:
                make_folder(shared, warn)
                make_folder(shared / f"replica_{replica}", warn)
            except OSError as error:
                setattr(section, switch, type(is_on)())  # False or 0.
                warn(f"cannot write to {shared}: {error.strerror}. {name}.{switch} is turned off")

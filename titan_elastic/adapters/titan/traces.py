"""Keeps replicas from overwriting each other's profiles, memory snapshots and comm traces."""

from pathlib import Path

from titan_elastic.adapters.titan.job import TitanJob
from titan_elastic.job.run_folder import Warn, make_folder


def place_traces(job: TitanJob, profiler: str, replica: int, warn: Warn) -> None:
    """Points the config at a subfolder of this replica's own for each kind of trace, and makes it.

    `profiler` names that section. A kind whose folder cannot be made is turned off, with a warning.
    """
    for name, folder_key, switch in (
        (profiler, "save_traces_folder", "enable_profiling"),
        (profiler, "save_memory_snapshot_folder", "enable_memory_snapshot"),
        ("comm", "save_traces_folder", "trace_buf_size"),
    ):
        section = getattr(job.config, name)
        shared = Path(job.dump_folder, getattr(section, folder_key))
        setattr(section, folder_key, f"{getattr(section, folder_key)}/replica_{replica}")
        if is_on := getattr(section, switch):
            try:
                make_folder(shared, warn)
                make_folder(shared / f"replica_{replica}", warn)
            except OSError as error:
                setattr(section, switch, type(is_on)())  # False or 0.
                warn(f"cannot write to {shared}: {error.strerror}. {name}.{switch} is turned off")

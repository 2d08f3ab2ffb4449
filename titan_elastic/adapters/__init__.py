"""Connects training frameworks to `replica`. No other package imports torchtitan.

The rest of the code finds an adapter only through `entry_points`. Processes that have no torch
read that table too, so this module must import nothing heavy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class EntryPoints:
    """The functions of one adapter, each as MODULE:NAME for `pkgutil.resolve_name`."""

    # Runs the check of a job. It takes a `Channel` and a `CheckJob`.
    check: str
    # Runs a trainer under the controller. It takes a `Channel` and a `PrepareTrainer`.
    train: str
    # Runs a trainer under torchrun. It takes a `JobSource` and the trainer class.
    torchrun: str
    # Tells the metrics writer where to write. It takes a `LaunchSpec`, and returns `MetricsSetup`.
    metrics: str
    # The modules that the fork server imports once, so that its children need not.
    preloads: tuple[str, ...]
    # More of them, for a host with no GPU. They query the GPUs at import, and a child that is
    # forked after that cannot use any.
    cpu_preloads: tuple[str, ...]
    # Fills caches in the fork server, after `cpu_preloads`. It takes nothing.
    cpu_warm_up: str


class MetricsLogger(Protocol):
    """Writes values to one dashboard."""

    def log(self, metrics: dict[str, Any], step: int) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class MetricsSetup:
    """Where a job's config wants its metrics."""

    # The folder that has a subfolder for each run.
    folder: Path
    # Whether to write TensorBoard files.
    tensorboard: bool
    # Starts a W&B run with its files in the given folder. It is None if W&B is off.
    open_wandb: Callable[[Path], MetricsLogger] | None


_TITAN_0_2 = EntryPoints(
    check="titan_elastic.adapters.titan_0_2.tasks:check",
    train="titan_elastic.adapters.titan_0_2.tasks:train",
    torchrun="titan_elastic.adapters.titan_0_2.torchrun:run",
    metrics="titan_elastic.adapters.titan_0_2.tasks:metrics_setup",
    preloads=(
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "datasets",
    ),
    cpu_preloads=("titan_elastic.adapters.titan_0_2.tasks", "torchtitan.models.llama3"),
    cpu_warm_up="titan_elastic.adapters.titan_0_2.config:warm_parser",
)


def entry_points() -> EntryPoints:
    """Returns the adapter for this host's TorchTitan. So far only 0.2 has one."""
    return _TITAN_0_2

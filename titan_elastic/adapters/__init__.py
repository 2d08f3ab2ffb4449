"""Connects training frameworks to `replica`. No other package imports torchtitan.

The rest of the code finds an adapter only through `entry_points`. Processes that have no torch
read that table too, so this module must import nothing heavy.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NoReturn, Protocol

from packaging.version import Version

from titan_elastic.config import ConfigError


@dataclass(frozen=True, kw_only=True)
class EntryPoints:
    """The functions of one adapter, each as MODULE:NAME for `pkgutil.resolve_name`."""

    # Runs the check of a job. It takes a `Channel` and a `CheckJob`.
    check: str = "titan_elastic.adapters.titan.tasks:check"
    # Runs a trainer under the controller. It takes a `Channel` and a `PrepareTrainer`.
    train: str = "titan_elastic.adapters.titan.tasks:train"
    # Runs a trainer under torchrun. It takes a `JobSource` and the trainer class.
    torchrun: str = "titan_elastic.adapters.titan.torchrun:run"
    # Tells the metrics writer where to write. It takes a `LaunchSpec`, and returns `MetricsSetup`.
    metrics: str = "titan_elastic.adapters.titan.tasks:metrics_setup"
    # Is `titan-elastic export`. It takes a `LaunchRecord` and the command's arguments.
    export: str = "titan_elastic.adapters.titan.export.main:export"
    # Reads a job for all those. It takes a `JobSource` and the trainer class.
    load: str
    # Is `titan_elastic.fault_tolerant`. It is None if a job is a TOML and not a recipe.
    wrap_recipe: str | None = None
    # The arguments of `titan-elastic run` that name the demo.
    demo: tuple[str, ...]
    # The modules that the fork server imports once, so that its children need not.
    preloads: tuple[str, ...]
    # More of them, for a host with no GPU. They query the GPUs at import, and a child that is
    # forked after that cannot use any.
    cpu_preloads: tuple[str, ...]
    # Fills caches in the fork server, after `cpu_preloads`. It takes nothing.
    cpu_warm_up: str | None = None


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


_PRELOADS = "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "datasets"
_CPU_PRELOADS = "titan_elastic.adapters.titan.tasks", "torchtitan.models.llama3"
# By TorchTitan's version.
_ADAPTERS = {
    "0.2.2": EntryPoints(
        load="titan_elastic.adapters.titan_0_2.job:load",
        demo=(str(Path(__file__).parents[1] / "demo.toml"),),
        preloads=_PRELOADS,
        cpu_preloads=("titan_elastic.adapters.titan_0_2.job", *_CPU_PRELOADS),
        cpu_warm_up="titan_elastic.adapters.titan_0_2.config:warm_parser",
    ),
    "0.4.0": EntryPoints(
        load="titan_elastic.adapters.titan_0_4.job:load",
        wrap_recipe="titan_elastic.adapters.titan_0_4.recipe:fault_tolerant",
        demo=("--module", "titan_elastic.adapters.titan_0_4.demo", "--config", "demo"),
        preloads=(*_PRELOADS, "grain.python"),
        cpu_preloads=("titan_elastic.adapters.titan_0_4.job", *_CPU_PRELOADS),
    ),
}
_INSTALL_0_2 = "pip install torchtitan==0.2.2"
_INSTALL_0_4 = "pip install ./torchtitan-0.4 in a clone of titan-elastic"
_OLDEST_TORCH_FOR_0_4 = 2, 15
_NEEDS_TRITON = (
    "needs triton, and there is none. With a CPU build of torch, pip install triton. "
    "With a GPU build, install the triton that goes with it"
)


def _installed(package: str) -> Version:
    try:
        return Version(version(package))
    except PackageNotFoundError:
        raise ConfigError(f"{package} is not installed: {_INSTALL_0_2}") from None


@cache  # The agent asks for each child that it forks, and a look-up searches all of sys.path.
def entry_points() -> EntryPoints:
    """Returns the adapter for this host's TorchTitan. Raises ConfigError if that has none."""
    found = _installed("torchtitan")
    if not (adapter := _ADAPTERS.get(found.public)):
        raise ConfigError(f"TorchTitan {found} is not supported: {_INSTALL_0_2}, or {_INSTALL_0_4}")
    # TorchTitan does not say which torch it needs, so pip may have paired it with any.
    if adapter.wrap_recipe and (torch := _installed("torch")).release < _OLDEST_TORCH_FOR_0_4:
        raise ConfigError(
            f"TorchTitan {found} does not run on torch {torch}. To keep that torch, "
            f"{_INSTALL_0_2}. Otherwise {_INSTALL_0_4}"
        )
    if adapter.wrap_recipe and not find_spec("triton"):
        raise ConfigError(f"TorchTitan {found} {_NEEDS_TRITON}")
    return adapter


def check_kind_of_job(is_recipe: bool) -> None:
    """Raises ConfigError unless this host's TorchTitan reads that kind of job."""
    reads_recipes = entry_points().wrap_recipe is not None
    if is_recipe and not reads_recipes:
        raise ConfigError(
            "a recipe needs TorchTitan 0.4, and 0.2.2 is installed. Give it a TOML, as in "
            f"`titan-elastic run job.toml`, or {_INSTALL_0_4}"
        )
    if reads_recipes and not is_recipe:
        raise ConfigError(
            "TorchTitan 0.4 is installed, and reads no TOML. Give it a recipe, as in "
            "`titan-elastic run --module M --config F`, or try `titan-elastic demo`. For a TOML, "
            f"{_INSTALL_0_2}"
        )


def _do_without_triton() -> None:
    """Stands in for the one module of TorchTitan 0.2.2 that imports triton, a GPU kernel for MoE.

    A CPU build of torch has no triton, and we cannot require one: PyPI's would overwrite ROCm's.
    """

    def generate_permute_indices(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"this MoE layer {_NEEDS_TRITON}")

    kernels = module_from_spec(ModuleSpec("torchtitan.models.moe.kernels", None))
    vars(kernels).update(generate_permute_indices=generate_permute_indices)
    sys.modules[kernels.__name__] = kernels


# At import, since a launch script imports torchtitan before it calls anything of ours.
if "triton" not in sys.modules and not find_spec("triton"):
    _do_without_triton()

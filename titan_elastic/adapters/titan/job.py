"""A job's config and trainer class, under names that are the same for each TorchTitan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from titan_elastic.adapters import MetricsLogger
from titan_elastic.adapters.titan.export.conversion import Conversion
from titan_elastic.config import ConfigError, FaultTolerance


class TitanJob(ABC):
    """Each version's adapter has a subclass, which sets the attributes in its constructor."""

    # TorchTitan's own config, with our section added. All versions have the sections `training`,
    # `parallelism`, `debug`, `metrics` and `comm`.
    config: Any
    trainer_class: Any
    fault_tolerance: FaultTolerance
    # Whether the user has asked for fault tolerance, and not only left `enable` at its default.
    asks_for_replicas: bool
    title: str
    dump_folder: str
    hf_assets_path: str
    # The checkpoint section. It has the defaults if `has_checkpoints` is false.
    checkpoint: Any
    has_checkpoints: bool
    creates_seed_checkpoint: bool
    # The tokens that a data rank computes before the next unit can begin.
    microbatch_tokens: int
    uses_float8: bool
    # Names the user's methods that may count microbatches or change gradients. It may be empty.
    own_step: str
    # Whether the user's trainer class has any code that runs in or between steps.
    has_own_loop_code: bool
    # Whether the user's trainer class replaces the method that reads from the loader.
    has_own_batch_generator: bool
    # Names what makes FSDP add to one gradient twice in a microbatch. It may be empty.
    adds_twice = ""
    # The text of each setting that decides what is trained, by its name, as the user gave it. The
    # number of steps is not among them, nor is what changes only speed, memory or rounding.
    trained_settings: dict[str, str]
    # The launch script's path, or its module's name after `python -m`. It may be empty.
    script = ""
    # How to get more work units from the same global batch.
    smaller_units_advice: str

    @property
    def writes_checkpoints(self) -> bool:
        """Whether TorchTitan's config asks for checkpoints to be written."""
        return self.has_checkpoints and not self.checkpoint.load_only

    @property
    @abstractmethod
    def model_name(self) -> str: ...

    @abstractmethod
    def check(self) -> list[str]:
        """Raises ConfigError for what no layout can train. Returns warnings. It may edit names."""

    @abstractmethod
    def fit_to_replicas(self) -> list[str]:
        """Turns off or refuses what replicas cannot do. Returns warnings, or raises ConfigError."""

    @abstractmethod
    def accumulation(self, data_ranks: int) -> int:
        """Returns the microbatches that fill the global batch. `data_ranks` counts all slots'."""

    @abstractmethod
    def microbatches_in(self, size: int, data_ranks: int, name: str) -> int:
        """The same for a global batch of that size, which an error calls `name`."""

    @abstractmethod
    def uses_fsdp(self, data_ranks: int) -> bool:
        """Returns whether a replica with that many data ranks reduces its gradients with FSDP."""

    @abstractmethod
    def describe_microbatches(self, count: int) -> str:
        """Returns the size of one microbatch, and after an equals sign that of `count`."""

    @abstractmethod
    def build_model(self) -> torch.nn.Module:
        """Builds the whole model, on the default device."""

    @abstractmethod
    def needs_tokenizer_files(self) -> bool: ...

    @abstractmethod
    def has_state_dict_adapter(self) -> bool:
        """Returns whether the model's weights can be converted to and from Hugging Face's."""

    @abstractmethod
    def conversion(self) -> Conversion:
        """Describes a model that has such an adapter, for an export."""

    @abstractmethod
    def compared_settings(self, has_same_paths: bool) -> Iterator[tuple[str, str]]:
        """Yields the name and the text of each of TorchTitan's keys that replicas must share."""

    @abstractmethod
    def all_settings(self) -> Iterator[tuple[str, str]]:
        """Yields the name and the text of each key, ours too."""

    @abstractmethod
    def what_is_trained(self) -> str:
        """Returns the trained settings as older checkpoints' manifests have hashed them."""

    @abstractmethod
    def start_logging(self) -> None: ...

    @abstractmethod
    def open_wandb(self, folder: Path) -> MetricsLogger: ...

    @abstractmethod
    def trainer_bases(self) -> tuple[type, ...]:
        """Returns the parents of a replica's trainer class, which takes the job and a `Rank`."""

    @abstractmethod
    def train_plainly(self) -> None:
        """Runs one rank without fault tolerance, as TorchTitan's own `main` would."""

    def gpu_only_settings(self) -> list[str]:
        """Returns the settings of this version that cannot run on a CPU."""
        return []

    def ema_copies(self) -> int:
        """Returns how many moving averages of the weights the job keeps."""
        return 0

    def retention_exemption(self) -> Callable[[int], bool] | None:
        """Returns a function that tells by its step whether a checkpoint must be kept, if any."""
        return None

    def with_own_key_names(self, message: str) -> str:
        """Returns a message, which names keys as 0.2.2 does, with this version's names."""
        return message


def check_is_trainer(users_class: Any, titans_class: type) -> None:
    """Raises ConfigError unless `users_class` is TorchTitan's trainer class or a subclass."""
    if not (isinstance(users_class, type) and issubclass(users_class, titans_class)):
        name = getattr(users_class, "__qualname__", repr(users_class))
        raise ConfigError(
            f"{name} is no TorchTitan trainer. Give titan_elastic.launch the class "
            f"{titans_class.__module__}.{titans_class.__name__}, or a subclass of it"
        )


def replaced_methods(users_class: Any, titans_class: Any, *methods: str) -> list[str]:
    """Returns those of the methods that `users_class` does not take from TorchTitan's class."""
    return [m for m in methods if getattr(users_class, m).__module__ != titans_class.__module__]


def own_step_methods(section: FaultTolerance, steps: list[str], inner: list[str]) -> str:
    """Returns a job's `own_step`, given the replaced methods of the step and those that it calls.

    The second kind may count microbatches too, but must not keep a job from splitting its slots if
    it has more replicas than those.
    """
    must_split = section.replicas > section.group_size > 0
    names = steps + ([] if must_split else inner)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


@contextmanager
def own_key_names(job: TitanJob) -> Iterator[None]:
    """Gives a ConfigError that is raised meanwhile the key names of the job's TorchTitan."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(job.with_own_key_names(str(error))) from error.__cause__

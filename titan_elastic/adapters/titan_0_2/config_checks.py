"""Refuses a config with a number out of range or an unknown name, or another TorchTitan."""

from importlib.metadata import version
from typing import Any

from torchtitan.experiments import _supported_experiments
from torchtitan.models import _supported_models
from torchtitan.protocols import train_spec

from titan_elastic.adapters.titan_0_2.spelling import known_spelling, suggestion
from titan_elastic.config import ConfigError

_SUPPORTED_VERSION = "0.2.2"
_MINIMUMS = {
    "fault_tolerance.group_size": 0,
    "fault_tolerance.ranks_per_replica": 0,
    "fault_tolerance.min_replica_size": 1,
    "fault_tolerance.process_group_timeout_ms": 1,
    "fault_tolerance.replica_id": 0,
    "fault_tolerance.hang_timeout_seconds": 0,
    "fault_tolerance.checksum_interval": 0,
    "fault_tolerance.final_save_timeout_seconds": 0,
    "fault_tolerance.sync_steps": 1,
    "fault_tolerance.num_fragments": 1,
    "fault_tolerance.fragment_sync_delay": 0,
    "fault_tolerance.hosts_per_replica": 1,
    "fault_tolerance.spare_hosts": 0,
    "fault_tolerance.host_timeout_seconds": 1,
    "fault_tolerance.controller_timeout_seconds": 1,
    "fault_tolerance.prometheus_port": 0,
    "fault_tolerance.replicas": 0,
    "fault_tolerance.read_ahead_steps": 0,
    "fault_tolerance.audit_interval": 0,
    "fault_tolerance.max_skipped_batches": 0,
    "training.steps": 1,
    "training.local_batch_size": 1,
    "training.seq_len": 1,
    "checkpoint.interval": 1,
    "metrics.log_freq": 1,
    "parallelism.data_parallel_replicate_degree": 1,
    "parallelism.context_parallel_degree": 1,
    "parallelism.tensor_parallel_degree": 1,
    "parallelism.pipeline_parallel_degree": 1,
    "parallelism.expert_parallel_degree": 1,
}
# With fewer, there would be no time to hand a data stream from one replica to another.
_FEWEST_STEPS_AHEAD = 8


def check_config(config: Any) -> None:
    """Raises ConfigError for a value that is wrong whatever the other values are.

    It also corrects the letter case of the model's and the optimizer's names in `config`.
    """
    _check_torchtitan_version()
    _check_minimums(config)
    _check_names(config)
    if config.fault_tolerance.prometheus_port > 65535:
        raise ConfigError("fault_tolerance.prometheus_port must be at most 65535")
    if 0 < config.fault_tolerance.read_ahead_steps < _FEWEST_STEPS_AHEAD:
        raise ConfigError(
            f"fault_tolerance.read_ahead_steps must be 0, or at least {_FEWEST_STEPS_AHEAD}"
        )


def _check_torchtitan_version() -> None:
    found = version("torchtitan")
    if found.partition("+")[0] != _SUPPORTED_VERSION:
        raise ConfigError(
            f"TorchTitan {found} is not supported: pip install torchtitan=={_SUPPORTED_VERSION}"
        )


def _check_minimums(config: Any) -> None:
    for key, minimum in _MINIMUMS.items():
        section, name = key.split(".")
        if section == "checkpoint" and not config.checkpoint.enable:
            continue
        value = getattr(getattr(config, section), name)
        if not value >= minimum:  # Unlike `<`, this refuses NaN.
            raise ConfigError(f"{key} is {value}, but must be at least {minimum}")


def _check_names(config: Any) -> None:
    model = config.model
    names = {*train_spec._extra_train_specs, *_supported_models, *_supported_experiments}
    model.name = _require_known("model.name", model.name, names)
    flavors = train_spec.get_train_spec(model.name).model_args
    model.flavor = _require_known("model.flavor", model.flavor, flavors)
    config.optimizer.name = known_spelling(config.optimizer.name, ["Adam", "AdamW"])


def _require_known(key: str, value: str, known: Any) -> str:
    """Returns the known spelling of the value of `key`, or raises ConfigError."""
    value = known_spelling(value, known)
    if value not in known:
        raise ConfigError(f"{key} {value!r} is not known. {suggestion(value, known)}")
    return value

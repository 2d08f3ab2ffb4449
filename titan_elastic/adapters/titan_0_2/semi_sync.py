"""Translates TorchTitan's config into the options of DiLoCo and LocalSGD."""

from typing import Any

from torchtitan.components.ft.diloco import fragment_llm

from titan_elastic.adapters.titan.shared_settings import fragment_count
from titan_elastic.config import ConfigError
from titan_elastic.replica.engine import LocalStepEngine
from titan_elastic.replica.options import SemiSyncOptions


def semi_sync_options(trainer: Any, engine: LocalStepEngine) -> SemiSyncOptions:
    section = trainer.job_config.fault_tolerance
    if section.semi_sync_method != "diloco":
        return SemiSyncOptions(is_diloco=False, fragments=[range(len(engine.parameters))])
    return SemiSyncOptions(
        is_diloco=True,
        fragments=_fragments(trainer, engine),
        sync_delay=section.fragment_sync_delay,
        update_alpha=section.fragment_update_alpha,
        quantize=section.should_quantize,
    )


def _fragments(trainer: Any, engine: LocalStepEngine) -> list[list[int]]:
    """Splits the model as TorchTitan would, and returns each part as indices of parameters."""
    section = trainer.job_config.fault_tolerance
    fragments: list[list[int]] = [[] for _ in range(fragment_count(section))]
    if len(fragments) == 1 and not section.module_fqns_per_model_fragment:
        return [list(range(len(engine.parameters)))]
    split = getattr(trainer.train_spec, "fragment_fn", None) or fragment_llm
    left = {id(parameter): index for index, parameter in enumerate(engine.parameters)}
    for part in trainer.model_parts:
        modules = split(part, section, getattr(trainer.model_args, "n_layers", 0))
        for fragment, module in zip(fragments, modules, strict=True):
            fragment += [left.pop(id(each)) for each in module.parameters() if id(each) in left]
    if left:
        raise ConfigError(
            f"fault_tolerance.module_fqns_per_model_fragment leaves out "
            f"{engine.parameter_names[min(left.values())]}, which would never be synced"
        )
    return fragments

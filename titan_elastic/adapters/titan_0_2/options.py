"""Translates TorchTitan's config into the options of a replica."""

from pathlib import Path
from typing import Any, Literal

from torchtitan.components.ft.diloco import fragment_llm

from titan_elastic.adapters.titan_0_2.config_summary import summarize_config
from titan_elastic.adapters.titan_0_2.data import SlotLoaders
from titan_elastic.adapters.titan_0_2.engine import TitanEngine
from titan_elastic.adapters.titan_0_2.layout import Layout
from titan_elastic.adapters.titan_0_2.overrides import has_own_batch_generator
from titan_elastic.adapters.titan_0_2.shared_settings import fragment_count
from titan_elastic.config import ConfigError
from titan_elastic.job.run_folder import SKIPPED_FOLDER
from titan_elastic.replica.options import ReplicaOptions, SemiSyncOptions
from titan_elastic.replica.seeds import temporary_seed


def replica_options(
    trainer: Any,
    users_class: Any,
    layout: Layout,
    engine: TitanEngine,
    loaders: SlotLoaders,
    has_controller: bool,
) -> ReplicaOptions:
    """Returns the options for a trainer that has been built.

    `users_class` gives the methods that the trainer would have without titan-elastic.
    """
    config = trainer.job_config
    section, training = config.fault_tolerance, config.training
    first_batch = None
    if not has_controller:  # A controller gives all replicas the same paths. torchrun may not.
        with temporary_seed(0, trainer.device):
            first_batch = next(loaders.iterate(loaders.build(0)), None)
    rows = loaders.dp_world_size * layout.accumulation * training.local_batch_size
    return ReplicaOptions(
        settings=layout.settings,
        config_summary=summarize_config(config, layout, engine.all_parameters, first_batch),
        microbatches=layout.accumulation,
        global_batch_tokens=rows * training.seq_len,
        backend=layout.backend,
        transfer_timeout=section.process_group_timeout_ms / 1000,
        checksum_interval=layout.checksum_interval,
        final_save_timeout=section.final_save_timeout_seconds,
        seed=config.debug.seed,
        # TorchTitan's pipeline divides its loss by the token count, but not its gradient.
        normalises_gradients=not trainer.parallel_dims.pp_enabled,
        semi_sync=_semi_sync_options(trainer, engine) if section.semi_sync_method else None,
        # A generator of the user's may look at the trainer, whose copy in a reader stands still.
        read_ahead_steps=0 if has_own_batch_generator(users_class) else section.read_ahead_steps,
        overlap=_overlap(trainer, layout),
        skipped_folder=Path(config.job.dump_folder, SKIPPED_FOLDER),
        has_only_data_ranks=layout.ranks == layout.data_ranks
        and not trainer.parallel_dims.ep_enabled,
    )


def _overlap(trainer: Any, layout: Layout) -> Literal["auto", "on", "off"]:
    mode = trainer.job_config.fault_tolerance.overlap_exchange if layout.can_overlap else "off"
    if mode == "auto":  # The overlap has yet to be tried on GPUs.
        return "auto" if trainer.device.type == "cpu" else "off"
    return "on" if mode == "on" else "off"


def _semi_sync_options(trainer: Any, engine: TitanEngine) -> SemiSyncOptions:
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


def _fragments(trainer: Any, engine: TitanEngine) -> list[list[int]]:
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

"""The settings of a replica. An adapter fills them in from its framework's config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from titan_elastic.protocol.messages import SharedSettings


@dataclass(frozen=True)
class SemiSyncOptions:
    """How replicas that train apart are brought together again."""

    # DiLoCo gives the mean change of the weights to an outer optimizer. LocalSGD applies it as is.
    is_diloco: bool
    # The parts of the model, as indices into `Engine.parameters`. Each sync takes the next in turn.
    fragments: Sequence[Sequence[int]]
    # The change of the weights is taken this many local steps before the sync.
    sync_delay: int = 0
    # The part of its own weights that a replica keeps at a sync, from 0 to 1.
    update_alpha: float = 0.0
    # Whether the changes travel as FP8.
    quantize: bool = False


@dataclass(frozen=True)
class ReplicaOptions:
    """All that `open_session` needs besides the engine and the storage."""

    settings: SharedSettings
    # All that replicas must have in common, as text, by the name that an error should give it.
    config_summary: Mapping[str, str]
    # The tokens in one microbatch of every slot.
    microbatch_tokens: int
    # The backend between replicas: "gloo", or "nccl" for both NCCL and RCCL.
    backend: str
    # The seconds that one call between replicas may take.
    transfer_timeout: float
    # The steps between two comparisons of the replicas' checksums.
    checksum_interval: int
    # The seconds for which a state is held at an ending if it cannot be saved.
    final_save_timeout: float
    # The user's random seed, if there is one.
    seed: int | None = None
    # False if the engine ignores `normaliser`, and gives the gradient of the summed loss.
    normalises_gradients: bool = True
    # Set for DiLoCo and LocalSGD. The engine must then be a `LocalStepEngine`.
    semi_sync: SemiSyncOptions | None = None
    # How many steps of a stream are read ahead in a process of its own. With zero, none is used.
    read_ahead_steps: int = 0
    # When the exchange begins during the backward pass. Unless it is "off", a parameter's gradient
    # must be final when its post-accumulate hook runs.
    overlap: Literal["auto", "on", "off"] = "off"
    # The run folder, in which the rows of bad batches and of spikes are kept.
    run_dir: Path | None = None
    # Whether a step with a spike leaves its update out.
    skips_spikes: bool = False
    # Whether each rank computes its own rows from start to end, so that a wrong loss points at it.
    has_only_data_ranks: bool = False
    # Whether each pass has a `Note`, which every replica gets for the commit.
    has_notes: bool = False
    # The part of a lone replica's time that snapshots may cost.
    snapshot_budget: float = 0.0
    # How many copies of a rank's shard they keep on one host, counting those of all ranks.
    shards_on_a_host: int = 2

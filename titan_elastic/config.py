"""The `[fault_tolerance]` section of a TorchTitan TOML, and the same keys of a recipe.

Users read the fields' docstrings in `run --help` and in docs/configuration.md, whose table
`scripts/update_docs.py` writes. The adapters refuse bad values.
"""

from dataclasses import dataclass, field
from typing import Literal

__all__ = ["FaultTolerance"]


class ConfigError(Exception):
    """Something that the user must fix. It is shown without a traceback."""


@dataclass
class FaultTolerance:
    """Trains in replica groups that survive each other's failures."""

    enable: bool = True
    """With false, the command runs plain TorchTitan on ranks_per_replica ranks."""

    group_size: int = 0
    """The number of slots in the global batch, at most 4096, and by default of replicas. 0 means 2
    on one machine, and otherwise as many as the hosts have room for."""

    ranks_per_replica: int = 0
    """The number of processes in a replica. 0 divides the GPUs evenly, and on a CPU takes the
    fewest that the [parallelism] degrees need."""

    min_replica_size: int = 1
    """With fewer replicas than this, training waits and says so. It does not count ranks."""

    batch_policy: Literal["constant", "shrink"] = "constant"
    """While a replica is out, "constant" has the others compute its slot, so the result does not
    change. "shrink" trains on a smaller batch, so steps take no longer."""

    process_group: Literal["auto", "nccl", "rccl", "gloo"] = "auto"
    """The backend between replicas: "nccl", "rccl" or "gloo". "auto" is NCCL or RCCL on GPUs,
    and gloo on a CPU."""

    process_group_timeout_ms: int = 10000
    """How long a transfer between replicas may take: at most 64 MB over gloo, and 256 MB over NCCL.
    If it runs out although no replica was lost, it doubles, up to 10 minutes. NCCL's initialisation
    gets six times as long."""

    replica_id: int = 0
    """Which replica this is. It is needed only under plain torchrun."""

    hang_timeout_seconds: float = 0.0
    """How long a replica may stand still before it is replaced. 0 adapts to the job: five times
    the longest recent phase of a step, and at least 10 s."""

    checksum_interval: int = 0
    """Replicas compare their optimizer's state every this many steps, and their weights in every
    step. 0 means 20."""

    final_save_timeout_seconds: float = 600.0
    """How long a job that is ending keeps its state in memory and tries again, if the last
    checkpoint cannot be written."""

    inject: list[str] = field(default_factory=list)
    """Faults to inject for a drill, such as "kill:step=20:replica=1" or
    "random:count=10:seed=1"."""

    launcher: Literal["local", "hosts", "slurm", "kubernetes"] = "local"
    """Where the hosts come from: "local", "hosts", "slurm" or "kubernetes"."""

    hosts: list[str] = field(default_factory=list)
    """The workers for the launcher "hosts", each as HOST or HOST:PORT."""

    hosts_per_replica: int = 1
    """How many hosts a replica's ranks are spread over."""

    spare_hosts: int = 0
    """How many extra hosts are ready to take the place of a lost one."""

    interface: str = ""
    """The network to train over: a name such as "ib0", a subnet such as "10.1.0.0/16", or several
    with commas, of which each host takes the first that it has. By default it is the one on which
    the host's worker listens."""

    host_timeout_seconds: float = 4.0
    """A host that is silent for this long counts as lost. So does the controller."""

    slurm_options: list[str] = field(default_factory=list)
    """Arguments for sbatch, which is called once for each host."""

    kubernetes_selector: str = "app=titan-elastic-worker"
    """The label selector that finds the worker pods."""

    semi_sync_method: Literal["diloco", "local_sgd"] | None = None
    """With "diloco" or "local_sgd", replicas train apart and sync only every few steps."""

    sync_steps: int = 5
    """Semi-synchronous training: the steps between two syncs of a fragment."""

    num_fragments: int = 1
    """DiLoCo: how many fragments of the model take turns to sync."""

    module_fqns_per_model_fragment: list[list[str]] = field(default_factory=list)
    """DiLoCo: the modules of each fragment, in place of num_fragments."""

    fragment_sync_delay: int = 0
    """DiLoCo: the steps between taking a fragment's change and applying the average."""

    fragment_update_alpha: float = 0.0
    """DiLoCo: the share of a replica's own weights that it keeps at a sync."""

    should_quantize: bool = False
    """DiLoCo: whether a fragment's change is sent as FP8."""

    prometheus_port: int = 0
    """The port on which the controller serves Prometheus metrics. 0 turns that off."""

    replicas: int = 0
    """How many replicas run, from 1 to the work units in a step, and at most 1024. It does not
    change the result. 0 means group_size."""

    read_ahead_steps: int = 256
    """How many steps of each data stream are read ahead, so that training goes on while a lost
    replica's stream is reopened. It must be at least 8, or 0 to read each batch in the trainer's
    own process when it is needed."""

    overlap_exchange: Literal["auto", "on", "off"] = "auto"
    """Whether gradients are exchanged during the backward pass. "auto" does so over NCCL and RCCL,
    and over gloo if the exchange is slow. "on" always does, and "off" never."""

    controller_timeout_seconds: float = 600.0
    """A job on a cluster that has lost its controller saves and exits once it has been unable to
    train for this long."""

    audit_interval: int = 200
    """Every this many steps, all replicas compute the same work unit and compare it, to find a
    device that computes wrong results. With 0, only spikes are audited."""

    max_skipped_batches: int = 0
    """How many work units the job may leave out because they are not finite on two replicas."""

    on_event: str = ""
    """A shell command that gets each notable event, such as a fault or a checkpoint, as JSON on its
    standard input."""

    max_unsaved_minutes: float = 30.0
    """The most training that is ever held in memory alone, whatever checkpoint.enable says. 0 turns
    these safety checkpoints off."""

    worker_command: list[str] = field(default_factory=list)
    """What SLURM runs on a node in place of titan-elastic, such as ["apptainer", "exec", "--rocm",
    "image.sif", "titan-elastic"]. Options at its start go to srun, as for Pyxis."""

    snapshot_budget_percent: float = 1.0
    """While only one replica holds the state, it keeps snapshots in host memory, as often as this
    share of its time allows. 0 turns them off."""

    skip_spikes: bool = False
    """Whether to leave out the update of a step whose spike comes from the data."""

    skip_batches: list[str] = field(default_factory=list)
    """Ranges of steps, such as "120-140", whose batches are passed over. The steps go on without a
    gap. Add each range at the end, with the steps as the last run has shown them."""

    batch_ramp: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of a first step and a global batch size, such as [[1000, 256], [5000, 512]]. The size
    is in rows, and on TorchTitan 0.4 in tokens."""

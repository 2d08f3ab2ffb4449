"""What the user asked to launch, and what the job turns out to be once its config is parsed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec import Struct

from titan_elastic.config import ConfigError
from titan_elastic.job.faults import ScheduledFault

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class JobSource:
    """An unparsed job config. It travels as text, so other hosts do not need the file."""

    path: str
    """The TOML's path, as the user gave it. It is empty for a recipe, which the flags name."""
    text: str
    """The TOML's content."""
    flags: list[str]
    """The command-line arguments that override it, such as `--training.steps 100`."""

    @property
    def is_recipe(self) -> bool:
        return not self.path

    @classmethod
    def read(cls, path: str, flags: list[str]) -> Self:
        """Reads the TOML at `path`. Raises `ConfigError` if it cannot be read as text."""
        try:
            if Path(path).stat().st_size > _MAX_BYTES:
                raise ConfigError("this is over 1 MiB, too large for a job's TOML")
            return cls(path, Path(path).read_text(encoding="utf-8-sig"), flags)
        except OSError as error:
            raise ConfigError(f"cannot read it: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ConfigError("this is not UTF-8 text. Save it as UTF-8") from None


class LaunchSpec(Struct, frozen=True, kw_only=True):
    """All that a process needs to parse the job's config, and to find the rest of the launch.

    The controller starts with the first four fields, and fills in the others after the check.
    """

    # The TOML and the flags that override it.
    source: JobSource
    # The trainer class, as MODULE:NAME.
    trainer: str
    # The path or module of the user's launch script, which is imported first. It may be empty.
    script: str
    # The ranks of one replica: at first NGPU or zero, and later what the check found.
    ranks: int
    # The number of slots, or zero while the config has yet to decide it.
    group_size: int = 0
    # Names this launch.
    launch_id: str = ""
    # The key with which the replicas sign what they send each other.
    secret: str = ""
    # The lighthouse's address, as HOST:PORT.
    lighthouse: str = ""
    # On a cluster, the folder of the epochs and the journal.
    journal_dir: str = ""


class ClusterSpec(Struct, frozen=True, kw_only=True):
    """Where a job runs. Most fields are the `[fault_tolerance]` keys of the same name."""

    # One of "local", "hosts", "slurm" and "kubernetes".
    launcher: str
    # The workers' addresses, for the launcher "hosts".
    hosts: list[str]
    # How many hosts a replica's ranks are spread over.
    hosts_per_replica: int
    # The hosts for the replicas that the launch begins with, and the spare hosts.
    wanted_hosts: int
    # The hosts for `min_replica_size` replicas, below which training cannot go on.
    min_hosts: int
    # The seconds of silence after which a host is lost.
    host_timeout: float
    # The seconds for which a job that has no controller and cannot train is kept.
    controller_timeout: float = 600.0
    # The network to train over, or empty for the one on which each worker listens.
    interface: str
    # Arguments for sbatch.
    slurm_options: list[str]
    # The label selector that finds the worker pods.
    kubernetes_selector: str
    # What SLURM runs on a node in place of titan-elastic.
    worker_command: list[str] = []


class JobSpec(Struct, frozen=True, kw_only=True):
    """What the controller must know of a job, as the check found it on one host.

    The controller cannot parse the config itself, because that imports torch.
    """

    # The job's name, `job.description`.
    title: str
    # Whether `fault_tolerance.enable` is set. If not, the ranks are started once and not watched.
    is_fault_tolerant: bool
    # The absolute path of `job.dump_folder`.
    run_dir: str
    # The absolute path or the URL of the checkpoint folder.
    checkpoint_dir: str
    # Whether the job writes checkpoints.
    saves_checkpoints: bool
    # The number of slots in the global batch.
    group_size: int
    # The number of replicas that the launch begins with.
    replicas: int
    # The number of work units in a step, which is the most replicas that can have work.
    units: int
    # Whether `replicas` may differ from `group_size`. With DiLoCo or LocalSGD it may not.
    is_resizable: bool
    # The ranks of one replica.
    ranks: int
    # The step at which the job ends.
    steps: int
    # Whether `batch_policy` is "shrink".
    shrink: bool
    # The hang timeout in seconds, or zero if it adapts.
    hang_timeout: float
    # The steps between two lines on the console.
    log_interval: int
    # The port that Prometheus scrapes, or zero for none.
    prometheus_port: int
    # Whether TensorBoard or W&B is enabled, so that the job needs a metrics writer.
    writes_metrics: bool
    # The faults of a drill, from `fault_tolerance.inject`.
    faults: list[ScheduledFault]
    # Where the job runs.
    cluster: ClusterSpec
    # Lines of text on how the job is laid out, for the console.
    description: list[str]
    # What the user should know before training starts.
    warnings: list[str]
    # Why this host cannot train the job. It is empty if it can.
    problems: list[str]
    # This host's ranks, backend and versions, as text. Hosts that differ cannot train together.
    host_traits: str
    # This host's GPUs if each rank needs one to itself, or zero if ranks share one or use the CPU.
    gpus: int = 0
    # Those of the keys `audit_interval` and `max_skipped_batches` that the job sets.
    checks: tuple[str, ...] = ()
    # The shell command that gets the notable events, or empty for none.
    on_event: str = ""
    # Whether a replica that trains alone takes snapshots.
    takes_snapshots: bool = False
    # These two are the fields of `events.JobStarted`.
    batch_ramp: list[tuple[int, int]] = []
    settings: dict[str, str] = {}

    @property
    def spare_hosts(self) -> int:
        """The value of `fault_tolerance.spare_hosts`."""
        return self.cluster.wanted_hosts - self.replicas * self.cluster.hosts_per_replica

"""The settings for a job's checkpoints. An adapter fills them in from its framework's config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from titan_elastic.job.places import Place
from titan_elastic.protocol.batches import BatchSchedule, Pairs

# The parts of a checkpoint besides the weights. Each key in the checkpoint begins with the name of
# its part, and a user leaves a part out of the first load by that name.
DATALOADER = "dataloader"
LR_SCHEDULER = "lr_scheduler"
OPTIMIZER = "optimizer"
TRAIN_STATE = "train_state"  # It holds the step count.


@dataclass(frozen=True)
class CheckpointOptions:
    """Where a job's checkpoints are, which of them to keep, and where training begins."""

    # The folder that holds the checkpoints.
    path: Place
    # The folder that has the holds on checkpoints.
    run_dir: Path
    # The job's last step.
    steps: int
    # The number of data streams: the slots times the data ranks of a replica.
    streams: int
    # Whether the job uses checkpoints at all.
    enabled: bool = True
    # Whether it only reads the folder, and never writes or renames anything there.
    load_only: bool = False
    # Whether the folder has safety checkpoints alone. Only the newest is then kept, and only the
    # same command resumes from it.
    is_safety_only: bool = False
    # Another folder, from which the job resumes as long as its own has no checkpoint.
    fallback: "CheckpointOptions | None" = None
    # The steps between two checkpoints that the config asks for, or zero if it asks for none.
    interval: int = 0
    # Whether it asks for one of step 1 too.
    saves_first_step: bool = False
    # How many of those to keep. Zero keeps all.
    keep_latest: int = 0
    # Tells by its step whether a checkpoint is kept beyond that number.
    is_exempt: Callable[[int], bool] | None = None
    # Whether the checkpoint that finishes the job is an export, with only the weights.
    ends_with_export: bool = False
    # Whether a full checkpoint is written before that export, which may lack what was trained.
    backs_up_export: bool = False
    # Whether the controller runs a command on each checkpoint, and so will hold it.
    has_hook: bool = False
    # Names this launch of the job. It is None under torchrun, and empty before the launch.
    launch_id: str | None = None
    # A digest of each setting that decides what the job trains, by its name.
    command: Mapping[str, str] = field(default_factory=dict)
    # A digest of each of the user's modules. A resume says which have changed.
    code: Mapping[str, str] = field(default_factory=dict)
    # These two are no part of `command`, since they may be changed for the steps to come.
    batches: BatchSchedule = field(default_factory=BatchSchedule)
    # The ramp as the user gave it, which does not depend on the size of a microbatch.
    batch_ramp: Pairs = ()

    # The checkpoint whose weights a job starts from if its own folder has none.
    initial_path: Place | None = None
    # Whether to load only the weights from `initial_path`.
    initial_weights_only: bool = True

    # The next two are the first-load options. They begin a new history from a checkpoint, and
    # have no more effect once that history has a checkpoint of its own.
    # The step to resume from, or None for the newest.
    load_step: int | None = None
    # The parts not to load, such as `OPTIMIZER`.
    excluded: tuple[str, ...] = ()
    # A digest of those two, or None if neither is set. Manifests record it, so that a later launch
    # of the same command recognises the history that it began.
    request: str | None = None
    # What the manifests of formats 1 and 2 record in its place, which covers the command too.
    older_request: str | None = None

"""Chooses the checkpoint that a job resumes from. Nothing here changes the folder.

The choice is the checkpoint with the highest step, among those that were written to their end and
have not been set aside. At the same step, a published one wins over a fenced one. For example, a
job of 200 steps finds these:

    step-100
    step-120
    fenced-120-a1    loses to step-120
    fenced-130-b2    is chosen
    step-140         has only weights, so training cannot resume from it
    damaged-150      was set aside

If fenced-130-b2 then fails its verification, it is set aside, and the next choice is step-120.

With `load_step = 100` the choice is step-100, and the four in use after it are to be set aside. The
job then saves step-110, whose manifest shows that this command wrote it. From then on `load_step`
is ignored, so that a job which loses all replicas resumes from step-110.

A folder of safety checkpoints has another rule, since several jobs may have used it. The job goes
on from the furthest history that the same command wrote and did not finish. Every other history is
set aside as previous-N, with its older checkpoints inside that folder.
"""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import dataclass, replace

from titan_elastic.config import ConfigError
from titan_elastic.job import checkpoint_index as index
from titan_elastic.job.checkpoint_index import CheckpointManifest, Damaged, Entry
from titan_elastic.job.places import Place
from titan_elastic.protocol.batches import Pairs
from titan_elastic.replica.checkpoints.integrity import saved_keys
from titan_elastic.replica.checkpoints.options import (
    DATALOADER,
    LR_SCHEDULER,
    OPTIMIZER,
    TRAIN_STATE,
    CheckpointOptions,
)

# Begins each key of one data rank's cursor, in TorchTitan's form or in ours.
_CURSOR_KEY = re.compile(rf"{DATALOADER}\.(?:dp_rank|cursor)_([0-9]+)")
_ALL_BUT_WEIGHTS = {DATALOADER, LR_SCHEDULER, OPTIMIZER, TRAIN_STATE}


@dataclass(frozen=True)
class Choice:
    """The checkpoint that a job resumes from, and how."""

    entry: Entry
    # Its manifest, which is inferred if it has none.
    manifest: CheckpointManifest
    # The parts not to load from it.
    excluded: tuple[str, ...]
    # Whether it has already finished the job, so that nothing is left to train or to save.
    finishes_job: bool
    # The checkpoints to set aside once it is loaded, from old to new. They are of another history.
    left_behind: list[Entry]

    @property
    def step(self) -> int:
        """Returns the step that the job is at after the load."""
        return 0 if TRAIN_STATE in self.excluded else self.entry.step


@dataclass(frozen=True)
class Turnover:
    """What must be renamed in a folder of safety checkpoints, so that one history is in use."""

    # The options of that folder.
    options: CheckpointOptions
    # The newest checkpoint of the history to go on from. It may be a previous-N.
    resumed: Entry | None
    # The other histories that are in use, each from old to new.
    others: list[list[Entry]]

    @property
    def returning(self) -> Entry | None:
        """Returns the previous-N to put back in use."""
        return self.resumed if self.resumed and self.resumed.kind == index.PREVIOUS else None


def choose(options: CheckpointOptions, known_damaged: Set[Place] = frozenset()) -> Choice | None:
    """Returns the checkpoint to resume from, or None if the job has not saved yet.

    Those in `known_damaged` are skipped. Raises `ConfigError` if the folder has checkpoints but
    none can be used, because starting over would silently drop the job's progress.
    """
    choice = _choose_without_fallback(options, known_damaged)
    if choice or not options.fallback:
        return choice
    return choose(options.fallback, known_damaged)


def due_turnover(options: CheckpointOptions, known_damaged: Set[Place]) -> Turnover | None:
    """Returns the next turnover that must come before training. Raises as `choose` does."""
    turnover = _turnover(options, known_damaged)
    if turnover.others or turnover.returning:
        return turnover
    if options.fallback and not _choose_without_fallback(options, known_damaged):
        return due_turnover(options.fallback, known_damaged)
    return None


def in_use_in(options: CheckpointOptions, known_damaged: Set[Place]) -> list[Entry]:
    """Returns the checkpoints that this job may load, from old to new. Raises OSError."""
    listed = index.entries(options.path) if options.enabled else []
    in_use = [each for each in listed if each.is_in_use() and each.path not in known_damaged]
    return [each for each in in_use if not is_foreign(each, options)]


def is_foreign(entry: Entry, options: CheckpointOptions) -> bool:
    """Returns whether it is another command's, in a folder where that is never resumed."""
    return options.is_safety_only and bool(_other_command(entry, options))


def resumable_previous(options: CheckpointOptions, known_damaged: Set[Place]) -> list[Entry]:
    """Returns the previous-N that this job could go on from. Raises OSError."""
    return [
        each
        for each in index.entries(options.path)
        if each.kind == index.PREVIOUS and each.path not in known_damaged
        if readable_manifest(each) and not why_another_job(each, options)
    ]


def why_another_job(entry: Entry, options: CheckpointOptions) -> str:
    """Returns why this launch must not go on from a safety checkpoint, or nothing."""
    manifest = readable_manifest(entry)
    if manifest is None or _is_from_this_launch(manifest, options):  # A load finds any damage.
        return ""
    if manifest.finished_steps is not None:
        return "has finished"
    return _how_it_differs(entry, manifest, options)


def _other_command(entry: Entry, options: CheckpointOptions) -> frozenset[tuple[str, str]]:
    """Returns the command that wrote a checkpoint, or nothing if it may be this one."""
    manifest = readable_manifest(entry)
    if manifest and changed_settings(manifest, options):
        return frozenset(manifest.command.items())
    return frozenset()


def _turnover(options: CheckpointOptions, known_damaged: Set[Place]) -> Turnover:
    if not (options.enabled and _has_safety_rule(options, known_damaged)):
        return Turnover(options, None, [])
    histories = defaultdict(list)
    for entry in index.entries(options.path):
        if entry.step and entry.is_in_use() and entry.path not in known_damaged:
            histories[_other_command(entry, options)].append(entry)
    own = [each[-1] for each in histories.values() if not why_another_job(each[-1], options)]
    resumed = max(
        own + resumable_previous(options, known_damaged),
        key=lambda entry: (_is_from_this_launch(manifest_or_guess(entry), options), entry.step),
        default=None,
    )
    return Turnover(options, resumed, [each for each in histories.values() if each[-1] != resumed])


def _has_safety_rule(options: CheckpointOptions, known_damaged: Set[Place]) -> bool:
    """TorchTitan's folder has that rule too, for as long as nobody has asked for what is in it."""
    if options.is_safety_only:
        return True
    if options.load_only or options.load_step is not None:
        return False
    causes = set()
    for entry in index.entries(options.path):
        if entry.step and entry.kind != index.PREVIOUS:
            manifest = readable_manifest(entry) if entry.is_in_use() else None
            if not manifest or manifest.cause == index.BY_CONFIG:
                return False
            if options.request not in (None, manifest.request):  # It is to be loaded in part.
                return False
            causes.add(manifest.cause)
    # A stop is how settings are changed. But it is also how a launch with a wrong flag ends.
    return causes <= {index.FOR_SAFETY} or bool(resumable_previous(options, known_damaged))


def _choose_without_fallback(
    options: CheckpointOptions, known_damaged: Set[Place]
) -> Choice | None:
    """Chooses as if any turnover had been done."""
    turnover = _turnover(options, known_damaged)
    if entry := turnover.resumed if options.is_safety_only else turnover.returning:
        manifest = manifest_or_guess(entry)
        return Choice(entry, manifest, (), manifest.finished_steps is not None, left_behind=[])
    if options.is_safety_only or not options.enabled:
        return None
    others = {entry for history in turnover.others for entry in history}
    return _choose_configured(options, known_damaged, others)


def _choose_configured(
    options: CheckpointOptions, known_damaged: Set[Place], others: Set[Entry]
) -> Choice | None:
    listed = [
        e for e in index.entries(options.path) if e.kind != index.PREVIOUS and e not in others
    ]
    in_use = [entry for entry in in_use_in(options, known_damaged) if entry not in others]
    candidates = _candidates(options, listed, in_use, known_damaged)
    for entry in reversed(candidates):
        choice = _choice_of(entry, options, listed, in_use)
        wants_weights_only = set(choice.excluded) >= _ALL_BUT_WEIGHTS
        if choice.finishes_job or wants_weights_only or not choice.manifest.weights_only:
            return choice
    if candidates:
        raise ConfigError(
            f"{candidates[-1].path} holds weights only, so training cannot go on from it. "
            "Give it as checkpoint.initial_load_path, with a new job.dump_folder"
        )
    unusable = [
        each.path.name for each in listed if each.path.is_dir() and any(each.path.iterdir())
    ]
    if unusable:
        raise ConfigError(
            f"every checkpoint in {options.path} is damaged or set aside: {', '.join(unusable)}. "
            "Put a sound one there as step-N, or start over with a new job.dump_folder"
        )
    return None


def check_fits(choice: Choice, options: CheckpointOptions) -> None:
    """Raises `ConfigError` if the job cannot go on from the choice, or only seem to be finished.

    Raises `Damaged` if the checkpoint's keys cannot be read.
    """
    is_at_the_end = choice.finishes_job or choice.step >= options.steps
    if is_at_the_end and not _is_from_this_launch(choice.manifest, options):
        _check_is_this_jobs_result(choice, options)
    if not choice.finishes_job and choice.entry.step and DATALOADER not in choice.excluded:
        _check_cursors(choice.entry.path, options)  # For promise 3.
        if choice.step:
            _check_skips_lie_ahead(choice.entry.path, choice.manifest, options)


def _check_skips_lie_ahead(
    checkpoint: Place, manifest: CheckpointManifest, options: CheckpointOptions
) -> None:
    saved, wanted = _gaps_so_far(manifest, options)
    added = Counter(options.batches.skipped) - Counter(manifest.skip_batches)
    if saved != wanted and added and (first := min(added)[0]) <= manifest.step:
        raise ConfigError(
            f"fault_tolerance.skip_batches has step {first}, and {checkpoint} has trained on that "
            f"batch. Go back to an earlier one, as with a checkpoint.load_step below {first}"
        )


def _gaps_so_far(manifest: CheckpointManifest, options: CheckpointOptions) -> tuple[Pairs, Pairs]:
    """Returns the gaps in the data that a checkpoint has, and those that it would have now."""
    saved = replace(options.batches, skipped=tuple(manifest.skip_batches))
    return saved.gaps_up_to(manifest.step), options.batches.gaps_up_to(manifest.step)


def _check_is_this_jobs_result(choice: Choice, options: CheckpointOptions) -> None:
    entry, manifest = choice.entry, choice.manifest
    reason = _how_it_differs(entry, manifest, options)
    if choice.finishes_job and not manifest.command:
        reason = reason or "may be another, since it did not record its settings"
    if reason:
        raise ConfigError(
            f"{entry.path} leaves nothing to train, and is of a job that {reason}. Start anew with "
            "another job.dump_folder, go back with checkpoint.load_step, or raise training.steps"
        )
    if choice.finishes_job and options.load_step not in (None, entry.step):
        raise ConfigError(
            f"this command has already gone back to step {options.load_step}, and has finished as "
            f"{entry.path}. To do it again, move away the checkpoints that it has written"
        )


def check_initial_cursors(options: CheckpointOptions) -> None:
    """Raises `ConfigError` if `initial_path` has cursors to load that do not fit the job."""
    path = options.initial_path
    if path and not options.initial_weights_only and DATALOADER not in options.excluded:
        _check_cursors(path, options)
        if TRAIN_STATE not in options.excluded and (manifest := index.read_manifest(path)):
            _check_skips_lie_ahead(path, manifest, options)


def _check_cursors(checkpoint: Place, options: CheckpointOptions) -> None:
    matches = map(_CURSOR_KEY.match, saved_keys(checkpoint))
    saved = len({match[1] for match in matches if match})
    if saved != options.streams:
        raise ConfigError(
            f"{checkpoint} has cursors for {saved} data streams, but group_size "
            f"times the data ranks of a replica is {options.streams}. Keep that product as it "
            'was, or start the data over with checkpoint.exclude_from_loading = ["dataloader"]'
        )


def is_from_this_command(manifest: CheckpointManifest | None, options: CheckpointOptions) -> bool:
    """Returns whether this launch wrote a checkpoint, or an earlier launch of the same command.

    The first-load options have then taken effect already.
    """
    if manifest is None:
        return False
    if _is_from_this_launch(manifest, options):
        return True
    # Nothing requeues a job that has finished, so its user has asked for the rollback again. But
    # torchrun may restart a replica late, and after a new count `load_step` names two checkpoints.
    can_repeat = options.launch_id is not None and TRAIN_STATE not in options.excluded
    if manifest.finished_steps is not None and options.load_step is not None and can_repeat:
        return False
    is_same = manifest.request in (options.request, options.older_request)
    return is_same and bool(options.request) and not changed_settings(manifest, options)


def _is_from_this_launch(manifest: CheckpointManifest, options: CheckpointOptions) -> bool:
    return bool(options.launch_id) and manifest.run == options.launch_id


def changed_settings(manifest: CheckpointManifest, options: CheckpointOptions) -> list[str]:
    """Returns the names of the settings that have changed since a checkpoint was written.

    Only those that both know count, so that an upgrade which adds a key throws no run away.
    """
    changed = [key for key, now in options.command.items() if manifest.command.get(key, now) != now]
    ramps = manifest.batch_ramp, options.batch_ramp
    so_far = {
        "batch_ramp": [[each for each in ramp if each[0] <= manifest.step] for ramp in ramps],
        "skip_batches": _gaps_so_far(manifest, options),
    }
    return changed + [f"fault_tolerance.{key}" for key, (was, now) in so_far.items() if was != now]


def _how_it_differs(entry: Entry, manifest: CheckpointManifest, options: CheckpointOptions) -> str:
    """Returns in what the job that wrote a checkpoint is known to differ from this one, if so."""
    if changed := changed_settings(manifest, options):
        return f"differs in {', '.join(changed)}"
    if entry.step > options.steps and manifest.finished_steps != options.steps:
        return f"has trained beyond this one's {options.steps} steps"
    return ""


def _candidates(
    options: CheckpointOptions, listed: list[Entry], in_use: list[Entry], known_damaged: Set[Place]
) -> list[Entry]:
    """Returns the checkpoints that the first-load options allow, the best one last."""
    if is_from_this_command(_newest_manifest(in_use), options):
        return in_use
    candidates = in_use
    if TRAIN_STATE in options.excluded:
        # An earlier load may have renamed its checkpoint to origin-N, and then saved nothing.
        origins = [e for e in listed if e.kind == index.ORIGIN and e.path not in known_damaged]
        # An origin wins over a seed checkpoint, and loses to any other that is in use.
        candidates = sorted([*origins, *in_use], key=lambda e: (e.step > 0, e in in_use))
    if options.load_step is None:
        return candidates
    candidates = [entry for entry in candidates if entry.step == options.load_step]
    if not candidates:
        wanted = options.path / f"{index.PUBLISHED}-{options.load_step}"
        reason = f"checkpoint.load_step: there is no checkpoint at {wanted}"
        if listed:
            reason += f". That folder has {', '.join(entry.path.name for entry in listed)}"
        raise ConfigError(reason)
    return candidates


def _newest_manifest(in_use: list[Entry]) -> CheckpointManifest | None:
    """Returns the newest checkpoint's manifest, if it has one. Damaged manifests are skipped."""
    for entry in reversed(in_use):
        manifest = readable_manifest(entry)
        if manifest or not (entry.path / index.MANIFEST).exists():
            return manifest
    return None


def _choice_of(
    entry: Entry, options: CheckpointOptions, listed: list[Entry], in_use: list[Entry]
) -> Choice:
    """Returns what it would mean to resume from `entry`."""
    manifest = manifest_or_guess(entry)
    is_first_load = entry.kind == index.ORIGIN or not is_from_this_command(manifest, options)
    excluded = options.excluded if is_first_load else ()
    if TRAIN_STATE in excluded:
        # The steps count from zero again, so even the earlier checkpoints would pass for later.
        trained = [e for e in listed if e.step and (e in in_use or e.kind == index.ORIGIN)]
        others = [each for each in trained if each != entry]
        return Choice(entry, manifest, excluded, finishes_job=False, left_behind=others)
    finishes_job = _finishes_job(entry, manifest, options)
    later = [] if finishes_job else in_use[in_use.index(entry) + 1 :]
    return Choice(entry, manifest, excluded, finishes_job, left_behind=later)


def _finishes_job(entry: Entry, manifest: CheckpointManifest, options: CheckpointOptions) -> bool:
    is_from_titan_elastic = bool(manifest.positions)
    if manifest.weights_only and manifest.command and manifest.finished_steps is None:
        return False  # Its full checkpoint failed.
    if options.ends_with_export and entry.step == options.steps and is_from_titan_elastic:
        # A stop at the last step, or a failed export, leaves the export still to be written.
        return manifest.finished_steps is not None
    return entry.step >= options.steps or manifest.finished_steps == options.steps


def readable_manifest(entry: Entry) -> CheckpointManifest | None:
    """Returns the checkpoint's manifest, or None if that is missing or damaged."""
    try:
        return index.read_manifest(entry.path)
    except Damaged:
        return None


def manifest_or_guess(entry: Entry) -> CheckpointManifest:
    """Returns the checkpoint's manifest, or else one that is inferred from its files.

    It does not raise for damage, which shows when the checkpoint is verified.
    """
    if manifest := readable_manifest(entry):
        return manifest
    weights_only = False
    # Step 0 is a seed checkpoint. It has only weights too, but training can begin from it.
    if entry.step and not (entry.path / index.MANIFEST).exists():
        with contextlib.suppress(Damaged):
            is_hugging_face_export = not (entry.path / index.METADATA).exists() and any(
                entry.path.glob("*.safetensors*")
            )
            weights_only = is_hugging_face_export or not any(
                key.startswith(f"{OPTIMIZER}.") for key in saved_keys(entry.path)
            )
    return CheckpointManifest(entry.step, weights_only=weights_only)

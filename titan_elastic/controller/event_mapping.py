"""Copies what trainers report into events, field by field.

Messages may change with any release, but the event log's format may not. So no message is ever
written to the log as it is.
"""

from msgspec import UNSET

from titan_elastic.ipc.trainer_messages import (
    CheckpointFailed,
    CheckpointSaved,
    Committed,
    Corrupt,
    Healed,
    NotFinite,
    Restored,
    TransferFailed,
)
from titan_elastic.job import events
from titan_elastic.job.faults import Fault
from titan_elastic.job.run_folder import SKIPPED_FOLDER, skipped_batch_name

Loggable = (
    Healed | Restored | Corrupt | NotFinite | TransferFailed | CheckpointSaved | CheckpointFailed
)


def replica_event(replica: int, message: Loggable) -> events.Event:
    """Returns the event for one replica's message."""
    match message:
        case Healed(step=step, donors=donors, seconds=seconds, overlapped=overlapped):
            return events.Healed(
                replica=replica,
                step=step,
                donors=list(donors),
                seconds=seconds,
                overlapped=overlapped,
            )
        case Restored(step=step, finished=finished):
            return events.Restored(replica=replica, step=step, finished=finished)
        case Corrupt(step=step, majority=majority):
            return events.Corrupt(replica=replica, step=step, majority=majority)
        case NotFinite(step=step, slot=slot):
            return events.NotFinite(replica=replica, step=step, slot=slot)
        case TransferFailed(step=step, cause=cause):
            return events.Regroup(replica=replica, step=step, cause=cause)
        case CheckpointSaved(step=step, seconds=seconds, fenced=fenced):
            return events.Checkpoint(replica=replica, step=step, seconds=seconds, fenced=fenced)
        case CheckpointFailed(step=step, cause=cause, final=final):
            return events.CheckpointFailed(replica=replica, step=step, cause=cause, final=final)


def step_event(commit: Committed) -> events.Step:
    """Returns the event for a commit."""
    return events.Step(
        step=commit.step,
        term=commit.term,
        lineage=commit.lineage,
        loss=commit.loss,
        tokens=commit.tokens,
        replicas=list(commit.replicas),
        slots=list(commit.slots),
        units=list(commit.units) or UNSET,
        learning_rate=UNSET if commit.learning_rate is None else commit.learning_rate,
        grad_norm=UNSET if commit.grad_norm is None else commit.grad_norm,
        audited=list(commit.audited) or UNSET,
    )


def skip_events(commit: Committed, run_dir: str) -> list[events.BatchSkipped]:
    """Returns an event for each unit that a commit has left out."""
    return [
        events.BatchSkipped(
            step=commit.step,
            slot=slot,
            unit=unit,
            position=position,
            files=f"{run_dir}/{SKIPPED_FOLDER}/{skipped_batch_name(commit.step, slot, unit, '*')}",
        )
        for slot, unit, position in commit.skipped
    ]


def injected_event(fault: Fault, step: int) -> events.Injected:
    """Returns the event for a fault of a drill that is carried out at `step`."""
    return events.Injected(
        number=fault.number,
        kind=fault.kind,
        step=step,
        replica=fault.replica,
        rank=fault.rank,
        phase=fault.phase,
        seconds=fault.seconds,
    )

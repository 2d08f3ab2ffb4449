"""Sums up how a job stands, for the panel, Prometheus, the report and `status --json`."""

from collections import Counter
from typing import Any

from msgspec import UNSET, UnsetType

from titan_elastic.report.goodput import TRAINING
from titan_elastic.report.history import JobHistory
from titan_elastic.report.incidents import Incident
from titan_elastic.report.launch_history import LaunchHistory, ReplicaHistory, ReplicaState

Status = dict[str, Any]
"""The object that `status --json` prints. Users read its keys; docs/operating.md lists them."""

CONTROLLER_DEAD = "controller dead"
CONTROLLER_SILENT = "controller silent"
_SILENCE = "the controller is frozen, suspended or cut off, so it is not known whether steps go on"
_LATEST_FAULTS = 5


def status_of(history: JobHistory) -> Status:
    """Returns the status of a job, whose history must have a launch."""
    launch, end, incidents = history.current, history.end, history.incidents
    lost = history.seconds_by_cause(end)
    wall = sum(lost.values())
    training = lost.pop(TRAINING)
    is_running = history.is_live and not launch.ended
    work_a_second, tokens_a_second = _rates(launch, end if is_running else launch.last_commit_at)
    # A launch that has not yet loaded or trained says nothing of how far the job is.
    progressed = next((each for each in reversed(history.launches) if each.step), launch)
    steps = launch.total_steps
    eta = launch.work(launch.step, steps) / work_a_second if steps and work_a_second else None
    reason = launch.ended.reason if launch.ended else launch.waiting_reason or launch.busy_reason
    if history.is_silent:
        reason = _SILENCE
    saved = history.newest_checkpoints or [progressed.checkpoint_step]
    alive = sum(replica.state is ReplicaState.TRAINING for replica in launch.replicas)
    adopted = launch.adopted
    last = launch.recent_steps[-1] if launch.recent_steps else None
    units = dict(zip(last.replicas, last.units or [], strict=False)) if last else {}
    latest = progressed.recent_steps[-1] if progressed.recent_steps else None
    validations = [v for each in history.launches for v in each.validations[-1:]]
    return {
        "name": launch.started.name or launch.started.run_dir,
        "state": _job_state(history),
        "reason": "\n".join(filter(None, [reason, history.folder_problem])),
        "step": progressed.step,
        "steps": steps,
        "loss": latest.loss if latest else None,
        "learning_rate": _known(latest.learning_rate) if latest else None,
        "grad_norm": _known(latest.grad_norm) if latest else None,
        "validation_loss": validations[-1].loss if validations else None,
        "validation_step": validations[-1].step if validations else None,
        "tokens_per_second": tokens_a_second,
        "eta_seconds": eta if is_running else None,
        "last_step_time": progressed.last_commit_at if progressed.recent_steps else None,
        "checkpoint_step": max((step for step in saved if step is not None), default=None),
        "checkpoint_error": launch.checkpoint_error,
        "goodput": training / wall if wall else 0.0,
        "wall_seconds": wall,
        "training_seconds": training,
        "lost_seconds": lost,
        "replicas_alive": alive if is_running else 0,
        "replicas_wanted": launch.wanted,
        "restarts": sum(replica.restarts for each in history.launches for replica in each.replicas),
        "replicas": [
            {
                "replica": number,
                "state": _replica_state(replica, history),
                "hosts": replica.hosts,
                "restarts": replica.restarts,
                "units": units.get(number, 0) if units else None,
            }
            for number, replica in enumerate(launch.replicas)
            if number in launch.expected
        ],
        "interim_controller": adopted.host if adopted and adopted.interim and is_running else None,
        "spare_hosts": launch.spare_hosts if is_running else [],
        "quarantined": launch.quarantined,
        "faults": len(incidents),
        "faults_by_cause": dict(Counter(incident.kind for incident, _ in incidents)),
        "skipped_batches": len(set().union(*(each.skipped_batches for each in history.launches))),
        "spikes": len(set().union(*(each.spikes for each in history.launches))),
        "latest_faults": [describe_incident(*entry) for entry in incidents[-_LATEST_FAULTS:]],
    }


def describe_incident(incident: Incident, lost_seconds: float) -> dict[str, Any]:
    """Returns an incident as an entry of the status's `latest_faults`."""
    return {
        "time": incident.time,
        "step": incident.step,
        "kind": incident.kind,
        "cause": incident.cause,
        "replicas": incident.replicas,
        "rank": incident.rank,
        "host": incident.host,
        "location": incident.location,
        "log": incident.log,
        "drill": incident.is_drill,
        "echoes": incident.echoes,
        "detect_seconds": incident.detect_seconds,
        "regroup_seconds": incident.regroup_seconds,
        "rejoin_seconds": incident.rejoin_seconds,
        "lost_seconds": lost_seconds,
    }


def _known(value: float | UnsetType | None) -> float | None:
    return None if value is UNSET else value


def _job_state(history: JobHistory) -> str:
    launch = history.current
    if launch.ended:
        return launch.ended.outcome
    if not history.is_live:
        return CONTROLLER_DEAD
    if history.is_silent:
        return CONTROLLER_SILENT
    if launch.is_stopping:
        return "stopping"
    if launch.waiting_reason:
        return "waiting"
    if not launch.recent_steps:
        return "starting"
    training = sum(replica.state is ReplicaState.TRAINING for replica in launch.replicas)
    if not training:
        return "down"
    if launch.busy_reason:
        return "busy"
    # A replica that a resize has added is not out while it starts, but it is if it has no host.
    coming = sum(launch.replicas[each].state is not ReplicaState.DOWN for each in launch.joining)
    return "training" if training + coming >= launch.wanted else "degraded"


def _replica_state(replica: ReplicaHistory, history: JobHistory) -> str:
    if history.current.ended:
        return "ended"
    return str(replica.state) if history.is_live and not history.is_silent else "unknown"


def _rates(launch: LaunchHistory, now: float) -> tuple[float | None, float | None]:
    """Returns work and tokens a second over the latest commits, or None if there are too few.

    Once the next commit is overdue, the delay counts too, so the rates of a stuck job fall.
    """
    if len(launch.recent_steps) < 2:
        return None, None
    first, *later = launch.recent_steps
    seconds, work = later[-1].time - first.time, launch.work(first.step, later[-1].step)
    if seconds <= 0 or work <= 0 or not launch.steps_per_commit:
        return None, None
    seconds += max(0.0, now - launch.last_commit_at - launch.next_work * seconds / work)
    # A skimmed log may lack commits between these.
    seen = sum(launch.work(each.step - launch.steps_per_commit, each.step) for each in later)
    tokens = sum(commit.tokens for commit in later) * work / (seen or work)
    return work / seconds, tokens / seconds

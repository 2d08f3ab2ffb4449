"""How a job stands. This dict is what `status --json` prints; docs/operating.md describes it."""

from typing import Any

from titan_elastic.report.goodput import TRAINING
from titan_elastic.report.history import JobHistory
from titan_elastic.report.incidents import Incident
from titan_elastic.report.launch import Launch, State

Status = dict[str, Any]

DEAD = "controller dead"
_LATEST_FAULTS = 5


def status_of(story: JobHistory) -> Status:
    launch, end, incidents = story.current, story.end, story.incidents
    lost = story.seconds_by_cause(end)
    wall = sum(lost.values())
    training = lost.pop(TRAINING)
    runs = story.is_live and not launch.ended
    steps_a_second, tokens_a_second = _rates(launch, end if runs else launch.committed_at)
    # A launch that has not yet loaded or trained says nothing of how far the job is.
    known = next((each for each in reversed(story.launches) if each.step), launch)
    steps = launch.started["steps"]
    eta = (steps - launch.step) / steps_a_second if steps and steps_a_second else None
    reason = launch.ended["reason"] if launch.ended else launch.waiting
    saved = [step for step in story.on_disk or [known.checkpoint_step] if step is not None]
    return {
        "name": launch.started.get("name") or launch.started["run_dir"],
        "state": _state(launch, story.is_live),
        "reason": "\n".join(filter(None, [reason, story.trouble])),
        "step": known.step,
        "steps": steps,
        "loss": known.recent[-1]["loss"] if known.recent else None,
        "tokens_per_second": tokens_a_second,
        "eta_seconds": eta if runs else None,
        "last_step_time": known.committed_at if known.recent else None,
        "checkpoint_step": max(saved, default=None),
        "checkpoint_error": launch.checkpoint_error,
        "goodput": training / wall if wall else 0.0,
        "wall_seconds": wall,
        "training_seconds": training,
        "lost_seconds": lost,
        "replicas_alive": sum(r.state is State.TRAINING for r in launch.replicas) * runs,
        "restarts": sum(max(0, r.starts - 1) for each in story.launches for r in each.replicas),
        "replicas": [
            {
                "replica": number,
                "state": str(replica.state if runs else "ended" if launch.ended else "unknown"),
                "hosts": replica.hosts,
                "restarts": max(0, replica.starts - 1),
            }
            for number, replica in enumerate(launch.replicas)
        ],
        "spare_hosts": launch.spare_hosts if runs else [],
        "quarantined": launch.quarantined,
        "faults": len(incidents),
        "latest_faults": [describe(*entry) for entry in incidents[-_LATEST_FAULTS:]],
    }


def describe(incident: Incident, lost_seconds: float) -> dict[str, Any]:
    return {
        "time": incident.time,
        "step": incident.step,
        "kind": incident.kind,
        "cause": incident.cause,
        "replicas": incident.replicas,
        "rank": incident.rank,
        "host": incident.host,
        "drill": incident.is_drill,
        "echoes": incident.echoes,
        "detect_seconds": incident.detect,
        "regroup_seconds": incident.regroup,
        "rejoin_seconds": incident.rejoin,
        "lost_seconds": lost_seconds,
    }


def _state(launch: Launch, is_live: bool) -> str:
    if launch.ended:
        return str(launch.ended["outcome"])
    if not is_live:
        return DEAD
    if launch.stopping:
        return "stopping"
    if launch.waiting:
        return "waiting"
    if not launch.recent:
        return "starting"
    trains = [replica.state is State.TRAINING for replica in launch.replicas]
    return "training" if all(trains) else "degraded" if any(trains) else "down"


def _rates(launch: Launch, now: float) -> tuple[float | None, float | None]:
    """Steps and tokens a second over the latest commits, falling once the next is overdue."""
    if len(launch.recent) < 2:
        return None, None
    first, *later = launch.recent
    seconds, steps = later[-1]["time"] - first["time"], later[-1]["step"] - first["step"]
    if seconds <= 0 or steps <= 0 or not launch.stride:
        return None, None
    seconds += max(0.0, now - launch.committed_at - launch.stride * seconds / steps)
    tokens_a_step = sum(event["tokens"] for event in later) / len(later) / launch.stride
    return steps / seconds, steps * tokens_a_step / seconds

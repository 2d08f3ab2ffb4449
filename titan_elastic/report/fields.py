"""The fields that the readers rely on. An event that lacks one is junk, and is passed over."""

from types import NoneType

from titan_elastic.job.event_file import RawEvent

_WHOLE, _NUMBER, _TEXT, _LIST, _FLAG = (int,), (int, float), (str,), (list,), (bool,)
_OR_NULL = (NoneType,)
_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "job_started": {
        "run_dir": _TEXT,
        "group_size": _WHOLE,
        "steps": _WHOLE,
        "name": _TEXT + _OR_NULL,
        "checkpoint_dir": _TEXT + _OR_NULL,
    },
    "step": {
        "step": _WHOLE,
        "term": _WHOLE,
        "loss": _NUMBER + _OR_NULL,
        "tokens": _NUMBER,
        "replicas": _LIST,
        "slots": _LIST,
    },
    "replica_started": {"replica": _WHOLE, "hosts": _LIST},
    "fault": {
        "process": _TEXT,
        "replica": _WHOLE + _OR_NULL,
        "step": _WHOLE,
        "kind": _TEXT,
        "cause": _TEXT,
        "detail": _TEXT,
        "host": _TEXT + _OR_NULL,
        "detect_seconds": _NUMBER + _OR_NULL,
    },
    "not_finite": {"replica": _WHOLE, "step": _WHOLE},
    "corrupt": {"replica": _WHOLE, "step": _WHOLE},
    "regroup": {"cause": _TEXT},
    "healed": {"replica": _WHOLE, "seconds": _NUMBER},
    "restored": {"step": _WHOLE, "finished": _FLAG},
    "rewind": {"from_step": _WHOLE, "to_step": _WHOLE},
    "checkpoint": {"step": _WHOLE},
    "checkpoint_failed": {"cause": _TEXT},
    "host_joined": {"host": _TEXT},
    "quarantined": {"host": _TEXT, "reason": _TEXT},
    "waiting": {"reason": _TEXT},
    "job_ended": {
        "outcome": _TEXT,
        "reason": _TEXT,
        "detail": _TEXT + _OR_NULL,
        "saved_step": _WHOLE + _OR_NULL,
    },
}


def is_readable(event: RawEvent) -> bool:
    fields = _FIELDS.get(event["type"], {})
    return all(isinstance(event.get(name), types) for name, types in fields.items())

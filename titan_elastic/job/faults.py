"""Parses the faults of a drill, from `fault_tolerance.inject` or `titan-elastic inject`."""

import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from titan_elastic.config import ConfigError

# Those that change the numbers of a pass, each with the key that a job needs to survive it.
FALSIFYING_KINDS = {
    "wrong_result": "audit_interval",
    "spike": "",
    "bad_batch": "max_skipped_batches",
}
# Those that do not end with the incarnation that they hit.
LASTING_KINDS = ("wrong_result", "bad_batch")
KINDS = (
    *("kill", "segfault", "exception", "freeze", "gil_hang", "hang", "slow"),
    *("abort", "broken_link", "lighthouse_kill", "nan", "bit_flip", *FALSIFYING_KINDS),
)
STEP_PHASES = ("load", "compute", "quorum", "exchange", "apply")
PHASES = (*STEP_PHASES, "donate", "heal", "checkpoint", "snapshot")
# These kinds mean something in one phase only.
_ONLY_PHASE = {"nan": "compute", "abort": "exchange"} | dict.fromkeys(FALSIFYING_KINDS, "compute")
_MAX_FAULTS = 10_000


@dataclass(frozen=True)
class ScheduledFault:
    """A fault to inject once, the first time that its rank reaches `phase` at `step` or later."""

    number: int
    """Its index in the launch's schedule, by which the controller knows that it has happened."""
    kind: str
    """One of `KINDS`."""
    step: int
    """The earliest step at which it happens."""
    replica: int
    """The replica that it is aimed at. A "lighthouse_kill" ignores it, and `rank` and `phase`."""
    rank: int
    """The rank of that replica that carries it out."""
    phase: str
    """One of `PHASES`."""
    seconds: float
    """The delay that a fault of kind "slow" causes."""


def parse_schedule(
    entries: list[str], replicas: int, ranks: int, key: str = "fault_tolerance.inject"
) -> list[ScheduledFault]:
    """Returns the faults of entries such as "kill:step=20:replica=1" and "random:count=10".

    Raises `ConfigError` for a malformed entry, and names `key` as its source.
    """
    faults: list[ScheduledFault] = []
    for entry in entries:
        try:
            kind, *pairs = (part.strip() for part in entry.lower().split(":"))
            options = dict(pair.partition("=")[::2] for pair in pairs)
            drawn = (
                _draw_random(options, replicas, ranks) if kind == "random" else [(kind, options)]
            )
            for kind, options in drawn:
                faults.append(_make_fault(len(faults), kind, options, replicas, ranks))
        except ValueError as error:
            raise ConfigError(f'{key}: in "{entry}", {error}') from None
    return faults


def check_survivable(faults: Iterable[ScheduledFault], keys_in_use: Collection[str]) -> None:
    """Raises `ConfigError` for a fault that only a key which the job does not set would catch."""
    for fault in faults:
        if (key := FALSIFYING_KINDS.get(fault.kind)) and key not in keys_in_use:
            raise ConfigError(f"a drill of kind {fault.kind} needs fault_tolerance.{key}")


def _pop_integer(
    options: dict[str, str], key: str, default: int, low: int, high: int = 10**12
) -> int:
    text = options.pop(key, str(default))
    if not (text.isdecimal() and low <= int(text) <= high):
        raise ValueError(f"{key} must be a whole number from {low} to {high}")
    return int(text)


def _require_one_of(what: str, value: str, known: tuple[str, ...]) -> str:
    if value not in known:
        raise ValueError(f'{what} "{value}" is not one of {", ".join(known)}')
    return value


def _make_fault(
    number: int, kind: str, options: dict[str, str], replicas: int, ranks: int
) -> ScheduledFault:
    for key in options:
        _require_one_of("option", key, ("step", "replica", "rank", "phase", "seconds"))
    only = _ONLY_PHASE.get(kind)
    seconds = float(options.get("seconds", 1))
    if not 0 <= seconds <= 86400:
        raise ValueError("seconds must be from 0 to 86400")
    return ScheduledFault(
        number=number,
        kind=_require_one_of("kind", kind, KINDS),
        step=_pop_integer(options, "step", 1, low=1),
        replica=_pop_integer(options, "replica", replicas - 1, 0, replicas - 1),
        rank=_pop_integer(options, "rank", 0, 0, ranks - 1),
        phase=_require_one_of(
            "phase", options.get("phase", only or "compute"), (only,) if only else PHASES
        ),
        seconds=seconds,
    )


def _survivable_kinds(replicas: int) -> list[str]:
    """Returns the kinds that a job of this size survives however often they come."""
    # A broken link costs a host, and false numbers are caught only if peers are there to audit.
    fatal = {"broken_link", *FALSIFYING_KINDS}
    if replicas < 3:  # It takes two sound replicas to outvote one.
        fatal.add("bit_flip")
    return [kind for kind in KINDS if kind not in fatal]


def _draw_random(
    options: dict[str, str], replicas: int, ranks: int
) -> list[tuple[str, dict[str, str]]]:
    """Returns the kind and the options of each fault that a "random" entry stands for."""
    for key in options:
        _require_one_of("option", key, ("count", "seed", "every", "kinds"))
    generator = random.Random(_pop_integer(options, "seed", 0, low=0))
    every = _pop_integer(options, "every", 10, low=1)
    kinds = options["kinds"].split("+") if "kinds" in options else _survivable_kinds(replicas)
    drawn, step = [], 2
    for _ in range(_pop_integer(options, "count", 1, 1, _MAX_FAULTS)):
        # A gap may be zero, so faults overlap.
        step += generator.randint(0, 2 * every)
        kind = generator.choice(kinds)
        # A donor whose bit flips may be the only holder.
        phases = STEP_PHASES * 3 + (() if kind == "bit_flip" else ("donate", "heal"))
        phase = _ONLY_PHASE.get(kind) or generator.choice(phases)
        where = {
            "step": step,
            "replica": generator.randrange(replicas),
            "rank": generator.randrange(ranks),
        }
        drawn.append((kind, {"phase": phase, **{key: str(at) for key, at in where.items()}}))
    return drawn

"""Brings together what the agents see of each replica, and has those that hang put down."""

import time
from dataclasses import dataclass, field

from titan_elastic.compat.linux import BREAK_OFF_READ
from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.incarnation import Incarnation, Stage
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.replicas import Replicas
from titan_elastic.ipc.channel import Message
from titan_elastic.job import events
from titan_elastic.policy.hangs import READING_PHASES, Hang, HangDetector, Heartbeat, Past, Phase

# Time in which an agent or this process did not run either is not held against the ranks.
_LONGEST_TICK = 1.0
# How long a last holder gets to come out of a read that it was told to break off.
_BREAK_OFF_SECONDS = 10.0


@dataclass
class _Watched:
    detector: HangDetector
    # What each host has said since the last tick.
    heard: dict[AgentClient, dict[int, Heartbeat]] = field(default_factory=dict)
    ticked_at: float = field(default_factory=time.monotonic)
    host_of: dict[int, AgentClient] = field(default_factory=dict)
    is_spared: bool = False
    broken_off_at: float | None = None
    is_condemned: bool = False

    def hear(self, host: AgentClient, event: Message, hosts: list[AgentClient]) -> bool:
        """Returns whether all of `hosts` have now spoken, so that there is something to judge."""
        self.heard[host] = {
            rank: Heartbeat(**{**pulse, "phase": Phase(pulse["phase"])})
            for rank, pulse in event["pulses"]
        }
        if any(each not in self.heard for each in hosts):
            return False
        heard, self.heard = self.heard, {}
        self.host_of = {rank: each for each in hosts for rank in heard[each]}
        before, self.ticked_at = self.ticked_at, time.monotonic()
        pulses = {rank: heard[each][rank] for rank, each in self.host_of.items()}
        self.detector.tick(min(self.ticked_at - before, _LONGEST_TICK), pulses)
        return True

    def put_down(self, name: str, hang: Hang) -> None:
        self.is_condemned = True
        self.host_of[hang.rank].do(
            "put_down", name=name, hang={**vars(hang), "place": str(hang.place)}
        )


class HangMonitor:
    def __init__(self, timeout: float, replicas: Replicas, record: Recorder) -> None:
        """A `timeout` of zero adapts."""
        self.past = Past()
        self._timeout = timeout
        self._replicas = replicas
        self._record = record
        # By a life's token, or a helper's name.
        self._watched: dict[str, _Watched] = {}
        self._saved_step, self._saved_at = 0, time.monotonic()

    def saved(self, step: int) -> None:
        """Call when that step is known to be on disk."""
        self._saved_step, self._saved_at = step, time.monotonic()

    def forget(self, name: str) -> None:
        self._watched.pop(name, None)

    def hear_helper(self, name: str, event: Message) -> None:
        if name not in self._watched:
            self._watched[name] = _Watched(HangDetector(0, Past(), lambda place: 1))
        watched, host = self._watched[name], event["host"]
        if watched.hear(host, event, [host]) and (hang := watched.detector.verdict()):
            watched.put_down(name, hang)

    def hear(self, life: Incarnation, event: Message) -> None:
        if life.token not in self._watched:
            detector = HangDetector(self._timeout, self.past, self._replicas.policy.patience)
            self._watched[life.token] = _Watched(detector)
        watched = self._watched[life.token]
        if not watched.hear(event["host"], event, [h for h in life.hosts if h not in life.causes]):
            return
        if not (hang := watched.detector.verdict()):
            watched.is_spared, watched.broken_off_at = False, None
            return
        at_stake = self._at_stake(life)
        if final := watched.detector.verdict(at_stake):
            if at_stake is None or not self._may_yet_save(life, watched, final):
                watched.put_down(life.token, final)
        elif not watched.is_spared:
            watched.is_spared = True
            self._record.write(
                events.Warning(
                    text=f"replica {life.replica} is {hang.cause}. It gets more time, since no "
                    f"sound replica and no checkpoint has step {life.step}",
                )
            )

    def _may_yet_save(self, life: Incarnation, watched: _Watched, hang: Hang) -> bool:
        """Turns a stuck read into an exception, on which a last holder saves (promise 7)."""
        if hang.place not in READING_PHASES:
            return False
        if watched.broken_off_at is None:
            watched.broken_off_at = time.monotonic()
            life.signal(BREAK_OFF_READ)
        return time.monotonic() < watched.broken_off_at + _BREAK_OFF_SECONDS

    def _at_stake(self, life: Incarnation) -> float | None:
        """Returns the seconds of training that would be lost with this life, if any."""
        if life.ended or life.step <= self._saved_step:
            return None
        for other in self._replicas.lives.values():
            watched = self._watched.get(other.token)
            if (
                other is not life
                and other.stage is Stage.ADMITTED
                and other.step >= max(life.previous_step, 1)  # One step is soon done again.
                and watched
                and not watched.is_condemned
                and watched.detector.is_sound
            ):
                return None
        return max(0.0, life.stepped_at - self._saved_at)

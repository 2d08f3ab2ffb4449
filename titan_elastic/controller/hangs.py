"""Puts together the heartbeats from all hosts of a replica, and has replicas that hang killed."""

import time
from dataclasses import dataclass, field

from titan_elastic.compat.linux import BREAK_OFF_READ
from titan_elastic.controller.cluster import Cluster
from titan_elastic.controller.host import Host
from titan_elastic.controller.recorder import Recorder
from titan_elastic.ipc.agent_messages import Heartbeats, KillHung, SendSignal
from titan_elastic.ipc.journal import Incarnation, JobState, Stage
from titan_elastic.job import events
from titan_elastic.policy.hangs import READING_PHASES, Activity, Hang, HangDetector, PhaseDurations
from titan_elastic.policy.restarts import RestartPolicy

# Time in which an agent or this process did not run either is not held against the ranks.
_LONGEST_TICK = 1.0
# How long a last holder gets to come out of a read that it was told to break off.
_BREAK_OFF_SECONDS = 10.0
# Heartbeats that are older than this tell nothing of what a replica does now.
_OUTDATED_SECONDS = 10.0


@dataclass
class _Monitored:
    """One incarnation or service, and how near it is to being killed."""

    name: str
    detector: HangDetector
    # What each host has sent since the last tick.
    pending: dict[Host, Heartbeats] = field(default_factory=dict)
    ticked_at: float = field(default_factory=time.monotonic)
    host_of_rank: dict[int, Host] = field(default_factory=dict)
    # Whether the user has been told that it hangs, but gets more time as the last holder.
    has_warned: bool = False
    read_broken_off_at: float | None = None
    is_being_killed: bool = False

    def add(self, host: Host, heartbeats: Heartbeats, hosts: list[Host]) -> bool:
        """Takes one host's heartbeats. Returns whether all `hosts` have now sent theirs."""
        self.pending[host] = heartbeats
        if any(each not in self.pending for each in hosts):
            return False
        complete, self.pending = self.pending, {}
        self.host_of_rank = {rank: each for each in hosts for rank in complete[each].by_rank}
        by_rank = {rank: complete[each].by_rank[rank] for rank, each in self.host_of_rank.items()}
        before, self.ticked_at = self.ticked_at, time.monotonic()
        self.detector.tick(min(self.ticked_at - before, _LONGEST_TICK), by_rank)
        return True

    def kill(self, hang: Hang) -> None:
        self.is_being_killed = True
        self.host_of_rank[hang.rank].send(KillHung(self.name, hang))


class HangMonitor:
    """Judges each replica when its heartbeats arrive. The last holder of a step gets more time."""

    def __init__(
        self, state: JobState, cluster: Cluster, restart_policy: RestartPolicy, recorder: Recorder
    ) -> None:
        self.durations = PhaseDurations()
        # Zero adapts.
        self._timeout = state.job.hang_timeout
        self._state = state
        self._cluster = cluster
        self._restart_policy = restart_policy
        self._recorder = recorder
        # By incarnation id, or by the service's name.
        self._monitored: dict[str, _Monitored] = {}
        self._saved_step, self._saved_at = state.saves.step or 0, time.monotonic()

    def saved(self, step: int) -> None:
        """Notes that a step has a checkpoint or a snapshot, and is not lost with its holder."""
        self._saved_step, self._saved_at = step, time.monotonic()

    def forget(self, name: str) -> None:
        """Drops an incarnation or a service that has exited."""
        self._monitored.pop(name, None)

    def activity_of(self, name: str) -> Activity | None:
        """Returns what an incarnation or a service is doing, or None if no agent tells."""
        monitored = self._monitored.get(name)
        if monitored and time.monotonic() - monitored.ticked_at < _OUTDATED_SECONDS:
            return monitored.detector.activity
        return None

    def judge_service(self, name: str, host: Host, heartbeats: Heartbeats) -> None:
        """Takes a service's heartbeats, and has it killed if it hangs."""
        if name not in self._monitored:
            detector = HangDetector(0, PhaseDurations(), lambda stuck_in: 1)
            self._monitored[name] = _Monitored(name, detector)
        monitored = self._monitored[name]
        if monitored.add(host, heartbeats, [host]) and (hang := monitored.detector.verdict()):
            monitored.kill(hang)

    def judge_replica(self, incarnation: Incarnation, host: Host, heartbeats: Heartbeats) -> None:
        """Takes the heartbeats from one of a replica's hosts, and has it killed if it hangs."""
        if incarnation.id not in self._monitored:
            detector = HangDetector(
                self._timeout, self.durations, self._restart_policy.limit_factor
            )
            self._monitored[incarnation.id] = _Monitored(incarnation.id, detector)
        monitored = self._monitored[incarnation.id]
        hosts = self._cluster.hosts_of(incarnation)
        running_hosts = [each for each in hosts if each.id not in incarnation.exits]
        if not monitored.add(host, heartbeats, running_hosts):
            return
        if not (hang := monitored.detector.verdict()):
            monitored.has_warned, monitored.read_broken_off_at = False, None
            return
        at_stake = self._seconds_at_stake(incarnation)
        if final := monitored.detector.verdict(at_stake):
            if at_stake is None or not self._break_off_read(incarnation, monitored, final):
                monitored.kill(final)
        elif not monitored.has_warned:
            monitored.has_warned = True
            text = (
                f"replica {incarnation.replica} is {hang.cause}. It gets more time, since no sound "
                f"replica and no checkpoint has step {incarnation.step}"
            )
            self._recorder.write(events.Warning(text=text))

    def _break_off_read(self, incarnation: Incarnation, monitored: _Monitored, hang: Hang) -> bool:
        """Turns a stuck read into an exception, on which a last holder saves (promise 7).

        Returns whether that may still work, so that the replica should not be killed yet.
        """
        if hang.stuck_in not in READING_PHASES:
            return False
        if monitored.read_broken_off_at is None:
            monitored.read_broken_off_at = time.monotonic()
            self._cluster.send(incarnation, SendSignal(incarnation.id, BREAK_OFF_READ))
        return time.monotonic() < monitored.read_broken_off_at + _BREAK_OFF_SECONDS

    def _seconds_at_stake(self, incarnation: Incarnation) -> float | None:
        """Returns the seconds of training that would be lost with an incarnation, if any."""
        if incarnation.has_ended or incarnation.step <= self._saved_step:
            return None
        for other in self._state.incarnations.values():
            monitored = self._monitored.get(other.id)
            if (
                other is not incarnation
                and other.stage is Stage.ADMITTED
                and other.step >= max(incarnation.previous_step, 1)  # One step is soon done again.
                and monitored
                and not monitored.is_being_killed
                and monitored.detector.is_sound
            ):
                return None
        return max(0.0, incarnation.stepped_at - self._saved_at)

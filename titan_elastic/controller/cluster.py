"""The hosts that a job has: where there is room for a replica, and which are to be given up.

The rest of the controller knows only `Cluster`. All that differs between a job on one machine and
a job on workers' hosts is in the two classes below it.
"""

import contextlib
import math
import sys
import time
from collections.abc import Collection, Sequence

from titan_elastic.config import ConfigError
from titan_elastic.controller.connector import Connector
from titan_elastic.controller.host import Host
from titan_elastic.controller.launchers.base import LauncherError
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.succession import HeldEpoch
from titan_elastic.ipc import journal, requests
from titan_elastic.ipc.agent_messages import Command, Forward
from titan_elastic.ipc.child_messages import ToChild
from titan_elastic.ipc.codec import encode
from titan_elastic.ipc.journal import (
    DeviceRange,
    HostState,
    Incarnation,
    JobState,
    Outcome,
    Retirement,
)
from titan_elastic.job import epochs, events
from titan_elastic.policy.host_health import HostFailures


class Cluster:
    """Hands out device ranges, and releases retiring hosts once they are free."""

    # Whether the first step waits a while for replicas that are slower to start than the others.
    waits_for_laggards: bool
    # Whether the replicas go on training without this controller.
    outlives_controller: bool
    # Whether it is settled how many ranks a replica has. The first host that joins settles it.
    has_layout: bool

    def __init__(self, state: JobState, recorder: Recorder) -> None:
        self._state = state
        self._recorder = recorder
        self._min_hosts = state.job.cluster.min_hosts
        # Each host that has ever joined, by id. One that is gone is no longer connected.
        self._hosts: dict[str, Host] = {}
        self._free: list[DeviceRange] = []
        # The ranges that are quarantined although their host is not.
        self._barred: set[DeviceRange] = set()
        # The adopted hosts that had no replica. Each is free once it has answered.
        self._idle_adopted: set[Host] = set()
        # Free hosts beyond this many in all are given back. With None, they stay as spares.
        self._host_limit: int | None = None
        self._failures = HostFailures()

    @property
    def hosts(self) -> list[Host]:
        return [self._hosts[host_id] for host_id in self._state.hosts]

    @property
    def usable_hosts(self) -> int:
        """The number of hosts that are not about to be given up."""
        return sum(not host.retirement for host in self._state.hosts.values())

    def host(self, host_id: str) -> Host:
        """Returns a host, even one that was lost before this controller's time."""
        return self._hosts.get(host_id) or Host(HostState("a lost host", "", id=host_id))

    def hosts_of(self, incarnation: Incarnation) -> list[Host]:
        return list(map(self.host, incarnation.host_ids))

    def has(self, host: Host) -> bool:
        return host.id in self._state.hosts

    def is_retiring(self, host: Host) -> bool:
        return self.has(host) and host.state.retirement is not None

    def send(self, incarnation: Incarnation, command: Command) -> None:
        """Sends a command to the agents of all an incarnation's hosts."""
        for host in self.hosts_of(incarnation):
            host.send(command)

    def forward(self, incarnation: Incarnation, message: ToChild) -> None:
        """Sends a message to all an incarnation's ranks."""
        self.send(incarnation, Forward(incarnation.id, message))

    def add(self, host: Host) -> None:
        self._hosts[host.id], self._state.hosts[host.id] = host, host.state
        self._free.append(DeviceRange(host.id))

    def answered(self, host: Host) -> None:
        """Notes that an adopted host has been reached."""
        if host in self._idle_adopted:
            self._idle_adopted.remove(host)
            self.give_back(DeviceRange(host.id))

    def take(self, count: int) -> list[DeviceRange] | None:
        """Returns that many free ranges, or None if there are too few."""
        ranges = self.find_free(count)
        return ranges if ranges and self.claim(ranges) else None

    def take_any(self, count: int) -> list[DeviceRange] | None:
        """Like `take`, for when no replica runs or will start. Retiring hosts come last."""
        ranges = [each for each in self._all_ranges() if each not in self._barred]
        hosts = self._state.hosts
        ranges.sort(key=lambda each: not hosts[each.host_id].is_keeper_in_use)
        self._free = sorted(ranges, key=lambda each: bool(hosts[each.host_id].retirement))
        return self.take(count)

    def find_free(
        self, count: int, except_for: Collection[DeviceRange] = ()
    ) -> list[DeviceRange] | None:
        """Returns what `take` would. A host keeps its place, since it has those ranks' shards."""
        chosen = [each for each in self._free if each not in except_for][:count]
        if len(chosen) < count:
            return None
        placed = {self.host(each.host_id).state.position: each for each in chosen}
        placed = {at: placed[at] for at in range(count) if at in placed}
        rest = (each for each in chosen if each not in placed.values())
        return [placed.get(at) or next(rest) for at in range(count)]

    def claim(self, ranges: Sequence[DeviceRange]) -> bool:
        """Takes these ranges, if all of them are free."""
        if not set(ranges).issubset(self._free):
            return False
        self._free = [each for each in self._free if each not in ranges]
        for position, devices in enumerate(ranges):
            self.host(devices.host_id).state.position = position
        return True

    def give_back(self, devices: DeviceRange) -> None:
        """Frees a range. It is taken first, so a replica restarts in place and not on a spare."""
        host = self.host(devices.host_id)
        if self.is_retiring(host):
            self._release(host)
        elif self.has(host) and devices not in self._barred:
            self._free.insert(0, devices)

    def count_failure(self, host: Host) -> None:
        """Holds a failure against a host, and quarantines it if it keeps failing."""
        if reason := self._failures.add(host.name, time.monotonic(), self._state.step):
            self.quarantine_if_others_remain(host, reason)

    def quarantine_if_others_remain(self, host: Host, reason: str) -> None:
        others = [each for each in self.hosts if each is not host and not self.is_retiring(each)]
        if len(others) >= self._min_hosts:  # A poor host is better than none.
            self.quarantine(host, reason)

    def count_wrong_result(self, devices: DeviceRange) -> None:
        """Notes that these devices have failed an audit, and quarantines them the second time."""
        if (name := self._name_of(devices)) in self._state.convicted:
            self.quarantine_devices(devices, "it has failed two audits")
        self._state.convicted.add(name)

    def retire(self, host: Host, why: Retirement) -> None:
        """Gives a host up as soon as no replica is on it."""
        if self.has(host):
            earlier = host.state.retirement
            host.state.retirement = earlier.updated(why) if earlier else why
            if any(devices.host_id == host.id for devices in self._free):
                self._release(host)

    def release_surplus(self) -> None:
        """Gives back the free hosts that a smaller job no longer needs."""
        while self._host_limit is not None and self._free and self.usable_hosts > self._host_limit:
            self.retire(self.host(self._free[-1].host_id), Retirement("scaled down", avoid=False))

    def lose(self, host: Host, cause: str) -> None:
        """Removes a host that no longer answers, which counts as one of its failures."""
        if self.has(host):
            self._recorder.write(events.HostLost(host=host.name, cause=cause))
            self._remove(host)
            self.count_failure(host)

    def _all_ranges(self) -> list[DeviceRange]:
        return [DeviceRange(host.id) for host in self.hosts if host not in self._idle_adopted]

    def _release(self, host: Host) -> None:
        assert host.state.retirement
        reason = host.state.retirement.reason
        self._recorder.write(events.HostReleased(host=host.name, reason=reason))
        self._remove(host)

    def _remove(self, host: Host) -> None:
        del self._state.hosts[host.id]
        self._hosts[host.id] = Host(host.state)
        self._free = [devices for devices in self._free if devices.host_id != host.id]

    # Each kind of cluster has its own way to do these.

    def resize(self, replicas: int, new_hosts: Sequence[str] = ()) -> list[str]:
        """Makes room for that many, or raises ConfigError. Returns lines for the operator."""
        raise NotImplementedError

    def shortage(self) -> str:
        """Returns why the job must fail, if too much is quarantined and no more can come."""
        raise NotImplementedError

    def failed_health_check(self, host: Host, problem: str) -> None:
        raise NotImplementedError

    def quarantine_devices(self, devices: DeviceRange, reason: str) -> None:
        """Keeps this launch from using these devices again."""
        raise NotImplementedError

    def _name_of(self, devices: DeviceRange) -> str:
        raise NotImplementedError

    # On one machine there is nothing to do for these.

    def quarantine(self, host: Host, reason: str) -> None:
        """Retires a host, and keeps this launch from using it again."""

    def tick(self) -> str:
        """Call it with each of the supervisor's ticks. Returns why to give the job up, if so."""
        return ""

    @property
    def seconds_left(self) -> float:
        """The time until the scheduler ends the whole job. It is zero once that is preempted."""
        return math.inf

    def write_journal(self) -> None:
        """Writes the state if it has changed. After an error, the next call tries again."""

    def step_down_if_replaced(self, look_now: bool = False) -> None:
        """Raises SteppedDown if a later controller has the job."""

    def abandon(self) -> None:
        """Leaves the hosts and their processes to the next controller."""

    async def close(self) -> None:
        """Gives back all hosts."""

    async def leave_scheduler(self, outcome: Outcome) -> None:
        """Has a job that has run out of time requeued, if it was launched so. Call it last."""


class OneMachine(Cluster):
    """A cluster of one host, the controller's own. It is never given up, but its devices can be."""

    waits_for_laggards, outlives_controller = True, False

    def __init__(self, state: JobState, recorder: Recorder, local: Host) -> None:
        super().__init__(state, recorder)
        self.has_layout = True
        self.add(local)
        self._local, self._ranges = local, 1
        self._divide(state.job.replicas)

    def resize(self, replicas: int, new_hosts: Sequence[str] = ()) -> list[str]:
        job = self._state.job
        if 0 < job.gpus < (needed := replicas * job.ranks):
            raise ConfigError(
                f"{replicas} replicas need {needed} GPUs, and this machine has {job.gpus}"
            )
        self._divide(replicas)
        return []

    def shortage(self) -> str:
        if self._ranges - len(self._barred) < self._min_hosts:
            return "too many of this machine's devices are quarantined to go on"
        return ""

    def failed_health_check(self, host: Host, problem: str) -> None:
        self._recorder.write(events.Warning(text=problem))

    def quarantine_devices(self, devices: DeviceRange, reason: str) -> None:
        if devices not in self._barred:
            self._barred.add(devices)
            self._recorder.write(events.Quarantined(host=self._name_of(devices), reason=reason))

    def _name_of(self, devices: DeviceRange) -> str:
        return f"{self._local.name} (from device {devices.first_device})"

    def _all_ranges(self) -> list[DeviceRange]:
        ranks = self._state.job.ranks
        return [DeviceRange(self._local.id, index * ranks) for index in range(self._ranges)]

    def _divide(self, replicas: int) -> None:
        new = range(self._ranges, replicas)
        self._free += [DeviceRange(self._local.id, index * self._state.job.ranks) for index in new]
        self._ranges += len(new)


class Workers(Cluster):
    """The hosts that workers lend. They come and go one by one, and outlive the controller."""

    waits_for_laggards, outlives_controller = False, True

    def __init__(
        self, state: JobState, recorder: Recorder, connector: Connector, held: HeldEpoch
    ) -> None:
        super().__init__(state, recorder)
        self.has_layout = bool(state.hosts or state.ever_started)
        self._connector = connector
        self._held = held
        self._written = b""
        # For how long the job has been unable to train. It counts ticks, and so no suspension.
        self._unable_seconds = 0.0
        if state.is_adopted:
            self._hosts = {host.id: host for host in connector.adopt()}
            self._idle_adopted = {host for host in self.hosts if not state.on(host.id)}

    def resize(self, replicas: int, new_hosts: Sequence[str] = ()) -> list[str]:
        job, connector, held = self._state.job, self._connector, self.usable_hosts
        needed = replicas * job.cluster.hosts_per_replica
        lines = connector.add_hosts(new_hosts) if new_hosts else []
        if held < needed:
            lines.append(
                f"the job has {held} of the {needed} hosts that it needs, and replicas start as "
                "hosts come"
            )
        count = needed + job.spare_hosts
        if advice := connector.launcher.resize(count, held + len(new_hosts)):
            lines.append(advice)
        self._host_limit = count if connector.launcher.gives_hosts_back else None
        return lines

    def shortage(self) -> str:
        cluster = self._state.job.cluster
        listed = len(cluster.hosts) + self._connector.added_hosts
        # With no list, a scheduler can find others.
        if cluster.hosts and listed - len(self._state.quarantined) < cluster.min_hosts:
            return "too many of the listed hosts are quarantined to go on"
        return ""

    def failed_health_check(self, host: Host, problem: str) -> None:
        self.quarantine(host, problem)

    def quarantine_devices(self, devices: DeviceRange, reason: str) -> None:
        self.quarantine(self.host(devices.host_id), reason)

    def quarantine(self, host: Host, reason: str) -> None:
        if host.name not in self._state.quarantined:
            self._state.quarantined.add(host.name)
            self._recorder.write(events.Quarantined(host=host.name, reason=reason))
            self.retire(host, Retirement("quarantined", avoid=True))

    def tick(self) -> str:
        state, held = self._state, self._held
        seldom = epochs.minority_interval(state.job.cluster.host_timeout)
        held.renewal_interval = seldom if self._connector.is_in_minority() else 0.0
        self._give_up_awaited()
        self._connector.tell_readiness(self._ready_hosts())

        timeout = state.job.cluster.controller_timeout
        self._unable_seconds += requests.POLL_INTERVAL
        if state.incarnations and not state.waiting_for:
            self._unable_seconds = 0.0
        elif held.epoch.is_interim and self._unable_seconds > timeout and not state.outcome:
            return f"the job has lost its controller, and could not train for {timeout:g} s"
        return ""

    @property
    def seconds_left(self) -> float:
        launcher = self._connector.launcher
        return 0.0 if launcher.is_preempted else (launcher.ends_at or math.inf) - time.time()

    def write_journal(self) -> None:
        state, folder, content = self._state, self._held.folder, encode(self._state)
        with contextlib.suppress(OSError):
            if content != self._written or not journal.exists(folder, state.epoch):
                journal.write(folder, state)
                self._written = content
                journal.keep_code(folder, state.launch_id, self._connector.code)

    def step_down_if_replaced(self, look_now: bool = False) -> None:
        self._held.step_down_if_over(look_now)

    def abandon(self) -> None:
        self._connector.abandon()

    async def close(self) -> None:
        await self._connector.close()

    async def leave_scheduler(self, outcome: Outcome) -> None:
        state = self._state
        requeue = state.requeues and outcome.is_out_of_time and not state.is_stopped_by_operator
        if requeue and not (state.term or self._connector.launcher.is_preempted):
            requeue, news = False, "not requeued, since its time ran out before its first step"
        elif requeue and not state.job.saves_checkpoints:
            requeue, news = False, "not requeued, since it writes no checkpoints"
        else:
            news = "to be requeued" if requeue else ""
        if news:
            print(f"the job is {news}", flush=True)
        try:
            # SLURM takes minutes to notice that the script's node has died.
            await self._connector.finish(requeue, state.requeues and self._held.epoch.is_interim)
        except LauncherError as error:
            print(f"WARNING {error}", file=sys.stderr)

    def _ready_hosts(self) -> set[str]:
        """Returns the ids of those that hold the state, and of spares if nobody is missing."""
        holders = self._state.staying_holders
        ready = {host_id for each in holders for host_id in each.host_ids}
        if len(holders) >= self._state.size.wanted:
            ready.update(devices.host_id for devices in self._free)
        return ready

    def _give_up_awaited(self) -> None:
        # An adopted host that does not answer may be training beyond a partition. It cannot be once
        # a term has begun here. And a job that is ending waits for it only until the rest is gone.
        state, connector, first_term = self._state, self._connector, self._held.first_term
        running = [
            (each, host) for each in state.incarnations.values() for host in self.hosts_of(each)
        ]
        if state.outcome and all(connector.awaited.includes(host) for _, host in running):
            connector.give_up_awaited(training=())
        elif first_term:
            holders = state.holders if state.term >= first_term else ()
            connector.give_up_awaited([host for each, host in running if each.replica in holders])

    def _name_of(self, devices: DeviceRange) -> str:
        return self.host(devices.host_id).name

    def _remove(self, host: Host) -> None:
        super()._remove(host)
        retirement = host.state.retirement
        self._connector.release(host, avoid=retirement is not None and retirement.avoid)

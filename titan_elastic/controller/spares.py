"""Keeps a replica built and warmed up on spare hosts, so that it only has to get the state.

Its hosts count as free meanwhile. It gets a replica's number when it takes that replica's place.
"""

import time
from collections.abc import Callable, Sequence

from titan_elastic.controller.cluster import Cluster
from titan_elastic.controller.host import Host, InboxMessage
from titan_elastic.controller.recorder import Recorder
from titan_elastic.ipc.agent_messages import CheckHealth, ExitCause, Exited, Kill, Started
from titan_elastic.ipc.child_messages import StoreAddress
from titan_elastic.ipc.journal import DeviceRange, Incarnation, JobState, Stage
from titan_elastic.ipc.trainer_messages import Ready, Warned
from titan_elastic.job import events

# The seconds from a spare's failure to the next start. They double until one is ready.
_FIRST_DELAY, _LONGEST_DELAY = 5.0, 600.0


class Spares:
    """The incarnations in `JobState.spares`."""

    def __init__(self, state: JobState, cluster: Cluster, recorder: Recorder) -> None:
        self._state, self._cluster, self._recorder = state, cluster, recorder
        self._delay, self._start_at = _FIRST_DELAY, 0.0

    def adjust(self, start: Callable[[list[DeviceRange]], Incarnation]) -> None:
        """Call it once the replicas have their hosts. `start` starts a spare's ranks."""
        state, cluster, job = self._state, self._cluster, self._state.job
        for spare in list(state.spares.values()):
            if not all(map(cluster.has, cluster.hosts_of(spare))):
                self.end(spare)
        # Before the first step, it would slow the launch and lack the compiled code.
        if not state.term or time.monotonic() < self._start_at:
            return
        at_work = max(0, len(state.size.placed) - state.size.wanted)
        wanted = job.spare_hosts // job.cluster.hosts_per_replica - at_work
        for _ in range(wanted - len(state.spares)):
            taken = {devices for each in state.spares.values() for devices in each.device_ranges}
            if ranges := cluster.find_free(job.cluster.hosts_per_replica, except_for=taken):
                spare = start(ranges)
                state.spares[spare.id] = spare

    def take(self) -> Incarnation | None:
        """Returns the spare that is furthest along, with its hosts, if there is one."""
        for spare in sorted(self._state.spares.values(), key=lambda e: e.stage is Stage.STARTING):
            if self._cluster.claim(spare.device_ranges):
                return self._state.spares.pop(spare.id)
        return None

    def make_way(self, ranges: Sequence[DeviceRange] | None = None) -> None:
        """Ends the spares on any of these devices, or with None all of them."""
        for spare in list(self._state.spares.values()):
            if ranges is None or set(ranges).intersection(spare.device_ranges):
                self.end(spare)

    def end(self, spare: Incarnation) -> None:
        del self._state.spares[spare.id]
        self._cluster.send(spare, Kill(spare.id))

    def handle(
        self, spare: Incarnation, host: Host, message: InboxMessage, rank: int | None
    ) -> None:
        match message:
            case Started(pids):
                spare.pids[host.id] = pids
            case StoreAddress():
                self._cluster.forward(spare, message)
            case Ready() if rank == 0:
                spare.stage, self._delay = Stage.READY, _FIRST_DELAY
                names = [each.name for each in self._cluster.hosts_of(spare)]
                self._recorder.write(events.SpareReady(hosts=names))
            case Warned(text):
                self._recorder.write(events.Warning(text=text))
            case Exited(cause):
                self.end(spare)
                self._start_at = time.monotonic() + self._delay
                self._delay = min(2 * self._delay, _LONGEST_DELAY)
                if cause:
                    self._failed(host, cause)

    def _failed(self, host: Host, cause: ExitCause) -> None:
        """It is not held against the host: the job's own start-up may fail on every one."""
        text = f"the spare on {host.name} has failed: {cause.summary}"
        self._recorder.write(events.Warning(text=text))
        if cause.unkillable_pid:
            self._cluster.quarantine(host, f"SIGKILL does not end process {cause.unkillable_pid}")
        else:
            host.send(CheckHealth())

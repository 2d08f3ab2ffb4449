"""Tells the trainers which keepers hold their snapshots, and has those freed in the end."""

import time

from titan_elastic.controller.cluster import Cluster
from titan_elastic.ipc.agent_messages import ClearKeeper, Forward
from titan_elastic.ipc.journal import JobState
from titan_elastic.ipc.trainer_messages import UseKeepers

# Snapshots stay for this many seconds after a second replica has the state, in case it fails again.
_KEPT_SECONDS = 60.0


class Keepers:
    def __init__(self, state: JobState, cluster: Cluster) -> None:
        self._state, self._cluster = state, cluster
        # By incarnation and host, the last message.
        self._sent: dict[tuple[str, str], UseKeepers] = {}
        self._needed_at = time.monotonic()

    def free_unless_needed(self) -> None:
        state, now = self._state, time.monotonic()
        if len(state.staying_holders) < 2:
            self._needed_at = now
        elif now > self._needed_at + _KEPT_SECONDS:
            self._needed_at, state.snapshot_step = now, 0
            for host in self._cluster.hosts:
                if host.state.is_keeper_in_use:
                    host.send(ClearKeeper())

    def announce(self) -> None:
        """Tells each admitted incarnation of what has changed for it.

        A host's partner is the replica's next host. For a replica on one host it is another of the
        job's, at best a spare, where the replica would go on.
        """
        state, before, self._sent = self._state, self._sent, {}
        hosts = [each for each in state.hosts.values() if each.keeper]
        in_use = tuple(each.keeper for each in hosts if each.is_keeper_in_use)
        busy = {host_id for each in state.incarnations.values() for host_id in each.host_ids}
        others = sorted(hosts, key=lambda each: (bool(each.retirement), each.id in busy))[:2]
        for incarnation in state.admitted:
            own = self._cluster.hosts_of(incarnation)
            for index, host in enumerate(own):
                if not host.state.keeper:
                    continue
                choices = [own[(index + 1) % len(own)].state, *others]
                partner = next((each.keeper for each in choices if each.id != host.id), "")
                message = UseKeepers(host.state.keeper, partner, in_use, state.spoiled_term)
                self._sent[incarnation.id, host.id] = message
                if before.get((incarnation.id, host.id)) != message:
                    host.send(Forward(incarnation.id, message))

"""Keeps a job at its size: starts replicas where there is room, and retires those too many."""

from titan_elastic.controller.incarnation import Stage
from titan_elastic.controller.placement import Placement
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.replicas import Replicas
from titan_elastic.controller.services import Services
from titan_elastic.ipc.trainer_messages import Resize
from titan_elastic.job import events
from titan_elastic.protocol.messages import MAX_REPLICAS, Roster


class Scaler:
    """Brings the replicas in line with `JobSize`, and tells the quorum and the log of changes."""

    def __init__(
        self, replicas: Replicas, placement: Placement, services: Services, recorder: Recorder
    ) -> None:
        self._replicas = replicas
        self._size = size = replicas.size
        self._placement = placement
        self._services = services
        self._recorder = recorder
        self._logged = size.wanted, size.expected
        services.roster = Roster(revision=0, wanted=size.wanted, numbers=size.wanted)
        replicas.on_vacated = self.adjust

    def adopt(self, roster: Roster) -> None:
        """Takes up the size that an earlier controller has logged and announced."""
        self._services.roster, expected = roster, self._size.expected
        self._logged = roster.wanted, expected
        self._replicas.restart_policy.replicas = len(expected)
        self._replicas.warm_up_policy.replicas = len(expected)

    def scale(self, wanted: int) -> None:
        """Sets the number of regular replicas."""
        self._size.wanted = wanted
        self.adjust()

    def adjust(self, vacated: int | None = None) -> None:
        """Does what is possible now. `vacated` is a replica that has just left its devices."""
        if self._replicas.is_ending:
            return
        size, job = self._size, self._replicas.job
        size.max_extras = self._max_extras()
        starts = {}
        for replica in size.to_start(first=vacated):
            if (ranges := self._placement.take(job.cluster.hosts_per_replica)) is None:
                break
            size.placed.add(replica)
            starts[replica] = ranges
        self._update_roster()
        self._retire_surplus()
        self._log_change()
        for replica, ranges in starts.items():
            self._replicas.start(replica, ranges)
        self._placement.release_surplus()

    def _max_extras(self) -> int:
        """Returns how many replicas the spare hosts may run.

        Only as many hosts work as `spare_hosts` asks for, or scaling down would free none.
        """
        job = self._replicas.job
        # Under `shrink` a missing replica's slots are left out, so no other can stand in for it.
        if job.shrink or not job.is_resizable:
            return 0
        with_work = min(job.units, MAX_REPLICAS) - self._size.wanted
        return max(0, min(job.spare_hosts // job.cluster.hosts_per_replica, with_work))

    def _update_roster(self) -> None:
        old, wanted = self._services.roster, self._size.wanted
        numbers = max(old.numbers, wanted, max(self._size.placed, default=0) + 1)
        if (wanted, numbers) == (old.wanted, old.numbers):
            return
        self._services.roster = roster = Roster(old.revision + 1, wanted, numbers)
        # These come first, so that nobody waits for a new number. A used one has its notice
        # already, or else an incarnation that may hold the state.
        for replica in range(old.numbers, numbers):
            self._services.post_death_notice(replica)
        for incarnation in self._replicas.incarnations.values():
            if incarnation.stage is Stage.ADMITTED:
                incarnation.send(Resize(roster))

    def _retire_surplus(self) -> None:
        """Has the surplus replicas leave, as soon as the state is safe without them (promise 7)."""
        if not (surplus := set(self._size.surplus)):
            return
        holders = sorted(
            holder.replica
            for holder in self._replicas.staying_holders()
            if not self._replicas.is_on_retiring_host(holder)
        )
        is_safe = not surplus.issuperset(holders)
        # Until then some of them keep the state. The rest make room for those that are to get it.
        kept = set() if is_safe else set(holders[: self._size.wanted]) or surplus
        running = {each.replica: each for each in self._replicas.incarnations.values()}
        for replica in sorted(surplus):
            incarnation = running.get(replica)
            if incarnation and not incarnation.is_leaving:
                if incarnation.stage is Stage.ADMITTED and replica in kept:
                    continue
                self._replicas.ask_to_leave(incarnation)
            self._size.retiring.add(replica)

    def _log_change(self) -> None:
        wanted, expected = self._size.wanted, self._size.expected
        if (wanted, expected) == self._logged:
            return
        for replica in set(expected).difference(self._logged[1]):
            self._replicas.count_as_new(replica)
        self._logged = wanted, expected
        self._replicas.restart_policy.replicas = len(expected)
        self._replicas.warm_up_policy.replicas = len(expected)
        self._recorder.write(events.Resized(wanted=wanted, replicas=expected))

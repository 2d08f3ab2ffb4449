"""What the controller does to replicas: starts as many as are wanted, admits and ends them."""

import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from titan_elastic.controller.cluster import Cluster
from titan_elastic.controller.host import Host
from titan_elastic.controller.keepers import Keepers
from titan_elastic.controller.log_tail import log_path, spare_log_path
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.services import Services
from titan_elastic.controller.spares import Spares
from titan_elastic.ipc.agent_messages import (
    Kill,
    MoveLogs,
    PrepareTrainers,
    SendSignal,
    StartKeeper,
    StartRanks,
)
from titan_elastic.ipc.child_messages import RankAssignment
from titan_elastic.ipc.journal import DeviceRange, Incarnation, JobState, Retirement, Stage
from titan_elastic.ipc.trainer_messages import (
    Admit,
    InjectFaults,
    PeerAdmitted,
    PeerLost,
    Resize,
    SaveNow,
)
from titan_elastic.job import events
from titan_elastic.job.faults import ScheduledFault
from titan_elastic.job.spec import JobSpec, LaunchSpec
from titan_elastic.policy.restarts import RestartPolicy, WarmUpPolicy
from titan_elastic.protocol.messages import MAX_REPLICAS, Roster


class Replicas:
    """Gives the replicas their commands. The supervisor hears what comes of them."""

    def __init__(
        self,
        state: JobState,
        cluster: Cluster,
        launch: LaunchSpec,
        services: Services,
        recorder: Recorder,
        show_logs: Callable[[list[int]], None],
    ) -> None:
        """`show_logs` has the console follow the logs of these replicas too."""
        expected = state.size.expected
        self.restart_policy = RestartPolicy(len(expected))
        self.warm_up_policy = WarmUpPolicy(len(expected), state.job.units, state.job.shrink)
        self.spares = Spares(state, cluster, recorder)
        self.keepers = Keepers(state, cluster)
        self._state = state
        self._cluster = cluster
        self._launch = replace(launch, ranks=state.job.ranks)
        self._services = services
        self._recorder = recorder
        self._show_logs = show_logs
        # An earlier controller may have given out ids that it had yet to write down.
        prefix = f"{state.launch_id}-{state.epoch}" if state.is_adopted else state.launch_id
        self._ids = (f"{prefix}.{number}" for number in count(1))
        self._logged_size = state.size.wanted, expected
        self._requested_save = 0

    @property
    def ranks_per_host(self) -> int:
        return self._state.job.ranks // self._state.job.cluster.hosts_per_replica

    def set_job(self, job: JobSpec) -> None:
        """Takes the first host's layout, since the controller's own host may have no GPUs."""
        self._state.set_job(job)
        self.warm_up_policy = WarmUpPolicy(self._state.size.wanted, job.units, job.shrink)
        self._launch = replace(self._launch, ranks=job.ranks)

    # Starting and scaling.

    def scale(self, wanted: int) -> None:
        """Sets the number of regular replicas."""
        self._state.size.wanted = wanted
        self.adjust()

    def adjust(self, vacated: Incarnation | None = None) -> None:
        """Starts and retires what it can now. `vacated` has just left its devices."""
        self.keepers.free_unless_needed()
        self.keepers.announce()
        if self._state.outcome:
            return
        size = self._state.size
        size.max_extras = self._max_extras()
        starts = {}
        for replica in size.to_start(first=vacated.replica if vacated else None):
            last = vacated.device_ranges if vacated and vacated.replica == replica else []
            if not (place := self._find_place(last)):
                break
            size.placed.add(replica)
            starts[replica] = place
        self._update_roster()
        self._retire_surplus()
        self._log_change()
        for replica, place in starts.items():
            self._start(replica, place)
        self._cluster.release_surplus()
        self.spares.adjust(lambda ranges: self._start_ranks(None, ranges))

    def start_to_save(self) -> bool:
        """Starts a replica of a job that is ending, if there are hosts. It saves and leaves."""
        if ranges := self._cluster.take_any(self._state.job.cluster.hosts_per_replica):
            self._start(0, ranges)
            self._cluster.write_journal()
        return ranges is not None

    def start_keeper(self, host: Host) -> None:
        if self._state.job.takes_snapshots:
            host.send(StartKeeper(host.address, self._launch.secret))

    def log_start(self, incarnation: Incarnation) -> None:
        """Logs a replica's start, if all its hosts have their processes."""
        hosts = self._cluster.hosts_of(incarnation)
        if len(incarnation.pids) == len(hosts):
            self._recorder.write(
                events.ReplicaStarted(
                    replica=incarnation.replica,
                    pids=[pid for each in hosts for pid in incarnation.pids[each.id]],
                    hosts=[each.name for each in hosts],
                )
            )

    def prepare_trainers(self, hosts: list[Host]) -> None:
        """Has each host keep warm processes waiting, enough for one more start of a replica."""
        for host in hosts:
            host.send(PrepareTrainers(self._launch, self.ranks_per_host))

    def _find_place(self, last: list[DeviceRange]) -> Incarnation | list[DeviceRange] | None:
        """Takes devices or a spare for a replica, which has just left the devices `last`.

        While peers train on it stays there, since only an audit on those vouches for their work.
        """
        if last and self._state.staying_holders and self._cluster.claim(last):
            return last
        return self.spares.take() or self._cluster.take(self._state.job.cluster.hosts_per_replica)

    def _start(self, replica: int, place: Incarnation | list[DeviceRange]) -> None:
        """Starts a replica on these devices, or makes a spare that replica."""
        state = self._state
        if replica in state.ever_started:
            state.restarts += 1
        state.ever_started.add(replica)
        if not isinstance(place, Incarnation):
            self.spares.make_way(place)
            incarnation = self._start_ranks(replica, place)
            state.incarnations[incarnation.id] = incarnation
            return
        place.replica, state.incarnations[place.id] = replica, place
        for host, ranks in self._ranks_by_host(place):
            host.send(MoveLogs(place.id, tuple(self._log(replica, host, each) for each in ranks)))
        self.log_start(place)
        if place.stage is Stage.READY:
            self._services.withdraw_death_notice(replica, place.id)

    def _start_ranks(self, replica: int | None, ranges: list[DeviceRange]) -> Incarnation:
        """With no `replica` they are a spare's, which has the time for a warm-up in any case."""
        state, is_spare = self._state, replica is None
        number = state.roster.numbers if replica is None else replica
        incarnation = Incarnation(number, next(self._ids), ranges)
        for (host, ranks), devices in zip(self._ranks_by_host(incarnation), ranges, strict=True):
            assignments = tuple(
                RankAssignment(
                    replica=number,
                    rank=rank,
                    device=devices.first_device + rank - ranks.start,
                    host=host.address,
                    log=self._log(replica, host, rank),
                    incarnation_id=incarnation.id,
                    committed_term=state.term,
                    cold_slot_seconds=0.0 if is_spare else self.warm_up_policy.assumed_cold_seconds,
                    roster=state.roster,
                )
                for rank in ranks
            )
            host.send(StartRanks(incarnation.id, self._launch, assignments, report_heartbeats=True))
        return incarnation

    def _ranks_by_host(self, incarnation: Incarnation) -> list[tuple[Host, range]]:
        size = self.ranks_per_host
        hosts = enumerate(self._cluster.hosts_of(incarnation))
        return [(host, range(index * size, (index + 1) * size)) for index, host in hosts]

    def _log(self, replica: int | None, host: Host, rank: int) -> str:
        run_dir = Path(self._state.job.run_dir)
        if replica is None:
            return str(spare_log_path(run_dir, host.name, rank))
        return str(log_path(run_dir, replica, rank))

    def _max_extras(self) -> int:
        """Returns how many replicas the spare hosts may run.

        Only as many hosts work as `spare_hosts` asks for, or scaling down would free none.
        """
        job = self._state.job
        # Under `shrink` a missing replica's slots are left out, so no other can stand in for it.
        if job.shrink or not job.is_resizable:
            return 0
        with_work = min(job.units, MAX_REPLICAS) - self._state.size.wanted
        return max(0, min(job.spare_hosts // job.cluster.hosts_per_replica, with_work))

    def _update_roster(self) -> None:
        old, wanted = self._state.roster, self._state.size.wanted
        numbers = max(old.numbers, wanted, max(self._state.size.placed, default=0) + 1)
        if (wanted, numbers) == (old.wanted, old.numbers):
            return
        self._state.roster = roster = Roster(old.revision + 1, wanted, numbers)
        # These come first, so that nobody waits for a new number. A used one has its notice
        # already, or else an incarnation that may hold the state.
        for replica in range(old.numbers, numbers):
            self._services.post_death_notice(replica)
        for incarnation in self._state.admitted:
            self._cluster.forward(incarnation, Resize(roster))

    def _retire_surplus(self) -> None:
        """Has the surplus replicas leave, as soon as the state is safe without them (promise 7)."""
        if not (surplus := set(self._state.size.surplus)):
            return
        holders = sorted(
            holder.replica
            for holder in self._state.staying_holders
            if not self._retirements(holder)
        )
        is_safe = not surplus.issuperset(holders)
        # Until then some of them keep the state. The rest make room for those that are to get it.
        kept = set() if is_safe else set(holders[: self._state.size.wanted]) or surplus
        running = {each.replica: each for each in self._state.incarnations.values()}
        for replica in sorted(surplus):
            incarnation = running.get(replica)
            if incarnation and not incarnation.is_leaving:
                if incarnation.stage is Stage.ADMITTED and replica in kept:
                    continue
                self.ask_to_leave(incarnation)
            self._state.size.retiring.add(replica)

    def _log_change(self) -> None:
        wanted, expected = self._state.size.wanted, self._state.size.expected
        if (wanted, expected) == self._logged_size:
            return
        for replica in set(expected).difference(self._logged_size[1]):
            # The number is used anew, so its next start is no restart and no return.
            self._state.ever_started.discard(replica)
            self._state.out_since.pop(replica, None)
        self._logged_size = wanted, expected
        self.restart_policy.replicas = len(expected)
        self.warm_up_policy.replicas = len(expected)
        self._show_logs(expected)
        self._recorder.write(events.Resized(wanted=wanted, replicas=expected))

    # Joining and leaving the quorum.

    def go_on_without_laggards(self) -> None:
        """Tells the replicas that are ready that those still starting hold no state."""
        for incarnation in self._state.incarnations.values():
            if incarnation.stage is Stage.STARTING:
                self._services.post_death_notice(incarnation.replica)

    def admit(self, incarnation: Incarnation) -> None:
        """Lets an incarnation join the quorum."""
        incarnation.stage = Stage.ADMITTED
        # A successor reads the journal after it has begun its epoch. So it hears of each replica
        # that may train, or else this controller hears of it first.
        self._cluster.write_journal()
        self._cluster.step_down_if_replaced(look_now=True)
        self._send_faults(incarnation, self._state.drill.values())
        if self._state.roster.revision:  # It may have changed since the incarnation's start.
            self._cluster.forward(incarnation, Resize(self._state.roster))
        if self._requested_save:
            self._cluster.forward(incarnation, SaveNow(self._requested_save))
        for peer in self._state.admitted:
            if peer is not incarnation:
                self._cluster.forward(peer, PeerAdmitted())
        self.keepers.announce()
        if self._state.outcome:
            self.ask_to_leave(incarnation)
        self._cluster.forward(incarnation, Admit(incarnation.replica, self._state.term))

    def ask_to_leave(self, incarnation: Incarnation) -> None:
        """Has an incarnation leave at a step boundary, or kills it if it holds no state yet."""
        incarnation.is_leaving = True
        if incarnation.stage is Stage.ADMITTED:
            self._cluster.send(incarnation, SendSignal(incarnation.id, signal.SIGTERM))
        elif not incarnation.has_ended:
            self._cluster.send(incarnation, Kill(incarnation.id))

    def move_off_retiring_hosts(self, seconds_to_leave: float) -> None:
        """Asks those on retiring hosts to leave, once the state is safe and they are to go.

        One whose deadline is only that many seconds away leaves in any case, and saves if it must.
        """
        state = self._state
        if state.outcome:  # All are leaving, or else one is starting in order to save.
            return
        staying = [each for each in state.incarnations.values() if not each.is_leaving]
        # How many more hosts the job has than it needs, if nobody else leaves.
        room = self._cluster.usable_hosts + sum(len(self._retirements(each)) for each in staying)
        room -= state.size.wanted * state.job.cluster.hosts_per_replica
        for incarnation in staying:
            if not (retirements := self._retirements(incarnation)):
                continue
            deadline = min(each.deadline or math.inf for each in retirements)
            is_safe = incarnation.stage is not Stage.ADMITTED or any(
                each is not incarnation for each in state.staying_holders
            )
            is_only_replica = len(state.size.expected) == 1  # No other would come to copy it.
            is_wanted = room >= len(retirements) or not all(each.may_stay for each in retirements)
            if time.time() + seconds_to_leave >= deadline or (
                is_wanted and (is_safe or (is_only_replica and deadline < math.inf))
            ):
                room -= len(retirements)
                self.ask_to_leave(incarnation)

    def remove_from_quorum(self, incarnation: Incarnation) -> None:
        """Makes sure that no peer waits for an incarnation. Unless it has ended, it is killed."""
        if incarnation.stage is not Stage.OUT:
            incarnation.stage = Stage.OUT
            self._services.post_death_notice(incarnation.replica)
            self._kill_unless_ended(incarnation)

    def repeat_commands(self) -> None:
        """Sends again what may have been lost with the controller before."""
        state = self._state
        incarnations = state.incarnations.values()
        joined = {e.replica for e in incarnations if e.stage in (Stage.READY, Stage.ADMITTED)}
        for replica in set(range(state.roster.numbers)) - joined:
            self._services.post_death_notice(replica)
        for host in (each for each in self._cluster.hosts if not each.state.keeper):
            self.start_keeper(host)
        self.keepers.announce()
        for incarnation in incarnations:
            if incarnation.is_leaving:
                self.ask_to_leave(incarnation)
            if incarnation.stage is Stage.READY:
                self._services.withdraw_death_notice(incarnation.replica, incarnation.id)
            elif incarnation.stage is Stage.ADMITTED:
                self._cluster.forward(incarnation, Resize(state.roster))
                self._cluster.forward(incarnation, Admit(incarnation.replica, state.term))
            elif incarnation.stage is Stage.OUT:
                self._kill_unless_ended(incarnation)

    def _kill_unless_ended(self, incarnation: Incarnation) -> None:
        if not incarnation.has_ended:
            self._cluster.send(incarnation, Kill(incarnation.id))
            for peer in self._state.admitted:
                self._cluster.forward(peer, PeerLost(incarnation.id))

    def _retirements(self, incarnation: Incarnation) -> list[Retirement]:
        hosts = filter(self._cluster.has, self._cluster.hosts_of(incarnation))
        return [host.state.retirement for host in hosts if host.state.retirement]

    # What the operator asks of them.

    def request_save(self, step: int) -> None:
        """Has the replicas write a checkpoint of this step or a later one, unless they have one."""
        self._requested_save = step
        for incarnation in self._state.admitted:
            self._cluster.forward(incarnation, SaveNow(step))

    def inject(self, fault: ScheduledFault) -> None:
        """Adds a fault to the drill, under the next free number."""
        fault = dataclasses.replace(fault, number=self._state.next_fault_number)
        self._state.next_fault_number += 1
        self._state.drill[fault.number] = fault
        for incarnation in self._state.admitted:
            self._send_faults(incarnation, [fault])

    def _send_faults(self, incarnation: Incarnation, faults: Iterable[ScheduledFault]) -> None:
        own = tuple(
            fault
            for fault in faults
            if fault.replica == incarnation.replica or fault.kind == "bad_batch"
            if fault.kind != "lighthouse_kill"
        )
        if own:
            self._cluster.forward(incarnation, InjectFaults(own))

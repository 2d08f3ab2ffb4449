"""Hears all that happens to a job, in one queue, and acts on it until the job ends."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from signal import Signals

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.commands import Commands
from titan_elastic.controller.hang_monitor import HangMonitor
from titan_elastic.controller.host_connector import HostConnector
from titan_elastic.controller.incarnation import Incarnation, Stage
from titan_elastic.controller.outcome import Outcome, SaveStatus
from titan_elastic.controller.placement import Placement
from titan_elastic.controller.recorder import Recorder
from titan_elastic.controller.replicas import Replicas
from titan_elastic.controller.services import LIGHTHOUSE, METRICS, Services
from titan_elastic.ipc import requests
from titan_elastic.ipc.channel import Message
from titan_elastic.job import events
from titan_elastic.policy.hangs import Phase, wait_for_laggards
from titan_elastic.policy.host_health import Stragglers

# How long the other processes get to exit once a replica has finished the job.
_FINISH_GRACE = 60.0
# How long the last replica on a preempted host stays, for another to copy its state.
_HANDOVER_PATIENCE = 15.0
# With this many hosts unfit and none fit, the fault is the job's.
_UNFIT_HOSTS = 3


class Supervisor:
    def __init__(
        self,
        local: AgentClient,
        pool: HostConnector | None,
        order: Message,
        job: Message,
        record: Recorder,
    ) -> None:
        self._local, self._pool = local, pool
        self._order, self._job = order, job
        self._record = record
        self._run_dir = Path(job["run_dir"])
        self._fleet = Placement(pool, record, job["fewest"])
        self._helpers = Services(local, order, self._run_dir, record, self._later)
        self._replicas = Replicas(order, job, self._fleet, self._helpers, record, self._later)
        self._watch = HangMonitor(job["hang_timeout"], self._replicas, record)
        self._stragglers = Stragglers()
        self._has_layout = pool is None
        self._already_finished = self._abandoned = False
        # Whether the next signal stops the job without saving.
        self._is_impatient = False
        self._last_detail = ""
        self._outcome: Outcome | None = None
        self.saves = SaveStatus()
        self._may_end_unsaved = False

    @property
    def restarts(self) -> int:
        return self._replicas.restarts

    async def run(self) -> Outcome:
        helpers, job = self._helpers, self._job
        helpers.start(LIGHTHOUSE)
        if self._pool:  # Hosts come one by one, and training need not wait for the last.
            for replica in range(job["group_size"]):
                helpers.call_vacant(replica)
        else:
            self._fleet.add(self._local, job["group_size"], job["ranks"])
            self._replicas.place()
        if job["writes_metrics"]:
            helpers.start(METRICS)
        self._look_around()
        await self._handle_while(lambda: bool(self._replicas.lives) or not self._outcome)
        helpers.finish_metrics()
        self._later(_FINISH_GRACE, self._abandon)
        await self._handle_while(lambda: METRICS in helpers.running)
        assert self._outcome
        if not job["saves"]:
            return self._outcome
        # Every ending passes through here, so none that is unsaved counts as a success.
        return self.saves.judge(self._outcome, self._record.step, Path(self._job["checkpoint_dir"]))

    async def _handle_while(self, condition: Callable[[], bool]) -> None:
        while condition() and not self._abandoned:
            event = await self._local.inbox.get()
            self._record.happened_at = event.pop("at", None)
            if life := self._replicas.lives.get(event["name"]):
                self._from_replica(life, event)
            elif event["name"] in self._helpers.running:
                self._from_helper(event["name"], event)
            elif event["name"] is None:
                self._from_elsewhere(event)

    def _later(self, seconds: float, call: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later(seconds, lambda: self._local.post("timer", call=call))

    def _abandon(self) -> None:
        self._abandoned = True

    def _end(self, outcome: Outcome) -> None:
        self._outcome, self._replicas.ending = outcome, True
        self._is_impatient |= outcome.name != "stopped"
        for life in self._replicas.lives.values():
            self._replicas.ask_to_leave(life)  # Even a failed job saves what it has.

    def _stop(self, signal: Signals | None = None) -> None:
        """On request the exit code is 0, or a scheduler would start the job again."""
        if not self._outcome:
            self._record.write(events.Stopping(signal=signal.name if signal else None))
            self._end(Outcome("stopped", 128 + signal if signal else 0))

    def _stop_on_request(self, without_checkpoint: bool) -> None:
        self._may_end_unsaved |= without_checkpoint
        self._stop()
        self._abandoned |= self._may_end_unsaved and bool(self.saves.error)

    def _fail(self, reason: str, detail: str = "") -> None:
        if not self._outcome or self._outcome.name == "stopped":
            self._end(Outcome("failed", 1, reason, detail))

    def _from_elsewhere(self, event: Message) -> None:
        host = event.get("host", self._local)
        match event["type"]:
            case "timer":
                event["call"]()
            case "signal" if self._is_impatient:
                self._abandon()
            case "signal":
                self._is_impatient = True
                self._stop(Signals(event["number"]))
            case "agent_lost" if host is self._local:
                self._outcome = self._outcome or Outcome("failed", 1, event["reason"])
                self._outcome.orphans = True
                self._abandon()
            case "agent_lost" | "host_lost":
                cause = event.get("cause") or event["reason"]
                self._fleet.lose(host, cause)
                for life, exit_cause in self._replicas.host_lost(host, cause, event.get("age", 0)):
                    self._exited(life, host, exit_cause)
            case "host_ready":
                self._host_ready(host, event["job"])
            case "host_unfit":
                self._host_unfit(event["host_name"], event["reason"])
            case "health":
                if event["problem"] and host is self._local:
                    self._record.write(events.Warning(text=event["problem"]))
                elif event["problem"]:
                    self._fleet.quarantine(host, event["problem"])
                self._replicas.health_checked(host)
            case "preempted":
                self._fleet.retire(host, "preempted", avoid=False)
                patience = _HANDOVER_PATIENCE * (self._job["group_size"] > 1)
                for life in self._replicas.on(host):
                    self._later(patience, partial(self._replicas.ask_to_leave, life))
                self._replicas.move_off_retiring_hosts()
            case "notice":
                self._record.write(events.Warning(text=event["text"]))
            case "cluster_failed" | "ousted":
                self._fail(event["reason"])

    def _host_ready(self, host: AgentClient, job: Message) -> None:
        if not self._has_layout:
            self._has_layout, self._job = True, job
            self._replicas.lay_out(job)
            self._record.write(events.Layout(ranks=job["ranks"], description=job["description"]))
            for warning in job["warnings"]:
                self._record.write(events.Warning(text=warning))
        self._fleet.add(host, berths=1, ranks=0)
        if job["traits"] != self._job["traits"]:
            reason = f"it has {job['traits']}, but the job began with {self._job['traits']}"
            self._fleet.quarantine(host, reason)
            return
        self._record.write(events.HostJoined(host=host.name))
        self._replicas.warm_spares([host])
        self._replicas.place()

    def _host_unfit(self, name: str, reason: str) -> None:
        assert self._pool
        self._record.write(events.Quarantined(host=name, reason=reason))
        if not self._has_layout and len(self._pool.barred) >= min(_UNFIT_HOSTS, self._job["count"]):
            self._fail(f"no host can run this job: {reason}")

    def _look_around(self) -> None:
        self._later(requests.POLL_INTERVAL, self._look_around)
        with contextlib.suppress(OSError, ValueError):  # Withdrawn, or the disk is full.
            operator = Commands(
                self._job, self._fleet, self._replicas, self._record.step, self._stop_on_request
            )
            requests.serve(self._run_dir, operator.obey)
        self._record.refresh()
        self._replicas.move_off_retiring_hosts()
        listed = self._job["hosts"]
        if self._pool and listed and len(listed) - len(self._pool.barred) < self._job["fewest"]:
            self._fail("too many of the listed hosts are quarantined to go on")

    def _from_helper(self, name: str, event: Message) -> None:
        match event["type"]:
            case "started":
                self._record.write(events.ProcessStarted(process=name, pid=event["pids"][0]))
            case "warning":
                self._record.write(events.Warning(text=event["text"]))
            case "cleared":
                life = self._replicas.lives.get(event["token"])
                if life and life.stage is Stage.READY and not life.leaving:
                    self._replicas.admit(life)
            case "pulses":
                self._watch.hear_helper(name, event)
            case "exited":
                self._watch.forget(name)
                self._helpers.running.remove(name)
                needed = self._replicas.lives or not self._outcome
                cause = event["cause"]
                if (
                    cause
                    and needed
                    and not self._helpers.failed(name, cause)
                    and name == LIGHTHOUSE
                ):
                    self._fail("the lighthouse keeps failing", cause["detail"])

    def _from_replica(self, life: Incarnation, event: Message) -> None:
        record, replica, kind = self._record, life.replica, event["type"]
        self._follow_the_state(life, event)
        match kind:
            case "started":
                self._stragglers.forget(replica)
                self._replicas.started(life, event["host"], event["pids"])
            case "store":
                life.tell("store", address=event["address"], port=event["port"])
            case "ready" if event["rank"] == 0 and life.stage is Stage.STARTING:
                life.stage = Stage.READY
                self._replicas.warm_ups.cold_slot(event["cold_slot_seconds"])
                self._helpers.clear(replica, life.token)
                self._started_up(time.monotonic() - life.started_at)
            case "pulses":
                self._watch.hear(life, event)
            case "took":
                self._watch.past.add(Phase(event["phase"]), event["seconds"])
            case "commit":
                self._committed(life, event)
            case "metrics" if record.is_new(event["step"], event["values"]):
                self._helpers.log(event["step"], record.with_own_metrics(event["values"]))
            case "injected":
                life.drilled = True
                self._injected(event["number"], event["step"])
            case "waiting":
                record.waiting(event["reason"])
            case "restored":
                self._helpers.resumed |= event["step"] > 0
                self._already_finished, self.saves.step = event["finished"], event["step"] or None
                record.write(
                    events.Restored(replica=replica, step=event["step"], finished=event["finished"])
                )
                record.go_back_to(event["step"])
            case "not_finite":
                record.write(
                    events.NotFinite(replica=replica, step=event["step"], slot=event["slot"])
                )
            case "corrupt":
                record.write(
                    events.Corrupt(replica=replica, step=event["step"], majority=event["majority"])
                )
            case "healed":
                record.write(
                    events.Healed(
                        replica=replica,
                        step=event["step"],
                        donors=event["donors"],
                        seconds=event["seconds"],
                        overlapped=event["overlapped"],
                    )
                )
            case "regroup":
                record.write(
                    events.Regroup(replica=replica, step=event["step"], cause=event["cause"])
                )
            case "checkpoint":
                self.saves.step, self.saves.error = event["step"], ""
                record.write(
                    events.Checkpoint(
                        replica=replica,
                        step=event["step"],
                        seconds=event["seconds"],
                        fenced=event["fenced"],
                    )
                )
            case "checkpoint_failed":
                # A try every few seconds must not flood the log and the console.
                if (event["step"], event["cause"]) != (self.saves.failed_step, self.saves.error):
                    record.write(
                        events.CheckpointFailed(
                            replica=replica,
                            step=event["step"],
                            cause=event["cause"],
                            final=event["final"],
                        )
                    )
                self.saves.failed_step, self.saves.error = event["step"], event["cause"]
                self._abandoned |= self._may_end_unsaved
            case "warning":
                record.write(events.Warning(text=event["text"]))
            case "failed":
                self._fail(event["reason"], self._last_detail)
            case "ended":
                self._ended(life, event)
            case "down":
                self._replicas.vacate(life)
            case "exited":
                self._exited(life, event["host"], event["cause"])

    def _started_up(self, seconds: float) -> None:
        if self._watch.past.of(Phase.START) is None and not self._pool:
            wait = wait_for_laggards(self._job["hang_timeout"], seconds)
            self._later(wait, self._replicas.start_without_laggards)
        self._watch.past.add(Phase.START, seconds)

    def _follow_the_state(self, life: Incarnation, event: Message) -> None:
        """Notes where the state is, in memory and on disk. That decides who may be put down."""
        match event["type"]:
            case "commit":
                life.holds(event["step"], event["previous_step"])
            case "healed":
                life.holds(event["step"], event["step"])
            case "corrupt":
                life.holds(0, 0)
            case "restored":
                life.holds(event["step"], event["step"])
                self._watch.saved(event["step"])
            case "checkpoint":
                self._watch.saved(event["step"])
                self._watch.past.add(Phase.CHECKPOINT, event["seconds"])
                self._replicas.policy.saved()

    def _committed(self, life: Incarnation, commit: Message) -> None:
        replicas, step = self._replicas, commit["step"]
        self._last_detail = ""
        self._record.commit(
            life.replica,
            events.Step(
                step=step,
                term=commit["term"],
                lineage=commit["lineage"],
                loss=commit["loss"],
                tokens=commit["tokens"],
                replicas=commit["replicas"],
                slots=commit["slots"],
            ),
            commit["previous_step"],
        )
        replicas.policy.committed(life.replica, step)
        for fault in list(replicas.faults.values()):
            if fault["kind"] == "lighthouse_kill" and fault["step"] <= step:
                self._injected(fault["number"], step)
                self._helpers.kill_lighthouse()
        if not life.has_committed:
            # Only now, so that warming the spares does not slow this replica's own start.
            life.has_committed = True
            replicas.warm_spares(life.hosts)
        replicas.holders = commit["replicas"]
        if commit["slot_seconds"]:
            replicas.warm_ups.slot(commit["slot_seconds"])
            self._judge_speed(life, commit["slot_seconds"])

    def _judge_speed(self, life: Incarnation, seconds: float) -> None:
        if not (slower := self._stragglers.add(life.replica, seconds)):
            return
        if not life.reported_slow:
            life.reported_slow = True
            self._record.write(events.Slow(replica=life.replica, times=round(slower, 2)))
        if self._fleet.spares >= len(life.hosts):
            for host in life.hosts:
                self._fleet.quarantine(host, f"its replica was {slower:.1f} times slower")

    def _injected(self, number: int, step: int) -> None:
        if fault := self._replicas.faults.pop(number, None):
            self._record.write(
                events.Injected(
                    number=number,
                    kind=fault["kind"],
                    step=step,
                    replica=fault["replica"],
                    rank=fault["rank"],
                    phase=fault["phase"],
                    seconds=fault["seconds"],
                )
            )

    def _ended(self, life: Incarnation, event: Message) -> None:
        life.ended = True
        self._replicas.vacate(life)
        if event["finished"]:
            self.saves.error = event["save_error"]
        if event["finished"] and (not self._outcome or self._outcome.name == "stopped"):
            self._end(Outcome("finished", 0))
            self._later(_FINISH_GRACE, self._abandon)
        if self._outcome and event["finished"] and not self._already_finished:
            self._outcome.checksum = self._outcome.checksum or event["checksum"]

    def _exited(self, life: Incarnation, host: AgentClient, cause: Message | None) -> None:
        if cause and cause["kind"] != "communicator":
            self._last_detail = cause["detail"]
        if cause and cause["kind"] == "hang":
            hang = f"replica {life.replica} was {cause['summary']}"
            self._last_detail = f"{hang}\n{cause['detail']}"
            if self._outcome and life.step > (self.saves.step or 0):
                self.saves.error = hang  # Until another replica has saved.
        final = self._replicas.exited(life, host, cause)
        if life.token not in self._replicas.lives:
            self._watch.forget(life.token)
        if final and final["kind"] == "hang":
            self._fail(f"the same hang keeps coming back: {final['summary']}", final["detail"])
        elif final:
            self._fail("the same failure keeps coming back:", final["detail"] or final["summary"])

"""Groups the failures in a launch's events into incidents, one for each thing that went wrong.

One cause often makes several events. When a replica is killed, for example, the transfers of its
peers fail too. Such a follow-up failure, or a repeat of the first, is called an echo.
"""

from dataclasses import dataclass, field

from msgspec import UNSET

from titan_elastic.job import events
from titan_elastic.report.goodput import TimeAccount, TimeAccounts

# An incident's kind is one of these, or else the `kind` of its fault.
_ABSENT = "absent"
_BAD_NUMBERS = "bad numbers"
_COMMUNICATOR = "communicator"
_CORRUPTION = "corruption"
_USER_CODE = "user code"
KINDS = (
    *(_ABSENT, _BAD_NUMBERS, _COMMUNICATOR, _CORRUPTION, _USER_CODE),
    *("exit", "hang", "host lost", "out of memory", "signal", "wrong result"),
)
# A returning replica's first steps are slow and hold up the others, so they count to the incident.
_SETTLING_STEPS = 2


@dataclass(eq=False)
class Incident:
    """One thing that went wrong, with its echoes."""

    account: TimeAccount
    """The time that it has affected."""
    time: float
    """When the failure happened, in Unix seconds."""
    step: int
    """The last committed step before it."""
    cause: str
    """What happened, in one line."""
    replicas: list[int]
    """The replicas that it hit, beginning with the one that failed first."""
    rank: int | None = None
    """The rank that failed first, if that is known."""
    host: str | None = None
    """The host on which it began, if that is known."""
    detail: str = ""
    """A traceback or a stack dump."""
    location: str | None = None
    """Where the exception was raised, as FILE:LINE, if there was one."""
    log: str | None = None
    """The path of the failed process's log, if that is known."""
    is_drill: bool = False
    """Whether an injected fault caused it."""
    echoes: int = 0
    """The number of failures that it stands for besides the first."""
    detect_seconds: float | None = None
    """The seconds from the failure until it was logged, if that is known."""
    regroup_seconds: float | None = None
    """The seconds from the failure until the next commit. None until then."""
    rejoin_seconds: float | None = None
    """The seconds from the failure until the last of its replicas was back. None until then."""
    out: set[int] = field(default_factory=set)
    """Those of its replicas that are not back yet."""
    steps_to_settle: int = 0
    """For how many more commits it is charged although all are back."""
    awaits_cause: bool = False
    """Whether it is an absence that a later fault may explain."""

    @property
    def kind(self) -> str:
        return self.account.cause


class Incidents:
    """The incidents of one launch. An incident is open for as long as it costs time."""

    def __init__(self, accounts: TimeAccounts) -> None:
        self.all: list[Incident] = []
        self._accounts = accounts
        self._open: list[Incident] = []
        # The targets of injected faults that have caused no incident yet. None is the lighthouse.
        self._drill_targets: set[int | None] = set()
        # The first sign of a failed transfer since the last commit.
        self._failed_transfer: events.Regroup | events.Injected | None = None

    @property
    def open_accounts(self) -> list[TimeAccount]:
        return [incident.account for incident in self._open]

    def on_injected(self, event: events.Injected) -> None:
        if event.kind == "abort":  # Otherwise the first peer to notice would be blamed.
            self._failed_transfer = event
        if event.kind != "slow":
            self._drill_targets.add(None if event.kind == "lighthouse_kill" else event.replica)

    def on_fault(self, event: events.Fault) -> None:
        kind = _USER_CODE if event.kind == "exception" else event.kind
        replica, cause = event.replica, event.cause
        if replica is None:
            cause = f"the {event.process}: {cause}"
        elif self._add_as_echo(kind, cause, replica, is_out=True):
            return
        delay = None if event.detect_seconds is UNSET else event.detect_seconds
        incident = self._begin(
            kind, cause, event.time, event.step, replica, is_out=True, detect_seconds=delay
        )
        incident.host, incident.detail = event.host, event.detail
        incident.location, incident.log = event.location or None, event.log or None
        incident.rank = None if replica is None else event.rank

    def on_not_finite(self, event: events.NotFinite) -> None:
        cause = f"slot {event.slot} of step {event.step} was not finite"
        if not self._add_as_echo(_BAD_NUMBERS, cause, event.replica, is_out=False):
            last_step = event.step - 1
            self._begin(_BAD_NUMBERS, cause, event.time, last_step, event.replica, is_out=False)

    def on_corrupt(self, event: events.Corrupt) -> None:
        cause = "its state failed the checksum vote"
        if not event.majority:
            cause = "the replicas' checksums differ, with no majority to say which is right"
        if not self._add_as_echo(_CORRUPTION, cause, event.replica, is_out=True):
            self._begin(_CORRUPTION, cause, event.time, event.step, event.replica, is_out=True)

    def on_regroup(self, event: events.Regroup) -> None:
        """Remembers a failed transfer. It is usually an echo, but often arrives before its cause.

        So it becomes an incident only if nothing else explains it by the next commit.
        """
        self._failed_transfer = self._failed_transfer or event

    def on_replica_started(self, replica: int) -> None:
        """Notes that a fault from now on is the new incarnation's, and explains no absence."""
        for incident in self._open:
            if replica in incident.out:
                incident.awaits_cause = False

    def on_spare_lost(self, event: events.HostLost, step: int) -> None:
        if not any(incident.host == event.host for incident in self._open):
            cause = f"spare host {event.host} was lost: {event.cause}"
            incident = self._begin("host lost", cause, event.time, step, None, is_out=False)
            incident.host = event.host

    def on_commit(
        self, time: float, previous_time: float, previous_step: int, missing: set[int]
    ) -> list[TimeAccount]:
        """Returns the accounts to charge with the time since the previous commit.

        `missing` are the replicas that were in the previous commit and are not in this one.
        """
        for replica in missing.difference(*(incident.out for incident in self._open)):
            cause = "it left the quorum without failing: it was moved, paused or cut off"
            self._begin(_ABSENT, cause, previous_time, previous_step, replica, is_out=True)
        if self._failed_transfer:
            self._judge_failed_transfer(self._failed_transfer, previous_step)
            self._failed_transfer = None
        accounts = self.open_accounts
        for incident in self._open:
            if incident.regroup_seconds is None:
                incident.regroup_seconds = time - incident.time
            incident.steps_to_settle -= 1
        self._open = [each for each in self._open if each.out or each.steps_to_settle > 0]
        return accounts

    def on_replica_back(self, replica: int, time: float) -> None:
        for incident in self._open:
            if replica in incident.out:
                incident.out.remove(replica)
                if not incident.out:
                    incident.rejoin_seconds = time - incident.time
                    incident.steps_to_settle = _SETTLING_STEPS

    def on_replica_retired(self, replica: int) -> None:
        """Stops waiting for the return of a replica that the job no longer counts on."""
        for incident in self._open:
            if replica in incident.out:
                incident.out.remove(replica)
                if not incident.out:
                    incident.steps_to_settle = _SETTLING_STEPS

    def _judge_failed_transfer(self, event: events.Regroup | events.Injected, step: int) -> None:
        """Begins an incident for a failed transfer, unless another incident explains it."""
        if not any(each.out or each.regroup_seconds is None for each in self._open):
            cause = "its group was torn down in mid-exchange"
            if isinstance(event, events.Regroup):
                cause = event.cause
            self._begin(_COMMUNICATOR, cause, event.time, step, event.replica, is_out=False)
        if isinstance(event, events.Injected):
            self._drill_targets.discard(event.replica)

    def _add_as_echo(self, kind: str, cause: str, replica: int, is_out: bool) -> bool:
        """Adds a failure to an incident since the last commit, and returns whether one fitted."""
        for earlier in self._open:
            # The first two kinds word the same trouble differently on each replica.
            is_repeat = kind == earlier.kind and (
                kind in ("out of memory", _BAD_NUMBERS)
                or (kind in (_USER_CODE, _CORRUPTION) and cause == earlier.cause)
            )
            is_consequence = kind == _COMMUNICATOR and earlier.out
            if earlier.regroup_seconds is None and (is_repeat or is_consequence):
                earlier.echoes += 1
                if is_out:
                    earlier.out.add(replica)
                if replica not in earlier.replicas:
                    earlier.replicas.append(replica)
                self._drill_targets.discard(replica)
                return True
        return False

    def _begin(
        self,
        kind: str,
        cause: str,
        logged_at: float,
        step: int,
        replica: int | None,
        *,
        is_out: bool,
        detect_seconds: float | None = None,
    ) -> Incident:
        """Returns a new incident, or the replica's open absence, which this failure explains.

        `is_out` says that the replica takes no part in training until it is healed.
        """
        failed_at = logged_at - (detect_seconds or 0)
        # The others go on without a frozen replica before it is known to have hung.
        absences = (each for each in self._open if each.awaits_cause and replica in each.out)
        if incident := next(absences, None):
            resumed_at = incident.time + (incident.regroup_seconds or 0)
            incident.account.cause, incident.cause = kind, cause
            if detect_seconds and failed_at < resumed_at:
                incident.time = failed_at
            incident.regroup_seconds = resumed_at - incident.time
        else:
            replicas = [] if replica is None else [replica]
            incident = Incident(self._accounts.open(kind), failed_at, step, cause, replicas)
            self.all.append(incident)
            self._open.append(incident)
        incident.detect_seconds = None if detect_seconds is None else logged_at - incident.time
        if is_out and replica is not None:
            incident.out.add(replica)
        incident.awaits_cause = kind == _ABSENT
        if kind != _ABSENT and replica in self._drill_targets:
            self._drill_targets.remove(replica)
            incident.is_drill = True
        return incident

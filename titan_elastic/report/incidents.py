"""Turns faults and their echoes into one entry for each thing that went wrong."""

from dataclasses import dataclass, field

from titan_elastic.job.event_file import RawEvent
from titan_elastic.report.goodput import Account, Accounts

ABSENT = "absent"
_COMMUNICATOR = "communicator"
_BAD_NUMBERS = "bad numbers"
_KINDS = {"exception": "user code"}
# A replica's first steps are slow, and the others wait for them.
_SETTLING_STEPS = 2


@dataclass(eq=False)
class Incident:
    account: Account
    time: float
    step: int
    cause: str
    # The one that failed first comes first.
    replicas: list[int]
    rank: int | None = None
    host: str | None = None
    detail: str = ""
    is_drill: bool = False
    # Failures that it stands for besides the first.
    echoes: int = 0
    # Seconds from the failure until it was logged, a step was committed, and all were back.
    detect: float | None = None
    regroup: float | None = None
    rejoin: float | None = None
    out: set[int] = field(default_factory=set)
    steps_to_settle: int = 0
    # An absence whose cause may yet be logged.
    may_be_a_fault: bool = False

    @property
    def kind(self) -> str:
        return self.account.cause


class Incidents:
    def __init__(self, accounts: Accounts) -> None:
        self.all: list[Incident] = []
        self._accounts = accounts
        self._open: list[Incident] = []
        self._drilled: set[int | None] = set()
        self._failed_transfer: RawEvent | None = None

    @property
    def open_accounts(self) -> list[Account]:
        return [incident.account for incident in self._open]

    def drill(self, event: RawEvent) -> None:
        if event["kind"] == "abort":  # Or the first peer to notice would be blamed.
            self._failed_transfer = event | {"cause": "its group was torn down in mid-exchange"}
        if event["kind"] != "slow":
            self._drilled.add(None if event["kind"] == "lighthouse_kill" else event["replica"])

    def fault(self, event: RawEvent) -> None:
        kind, replica = _KINDS.get(event["kind"]) or event["kind"], event["replica"]
        cause = (
            event["cause"] if replica is not None else f"the {event['process']}: {event['cause']}"
        )
        if not self._absorb(kind, cause, replica, is_out=True):
            incident = self._begin(kind, event, event["step"], cause, is_out=True)
            incident.host, incident.detail = event.get("host"), event["detail"]
            incident.rank = None if replica is None else event["rank"]

    def not_finite(self, event: RawEvent) -> None:
        cause = f"slot {event['slot']} of step {event['step']} was not finite"
        if not self._absorb(_BAD_NUMBERS, cause, event["replica"], is_out=False):
            self._begin(_BAD_NUMBERS, event, event["step"] - 1, cause, is_out=False)

    def corrupt(self, event: RawEvent) -> None:
        cause = "its state failed the checksum vote"
        if not event["majority"]:
            cause = "the replicas' checksums differ, with no majority to say which is right"
        if not self._absorb("corruption", cause, event["replica"], is_out=True):
            self._begin("corruption", event, event["step"], cause, is_out=True)

    def restarted(self, replica: int) -> None:
        for incident in self._open:
            incident.may_be_a_fault &= replica not in incident.out

    def spare_lost(self, event: RawEvent, step: int) -> None:
        cause = f"spare host {event['host']} was lost: {event['cause']}"
        if not any(incident.host == event["host"] for incident in self._open):
            self._begin("host lost", event, step, cause, is_out=False).host = event["host"]

    def transfer_failed(self, event: RawEvent) -> None:
        """Usually an echo, and often the first thing to be heard."""
        self._failed_transfer = self._failed_transfer or event

    def commit(self, event: RawEvent, since: float, step: int, missing: set[int]) -> list[Account]:
        """Returns what to charge the time to `since` the commit of `step`."""
        for replica in missing.difference(*(incident.out for incident in self._open)):
            cause = "it left the quorum without failing: it was moved, paused or cut off"
            self._begin(ABSENT, {"time": since, "replica": replica}, step, cause, is_out=True)
        failed, self._failed_transfer = self._failed_transfer, None
        if failed and not any(i.out or i.regroup is None for i in self._open):
            self._begin(_COMMUNICATOR, failed, step, failed["cause"], is_out=False)
        if failed and failed["type"] == "injected":
            self._drilled.discard(failed["replica"])
        accounts = self.open_accounts
        for incident in self._open:
            if incident.regroup is None:
                incident.regroup = event["time"] - incident.time
            incident.steps_to_settle -= 1
        self._open = [i for i in self._open if i.out or i.steps_to_settle > 0]
        return accounts

    def back(self, replica: int, time: float) -> None:
        for incident in self._open:
            if replica in incident.out:
                incident.out.remove(replica)
                if not incident.out:
                    incident.rejoin = time - incident.time
                    incident.steps_to_settle = _SETTLING_STEPS

    def _absorb(self, kind: str, cause: str, replica: int | None, is_out: bool) -> bool:
        """Adds an echo or a repeat to the incident since the last commit that it belongs to."""
        for earlier in self._open if replica is not None else ():
            # These two word the same trouble differently on each replica.
            is_alike = kind in ("out of memory", _BAD_NUMBERS) or (
                kind in ("user code", "corruption") and cause == earlier.cause
            )
            is_echo = kind == _COMMUNICATOR and earlier.out
            if earlier.regroup is None and (is_echo or (is_alike and kind == earlier.kind)):
                assert replica is not None
                earlier.echoes += 1
                earlier.out.update([replica] * is_out)
                earlier.replicas += [replica] * (replica not in earlier.replicas)
                self._drilled.discard(replica)
                return True
        return False

    def _begin(self, kind: str, event: RawEvent, step: int, cause: str, is_out: bool) -> Incident:
        replica, detect = event.get("replica"), event.get("detect_seconds")
        replicas, time = [] if replica is None else [replica], event["time"] - (detect or 0)
        # The others go on without a frozen replica before it is known to have hung.
        incident = next((i for i in self._open if i.may_be_a_fault and replica in i.out), None)
        if incident:
            resumed = incident.time + (incident.regroup or 0)
            incident.account.cause, incident.cause = kind, cause
            incident.time = time if detect and time < resumed else incident.time
            incident.regroup = resumed - incident.time
        else:
            incident = Incident(self._accounts.open(kind), time, step, cause, replicas)
            self.all.append(incident)
            self._open.append(incident)
        incident.detect = None if detect is None else event["time"] - incident.time
        incident.out.update(replicas * is_out)
        incident.may_be_a_fault = kind == ABSENT
        if kind != ABSENT and replica in self._drilled:
            self._drilled.remove(replica)
            incident.is_drill = True
        return incident

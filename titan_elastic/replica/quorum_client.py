"""A replica's line to torchft's lighthouse. Only rank 0 has one."""

import base64
import contextlib
import http.client
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Future, wait
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist
from torchft._torchft import LighthouseClient

from titan_elastic.config import ConfigError
from titan_elastic.protocol.messages import DeathNotice, Report, Round
from titan_elastic.replica.comm.signing import sign, verify
from titan_elastic.replica.comm.store import open_store
from titan_elastic.replica.identity import ReplicaIdentity

_HEARTBEAT_INTERVAL = 0.1
_CONTACT_PATIENCE = 30.0
_STORE_TIMEOUT = timedelta(seconds=10)
_CONNECT_TIMEOUT = timedelta(seconds=300)
# Long, because a request that is given up may still be counted, and then peers wait for us.
_ROUND_TIMEOUT = timedelta(seconds=300)

_logger = logging.getLogger(__name__)


def seat_name(replica: int) -> str:
    """The same for every life of a replica, so that no dead name is waited for."""
    return f"titan_elastic_{replica}"


def signed_entry(secret: str, entry: dict[str, Any]) -> dict[str, Any]:
    sealed = sign(secret, "quorum", json.dumps(entry).encode())
    return {"is_replica": "member" in entry, "sealed": base64.b64encode(sealed).decode()}


def _opened_entry(secret: str, data: Any) -> dict[str, Any]:
    """Empty if it is not from this run."""
    try:
        return dict(json.loads(verify(secret, "quorum", base64.b64decode(data["sealed"])) or "{}"))
    except (KeyError, TypeError, ValueError):
        return {}


def read_round(answer: dict[str, Any]) -> Round:
    entries = answer["entries"]
    reports = [Report.from_json(entry["member"]) for entry in entries if "member" in entry]
    return Round(
        quorum_id=answer["quorum_id"],
        reports=tuple(sorted(reports, key=lambda report: report.replica)),
        vacancies=tuple(DeathNotice(**entry["vacancy"]) for entry in entries if "vacancy" in entry),
    )


def store_of(answer: dict[str, Any], member: Report) -> str:
    """Returns the address of the store that a member of the round has opened."""
    by_token = {e["member"]["token"]: e["address"] for e in answer["entries"] if "member" in e}
    return str(by_token[member.token])


def _unless_given_up(request: Callable[[], Any], should_give_up: Callable[[], bool]) -> Any:
    """Makes the request on a thread, since nothing wakes it if the lighthouse is cut off."""
    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="round", daemon=True).start()
    while not wait([answer], _HEARTBEAT_INTERVAL).done:
        if should_give_up():
            raise TimeoutError("this replica is leaving, and cannot wait any longer")
    return answer.result()


class _Tether:
    """A connection that cannot outlive the lighthouse, as the client's own silently does.

    Quorum ids start again with each lighthouse, so they compare only while this holds.
    """

    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=5)

    def attach(self) -> None:
        if self._connection.sock is None:
            self._connection.connect()

    def holds(self) -> bool:
        try:
            self._connection.request("HEAD", "/")
            self._connection.getresponse().read()
        except (OSError, http.client.HTTPException):
            self._connection.close()
            return False
        return True


class QuorumClient:
    def __init__(
        self, identity: ReplicaIdentity, settings: Mapping[str, str], lost: Set[str]
    ) -> None:
        """`lost` has the tokens that the controller has given up, and may grow at any time."""
        address, host = identity.lighthouse, identity.host
        self._name = seat_name(identity.replica)
        self._secret = identity.secret
        self._lost = lost
        self._last_tokens: list[str] = []
        self._store = open_store(host)
        # Not in every report, where it would weigh on each round. Only a refused replica asks.
        sealed = sign(identity.secret, "settings", json.dumps(settings).encode())
        self._store.set("settings", base64.b64encode(sealed).decode())
        self._store_address = f"{host}:{self._store.port}"
        self._client = LighthouseClient(address, _CONNECT_TIMEOUT)
        self._tether = _Tether(address)
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._reachable = True
        # When the lighthouse last answered a heartbeat.
        self.last_contact = time.monotonic()

    def meet(self, report: Report, should_give_up: Callable[[], bool]) -> dict[str, Any] | None:
        """Returns the round that holds `report`, as JSON, or None if there was none."""
        if self._heart.ident is None:
            self.last_contact = time.monotonic()
            self._heart.start()
        entry = {
            "member": asdict(report),
            "address": self._store_address,
            # A replica that was given up may still run. Naming it here shuts it out for all.
            "revoked": [token for token in self._last_tokens if token in self._lost],
        }
        step, data = report.mark.step if report.mark else 0, signed_entry(self._secret, entry)
        try:
            self._tether.attach()
            request = partial(self._client.quorum, self._name, _ROUND_TIMEOUT, step=step, data=data)
            quorum = _unless_given_up(request, should_give_up)
        except (OSError, RuntimeError) as error:
            if self._reachable:
                _logger.warning("No answer from the lighthouse; trying on: %s", error)
            self._reachable = False
            time.sleep(0.02)
            return None
        self._reachable = True
        same_lighthouse = self._tether.holds()
        entries = [_opened_entry(self._secret, member.data) for member in quorum.participants]
        # The first release calls its entries "report". It passes over ours, which it cannot read.
        if not report.mark and any(entry.get("report", {}).get("mark") for entry in entries):
            raise ConfigError("the job's replicas run an earlier release of titan-elastic")
        reports = [entry["member"] for entry in entries if "member" in entry]
        self._last_tokens = [each["token"] for each in reports]
        revoked = {token for entry in entries for token in entry.pop("revoked", [])}
        if report.token in revoked:
            raise RuntimeError("the controller has given this replica up")
        entries = [e for e in entries if e and e.get("member", {}).get("token") not in revoked]
        # An older request under this name may have been answered in place of this one.
        if not any((r["token"], r["round"]) == (report.token, report.round) for r in reports):
            return None
        return {
            "quorum_id": quorum.quorum_id,
            "same_lighthouse": same_lighthouse,
            "entries": entries,
        }

    def settings_at(self, store_address: str) -> dict[str, str] | None:
        """Fetches another replica's settings from its store. Returns None if that fails."""
        host, _, port = store_address.rpartition(":")
        try:
            sealed = dist.TCPStore(host, int(port), timeout=_STORE_TIMEOUT).get("settings")
        except RuntimeError:
            return None
        text = verify(self._secret, "settings", base64.b64decode(sealed))
        return dict(json.loads(text)) if text else None

    def confirm_contact(self) -> None:
        """Raises OSError on a host that is cut off. A lighthouse that restarts is waited for."""
        deadline = time.monotonic() + _CONTACT_PATIENCE
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError, RuntimeError):
                return self._client.heartbeat(self._name, timedelta(seconds=1))
            time.sleep(_HEARTBEAT_INTERVAL)
        raise OSError("this host cannot reach the lighthouse")

    def close(self) -> None:
        self._closed.set()
        if self._heart.ident is not None:
            self._heart.join()

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_INTERVAL):
            with contextlib.suppress(TimeoutError, RuntimeError):
                self._client.heartbeat(self._name, timedelta(seconds=1))
                self.last_contact = time.monotonic()

"""A replica's connection to torchft's lighthouse, which holds the rounds. Only rank 0 has one.

The protocol rests on three behaviours of the lighthouse, which tests/services/test_lighthouse.py
checks because torchft does not document them:

- All members of a quorum get the same answer, with each member's `data` as it was sent.
- The quorum id stays the same while the members do, and goes up by exactly one when they change.
- A quorum waits for each member of the previous one whose heartbeats still arrive.
"""

import base64
import contextlib
import http.client
import json
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist
from msgspec import Struct
from torchft.coordination import LighthouseClient

from titan_elastic.config import ConfigError
from titan_elastic.ipc import quorum_entries
from titan_elastic.ipc.quorum_entries import QuorumEntry
from titan_elastic.ipc.signing import sign, verify
from titan_elastic.protocol.messages import Report, Round
from titan_elastic.replica.comm.store import open_store
from titan_elastic.replica.identity import ReplicaIdentity

_HEARTBEAT_INTERVAL = 0.1
_HEARTBEAT_TIMEOUT = timedelta(seconds=1)
_RETRY_INTERVAL = 0.02
# The seconds for which `confirm_contact` waits for a lighthouse that may be restarting.
_CONTACT_TIMEOUT = 30.0
_STORE_TIMEOUT = timedelta(seconds=10)
_CONNECT_TIMEOUT = timedelta(seconds=300)
# It is long because the lighthouse may count a request that was given up. Peers then wait for us.
_ROUND_TIMEOUT = timedelta(seconds=300)

_logger = logging.getLogger(__name__)


class Answer(Struct, frozen=True):
    """A round as one replica has received it. Rank 0 passes it on to the other ranks."""

    round: Round
    # Whether the lighthouse is the same process as for this replica's previous answer.
    is_same_lighthouse: bool


def _call_unless_given_up(request: Callable[[], Any], should_give_up: Callable[[], bool]) -> Any:
    """Makes the request on a thread, because nothing can wake it if the lighthouse is cut off."""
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


class _RestartDetector:
    """Notices that the lighthouse has restarted, by keeping a plain connection open to it.

    Quorum ids start again with each lighthouse, and torchft's client reconnects without a sign.
    """

    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=5)

    def connect(self) -> None:
        """Call before a request. It leaves a connection that has been made as it is."""
        if self._connection.sock is None:
            self._connection.connect()

    def is_same_lighthouse(self) -> bool:
        """Returns whether the connection still works. If not, `connect` makes a new one."""
        try:
            self._connection.request("HEAD", "/")
            self._connection.getresponse().read()
        except (OSError, http.client.HTTPException):
            self._connection.close()
            return False
        return True


class QuorumClient:
    """Sends a replica's reports and heartbeats to the lighthouse, and serves its store."""

    def __init__(
        self, identity: ReplicaIdentity, config_summary: Mapping[str, str], lost_peers: Set[str]
    ) -> None:
        """`lost_peers` are the incarnations that the controller has given up. It may grow."""
        self._name = quorum_entries.participant_name(identity.replica)
        self._secret = identity.secret
        self._lost_peers = lost_peers
        self._last_members: list[str] = []
        self._store = open_store(identity.host)
        self.store_address = f"{identity.host}:{self._store.port}"
        # Reports carry only its digest. A replica that is refused fetches the whole from here.
        signed = sign(self._secret, "settings", json.dumps(config_summary).encode())
        self._store.set("settings", base64.b64encode(signed).decode())
        self._client = LighthouseClient(identity.lighthouse, _CONNECT_TIMEOUT)
        self._restart_detector = _RestartDetector(identity.lighthouse)
        # Stays set until an `Answer` has carried it, because not every answer is passed on.
        self._lighthouse_has_changed = False
        self._closed = threading.Event()
        self._heartbeats = threading.Thread(
            target=self._send_heartbeats, name="heartbeat", daemon=True
        )
        self._was_reachable = True
        # When the lighthouse last answered a heartbeat.
        self.last_contact = time.monotonic()

    def meet(self, report: Report, should_give_up: Callable[[], bool]) -> Answer | None:
        """Waits for the round that holds `report`. Returns None if the caller must report again.

        Raises RuntimeError if the controller has given this incarnation up.
        """
        if self._heartbeats.ident is None:
            self.last_contact = time.monotonic()
            self._heartbeats.start()
        if (quorum := self._request_quorum(report, should_give_up)) is None:
            return None
        if not self._restart_detector.is_same_lighthouse():
            self._lighthouse_has_changed = True
        entries = [quorum_entries.unpack(self._secret, each.data) for each in quorum.participants]
        round_ = self._read_round(quorum.quorum_id, entries, report)
        # The lighthouse may have answered an older request under this name in place of this one.
        own = report.incarnation_id, report.round_number
        if all((each.incarnation_id, each.round_number) != own for each in round_.reports):
            return None
        has_changed, self._lighthouse_has_changed = self._lighthouse_has_changed, False
        return Answer(round_, is_same_lighthouse=not has_changed)

    def fetch_config_summary(self, store_address: str) -> dict[str, str] | None:
        """Returns another replica's config summary, or None if its store cannot be read."""
        host, _, port = store_address.rpartition(":")
        try:
            signed = dist.TCPStore(host, int(port), timeout=_STORE_TIMEOUT).get("settings")
        except RuntimeError:
            return None
        text = verify(self._secret, "settings", base64.b64decode(signed))
        return dict(json.loads(text)) if text else None

    def confirm_contact(self) -> None:
        """Raises OSError on a host that is cut off. It waits for a lighthouse that restarts."""
        deadline = time.monotonic() + _CONTACT_TIMEOUT
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError, RuntimeError):
                return self._client.heartbeat(self._name, _HEARTBEAT_TIMEOUT)
            time.sleep(_HEARTBEAT_INTERVAL)
        raise OSError("this host cannot reach the lighthouse")

    def close(self) -> None:
        """Stops the heartbeats."""
        self._closed.set()
        if self._heartbeats.ident is not None:
            self._heartbeats.join()

    def _request_quorum(self, report: Report, should_give_up: Callable[[], bool]) -> Any:
        """Returns torchft's quorum, or None if the lighthouse did not answer."""
        revoked = tuple(each for each in self._last_members if each in self._lost_peers)
        data = quorum_entries.pack(self._secret, QuorumEntry(report=report, revoked=revoked))
        step = report.state_version.step if report.state_version else 0
        request = partial(self._client.quorum, self._name, _ROUND_TIMEOUT, step=step, data=data)
        try:
            self._restart_detector.connect()
            quorum = _call_unless_given_up(request, should_give_up)
        except (OSError, RuntimeError) as error:
            if self._was_reachable:
                _logger.warning("No answer from the lighthouse; trying on: %s", error)
            self._was_reachable = False
            time.sleep(_RETRY_INTERVAL)
            return None
        self._was_reachable = True
        return quorum

    def _read_round(self, quorum_id: int, entries: Sequence[QuorumEntry], own: Report) -> Round:
        """Returns the round that the entries make up, without the revoked incarnations."""
        if not own.state_version and any(entry.holds_state_of_earlier_release for entry in entries):
            raise ConfigError("the job's replicas run an earlier release of titan-elastic")
        reports = [entry.report for entry in entries if entry.report]
        self._last_members = [report.incarnation_id for report in reports]
        revoked = {incarnation_id for entry in entries for incarnation_id in entry.revoked}
        if own.incarnation_id in revoked:
            raise RuntimeError("the controller has given this replica up")
        reports = [report for report in reports if report.incarnation_id not in revoked]
        return Round(
            quorum_id,
            reports=tuple(sorted(reports, key=lambda report: report.replica)),
            death_notices=tuple(entry.death_notice for entry in entries if entry.death_notice),
        )

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(_HEARTBEAT_INTERVAL):
            with contextlib.suppress(TimeoutError, RuntimeError):
                self._client.heartbeat(self._name, _HEARTBEAT_TIMEOUT)
                self.last_contact = time.monotonic()

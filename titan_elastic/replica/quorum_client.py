"""A replica's connections to its rounds, at torchft's lighthouse and in the group. Only on rank 0.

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
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist
from msgspec import Struct
from torchft.coordination import LighthouseClient

from titan_elastic.compat import socket_keys
from titan_elastic.config import ConfigError
from titan_elastic.ipc import quorum_entries
from titan_elastic.ipc.quorum_entries import QuorumEntry
from titan_elastic.ipc.signing import sign, verify
from titan_elastic.job.epochs import TermRecordFile
from titan_elastic.protocol.messages import Report, Round, TermRecord
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica.comm.cross_replica import open_store
from titan_elastic.replica.context import ReplicaIdentity
from titan_elastic.replica.group_rounds import GroupRounds
from titan_elastic.replica.requests import Request

# It is short because a lighthouse that is yet to listen does not refuse a client with a key.
_CONNECT_TIMEOUT = timedelta(seconds=0.5)
_HEARTBEAT_TIMEOUT = timedelta(seconds=1)
# It is long because the lighthouse may count a request that was given up. Peers then wait for us.
_ROUND_TIMEOUT = timedelta(seconds=300)
_PLAIN_TIMEOUT = 5.0
_KEEPALIVE_SECONDS = 30
_HEARTBEAT_INTERVAL = 0.1
_RETRY_INTERVAL = 0.02
# The seconds for which a round in the group waits for a peer, before the lighthouse is asked.
_PATIENCE = 1.0
# The seconds for which `confirm_contact` waits for a lighthouse that may be restarting.
_CONTACT_TIMEOUT = 30.0
_RECORD_TIMEOUT = 5.0
_STORE_TIMEOUT = timedelta(seconds=10)

_logger = logging.getLogger(__name__)


class LighthouseConnection:
    """The connections to one lighthouse. On a cluster, each epoch has its own.

    It connects on first use. With no answer, a request raises an OSError or a RuntimeError.
    """

    def __init__(self, address: str, epoch: int) -> None:
        """`address` is http://HOST:PORT."""
        self.epoch = epoch
        self._address = address
        self._client: LighthouseClient | None = None
        self._connecting = threading.Lock()
        # Quorum ids start again with each lighthouse, and torchft's client reconnects without a
        # sign. So a plain connection is kept open, which breaks at a restart.
        self._plain = http.client.HTTPConnection(urlsplit(address).netloc)

    def heartbeat(self, name: str) -> None:
        self._connected().heartbeat(name, _HEARTBEAT_TIMEOUT)

    @property
    def has_hung_up(self) -> bool:
        """Returns whether the lighthouse of the last answer has gone. Any thread may ask."""
        if not (plain := self._plain.sock) or (descriptor := plain.fileno()) < 0:
            return False
        poll = select.poll()
        poll.register(descriptor, select.POLLRDHUP)
        return bool(poll.poll(0))

    def quorum(self, name: str, step: int, data: dict[str, Any]) -> tuple[Any, bool]:
        """Returns torchft's quorum, and whether the lighthouse is that of the previous answer."""
        if self._plain.sock is None:
            self._plain.sock = self._connect_plainly()
        quorum = self._connected().quorum(name, _ROUND_TIMEOUT, step=step, data=data)
        try:
            self._plain.request("HEAD", "/")
            self._plain.getresponse().read()
        except (OSError, http.client.HTTPException):
            self._plain.close()
            return quorum, False
        return quorum, True

    def _connect_plainly(self) -> socket.socket:
        found = socket.getaddrinfo(self._plain.host, self._plain.port, type=socket.SOCK_STREAM)
        for family, *_, address in found:
            plain = socket.socket(family)
            socket_keys.add_key(plain)
            # It is idle while the rounds are in the group, and a firewall might forget it.
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
            plain.settimeout(_CONNECT_TIMEOUT.total_seconds())
            if not plain.connect_ex(address):
                plain.settimeout(_PLAIN_TIMEOUT)
                return plain
            plain.close()
        raise ConnectionError(f"cannot connect to {self._address}")

    def _connected(self) -> LighthouseClient:
        with self._connecting:
            self._client = self._client or LighthouseClient(self._address, _CONNECT_TIMEOUT)
            return self._client


class ReceivedRound(Struct, frozen=True):
    """A round as one replica has received it. Rank 0 passes it on to the other ranks."""

    round: Round
    # Whether the lighthouse is the same process as for this replica's previous answer.
    is_same_lighthouse: bool = True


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
        self.group_rounds = GroupRounds(identity.secret, lost_peers)
        self._store = open_store(identity.host)
        self.store_address = f"{identity.host}:{self._store.port}"
        self.offer_config_summary(config_summary)
        self._lighthouse = LighthouseConnection(identity.lighthouse, epoch=0)
        self._record = TermRecordFile(Path(identity.journal_dir), identity.launch_id or "")
        self._answered_by: LighthouseConnection | None = None
        # Stays set until a `ReceivedRound` has carried it, since not every answer is passed on.
        self._lighthouse_has_changed = False
        self._closed = threading.Event()
        self._has_met = False
        self._heartbeats: list[threading.Thread] = []
        self._was_reachable = True
        self._has_met_stranger = False
        # When the lighthouse last answered a heartbeat.
        self.last_contact = time.monotonic()
        # Whether it is back after a silence, in which it may have restarted or met without us.
        self._is_visit_due = False

    @property
    def epoch(self) -> int:
        """The epoch of the lighthouse in use, or zero if the job is not on a cluster."""
        return self._lighthouse.epoch

    def take_place_of(self, replica: int) -> None:
        """Call before the first round."""
        self._name = quorum_entries.participant_name(replica)

    def use_lighthouse(self, address: str, epoch: int) -> None:
        """Leaves the present lighthouse for that of a later epoch. Any thread may call it."""
        self._lighthouse = LighthouseConnection(f"http://{address}", epoch)
        self.last_contact = time.monotonic()
        if self._has_met:
            self._start_heartbeats()
        self.group_rounds.wake()

    def replace_record(self, old: TermRecord, new: TermRecord) -> TermRecord:
        """See `TermRecordFile.replace`. It raises OSError if the file system hangs, too."""
        deadline = time.monotonic() + _RECORD_TIMEOUT
        request = Request(partial(self._record.replace, old, new))
        record: TermRecord = request.result(lambda: time.monotonic() > deadline)
        return record

    def meet_in_group(
        self, last: Quorum, report: Report, should_give_up: Callable[[], bool]
    ) -> ReceivedRound | None:
        """Waits for the round after that of `last`. Returns None if it is to be at the lighthouse.

        A slow peer is awaited here for as long as the lighthouse would not answer either.
        """
        deadline = time.monotonic() + _PATIENCE

        def is_overdue() -> bool:
            return self.last_contact > deadline or self.epoch != report.epoch or should_give_up()

        if self._is_visit_due:
            self.group_rounds.call_off(last)
        elif round_ := self.group_rounds.meet(last, report, is_overdue):
            return ReceivedRound(round_)
        return None

    def meet(self, report: Report, should_give_up: Callable[[], bool]) -> ReceivedRound | None:
        """Waits for the round that holds `report`. Returns None if the caller must report again.

        Raises RuntimeError if the controller has given this incarnation up.
        """
        if not self._has_met:
            self._has_met, self.last_contact = True, time.monotonic()
            self._start_heartbeats()
        if (quorum := self._request_quorum(report, should_give_up)) is None:
            return None
        self._is_visit_due = False
        entries = [quorum_entries.unpack(self._secret, each.data) for each in quorum.participants]
        self._warn_of_strangers(quorum.participants, entries)
        members = zip(quorum.participants, entries, strict=True)
        if not report.state_version and any(x.is_of_other_version and m.step for m, x in members):
            raise ConfigError("the job's replicas run another version of titan-elastic")
        round_ = self._read_round(quorum.quorum_id, entries, report)
        # The lighthouse may have answered an older request under this name in place of this one.
        own = report.incarnation_id, report.round_number
        if all((each.incarnation_id, each.round_number) != own for each in round_.reports):
            return None
        has_changed, self._lighthouse_has_changed = self._lighthouse_has_changed, False
        return ReceivedRound(round_, is_same_lighthouse=not has_changed)

    def offer_config_summary(self, summary: Mapping[str, str]) -> None:
        """Reports carry only its digest. A replica with another fetches the whole from here."""
        signed = sign(self._secret, "settings", json.dumps(summary).encode())
        self._store.set("settings", base64.b64encode(signed).decode())

    def fetch_config_summary(self, store_address: str) -> dict[str, str] | None:
        """Returns another replica's config summary, or None if its store cannot be read."""
        host, _, port = store_address.rpartition(":")
        socket_keys.expect_store("settings", store_address)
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
                return self._lighthouse.heartbeat(self._name)
            time.sleep(_HEARTBEAT_INTERVAL)
        raise OSError("this host cannot reach the lighthouse")

    def close(self) -> None:
        """Stops the heartbeats."""
        self._closed.set()
        for thread in self._heartbeats:
            thread.join()

    def _request_quorum(self, report: Report, should_give_up: Callable[[], bool]) -> Any:
        """Returns torchft's quorum, or None if the lighthouse did not answer."""
        revoked = tuple(each for each in self._last_members if each in self._lost_peers)
        data = quorum_entries.pack(self._secret, QuorumEntry(report=report, revoked=revoked))
        step = report.state_version.step if report.state_version else 0
        if (lighthouse := self._lighthouse).epoch != report.epoch:
            return None
        try:
            quorum, is_same = Request(partial(lighthouse.quorum, self._name, step, data)).result(
                lambda: lighthouse is not self._lighthouse or should_give_up()
            )
        except (OSError, RuntimeError) as error:
            if self._was_reachable:
                _logger.warning("No answer from the lighthouse; trying on: %s", error)
            self._was_reachable = False
            time.sleep(_RETRY_INTERVAL)
            return None
        self._was_reachable = True
        self._lighthouse_has_changed |= not is_same or self._answered_by not in (None, lighthouse)
        self._answered_by = lighthouse
        return quorum

    def _warn_of_strangers(self, members: Sequence[Any], entries: Sequence[QuorumEntry]) -> None:
        """Under torchrun, a replica with another secret would be waited for with no word of why."""
        for member, entry in zip(members, entries, strict=True):
            is_stranger = entry == QuorumEntry() and quorum_entries.is_from_replica(member.data)
            if is_stranger and not self._has_met_stranger:
                self._has_met_stranger = True
                _logger.warning(
                    "A replica at the lighthouse has another secret, and is ignored. "
                    "Give all replicas the same TITAN_ELASTIC_SECRET"
                )

    def _read_round(self, quorum_id: int, entries: Sequence[QuorumEntry], own: Report) -> Round:
        """Returns the round that the entries make up, without the revoked incarnations."""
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

    def _start_heartbeats(self) -> None:
        """Each lighthouse gets a thread, because that of the last may be stuck in a request."""
        lighthouse = self._lighthouse

        def send() -> None:
            while not self._closed.wait(_HEARTBEAT_INTERVAL) and lighthouse is self._lighthouse:
                has_restarted = lighthouse.has_hung_up
                with contextlib.suppress(TimeoutError, RuntimeError):
                    lighthouse.heartbeat(self._name)
                    before, self.last_contact = self.last_contact, time.monotonic()
                    if has_restarted or self.last_contact - before > _PATIENCE:
                        self._is_visit_due = True

        thread = threading.Thread(target=send, name="heartbeat", daemon=True)
        thread.start()
        self._heartbeats = [*filter(threading.Thread.is_alive, self._heartbeats), thread]

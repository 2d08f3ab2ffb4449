"""Holds a round among the members of a term, in the store at which their process group has met.

Each member adds its report. The last to come publishes them all, unless a member has called the
round off before. The store decides which was first, so all learn the same outcome. After a round
that was called off they go to the lighthouse, which tells a slow peer from a dead one.

A collective could not be called off, so each slow peer would cost the process group.
"""

import base64
import time
import zlib
from collections import deque
from collections.abc import Callable, Set
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from titan_elastic.compat import socket_keys
from titan_elastic.ipc import codec
from titan_elastic.ipc.signing import sign, verify
from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.messages import Report, Round
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica.requests import Request

_CONNECT_TIMEOUT = timedelta(seconds=2)
_ROUND_TIMEOUT = timedelta(seconds=300)
# The seconds that a member waits to hear whether it has called the round off in time.
_CALL_OFF_TIMEOUT = 1.0
_OFF = "off"
_MOST_CLEARED = 8
_PARTS = "reports", "count", "outcome"


class GroupRounds:
    """Rank 0's side of these rounds. Each is named after the one before, whose quorum is `last`."""

    def __init__(self, secret: str, lost_peers: Set[str]) -> None:
        self._secret, self._lost_peers = secret, lost_peers
        # A store's address and two connections: one waits for the outcome, and one calls it off.
        self._connections: tuple[str, Any, Any] | None = None
        # The names of the rounds whose keys may still be in the store.
        self._earlier: deque[str] = deque(maxlen=_MOST_CLEARED)
        self._request: Request | None = None

    def meet(self, last: Quorum, report: Report, is_overdue: Callable[[], bool]) -> Round | None:
        """Returns the round, or None if it was called off or its outcome cannot be had."""
        if len(last.members) == 1:
            return Round(None, (report,))
        if self._has_lost_a_peer(last):
            self.call_off(last)
            return None
        host, name, earlier = last.members[0], _name_after(last), list(self._earlier)
        self._earlier.append(name)

        def take_part() -> Any:
            store, _ = self._connect(host.store_address)
            reports, count, outcome = _keys(name)
            store.append(reports, self._seal(name, codec.encode(report)) + " ")
            if store.add(count, 1) < len(last.members):
                return store.get(outcome)
            published = store.compare_set(outcome, "", self._join(name, store.get(reports)))
            for key in (key for each in earlier for key in _keys(each)):
                store.delete_key(key)
            return published

        self._request = request = Request(take_part)
        try:
            try:
                outcome = request.result(lambda: self._has_lost_a_peer(last) or is_overdue())
            except TimeoutError:
                self.call_off(last)
                deadline = time.monotonic() + _CALL_OFF_TIMEOUT
                request.wake()
                outcome = request.result(
                    lambda: host.incarnation_id in self._lost_peers or time.monotonic() > deadline
                )
        except (OSError, RuntimeError):
            self._connections = None
            return None
        if round_ := self._read(name, outcome, last):  # The last to come has cleared the rest.
            self._earlier = deque([name], maxlen=_MOST_CLEARED)
        return round_

    def call_off(self, last: Quorum) -> None:
        """Sends the others to the lighthouse, unless all have come already. It does not wait."""
        host, name = last.members[0], _name_after(last)
        if len(last.members) > 1 and host.incarnation_id not in self._lost_peers:
            self._earlier.append(name)
            *_, outcome = _keys(name)
            Request(lambda: self._connect(host.store_address)[1].compare_set(outcome, "", _OFF))

    def wake(self) -> None:
        """Call when a peer is lost. Any thread may."""
        if request := self._request:
            request.wake()

    def _connect(self, address: str) -> tuple[Any, Any]:
        if not ((known := self._connections) and known[0] == address):
            socket_keys.expect_store("rounds", address)
            self._connections = known = (
                address,
                _open_connection(address),
                _open_connection(address),
            )
        return known[1:]

    def _has_lost_a_peer(self, last: Quorum) -> bool:
        return not self._lost_peers.isdisjoint(last.incarnation_ids)

    def _join(self, name: str, entries: bytes) -> str:
        """Returns the outcome for these reports. They are alike, and every member gets them all."""
        lines = (self._open(name, each) for each in entries.split())
        return self._seal((name, "all"), zlib.compress(b"".join(lines), level=1))

    def _read(self, name: str, outcome: bytes, last: Quorum) -> Round | None:
        if not (packed := self._open((name, "all"), outcome)):
            return None
        reports = [codec.decode(line, Report) for line in zlib.decompress(packed).splitlines()]
        reports.sort(key=lambda report: report.replica)
        is_whole = tuple(each.incarnation_id for each in reports) == last.incarnation_ids
        return Round(None, tuple(reports)) if is_whole else None

    def _seal(self, purpose: object, payload: bytes) -> str:
        return base64.b64encode(sign(self._secret, purpose, payload)).decode()

    def _open(self, purpose: object, sealed: bytes) -> bytes:
        """Returns nothing for what no member has sealed. Under torchrun anybody can write here."""
        try:
            return verify(self._secret, purpose, base64.b64decode(sealed)) or b""
        except ValueError:
            return b""


def _name_after(last: Quorum) -> str:
    return digest(last.group_name, [member.round_number for member in last.members])


def _keys(name: str) -> list[str]:
    return [f"round/{name}/{part}" for part in _PARTS]


def _open_connection(address: str) -> dist.Store:
    host, _, port = address.rpartition(":")
    store = dist.TCPStore(host, int(port), timeout=_CONNECT_TIMEOUT)
    store.set_timeout(_ROUND_TIMEOUT)
    return store

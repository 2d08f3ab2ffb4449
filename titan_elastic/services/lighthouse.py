"""The process that runs torchft's lighthouse and speaks in it for vacant places."""

import contextlib
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from torchft.coordination import LighthouseClient, LighthouseServer

from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.child_messages import (
    DeathNoticeWithdrawn,
    PostDeathNotice,
    RunLighthouse,
    WithdrawDeathNotice,
)
from titan_elastic.ipc.quorum_entries import QuorumEntry, is_from_replica, pack, participant_name
from titan_elastic.job.run_lock import Lock
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.messages import DeathNotice
from titan_elastic.replica.heartbeat import HeartbeatSender

# Only a silent loss waits this out; a death that the agent sees is answered for by a stand-in.
_HEARTBEAT_TIMEOUT_MS = 2000
# A replica that still sends heartbeats is waited for, however slow. Hangs are the agent's job.
_JOIN_TIMEOUT_MS = 10**10
_TICK_MS = 50
_LOCK_INTERVAL = 0.25
_STAND_IN_REQUEST = timedelta(milliseconds=50)


def _has_replicas(quorum: Any) -> bool:
    return any(is_from_replica(member.data) for member in quorum.participants)


def _outlast_replicas(client: LighthouseClient) -> None:
    """With the controller gone, they still need the lighthouse to agree on a last checkpoint."""
    while True:
        with contextlib.suppress(TimeoutError):  # Somebody with a heartbeat is busy.
            if not _has_replicas(client.quorum("observer", timedelta(seconds=1))):
                return


class _StandIn(threading.Thread):
    """Joins each round under a dead replica's name, since the lighthouse has no call to evict."""

    def __init__(self, client: LighthouseClient, secret: str, vacancy: DeathNotice) -> None:
        super().__init__(name="stand-in", daemon=True)
        self._client = client
        self._name = participant_name(vacancy.replica)
        self._data = pack(secret, QuorumEntry(death_notice=vacancy))
        self._dismissed = threading.Event()
        self.start()

    def run(self) -> None:
        while not self._dismissed.is_set():
            with contextlib.suppress(TimeoutError, RuntimeError):
                quorum = self._client.quorum(self._name, _STAND_IN_REQUEST, data=self._data)
                if not _has_replicas(quorum):
                    time.sleep(_STAND_IN_REQUEST.total_seconds())

    def dismiss(self) -> None:
        self._dismissed.set()
        self.join()


def _hold(lock: Lock) -> None:
    """Waits for the lock, and keeps it for the rest of this process's life.

    The trainers of a killed launch may still be saving, and its lighthouse outlives them.
    """

    def keep() -> None:
        while True:
            time.sleep(_LOCK_INTERVAL)
            lock.keep()

    with contextlib.suppress(OSError):  # Where no file can be made, none can be saved either.
        while not lock.take():
            time.sleep(_LOCK_INTERVAL)
    threading.Thread(target=keep, name="lock", daemon=True).start()


def serve(link: Channel, task: RunLighthouse) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    HeartbeatSender(link).switch(Phase.WAITING)
    _hold(Lock(Path(task.lock), link.warn))
    server = LighthouseServer(task.address, 1, _JOIN_TIMEOUT_MS, _TICK_MS, _HEARTBEAT_TIMEOUT_MS)
    client = LighthouseClient(f"http://{task.address}", timedelta(seconds=60))
    stand_ins: dict[int, _StandIn] = {}
    for message in link:
        assert isinstance(message, PostDeathNotice | WithdrawDeathNotice)
        replica = message.replica
        if replica in stand_ins:
            stand_ins.pop(replica).dismiss()
        if isinstance(message, PostDeathNotice):
            vacancy = DeathNotice(replica, message.committed_term)
            stand_ins[replica] = _StandIn(client, task.secret, vacancy)
        else:
            link.send(DeathNoticeWithdrawn(message.incarnation_id))
    _outlast_replicas(client)
    server.shutdown()

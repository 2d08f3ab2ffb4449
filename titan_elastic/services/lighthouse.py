"""The process that runs torchft's lighthouse, with a stand-in there for each dead replica."""

import contextlib
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from torchft.coordination import LighthouseClient, LighthouseServer

from titan_elastic.compat import socket_keys
from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.child_messages import (
    DeathNoticeWithdrawn,
    PostDeathNotice,
    RunLighthouse,
    WithdrawDeathNotice,
)
from titan_elastic.ipc.quorum_entries import QuorumEntry, is_from_replica, pack, participant_name
from titan_elastic.job import presence
from titan_elastic.job.presence import Presence
from titan_elastic.job.run_folder import Warn
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.messages import DeathNotice
from titan_elastic.replica.heartbeat import HeartbeatSender

# Only a host that falls silent costs this long. For a death that an agent sees, a stand-in answers.
_HEARTBEAT_TIMEOUT_MS = 2000
# A replica that still sends heartbeats is waited for, however slow. Others judge hangs.
_JOIN_TIMEOUT_MS = 10**10
_TICK_MS = 50
_RENEWAL_INTERVAL, _WATCH_SECONDS = 0.5, 3.0
_STAND_IN_REQUEST_TIMEOUT = timedelta(milliseconds=50)


def _has_replicas(quorum: Any) -> bool:
    return any(is_from_replica(member.data) for member in quorum.participants)


def _wait_until_replicas_are_gone(client: LighthouseClient) -> None:
    """Keeps serving after the controller has gone, so that replicas can agree on a final save."""
    while True:
        with contextlib.suppress(TimeoutError):  # A replica still sends heartbeats.
            if not _has_replicas(client.quorum("observer", timedelta(seconds=1))):
                return


class _StandIn(threading.Thread):
    """Joins each round under a dead replica's name, and brings its death notice.

    The lighthouse has no call to remove a participant, and would wait for its heartbeat to expire.
    """

    def __init__(self, client: LighthouseClient, secret: str, notice: DeathNotice) -> None:
        super().__init__(name="stand-in", daemon=True)
        self._client = client
        self._name = participant_name(notice.replica)
        self._data = pack(secret, QuorumEntry(death_notice=notice))
        self._dismissed = threading.Event()
        self.start()

    def run(self) -> None:
        while not self._dismissed.is_set():
            with contextlib.suppress(TimeoutError, RuntimeError):
                quorum = self._client.quorum(self._name, _STAND_IN_REQUEST_TIMEOUT, data=self._data)
                if not _has_replicas(quorum):
                    time.sleep(_STAND_IN_REQUEST_TIMEOUT.total_seconds())

    def dismiss(self) -> None:
        self._dismissed.set()
        self.join()


def _wait_for_earlier_launch(folder: Path, warn: Warn) -> None:
    """Returns once no other lighthouse lives, and shows that this one does until it exits.

    The trainers of a killed launch may still be saving. Their lighthouse exits after them, so this
    holds the next launch back until they are done.
    """

    def keep_renewing() -> None:
        own = Presence(folder, warn)
        while True:
            with contextlib.suppress(OSError):
                own.renew()
            time.sleep(_RENEWAL_INTERVAL)

    with contextlib.suppress(OSError):  # Where no file can be made, none can be saved either.
        while presence.is_any_alive(folder, signs := presence.read(folder), _WATCH_SECONDS):
            time.sleep(_RENEWAL_INTERVAL)
        presence.remove(folder, signs)
    threading.Thread(target=keep_renewing, name="presence", daemon=True).start()


def serve(channel: Channel, task: RunLighthouse) -> None:
    """Runs the lighthouse until the channel has closed and no replica is left."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    HeartbeatSender(channel).switch(Phase.WAITING)
    if task.presence_folder:
        _wait_for_earlier_launch(Path(task.presence_folder), channel.warn)
    socket_keys.use_secret(task.secret)
    server = LighthouseServer(task.address, 1, _JOIN_TIMEOUT_MS, _TICK_MS, _HEARTBEAT_TIMEOUT_MS)
    client = LighthouseClient(f"http://{task.address}", timedelta(seconds=60))
    for replica in task.expected:  # So the first to arrive wait a heartbeat timeout for the rest.
        client.heartbeat(participant_name(replica))
    stand_ins: dict[int, _StandIn] = {}
    for message in channel:
        assert isinstance(message, PostDeathNotice | WithdrawDeathNotice)
        replica = message.replica
        if replica in stand_ins:
            stand_ins.pop(replica).dismiss()
        if isinstance(message, PostDeathNotice):
            notice = DeathNotice(replica, message.committed_term, message.roster, task.epoch)
            stand_ins[replica] = _StandIn(client, task.secret, notice)
        else:
            channel.send(DeathNoticeWithdrawn(message.incarnation_id))
    _wait_until_replicas_are_gone(client)
    server.shutdown()

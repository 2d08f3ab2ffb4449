"""Holds what an agent has to tell the controller, and what a successor may need to hear again."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Collection

from msgspec.structs import replace

from titan_elastic.ipc.agent_messages import Heartbeats, Notification, NotificationBatch, Resumed
from titan_elastic.ipc.trainer_messages import Committed, Metrics

_POLL_SECONDS = 1.0
# A lost host takes with it what it has not yet flushed of the event log and of TensorBoard's file.
_KEPT_SECONDS = 60.0
# With no controller for more notifications than this, the oldest are dropped.
_MOST_KEPT = 500_000


class Notifications:
    """Use it on one event loop."""

    def __init__(self) -> None:
        # When a replica on this host has last committed a step, by `time.monotonic`.
        self.committed_at = 0.0
        self._unsent: deque[Notification] = deque(maxlen=_MOST_KEPT)
        self._sent: deque[Notification] = deque(maxlen=_MOST_KEPT)
        self._count = 0
        self._has_news = asyncio.Event()

    def add(self, notification: Notification) -> None:
        if isinstance(notification.message, Committed):
            self.committed_at = notification.at
        # A controller knows a step that it has logged already, so those need no number.
        if not isinstance(notification.message, Committed | Metrics | Heartbeats):
            self._count += 1
            notification = replace(notification, number=self._count)
        self._unsent.append(notification)
        self._has_news.set()

    async def take(self) -> NotificationBatch:
        """Returns all that is unsent. It waits only briefly, so an answer shows a living agent."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await self._has_news.wait()
        batch = tuple(self._unsent)
        self._unsent.clear()
        self._has_news.clear()
        # This poll shows that the controller has had the earlier batches, but not yet this one.
        newest = next((each.at for each in reversed(self._sent) if _is_commit(each)), 0.0)
        while self._sent and self._sent[0].at < newest - _KEPT_SECONDS:
            self._sent.popleft()
        self._sent += (each for each in batch if not isinstance(each.message, Heartbeats))
        return NotificationBatch(time.monotonic(), batch)

    def resume_after(
        self, number: int, running: Collection[str], admitted: Collection[str]
    ) -> None:
        """Queues the latest steps and all that follows that number again, behind a `Resumed`."""
        again = [
            each
            for each in (*self._sent, *self._unsent)
            if each.number > number or isinstance(each.message, Committed | Metrics)
        ]
        names = {*running, *(each.name for each in again if each.name and each.number)}
        resumed = Notification(Resumed(tuple(sorted(names)), tuple(admitted)), time.monotonic())
        self._sent.clear()
        self._unsent = deque([resumed, *again[1 - _MOST_KEPT :]], maxlen=_MOST_KEPT)
        self._has_news.set()


def _is_commit(notification: Notification) -> bool:
    return isinstance(notification.message, Committed)

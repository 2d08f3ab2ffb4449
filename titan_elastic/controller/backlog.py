"""Passes on what the agents of an adopted job have kept, in the order of the job's steps."""

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter

from titan_elastic.controller.agent_client import AgentClient
from titan_elastic.controller.inbox import Delivery, Inbox
from titan_elastic.ipc.trainer_messages import Committed, Metrics

# A term and a step.
_Position = tuple[int, int]


def hand_over(hosts: Sequence[AgentClient], inbox: Inbox) -> None:
    """Empties the hosts' own inboxes into the shared one, which they use from now on.

    Only the first report of a step is logged, and none after a later step's. So the host of a
    replica that was out for some steps must not be heard to its end before the others.
    """
    backlogs = []
    for host in hosts:
        deliveries = [host.inbox.get_nowait() for _ in range(host.inbox.qsize())]
        backlogs.append(_with_positions(deliveries))
        host.inbox = inbox
    for _, delivery in heapq.merge(*backlogs, key=itemgetter(0)):
        inbox.put_nowait(delivery)


def _with_positions(deliveries: Sequence[Delivery]) -> Iterator[tuple[_Position, Delivery]]:
    """Gives each the position of the commit before it. Metrics come just ahead of their commit."""
    messages = (each.message for each in deliveries)
    commits = iter([(each.term, each.step) for each in messages if isinstance(each, Committed)])
    last, upcoming = (0, 0), next(commits, (0, 0))
    for delivery in deliveries:
        if isinstance(delivery.message, Committed):
            last, upcoming = upcoming, next(commits, upcoming)
        yield upcoming if isinstance(delivery.message, Metrics) else last, delivery

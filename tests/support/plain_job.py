"""Runs replicas of `PlainEngine` on threads, over a real lighthouse and real gloo groups."""

import contextlib
import os
import threading
from concurrent.futures import Future
from dataclasses import replace as replace_fields
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from msgspec.structs import replace
from plain_engine import ROWS, MemoryStorage, PlainEngine
from torchft.coordination import LighthouseServer

from titan_elastic.ipc.trainer_messages import UseKeepers
from titan_elastic.protocol.messages import Roster
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.context import ReplicaIdentity
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.main import connect_ranks, open_session
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.shards import Shards

MICROBATCHES = 2
# The seconds after which a test gives up on something that should take a moment.
TIMEOUT = 60
SECRET = "secret"


class Lost(Exception):
    """Raise it from `after_step` to end a replica with no save and no notice to the others."""


@contextlib.contextmanager
def lighthouse(heartbeat_timeout=TIMEOUT, port=0):
    """Runs torchft's lighthouse as `services/lighthouse.py` does, and gives its address."""
    server = LighthouseServer(
        bind=f"127.0.0.1:{port}",
        min_replicas=1,
        join_timeout_ms=10**10,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=round(1000 * heartbeat_timeout),
    )
    try:
        yield f"http://127.0.0.1:{urlsplit(server.address()).port}"
    finally:
        server.shutdown()


@contextlib.contextmanager
def one_rank():
    """Gives this process the default group of a replica with one rank."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def options_for(settings, backend="gloo", **options):
    return ReplicaOptions(
        replace(settings, batches=replace_fields(settings.batches, microbatches=MICROBATCHES)),
        config_summary={},
        microbatch_tokens=settings.group_size * ROWS,
        backend=backend,
        transfer_timeout=TIMEOUT,
        checksum_interval=1,
        final_save_timeout=0,
        **options,
    )


def shards_of(state, keepers, own, partner="", rank=0):
    """`own` is the index of its host's keeper among the addresses `keepers`."""
    agent = SimpleNamespace(keepers=UseKeepers(keepers[own], partner, tuple(keepers), 0))
    context = SimpleNamespace(rank=rank, agent=agent, identity=SimpleNamespace(secret=SECRET))
    options = SimpleNamespace(transfer_timeout=TIMEOUT, shards_on_a_host=2)
    return Shards(context, options, state, torch.device("cpu"))


class _ListeningAgent(AgentLink):
    def __init__(self):
        super().__init__()
        self.messages = []

    def send(self, message):
        self.messages.append(message)


class Replica:
    """One incarnation. Its initial weights are seeded with its number, so all start out unlike."""

    def __init__(self, address, replica, options, checkpoints=None, committed_term=0, size=0):
        """Make it on the main thread, inside `one_rank`. The job's size defaults to its slots."""
        incarnation_id, size = os.urandom(4).hex(), size or options.settings.group_size
        identity = ReplicaIdentity(
            replica,
            incarnation_id,
            address,
            "127.0.0.1",
            Roster(0, size, size),
            committed_term=committed_term,
        )
        self.engine, self._agent = self.make_engine(replica), _ListeningAgent()
        self.session = open_session(
            connect_ranks(identity, self._agent, HeartbeatSender(None)),
            options,
            self.engine,
            lambda algorithm, _: MemoryStorage(
                {} if checkpoints is None else checkpoints, algorithm
            ),
        )
        self._outcome = Future()

    def make_engine(self, seed):
        return PlainEngine(seed)

    def start(self, after_step=lambda session: None):
        threading.Thread(target=self._train, args=(after_step,), daemon=True).start()
        return self

    def weights(self):
        """Waits for the replica to end, and returns its weights. It raises what the replica did."""
        self._outcome.result(TIMEOUT)
        return [parameter.detach() for parameter in self.engine.parameters]

    def messages(self, kind):
        return [message for message in self._agent.messages if isinstance(message, kind)]

    def _train(self, after_step):
        try:
            with contextlib.closing(self.session) as session:
                session.join()
                while session.agree():
                    session.apply()
                    after_step(session)
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)


def train(options, checkpoints=None, size=0, kind=Replica):
    """Runs a job without faults to its end, and returns its replicas."""
    with lighthouse() as address:
        numbers = range(size or options.settings.group_size)
        replicas = [kind(address, each, options, checkpoints, size=size) for each in numbers]
        for replica in replicas:
            replica.start()
        for replica in replicas:
            replica.weights()
    return replicas

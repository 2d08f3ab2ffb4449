"""A real `Session` on a greenlet, for each rank of a replica.

The greenlet runs only when the job resumes it, and only until it next waits for a round or a
transfer. A schedule therefore has the same outcome every time.
"""

import contextlib
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from simulation.data import Loader, Reader
from simulation.model import Digest, EmptyShard, Model
from simulation.network import (
    Client,
    Group,
    Overlap,
    differing_tensors,
    donate,
    exchange_cursors,
    receive,
    ship,
)
from simulation.ranks import Ranks
from simulation.shards import Shards
from simulation.storage import Storage
from titan_elastic.config import ConfigError
from titan_elastic.ipc.trainer_messages import LinkBroken, TransferFailed
from titan_elastic.protocol.decide import decide
from titan_elastic.protocol.member import Member
from titan_elastic.replica import checksums, rounds, saves, session, snapshots, transfers, work
from titan_elastic.replica.context import RankContext, ReplicaIdentity
from titan_elastic.replica.data import stream
from titan_elastic.replica.data.source import DataSource
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import OptimizerFigures
from titan_elastic.replica.generators import OwnGenerators
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.tensors import Pending

_UNIT_SECONDS = 0.1
# The model is the algorithm, so the session itself asks little of the engine.
_ENGINE = SimpleNamespace(
    validates_after=lambda step: False,
    count_loading_time=lambda seconds: None,
    optimizer_figures=OptimizerFigures,
)


class Injected(Exception):
    """An exception that the schedule has asked for."""


class _NoHeartbeat:
    first_guess = 0.0

    def __call__(self, phase):
        return contextlib.nullcontext()

    def switch(self, phase):
        pass

    def note_progress(self):
        pass

    def expect_longer(self, times):
        pass


class _Agent(SimpleNamespace):
    @property
    def keepers(self):
        rank = self.of_rank
        return rank.job.keepers.message(rank.replica, rank.rank) if rank.job.has_snapshots else None

    def warn(self, text):
        assert "is passed over" in text
        self.of_rank.job.reached["shard passed over"] += 1


class _Rank(greenlet):
    """One rank of an incarnation. It runs the loop that `replica/main.py` prescribes."""

    def __init__(self, job, replica, ranks, rank):
        super().__init__()
        self.job, self.replica, self.ranks, self.rank = job, replica, ranks, rank
        # Its own clock, the last plan that it was given, and the exception that it has met.
        self.now, self.plan, self.error = 0.0, None, None
        # The unit that the random generators were last seeded for.
        self.seeded_unit = None

    def open_session(self, model_class, client):
        job, replica, first = self.job, self.replica, self.ranks.first
        incarnation_id, is_stranger = first.incarnation_id, first.is_stranger
        heartbeat, settings = _NoHeartbeat(), job.settings
        committed_term = 0 if is_stranger else job.committed_term
        identity = ReplicaIdentity(
            replica, incarnation_id, "", "", job.roster, committed_term=committed_term
        )
        self.agent = agent = _Agent(
            of_rank=self,
            faults=[],
            has_controller=True,
            send=self._send,
            roster=None,
            requested_save=0,
            admitted_peers=0,
        )
        source = DataSource(
            lambda slot: Loader(slot, job.rows * settings.units_per_slot), is_self_contained=True
        )
        read_ahead = None
        if job.read_ahead_steps:
            read_ahead = stream.ReadAhead(job.read_ahead_steps, None)
        self.streams = SlotStreams(
            settings.group_size,
            source,
            settings.batches,
            heartbeat,
            read_ahead,
            settings.has_audits,
        )
        self.model = model_class(self)
        self.group = Group(self, job.heals_in_background)
        self.session = session.Session(
            context=RankContext(identity, agent, heartbeat, self.ranks),
            options=ReplicaOptions(
                job.settings,
                config_summary={"model": "another" if is_stranger else "the job's"},
                microbatch_tokens=settings.group_size,
                backend="gloo",
                transfer_timeout=Group.timeout,
                checksum_interval=job.checksum_interval,
                final_save_timeout=3.0,
                snapshot_budget=1.0,
            ),
            engine=_ENGINE,
            quorum_client=client,
            cross_replica=self.group,
            streams=self.streams,
            algorithm=self.model,
            storage=first.storage,
            shards=Shards(self),
            seeder=SimpleNamespace(
                seed_unit=self._seed_unit,
                seed_step=lambda state: None,
                own=OwnGenerators(list, job.settings, can_keep=True),
            ),
            overlap=Overlap(self) if job.overlaps else None,
        )
        self.session._work._kept_rows.keep_skipped = self.model.leave_out
        self.member = self.session._member

    def run(self):
        try:
            self.session.join()
            while self.session.agree():
                self.session.apply()
                self.raise_if_due("user code")
        except Exception as error:
            _raise_if_unexpected()
            self.error = error
            self.session.save_before_crashing()
        if not self.ranks.has_raised_alone:
            self.ranks.together(("exit", type(self.error)))

    def raise_if_due(self, place, *facts):
        """Stands for code with the framework's collectives, which all ranks run on equal facts."""

        def raise_on_all():
            if self.ranks.first.raises_in == place:
                raise Injected(place)

        self.ranks.together((place, *facts), raise_on_all)

    def _seed_unit(self, state, unit):
        self.seeded_unit = unit

    def _send(self, message):
        assert isinstance(message, TransferFailed | LinkBroken), "rank 0 speaks for the replica"


class Process(_Rank):
    """One incarnation of a replica, and its first rank."""

    def __init__(self, job, replica, incarnation_id, is_stranger=False):
        super().__init__(job, replica, Ranks(self), rank=0)
        self.incarnation_id, self.is_stranger = incarnation_id, is_stranger
        self.is_evicted = self.has_exited = False
        # The lighthouse that last answered it, and the `Report`, `GroupRound` or `Transfer`
        # that it waits with.
        self.lighthouse, self.request = job.lighthouse, None
        # Where it is to raise `Injected`, and how long a unit takes.
        self.raises_in, self.unit_seconds = None, _UNIT_SECONDS
        self.messages, self.all_ranks = [], [self]
        self.client, self.storage = Client(self), Storage(self)
        self.open_session(Model, self.client)
        if job.ranks == 2:
            second = self.ranks.second = _Rank(job, replica, self.ranks, rank=1)
            second.parent = self
            second.open_session(EmptyShard, client=None)
            second.group.lost_peers = self.group.lost_peers
            self.all_ranks.append(second)

    @property
    def history(self):
        """Returns the job's state that this process claims to hold, or None."""
        return self.model.history if self.member.state_version else None

    @property
    def is_going(self):
        """Returns whether it was asked to leave, or has met an exception."""
        is_asked = any(rank.session._rounds.is_asked_to_leave for rank in self.all_ranks)
        return is_asked or self.error is not None

    def run(self):
        try:
            super().run()
            self.storage.conclude()
            self.has_exited = True
        finally:
            for second in self.all_ranks[1:]:
                second.throw()

    def wait_for(self, request):
        """Hands control to the job, and returns what that resumes this process with."""
        self.request = request
        return self.parent.switch()

    def _send(self, message):
        self.messages.append(message)
        self.job.hear(self, message)


def _raise_if_unexpected(*_):
    """Call in an `except` block, so that no bug passes for one of the faults of the schedule."""
    try:
        raise
    except (Injected, ConfigError, session.JobFailed):
        pass
    except RuntimeError as error:
        expected = (
            "keep failing",
            "in a row",
            "link to the other",
            "given this replica up",
            "cannot be recorded",
            "failed an audit",
        )
        if not any(text in str(error) for text in expected):
            raise


def install_stand_ins(monkeypatch):
    """Replaces what a session imports rather than is given, and lets the job see every plan."""

    def sleep(seconds):
        getcurrent().now += seconds

    def observe(member, *arguments, real=Member.observe):
        rank, before = getcurrent(), member.state_version
        if (plan := real(member, *arguments)) and rank.rank == 0:
            rank.job.see_plan(rank, plan, before)
        return plan

    def decide_once(*arguments, real=decide):
        """The ranks have the same round, so one call does for both. That saves much time."""
        return getcurrent().ranks.together(("decide", *arguments), lambda: real(*arguments))

    def squared_norm(tensors):
        return Pending([], lambda: getcurrent().model.last_loss ** 2)

    clock = SimpleNamespace(monotonic=lambda: getcurrent().now, sleep=sleep)
    for module in rounds, saves, session, snapshots, stream, transfers, work:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(stream, "Reader", Reader)
    monkeypatch.setattr(checksums, "Digest", Digest)
    monkeypatch.setattr(work, "squared_norm", squared_norm)
    monkeypatch.setattr(work, "sketch", lambda _, seed: [getcurrent().model.last_loss])
    monkeypatch.setattr(transfers, "differing_tensors", differing_tensors)
    monkeypatch.setattr(transfers, "exchange_cursors", exchange_cursors)
    monkeypatch.setattr(transfers, "ship", ship)
    monkeypatch.setattr(transfers, "heal", SimpleNamespace(donate=donate, receive=receive))
    monkeypatch.setattr(session, "_logger", SimpleNamespace(exception=_raise_if_unexpected))
    monkeypatch.setattr(Member, "observe", observe)
    monkeypatch.setattr("titan_elastic.protocol.member.decide", decide_once)

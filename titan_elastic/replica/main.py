"""Puts a replica together from an adapter's engine and storage. An adapter starts here.

On every rank, a whole training run is:

    context = connect_ranks(identity, agent, heartbeat)
    session = open_session(context, options, engine, open_storage)
    handle_signals(session)
    session.wait_for_admission()
    session.join()
    while session.agree():
        session.apply()

After an exception, call `session.save_before_crashing`.
"""

import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from titan_elastic.compat.dtensor import gradient_template
from titan_elastic.compat.fork import let_children_be_terminated
from titan_elastic.compat.linux import BREAK_OFF_READ
from titan_elastic.config import ConfigError
from titan_elastic.job.code import data_files
from titan_elastic.job.code.digests import changed_modules, module_digests
from titan_elastic.policy.hangs import Phase
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.algorithms.base import Algorithm
from titan_elastic.replica.algorithms.semi_sync import SemiSynchronous
from titan_elastic.replica.algorithms.synchronous import Synchronous
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.comm.reduce import rehearsal
from titan_elastic.replica.context import RankContext, ReplicaIdentity
from titan_elastic.replica.data.reader import start_reader_server
from titan_elastic.replica.data.stream import ReadAhead
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import Engine, LocalStepEngine
from titan_elastic.replica.generators import OwnGenerators
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.overlap import Overlap
from titan_elastic.replica.quorum_client import QuorumClient
from titan_elastic.replica.seeds import Seeder
from titan_elastic.replica.session import Session
from titan_elastic.replica.shards import Shards
from titan_elastic.replica.storage import Storage


def connect_ranks(
    identity: ReplicaIdentity, agent: AgentLink, heartbeat: HeartbeatSender
) -> RankContext:
    """Returns this rank's context. torch's default process group must span the replica."""
    intra_replica = IntraReplicaGroup(heartbeat)
    # Under torchrun each rank has drawn an id of its own.
    incarnation_id = intra_replica.broadcast(identity.incarnation_id)
    identity = replace(identity, incarnation_id=incarnation_id)
    data_files.end_start_up()
    code = module_digests()  # Other replicas compare only that of rank 0.
    if changed := changed_modules(code, intra_replica.broadcast(code)):
        raise ConfigError(f"rank {intra_replica.rank} has other code than rank 0 in {changed}")
    return RankContext(identity, agent, heartbeat, intra_replica)


def open_session(
    context: RankContext,
    options: ReplicaOptions,
    engine: Engine,
    open_storage: Callable[[Algorithm, SlotStreams], Storage],
) -> Session:
    """Warms the engine up and returns a session that has not yet met the other replicas."""
    identity, heartbeat = context.identity, context.heartbeat
    generators = OwnGenerators(engine.generators, options.settings, can_keep=not options.semi_sync)
    seeder = Seeder(engine, options.settings, options.seed, identity.launch_id, generators)
    source = engine.data
    source.reseed, source.show_warning = seeder.seed_read, context.agent.warn
    source.settle()
    read_ahead = None
    if options.read_ahead_steps and not options.semi_sync:
        server = engine.reader_server or start_reader_server(source)
        read_ahead = ReadAhead(options.read_ahead_steps, server)
    settings = options.settings
    streams = SlotStreams(
        settings.group_size, source, settings.batches, heartbeat, read_ahead, settings.has_audits
    )
    with heartbeat(Phase.WARM_UP):
        _warm_up(context, options, engine, streams, generators)

    algorithm: Algorithm
    if options.semi_sync:
        algorithm = SemiSynchronous(cast(LocalStepEngine, engine), options, streams)
    else:
        algorithm = Synchronous(engine, options, streams, generators)
    storage = open_storage(algorithm, streams)
    gradient_bytes = sum(gradient_template(each).nbytes for each in engine.parameters)
    cross_replica = CrossReplicaGroup(
        options.backend,
        engine.device,
        options.transfer_timeout,
        heartbeat,
        identity.secret,
        rehearse=partial(rehearsal, gradient_bytes, options.settings.fixed_order),
    )
    quorum_client = None
    if context.rank == 0:
        quorum_client = QuorumClient(identity, options.config_summary, cross_replica.lost_peers)
    has_divisors = bool(engine.count_divisors([engine.any_batch]))
    may_overlap = options.overlap != "off" and not has_divisors
    session = Session(
        context=context,
        options=options,
        engine=engine,
        quorum_client=quorum_client,
        cross_replica=cross_replica,
        streams=streams,
        algorithm=algorithm,
        storage=storage,
        shards=Shards(context, options, algorithm.state, engine.device),
        seeder=seeder,
        overlap=Overlap(context, options, engine, cross_replica) if may_overlap else None,
        has_divisors=has_divisors,
    )
    heartbeat.saving = lambda: session.saving_step
    return session


def handle_signals(session: Session) -> None:
    """Has SIGTERM and SIGINT end the session in good order, instead of ending the process.

    Call it last before joining. Until then the replica has nothing to lose.
    """
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: session.ask_to_leave())
    let_children_be_terminated()
    signal.signal(BREAK_OFF_READ, session.context.heartbeat.break_off_read)


def _warm_up(
    context: RankContext,
    options: ReplicaOptions,
    engine: Engine,
    streams: SlotStreams,
    generators: OwnGenerators,
) -> None:
    """Does the slow first passes now, while no other replica has to wait for them.

    The time that they take is also the hang detector's first guess at how long a slot is.
    """
    identity, slot = context.identity, context.replica % options.settings.group_size
    count = options.settings.batches.largest * options.settings.steps_per_commit
    batches = streams.read_first(slot, options.settings.steps_per_commit)
    if not batches:
        raise ConfigError(f"the data set has no batch for slot {slot}")
    engine.any_batch = batches[0]
    context.heartbeat.first_guess = identity.cold_slot_seconds
    # DDP adds in another order in its first backward pass, so a deterministic run never skips it.
    if not identity.cold_slot_seconds or options.settings.fixed_order:
        started = time.monotonic()
        with generators.in_a_pass(slot, {}), streams.on_trial():
            engine.warm_up(batches[0])
        context.heartbeat.first_guess = count * (time.monotonic() - started)
    if identity.committed_term:  # Training has begun, so a heal or a checkpoint sets the weights.
        engine.warm_up_optimizer()

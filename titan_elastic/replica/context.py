"""What every part of a replica needs to know of the rank that it runs on."""

from dataclasses import dataclass, field

from titan_elastic.ipc.trainer_messages import FromTrainer
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import Roster
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.algorithms.base import Algorithm
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.engine import Engine
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.options import ReplicaOptions


@dataclass(frozen=True)
class ReplicaIdentity:
    """What a replica is told before it starts, by the controller or by torchrun's environment."""

    # Its number, from zero. A replacement has the same number.
    replica: int
    # Names this start of the replica. A replacement has a new one.
    incarnation_id: str
    # The lighthouse's address, as http://HOST:PORT. On a cluster, the agent names the one to use.
    lighthouse: str
    # The address at which peers reach this rank's host.
    host: str
    # The size of the job when this replica was started.
    roster: Roster
    # The key with which the job's replicas sign what they send each other.
    secret: str = field(default="", repr=False)
    # Names this launch of the job. It is None under torchrun.
    launch_id: str | None = None
    # On a cluster, the folder that has the record of the newest term.
    journal_dir: str = ""
    # The term of the last commit that the controller has heard of, or zero.
    committed_term: int = 0
    # If not zero, skip the warm-up and assume that the first slot takes this long. The controller
    # sets it if the job's first slot was hardly slower than its others.
    cold_slot_seconds: float = 0.0


@dataclass
class RankContext:
    """This rank's identity, and its connections to its agent and to its replica's other ranks."""

    # A spare's is replaced at its admission.
    identity: ReplicaIdentity
    agent: AgentLink
    heartbeat: HeartbeatSender
    intra_replica: IntraReplicaGroup

    @property
    def replica(self) -> int:
        return self.identity.replica

    @property
    def rank(self) -> int:
        """Returns this process's rank within its replica."""
        return self.intra_replica.rank

    def send_from_rank_0(self, message: FromTrainer) -> None:
        """Tells the controller something that is true of the whole replica, once."""
        if self.rank == 0:
            self.agent.send(message)


@dataclass(frozen=True)
class SessionParts:
    """What a session shares with all its helpers."""

    context: RankContext
    options: ReplicaOptions
    member: Member
    engine: Engine
    algorithm: Algorithm
    streams: SlotStreams

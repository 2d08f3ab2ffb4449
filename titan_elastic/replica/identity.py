"""Who a replica is, and how it reaches the rest of its job."""

from dataclasses import dataclass, field

from titan_elastic.protocol.messages import Roster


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

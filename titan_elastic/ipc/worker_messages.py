"""What a worker and a controller send each other over a lease.

The worker opens with `Greeting`, the controller sends `Claim`, and the worker answers with
`HostLent`, `Unavailable` or `Unfit`. The two may be of different versions, and must then be
able to say so. So `Greeting` and `Claim` keep their tags and required fields.
"""

from msgspec import Struct

from titan_elastic.ipc.codec import Message
from titan_elastic.ipc.network import Interface


class Greeting(Message, frozen=True, tag="greeting"):
    """The worker's first message on each connection."""

    # The worker's name.
    name: str
    # Names this start of the worker, so that a drained one is used again only after a restart.
    instance: str
    # The worker's release of titan-elastic.
    version: str
    # The launch whose agent runs on the host, or empty.
    launch_id: str = ""
    # Whether a controller has the host.
    is_lent: bool = False


class Claim(Message, frozen=True, tag="claim"):
    """The controller asks for the host, for as long as this connection lasts."""

    # Names the launch that wants it.
    launch_id: str
    # The network interface to train over, or empty for the one that the worker listens on.
    interface: str
    # The seconds of silence after which each side gives the other up.
    timeout: float
    # The controller's release of titan-elastic.
    version: str
    # The controller's epoch. A later one takes the host from an earlier one.
    epoch: int = 0
    # Whether it wants the host as an earlier controller of the launch has left it.
    adopts: bool = False
    # The folder in which the controller renews its `Presence`. The host must see that.
    folder: str = ""


class HostLent(Message, frozen=True):
    """The worker has accepted the claim, and Monarch is running on its host."""

    # The address to attach Monarch to, as tls://HOST:PORT.
    monarch: str
    # The interface that the host's trainers are to use.
    interface: Interface
    # The path of the Unix socket on which the host's agent listens.
    agent_socket: str


class Unavailable(Message, frozen=True):
    """The worker cannot lend its host now. The controller tries again."""

    # Why, as text for the user.
    reason: str


class Unfit(Message, frozen=True):
    """The worker cannot serve this job. The controller quarantines the host."""

    # Why, as text for the user.
    reason: str


class Preempted(Message, frozen=True):
    """The worker has been told to exit, so its replica should leave at a step boundary."""

    # The seconds until it is killed, as far as it knows.
    seconds: float


class Readiness(Message, frozen=True):
    """The controller says whether the job can count on this host, and so lose another."""

    is_ready: bool


class KeepAlive(Message, frozen=True):
    """The worker is still there. It sends this four times a second, once it is claimed."""


ClaimAnswer = HostLent | Unavailable | Unfit | Preempted


class LeaseBegan(Message, frozen=True):
    """The worker tells its host's agent that a controller of the agent's launch has the host."""

    claim: Claim


class LeaseEnded(Message, frozen=True):
    """The worker tells its host's agent that no controller has the host."""


class Announcement(Struct, frozen=True):
    """The file in which `titan-elastic worker --announce` tells a launcher where it listens."""

    # The worker's name.
    name: str
    # Its IPv4 address.
    address: str
    # Its port.
    port: int


def describe_version_mismatch(worker: str, controller: str) -> str:
    """Returns the sentence with which both sides refuse each other."""
    return (
        f"the worker runs titan-elastic {worker}, but the controller runs {controller}. "
        "Install the same version on both"
    )

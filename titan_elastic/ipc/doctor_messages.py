"""What `doctor` asks of a worker's host, after the worker's `Greeting`, and the answers."""

from titan_elastic.ipc.codec import Message


class Diagnose(Message, frozen=True):
    """The doctor asks for a probe on the host, for as long as this connection lasts."""

    # The doctor's release of titan-elastic.
    version: str
    # As in `Claim`.
    interface: str
    folder: str
    # Names this run of the doctor. The probes derive their secret from it.
    name: str


class ProbeStarted(Message, frozen=True):
    """The host's probe is ready."""

    # The name and the address of the interface that trainers would use.
    interface: str
    # The address of a store at which probes can meet, as HOST:PORT.
    store: str
    # The backend that "auto" picks there.
    backend: str
    # Whether the host sees the doctor's names in the folder at once.
    sees_folder: bool


class TryLink(Message, frozen=True):
    """Two probes are to add up a tensor. Each gets this, with its own number."""

    store: str
    group: str
    replica: int
    backend: str


class LinkTried(Message, frozen=True):
    """The rate of that sum, in the tensor's GB a second, or why it has failed."""

    gb_per_second: float = 0.0
    error: str = ""

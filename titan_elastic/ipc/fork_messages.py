"""What an agent and its fork server send each other, one message in each packet."""

from titan_elastic.ipc.codec import Message

# No message is longer than this.
MAX_BYTES = 4096


class Fork(Message, frozen=True):
    """Start a child, and answer with `Forked`.

    The packet carries two descriptors: the child's channel, and a file for its output.
    """

    # The function to run, as MODULE:NAME. It is called with the channel and the child's task.
    entry_point: str


class SignalChild(Message, frozen=True):
    """Send a signal to a child's main thread, unless the child has exited."""

    # The child's process id.
    pid: int
    # The signal's number.
    number: int


ToForkServer = Fork | SignalChild


class Forked(Message, frozen=True):
    """The oldest unanswered `Fork` is carried out."""

    # The new child's process id.
    pid: int


class ChildExited(Message, frozen=True):
    """A child has exited, and the rest of its process group has been killed."""

    # The child's process id.
    pid: int
    # Its exit code, or minus the number of the signal that killed it.
    code: int


FromForkServer = Forked | ChildExited

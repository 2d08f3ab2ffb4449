"""The digests by which replicas compare their states, and by which a heal is verified."""

from dataclasses import dataclass

from titan_elastic.ipc.trainer_messages import Corrupt
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.digest import digest_number
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import StateVersion
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import checksum, positional_digest


@dataclass(eq=False)
class Checksums:
    """Call `for_vote` and `final` on all ranks."""

    context: RankContext
    member: Member
    # The part of the training state that is the same on every replica.
    shared_state: TrainingState

    def __post_init__(self) -> None:
        # This rank's last digest, with the version that the state had then.
        self._last: tuple[StateVersion | None, int] = (None, 0)
        self._is_donated = False

    def of_this_rank(self) -> int:
        return positional_digest(self.shared_state.tensors())

    def for_vote(self) -> int | None:
        """Returns the whole replica's checksum.

        If the state has changed since it was donated, it drops the state and returns None. A joiner
        has refused that state, and would get the corrupt one in its next try.
        """
        version = self.member.state_version
        with self.context.heartbeat(Phase.EXCHANGE):
            own = self.of_this_rank()
        has_changed = self._is_donated and self._last[0] == version and self._last[1] != own
        self._last, self._is_donated = (version, own), False
        by_rank, changes = self.context.intra_replica.gather(own, has_changed)
        if any(changes):
            self.context.send_from_rank_0(Corrupt(self.member.step, majority=True))
            self.member.adopt(None)
            return None
        return digest_number([int(value) for value in by_rank])

    def for_donation(self) -> int:
        """Returns this rank's digest as it was voted on, or else as it is right after a commit."""
        if self._last[0] != self.member.state_version:
            self._last = self.member.state_version, self.of_this_rank()
        self._is_donated = self.member.is_checksum_requested = True
        return self._last[1]

    def forget(self) -> None:
        """Call before a heal, which may bring other tensors under the same version."""
        self._last, self._is_donated = (None, 0), False

    def final(self) -> int:
        """Returns the checksum for the event log, which all releases compute in the same way."""
        with self.context.heartbeat(Phase.EXCHANGE):
            [by_rank] = self.context.intra_replica.gather(checksum(self.shared_state.tensors()))
        return digest_number([int(value) for value in by_rank])

"""The digests by which replicas compare their states, and by which a heal is verified."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from titan_elastic.ipc.trainer_messages import Corrupt
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.digest import digest_number
from titan_elastic.protocol.messages import StateVersion
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, all_gather
from titan_elastic.replica.context import SessionParts
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.surveys import Survey, run_surveys
from titan_elastic.replica.tensors import Digest, Pending

# However many hold the weights, they are noted after one commit in this many.
_COMMITS_BETWEEN_NOTES = 16
# With fewer holders than this, a vote cannot tell whose weights have changed.
_FEWEST_TO_OUTVOTE = 3


class Vote(NamedTuple):
    """A whole replica's checksums, as `Report` describes them."""

    weights: int | None = None
    weights_have_changed: bool = False
    whole: int | None = None


class Checksums:
    """Call `survey`, `for_vote`, `before_step`, `after_commit` and `final` on all ranks."""

    def __init__(self, parts: SessionParts) -> None:
        self.context, self.member = parts.context, parts.member
        self.shared_state = parts.algorithm.shared_state
        self._vote = Vote()
        # Whether the job's own code is known to change weights between two optimizer steps.
        self.weights_move = False
        # The version whose state has changed since it was donated, if any.
        self._misdonated: StateVersion | None = None
        # This rank's last digest of the whole state, with the version that the state had then.
        self._last: tuple[StateVersion | None, int] = (None, 0)
        self._is_donated = False
        # Its first digest of the weights of a version.
        self._first: tuple[StateVersion, Pending[int]] | None = None
        # The first and the last digest of the weights that the last optimizer step began with.
        self._before_step: tuple[Pending[int], ...] = ()
        # The version and the amount of work at the time of `_vote`.
        self._voted_at: object = None
        # Whether any rank has found then that its state had changed since it was donated.
        self._was_misdonated = False

    def of_this_rank(self) -> int:
        """Returns the digest of the whole state."""
        return digest_number(self._of_the_weights().value(), self._of_the_rest().value())

    def survey(self, is_whole_due: bool) -> Survey:
        """Returns the survey that takes the checksums for `for_vote`."""
        version, passes = self.member.state_version, self.member.passes
        assert version
        with self.context.heartbeat(Phase.EXCHANGE):
            weights = self._of_the_weights()
            rest = [self._of_the_rest()] if is_whole_due else []
        if not self._first or self._first[0] != version:
            self._first = version, weights
        _, first = self._first

        def figures() -> Sequence[float]:
            whole = digest_number(weights.value(), rest[0].value()) if rest else 0
            if rest:
                if self._is_donated and self._last[0] == version and self._last[1] != whole:
                    self._misdonated = version
                self._last, self._is_donated = (version, whole), False
            was_misdonated = not self.weights_move and self._misdonated == version
            has_changed = not self.weights_move and first.value() != weights.value()
            has_changed |= was_misdonated or self._had_changed_before_the_step()
            return weights.value(), whole, has_changed, was_misdonated

        def conclude(*by_rank: Sequence[float]) -> None:
            of_weights, whole = (digest_number([int(each) for each in own]) for own in by_rank[:2])
            self._vote = Vote(of_weights, any(by_rank[2]), whole if rest else None)
            self._voted_at, self._was_misdonated = (version, passes), any(by_rank[3])

        return Survey(figures, conclude, [weights, first, *self._before_step, *rest])

    def for_vote(self, is_whole_due: bool) -> Vote:
        """Returns the checksums for a report. That of the weights follows the last pass.

        A joiner refuses a state that has changed since it was donated, and would get the corrupt
        one in its next try. A plan has such a state given up, or with no checkpoint this does.
        """
        member, version = self.member, self.member.state_version
        if version is None:
            return Vote()
        if self._voted_at != (version, member.passes) or (is_whole_due and not self._vote.whole):
            run_surveys(self.context, self.survey(is_whole_due))
        if self._was_misdonated and not member.saved_step:
            self.context.send_from_rank_0(Corrupt(member.step, majority=True))
            member.adopt(None)
            return Vote()
        vote, self._vote = self._vote, self._vote._replace(whole=None)
        return vote

    def before_step(self, holders: int) -> None:
        """Notes the weights again if few hold them. The step would hide a change since the vote.

        The next survey looks at the note, so this does not wait for the device.
        """
        self._before_step = ()
        if holders < _FEWEST_TO_OUTVOTE and self._first and not self.weights_move:
            self._before_step = self._first[1], self._of_the_weights()

    def after_commit(self, holders: int) -> None:
        """Notes the new weights if too few hold them for a vote to tell whose have changed.

        It also does now and then, to learn whether the job's own code changes them.
        """
        self.weights_move |= self._vote.weights_have_changed
        is_due = holders < _FEWEST_TO_OUTVOTE or self.member.step % _COMMITS_BETWEEN_NOTES == 1
        if is_due and not self.weights_move and (version := self.member.state_version):
            self._first = version, self._of_the_weights()

    def for_donation(self) -> int:
        """Returns this rank's digest as it was voted on, or else as it is right after a commit.

        For a state that is known to be corrupt it returns zero, so that the joiner refuses it.
        """
        if self._last[0] != self.member.state_version:
            is_corrupt = self._had_changed_before_the_step()
            self._last = self.member.state_version, 0 if is_corrupt else self.of_this_rank()
        self._is_donated = True
        self.member.request_checksum()
        return self._last[1]

    def forget(self) -> None:
        """Call before a heal or a load. A heal may bring other tensors under the same version."""
        self._last, self._is_donated, self._before_step = (None, 0), False, ()
        self._first = self._voted_at = self._misdonated = None

    def final(self) -> int:
        """Returns the whole replica's checksum, for the event log."""
        with self.context.heartbeat(Phase.EXCHANGE):
            [by_rank] = self.context.intra_replica.gather(self.of_this_rank())
        return digest_number([int(value) for value in by_rank])

    def _had_changed_before_the_step(self) -> bool:
        return not self.weights_move and len({each.value() for each in self._before_step}) > 1

    def _of_the_weights(self) -> Pending[int]:
        return Digest(self.shared_state.weight_tensors()).pending()

    def _of_the_rest(self) -> Pending[int]:
        return Digest(self.shared_state.other_tensors()).pending()


def differing_tensors(
    cross_replica: CrossReplicaGroup, state: TrainingState, replicas: Collection[int]
) -> list[str]:
    """Returns the names of this rank's shards that differ among those. All members call it."""
    named = list(state.named_tensors())
    own = torch.tensor([Digest(each).value() for _, each in named]).to(cross_replica.device)
    rows = own.repeat(len(cross_replica.replicas), 1)
    cross_replica.run_unless_alone(all_gather(own, rows))
    rows = rows[[cross_replica.replicas.index(replica) for replica in replicas]]
    differ = (rows != rows[0]).any(0).tolist()
    return [name for (name, _), differs in zip(named, differ, strict=True) if differs]
